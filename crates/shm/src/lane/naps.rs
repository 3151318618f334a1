//! The futexes in a lane on which its ends nap, and ending those naps.

use crate::layout::tail;
use crate::ring::Ring;
use crate::segment::Segment;
use std::sync::atomic::Ordering::SeqCst;

/// A futex of the segment, and the value that means that the wait goes on.
#[derive(Clone, Copy)]
pub struct Nap {
    pub word: *const u32,
    pub expected: u32,
}

/// The low half of the tail's word.
pub(super) fn flags_futex(ring: Ring) -> *const u32 {
    const { assert!(cfg!(target_endian = "little")) };
    std::ptr::from_ref(&ring.shared.writer.tail).cast()
}

pub(super) fn room_futex(ring: Ring) -> *const u32 {
    std::ptr::from_ref(&ring.shared.reader.room_wanted).cast()
}

/// The reader has just made room by a `SeqCst` step. So either it sees the writer's request, or the writer sees the room.
#[inline(always)]
fn wanted_room(ring: Ring) -> u32 {
    // Loom orders `SeqCst` steps only across a fence.
    #[cfg(loom)]
    runtime::sync::fence(SeqCst);
    ring.shared.reader.room_wanted.load(SeqCst)
}

impl Segment {
    /// Clears flags of a ring's tail, and ends the naps of its readers.
    pub(super) fn clear_flags(&self, ring: Ring, flags: u64) {
        if ring.shared.writer.tail.fetch_and(!(flags | tail::NAPPING), SeqCst) & tail::NAPPING != 0 {
            self.wake(flags_futex(ring));
        }
    }

    /// Ends the peer's wait for room, if so few `unread` bytes are what it waits for.
    pub(super) fn wake_writer(&self, unread: usize) {
        let wanted = &self.inbound().shared.reader.room_wanted;
        if wanted_room(self.inbound()) as usize > unread && wanted.swap(0, SeqCst) != 0 {
            self.wake(room_futex(self.inbound()));
        }
    }

    /// Called after a read, for a writer that may be waiting for room.
    #[inline(always)]
    pub(super) fn offer_room(&self) {
        if wanted_room(self.inbound()) != 0 {
            self.offer_room_to_waiter();
        }
    }

    #[cold]
    fn offer_room_to_waiter(&self) {
        let mut reader = crate::ring::Reader::NEW;
        reader.refresh(self.inbound());
        self.wake_writer(reader.unread(self.inbound()).len());
    }
}
