//! The pages behind the heap: fresh ones from the kernel, or else those of the [reserve](crate::reserve).
//!
//! Except for `is_reserve_full`, the caller of each function must hold the heap's lock.
#![allow(unsafe_code)]

use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use sys::{Errno, Result};

/// A multiple of every page size that Linux uses.
pub const GRAIN: usize = 64 * 1024;
/// The smallest reserve. It covers the bytes of a recall and a new leaf of each descriptor table.
const LEAST: usize = 2 << 20;
/// The reserve grows by this many bytes for each byte that the heap has mapped.
const FOR_EACH_HEAP_BYTE: usize = 3;

static START: AtomicPtr<u8> = AtomicPtr::new(ptr::null_mut());
static LEN: AtomicUsize = AtomicUsize::new(0);
static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

fn wanted_reserve() -> usize {
    LEAST + FOR_EACH_HEAP_BYTE * HEAP_BYTES.load(Relaxed)
}

#[inline]
pub fn is_reserve_full() -> bool {
    LEN.load(Relaxed) >= wanted_reserve()
}

pub fn reserve() -> Range<usize> {
    START.load(Relaxed).addr()..START.load(Relaxed).addr() + LEN.load(Relaxed)
}

fn map(len: usize) -> Result<*mut u8> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses the address, so nothing is replaced.
    unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) }.map(<*mut _>::cast)
}

pub fn grow_reserve() -> Result<()> {
    let (old, new) = (LEN.load(Relaxed), (wanted_reserve() + wanted_reserve() / 4).next_multiple_of(GRAIN));
    let start = match old {
        0 => map(new)?,
        // SAFETY: nothing refers to the reserve's pages.
        _ => unsafe { mm::mremap(START.load(Relaxed).cast(), old, new, MremapFlags::MAYMOVE) }?.cast(),
    };
    START.store(start, Relaxed);
    LEN.store(new, Relaxed);
    Ok(())
}

fn take_from_reserve(len: usize) -> Option<*mut u8> {
    let rest = LEN.load(Relaxed).checked_sub(len)?;
    LEN.store(rest, Relaxed);
    Some(START.load(Relaxed).wrapping_add(rest))
}

/// Fresh zeroed pages for the heap.
pub fn heap_pages(len: usize) -> Option<*mut u8> {
    let pages = map(len).ok().or_else(|| take_from_reserve(len))?;
    HEAP_BYTES.fetch_add(len, Relaxed);
    Some(pages)
}

/// Unmaps pages that the heap has freed, and returns whether it did. While the reserve is low the heap
/// keeps them, because the kernel might refuse to map them again.
///
/// # Safety
/// The pages must come from `heap_pages`, and be unused.
pub unsafe fn release_heap_pages(pages: *mut u8, len: usize) -> bool {
    // SAFETY: the same contract as this function's.
    let is_released = LEN.load(Relaxed) >= LEAST && unsafe { mm::munmap(pages.cast(), len) }.is_ok();
    HEAP_BYTES.fetch_sub(if is_released { len } else { 0 }, Relaxed);
    is_released
}

/// Unmaps enough of the reserve that the kernel can grant a mapping of `len` bytes.
pub fn release_reserve(len: usize) -> Result<()> {
    let len = len.next_multiple_of(GRAIN);
    // SAFETY: nothing refers to pages that were just taken out of the reserve.
    unsafe { mm::munmap(take_from_reserve(len).ok_or(Errno::NOMEM)?.cast(), len) }
}
