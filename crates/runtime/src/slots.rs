//! An array of pointers indexed by descriptor number, read without a lock.
#![allow(unsafe_code)]

use crate::reserve;
use std::ops::RangeInclusive;
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicPtr};
use sys::memory::Mapping;

const LEAF: usize = 1 << 14;
const LEAVES: usize = 1 << 12;

type Leaf<T> = [AtomicPtr<T>; LEAF];

/// A two-level array. A leaf is mapped when a number in it is first used, so a large `RLIMIT_NOFILE` costs no
/// memory. Leaves are never freed, which lets readers do without a lock.
pub struct Slots<T> {
    leaves: [AtomicPtr<Leaf<T>>; LEAVES],
    /// One more than the highest number that was ever given a slot.
    end: AtomicI32,
}

impl<T> Slots<T> {
    pub const fn new() -> Self {
        Self { leaves: [const { AtomicPtr::new(ptr::null_mut()) }; LEAVES], end: AtomicI32::new(0) }
    }

    #[inline(always)]
    pub fn find(&self, fd: RawFd) -> Option<&AtomicPtr<T>> {
        let index = fd as u32 as usize;
        // SAFETY: a leaf pointer is null or points to a leaf that lives for ever.
        let leaf = unsafe { self.leaves.get(index / LEAF)?.load(Acquire).as_ref() }?;
        Some(&leaf[index % LEAF])
    }

    #[inline(always)]
    pub fn is_set(&self, fd: RawFd) -> bool {
        self.find(fd).is_some_and(|slot| !slot.load(Acquire).is_null())
    }

    pub fn find_or_add(&self, fd: RawFd) -> Option<&AtomicPtr<T>> {
        let leaf = self.leaves.get(fd as u32 as usize / LEAF)?;
        if leaf.load(Acquire).is_null() {
            let pages = reserve::make_room_for(size_of::<Leaf<T>>(), Mapping::private).ok()?;
            if leaf.compare_exchange(ptr::null_mut(), pages.span().as_ptr().cast(), AcqRel, Acquire).is_ok() {
                std::mem::forget(pages);
            }
        }
        self.end.fetch_max(fd + 1, AcqRel);
        self.find(fd)
    }

    /// Forgets every entry. It takes no lock, and frees nothing.
    pub fn abandon(&self) {
        self.leaves
            .iter()
            .filter(|leaf| !leaf.load(Acquire).is_null())
            .for_each(|leaf| leaf.store(ptr::null_mut(), Release));
    }

    /// What the slots that are set point to.
    pub fn pointers(&self) -> Vec<NonNull<T>> {
        let end = self.end.load(SeqCst);
        let mut pointers = Vec::with_capacity((end as usize).min(LEAF));
        pointers.extend((0..end).filter_map(|fd| NonNull::new(self.find(fd)?.load(SeqCst))));
        pointers
    }

    /// The numbers in `range` whose slot is set, in order.
    pub fn set_within(&self, range: RangeInclusive<RawFd>) -> impl DoubleEndedIterator<Item = RawFd> {
        let last = (self.end.load(Acquire) - 1).min(*range.end());
        (*range.start()..=last).filter(|&fd| self.is_set(fd))
    }
}
