//! Accounts for the send ring and the send queue, and decides which requests are signalled.

use std::ops::Range;

use crate::options::Sizes;

/// At least one in this many requests is signalled.
const SIGNAL_INTERVAL: u16 = 8;

/// Unsignalled requests hold less than a quarter of the ring and of the queue. So whenever either runs
/// short, a completion is still to come.
pub struct SendQueue {
    size: usize,
    /// The ring offset of the first waiting byte.
    head: usize,
    waiting: usize,
    depth: u16,
    posted: Totals,
    signalled: Totals,
    completed: Totals,
    next_entry: u16,
    /// What had been posted when the ring was last replaced, until that has completed.
    posted_from_old_ring: Option<Totals>,
}

/// The requests and bytes posted up to some request, as wrapping counts. They form that request's id, so its completion
/// tells how much has completed, including unsignalled requests before it.
#[derive(Clone, Copy, Default)]
struct Totals {
    requests: u16,
    bytes: u32,
}

impl Totals {
    fn id(self) -> u64 {
        u64::from(self.requests) << 32 | u64::from(self.bytes)
    }

    fn since(self, earlier: Self) -> (u16, usize) {
        (self.requests.wrapping_sub(earlier.requests), self.bytes.wrapping_sub(earlier.bytes) as usize)
    }
}

impl SendQueue {
    pub fn new(sizes: Sizes) -> Self {
        let (size, depth, start) = (sizes.send_buffer as usize, sizes.send_queue, Totals::default());
        Self {
            size,
            head: 0,
            waiting: 0,
            depth,
            posted: start,
            signalled: start,
            completed: start,
            next_entry: 0,
            posted_from_old_ring: None,
        }
    }

    /// Goes on in a ring of another size, at whose start the caller has put the last `kept` bytes. Those must include all that
    /// have not completed.
    pub fn resize(&mut self, size: usize, kept: usize) {
        (self.size, self.posted_from_old_ring) = (size, Some(self.posted));
        self.head = self.wrap(kept - self.waiting);
    }

    pub fn uses_old_ring(&self) -> bool {
        self.posted_from_old_ring.is_some_and(|old| self.posted.since(old).0 < self.in_flight())
    }

    /// Bytes that were accepted and are not known to have arrived.
    pub fn undelivered(&self) -> usize {
        self.size - self.free_bytes()
    }

    /// Bytes that were accepted and are not posted yet.
    pub fn waiting(&self) -> usize {
        self.waiting
    }

    pub fn free_bytes(&self) -> usize {
        self.size - self.waiting - self.posted.since(self.completed).1
    }

    /// The ring ranges of the last `length` bytes that were appended, in order, or of the whole ring.
    pub fn last(&self, length: usize) -> [Range<usize>; 2] {
        let length = length.min(self.size);
        let start = self.wrap(self.wrap(self.head + self.waiting) + self.size - length);
        let first = length.min(self.size - start);
        [start..start + first, 0..length - first]
    }

    pub fn in_flight(&self) -> u16 {
        self.posted.since(self.completed).0
    }

    pub fn has_unsignalled(&self) -> bool {
        self.posted.since(self.signalled).0 != 0
    }

    pub fn free_entries(&self) -> u16 {
        self.depth - self.in_flight()
    }

    /// Whether so many requests are in flight that another small one would only queue up behind them.
    pub fn is_busy(&self) -> bool {
        self.in_flight() >= 2 * SIGNAL_INTERVAL
    }

    /// The ring range for at most `wanted` more bytes.
    pub fn next_free(&self, wanted: usize) -> Range<usize> {
        let tail = self.wrap(self.head + self.waiting);
        tail..tail + wanted.min(self.free_bytes()).min(self.size - tail)
    }

    /// Takes `next_free`.
    pub fn append(&mut self, wanted: usize) -> Range<usize> {
        let piece = self.next_free(wanted);
        self.waiting += piece.len();
        piece
    }

    /// Reserves `length` contiguous bytes, and skips the end of the ring if it is too short. Twice `length` must be
    /// free.
    pub fn append_whole(&mut self, length: usize) -> Range<usize> {
        let piece = self.append(length);
        if piece.len() == length { piece } else { self.append(length) }
    }

    /// The waiting bytes up to the end of the ring.
    pub fn next_piece(&self) -> Range<usize> {
        self.head..self.size.min(self.head + self.waiting)
    }

    /// The queue entry of the next request. It stays that request's until it completes.
    pub fn next_entry(&self) -> usize {
        self.next_entry.into()
    }

    /// Records a request that carries `bytes` waiting bytes. Returns its id and whether to signal it.
    pub fn record(&mut self, bytes: usize, must_signal: bool) -> (u64, bool) {
        self.head = self.wrap(self.head + bytes);
        self.waiting -= bytes;
        self.next_entry = if self.next_entry + 1 == self.depth { 0 } else { self.next_entry + 1 };
        self.posted.requests = self.posted.requests.wrapping_add(1);
        self.posted.bytes = self.posted.bytes.wrapping_add(bytes as u32);
        let (requests, bytes) = self.posted.since(self.signalled);
        let signal = must_signal || requests >= SIGNAL_INTERVAL.min(self.depth / 4) || bytes >= self.size / 4;
        if signal {
            self.signalled = self.posted;
        }
        (self.last_id(), signal)
    }

    /// It wraps.
    pub fn posted_bytes(&self) -> u32 {
        self.posted.bytes
    }

    pub fn last_id(&self) -> u64 {
        self.posted.id()
    }

    pub fn completed_id(&self) -> u64 {
        self.completed.id()
    }

    pub fn complete(&mut self, id: u64) {
        self.completed = Totals { requests: (id >> 32) as u16, bytes: id as u32 };
        // Forgotten before the counts can wrap.
        if !self.uses_old_ring() {
            self.posted_from_old_ring = None;
        }
    }

    fn wrap(&self, offset: usize) -> usize {
        if offset >= self.size { offset - self.size } else { offset }
    }
}
