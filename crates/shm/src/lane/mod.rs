//! One end of the lane: two rings, and their order against the kernel's stream. It does no I/O.
//!
//! A ring holds only the tail of its stream. Two rules see to that:
//!
//! 1. The writer uses the ring only when the reader has read every byte ever written to the kernel socket.
//! 2. Before it writes to the kernel socket, it recalls what is unread in the ring.
//!
//! So the kernel's stream has no holes, and a count that is off merely keeps the connection on TCP. Only a write that
//! bypasses our hooks can put bytes into the kernel behind unread ones in the ring. For that case a reader always
//! takes the ring's bytes first.

mod naps;
mod putting_back;
mod reading;
mod waking;
mod writing;

pub use naps::Nap;
pub use reading::{KernelStatus, Recalled, Snapshot};
pub use writing::{ReaderProgress, WriteError};

use crate::layout::{position_of, tail};
use crate::ring::{Reader, Writer};
use crate::segment::Segment;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use sys::memory::prefetch;

/// In the status word: a kernel write has begun whose bytes are not in the count yet.
const WRITING: u64 = 1;
/// In the status word: the writer is shutting down or closing, so its FIN is no sign of its death.
const FINISHED: u64 = 2;
const COUNT_SHIFT: u32 = 2;

pub struct Lane {
    segment: Arc<Segment>,
    reader: Reader,
    writer: Writer,
    is_attached: bool,
    is_ring_open: bool,
    /// The flags that we have published in our status word.
    flags: u64,
    /// The count of kernel bytes that we have published, and whether the reader was seen to have read them all.
    kernel_sent: u64,
    kernel_drained: bool,
    /// The peer's status word, as of the last `refresh`.
    peer_status: u64,
    /// The position up to which the program knows of unread bytes, from a wait, a peek or `FIONREAD`.
    shown: u32,
    cpu: u32,
    ran_apart: bool,
    /// Reads that found something since the last write.
    reads_in_a_row: u8,
}

impl Lane {
    pub fn new(segment: Arc<Segment>) -> Self {
        Self {
            segment,
            reader: Reader::NEW,
            writer: Writer::NEW,
            is_attached: false,
            is_ring_open: false,
            flags: 0,
            kernel_sent: 0,
            kernel_drained: false,
            peer_status: 0,
            shown: 0,
            cpu: u32::MAX,
            ran_apart: false,
            reads_in_a_row: 0,
        }
    }

    #[inline(always)]
    pub fn segment(&self) -> &Segment {
        &self.segment
    }

    #[inline(always)]
    pub fn is_attached(&self) -> bool {
        self.is_attached
    }

    /// Stops both directions until the next `attach`. Any holder of the socket may call it. Unread bytes stay readable.
    pub fn pause(&mut self) {
        self.segment.pause();
        (self.is_attached, self.is_ring_open, self.kernel_drained) = (false, false, false);
    }

    /// Like `pause`, and tells the peer and the other holders that this is final.
    pub fn detach(&mut self) {
        self.segment.detach();
        self.pause();
    }

    /// Like `detach`, and tells the peer that another program may offer it a new lane.
    pub fn detach_for_successor(&mut self) {
        self.segment.outbound().shared.writer.tail.fetch_or(tail::DETACHED | tail::SUCCEEDED, AcqRel);
        self.pause();
    }

    /// Loads what the peer has published, and returns `is_active`.
    #[inline(always)]
    pub fn refresh(&mut self) -> bool {
        let ring = self.segment.inbound();
        // In this order, a tail without `RECALLING` comes with a count that includes the recalled bytes.
        self.reader.refresh(ring);
        self.peer_status = ring.shared.writer.status.load(Acquire);
        self.is_active()
    }

    /// Whether both ends were attached at the last `refresh`.
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.is_attached && self.reader.tail() & tail::ATTACHED == tail::ATTACHED
    }

    /// Whether another holder of our socket had paused the lane at the last `refresh`.
    pub fn was_paused_for_us(&self) -> bool {
        self.is_attached && self.reader.tail() & tail::READER_ATTACHED == 0
    }

    pub fn has_peer_detached(&self) -> bool {
        self.reader.tail() & tail::DETACHED != 0
    }

    /// Whether the peer has detached with `detach_for_successor`.
    pub fn has_peer_successor(&self) -> bool {
        self.reader.tail() & tail::SUCCEEDED != 0
    }

    /// Whether any holder of our own socket has.
    pub fn has_successor(&self) -> bool {
        self.segment.outbound().shared.writer.tail.load(Acquire) & tail::SUCCEEDED != 0
    }

    /// Whether any holder of our own socket has detached.
    pub fn has_detached(&self) -> bool {
        self.segment.outbound().shared.writer.tail.load(Acquire) & tail::DETACHED != 0
    }

    /// Publishes that we run on processor `cpu`, and returns whether the peer was last seen on a different one.
    #[inline]
    pub fn runs_apart(&mut self, cpu: u32) -> bool {
        if self.cpu != cpu {
            self.cpu = cpu;
            self.segment.outbound().shared.writer.cpu.store(cpu, Relaxed);
        }
        self.ran_apart = self.segment.inbound().shared.writer.cpu.load(Relaxed) != cpu;
        self.ran_apart
    }

    /// What the last `runs_apart` returned.
    #[inline]
    pub fn ran_apart(&self) -> bool {
        self.ran_apart
    }
}

/// What needs no `Lane`, and so no lock.
impl Segment {
    fn pause(&self) {
        self.clear_flags(self.outbound(), tail::WRITER_ATTACHED);
        self.clear_flags(self.inbound(), tail::READER_ATTACHED | tail::OPEN | tail::BELL);
        self.wake_writer(0);
    }

    /// See [`Lane::detach`].
    pub fn detach(&self) {
        self.outbound().shared.writer.tail.fetch_or(tail::DETACHED, AcqRel);
        self.pause();
    }

    /// Whether the peer has announced its FIN.
    pub fn has_peer_finished(&self) -> bool {
        self.inbound().shared.writer.status.load(Acquire) & FINISHED != 0
    }

    /// Prefetches what the next check for input will read.
    #[inline(always)]
    pub fn prefetch(&self) {
        prefetch(&self.inbound().shared.writer.tail, false);
    }

    /// Records whether our socket's `TCP_NODELAY` is on against its program's wish. Returns the old value.
    pub fn set_nodelay_forced(&self, is_forced: bool) -> bool {
        self.outbound().shared.recall.is_nodelay_forced.swap(is_forced.into(), AcqRel) != 0
    }

    pub fn is_nodelay_forced(&self) -> bool {
        self.outbound().shared.recall.is_nodelay_forced.load(Acquire) != 0
    }

    /// Whether both ends are attached, and the inbound ring is empty and not being recalled.
    pub fn is_settled(&self) -> bool {
        let shared = self.inbound().shared;
        let tail = shared.writer.tail.load(Acquire);
        tail & (tail::ATTACHED | tail::RECALLING) == tail::ATTACHED
            && position_of(tail) == position_of(shared.reader.head.load(Acquire))
    }
}
