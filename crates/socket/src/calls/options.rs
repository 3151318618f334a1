//! Socket options, status flags and `ioctl`s that a fast path must know of, or must correct.

use super::kernel_call::Original;
use crate::interface::{ALWAYS, Event, Purpose, Report};
use crate::kinds::Kind;
use crate::lifetime::hand_over;
use crate::socket::Socket;
use libc::{IPPROTO_TCP, SOL_SOCKET, c_int};
use linux_raw_sys::net::{
    SO_PEEK_OFF, SO_TIMESTAMP_NEW, SO_TIMESTAMPING_NEW, SO_TIMESTAMPNS_NEW, SO_ZEROCOPY, TCP_INQ,
};
use shared::reason::Reason;
use sys::{Fd, Result};

/// Whether the option changes how unread bytes are read, so that the kernel must have all of them.
fn needs_unread_bytes(level: c_int, name: c_int, value: Result<c_int>) -> bool {
    match (level, name) {
        (SOL_SOCKET, libc::SO_RCVLOWAT) => matches!(value, Ok(..0 | 2..)),
        (SOL_SOCKET, _) if name as u32 == SO_PEEK_OFF => matches!(value, Ok(0..)),
        (IPPROTO_TCP, libc::TCP_ULP) => true,
        _ => false,
    }
}

/// Whether the option, when it is on, makes the kernel report on each later byte.
fn needs_later_bytes(level: c_int, name: c_int) -> bool {
    match level {
        SOL_SOCKET => {
            [libc::SO_TIMESTAMP, libc::SO_TIMESTAMPNS, libc::SO_TIMESTAMPING].contains(&name)
                || [SO_TIMESTAMP_NEW, SO_TIMESTAMPNS_NEW, SO_TIMESTAMPING_NEW, SO_ZEROCOPY].contains(&(name as u32))
        }
        IPPROTO_TCP => name == libc::TCP_REPAIR || name as u32 == TCP_INQ,
        _ => false,
    }
}

/// `value` is the option's first integer, if the program has given one.
pub fn set_option(
    socket: &Socket,
    fd: Fd,
    level: c_int,
    name: c_int,
    value: Result<c_int>,
    original: Original,
) -> Result<usize> {
    if needs_unread_bytes(level, name, value) {
        hand_over(socket, fd, Reason::SocketOption);
    }
    // Under the lock, so that a promotion sees the option either before or after the change.
    socket.call(fd, |kind, cx| {
        if needs_later_bytes(level, name) && value.is_ok_and(|value| value != 0) {
            kind.on(cx, Event::Demote(Reason::SocketOption));
        }
        if value.is_ok_and(|value| kind.intercept_option(cx, level, name, value)) {
            return Ok(0);
        }
        original().inspect(|_| kind.on(cx, Event::OptionSet { level, name, value: value.unwrap_or(0) }))
    })
}

/// Lets the kernel answer with `original`, and returns the value that must replace its answer, if any.
pub fn get_option(socket: &Socket, fd: Fd, level: c_int, name: c_int, original: Original) -> Result<Option<c_int>> {
    socket.call(fd, |kind, cx| {
        // A direct connect that has failed starts its TCP connect here, whose state the caller is asking for.
        kind.follow_connect(cx);
        if (level, name) == (SOL_SOCKET, libc::SO_ERROR) && cx.attachments().has_segment() {
            kind.advance(cx, 0, Purpose::KernelEvent(ALWAYS));
        }
        original().map(|_| kind.option(cx, level, name))
    })
}

/// Wraps a call that may change `O_NONBLOCK`, or turn `O_ASYNC` on.
pub fn set_status(
    socket: &Socket,
    fd: Fd,
    is_nonblocking: Option<bool>,
    is_async: bool,
    original: Original,
) -> Result<usize> {
    socket.call(fd, |kind, cx| {
        if is_async {
            kind.on(cx, Event::UnseenWait);
        }
        original().inspect(|_| is_nonblocking.into_iter().for_each(|is_on| cx.preferences.set_nonblocking(is_on)))
    })
}

/// What `FIONREAD` reports. The kernel must be asked first, or bytes that are recalled in between would count twice.
pub fn unread(socket: &Socket, fd: Fd, in_kernel: usize) -> Result<usize> {
    socket.call(fd, |kind, cx| kind.unread(cx, in_kernel))
}

/// Whether unread bytes come before the kernel's next one, so that a read is not at the urgent mark yet.
pub fn has_bytes_first(socket: &Socket, fd: Fd) -> bool {
    socket.call(fd, Kind::has_bytes_first)
}

/// The bytes that `SIOCOUTQ` must add to the kernel's.
pub fn unsent(socket: &Socket) -> usize {
    socket.lock().kind().unsent()
}

pub fn report(socket: &Socket, fd: Fd) -> Report {
    socket.call(fd, |kind, cx| {
        kind.refresh(cx);
        cx.complete_report(kind.report(cx))
    })
}
