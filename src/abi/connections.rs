//! Calls that make, name and end connections.

use super::{address, startup, to_int};
use crate::mux::descriptors;
use crate::socket::lifetime::{self, Heritage};
use crate::socket::{self as sockets, connection};
use crate::sys::errno::check;
use crate::sys::settings::{Connect, settings};
use crate::sys::{Errno, Fd, critical, process, real, tcp, thread};
use libc::{c_int, sockaddr, socklen_t};

/// Makes a socket, and follows it if it is TCP. `default` applies without `RSRS_CONNECT`.
pub fn open(domain: c_int, kind: c_int, protocol: c_int, default: Connect) -> c_int {
    // SAFETY: takes no pointers.
    let fd = unsafe { real::socket(domain, kind, protocol) };
    let is_tcp = [libc::AF_INET, libc::AF_INET6].contains(&domain)
        && kind & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) == libc::SOCK_STREAM
        && [0, libc::IPPROTO_TCP].contains(&protocol);
    if fd >= 0 && is_tcp {
        startup::ensure();
        if default == Connect::RdmaFirst || process::is_preloaded() {
            let rdma_first = settings().connect.unwrap_or(default) == Connect::RdmaFirst;
            critical::section(|| lifetime::track(Fd(fd), Heritage::new(kind, rdma_first)));
        }
    }
    fd
}

unsafe fn accept_with(
    fd: c_int,
    peer: *mut sockaddr,
    len: *mut socklen_t,
    flags: c_int,
    call: impl Fn(c_int) -> c_int,
) -> c_int {
    let ours =
        sockets::with(Fd(fd), |listener| connection::accept(listener, Fd(fd), flags, &mut |fd| check(call(fd.0))));
    match ours {
        Some(Ok((new, Some(address)))) if !peer.is_null() => {
            // SAFETY: the caller vouches for the pointers.
            to_int(match unsafe { address::write(address, peer, len) } {
                Ok(_) => Ok(new.0 as usize),
                Err(error) => {
                    descriptors::closing(new);
                    // SAFETY: the program never learns of this descriptor.
                    unsafe { rustix::io::close(new.0) };
                    Err(error)
                }
            })
        }
        Some(result) => to_int(result.map(|(new, _)| new.0 as usize)),
        // The listener was inherited, but the connection starts its life here.
        None => {
            let new = call(fd);
            let is_tcp = || tcp::integer_option(Fd(new), libc::SOL_SOCKET, libc::SO_PROTOCOL) == Ok(libc::IPPROTO_TCP);
            if new >= 0 && !lifetime::is_retired() && process::is_preloaded() && is_tcp() {
                startup::ensure();
                critical::section(|| connection::adopt_accepted(Fd(new), Heritage::new(flags, false)));
            }
            new
        }
    }
}

export! {
    fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
        open(domain, kind, protocol, Connect::TcpFirst)
    }

    fn bind | rbind(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int {
        match sockets::with(Fd(fd), |socket| connection::is_direct(socket, Fd(fd))) {
            Some(true) => to_int(Err(Errno::INVAL)),
            _ => real::bind(fd, address, len),
        }
    }

    fn listen | rlisten(fd: c_int, backlog: c_int) -> c_int {
        let original = || real::listen(fd, backlog);
        sockets::with(Fd(fd), |socket| connection::listen(socket, Fd(fd), backlog, &mut || check(original())))
            .map_or_else(original, to_int)
    }

    fn accept | raccept(fd: c_int, peer: *mut sockaddr, len: *mut socklen_t) -> c_int {
        accept_with(fd, peer, len, 0, |fd| real::accept(fd, peer, len))
    }

    fn accept4(fd: c_int, peer: *mut sockaddr, len: *mut socklen_t, flags: c_int) -> c_int {
        accept_with(fd, peer, len, flags, |fd| real::accept4(fd, peer, len, flags))
    }

    fn connect | rconnect(fd: c_int, peer: *const sockaddr, len: socklen_t) -> c_int {
        thread::note_kernel_call();
        let original = || real::connect(fd, peer, len);
        sockets::with(Fd(fd), |socket| {
            connection::connect(socket, Fd(fd), address::read_destination(peer, len), &mut || check(original()))
        })
        .map_or_else(original, to_int)
    }

    fn shutdown | rshutdown(fd: c_int, how: c_int) -> c_int {
        thread::note_kernel_call();
        let original = || real::shutdown(fd, how);
        sockets::with(Fd(fd), |socket| connection::shutdown(socket, Fd(fd), how, &mut || check(original())))
            .map_or_else(original, to_int)
    }

    fn getsockname | rgetsockname(fd: c_int, target: *mut sockaddr, len: *mut socklen_t) -> c_int {
        match sockets::with(Fd(fd), |socket| connection::addresses(socket, Fd(fd))).flatten() {
            Some((local, _)) => to_int(address::write(local, target, len)),
            None => real::getsockname(fd, target, len),
        }
    }

    fn getpeername | rgetpeername(fd: c_int, target: *mut sockaddr, len: *mut socklen_t) -> c_int {
        match sockets::with(Fd(fd), |socket| connection::addresses(socket, Fd(fd))).flatten() {
            Some((_, peer)) => to_int(peer.ok_or(Errno::NOTCONN).and_then(|peer| address::write(peer, target, len))),
            None => real::getpeername(fd, target, len),
        }
    }
}
