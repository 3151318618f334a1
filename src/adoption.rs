//! Sockets that come from another program, or that this one passes on without following them.

use super::admission::{admits, may_make_calls};
use super::startup;
use runtime::critical;
use socket::calls::origin::{self, Api, Offer, Passage};
use socket::lifetime::is_retired;
use sys::{Fd, kernel, process, tcp};

fn is_tcp_socket(fd: Fd) -> bool {
    startup::ensure();
    !is_retired()
        && !critical::is_open()
        && kernel::is_socket(fd)
        && may_make_calls()
        && tcp::integer_option(fd, libc::SOL_SOCKET, libc::SO_PROTOCOL) == Ok(libc::IPPROTO_TCP)
}

/// Follows the file that has just arrived, if it is a connection that its sender has offered.
pub fn adopt(fd: Fd, passage: Passage) {
    if is_tcp_socket(fd)
        && process::is_preloaded()
        && let Some(offer) = Offer::find(fd, passage)
        && admits(Api::Libc)
    {
        critical::section(|| offer.accept(fd));
    }
}

/// See [`origin::note_escape`].
pub fn note_escape(fd: Fd) {
    if is_tcp_socket(fd) {
        origin::note_escape(fd);
    }
}
