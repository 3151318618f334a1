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
    /// The record's number and the door's epoch, stored last.
    pub stamp: AtomicU64,
    pub len: AtomicU32,
    /// Where the bytes are in the bulk area, if they do not fit here.
    pub position: AtomicU32,
    inline: UnsafeCell<[[u8; 16]; INLINE_BYTES / 16]>,
}

// SAFETY: the only field that is not atomic is reached through a `Span`, which allows for races.
unsafe impl Sync for Slot {}

impl Slot {
    /// Fetches both cache lines at once, rather than the second after the first has been looked at.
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

/// Written by the writer, rarely, so that the reader can poll it for free.
#[repr(C)]
#[cfg_attr(loom, derive(Default))]
pub struct Bulletin {
    /// The count of bytes written to the kernel socket, and the flags in `lane`.
    pub news: AtomicU64,
    pub cpu: AtomicU32,
}

/// Written by the reader, and read by the writer only when it runs out of room.
#[repr(C)]
#[cfg_attr(loom, derive(Default))]
pub struct ReaderCounters {
    pub kernel_bytes: AtomicU64,
    pub head: AtomicU32,
}

/// One direction of a connection.
#[repr(C)]
pub struct Direction {
    /// The tail, an epoch and the open flag. The one word that both ends write.
    pub door: CachePadded<AtomicU64>,
    pub bulletin: CachePadded<Bulletin>,
    pub progress: CachePadded<ReaderCounters>,
    pub slots: [Slot; SLOTS as usize],
}

#[repr(C)]
pub struct SegmentHeader {
    /// Decides the race between the invited end's attaching and the maker's withdrawing.
    pub attachment: CachePadded<AtomicU32>,
    /// From the maker, and to the maker.
    pub directions: [Direction; 2],
}

pub const HEADER_BYTES: usize = 36 * 1024;
pub const SEGMENT_BYTES: usize = HEADER_BYTES + 2 * BULK_BYTES as usize;

#[cfg(not(loom))]
const _: () = assert!(size_of::<Slot>() == 128 && size_of::<SegmentHeader>() == 128 + 2 * 131 * 128);
