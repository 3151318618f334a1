//! Which descriptors the library follows. A hook passes a call on any other straight to libc.

use super::epoll::{SETS, is_set};
use crate::socket::SOCKETS;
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
