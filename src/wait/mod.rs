//! How threads wait: a spin, the wake-up gate, and the one function that sleeps.

mod bell;
pub mod gate;
#[cfg(all(test, loom))]
mod model;
mod protocol;
pub mod spin;

use crate::sys::{critical, thread};

/// Makes a call that may block. Every wait of the program's goes through here, with no lock held.
///
/// `registration` is whatever announces the sleeper to other threads. It is dropped however the
/// call ends: by returning, by `pthread_cancel`, or by `siglongjmp` from a signal handler.
#[inline(always)]
pub fn sleep<T, R>(registration: T, call: impl FnOnce(&mut T) -> R) -> R {
    thread::note_kernel_call();
    critical::guarded(registration, |registration| critical::interruptible(|| call(registration)))
}
