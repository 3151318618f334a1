//! The inbound direction of a lane.

use super::{COUNT_SHIFT, FINISHED, Lane, WRITING};
use crate::layout::{EXACT, RECALLED, RING_BYTES, position_of, tail, word_at};
use crate::ring::{Corrupt, PIECE_BYTES, Unread, WATCHED_BYTES};
use crate::segment::Segment;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use sys::buffer::Sink;

/// After this many reads without a write, the flow counts as a one-way stream. Nobody is waiting for a reply then, so
/// the lane favours throughput over latency.
const STREAM: u8 = 16;

/// What the peer says about unread input in our kernel socket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KernelStatus {
    Nothing,
    /// The peer is inside a kernel write, which may yet send nothing. Until the kernel socket is seen to be
    /// readable, more bytes may arrive in the ring.
    WriteInProgress,
    /// Bytes are in the kernel socket or on their way. The peer adds none to the ring until we have read them.
    Bytes,
    Finished,
}

/// The inbound state at one moment. A waiting thread can spin on `is_outdated` without holding the lane's lock.
#[derive(Clone, Copy, Default)]
pub struct Snapshot {
    tail: u64,
    /// Only its low half. If the count moves by a multiple of 2^30, the spin runs out and the kernel reports the bytes.
    peer_status: u32,
    origin: u32,
}

impl Snapshot {
    /// Whether bytes have arrived, or the peer's status has changed, since the snapshot was taken.
    #[inline(always)]
    pub fn is_outdated(self, segment: &Segment) -> bool {
        let ring = segment.inbound();
        let line = &ring.shared.writer;
        ring.prefetch(self.origin, position_of(self.tail), 0..WATCHED_BYTES, false);
        line.tail.load(Relaxed) != self.tail || line.status.load(Relaxed) as u32 != self.peer_status
    }
}

/// Bytes that the writer has recalled. They stay in the ring until we have told it that we have read them.
#[derive(Clone, Copy)]
pub struct Recalled {
    /// The offset in the kernel's stream at which they begin.
    pub start: u64,
    /// The offset up to which we have told the program of them.
    pub shown_end: u64,
    position: u32,
}

impl Lane {
    #[inline(always)]
    pub fn kernel_status(&self, kernel_received: u64) -> KernelStatus {
        match self.peer_status {
            status if status >> COUNT_SHIFT > kernel_received => KernelStatus::Bytes,
            _ if self.reader.tail() & tail::RECALLING != 0 => KernelStatus::Bytes,
            status if status & FINISHED != 0 => KernelStatus::Finished,
            status if status & WRITING != 0 => KernelStatus::WriteInProgress,
            _ => KernelStatus::Nothing,
        }
    }

    #[inline(always)]
    pub fn has_peer_finished(&self) -> bool {
        self.peer_status & FINISHED != 0
    }

    /// Tells the writer how many bytes we have read from the kernel socket. Returns false if that is more than it
    /// has announced, which proves that something writes to its socket without passing through its hooks.
    pub fn acknowledge_kernel(&mut self, kernel_received: u64) -> bool {
        let is_announced =
            self.refresh() && self.reader.tail() & tail::RECALLING == 0 && self.peer_status & WRITING == 0;
        if is_announced && kernel_received > self.peer_status >> COUNT_SHIFT {
            return false;
        }
        // The count lets the writer start afresh, and its new offset would make these bytes seem to be on their way again.
        if let Some(recalled) =
            self.shown_and_recalled(self.known_unread()).filter(|it| it.shown_end <= kernel_received)
        {
            self.forget_shown(recalled);
        }
        self.segment.inbound().shared.reader.kernel_bytes.swap(kernel_received, SeqCst);
        if self.kernel_status(kernel_received) != KernelStatus::Bytes {
            self.segment.offer_room();
        }
        true
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.is_ring_open
    }

    pub fn open(&mut self) {
        self.is_ring_open = true;
        self.segment.inbound().shared.writer.tail.fetch_or(tail::OPEN, AcqRel);
        self.refresh();
    }

    /// Makes the peer's next write take the kernel. Bytes that are in the ring stay readable.
    pub fn close(&mut self) {
        if std::mem::take(&mut self.is_ring_open) {
            self.segment.clear_flags(self.segment.inbound(), tail::OPEN | tail::BELL);
            self.segment.wake_writer(0);
            self.refresh();
        }
    }

    /// The unread bytes among those that the last `refresh` has seen.
    #[inline(always)]
    pub fn unread(&mut self) -> Unread {
        let unread = self.reader.unread(self.segment.inbound());
        // The recall may have begun after that `refresh`, and `kernel_status` must know of it.
        if unread.is_recalled() && self.reader.tail() & tail::RECALLING == 0 {
            self.refresh();
            return self.reader.unread(self.segment.inbound());
        }
        unread
    }

    /// Like `unread`, for a caller that tells the program of the bytes. See `Recalled::shown_end`.
    #[inline(always)]
    pub fn show_unread(&mut self) -> Unread {
        let unread = self.unread();
        if unread.len() != 0 {
            self.shown = position_of(self.reader.tail());
        }
        unread
    }

    /// Counts all bytes as shown, whether recalled or not. Another holder of the socket may have told the program of them.
    pub fn show_all(&mut self) {
        self.refresh();
        self.shown = self.arrivals();
    }

    /// A count that changes whenever a `refresh` finds new bytes.
    #[inline(always)]
    pub fn arrivals(&self) -> u32 {
        position_of(self.reader.tail())
    }

    #[inline(always)]
    pub fn snapshot(&self) -> Snapshot {
        Snapshot { tail: self.reader.tail(), peer_status: self.peer_status as u32, origin: self.reader.origin() }
    }

    /// Takes what the last `refresh` has seen.
    #[inline(always)]
    pub fn read(&mut self, sink: &mut Sink) -> Result<(), Corrupt> {
        let before = sink.done();
        let result = self.reader.read(self.segment.inbound(), sink);
        self.reads_in_a_row = self.reads_in_a_row.saturating_add(u8::from(sink.done() != before));
        if sink.done() != before {
            self.segment.offer_room();
        }
        result
    }

    /// The unread bytes that earlier calls have seen. While they fill the reader's buffer, it need not `refresh`, which
    /// would take the tail's cache line from a writer that is streaming.
    #[inline(always)]
    pub fn known_unread(&self) -> Unread {
        self.reader.unread(self.segment.inbound())
    }

    /// Takes as much of `unread` as fits, if that is one piece at most. Returns whether it has.
    #[inline(always)]
    pub fn read_piece(&mut self, unread: Unread, sink: &mut Sink) -> bool {
        self.reads_in_a_row = self.reads_in_a_row.saturating_add(u8::from(unread.len() != 0));
        let is_taken = (1..=PIECE_BYTES).contains(&unread.len().min(sink.remaining()))
            && unread.len() <= RING_BYTES as usize
            && self.reader.take(self.segment.inbound(), unread, sink);
        if is_taken {
            self.segment.offer_room();
        }
        is_taken
    }

    /// Whether many reads have come without a write. A reader of such a stream that has caught up does better to pause,
    /// since its next read would touch the memory that the writer is filling.
    #[inline(always)]
    pub fn is_reading_a_stream(&self) -> bool {
        self.reads_in_a_row >= STREAM
    }

    /// Copies `unread`, and claims nothing. The copy counts only if `is_untouched` holds afterwards.
    pub fn peek(&self, unread: Unread, sink: &mut Sink) -> Result<(), Corrupt> {
        self.reader.copy(self.segment.inbound(), unread.position(), unread.len(), sink)
    }

    pub fn is_untouched(&self, unread: Unread) -> bool {
        self.reader.is_untouched(self.segment.inbound(), unread)
    }

    /// Forbids the peer to recall the unread bytes.
    pub fn keep_unread(&self) {
        self.segment.inbound().shared.writer.tail.fetch_or(tail::KEPT, AcqRel);
    }

    /// Drops the unread bytes, for every holder. The lane must be detached.
    pub fn discard_unread(&mut self) {
        self.refresh();
        self.shown = self.arrivals();
        self.segment.inbound().shared.reader.head.store(word_at(self.arrivals()), Release);
    }

    /// The recalled bytes, if the program has been told of some of them.
    #[inline(always)]
    pub fn shown_and_recalled(&self, unread: Unread) -> Option<Recalled> {
        let position = unread.position();
        let shown = self.shown.wrapping_sub(position);
        let is_any = unread.is_recalled() && shown != 0 && shown <= self.arrivals().wrapping_sub(position);
        is_any.then(|| {
            let start = self.segment.inbound().shared.recall.kernel_offset.load(Acquire);
            Recalled { start, shown_end: start.wrapping_add(shown.into()), position }
        })
    }

    /// Makes `shown_and_recalled` return `None`, once those bytes have arrived or are not worth waiting for.
    pub fn forget_shown(&mut self, recalled: Recalled) {
        self.shown = recalled.position;
    }

    /// Copies the shown bytes from the kernel's offset `from` on.
    pub fn peek_recalled(&self, recalled: Recalled, from: u64, sink: &mut Sink) -> Result<(), Corrupt> {
        let position = recalled.position.wrapping_add(from.checked_sub(recalled.start).ok_or(Corrupt)? as u32);
        self.reader.copy(self.segment.inbound(), position, recalled.shown_end.saturating_sub(from) as usize, sink)
    }

    /// Whether the peer has claimed bytes for a recall that are not all in its kernel socket yet.
    pub fn is_peer_recalling(&mut self) -> bool {
        self.refresh();
        let unread = self.unread();
        let sent = position_of(self.segment.inbound().shared.recall.sent.load(Acquire));
        unread.is_recalled() && unread.position() != self.arrivals() && sent != self.arrivals()
    }

    /// The kernel's stream has ended after `kernel_len` bytes, and we have read them all. If the peer has died or closed
    /// in the middle of a recall, this makes the rest readable in the ring again. Returns false if other bytes have
    /// followed the recall's first part, so that the stream cannot be put right.
    pub fn reclaim_rest(&mut self, kernel_len: u64) -> bool {
        if !self.is_peer_recalling() {
            return true;
        }
        let noted = self.segment.inbound().shared.recall.sent.load(Acquire);
        let adds_up = noted & EXACT == 0 || position_of(noted) == self.position_at(kernel_len);
        if adds_up {
            self.reclaim_after(kernel_len);
        }
        adds_up
    }

    /// The kernel's stream ends after `kernel_len` bytes. This makes the recalled bytes beyond that readable from the ring
    /// again. Call it only once the kernel can receive no more.
    pub fn reclaim_after(&mut self, kernel_len: u64) {
        let (old, new) = (word_at(self.known_unread().position()) | RECALLED, word_at(self.position_at(kernel_len)));
        let _ = self.segment.inbound().shared.reader.head.compare_exchange(old, new, AcqRel, Acquire);
    }

    /// The ring's position of the recalled byte at this offset of the kernel's stream.
    fn position_at(&self, offset: u64) -> u32 {
        let head = self.known_unread().position();
        let sent = offset.wrapping_sub(self.segment.inbound().shared.recall.kernel_offset.load(Acquire));
        head.wrapping_add(sent.min(self.arrivals().wrapping_sub(head).into()) as u32)
    }
}
