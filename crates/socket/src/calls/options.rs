//! Socket options, status flags and `ioctl`s that a fast path must know of, or must correct.

use super::kernel_call::Original;
use crate::common::{Context, kernel_options, may_any_report_unread};
use crate::interface::{ALWAYS, Event, Purpose, Report};
use crate::kinds::Kind;
use crate::lifetime::hand_over;
use crate::socket::{Socket, with};
use libc::{IPPROTO_TCP, SOL_SOCKET, c_int};
use shared::reason::Reason;
use sys::{Fd, Result};

/// `value` is the option's first integer, if the program has given one.
pub fn set_option(
    socket: &Socket,
    fd: Fd,
    level: c_int,
    name: c_int,
    value: Result<c_int>,
    original: Original,
) -> Result<usize> {
    let needs_kernel = kernel_options::is_on(level, name, value.ok());
    let raises_mark = (level, name) == (SOL_SOCKET, libc::SO_RCVLOWAT) && matches!(value, Ok(..0 | 2..));
    // Under the lock, so that a promotion sees the option either before or after the change.
    let mut locked = socket.lock();
    let can_follow =
        |kind: &mut Kind, cx: &mut Context| kind.can_suspend(cx) && (raises_mark || kind.suspend_for_option(cx));
    if (needs_kernel || raises_mark) && !locked.call(fd, can_follow) {
        drop(locked);
        if raises_mark || kernel_options::concerns_unread_bytes(level, name) {
            hand_over(socket, fd, Reason::SocketOption);
        }
        locked = socket.lock();
        locked.call(fd, |kind, cx| kind.on(cx, Event::Demote(Reason::SocketOption)));
    }
    locked.call(fd, |kind, cx| {
        if value.is_ok_and(|value| kind.intercept_option(cx, level, name, value)) {
            return Ok(0);
        }
        if needs_kernel && !kernel_options::concerns_unread_bytes(level, name) {
            cx.attachments().error_queue().leave_to_program(cx.fd());
        }
        let result = original().inspect(|_| kind.on(cx, Event::OptionSet { level, name, value: value.unwrap_or(0) }));
        // In repair mode the program can rewrite the connection's byte counts.
        if result.is_ok() && needs_kernel && (level, name) == (IPPROTO_TCP, libc::TCP_REPAIR) {
            kind.on(cx, Event::Demote(Reason::SocketOption));
        } else if kernel_options::contains(level, name) {
            cx.read_options();
            kind.refresh(cx);
            cx.publish(kind.report(cx));
        }
        result
    })
}

/// The value of `TCP_CM_INQ` for a `recvmsg` that the kernel has not served, if the socket has `TCP_INQ`.
#[inline(always)]
pub fn unread_hint(fd: Fd) -> Option<usize> {
    #[inline(never)]
    fn ask(fd: Fd) -> Option<usize> {
        with(fd, |socket| socket.call(fd, |kind, cx| cx.preferences.reports_unread().then(|| kind.unread_hint(cx))))?
    }
    may_any_report_unread().then(|| ask(fd))?
}

/// Lets the kernel answer with `original`, and returns the value that must replace its answer, if any.
pub fn get_option(socket: &Socket, fd: Fd, level: c_int, name: c_int, original: Original) -> Result<Option<c_int>> {
    socket.call(fd, |kind, cx| {
        // A direct connect that has failed starts its TCP connect here, whose state the caller is asking for.
        kind.follow_connect(cx);
        if (level, name) == (SOL_SOCKET, libc::SO_ERROR) && cx.attachments().has_segment() {
            kind.advance(cx, 0, Purpose::KernelEvent(ALWAYS));
        }
        if (level, name) == (IPPROTO_TCP, libc::TCP_SAVED_SYN) {
            cx.take_saved_syn();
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
        let report = cx.complete_report(kind.report(cx));
        Report { path: report.path.or_switched_off(), ..report }
    })
}
