//! `bind`, `connect`, `shutdown`, and the calls that ask for addresses.

use super::driver::retry;
use super::kernel_call::{Original, pass_through};
use crate::common::ForkRole;
use crate::interface::Direction;
use crate::kinds::{ConnectStep, Destination, Kind};
use crate::socket::Socket;
use libc::c_int;
use std::net::{Shutdown, SocketAddr};
use sys::{Errno, Fd, Result, kernel};

/// Whether the socket's addresses are `AF_IB` ones.
pub fn is_native(socket: &Socket) -> bool {
    socket.lock().common().preferences.native_address().is_some()
}

/// `None` leaves the call to the kernel. `native_address` reads the program's argument as an `AF_IB` address.
pub fn bind(socket: &Socket, fd: Fd, native_address: impl FnOnce() -> Result<SocketAddr>) -> Option<Result<usize>> {
    socket.call(fd, |kind, cx| kind.bind(cx, native_address)).map(|result| result.map(|()| 0))
}

pub fn connect(socket: &Socket, fd: Fd, destination: Destination, original: Original) -> Result<usize> {
    let call = match socket.call(fd, |kind, cx| kind.begin_connect(cx, destination)) {
        ConnectStep::Finished(result) => return result,
        ConnectStep::AwaitDirect => return await_direct(socket, fd, destination),
        ConnectStep::UseKernel(call) => call,
    };
    let result = pass_through(original);
    socket.call(fd, |kind, cx| {
        kind.end_connect(cx, call, result);
        let has_begun = matches!(destination, Destination::Address(_))
            && matches!(result, Ok(_) | Err(Errno::INPROGRESS | Errno::INTR));
        if has_begun && kind.is_in_fork_mode() {
            socket.fork_switch().expect(ForkRole::Client);
        }
    });
    result
}

fn await_direct(socket: &Socket, fd: Fd, destination: Destination) -> Result<usize> {
    let connected = retry((socket, fd), Direction::Send, true, || socket.call(fd, Kind::poll_direct_connect));
    let connected = connected.and_then(|is_direct| match destination {
        _ if is_direct => Ok(0),
        // The TCP connect has begun without blocking, and a second call waits for its outcome.
        Destination::Address(address) => {
            let live = socket.call(fd, |_, cx| cx.fd());
            runtime::sleep((), |()| kernel::connect(live, address))
        }
        Destination::Nowhere | Destination::Other => Err(Errno::INVAL),
    });
    match connected {
        Ok(_) | Err(Errno::ISCONN) => {
            socket.call(fd, Kind::note_connected);
            Ok(0)
        }
        // `SO_SNDTIMEO` has run out.
        Err(Errno::AGAIN | Errno::ALREADY) => Err(Errno::INPROGRESS),
        failure => failure,
    }
}

pub fn shutdown(socket: &Socket, fd: Fd, how: c_int, original: Original) -> Result<usize> {
    let how = match how {
        libc::SHUT_RD => Shutdown::Read,
        libc::SHUT_WR => Shutdown::Write,
        libc::SHUT_RDWR => Shutdown::Both,
        _ => return original(),
    };
    // The lock is held until the kernel has been told, so that no send falls between the route's part and the FIN.
    socket.call(fd, |kind, cx| match kind.shut_down(cx, how)? {
        Some(for_kernel) if for_kernel == how => original(),
        Some(_) => rustix::net::shutdown(cx.fd(), rustix::net::Shutdown::Write).map(|()| 0),
        None => Ok(0),
    })
}

/// The local and the peer's address, if the kernel socket does not have them.
pub fn addresses(socket: &Socket, fd: Fd) -> Option<(SocketAddr, Option<SocketAddr>)> {
    socket.call(fd, Kind::addresses)
}
