//! The memory that the two ends share. Any change here needs a new `VERSION`.
//!
//! It holds no pointers, all-zero bytes are its initial state, and the peer may write anything to
//! any of it at any time.
#![allow(unsafe_code)]

use crossbeam_utils::CachePadded;
use runtime::sync::{AtomicU32, AtomicU64};
use std::cell::UnsafeCell;
use sys::memory::{Span, prefetch};

pub const VERSION: u8 = 1;

pub const SLOTS: u32 = if cfg!(loom) { 2 } else { 128 };
/// Messages up to this size travel in their slot, next to the stamp that the reader watches.
pub const INLINE_BYTES: usize = 112;
/// The size of each direction's area for larger messages.
pub const BULK_BYTES: u32 = 512 * 1024;

/// One record.
#[repr(C, align(128))]
#[cfg_attr(loom, derive(Default))]
pub struct Slot {
    /// The ring's epoch in the high half and the record's number in the low half. The writer stores it after the
    /// other fields, and the reader takes the record when it sees the stamp that it expects.
    pub stamp: AtomicU64,
    pub len: AtomicU32,
    /// Where the bytes are in the bulk area, if they do not fit here.
    pub position: AtomicU32,
    inline: UnsafeCell<[[u8; 16]; INLINE_BYTES / 16]>,
}

// SAFETY: the only field that is not atomic is reached through a `Span`, which allows for races.
unsafe impl Sync for Slot {}

impl Slot {
    /// Prefetches both cache lines of the slot, so that the two misses overlap.
    #[inline(always)]
    pub fn prefetch(&self, for_writing: bool) {
        prefetch(self, for_writing);
        prefetch(self.inline().as_ptr().wrapping_add(INLINE_BYTES - 1), for_writing);
    }

    #[inline(always)]
    pub fn inline(&self) -> Span<'_> {
        // SAFETY: the cell holds this many bytes, and no reference to them is ever made.
        unsafe { Span::from_raw(self.inline.get().cast(), INLINE_BYTES) }
    }
}

/// What the writer tells the reader. It changes rarely, so the reader can poll it from its own cache.
#[repr(C)]
#[cfg_attr(loom, derive(Default))]
pub struct WriterStatus {
    /// How many bytes the writer has sent through the kernel socket, shifted left past the flags that `lane.rs`
    /// defines.
    pub status: AtomicU64,
    /// The processor on which the writer last ran.
    pub cpu: AtomicU32,
}

/// How far the reader has got. The writer reads it only when it needs to, as when it runs out of room.
#[repr(C)]
#[cfg_attr(loom, derive(Default))]
pub struct ReaderCounters {
    /// How many bytes the reader has read from the kernel socket.
    pub kernel_bytes: AtomicU64,
    /// The number of the first record that it has not finished reading.
    pub head: AtomicU32,
}

/// One direction of a connection.
#[repr(C)]
pub struct RingHeader {
    /// The open flag in bit 63, the epoch below it, and the tail in the low half. It is the only word that both
    /// ends write.
    pub control: CachePadded<AtomicU64>,
    pub writer: CachePadded<WriterStatus>,
    pub progress: CachePadded<ReaderCounters>,
    pub slots: [Slot; SLOTS as usize],
}

#[repr(C)]
pub struct SegmentHeader {
    /// Whether the segment is offered, attached by the peer, or withdrawn by its creator. Both change it by
    /// compare-and-swap, so only one of the last two happens.
    pub attachment: CachePadded<AtomicU32>,
    /// The direction from the segment's creator, and the one towards it.
    pub directions: [RingHeader; 2],
}

pub const HEADER_BYTES: usize = 36 * 1024;
pub const SEGMENT_BYTES: usize = HEADER_BYTES + 2 * BULK_BYTES as usize;

#[cfg(not(loom))]
const _: () = assert!(size_of::<Slot>() == 128 && size_of::<SegmentHeader>() == 128 + 2 * 131 * 128);
