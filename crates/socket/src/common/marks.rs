//! What the holders of a socket tell each other when they share no memory.
//!
//! A mark is an open file description lock on one byte of the socket. It travels with the socket through `SCM_RIGHTS` and
//! exec, any holder can test or clear it, and it ends with the socket.
#![allow(unsafe_code)]

use libc::{F_GETLK, F_OFD_SETLK, F_RDLCK, F_UNLCK, F_WRLCK, c_int};
use std::ops::Range;
use sys::{Fd, kernel};

/// The marks lie between these offsets, and two apart, because the kernel would join neighbours into one lock.
const ALL: Range<i64> = FIRST_MARK..FIRST_MARK + 3 * REGION;
pub const FIRST_MARK: i64 = 1 << 62;
const REGION: i64 = 1 << 40;

/// How a socket reaches another program.
#[derive(Clone, Copy, PartialEq)]
pub enum Passage {
    Message,
    Exec,
}

#[derive(Clone, Copy)]
pub enum Mark {
    /// All earlier holders have closed the socket, and have passed it on just once.
    Released(Passage),
    /// A holder has started a program with the socket before its own sender had released it. A release no longer says
    /// which of the two is meant.
    Ambiguous,
    /// A holder that was not sure to be the only one has sent the socket in a message, so any process may have it.
    Escaped,
}

impl Mark {
    fn byte(self) -> Range<i64> {
        let index = match self {
            Self::Released(passage) => passage as i64,
            Self::Ambiguous => 2,
            Self::Escaped => 3,
        };
        ALL.start + 2 * index..ALL.start + 2 * index + 1
    }

    pub fn set(self, fd: Fd) {
        lock(fd, F_OFD_SETLK, F_RDLCK, self.byte());
    }

    pub fn clear(self, fd: Fd) {
        lock(fd, F_OFD_SETLK, F_UNLCK, self.byte());
    }

    pub fn is_set(self, fd: Fd) -> bool {
        find(fd, self.byte()).is_some()
    }
}

/// The offsets of this process's offers, or of anybody's.
fn offers(passage: Passage, only_own: bool) -> Range<i64> {
    let region = ALL.start + (1 + passage as i64) * REGION;
    let own = region + 4 * i64::from(rustix::process::getpid().as_raw_pid());
    if only_own { own..own + 4 } else { region..region + REGION }
}

/// Says that this process is passing the socket on, and which end of the connection that is. It replaces any earlier offer,
/// or a socket would collect one from each child that has ever started a program.
pub fn offer(fd: Fd, passage: Passage, is_connector: bool) {
    let offset = offers(passage, true).start + 2 * i64::from(is_connector);
    lock(fd, F_OFD_SETLK, F_UNLCK, offers(passage, false));
    lock(fd, F_OFD_SETLK, F_RDLCK, offset..offset + 1);
}

/// If there is such an offer, whether the socket is the end that has called `connect`. An exec keeps the process's id.
pub fn find_offer(fd: Fd, passage: Passage, only_own: bool) -> Option<bool> {
    find(fd, offers(passage, only_own)).map(|offset| offset % 4 != 0)
}

/// For a holder that has found itself to be the only one.
pub fn clear_all(fd: Fd) {
    lock(fd, F_OFD_SETLK, F_UNLCK, ALL);
}

/// It asks as for a lock of the process's, because the description's own locks would not conflict with themselves.
fn find(fd: Fd, bytes: Range<i64>) -> Option<i64> {
    lock(fd, F_GETLK, F_WRLCK, bytes).filter(|found| c_int::from(found.l_type) != F_UNLCK).map(|found| found.l_start)
}

fn lock(fd: Fd, command: c_int, kind: c_int, bytes: Range<i64>) -> Option<libc::flock> {
    let (l_start, l_len) = (bytes.start, bytes.end - bytes.start);
    let mut lock = libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start, l_len, l_pid: 0 };
    // SAFETY: the pointer is to a live record.
    let result =
        unsafe { kernel::raw(libc::SYS_fcntl, [fd.0 as usize, command as usize, &raw mut lock as usize, 0, 0]) };
    result.ok().map(|_| lock)
}
