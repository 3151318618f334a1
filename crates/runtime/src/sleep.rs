//! The calls through which a thread blocks on behalf of the program.
#![allow(unsafe_code)]

use crate::signal::PollBreaker;
use crate::{critical, thread};
use libc::pollfd;
use std::ptr;
use std::time::Duration;
use sys::kernel::{Mask, checked, to_timespec};
use sys::{Errno, Result, real};

/// Runs `call`, which may block, with signal handlers and cancellation enabled. Every blocking call that we make
/// for the program goes through here. The caller must hold no lock.
///
/// `registration` is whatever announces the sleeper to other threads. It is dropped however the
/// call ends: by returning, by `pthread_cancel`, or by `siglongjmp` from a signal handler.
#[inline(always)]
pub fn sleep<T, R>(registration: T, call: impl FnOnce(&mut T) -> R) -> R {
    thread::note_kernel_call();
    critical::guarded(registration, |registration| critical::interruptible(|| call(registration)))
}

/// `ppoll`, unless `is_interrupted` returns true, which gives `EINTR`.
///
/// A signal handler could run between that check and the system call, and the thread would then sleep although its
/// call should end. Blocking signals would prevent that, for two more system calls. Instead the handler's wrapper
/// makes the last entry of `fds` invalid, so that `ppoll` returns at once with `POLLNVAL` there. That entry must be
/// one of our own.
pub fn poll_unless(
    is_interrupted: impl FnOnce() -> bool,
    fds: &mut [pollfd],
    timeout: Option<Duration>,
    mask: Mask,
) -> Result<usize> {
    let (last, timeout) = (fds.len().checked_sub(1).ok_or(Errno::INVAL)?, timeout.map(to_timespec));
    let (timeout, mask) =
        (timeout.as_ref().map_or(ptr::null(), ptr::from_ref), mask.map_or(ptr::null(), ptr::from_ref));
    let (count, first) = (fds.len(), fds.as_mut_ptr());
    // SAFETY: the entry is in the slice, which outlives the breaker and is used only through `first`.
    let breaker = unsafe { PollBreaker::new(&raw mut (*first.add(last)).fd) };
    critical::guarded(breaker, |_| match is_interrupted() {
        true => Err(Errno::INTR),
        // SAFETY: the pointers are to the slice, to live values, or null.
        false => checked(|| unsafe { real::ppoll(first, count as _, timeout, mask) }),
    })
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::signal;
    use libc::c_int;

    #[test]
    fn a_handler_just_before_the_system_call_ends_the_poll() {
        extern "C" fn handler(_: c_int) {}
        // SAFETY: all-zero bytes are a valid `sigaction`.
        let action = libc::sigaction { sa_sigaction: handler as *const () as _, ..unsafe { std::mem::zeroed() } };
        signal::install(libc::SIGURG, Some(action), true).unwrap();
        let (mut fds, before) = ([pollfd { fd: -1, events: libc::POLLIN, revents: 0 }], signal::handlers_run());
        // SAFETY: has no preconditions.
        let says_no_too_early = || unsafe { libc::raise(libc::SIGURG) } != 0;
        assert_eq!(poll_unless(says_no_too_early, &mut fds, Some(Duration::from_secs(20)), None), Ok(1));
        assert_eq!((fds[0].revents, signal::handlers_run()), (libc::POLLNVAL, before + 1));
    }
}
