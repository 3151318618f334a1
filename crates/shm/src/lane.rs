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

/// The writer reports each of its kernel writes in this word. Without the flag, as after a fork, bytes may appear
/// in the kernel socket unannounced.
const ATTACHED: u64 = 1;
/// A kernel write has begun whose bytes are not in the count yet.
const WRITING: u64 = 2;
/// The writer is shutting down or closing: it will add no more records, and its FIN may arrive.
const FINISHED: u64 = 4;
/// The writer has returned to TCP, and will never use the lane again.
const DETACHED: u64 = 8;
const COUNT_SHIFT: u32 = 4;

/// After this many reads without a write, or the reverse, the flow counts as a one-way stream. Nobody is waiting
/// for a reply then, so the lane favours throughput over latency.
const STREAM: u8 = if cfg!(loom) { 1 } else { 16 };

/// What the peer's status word says about unread input in our kernel socket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KernelStatus {
    Nothing,
    /// The peer is inside a kernel write, which may yet send nothing. Until the kernel socket is seen to be
    /// readable, more records may arrive in the ring.
    WriteInProgress,
    /// Bytes are in the kernel socket or on their way. The peer adds no record until we have read them.
    Bytes,
    Finished,
}

/// Why a write did not go through the ring.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WriteError {
    /// The reader has closed the ring or seems to be dead, or this end is not attached.
    NoReader,
    /// The ring is full, or the reader has not yet read all that we wrote to the kernel.
    Behind,
}

/// The inbound state at one moment. A waiting thread can spin on `is_outdated` without holding the lane's lock.
#[derive(Clone, Copy, Default)]
pub struct Snapshot {
    stamp: u64,
    peer_status: u64,
}

impl Snapshot {
    /// Whether a record has arrived, or the peer's status has changed, since the snapshot was taken.
    #[inline(always)]
    pub fn is_outdated(self, segment: &Segment) -> bool {
        let ring = segment.inbound();
        let slot = ring.slot(self.stamp as u32);
        slot.prefetch(false);
        // Another thread may have read on meanwhile, and a later record may have reused the slot. So any later
        // number of the same epoch counts too.
        let stamp = slot.stamp.load(Relaxed);
        let has_come = stamp >> 32 == self.stamp >> 32 && (stamp as u32).wrapping_sub(self.stamp as u32) as i32 >= 0;
        has_come || ring.shared.writer.status.load(Relaxed) != self.peer_status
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
    /// The flags that we have published in our status word.
    flags: u64,
    /// The count of kernel bytes that we have published, and whether the reader was seen to have read them all.
    kernel_sent: u64,
    kernel_drained: bool,
    /// The peer's status word, as of the last `refresh`.
    peer_status: u64,
    /// When the reader's progress was last checked, with its head and our tail at that time.
    last_check: (Ticks, u32, u32),
    cpu: u32,
    ran_apart: bool,
    /// Writes since the last read that found something, and the other way round.
    writes_in_a_row: u8,
    reads_in_a_row: u8,
}

impl Lane {
    pub fn new(segment: Arc<Segment>) -> Self {
        let (reader, writer, last_check) = (Reader::NEW, Writer::NEW, Default::default());
        Self {
            segment,
            reader,
            writer,
            flags: 0,
            kernel_sent: 0,
            kernel_drained: false,
            peer_status: 0,
            last_check,
            cpu: u32::MAX,
            ran_apart: false,
            writes_in_a_row: 0,
            reads_in_a_row: 0,
        }
    }

    fn publish_status(&mut self, set: u64, clear: u64) {
        self.flags = self.flags & !clear | set;
        self.segment.outbound().shared.writer.status.store(self.kernel_sent << COUNT_SHIFT | self.flags, Release);
    }

    pub fn is_attached(&self) -> bool {
        self.flags & ATTACHED != 0
    }

    /// Starts to use the lane. `kernel_sent` is how many bytes this end has written to the kernel socket, and
    /// `writing` says that such a write is in progress.
    pub fn attach(&mut self, kernel_sent: u64, writing: bool) {
        self.flags |= ATTACHED;
        self.announce_kernel(kernel_sent, writing);
    }

    /// Stops using the lane until the next `attach`. Unread records stay readable.
    pub fn pause(&mut self) {
        self.close();
        if self.is_attached() {
            self.publish_status(0, ATTACHED);
        }
    }

    /// Stops using the lane, and tells the peer that this is final.
    pub fn detach(&mut self) {
        self.close();
        self.publish_status(DETACHED, ATTACHED);
    }

    /// Tells the peer that no more records follow. Call it before `shutdown` or `close` sends the FIN, or the peer
    /// would take that for our death.
    pub fn finish(&mut self) {
        if self.is_attached() {
            self.publish_status(FINISHED, 0);
        }
    }

    /// Call it before each write to the kernel socket, with `writing` set, and again afterwards, with the new
    /// count. That is how a reader that spins on the ring learns of bytes in the kernel.
    pub fn announce_kernel(&mut self, kernel_sent: u64, writing: bool) {
        if self.is_attached() {
            (self.kernel_sent, self.kernel_drained) = (kernel_sent, false);
            self.publish_status(if writing { WRITING } else { 0 }, WRITING);
        }
    }

    /// Loads the peer's status word, and returns `is_active`. Call it before reading the ring: every record that
    /// precedes the announced kernel bytes is then visible, so those bytes cannot overtake it.
    #[inline(always)]
    pub fn refresh(&mut self) -> bool {
        self.peer_status = self.segment.inbound().shared.writer.status.load(Acquire);
        self.is_active()
    }

    /// Whether both ends were attached at the last `refresh`.
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.flags & self.peer_status & ATTACHED != 0
    }

    pub fn has_peer_detached(&self) -> bool {
        self.peer_status & DETACHED != 0
    }

    #[inline(always)]
    pub fn kernel_status(&self, kernel_received: u64) -> KernelStatus {
        match self.peer_status {
            peer_status if peer_status >> COUNT_SHIFT > kernel_received => KernelStatus::Bytes,
            peer_status if peer_status & FINISHED != 0 => KernelStatus::Finished,
            peer_status if peer_status & WRITING != 0 => KernelStatus::WriteInProgress,
            _ => KernelStatus::Nothing,
        }
    }

    /// Tells the writer how many bytes we have read from the kernel socket. Returns false if that is more than it
    /// has announced, which proves that something writes to its socket without passing through its hooks.
    pub fn acknowledge_kernel(&mut self, kernel_received: u64) -> bool {
        self.refresh();
        if self.peer_status & (ATTACHED | WRITING) == ATTACHED && kernel_received > self.peer_status >> COUNT_SHIFT {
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

    /// Prefetches the slot and the control word that our next write will use. It fetches them for reading only,
    /// because the peer may be spinning on them.
    #[inline(always)]
    pub fn prefetch_for_reply(&self) {
        let ring = self.segment.outbound();
        ring.slot(self.writer.tail()).prefetch(false);
        prefetch(&ring.shared.control, false);
    }

    /// A count that changes whenever `has_unread` notices a new record.
    pub fn arrivals(&self) -> u32 {
        self.reader.tail()
    }

    #[inline]
    pub fn snapshot(&self) -> Snapshot {
        Snapshot { stamp: self.reader.awaited_stamp(), peer_status: self.peer_status }
    }

    #[inline(always)]
    pub fn read(&mut self, sink: &mut Sink) -> Result<(), Corrupt> {
        let (ring, before) = (self.segment.inbound(), sink.done());
        // While the lane is paused, as after a fork, several processes may each read with a cursor of their own.
        // None of them may then publish its head.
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

    /// Whether we are reading a one-way stream and have read every known record. The next read would then touch the
    /// slots that the writer is filling, so the caller does better to pause first.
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

    /// Whether the peer has read all that we wrote to the kernel socket. Only then may a record enter the ring. It
    /// also shows that the kernel socket is writable.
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

    /// Whether the peer has left records of ours unread without calling `finish`. After its FIN, that means that it
    /// was killed, and TCP would have sent a reset.
    pub fn was_abandoned(&mut self) -> bool {
        self.refresh()
            && self.peer_status & FINISHED == 0
            && self.writer.refresh_head(self.segment.outbound()) != self.writer.tail()
    }

    pub fn has_peer_finished(&self) -> bool {
        self.peer_status & FINISHED != 0
    }

    /// Whether it is time to check that the reader is still alive and advancing, which is about once a millisecond.
    #[inline(always)]
    pub fn must_check_reader(&mut self, now: Ticks) -> bool {
        let is_due = now.since(self.last_check.0) >= MILLISECOND;
        // If this write answers a record that we have just read, the peer was alive a moment ago, and the check is
        // skipped. A dead peer sends no more records, so that delays noticing its death by one check at most.
        let is_answer = is_due && self.reads_in_a_row != 0 && !self.has_unread();
        if is_answer {
            self.last_check = (now, self.writer.tail(), self.writer.tail());
        }
        is_due && !is_answer
    }

    /// Whether records have stayed unread for a millisecond or more. A reader that is killed leaves its ring open,
    /// and only a write to the kernel socket finds out that it is gone.
    #[inline(always)]
    fn is_reader_stalled(&mut self, now: Ticks) -> bool {
        if !self.must_check_reader(now) {
            return false;
        }
        let (then, old_head, old_tail) = self.last_check;
        let elapsed = now.since(then);
        let (head, tail) = (self.writer.refresh_head(self.segment.outbound()), self.writer.tail());
        self.last_check = (now, head, tail);
        head == old_head && head != tail && (old_head != old_tail || elapsed >= 2 * MILLISECOND)
    }

    /// Whether this end may write to the ring, and the reader has it open.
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

impl Segment {
    /// Prefetches the next two inbound slots. `arrivals` is the value of `Lane::arrivals`.
    #[inline(always)]
    pub fn prefetch(&self, arrivals: u32) {
        let ring = self.inbound();
        prefetch(ring.slot(arrivals), false);
        prefetch(ring.slot(arrivals.wrapping_add(1)), false);
    }

    /// How far the peer has read. It needs no lock, so a writer can spin on it.
    pub fn reader_progress(&self) -> ReaderProgress {
        let ring = self.outbound();
        ReaderProgress {
            head: ring.shared.progress.head.load(Relaxed),
            kernel_bytes: ring.shared.progress.kernel_bytes.load(Relaxed),
            is_open: ring.is_open(),
        }
    }
}
