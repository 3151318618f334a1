//! Where a fork keeps the library's locks, so that a signal handler can break them.
//!
//! After taking ours, a fork waits for the locks of the allocator and of stdio. Another thread may hold one of those, and
//! be in a handler that waits for ours. The other order would deadlock with libibverbs, which allocates under our locks. So
//! a handler that finds the forking thread asleep releases our locks for it. The child may then get half-made changes, and
//! must not use the library.
//!
//! A garbage collector may also have stopped that thread, and wait for the handlers of all others. So the forking thread runs
//! its handlers while it waits, and a thread whose handler is deferred behind our locks breaks them too.
#![allow(unsafe_code)]

use crate::thread::local;
use crate::{critical, signal};
use rustix::thread::gettid;
use std::any::Any;
use std::cell::UnsafeCell;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use sys::tasks;

/// The guards, and how many critical sections they keep open.
struct Deposit(UnsafeCell<Option<(Box<dyn Any>, u32)>>);

// SAFETY: it is filled only by a thread that holds all locks, and emptied only by the one that has reset `DEPOSITOR`.
unsafe impl Sync for Deposit {}

static DEPOSIT: Deposit = Deposit(UnsafeCell::new(None));
/// The id of the forking thread, or zero.
static DEPOSITOR: AtomicI32 = AtomicI32::new(0);

/// A handler has broken the locks.
pub struct Broken;

/// `guards` must hold every lock of the library, and the caller must be in no other critical section.
pub fn deposit(guards: Box<dyn Any>) {
    let (id, depth) = (gettid().as_raw_pid(), local().depth.load(Relaxed));
    // SAFETY: whoever has emptied it did so before releasing the locks that we hold.
    unsafe { *DEPOSIT.0.get() = Some((guards, depth)) };
    local().forking_as.store(id, Relaxed);
    // Before the first socket, handlers run without our knowledge.
    signal::MAY_FORK_BE_INTERRUPTED.store(!signal::is_wrapping(), SeqCst);
    DEPOSITOR.store(id, Release);
}

/// Follows `deposit`, and lets this thread's handlers run until `withdraw`.
pub fn admit_handlers() {
    local().fork_depth.store(local().depth.load(Relaxed), SeqCst);
    signal::unblock_after_fork();
    if signal::is_any_deferred() {
        signal::outside_fork(signal::deliver_deferred);
    }
}

fn take(depositor: i32) -> Option<(Box<dyn Any>, u32)> {
    DEPOSITOR.compare_exchange(depositor, 0, AcqRel, Acquire).ok()?;
    // SAFETY: only one thread can have reset the id, and the guards still keep the next fork out.
    unsafe { (*DEPOSIT.0.get()).take() }
}

/// Takes the guards back, in the parent or the child. `None` if this thread has deposited none. After `Broken`, the caller
/// is in one critical section, which `leave_after_break` ends.
pub fn withdraw() -> Option<Result<Box<dyn Any>, Broken>> {
    local().fork_depth.swap(0, SeqCst);
    let id = Some(local().forking_as.swap(0, Relaxed)).filter(|&id| id != 0)?;
    Some(take(id).map(|(guards, _)| guards).ok_or_else(|| {
        local().depth.store(1, Relaxed);
        Broken
    }))
}

impl Broken {
    pub fn leave_after_break(self) {
        critical::leave();
    }
}

/// For a thread that has waited long for a lock. It is the forking one if a handler has interrupted the fork.
#[cold]
pub(super) fn break_if_stuck() {
    let depositor = DEPOSITOR.load(Acquire);
    if depositor != 0
        && (depositor == gettid().as_raw_pid() || tasks::is_asleep(depositor).unwrap_or(true))
        && let Some((guards, depth)) = take(depositor)
    {
        local().depth.fetch_add(depth, Relaxed);
        drop(guards);
    }
}
