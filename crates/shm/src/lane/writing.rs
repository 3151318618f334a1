//! The outbound direction of a lane.

use super::{COUNT_SHIFT, FINISHED, Lane, WRITING};
use crate::layout::{position_of, tail};
use crate::ring::Refusal;
use crate::segment::Segment;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use sys::buffer::Source;

/// Why a write did not go through the ring.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WriteError {
    /// The reader has closed the ring, an end is not attached, or the ring is recalled or not watched.
    NoReader,
    /// The ring is full, or the reader has not yet read all that we wrote to the kernel.
    Behind,
}

/// How far the peer has read. A writer that waits for room tries again when this changes.
#[derive(Clone, Copy, PartialEq)]
pub struct ReaderProgress {
    head: u64,
    kernel_bytes: u64,
    flags: u32,
}

impl Lane {
    /// Starts to use the lane. The outbound ring must have nothing unsent. `kernel_sent` is how many bytes this end has
    /// written to the kernel socket, and `writing` says that such a write is in progress.
    pub fn attach(&mut self, kernel_sent: u64, writing: bool) {
        let (outbound, inbound) = (self.segment.outbound(), self.segment.inbound());
        self.writer.take_over(outbound);
        inbound.shared.writer.tail.fetch_or(tail::READER_ATTACHED, AcqRel);
        self.is_attached = true;
        self.end_recall(kernel_sent, writing);
        self.segment.outbound().shared.writer.tail.fetch_or(tail::WRITER_ATTACHED, AcqRel);
    }

    fn publish_status(&mut self, set: u64, clear: u64) {
        self.flags = self.flags & !clear | set;
        self.segment.outbound().shared.writer.status.store(self.kernel_sent << COUNT_SHIFT | self.flags, Release);
        self.segment.clear_flags(self.segment.outbound(), 0);
    }

    #[inline(always)]
    fn outbound_flags(&self) -> u64 {
        u64::from(self.segment.outbound().shared.writer.tail.load(Acquire) as u32) & !tail::WAKE
    }

    /// Tells the peer that no more bytes follow. Call it before `shutdown` or `close` sends the FIN, or the peer
    /// would take that for our death.
    pub fn finish(&mut self) {
        if self.is_attached {
            self.kernel_drained = false;
            self.publish_status(FINISHED, 0);
        }
    }

    /// Call it before each write to the kernel socket, with `writing` set, and again afterwards, with the new
    /// count. That is how a reader that spins on the ring learns of bytes in the kernel.
    pub fn announce_kernel(&mut self, kernel_sent: u64, writing: bool) {
        if self.is_attached {
            (self.kernel_sent, self.kernel_drained) = (kernel_sent, false);
            self.publish_status(if writing { WRITING } else { 0 }, WRITING);
        }
    }

    /// The count that was last announced.
    pub fn kernel_sent(&self) -> u64 {
        self.kernel_sent
    }

    /// Whether anybody has begun a recall since the last `end_recall`.
    #[inline]
    pub fn is_recalling(&self) -> bool {
        self.outbound_flags() & tail::RECALLING != 0
    }

    /// Like `announce_kernel`, after a recall that is done. `kernel_sent` includes its bytes.
    pub fn end_recall(&mut self, kernel_sent: u64, writing: bool) {
        if self.is_attached {
            self.announce_kernel(kernel_sent, writing);
            self.segment.outbound().shared.writer.tail.fetch_and(!tail::RECALLING, AcqRel);
        }
    }

    /// Whether the peer has read all that we wrote to the kernel socket. Only then may bytes enter the ring. It also
    /// shows that the kernel socket is writable.
    #[inline(always)]
    pub fn is_kernel_drained(&mut self) -> bool {
        if !self.kernel_drained {
            self.check_kernel_drained();
        }
        self.kernel_drained
    }

    fn check_kernel_drained(&mut self) {
        let ring = self.segment.outbound();
        let has_read_all = ring.shared.reader.kernel_bytes.load(Acquire) == self.kernel_sent;
        if has_read_all && self.is_attached && self.flags == 0 && !self.is_recalling() && !self.segment.has_unsent() {
            self.writer.restart(ring, self.kernel_sent);
            self.kernel_drained = true;
        }
    }

    /// What the last `is_kernel_drained` returned, unless we have written to the kernel or paused since.
    #[inline(always)]
    pub fn was_kernel_drained(&self) -> bool {
        self.kernel_drained
    }

    /// How many bytes of the kernel socket's the peer has yet to read.
    pub fn kernel_backlog(&self) -> u64 {
        self.kernel_sent.saturating_sub(self.segment.outbound().shared.reader.kernel_bytes.load(Relaxed))
    }

    /// Limits the unread bytes to what the kernel socket is sure to take in a recall.
    pub fn set_capacity(&mut self, bytes: usize) {
        self.writer.set_capacity(bytes);
    }

    /// Whether this end may write to the ring once it is watched, and the reader has it open.
    pub fn has_reader(&self) -> bool {
        self.is_attached && self.flags == 0 && self.outbound_flags() | tail::WATCHED == tail::WRITABLE
    }

    #[inline]
    pub fn is_watched(&self) -> bool {
        self.outbound_flags() & tail::WATCHED != 0
    }

    /// Whether the peer has taken all that we have put into the ring.
    pub fn has_reader_caught_up(&self) -> bool {
        let shared = self.segment.outbound().shared;
        position_of(shared.reader.head.load(Relaxed)) == position_of(shared.writer.tail.load(Relaxed))
    }

    /// Whether a write of `len` bytes would still meet `WriteError::Behind`.
    pub fn is_behind(&mut self, len: usize) -> bool {
        self.has_reader() && !(self.is_kernel_drained() && self.writer.has_room(self.segment.outbound(), len))
    }

    #[inline(always)]
    pub fn write(&mut self, source: &mut Source) -> Result<(), WriteError> {
        if !self.is_kernel_drained() {
            return Err(if self.has_reader() { WriteError::Behind } else { WriteError::NoReader });
        }
        self.reads_in_a_row = 0;
        self.writer.write(self.segment.outbound(), source).map_err(|refusal| match refusal {
            Refusal::Full if self.has_reader() => WriteError::Behind,
            Refusal::Full | Refusal::Closed => WriteError::NoReader,
        })
    }

    /// Writes all of `source`, which is one piece at most, or nothing. Returns whether it has.
    #[inline(always)]
    pub fn write_piece(&mut self, source: &Source) -> bool {
        let (ring, len) = (self.segment.outbound(), source.remaining());
        let is_written = self.kernel_drained && self.writer.put(ring, source, len as u32).is_ok();
        if is_written {
            self.writer.prefetch(ring, len, std::mem::take(&mut self.reads_in_a_row) == 0);
        }
        is_written
    }
}

impl Segment {
    /// How far the peer has read. A writer can spin on it.
    pub fn reader_progress(&self) -> ReaderProgress {
        let shared = self.outbound().shared;
        ReaderProgress {
            head: shared.reader.head.load(Relaxed),
            kernel_bytes: shared.reader.kernel_bytes.load(Relaxed),
            flags: (shared.writer.tail.load(Relaxed) & !tail::WAKE) as u32,
        }
    }
}
