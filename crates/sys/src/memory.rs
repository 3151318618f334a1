//! Mappings, and views of memory that a peer may change at any moment.
#![allow(unsafe_code)]

use crate::Result;
use rustix::fd::AsFd;
use rustix::mm::{self, MapFlags, ProtFlags};
use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::AtomicU32;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Pages that are unmapped on drop.
pub struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: the bytes are reached only through `Span`, which assumes concurrent writers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed pages. A forked child gets its own copy of them.
    pub fn private(len: usize) -> Result<Self> {
        Self::anonymous(len, MapFlags::PRIVATE)
    }

    /// Zeroed pages that are zero again in every forked child, however it was made.
    pub fn wiped_on_fork(len: usize) -> Result<Self> {
        let mapping = Self::private(len)?;
        // SAFETY: the pages are ours, and zero is valid for all that they hold.
        unsafe { mm::madvise(mapping.start.cast(), len, mm::Advice::LinuxWipeOnFork) }.map(|()| mapping)
    }

    /// Zeroed pages that stay shared with forked children, and so are never copied on write.
    pub fn shared(len: usize) -> Result<Self> {
        Self::anonymous(len, MapFlags::SHARED)
    }

    fn anonymous(len: usize, flags: MapFlags) -> Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags) }?;
        Ok(Self { start: start.cast(), len })
    }

    /// Maps the first `len` bytes of `file`, shared. The caller must have checked that the file cannot shrink, or
    /// an access could raise `SIGBUS`.
    pub fn of_file(file: impl AsFd, len: usize) -> Result<Self> {
        Self::of_file_at(file, 0, len)
    }

    /// The same from `offset` on.
    pub fn of_file_at(file: impl AsFd, offset: u64, len: usize) -> Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED, file, offset) }?;
        Ok(Self { start: start.cast(), len })
    }

    /// The pages as words that other processes may change.
    pub fn words(&self) -> &[AtomicU32] {
        // SAFETY: the pages are aligned and initialised, and any bits are a valid atomic.
        unsafe { std::slice::from_raw_parts(self.start.cast(), self.len / size_of::<AtomicU32>()) }
    }

    /// Frees the whole pages of a shared mapping that `part` covers. They read as zeros afterwards, in every process.
    pub fn release(&self, part: Span) -> Result<()> {
        let offset = part.start.addr().wrapping_sub(self.start.addr());
        let part = self.span().part(offset, part.len).ok_or(crate::Errno::INVAL)?;
        // Some aarch64 kernels have pages of 16 or 64 KiB, and the kernel would round the end up.
        let page = crate::elf::page_size();
        let skipped = offset.next_multiple_of(page) - offset;
        let (start, len) = (part.start.wrapping_add(skipped), part.len.saturating_sub(skipped) / page * page);
        // SAFETY: the pages are ours, and their bytes are reached only in ways that allow for change at any moment.
        unsafe { mm::madvise(start.cast(), len, mm::Advice::LinuxRemove) }
    }

    pub fn span(&self) -> Span<'_> {
        Span { start: self.start, len: self.len, owner: PhantomData }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the pages are ours, and every `Span` of them has ended.
        let _ = unsafe { mm::munmap(self.start.cast(), self.len) };
    }
}

/// A range of memory that another process or a device may write at any time. It can only be copied in or out:
/// validate the copy and not the original, which could change after the check.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    start: *mut u8,
    len: usize,
    owner: PhantomData<&'a ()>,
}

impl<'a> Span<'a> {
    /// # Safety
    /// The range must stay readable and writable for `'a`, and no Rust reference may assume that
    /// its bytes stay the same.
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        Self { start, len, owner: PhantomData }
    }

    pub fn from_slice(bytes: &'a mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), owner: PhantomData }
    }

    pub fn len(self) -> usize {
        self.len
    }

    pub fn as_ptr(self) -> *mut u8 {
        self.start
    }

    /// The `len` bytes at `offset`, if they lie inside.
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Option<Self> {
        (offset.checked_add(len)? <= self.len).then(|| Self { start: self.start.wrapping_add(offset), len, ..self })
    }

    /// The first `len` bytes, or all if there are fewer, and the rest.
    #[inline(always)]
    pub fn split_at(self, len: usize) -> (Self, Self) {
        let len = len.min(self.len);
        (Self { len, ..self }, Self { start: self.start.wrapping_add(len), len: self.len - len, ..self })
    }

    /// Copies out as many bytes as both sides have.
    pub fn read(self, bytes: &mut [u8]) {
        // SAFETY: both ranges are valid for the shorter length, and the slice is exclusive.
        unsafe { ptr::copy_nonoverlapping(self.start, bytes.as_mut_ptr(), self.len.min(bytes.len())) }
    }

    pub fn zero(self) {
        // SAFETY: the range is writable, and no reference covers a span.
        unsafe { self.start.write_bytes(0, self.len) }
    }

    /// Copies in as many bytes as both sides have.
    pub fn write(self, bytes: &[u8]) {
        // SAFETY: both ranges are valid for the shorter length, and no reference covers a span.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.start, self.len.min(bytes.len())) }
    }
}

/// Hints that the cache line at `address` will soon be read, or written.
#[inline(always)]
pub fn prefetch<T>(address: *const T, for_writing: bool) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults and changes no value.
    unsafe {
        let line = address.cast::<u8>();
        if for_writing {
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        } else {
            std::arch::asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (address, for_writing);
}
