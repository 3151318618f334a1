//! Which descriptors the library follows. A hook passes a call on any other straight to libc.

use super::epoll::{SETS, is_set, note_polled_early};
use crate::socket::SOCKETS;
use runtime::signal;
use sys::Fd;

/// Whether `fd` is a socket or an epoll set of ours. It takes no lock.
#[inline]
pub fn concerns_us(fd: Fd) -> bool {
    SOCKETS.contains(fd.0) || is_set(fd)
}

/// Whether any descriptor is.
pub fn may_concern_us() -> bool {
    !(SOCKETS.is_empty() && SETS.is_empty())
}

/// Whether the kernel alone can serve a `poll` of these, because the process has made no socket yet. Signal handlers are
/// not wrapped until then, so it takes no lock.
#[inline]
pub fn is_before_first_socket(polled: impl Iterator<Item = Fd>) -> bool {
    if signal::is_wrapping() {
        return false;
    }
    polled.for_each(note_polled_early);
    !signal::is_wrapping()
}
