//! Makes a recall possible again after a write that has bypassed the writer's hooks.
//!
//! Such bytes reach the kernel ahead of the ring's unread ones, which belong before them. The reader takes them out of the
//! kernel, and puts them into the ring behind those. The ring is then the stream's tail again, at a later offset.

use super::Lane;
use crate::layout::{IN_ORDER, RING_BYTES, position_of, word_at};
use crate::ring::{PIECE_BYTES, Unread};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

impl Lane {
    /// Whether any holder of our socket has called `put_back`.
    pub fn has_put_back(&self) -> bool {
        self.segment.inbound().shared.recall.put_back_limit.load(Acquire) != 0
    }

    /// Whether the writer has begun to recall bytes that were put back, and has not found that they went in order.
    pub fn is_put_back_in_doubt(&mut self) -> bool {
        self.has_put_back()
            && self.is_peer_recalling()
            && self.segment.inbound().shared.recall.sent.load(Acquire) & IN_ORDER == 0
    }

    /// The positions between which the bytes go. A writer copies a piece to its tail before it finds that the ring is
    /// closed, and may do so at any later time. So the first call moves them out of its reach.
    fn room_for(&self, unread: Unread) -> (u32, u32) {
        match self.segment.inbound().shared.recall.put_back_limit.load(Acquire) {
            0 => (self.arrivals().wrapping_add(PIECE_BYTES as u32), self.arrivals().wrapping_add(RING_BYTES)),
            limit => (unread.position(), position_of(limit)),
        }
    }

    /// How many bytes `put_back` takes.
    pub fn room_to_put_back(&self, unread: Unread) -> usize {
        let (start, limit) = self.room_for(unread);
        limit.wrapping_sub(start).min(RING_BYTES) as usize
    }

    /// `bytes` are a copy of `unread`, and then what has since been read from the kernel. The lane must be detached. Returns
    /// false if anybody has taken from `unread` meanwhile, so that the stream can no longer be put right.
    #[must_use]
    pub fn put_back(&mut self, unread: Unread, bytes: &[u8]) -> bool {
        let (ring, (start, limit)) = (self.segment.inbound(), self.room_for(unread));
        let (shared, end) = (ring.shared, start.wrapping_add(bytes.len() as u32));
        shared.recall.put_back_limit.store(word_at(limit) | 1, Release);
        let [first, second] = ring.parts(self.reader.origin(), start, bytes.len() as u32);
        first.write(&bytes[..first.len()]);
        second.write(&bytes[first.len()..][..second.len()]);
        if shared.reader.head.compare_exchange(word_at(unread.position()), word_at(start), AcqRel, Acquire).is_err() {
            return false;
        }
        let _ = shared.writer.tail.fetch_update(AcqRel, Acquire, |word| Some(word_at(end) | u64::from(word as u32)));
        // Last, because the writer refuses every recall until this offset equals its count.
        shared.recall.kernel_offset.fetch_add(bytes.len().saturating_sub(unread.len()) as u64, AcqRel);
        self.show_all();
        true
    }
}
