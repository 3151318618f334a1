//! What closing, duplicating and passing a descriptor mean for sockets and epoll sets alike.

use super::epoll::{self, SETS};
use super::poll::concerns_us;
use crate::{SOCKETS, lifetime};
use runtime::critical;
use shared::reason::Reason;
use shm::rendezvous;
use std::ops::RangeInclusive;
use std::os::fd::RawFd;
use sys::{Fd, process};

/// Called just before `fd` is closed or replaced.
#[inline]
pub fn closing(fd: Fd) {
    if concerns_us(fd) {
        critical::section(|| {
            lifetime::closing(fd);
            if epoll::is_set(fd) && process::owns_memory() {
                epoll::release(fd);
            }
        });
    }
}

pub fn closing_all(range: RangeInclusive<RawFd>) {
    SETS.numbers(range.clone()).chain(SOCKETS.numbers(range)).for_each(|fd| closing(Fd(fd)));
}

/// `new` has just become another number for `fd`'s file.
#[inline]
pub fn duplicated(fd: Fd, new: Fd) {
    if fd != new && crate::with(fd, |socket| lifetime::duplicated(socket, fd, new)).is_none() && epoll::is_set(fd) {
        critical::section(|| epoll::duplicated(fd, new));
    }
}

/// The program has run out of descriptors. Returns whether we had any that we can do without.
#[cold]
pub fn give_way() -> bool {
    let (has_meetings, may_have_links) = (rendezvous::has_listeners(), lifetime::may_have_rdma_left());
    if !(has_meetings || may_have_links) || critical::is_open() || !process::owns_memory() {
        return false;
    }
    critical::section(|| {
        lifetime::end_meetings();
        lifetime::give_up_links() || has_meetings
    })
}

/// `fd` is about to go to code that knows only the kernel.
pub fn handing_over(fd: Fd, reason: Reason) {
    if crate::with(fd, |socket| lifetime::hand_over(socket, fd, reason)).is_none() && epoll::is_set(fd) {
        critical::section(|| epoll::note_polled(fd));
    }
}
