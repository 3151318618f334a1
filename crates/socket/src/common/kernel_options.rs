//! The socket options that work only if the kernel sees every byte.

use libc::{IPPROTO_TCP, SOL_SOCKET, c_int};
use linux_raw_sys::net::{SO_PEEK_OFF, SO_TIMESTAMP_NEW, SO_TIMESTAMPING_NEW, SO_TIMESTAMPNS_NEW, SO_ZEROCOPY};
use sys::{Fd, tcp};

const PEEK_OFFSET: (c_int, c_int) = (SOL_SOCKET, SO_PEEK_OFF as c_int);
const UPPER_LAYER: (c_int, c_int) = (IPPROTO_TCP, libc::TCP_ULP);
const ALL: [(c_int, c_int); 10] = [
    PEEK_OFFSET,
    UPPER_LAYER,
    (SOL_SOCKET, libc::SO_TIMESTAMP),
    (SOL_SOCKET, libc::SO_TIMESTAMPNS),
    (SOL_SOCKET, libc::SO_TIMESTAMPING),
    (SOL_SOCKET, SO_TIMESTAMP_NEW as c_int),
    (SOL_SOCKET, SO_TIMESTAMPNS_NEW as c_int),
    (SOL_SOCKET, SO_TIMESTAMPING_NEW as c_int),
    (SOL_SOCKET, SO_ZEROCOPY as c_int),
    (IPPROTO_TCP, libc::TCP_REPAIR),
];

pub fn contains(level: c_int, name: c_int) -> bool {
    ALL.contains(&(level, name))
}

/// Whether this value switches one of them on. `None` is a value that is too short for an integer.
pub fn is_on(level: c_int, name: c_int, value: Option<c_int>) -> bool {
    match (level, name) {
        PEEK_OFFSET => value.is_some_and(|offset| offset >= 0),
        // Its value is a name, of any length.
        UPPER_LAYER => value != Some(0),
        _ => contains(level, name) && value.is_some_and(|value| value != 0),
    }
}

/// Whether the option changes how unread bytes are read. The others make the kernel report on later ones.
pub fn concerns_unread_bytes(level: c_int, name: c_int) -> bool {
    [PEEK_OFFSET, UPPER_LAYER].contains(&(level, name))
}

/// Asks the kernel, since a listener or another holder may have set one.
pub(super) fn is_any_on(fd: Fd) -> bool {
    ALL.into_iter()
        .any(|(level, name)| tcp::integer_option(fd, level, name).is_ok_and(|it| is_on(level, name, Some(it))))
}
