//! Takes unread bytes back out of the outbound ring, and sends them through the kernel.
//!
//! All of a recall's state is in shared memory. So the writer's service thread can make one while the program is busy
//! elsewhere, and so can any other holder of the socket, also after the writer has died in the middle of its own. The
//! caller makes sure that only one recall of a ring runs at a time.

use super::layout::{EXACT, IN_ORDER, RECALLED, RING_BYTES, position_of, tail, word_at};
use super::segment::Segment;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use sys::memory::Span;

/// The sending side of the kernel socket.
pub trait KernelWriter {
    /// How many bytes have ever been written to it. `None` if it takes no more.
    fn written(&mut self) -> Option<u64>;
    /// Sends as much as it takes without blocking, and returns how many bytes that was.
    fn send(&mut self, parts: [Span; 2]) -> usize;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Recall {
    /// Every byte has been read, or is in the kernel.
    Done,
    /// The kernel has taken only a part. No other bytes may be written until a later recall has sent the rest.
    Short,
    /// The bytes stay in the ring, because the kernel has later ones already or takes no more. A reader in our hooks
    /// still gets them in order.
    Refused,
    /// Other bytes have got in between two parts of the recall, so the stream can no longer be put right.
    Interleaved,
}

/// The outbound ring's head and tail, from which the service thread tells whether either end advances.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Positions {
    pub head: u32,
    pub tail: u32,
}

impl Segment {
    /// Whether the outbound ring holds bytes that the reader has not taken, and that are not in the kernel either.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        let shared = self.outbound().shared;
        let (tail, head) = (position_of(shared.writer.tail.load(Acquire)), shared.reader.head.load(Acquire));
        tail != position_of(head) && (head & RECALLED == 0 || tail != position_of(shared.recall.sent.load(Acquire)))
    }

    pub fn recall(&self, kernel: &mut impl KernelWriter) -> Recall {
        if !self.has_unsent() {
            return Recall::Done;
        }
        let ring = self.outbound();
        let line = &ring.shared.recall;
        // The writer adds nothing from here on.
        let word = ring.shared.writer.tail.fetch_or(tail::RECALLING, AcqRel);
        let (mut tail, is_kept) = (position_of(word), word & tail::KEPT != 0);
        let Some(written) = kernel.written() else { return Recall::Refused };
        let (sent, mut head) =
            (written.wrapping_sub(line.kernel_offset.load(Acquire)), ring.shared.reader.head.load(Acquire));
        let is_put_back = self.has_peer_put_back();
        if is_put_back {
            // The reader has moved the tail before the offset that we have just read.
            tail = position_of(ring.shared.writer.tail.load(Acquire));
        }
        if head & RECALLED == 0 {
            // The reader has just taken the last byte, so the writer may have gone on in the kernel.
            if position_of(head) == tail {
                return Recall::Done;
            }
            if sent != 0 || is_kept {
                return Recall::Refused;
            }
            line.sent.store(head, Release);
            head = claim(&ring.shared.reader.head);
        }
        let (head, noted) = (position_of(head), line.sent.load(Acquire));
        let len = tail.wrapping_sub(head);
        if len > RING_BYTES || (noted & EXACT != 0 && sent != position_of(noted).wrapping_sub(head).into()) {
            return Recall::Interleaved;
        }
        // If the last recall was killed inside its `send`, only the kernel's count says how far that got.
        let mut position = head.wrapping_add(sent.min(len.into()) as u32);
        line.sent.store(word_at(position), Release);
        if position != tail {
            let origin = ring.shared.writer.origin.load(Relaxed);
            let count = kernel.send(ring.parts(origin, position, tail.wrapping_sub(position)));
            position = position.wrapping_add(count as u32);
            // This program is known to write past our hooks, and may have done so just before the `send`.
            if is_put_back && kernel.written() != Some(written + count as u64) {
                line.sent.store(word_at(head) | EXACT, Release);
                return Recall::Interleaved;
            }
        }
        line.sent.store(word_at(position) | EXACT | IN_ORDER, Release);
        if position == tail { Recall::Done } else { Recall::Short }
    }

    /// See [`Lane::put_back`](crate::Lane::put_back). A recall that was refused may succeed now.
    pub fn has_peer_put_back(&self) -> bool {
        self.outbound().shared.recall.put_back_limit.load(Acquire) != 0
    }

    /// Whether the reader has forbidden recalls.
    pub fn is_unsent_kept(&self) -> bool {
        self.outbound().shared.writer.tail.load(Acquire) & tail::KEPT != 0
    }

    pub fn outbound_positions(&self) -> Positions {
        let shared = self.outbound().shared;
        Positions {
            head: position_of(shared.reader.head.load(Relaxed)),
            tail: position_of(shared.writer.tail.load(Relaxed)),
        }
    }

    /// The writer may use the ring only while its service thread watches it.
    pub fn set_watched(&self, is_watched: bool) {
        let word = &self.outbound().shared.writer.tail;
        if is_watched {
            word.fetch_or(tail::WATCHED, AcqRel)
        } else {
            word.fetch_and(!tail::WATCHED, AcqRel)
        };
    }

    /// Whether the outbound ring has memory that it would give back if it were idle.
    pub fn is_spread(&self) -> bool {
        self.outbound().shared.recall.is_spread.load(Relaxed) != 0
    }

    /// Frees most of the outbound ring's memory, unless the reader may still need any of its bytes. Like the end of a
    /// watch, it makes the writer's compare-and-swap fail, so no copy that it may have wiped is ever published.
    pub fn release_memory(&self) {
        let shared = self.outbound().shared;
        let tail = position_of(shared.writer.tail.fetch_or(tail::RELEASING, AcqRel));
        let head = shared.reader.head.load(Acquire);
        let len = u64::from(tail.wrapping_sub(position_of(head)));
        let recall_end = shared.recall.kernel_offset.load(Acquire).wrapping_add(len);
        if len == 0 || (head & RECALLED != 0 && shared.reader.kernel_bytes.load(Acquire) >= recall_end) {
            shared.recall.is_spread.store(0, Relaxed);
            self.release_pages();
        }
        shared.writer.tail.fetch_and(!(tail::RELEASING | tail::WATCHED), AcqRel);
    }

    /// The futex on which the peer asks us for a recall. Not zero means that it has.
    pub fn incoming_request(&self) -> &AtomicU32 {
        &self.outbound().shared.recall.request
    }

    /// The futex on which we ask the peer.
    pub fn outgoing_request(&self) -> &AtomicU32 {
        &self.inbound().shared.recall.request
    }
}

/// The step that decides whether the reader or the recall has the bytes. Returns the head as it was.
fn claim(head: &runtime::sync::AtomicU64) -> u64 {
    // The models must fail without the atomic step, and a test checks that they do.
    #[cfg(loom)]
    if std::env::var_os("WEAKEN_RECALL").is_some() {
        let old = head.load(Acquire);
        head.store(old | RECALLED, Release);
        return old;
    }
    head.fetch_or(RECALLED, AcqRel)
}
