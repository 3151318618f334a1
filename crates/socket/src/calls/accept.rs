//! `listen` and `accept`.

use super::driver::retry;
use super::kernel_call::Original;
use crate::common::{ForkRole, statistics};
use crate::interface::{Direction, INPUT};
use crate::kinds::{AcceptStep, Inherited};
use crate::lifetime;
use crate::socket::{Socket, with};
use libc::c_int;
use runtime::critical::shielded;
use rustix::fd::{AsRawFd, IntoRawFd};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use std::net::SocketAddr;
use sys::{Errno, Fd, Result, kernel, tcp};

enum Accepted {
    Kernel(usize),
    Direct(rdma::Stream),
}

pub fn listen(socket: &Socket, fd: Fd, backlog: c_int, original: Original) -> Result<usize> {
    socket.call(fd, |kind, cx| kind.listen(cx, backlog as u32, original)).map(|()| 0)
}

/// Returns the new descriptor, and the peer's address if the kernel has not reported it. `original` is the kernel's
/// accept on the descriptor that it is given.
pub fn accept(
    listener: &Socket,
    fd: Fd,
    flags: c_int,
    original: &mut dyn FnMut(Fd) -> Result<usize>,
) -> Result<(Fd, Option<SocketAddr>)> {
    statistics::share_after_fork();
    let are_flags_valid = flags & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) == 0;
    let accepted = if listener.may_have_own_events() && are_flags_valid {
        let blocks = listener.call(fd, |kind, cx| kind.blocks(cx, 0));
        retry((listener, fd), Direction::Receive, blocks, || try_accept(listener, fd, blocks, original))?
    } else {
        Accepted::Kernel(runtime::sleep((), |()| original(fd))?)
    };
    let (inherited, fd) = listener.call(fd, |kind, cx| (kind.inheritance(cx), cx.fd()));
    match accepted {
        Accepted::Kernel(number) => Ok((adopt_accepted(Fd(number as c_int), flags, inherited), None)),
        Accepted::Direct(stream) => {
            let peer = stream.peer_address();
            shielded(|| adopt_direct(fd, stream, flags, inherited)).map(|new| (new, Some(peer)))
        }
    }
}

fn try_accept(
    listener: &Socket,
    fd: Fd,
    blocks: bool,
    original: &mut dyn FnMut(Fd) -> Result<usize>,
) -> Result<Accepted> {
    loop {
        let (step, fd) = listener.call(fd, |kind, cx| (kind.try_accept(cx, blocks), cx.fd()));
        match step {
            AcceptStep::UseKernel => return runtime::sleep((), |()| original(fd)).map(Accepted::Kernel),
            AcceptStep::KernelIsReady(turn) => {
                // Another thread may have had its turn since the check, and the kernel's call would then block.
                let accept =
                    |_: &mut _| if kernel::events_now(fd, INPUT) != 0 { original(fd) } else { Err(Errno::AGAIN) };
                match runtime::sleep(turn, accept) {
                    Err(Errno::AGAIN) => {}
                    result => return result.map(Accepted::Kernel),
                }
            }
            // The other thread is between its check and its accept, which takes no time once it runs.
            AcceptStep::Contended => {
                rustix::thread::sched_yield();
                return Err(Errno::AGAIN);
            }
            AcceptStep::Direct(stream) => return Ok(Accepted::Direct(stream)),
            AcceptStep::WouldBlock => return Err(Errno::AGAIN),
        }
    }
}

/// Starts to follow a connection that the kernel has accepted. `flags` are those of `accept4`.
pub fn adopt_accepted(fd: Fd, flags: c_int, inherited: Inherited) -> Fd {
    if let Some(socket) = lifetime::track(fd, flags, inherited) {
        socket.call(fd, |kind, cx| {
            kind.note_accepted(cx);
            if kind.is_in_fork_mode() {
                socket.fork_switch().expect(ForkRole::Server);
            }
        });
    }
    fd
}

/// Gives a connection from RDMA an unconnected kernel socket to be its descriptor.
fn adopt_direct(listener: Fd, stream: rdma::Stream, flags: c_int, inherited: Inherited) -> Result<Fd> {
    let family = if tcp::local_address(listener)?.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let placeholder = net::socket_with(family, SocketType::STREAM, SocketFlags::from_bits_retain(flags as u32), None)?;
    tcp::copy_options(listener, &placeholder);
    let (new, peer) = (Fd(placeholder.as_raw_fd()), stream.peer_address());
    lifetime::track(new, flags, inherited);
    let adopt = |socket: &Socket| {
        socket.call(new, |kind, cx| {
            let is_adopted = kind.become_direct(cx, stream, peer) && kind.poll_direct_connect(cx) == Ok(true);
            kind.note_connected(cx);
            is_adopted
        })
    };
    if with(new, |socket| adopt(socket)) != Some(true) {
        lifetime::closing(new);
        return Err(Errno::CONNABORTED);
    }
    Ok(Fd(placeholder.into_raw_fd()))
}
