//! The ring of bytes of one direction.
//!
//! The writer copies bytes in, and then moves the tail with a compare-and-swap. That fails if the reader has closed the
//! ring, or a recall has begun. The reader copies bytes out, and then moves the head with a
//! compare-and-swap. That fails if a recall has claimed the bytes first. So each byte has exactly one taker.

use super::layout::{KEPT_BYTES, RECALLED, RING_BYTES, RingHeader, position_of, tail, word_at};
use runtime::sync::fence;
use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use sys::buffer::{Sink, Source};
use sys::memory::{Span, prefetch};

/// A longer transfer is split, so that the reader can copy one piece out while the writer copies the next in.
pub const PIECE_BYTES: usize = 32 * 1024;
/// After this many bytes the writer checks whether the ring is empty, and then starts again at the front of its memory.
/// A connection with small messages thus touches few pages, which stay in the cache.
const REWIND_AFTER: u32 = if cfg!(loom) { 2 } else { 8192 };
const CACHE_LINE: usize = 64;
/// A reader that spins keeps fetching so many bytes behind the tail, so that their misses overlap with the tail's.
pub const WATCHED_BYTES: usize = 2 * CACHE_LINE;
const MOST_PREFETCHED_BYTES: usize = 2048;
/// The reader's compare-and-swap fails again and again only if the peer writes to the head.
const MOST_FAILED_CLAIMS: u32 = 64;
/// A reader changes its request for a wake-up only a few times before it sleeps.
const MOST_FAILED_PUBLICATIONS: u32 = 8;

#[derive(Clone, Copy)]
pub struct Ring<'a> {
    pub shared: &'a RingHeader,
    pub bytes: Span<'a>,
}

impl<'a> Ring<'a> {
    /// The memory of `len` bytes from `position` on. The second part is empty unless they wrap around.
    #[inline(always)]
    pub fn parts(self, origin: u32, position: u32, len: u32) -> [Span<'a>; 2] {
        let (front, back) = self.bytes.split_at((position.wrapping_sub(origin) % RING_BYTES) as usize);
        let first = back.split_at(len as usize).0;
        [first, front.split_at(len as usize - first.len()).0]
    }

    /// Prefetches the cache lines at these offsets from `position`.
    #[inline(always)]
    pub fn prefetch(self, origin: u32, position: u32, offsets: Range<usize>, for_writing: bool) {
        let start = self.bytes.as_ptr().wrapping_add((position.wrapping_sub(origin) % RING_BYTES) as usize);
        let mut offset = offsets.start;
        while offset < offsets.end {
            prefetch(start.wrapping_add(offset), for_writing);
            offset += CACHE_LINE;
        }
    }

    #[inline(always)]
    fn copy_out(self, origin: u32, position: u32, len: u32, sink: &mut Sink) {
        let [first, second] = self.parts(origin, position, len);
        sink.try_copy_from(first);
        if second.len() != 0 {
            sink.try_copy_from(second);
        }
    }
}

/// The tail is further from the head than a correct writer ever puts it.
#[derive(Debug, PartialEq)]
pub struct Corrupt;

/// The unread bytes at one moment.
#[derive(Clone, Copy)]
pub struct Unread {
    head: u64,
    len: u32,
}

impl Unread {
    #[inline(always)]
    pub fn len(self) -> usize {
        self.len as usize
    }

    /// Whether the bytes at the head come through the kernel. `len` is zero then.
    #[inline(always)]
    pub fn is_recalled(self) -> bool {
        self.head & RECALLED != 0
    }

    pub(super) fn position(self) -> u32 {
        position_of(self.head)
    }
}

/// What the reader last saw of the writer's line. The head is only in shared memory, so that several processes can
/// read after a fork.
pub struct Reader {
    tail: u64,
    origin: u32,
}

impl Reader {
    pub const NEW: Self = Self { tail: 0, origin: 0 };

    #[inline(always)]
    pub fn refresh(&mut self, ring: Ring) {
        self.tail = ring.shared.writer.tail.load(Acquire);
        self.origin = ring.shared.writer.origin.load(Relaxed);
    }

    /// The tail with its flags, as of the last `refresh`.
    #[inline(always)]
    pub fn tail(&self) -> u64 {
        self.tail
    }

    #[inline(always)]
    pub fn origin(&self) -> u32 {
        self.origin
    }

    /// The unread bytes among those that the last `refresh` has seen.
    #[inline(always)]
    pub fn unread(&self, ring: Ring) -> Unread {
        let head = ring.shared.reader.head.load(Acquire);
        // The head may have passed the tail that we know, after a recall or another process's read.
        let len = (position_of(self.tail).wrapping_sub(position_of(head)) as i32).max(0) as u32;
        Unread { head, len: if head & RECALLED == 0 { len } else { 0 } }
    }

    /// Takes the first piece of `unread`. Returns false if a recall or another process has taken it first, or if the sink faults.
    #[inline(always)]
    pub fn take(&self, ring: Ring, unread: Unread, sink: &mut Sink) -> bool {
        let len = unread.len().min(sink.remaining()).min(PIECE_BYTES) as u32;
        sink.keep_if(
            #[inline(always)]
            |sink| {
                ring.copy_out(self.origin, unread.position(), len, sink);
                let next = unread.head.wrapping_add(word_at(len));
                !sink.has_faulted()
                    && ring.shared.reader.head.compare_exchange(unread.head, next, SeqCst, Acquire).is_ok()
            },
        )
    }

    /// Moves the unread bytes into `sink`, as far as the last `refresh` has seen them.
    #[inline(always)]
    pub fn read(&self, ring: Ring, sink: &mut Sink) -> Result<(), Corrupt> {
        let (mut failures, before) = (0, sink.done());
        // The last condition stops a peer that keeps moving the head back.
        while sink.remaining() != 0 && failures < MOST_FAILED_CLAIMS && sink.done() - before < RING_BYTES as usize {
            match self.unread(ring) {
                Unread { len: 0, .. } => break,
                unread if unread.len > RING_BYTES => return Err(Corrupt),
                _ if sink.has_faulted() => break,
                unread => failures += u32::from(!self.take(ring, unread, sink)),
            }
        }
        Ok(())
    }

    /// Copies `len` bytes from `position` on, and claims nothing.
    pub fn copy(&self, ring: Ring, position: u32, len: usize, sink: &mut Sink) -> Result<(), Corrupt> {
        if len > RING_BYTES as usize {
            return Err(Corrupt);
        }
        sink.keep_if(|sink| {
            ring.copy_out(self.origin, position, len as u32, sink);
            !sink.has_faulted()
        });
        Ok(())
    }

    /// Whether nobody has taken any of `unread`, so that a copy of it which has just been made is sound.
    pub fn is_untouched(&self, ring: Ring, unread: Unread) -> bool {
        fence(Acquire);
        ring.shared.reader.head.load(Acquire) == unread.head
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    /// The tail's flags are not `WRITABLE`, or a page of the source is missing. Either way the kernel must go on.
    Closed,
    Full,
}

pub struct Writer {
    tail: u32,
    origin: u32,
    /// How many bytes may be unread.
    capacity: u32,
    /// How many bytes may be written before the head must be read again.
    credit: u32,
    /// The reader's requests that the last piece has cleared from the tail's flags, and that are yet to be met.
    owed: u32,
}

impl Writer {
    pub const NEW: Self = Self { tail: 0, origin: 0, capacity: RING_BYTES, credit: 0, owed: 0 };

    /// Goes on where the last writer has stopped, which may have been another process.
    pub fn take_over(&mut self, ring: Ring) {
        let line = &ring.shared.writer;
        (self.tail, self.origin, self.credit) = (position_of(line.tail.load(Acquire)), line.origin.load(Relaxed), 0);
    }

    pub fn set_capacity(&mut self, bytes: usize) {
        (self.capacity, self.credit) = (bytes.clamp(1, RING_BYTES as usize) as u32, 0);
    }

    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    /// Starts afresh behind `kernel_offset` bytes of the kernel's. The ring must be empty, or wholly recalled.
    pub fn restart(&self, ring: Ring, kernel_offset: u64) {
        ring.shared.recall.kernel_offset.store(kernel_offset, Release);
        if ring.shared.reader.head.load(Acquire) & RECALLED != 0 {
            ring.shared.reader.head.store(word_at(self.tail), Release);
        }
    }

    /// The size of the first piece of a write of `len` bytes.
    #[inline(always)]
    fn piece(&self, len: usize) -> u32 {
        (len.min(PIECE_BYTES) as u32).min(self.capacity)
    }

    /// Whether the first piece of a write of `len` bytes would fit.
    pub fn has_room(&mut self, ring: Ring, len: usize) -> bool {
        self.renew_credit(ring, self.piece(len))
    }

    #[inline(never)]
    fn renew_credit(&mut self, ring: Ring, len: u32) -> bool {
        // A recalled head never equals the tail's word, so the origin stays as the recall needs it.
        let head = ring.shared.reader.head.load(Acquire);
        if head == word_at(self.tail) && self.origin != self.tail {
            self.origin = self.tail;
            ring.shared.writer.origin.store(self.origin, Relaxed);
        }
        let room = self.capacity.saturating_sub(self.tail.wrapping_sub(position_of(head)));
        self.credit = room.min(len.max(REWIND_AFTER));
        let is_spread = &ring.shared.recall.is_spread;
        if self.tail.wrapping_sub(self.origin).saturating_add(self.credit) > KEPT_BYTES && is_spread.load(Relaxed) == 0
        {
            is_spread.store(1, Relaxed);
        }
        len <= room
    }

    /// Moves `len` bytes of `source` into the ring, or none. It does not read the tail's flags first, which would fetch
    /// that cache line from a spinning reader twice.
    #[inline(always)]
    pub fn put(&mut self, ring: Ring, source: &Source, len: u32) -> Result<(), Refusal> {
        let (word, expected) = (&ring.shared.writer.tail, word_at(self.tail) | tail::WRITABLE);
        if len > self.credit && !self.renew_credit(ring, len) {
            return Err(Refusal::Full);
        }
        let ([first, second], mut source) = (ring.parts(self.origin, self.tail, len), source.clone());
        if !source.try_copy_to(first) || (second.len() != 0 && !source.try_copy_to(second)) {
            return Err(Refusal::Closed);
        }
        if let Err(found) = word.compare_exchange(expected, expected.wrapping_add(word_at(len)), AcqRel, Acquire) {
            self.publish_to_sleeper(ring, len, found)?;
        }
        (self.tail, self.credit) = (self.tail.wrapping_add(len), self.credit - len);
        Ok(())
    }

    /// Moves the tail after all, if `found` differs from what we expected only by the reader's requests.
    #[inline(never)]
    fn publish_to_sleeper(&mut self, ring: Ring, len: u32, mut found: u64) -> Result<(), Refusal> {
        let (word, expected) = (&ring.shared.writer.tail, word_at(self.tail) | tail::WRITABLE);
        for _ in 0..MOST_FAILED_PUBLICATIONS {
            if found & !tail::WAKE != expected {
                break;
            }
            match word.compare_exchange(found, expected.wrapping_add(word_at(len)), AcqRel, Acquire) {
                Ok(_) => {
                    self.owed = (found & tail::WAKE) as u32;
                    return Ok(());
                }
                Err(newer) => found = newer,
            }
        }
        Err(Refusal::Closed)
    }

    #[inline(always)]
    pub fn owes_wake_up(&self) -> bool {
        self.owed != 0
    }

    pub fn take_owed(&mut self) -> u64 {
        std::mem::take(&mut self.owed).into()
    }

    /// Takes the cache lines for another write of `len` bytes, whose compare-and-swap would otherwise wait for them. Unless
    /// the flow is one-way, the reader is about to spin on the first ones, and they are left to it.
    #[inline(always)]
    pub fn prefetch(&self, ring: Ring, len: usize, is_one_way: bool) {
        let first = CACHE_LINE - 1 + if is_one_way { 0 } else { WATCHED_BYTES };
        ring.prefetch(self.origin, self.tail, first..CACHE_LINE - 1 + len.min(MOST_PREFETCHED_BYTES), true);
    }

    /// Moves all of `source` into the ring, or as many whole pieces as it takes. It stops early if it `owes_wake_up`.
    #[inline(always)]
    pub fn write(&mut self, ring: Ring, source: &mut Source) -> Result<(), Refusal> {
        while source.remaining() != 0 && !self.owes_wake_up() {
            let len = self.piece(source.remaining());
            self.put(ring, source, len)?;
            source.skip(len as usize);
        }
        Ok(())
    }
}
