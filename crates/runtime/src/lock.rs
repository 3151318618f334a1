//! The lock for state that the program's threads share.
//!
//! `parking_lot`'s own mutex parks threads in a global table, which neither a forked child nor a
//! signal handler may touch. This one is a bare futex behind the same `lock_api` types, and it
//! defers signal handlers while it is held.
#![allow(unsafe_code)]

use crate::{critical, fork_locks, signal, sole};
use crossbeam_utils::Backoff;
use parking_lot::lock_api;
use rustix::thread::futex;
use std::any::Any;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use sys::{Errno, process};

pub type Lock<T> = lock_api::Mutex<RawLock<false>, T>;
pub type Guard<'a, T> = lock_api::MutexGuard<'a, RawLock<false>, T>;

/// For state that the service thread uses for a lane. See [`sole`].
pub type AtomicLock<T> = lock_api::Mutex<RawLock<true>, T>;
pub type AtomicGuard<'a, T> = lock_api::MutexGuard<'a, RawLock<true>, T>;

/// Takes a lock inside `owner`, and keeps both until the result is dropped.
pub fn hold<T: 'static, U: 'static>(owner: Arc<T>, lock: fn(&T) -> &Lock<U>) -> Box<dyn Any> {
    // SAFETY: the `Arc` beside the guard keeps the value alive, and is dropped after the guard.
    let value: &'static T = unsafe { &*Arc::as_ptr(&owner) };
    Box::new((lock(value).lock(), owner))
}

const FREE: u32 = 0;
const HELD: u32 = 1;
const CONTENDED: u32 = 2;

pub struct RawLock<const IS_ALWAYS_ATOMIC: bool>(AtomicU32);

/// Makes a guard not `Send`: unlocking ends a critical section, which must happen on the thread that began it.
pub struct OnThisThread(PhantomData<*const ()>);

impl<const IS_ALWAYS_ATOMIC: bool> RawLock<IS_ALWAYS_ATOMIC> {
    #[inline(always)]
    fn is_uncontended() -> bool {
        if IS_ALWAYS_ATOMIC { process::is_single_threaded() } else { sole::is_sole() }
    }

    #[inline(always)]
    fn take(&self) -> bool {
        // An atomic compare-and-swap costs as much as the rest of a small send, so a process with one thread uses a
        // plain store. A second thread sees the store before it first takes a lock.
        if Self::is_uncontended() && self.0.load(Relaxed) == FREE {
            self.0.store(HELD, Relaxed);
            return true;
        }
        // `SeqCst`, so that a holder may check a flag which another thread sets before it calls `is_locked`.
        self.0.compare_exchange(FREE, HELD, SeqCst, Relaxed).is_ok()
    }

    /// Frees a lock that a thread of the parent held at a fork.
    ///
    /// # Safety
    /// No thread of this process may hold it, and what it guards must be whole.
    pub unsafe fn forget_holder(&self) {
        self.0.store(FREE, Relaxed);
    }

    #[cold]
    fn wait(&self) {
        let backoff = Backoff::new();
        for _ in 0..8 {
            backoff.spin();
            if self.0.load(Relaxed) == FREE && self.take() {
                return;
            }
        }
        // Nothing tells us that the holder, or the holder's holder, is a fork which has come to wait for this thread. That
        // takes a signal handler: one of this thread's, running or deferred, or one that has interrupted the fork.
        let is_in_handler = signal::is_in_handler();
        while self.0.swap(CONTENDED, SeqCst) != FREE {
            let has_handler = is_in_handler || signal::is_any_deferred();
            let recheck = futex::Timespec { tv_sec: 0, tv_nsec: if has_handler { 2_000_000 } else { 200_000_000 } };
            if futex::wait(&self.0, futex::Flags::PRIVATE, CONTENDED, Some(&recheck)) == Err(Errno::TIMEDOUT)
                && (has_handler || signal::MAY_FORK_BE_INTERRUPTED.load(SeqCst))
            {
                fork_locks::break_if_stuck();
            }
        }
    }
}

// SAFETY: only the thread that moves the word away from `FREE` proceeds, with acquire and release
// ordering on the way in and out.
unsafe impl<const IS_ALWAYS_ATOMIC: bool> lock_api::RawMutex for RawLock<IS_ALWAYS_ATOMIC> {
    const INIT: Self = Self(AtomicU32::new(FREE));
    type Guard = OnThisThread;

    #[inline(always)]
    fn lock(&self) -> OnThisThread {
        critical::enter();
        if !self.take() {
            self.wait();
        }
        OnThisThread(PhantomData)
    }

    fn try_lock(&self) -> Option<OnThisThread> {
        critical::enter();
        if self.take() {
            return Some(OnThisThread(PhantomData));
        }
        critical::leave();
        None
    }

    #[inline(always)]
    unsafe fn unlock(&self, _: OnThisThread) {
        if Self::is_uncontended() {
            self.0.store(FREE, Relaxed);
        } else if self.0.swap(FREE, Release) == CONTENDED {
            // Every thread of a process may want an `AtomicLock`. If each woke the next, each would add its wait for a core.
            let _ = futex::wake(&self.0, futex::Flags::PRIVATE, if IS_ALWAYS_ATOMIC { i32::MAX as u32 } else { 1 });
        }
        critical::leave();
    }

    fn is_locked(&self) -> bool {
        self.0.load(SeqCst) != FREE
    }
}
