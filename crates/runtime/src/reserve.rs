//! Address space that is set aside for when the kernel refuses more.
//!
//! Rust aborts when an allocation fails. So the library takes on a socket, an epoll set or a fast
//! path only while the reserve covers what those that it has may still need, for a wait or a fork.
//! The pages are untouched until then. Every change happens under the heap's lock.
#![allow(unsafe_code)]

use crate::heap;
use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use sys::{Errno, Result};

/// A multiple of every page size that Linux uses.
pub(super) const GRAIN: usize = 64 * 1024;
/// Covers a relay's buffers and a new part of each descriptor table.
const LEAST: usize = 2 << 20;
const FOR_EACH_HEAP_BYTE: usize = 3;

static START: AtomicPtr<u8> = AtomicPtr::new(ptr::null_mut());
static LEN: AtomicUsize = AtomicUsize::new(0);
static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

fn wanted() -> usize {
    LEAST + FOR_EACH_HEAP_BYTE * HEAP_BYTES.load(Relaxed)
}

fn is_full() -> bool {
    LEN.load(Relaxed) >= wanted()
}

fn map(len: usize) -> Result<*mut u8> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses the address, so nothing is replaced.
    unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) }.map(<*mut _>::cast)
}

/// Fills the reserve up. Unless that succeeds, the caller must take on nothing new.
#[inline]
pub fn refill() -> Result<()> {
    if is_full() { Ok(()) } else { grow() }
}

#[cold]
fn grow() -> Result<()> {
    let _heap = heap::lock();
    let (old, new) = (LEN.load(Relaxed), (wanted() + wanted() / 4).next_multiple_of(GRAIN));
    let start = match old {
        0 => map(new)?,
        // SAFETY: nothing refers to the reserve's pages.
        _ => unsafe { mm::mremap(START.load(Relaxed).cast(), old, new, MremapFlags::MAYMOVE) }?.cast(),
    };
    START.store(start, Relaxed);
    LEN.store(new, Relaxed);
    Ok(())
}

fn draw(len: usize) -> Option<*mut u8> {
    let rest = LEN.load(Relaxed).checked_sub(len)?;
    LEN.store(rest, Relaxed);
    Some(START.load(Relaxed).wrapping_add(rest))
}

/// Fresh zeroed pages for the heap, whose lock the caller holds.
pub(super) fn heap_pages(len: usize) -> Option<*mut u8> {
    let pages = map(len).ok().or_else(|| draw(len))?;
    HEAP_BYTES.fetch_add(len, Relaxed);
    Some(pages)
}

/// Whether the heap's pages were unmapped. It keeps them while we might not get them back.
///
/// # Safety
/// The pages must come from `heap_pages`, and be unused.
pub(super) unsafe fn release_heap_pages(pages: *mut u8, len: usize) -> bool {
    // SAFETY: the same contract as this function's.
    let is_released = LEN.load(Relaxed) >= LEAST && unsafe { mm::munmap(pages.cast(), len) }.is_ok();
    HEAP_BYTES.fetch_sub(if is_released { len } else { 0 }, Relaxed);
    is_released
}

/// Makes a mapping of `len` bytes that we cannot do without, in the reserve's place if need be.
pub fn make_room_for<T>(len: usize, map: impl Fn(usize) -> Result<T>) -> Result<T> {
    map(len).or_else(|_| {
        let (_heap, room) = (heap::lock(), len.next_multiple_of(GRAIN));
        // SAFETY: nothing refers to pages that were just drawn.
        unsafe { mm::munmap(draw(room).ok_or(Errno::NOMEM)?.cast(), room) }?;
        map(len)
    })
}
