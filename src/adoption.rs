//! Sockets that come from another program, or that this one passes on without following them.

use super::admission::admits;
use super::startup;
use runtime::critical;
use rustix::fs::{self, AtFlags, FileType};
use socket::calls::origin::{self, Api, Offer, Passage};
use socket::lifetime::is_retired;
use sys::{Fd, process, tcp};

/// For any other file than a socket it makes only a system call of the loader's, which no inherited seccomp filter forbids.
fn is_tcp_socket(fd: Fd) -> bool {
    let is_socket = |status: fs::Stat| FileType::from_raw_mode(status.st_mode) == FileType::Socket;
    startup::ensure();
    fd.0 >= 0
        && !is_retired()
        && !critical::is_open()
        && fs::statat(fd, "", AtFlags::EMPTY_PATH).is_ok_and(is_socket)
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
