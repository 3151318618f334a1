//! The ring of records of one direction, and the control word that opens and closes it.
//!
//! The writer fills a slot, stamps it, and commits it by moving the tail in the control word with a
//! compare-and-swap. The reader watches only the stamp, so a small message costs it one cache miss.
//!
//! A reader closes the ring before it sleeps in the kernel. It swaps in a control word with a new epoch, and with a
//! tail that covers every stamp that it has seen. The first of the two swaps wins. So a record is either in the
//! ring, where the reader will find it, or refused, and then its stamp has an old epoch and is ignored.

use super::layout::{BULK_BYTES, INLINE_BYTES, RingHeader, SLOTS, Slot};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use sys::buffer::{Sink, Source};
use sys::memory::Span;

const OPEN: u64 = 1 << 63;
const EPOCHS: u32 = 1 << 31;

/// The largest record. A longer write is split, so that the reader can copy one record out while the writer copies
/// the next in.
pub const RECORD_BYTES: usize = 32 * 1024;
/// When the ring is empty and the next offset in the bulk area is beyond this, the writer starts again at zero. A
/// connection then touches few pages, which stay in the cache.
const REWIND_AT: u32 = 8 * 1024;
const CACHE_LINE: u32 = 64;
/// How many slots ahead of the tail a streaming writer prefetches.
const LOOK_AHEAD: u32 = 16;

#[derive(Clone, Copy)]
pub struct Ring<'a> {
    pub shared: &'a RingHeader,
    pub bulk: Span<'a>,
}

impl<'a> Ring<'a> {
    #[inline(always)]
    pub fn slot(self, number: u32) -> &'a Slot {
        &self.shared.slots[(number % SLOTS) as usize]
    }

    #[inline(always)]
    fn payload(self, number: u32, len: usize, position: u32) -> Option<Span<'a>> {
        if len <= INLINE_BYTES {
            self.slot(number).inline().part(0, len)
        } else {
            self.bulk.part(position as usize, len)
        }
    }

    pub fn is_open(self) -> bool {
        self.shared.control.load(Acquire) & OPEN != 0
    }
}

#[inline(always)]
fn stamp(epoch: u32, number: u32) -> u64 {
    u64::from(epoch) << 32 | u64::from(number)
}

/// The ring holds a length or a position that no correct writer produces.
#[derive(Debug, PartialEq)]
pub struct Corrupt;

#[derive(Clone, Copy)]
pub struct Reader {
    head: u32,
    /// Bytes already read of the record at the head.
    offset: u32,
    /// How many unread records the reader has seen, from the head on.
    known: u32,
    /// Changes each time that the ring is closed. It is never zero, so the zeroed stamp of an unused slot never
    /// matches.
    epoch: u32,
    open: bool,
}

impl Reader {
    pub const NEW: Self = Self { head: 0, offset: 0, known: 0, epoch: 1, open: false };

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.open
    }

    #[inline(always)]
    pub fn has_caught_up(&self) -> bool {
        self.known == 0
    }

    /// The number of the next record to arrive.
    #[inline(always)]
    pub fn tail(&self) -> u32 {
        self.head.wrapping_add(self.known)
    }

    /// The stamp that the next record will have.
    #[inline(always)]
    pub fn awaited_stamp(&self) -> u64 {
        stamp(self.epoch, self.tail())
    }

    #[inline(always)]
    fn notice_one(&mut self, ring: Ring) -> bool {
        let arrived =
            self.open && self.known < SLOTS && ring.slot(self.tail()).stamp.load(Acquire) == self.awaited_stamp();
        self.known += u32::from(arrived);
        arrived
    }

    /// Adds all newly stamped records to the known ones, and returns whether any record is unread.
    #[inline]
    pub fn notice(&mut self, ring: Ring) -> bool {
        while self.notice_one(ring) {}
        self.known != 0
    }

    /// Like `read`, for a one-way stream. It learns of new records from the committed tail, and prefetches them
    /// together. Watching the next stamp instead would take that slot's cache line from the writer, and cost it a
    /// miss for each record.
    #[inline(never)]
    pub fn read_stream(&mut self, ring: Ring, sink: &mut Sink, release: bool) -> Result<(), Corrupt> {
        let before = sink.done();
        self.read_some(ring, sink, release, false)?;
        if self.open && sink.remaining() != 0 {
            self.notice_committed(ring.shared.control.load(Acquire));
            (0..self.known).for_each(|index| ring.slot(self.head.wrapping_add(index)).prefetch(false));
        }
        // The writer stamps a record before it commits it. `poll` may have seen the stamp and reported the socket
        // readable, so this read must not come back empty.
        if self.known == 0 && sink.done() == before {
            self.notice_one(ring);
        }
        self.read_some(ring, sink, release, false)
    }

    fn notice_committed(&mut self, control: u64) {
        let committed = (control as u32).wrapping_sub(self.head);
        if committed <= SLOTS {
            self.known = self.known.max(committed);
        }
    }

    /// Copies unread bytes into `sink`. With `release`, it publishes its head after each record, so that the writer
    /// can reuse the slot.
    #[inline(always)]
    pub fn read(&mut self, ring: Ring, sink: &mut Sink, release: bool) -> Result<(), Corrupt> {
        self.read_some(ring, sink, release, true)
    }

    #[inline(always)]
    fn read_some(&mut self, ring: Ring, sink: &mut Sink, release: bool, follows_stamps: bool) -> Result<(), Corrupt> {
        while sink.remaining() != 0 && (self.known != 0 || (follows_stamps && self.notice_one(ring))) {
            let slot = ring.slot(self.head);
            let (len, offset) = (slot.len.load(Relaxed) as usize, self.offset as usize);
            let record = ring
                .payload(self.head, len, slot.position.load(Relaxed))
                .filter(|_| offset < len && len <= RECORD_BYTES);
            let unread = record.and_then(|record| record.part(offset, len - offset)).ok_or(Corrupt)?;
            let copied = sink.copy_from(unread);
            if copied < unread.len() {
                self.offset += copied as u32;
                break;
            }
            (self.head, self.offset, self.known) = (self.head.wrapping_add(1), 0, self.known - 1);
            if release {
                self.release(ring);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn release(&self, ring: Ring) {
        ring.shared.progress.head.store(self.head, Release);
    }

    pub fn open(&mut self, ring: Ring) {
        self.open = true;
        self.release(ring);
        // A plain store suffices, because the writer never changes the control word of a closed ring.
        ring.shared.control.store(OPEN | self.awaited_stamp(), Release);
    }

    /// Makes the writer's next commit fail. Records that are in the ring stay readable.
    pub fn close(&mut self, ring: Ring) {
        if !self.open {
            return;
        }
        let next_epoch = self.epoch % (EPOCHS - 1) + 1;
        // The swap fails only if the writer has committed another record, and the ring has `SLOTS` of them. Only a
        // hostile peer can exhaust this loop.
        for _ in 0..=2 * SLOTS {
            let control = ring.shared.control.load(Acquire);
            self.notice_committed(control);
            if ring.shared.control.compare_exchange(control, stamp(next_epoch, self.tail()), AcqRel, Relaxed).is_ok() {
                break;
            }
        }
        (self.epoch, self.open) = (next_epoch, false);
    }

    /// A copy that reads no further than the records known now, however fast the peer adds more.
    pub fn snapshot(&self) -> Self {
        Self { open: false, ..*self }
    }

    pub fn discard(&mut self) {
        (self.head, self.offset, self.known) = (self.tail(), 0, 0);
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    Closed,
    Full,
}

pub struct Writer {
    tail: u32,
    /// The reader's head, as of the last `refresh_head`.
    head: u32,
    /// Where the last record in the bulk area ends. Positions keep growing, modulo 2^32, and the offset in the area
    /// is the position modulo `BULK_BYTES`.
    bulk_end: u32,
    /// For each slot, the bulk position at which its record starts. That of the oldest unread record limits the
    /// free space.
    bulk_starts: [u32; SLOTS as usize],
}

impl Writer {
    pub const NEW: Self = Self { tail: 0, head: 0, bulk_end: 0, bulk_starts: [0; _] };

    pub fn tail(&self) -> u32 {
        self.tail
    }

    /// Reads the reader's head from shared memory. A value that lies outside the unread records is ignored.
    pub fn refresh_head(&mut self, ring: Ring) -> u32 {
        let head = ring.shared.progress.head.load(Acquire);
        if head.wrapping_sub(self.head) <= self.tail.wrapping_sub(self.head) {
            self.head = head;
        }
        self.head
    }

    /// The bulk position for a record of `len` bytes, or `None` if the ring was too full at the last
    /// `refresh_head`.
    #[inline(always)]
    fn place(&self, len: u32) -> Option<u32> {
        let waiting = self.tail.wrapping_sub(self.head);
        if waiting >= SLOTS {
            return None;
        }
        if len as usize <= INLINE_BYTES {
            return Some(self.bulk_end);
        }
        let offset = self.bulk_end % BULK_BYTES;
        let rewinds = offset + len > BULK_BYTES || (waiting == 0 && offset >= REWIND_AT);
        let start = if rewinds { self.bulk_end.wrapping_add(BULK_BYTES - offset) } else { self.bulk_end };
        let oldest = self.bulk_starts[(self.head % SLOTS) as usize];
        (waiting == 0 || start.wrapping_add(len).wrapping_sub(oldest) <= BULK_BYTES).then_some(start)
    }

    /// Prefetches a later slot for writing. The commit's compare-and-swap stalls until this processor owns the
    /// slot's cache lines, so a streaming writer asks for them early.
    #[inline(always)]
    pub fn look_ahead(&mut self, ring: Ring) {
        if self.tail.wrapping_sub(self.head) + LOOK_AHEAD >= SLOTS && self.tail.is_multiple_of(8) {
            self.refresh_head(ring);
        }
        if self.tail.wrapping_sub(self.head) + LOOK_AHEAD < SLOTS {
            ring.slot(self.tail.wrapping_add(LOOK_AHEAD)).prefetch(true);
        }
    }

    /// Whether the first record of a write of `len` bytes would fit.
    pub fn has_room(&mut self, ring: Ring, len: usize) -> bool {
        self.refresh_head(ring);
        self.place(len.min(RECORD_BYTES) as u32).is_some()
    }

    /// Moves all of `source` into the ring, or as many whole records as it takes.
    #[inline(always)]
    pub fn write(&mut self, ring: Ring, source: &mut Source) -> Result<(), Refusal> {
        while source.remaining() != 0 {
            let control = ring.shared.control.load(Acquire);
            if control & OPEN == 0 || control as u32 != self.tail {
                return Err(Refusal::Closed);
            }
            let len = source.remaining().min(RECORD_BYTES);
            let is_bulk = len > INLINE_BYTES;
            if (is_bulk && self.bulk_end % BULK_BYTES >= REWIND_AT) || self.place(len as u32).is_none() {
                self.refresh_head(ring);
            }
            let start = self.place(len as u32).ok_or(Refusal::Full)?;
            let (slot, position) = (ring.slot(self.tail), start % BULK_BYTES);
            let mut rest = source.clone();
            rest.copy_to(ring.payload(self.tail, len, position).ok_or(Refusal::Full)?);
            slot.len.store(len as u32, Relaxed);
            slot.position.store(position, Relaxed);
            slot.stamp.store(control & !OPEN, Release);

            let next = self.tail.wrapping_add(1);
            let moved = control & !u64::from(u32::MAX) | u64::from(next);
            // If the reader saw our stamp and then closed the ring, its own swap has moved the tail past this
            // record. Our swap then fails, but the record is delivered.
            if ring
                .shared
                .control
                .compare_exchange(control, moved, AcqRel, Acquire)
                .is_err_and(|control| control as u32 != next)
            {
                return Err(Refusal::Closed);
            }
            self.bulk_starts[(self.tail % SLOTS) as usize] = start;
            if is_bulk {
                self.bulk_end = start.wrapping_add((len as u32).next_multiple_of(CACHE_LINE));
            }
            self.tail = next;
            *source = rest;
        }
        Ok(())
    }
}

/// Both ends of a ring that has already carried `records`.
#[cfg(all(test, not(loom)))]
pub fn ends_after(records: u32) -> (Writer, Reader) {
    (Writer { tail: records, head: records, ..Writer::NEW }, Reader { head: records, ..Reader::NEW })
}
