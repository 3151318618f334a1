//! How one end of a lane asks to be woken, and how the other does that.
//!
//! A reader puts its request into the flags of the tail. The writer's compare-and-swap either comes first, and the reader
//! then sees the bytes, or it finds the request. A *nap* is a wait on a futex in the lane, and needs no descriptor. A
//! waiter that has other descriptors to watch leaves the address of its bell instead.

use super::naps::{Nap, flags_futex, room_futex};
use super::{KernelStatus, Lane};
use crate::bell::BellAddress;
use crate::layout::tail;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};

/// The reader's side.
impl Lane {
    /// Whether the peer could ring a bell of ours.
    #[inline]
    pub fn can_peer_ring(&self) -> bool {
        self.segment.inbound().shared.writer.can_ring.load(Relaxed) != 0
    }

    /// Has the peer ring this bell at its next write. The caller must check the ring once more.
    pub fn arm(&mut self, address: BellAddress) {
        let (word, wanted) = (&self.segment.inbound().shared.writer.tail, address.to_flags());
        let old = word.load(Acquire) & tail::BELL;
        if old != wanted {
            if old != 0 {
                word.fetch_and(!tail::BELL, AcqRel);
            }
            word.fetch_or(wanted, AcqRel);
        }
        self.refresh();
    }

    /// Whether the peer's next write would take the ring, as of the last `refresh`.
    pub fn is_peer_using_ring(&self) -> bool {
        self.is_ring_open && self.reader.tail() & tail::WRITABLE == tail::WRITABLE
    }

    /// Asks to be woken by the peer's next write. `None` if there is something to read, here or in the kernel, or if
    /// anything has changed since the last `refresh`.
    pub fn prepare_nap(&mut self, kernel_received: u64) -> Option<Nap> {
        let is_quiet = |lane: &Self| lane.kernel_status(kernel_received) == KernelStatus::Nothing;
        let (ring, seen) = (self.segment.inbound(), self.reader.tail());
        if self.known_unread().len() != 0 || !is_quiet(self) {
            return None;
        }
        ring.shared.writer.tail.compare_exchange(seen, seen | tail::NAPPING, AcqRel, Acquire).ok()?;
        self.refresh();
        if !is_quiet(self) {
            // Another thread of ours may be just about to wait, and would take our flag for its own.
            self.segment.clear_flags(self.segment.inbound(), 0);
            return None;
        }
        Some(Nap { word: flags_futex(self.segment.inbound()), expected: (seen | tail::NAPPING) as u32 })
    }
}

/// The writer's side.
impl Lane {
    pub fn set_can_ring(&self, can_ring: bool) {
        self.segment.outbound().shared.writer.can_ring.store(can_ring.into(), Relaxed);
    }

    /// Called when a bell could not be rung. The reader believes that it is still armed, so the ring must stay out of use
    /// until the reader has opened it anew.
    pub fn stop_ringing(&self) {
        self.set_can_ring(false);
        self.segment.clear_flags(self.segment.outbound(), tail::OPEN);
    }

    /// Whether the last write must be followed by `wake_reader`.
    #[inline(always)]
    pub fn owes_wake_up(&self) -> bool {
        self.writer.owes_wake_up()
    }

    /// Ends the reader's nap, if it has asked for that. Returns whether it had, and the bell that the caller must ring.
    pub fn wake_reader(&mut self) -> (bool, Option<BellAddress>) {
        let owed = self.writer.take_owed();
        if owed & tail::NAPPING != 0 {
            self.segment.wake(flags_futex(self.segment.outbound()));
        }
        (owed & tail::NAPPING != 0, BellAddress::from_flags(owed))
    }

    /// The bell that the reader has armed.
    pub fn armed_bell(&self) -> Option<BellAddress> {
        BellAddress::from_flags(self.segment.outbound().shared.writer.tail.load(Acquire))
    }

    /// Asks to be woken when the reader has emptied half of the ring, or all of the kernel's queue. `None` if a write of
    /// `len` bytes need not wait.
    pub fn prepare_nap_for_room(&mut self, len: usize) -> Option<Nap> {
        let most_unread = self.writer.capacity().saturating_sub(len.min(crate::PIECE_BYTES) as u32);
        let expected = most_unread.min(self.writer.capacity() / 2) + 1;
        self.segment.outbound().shared.reader.room_wanted.store(expected, SeqCst);
        runtime::sync::fence(SeqCst);
        let is_behind = self.is_behind(len);
        is_behind.then(|| Nap { word: room_futex(self.segment.outbound()), expected })
    }
}
