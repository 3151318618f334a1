//! One end of the lane: two rings, and their order against the kernel's stream. It does no I/O.
//!
//! The rule that keeps bytes in order: a record is added only when the reader has consumed every
//! byte ever written to the kernel socket. So whatever is in the ring comes before whatever is in
//! the kernel, and while the kernel holds anything the ring does not grow. A count that is off,
//! after I/O that we did not see, keeps the connection on TCP.

use super::ring::{Corrupt, Reader, Refusal, Writer};
use super::segment::Segment;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use sys::buffer::{Sink, Source};
use sys::clock::{MILLISECOND, Ticks};
use sys::memory::prefetch;

/// The writer follows the protocol. Without it, as after a fork, any kernel write may happen.
const ATTACHED: u64 = 1;
/// A kernel write has begun whose bytes are not in the count yet.
const WRITING: u64 = 2;
/// No record will ever follow, and a FIN may.
const FINISHED: u64 = 4;
/// The writer is back on TCP for good.
const DETACHED: u64 = 8;
const COUNT_SHIFT: u32 = 4;

/// After this many calls in one direction, nobody is waiting for a reply: rate counts, not latency.
const STREAM: u8 = if cfg!(loom) { 1 } else { 16 };

/// What the peer has announced about the kernel socket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KernelStatus {
    Nothing,
    /// A write is under way. The ring may still grow until the kernel is seen to be readable.
    Perhaps,
    /// Bytes are there or on their way, and the ring will not grow before they are read.
    Bytes,
    Finished,
}

/// Why a write did not go through the ring.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WriteError {
    /// The reader is not looking, or seems dead.
    NoReader,
    /// The reader has to catch up first, with the ring or with the kernel.
    Behind,
}

/// What the inbound side looked like. Spinning on it takes no lock.
#[derive(Clone, Copy, Default)]
pub struct Snapshot {
    stamp: u64,
    news: u64,
}

impl Snapshot {
    #[inline(always)]
    pub fn is_outdated(self, segment: &Segment) -> bool {
        let ring = segment.inbound();
        let slot = ring.slot(self.stamp as u32);
        slot.prefetch(false);
        // The program may have read on by itself, until a later lap has overwritten the awaited record.
        let stamp = slot.stamp.load(Relaxed);
        let has_come = stamp >> 32 == self.stamp >> 32 && (stamp as u32).wrapping_sub(self.stamp as u32) as i32 >= 0;
        has_come || ring.shared.bulletin.news.load(Relaxed) != self.news
    }
}

/// How far the peer has read. A writer that waits for room tries again when this changes.
#[derive(Clone, Copy, PartialEq)]
pub struct ReaderProgress {
    head: u32,
    kernel_bytes: u64,
    is_open: bool,
}

pub struct Lane {
    segment: Arc<Segment>,
    reader: Reader,
    writer: Writer,
    /// Our flags as announced.
    flags: u64,
    /// Our count as announced, and whether the reader was seen to have reached it.
    kernel_sent: u64,
    kernel_drained: bool,
    /// The peer's news at the start of the current look.
    news: u64,
    /// When the reader's progress was last checked, with its head and our tail at that time.
    checked: (Ticks, u32, u32),
    cpu: u32,
    ran_apart: bool,
    /// Writes since the last read that found something, and the other way round.
    writes_in_a_row: u8,
    reads_in_a_row: u8,
}

impl Lane {
    pub fn new(segment: Arc<Segment>) -> Self {
        let (reader, writer, checked) = (Reader::NEW, Writer::NEW, Default::default());
        Self {
            segment,
            reader,
            writer,
            flags: 0,
            kernel_sent: 0,
            kernel_drained: false,
            news: 0,
            checked,
            cpu: u32::MAX,
            ran_apart: false,
            writes_in_a_row: 0,
            reads_in_a_row: 0,
        }
    }

    fn announce(&mut self, set: u64, clear: u64) {
        self.flags = self.flags & !clear | set;
        self.segment.outbound().shared.bulletin.news.store(self.kernel_sent << COUNT_SHIFT | self.flags, Release);
    }

    pub fn is_attached(&self) -> bool {
        self.flags & ATTACHED != 0
    }

    /// Starts to follow the protocol.
    pub fn attach(&mut self, kernel_sent: u64, writing: bool) {
        self.flags |= ATTACHED;
        self.announce_kernel(kernel_sent, writing);
    }

    /// Stops until the next `attach`.
    pub fn pause(&mut self) {
        self.close();
        if self.is_attached() {
            self.announce(0, ATTACHED);
        }
    }

    /// Stops for good.
    pub fn detach(&mut self) {
        self.close();
        self.announce(DETACHED, ATTACHED);
    }

    /// Promises that no record follows. Comes before the FIN.
    pub fn finish(&mut self) {
        if self.is_attached() {
            self.announce(FINISHED, 0);
        }
    }

    /// Comes before each kernel write, with `writing`, and after it, with the new count.
    pub fn announce_kernel(&mut self, kernel_sent: u64, writing: bool) {
        if self.is_attached() {
            (self.kernel_sent, self.kernel_drained) = (kernel_sent, false);
            self.announce(if writing { WRITING } else { 0 }, WRITING);
        }
    }

    /// Reads the peer's news, which must come before a look at the ring. Returns `is_active`.
    #[inline(always)]
    pub fn refresh(&mut self) -> bool {
        self.news = self.segment.inbound().shared.bulletin.news.load(Acquire);
        self.is_active()
    }

    /// Whether both ends follow the protocol.
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.flags & self.news & ATTACHED != 0
    }

    pub fn has_peer_detached(&self) -> bool {
        self.news & DETACHED != 0
    }

    #[inline(always)]
    pub fn kernel_status(&self, kernel_received: u64) -> KernelStatus {
        match self.news {
            news if news >> COUNT_SHIFT > kernel_received => KernelStatus::Bytes,
            news if news & FINISHED != 0 => KernelStatus::Finished,
            news if news & WRITING != 0 => KernelStatus::Perhaps,
            _ => KernelStatus::Nothing,
        }
    }

    /// Tells the writer how much was read from the kernel. Fails if that is more than it wrote,
    /// which proves that it writes unseen.
    pub fn acknowledge_kernel(&mut self, kernel_received: u64) -> bool {
        self.refresh();
        if self.news & (ATTACHED | WRITING) == ATTACHED && kernel_received > self.news >> COUNT_SHIFT {
            return false;
        }
        self.segment.inbound().shared.progress.kernel_bytes.store(kernel_received, Release);
        true
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.reader.is_open()
    }

    pub fn open(&mut self) {
        self.reader.open(self.segment.inbound());
    }

    pub fn close(&mut self) {
        self.reader.close(self.segment.inbound());
    }

    #[inline]
    pub fn has_unread(&mut self) -> bool {
        self.reader.notice(self.segment.inbound())
    }

    /// Whether records that `has_unread` has noticed are still unread. It does not look for new ones.
    #[inline]
    pub fn had_unread(&self) -> bool {
        !self.reader.has_caught_up()
    }

    /// Fetches what the next write will touch, without taking it from a reader that watches it.
    #[inline(always)]
    pub fn prefetch_for_reply(&self) {
        let ring = self.segment.outbound();
        ring.slot(self.writer.tail()).prefetch(false);
        prefetch(&ring.shared.door, false);
    }

    /// Changes whenever `has_unread` has noticed a record.
    pub fn arrivals(&self) -> u32 {
        self.reader.tail()
    }

    #[inline]
    pub fn snapshot(&self) -> Snapshot {
        Snapshot { stamp: self.reader.awaited_stamp(), news: self.news }
    }

    #[inline(always)]
    pub fn read(&mut self, sink: &mut Sink) -> Result<(), Corrupt> {
        let (ring, before) = (self.segment.inbound(), sink.done());
        // While we are away, several processes may each have a reader of their own.
        let release = self.flags & ATTACHED != 0;
        let result = match self.is_reading_a_stream() {
            true => self.reader.read_stream(ring, sink, release),
            false => self.reader.read(ring, sink, release),
        };
        if sink.done() != before {
            (self.reads_in_a_row, self.writes_in_a_row) = (self.reads_in_a_row.saturating_add(1), 0);
        }
        result
    }

    #[inline(always)]
    fn is_reading_a_stream(&self) -> bool {
        self.reads_in_a_row >= STREAM
    }

    /// Whether the next read would look at slots that the writer is busy with.
    #[inline(always)]
    pub fn has_caught_up_with_stream(&self) -> bool {
        self.is_reading_a_stream() && self.reader.has_caught_up()
    }

    /// Copies what follows the first `skipped` unread bytes, and leaves it unread.
    pub fn peek(&mut self, skipped: usize, sink: &mut Sink) -> Result<(), Corrupt> {
        self.has_unread();
        let (mut reader, ring) = (self.reader.snapshot(), self.segment.inbound());
        reader.read(ring, &mut Sink::discarding(skipped), false)?;
        reader.read(ring, sink, false)
    }

    pub fn discard_unread(&mut self) {
        self.reader.discard();
    }

    /// Whether the reader has consumed all that we wrote to the kernel, which is then writable.
    #[inline(always)]
    pub fn is_kernel_drained(&mut self) -> bool {
        if !self.kernel_drained {
            let consumed = self.segment.outbound().shared.progress.kernel_bytes.load(Acquire);
            self.kernel_drained = self.flags == ATTACHED && consumed == self.kernel_sent;
        }
        self.was_kernel_drained()
    }

    /// What the last `is_kernel_drained` returned, unless we have written to the kernel or paused since.
    #[inline(always)]
    pub fn was_kernel_drained(&self) -> bool {
        self.kernel_drained && self.flags == ATTACHED
    }

    /// Whether the peer has gone without a word, and left records of ours unread.
    pub fn was_abandoned(&mut self) -> bool {
        self.refresh()
            && self.news & FINISHED == 0
            && self.writer.refresh_head(self.segment.outbound()) != self.writer.tail()
    }

    pub fn has_peer_finished(&self) -> bool {
        self.news & FINISHED != 0
    }

    #[inline(always)]
    pub fn must_check_reader(&mut self, now: Ticks) -> bool {
        let is_due = now.since(self.checked.0) >= MILLISECOND;
        // An answer to the peer's last record saves the look. That happens only once after its death.
        let is_answer = is_due && self.reads_in_a_row != 0 && !self.has_unread();
        if is_answer {
            self.checked = (now, self.writer.tail(), self.writer.tail());
        }
        is_due && !is_answer
    }

    /// A reader can die with its door open. Only a kernel write finds out.
    #[inline(always)]
    fn is_reader_stalled(&mut self, now: Ticks) -> bool {
        if !self.must_check_reader(now) {
            return false;
        }
        let (then, old_head, old_tail) = self.checked;
        let elapsed = now.since(then);
        let (head, tail) = (self.writer.refresh_head(self.segment.outbound()), self.writer.tail());
        self.checked = (now, head, tail);
        head == old_head && head != tail && (old_head != old_tail || elapsed >= 2 * MILLISECOND)
    }

    /// Whether we may write to the ring and the reader has its door open.
    pub fn has_reader(&self) -> bool {
        self.flags == ATTACHED && self.segment.outbound().is_open()
    }

    /// Whether a write of `len` bytes would still meet `WriteError::Behind`.
    pub fn is_behind(&mut self, len: usize) -> bool {
        self.has_reader() && !(self.is_kernel_drained() && self.writer.has_room(self.segment.outbound(), len))
    }

    #[inline(always)]
    pub fn write(&mut self, source: &mut Source, now: Ticks) -> Result<(), WriteError> {
        if !self.is_kernel_drained() {
            return Err(if self.has_reader() { WriteError::Behind } else { WriteError::NoReader });
        }
        if self.is_reader_stalled(now) {
            return Err(WriteError::NoReader);
        }
        (self.writes_in_a_row, self.reads_in_a_row) = (self.writes_in_a_row.saturating_add(1), 0);
        if self.writes_in_a_row >= STREAM {
            self.writer.look_ahead(self.segment.outbound());
        }
        self.writer.write(self.segment.outbound(), source).map_err(|refusal| match refusal {
            Refusal::Closed => WriteError::NoReader,
            Refusal::Full => WriteError::Behind,
        })
    }

    /// Publishes our processor, and tells whether the peer was last seen on another.
    #[inline]
    pub fn runs_apart(&mut self, cpu: u32) -> bool {
        if self.cpu != cpu {
            self.cpu = cpu;
            self.segment.outbound().shared.bulletin.cpu.store(cpu, Relaxed);
        }
        self.ran_apart = self.segment.inbound().shared.bulletin.cpu.load(Relaxed) != cpu;
        self.ran_apart
    }

    /// What the last `runs_apart` returned.
    #[inline]
    pub fn ran_apart(&self) -> bool {
        self.ran_apart
    }
}

impl Segment {
    /// Fetches what a look at the lane will touch, when `arrivals` records have come so far.
    #[inline(always)]
    pub fn prefetch(&self, arrivals: u32) {
        let ring = self.inbound();
        prefetch(ring.slot(arrivals), false);
        prefetch(ring.slot(arrivals.wrapping_add(1)), false);
    }

    /// A value that changes whenever a waiting writer should try again.
    pub fn reader_progress(&self) -> ReaderProgress {
        let ring = self.outbound();
        ReaderProgress {
            head: ring.shared.progress.head.load(Relaxed),
            kernel_bytes: ring.shared.progress.kernel_bytes.load(Relaxed),
            is_open: ring.is_open(),
        }
    }
}
