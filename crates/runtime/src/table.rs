//! Maps descriptor numbers to counted objects, with look-ups that take no lock.
//!
//! A look-up may race with the last close. The memory of an object is therefore never freed, only reused for
//! another of the same type: the reader raises the count unless it is zero, and then checks that the slot still
//! points there. Handles are made and dropped only in critical sections, where no signal handler runs, so a process
//! with one thread counts without atomic instructions.
#![allow(unsafe_code)]

use crate::lock::{Guard, Lock};
use crate::slots::Slots;
use crate::{heap, sole};
use std::any::Any;
use std::cell::UnsafeCell;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::{Deref, RangeInclusive};
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

struct Cell<T: 'static> {
    handles: AtomicUsize,
    table: &'static Table<T>,
    next_unused: AtomicPtr<Cell<T>>,
    value: UnsafeCell<MaybeUninit<T>>,
}

pub struct Table<T: 'static> {
    slots: Slots<Cell<T>>,
    /// The list of cells that are free for reuse. The heap's lock guards it.
    unused: AtomicPtr<Cell<T>>,
    insertions: Lock<()>,
}

/// A counted reference to an object of a table.
pub struct Handle<T: 'static>(NonNull<Cell<T>>);

/// A reference that is not counted, and so writes nothing.
pub struct Borrowed<T: 'static>(ManuallyDrop<Handle<T>>);

// SAFETY: like `Arc`, a handle gives shared access and may drop the value on any thread.
unsafe impl<T: Send + Sync> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Handle<T> {}

impl<T: Send + Sync> Table<T> {
    pub const fn new() -> Self {
        Self { slots: Slots::new(), unused: AtomicPtr::new(ptr::null_mut()), insertions: Lock::new(()) }
    }

    pub fn create(&'static self, value: T) -> Handle<T> {
        let reused = {
            let _heap = heap::lock();
            // SAFETY: cells live for ever.
            let cell = unsafe { self.unused.load(Relaxed).as_ref() };
            cell.inspect(|cell| self.unused.store(cell.next_unused.load(Relaxed), Relaxed))
        };
        let cell = reused.unwrap_or_else(|| {
            Box::leak(Box::new(Cell {
                handles: AtomicUsize::new(0),
                table: self,
                next_unused: AtomicPtr::default(),
                value: UnsafeCell::new(MaybeUninit::uninit()),
            }))
        });
        // SAFETY: with a count of zero nobody else can reach the value.
        unsafe { (*cell.value.get()).write(value) };
        cell.handles.store(1, Release);
        Handle(NonNull::from(cell))
    }

    #[inline(always)]
    pub fn contains(&self, fd: RawFd) -> bool {
        self.slots.is_set(fd)
    }

    #[inline(always)]
    pub fn holds(&self, fd: RawFd, handle: &Handle<T>) -> bool {
        self.slots.find(fd).is_some_and(|slot| slot.load(Acquire) == handle.0.as_ptr())
    }

    #[inline(always)]
    pub fn get(&self, fd: RawFd) -> Option<Handle<T>> {
        let slot = self.slots.find(fd)?;
        loop {
            let cell = NonNull::new(slot.load(Acquire))?;
            // SAFETY: cells live for ever.
            let handles = unsafe { &cell.as_ref().handles };
            if sole::is_sole() {
                handles.store(handles.load(Relaxed) + 1, Relaxed);
                return Some(Handle(cell));
            }
            if handles.fetch_update(Acquire, Relaxed, |count| (count != 0).then_some(count + 1)).is_ok() {
                let handle = Handle(cell);
                if slot.load(Acquire) == cell.as_ptr() {
                    return Some(handle);
                }
            }
        }
    }

    /// Makes `fd` refer to `handle`. Returns false if there is no memory for the slot. The caller must hold no
    /// lock, because this may drop the object that had the number before.
    pub fn insert(&self, fd: RawFd, handle: Handle<T>) -> bool {
        let replaced = {
            let _insertions = self.insertions.lock();
            let Some(slot) = self.slots.find_or_add(fd) else { return false };
            slot.swap(ManuallyDrop::new(handle).0.as_ptr(), AcqRel)
        };
        drop(NonNull::new(replaced).map(Handle));
        true
    }

    pub fn remove(&self, fd: RawFd) -> Option<Handle<T>> {
        NonNull::new(self.slots.find(fd)?.swap(ptr::null_mut(), SeqCst)).map(Handle)
    }

    /// Empties the table without touching its objects, which may be half changed.
    pub fn abandon(&self) {
        self.slots.abandon();
    }

    pub fn numbers(&self, range: RangeInclusive<RawFd>) -> impl Iterator<Item = RawFd> {
        self.slots.set_within(range)
    }

    pub fn is_empty(&self) -> bool {
        self.numbers(0..=RawFd::MAX).next().is_none()
    }

    /// A handle to each object, once, even if several descriptors refer to it.
    pub fn objects(&self) -> Vec<Handle<T>> {
        let mut handles: Vec<_> = self.numbers(0..=RawFd::MAX).filter_map(|fd| self.get(fd)).collect();
        handles.sort_unstable_by_key(|handle| handle.0);
        handles.dedup_by_key(|handle| handle.0);
        handles
    }

    /// Like `objects`, without counting.
    ///
    /// # Safety
    /// No object that is in the table now may be dropped while the result is in use.
    pub unsafe fn borrow_all(&self) -> Vec<Borrowed<T>> {
        let mut cells = self.slots.pointers();
        cells.sort_unstable();
        cells.dedup();
        cells.into_iter().map(|cell| Borrowed(ManuallyDrop::new(Handle(cell)))).collect()
    }

    /// Blocks `insert` until the result is dropped. Take this lock before any other of the library.
    pub fn freeze(&self) -> Guard<'_, ()> {
        self.insertions.lock()
    }
}

impl<T> Handle<T> {
    #[inline(always)]
    fn cell(&self) -> &Cell<T> {
        // SAFETY: cells live for ever.
        unsafe { self.0.as_ref() }
    }

    pub fn count(&self) -> usize {
        self.cell().handles.load(Acquire)
    }

    /// # Safety
    /// The object must not be dropped while the result is in use.
    pub unsafe fn borrow(&self) -> Borrowed<T> {
        Borrowed(ManuallyDrop::new(Self(self.0)))
    }

    /// Takes a lock inside the object. The result holds the lock, and keeps the object alive, until it is dropped.
    pub fn hold<U: 'static>(&self, lock: fn(&T) -> Option<&Lock<U>>) -> Box<dyn Any> {
        // SAFETY: the handle beside the guard keeps the value alive, and is dropped after it.
        let value: &'static T = unsafe { &*ptr::from_ref::<T>(self) };
        Box::new((lock(value).map(Lock::lock), self.clone()))
    }

    #[cold]
    fn recycle(&mut self) {
        let cell = self.cell();
        // SAFETY: the count has reached zero, so this is the last access to the value.
        unsafe { (*cell.value.get()).assume_init_drop() };
        let _heap = heap::lock();
        cell.next_unused.store(cell.table.unused.load(Relaxed), Relaxed);
        cell.table.unused.store(self.0.as_ptr(), Relaxed);
    }
}

impl<T> Borrowed<T> {
    pub fn count(&self) -> usize {
        self.0.count()
    }

    /// `None` if the last handle has just been dropped.
    pub fn to_handle(&self) -> Option<Handle<T>> {
        let add = |count| (count != 0).then_some(count + 1);
        self.0.cell().handles.fetch_update(Acquire, Relaxed, add).ok().map(|_| Handle(self.0.0))
    }
}

impl<T> Deref for Borrowed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> Deref for Handle<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the value is initialised for as long as a handle exists.
        unsafe { (*self.cell().value.get()).assume_init_ref() }
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        self.cell().handles.fetch_add(1, Relaxed);
        Self(self.0)
    }
}

impl<T> Drop for Handle<T> {
    #[inline(always)]
    fn drop(&mut self) {
        let handles = &self.cell().handles;
        let before = if sole::is_sole() {
            let count = handles.load(Relaxed);
            handles.store(count - 1, Relaxed);
            count
        } else {
            handles.fetch_sub(1, AcqRel)
        };
        if before == 1 {
            self.recycle();
        }
    }
}
