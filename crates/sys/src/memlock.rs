//! `RLIMIT_MEMLOCK`, and the locking of single mappings.
#![allow(unsafe_code)]

use crate::{Errno, Result, elf, kernel};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use std::ops::Range;

/// The limit, unless there is none or the process may exceed it.
pub fn binding_limit() -> Option<usize> {
    let limit = usize::try_from(getrlimit(Resource::Memlock).current?).ok()?;
    // Only the kernel knows whether a capability counts. Pages without access take no memory.
    let (len, flags) = (limit.checked_add(elf::page_size())?, MapFlags::PRIVATE | MapFlags::LOCKED);
    // SAFETY: the kernel chooses the address, and nothing refers to the pages.
    let tried = unsafe {
        mm::mmap_anonymous(std::ptr::null_mut(), len, ProtFlags::empty(), flags).map(|at| mm::munmap(at, len))
    };
    matches!(tried, Err(Errno::AGAIN | Errno::PERM)).then_some(limit)
}

/// `mlock2`. It fails for pages without access, and counts them as locked all the same, as `mlockall` does.
pub fn lock(range: Range<usize>, is_on_fault: bool) {
    let (number, flags) = if is_on_fault { (libc::SYS_mlock2, libc::MLOCK_ONFAULT) } else { (libc::SYS_mlock, 0) };
    // SAFETY: no byte changes.
    let _ = unsafe { kernel::raw(number, [range.start, range.len(), flags as usize, 0, 0]) };
}

pub fn unlock(range: Range<usize>) {
    // SAFETY: no byte changes.
    let _ = unsafe { kernel::raw(libc::SYS_munlock, [range.start, range.len(), 0, 0, 0]) };
}

/// Each mapping of the process, with the last column of its line in `/proc/self/maps`.
pub fn mappings() -> Result<Vec<(Range<usize>, String)>> {
    let parse = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        Some((range, line.splitn(6, ' ').nth(5).unwrap_or_default().trim_start().to_owned()))
    };
    let text = kernel::read_all(&kernel::open_to_read("/proc/self/maps")?)?;
    Ok(String::from_utf8_lossy(&text).lines().filter_map(parse).collect())
}
