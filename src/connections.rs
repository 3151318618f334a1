//! Calls that make, name and end connections.

use super::admission::admits;
use super::opening::{note_new, with_room, with_room_for_socket};
use super::{address, startup, to_int};
use libc::{c_int, sockaddr, socklen_t};
use runtime::{critical, thread};
use socket::calls::origin::{self, Api};
use socket::descriptors;
use socket::{Destination, calls, lifetime};
use sys::AF_IB;
use sys::errno::check;
use sys::{Errno, Fd, process, real, tcp};

/// Makes a socket, and tracks it if it could use a fast path.
pub fn open(domain: c_int, flags: c_int, protocol: c_int, api: Api) -> c_int {
    let kind = flags & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
    let is_stream = kind == libc::SOCK_STREAM && [0, libc::IPPROTO_TCP].contains(&protocol);
    let is_native = domain == AF_IB && api == Api::Rsocket && is_stream;
    // SAFETY: takes no pointers.
    let fd = with_room(|| unsafe { real::socket(if is_native { libc::AF_INET } else { domain }, flags, protocol) });
    let is_ip = [libc::AF_INET, libc::AF_INET6].contains(&domain);
    if fd >= 0 && is_ip && kind == libc::SOCK_DGRAM && [0, libc::IPPROTO_UDP].contains(&protocol) {
        startup::ensure();
        if !lifetime::is_retired()
            && origin::wants_datagram(api, domain)
            && admits(api)
            && let Err(error) = critical::section(|| origin::track_datagram(Fd(fd), api, flags))
        {
            return to_int(Err(discard(Fd(fd), error)));
        }
    }
    if fd >= 0 && is_stream && (is_native || is_ip) && admits(api) {
        critical::section(|| origin::track_stream(Fd(fd), api, domain, flags));
    }
    fd
}

/// Closes a new descriptor whose call is about to fail.
fn discard(fd: Fd, error: Errno) -> Errno {
    descriptors::closing(fd);
    // SAFETY: the program never learns of this descriptor.
    unsafe { rustix::io::close(fd.0) };
    error
}

unsafe fn accept_with(
    fd: c_int,
    peer: *mut sockaddr,
    len: *mut socklen_t,
    flags: c_int,
    call: impl Fn(c_int) -> c_int,
) -> c_int {
    let accept = |listener: &_| calls::accept(listener, Fd(fd), flags, &mut |fd| check(call(fd.0)));
    with_room_for_socket(|| match socket::with(Fd(fd), |listener| accept(listener)) {
        Some(Ok((new, Some(address)))) if !peer.is_null() => {
            // SAFETY: the caller vouches for the pointers.
            to_int(match unsafe { address::write_for(new, address, peer, len) } {
                Ok(_) => Ok(new.0 as usize),
                Err(error) => Err(discard(new, error)),
            })
        }
        Some(result) => to_int(result.map(|(new, _)| new.0 as usize)),
        // The listener was inherited, but the connection starts its life here.
        None => {
            let new = note_new(call(fd));
            let is_tcp = || tcp::integer_option(Fd(new), libc::SOL_SOCKET, libc::SO_PROTOCOL) == Ok(libc::IPPROTO_TCP);
            if new >= 0
                && !lifetime::is_retired()
                && !critical::is_open()
                && process::is_preloaded()
                && is_tcp()
                && admits(Api::Libc)
            {
                critical::section(|| origin::track_orphan(Fd(new), flags));
            }
            new
        }
    })
}

export! {
    fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
        open(domain, kind, protocol, Api::Libc)
    }

    fn bind | rbind(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int {
        let ours = socket::with(Fd(fd), |socket| calls::bind(socket, Fd(fd), || address::read_native(address, len)));
        ours.flatten().map_or_else(|| real::bind(fd, address, len), to_int)
    }

    fn listen | rlisten(fd: c_int, backlog: c_int) -> c_int {
        let original = || real::listen(fd, backlog);
        socket::with(Fd(fd), |socket| calls::listen(socket, Fd(fd), backlog, &mut || check(original())))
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
        socket::with(Fd(fd), |socket| {
            let destination = match calls::is_native(socket) {
                true => Destination::Address(address::read_native(peer, len)?),
                false => address::read_destination(peer, len),
            };
            calls::connect(socket, Fd(fd), destination, &mut || check(original()))
        })
        .map_or_else(original, to_int)
    }

    fn shutdown | rshutdown(fd: c_int, how: c_int) -> c_int {
        thread::note_kernel_call();
        let original = || real::shutdown(fd, how);
        socket::with(Fd(fd), |socket| calls::shutdown(socket, Fd(fd), how, &mut || check(original())))
            .map_or_else(original, to_int)
    }

    fn getsockname | rgetsockname(fd: c_int, target: *mut sockaddr, len: *mut socklen_t) -> c_int {
        match socket::with(Fd(fd), |socket| calls::addresses(socket, Fd(fd))).flatten() {
            Some((local, _)) => to_int(address::write_for(Fd(fd), local, target, len)),
            None => real::getsockname(fd, target, len),
        }
    }

    fn getpeername | rgetpeername(fd: c_int, target: *mut sockaddr, len: *mut socklen_t) -> c_int {
        match socket::with(Fd(fd), |socket| calls::addresses(socket, Fd(fd))).flatten() {
            Some((_, peer)) => to_int(peer.ok_or(Errno::NOTCONN).and_then(|peer| address::write_for(Fd(fd), peer, target, len))),
            None => real::getpeername(fd, target, len),
        }
    }
}
