//! Critical sections, and clean-up for calls that end by cancellation or `siglongjmp`.
//!
//! A hook runs as one critical section: the program's signal handlers are deferred to its end, and it makes only
//! raw system calls, which are not cancellation points. The exception is [`interruptible`]. In there a handler may
//! run and call `siglongjmp`, or the thread may be cancelled. `siglongjmp` runs no destructor, so any value that is
//! alive across `interruptible` must be owned by [`guarded`].
#![allow(unsafe_code)]

use crate::cleanup::{_pthread_cleanup_pop, _pthread_cleanup_push, CleanupBuffer};
use crate::signal;
use crate::thread::local;
use libc::{c_int, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};
use sys::errno;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C-unwind" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
    safe fn pthread_testcancel();
}

#[inline(always)]
fn set_depth(depth: u32) {
    compiler_fence(SeqCst);
    local().depth.store(depth, Relaxed);
    compiler_fence(SeqCst);
    if depth == 0 && local().deferred.load(Relaxed) != 0 {
        signal::deliver_deferred();
    }
}

#[inline(always)]
pub(super) fn enter() {
    let depth = &local().depth;
    depth.store(depth.load(Relaxed) + 1, Relaxed);
    compiler_fence(SeqCst);
}

#[inline(always)]
pub(super) fn leave() {
    set_depth(local().depth.load(Relaxed) - 1);
}

/// Whether the calling thread is in a critical section. A hook finds this true if the handler of a fault, which
/// cannot be deferred, has called it from within another hook.
pub fn is_open() -> bool {
    local().depth.load(Relaxed) != 0 || IS_OPEN_FOR_GOOD.load(Relaxed)
}

/// Like `is_open`, but false for the program's own calls after `open_for_good`.
#[inline(always)]
pub fn is_inside() -> bool {
    local().depth.load(Relaxed) != 0
}

static IS_OPEN_FOR_GOOD: AtomicBool = AtomicBool::new(false);

/// Makes `is_open` true on every thread, so that no hook takes a lock again. The descriptor tables must be empty.
pub fn open_for_good() {
    IS_OPEN_FOR_GOOD.store(true, Relaxed);
}

/// Runs `body` with signal handlers deferred.
#[inline(always)]
pub fn section<R>(body: impl FnOnce() -> R) -> R {
    enter();
    let result = body();
    leave();
    result
}

/// Leaves the current [`section`] while `body` runs, so that signal handlers and cancellation can act. The caller
/// must hold no lock.
#[inline(always)]
pub fn interruptible<R>(body: impl FnOnce() -> R) -> R {
    leave();
    let result = body();
    enter();
    result
}

/// Lets deferred handlers run and a pending cancellation act.
#[inline(always)]
pub fn interruption_point() {
    interruptible(|| pthread_testcancel());
}

/// Acts on a pending `pthread_cancel`. Call it before entering a [`section`].
#[inline(always)]
pub fn cancellation_point() {
    pthread_testcancel();
}

/// Lends `value` to `body` and drops it afterwards, also when `body` is cancelled or jumped out of.
#[inline(always)]
pub fn guarded<T, R>(value: T, body: impl FnOnce(&mut T) -> R) -> R {
    unsafe extern "C-unwind" fn drop_value<T>(value: *mut c_void) {
        // SAFETY: `guarded` registered a live `T`, and its frame never resumes once this runs.
        section(|| unsafe { value.cast::<T>().drop_in_place() });
    }
    let mut value = ManuallyDrop::new(value);
    let pointer: *mut T = &raw mut *value;
    let mut buffer = MaybeUninit::<CleanupBuffer>::uninit();
    // SAFETY: the buffer and the value outlive the registration, which ends either here or when
    // glibc runs the routine, so the value is dropped exactly once.
    unsafe {
        _pthread_cleanup_push(buffer.as_mut_ptr(), drop_value::<T>, pointer.cast());
        let result = body(&mut *pointer);
        _pthread_cleanup_pop(buffer.as_mut_ptr(), 0);
        pointer.drop_in_place();
        result
    }
}

/// Runs `body` with cancellation disabled, and restores `errno` afterwards. Use it around calls into libc and the
/// RDMA libraries, which may contain cancellation points.
pub fn shielded<R>(body: impl FnOnce() -> R) -> R {
    let (saved_errno, mut state) = (errno::get(), 0);
    // SAFETY: the pointer is to a live integer.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &raw mut state) };
    let result = body();
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(state, &raw mut state) };
    errno::set(saved_errno);
    result
}
