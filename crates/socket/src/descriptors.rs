//! What closing, duplicating and passing a descriptor mean for sockets and epoll sets alike.

use crate::common::{Context, urings};
use crate::interface::Event;
use crate::kinds::Kind;
use crate::mux::epoll::{self, SETS};
use crate::socket::{SOCKETS, with};
use crate::{lifetime, mux, routes};
use runtime::critical;
use shared::reason::Reason;
use std::ops::RangeInclusive;
use std::os::fd::RawFd;
use sys::{Fd, process};

/// Called just before `fd` is closed or replaced.
#[inline]
pub fn closing(fd: Fd) {
    if is_followed(fd) {
        critical::section(|| {
            lifetime::closing(fd);
            if urings::contains(fd) && process::owns_memory() {
                urings::forget(fd);
            }
            if epoll::is_set(fd) && process::owns_memory() {
                epoll::release(fd);
            }
        });
    }
}

pub fn closing_all(range: RangeInclusive<RawFd>) {
    let numbers = SETS.numbers(range.clone()).chain(SOCKETS.numbers(range.clone())).chain(urings::numbers(range));
    numbers.for_each(|fd| closing(Fd(fd)));
}

/// The kernel has just handed out the number `fd`. If we know a socket or a set by it, that was closed past our hooks.
#[inline(always)]
pub fn opened(fd: Fd) {
    if mux::concerns_us(fd) {
        forget_closed(fd);
    }
}

#[cold]
fn forget_closed(fd: Fd) {
    if !critical::is_open() && !lifetime::are_tables_split() && process::owns_memory() {
        critical::section(|| {
            lifetime::forget(fd);
            epoll::forget(fd);
        });
    }
}

/// Announces that `fd` is one of several that are about to be handed over, so that the waits for their peers overlap.
pub fn prepare_hand_over(fd: Fd, reason: Reason) {
    with(fd, |socket| socket.call(fd, |kind, cx| kind.on(cx, Event::PrepareHandOver(reason))));
}

/// `fd` is about to be sent with `SCM_RIGHTS`. Returns whether it is a socket of ours, which `handing_over` must follow.
pub fn sending(fd: Fd) -> bool {
    let prepare = |kind: &mut Kind, cx: &mut Context| {
        kind.offer_in_message(cx);
        kind.on(cx, Event::PrepareHandOver(Reason::HandedOver));
    };
    with(fd, |socket| socket.call(fd, prepare)).is_some()
}

/// `new` has just become another number for `fd`'s file.
#[inline]
pub fn duplicated(fd: Fd, new: Fd) {
    if fd != new && with(fd, |socket| lifetime::duplicated(socket, fd, new)).is_none() && epoll::is_set(fd) {
        critical::section(|| epoll::duplicated(fd, new));
    }
}

/// The program has run out of descriptors. Closes some of ours that we can do without, and returns whether there were any.
#[cold]
pub fn make_room() -> bool {
    let may_have_any = routes::has_spare_descriptors() || lifetime::may_have_rdma_left();
    may_have_any && !critical::is_open() && process::owns_memory() && critical::section(lifetime::shed_descriptors)
}

/// `fd` is about to go to code that knows only the kernel.
pub fn handing_over(fd: Fd, reason: Reason) {
    if with(fd, |socket| lifetime::hand_over(socket, fd, reason)).is_none() && epoll::is_set(fd) {
        critical::section(|| epoll::note_polled(fd));
    }
}

/// Whether `closing` has anything to do.
#[inline]
pub fn is_followed(fd: Fd) -> bool {
    mux::concerns_us(fd) || urings::contains(fd)
}
