//! The library's own heap.
//!
//! Hooks run inside signal handlers and inside the program's allocator, where `malloc` must not be
//! entered. This heap takes its pages from the kernel, and its lock defers signal handlers.
#![allow(unsafe_code)]

use crate::lock::{AtomicGuard, AtomicLock};
use crate::pages;
use dlmalloc::Dlmalloc;
use std::alloc::{GlobalAlloc, Layout};
use std::ptr;

struct Pages;

// SAFETY: `alloc` returns fresh zeroed mappings, and `free` unmaps exactly what it is given.
unsafe impl dlmalloc::Allocator for Pages {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        pages::heap_pages(size).map_or((ptr::null_mut(), 0, 0), |pages| (pages, size, 0))
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        ptr::null_mut()
    }

    fn free_part(&self, pages: *mut u8, old_size: usize, new_size: usize) -> bool {
        self.free(pages.wrapping_add(new_size), old_size - new_size)
    }

    fn free(&self, pages: *mut u8, size: usize) -> bool {
        // SAFETY: dlmalloc gives back only pages from `alloc` that it no longer uses.
        unsafe { pages::release_heap_pages(pages, size) }
    }

    fn can_release_part(&self, _: u32) -> bool {
        true
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        pages::GRAIN
    }
}

static HEAP: AtomicLock<Dlmalloc<Pages>> = AtomicLock::new(Dlmalloc::new_with_allocator(Pages));

pub struct Held {
    _guard: AtomicGuard<'static, Dlmalloc<Pages>>,
}

/// Locks the heap. No other lock may be taken, and nothing may allocate, until the result is dropped.
pub fn lock() -> Held {
    Held { _guard: HEAP.lock() }
}

/// The allocator that the library installs as its global one.
pub struct Heap;

// SAFETY: every call goes to one dlmalloc instance, under its lock, with the caller's layout.
unsafe impl GlobalAlloc for Heap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the same contract as this function's.
        unsafe { HEAP.lock().malloc(layout.size(), layout.align()) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the same contract as this function's.
        unsafe { HEAP.lock().free(block, layout.size(), layout.align()) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the same contract as this function's.
        unsafe { HEAP.lock().realloc(block, layout.size(), layout.align(), size) }
    }
}
