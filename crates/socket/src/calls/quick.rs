//! The short way of the commonest call: one that a fast path serves at once.
//!
//! It never waits, so it needs no clean-up handler for cancellation. If it declines a call, nothing has moved, and the
//! call takes the general way through the driver.

use crate::common::{Common, urings};
use crate::kinds::Kind;
use crate::socket::SOCKETS;
use libc::{MSG_DONTWAIT, MSG_MORE, MSG_NOSIGNAL, c_int};
use runtime::critical;
use runtime::published::is_switched_off;
use runtime::signal::bus;
use shm::PIECE_BYTES;
use sys::Fd;
use sys::buffer::{Sink, Source};

pub use crate::common::has_any_had_lane as may_serve;

#[inline(always)]
fn with_kind(fd: Fd, call: impl FnOnce(&mut Kind, &Common) -> Option<usize>) -> Option<usize> {
    critical::cancellation_point();
    critical::section(
        #[inline(always)]
        || {
            // Sockets without shared memory have no short way, and are spared the lock.
            let socket = SOCKETS.get(fd.0).filter(|socket| socket.attachments().has_segment() && !is_switched_off())?;
            bus::prepare_copy();
            let mut locked = socket.lock();
            let (kind, common) = locked.parts();
            if common.descriptors.contains(fd) && !common.kernel.has_deferred_error() {
                call(kind, common)
            } else {
                None
            }
        },
    )
}

#[inline(always)]
pub fn send(fd: Fd, source: Source, flags: c_int) -> Option<usize> {
    // A write of up to one piece goes whole or not at all.
    if flags & !(MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE) != 0 || !(1..=PIECE_BYTES).contains(&source.remaining()) {
        return None;
    }
    with_kind(
        fd,
        #[inline(always)]
        |kind, common| if urings::has_unseen_submissions() { None } else { kind.send_at_once(common, source) },
    )
}

#[inline(always)]
pub fn receive(fd: Fd, sink: Sink, flags: c_int) -> Option<usize> {
    if flags & !(MSG_DONTWAIT | MSG_NOSIGNAL) != 0 {
        return None;
    }
    with_kind(
        fd,
        #[inline(always)]
        |kind, common| kind.receive_at_once(common, sink, flags),
    )
}
