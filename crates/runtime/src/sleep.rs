//! The calls through which a thread blocks on behalf of the program.
#![allow(unsafe_code)]

use crate::signal::WaitBreaker;
use crate::{critical, thread};
use libc::{c_int, c_long, pollfd, timespec};
use std::arch::asm;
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
    let breaker = unsafe { WaitBreaker::new(&raw mut (*first.add(last)).fd) };
    critical::guarded(breaker, |_| match is_interrupted() {
        true => Err(Errno::INTR),
        // SAFETY: the pointers are to the slice, to live values, or null.
        false => checked(|| unsafe { real::ppoll(first, count as _, timeout, mask) }),
    })
}

/// Waits while the shared futex at `word` holds `expected`, unless `is_interrupted` returns true, which gives `EINTR`.
/// Unlike the bare system call it is a cancellation point. Call it inside [`sleep`].
///
/// A handler that runs just after the check makes the timeout invalid, and the call then fails with `EINVAL`.
#[expect(clippy::not_unsafe_ptr_arg_deref, reason = "only the kernel reads the word, and it checks the address")]
pub fn futex_wait_unless(
    is_interrupted: impl FnOnce() -> bool,
    word: *const u32,
    expected: u32,
    timeout: Duration,
) -> Result<()> {
    let mut timeout = to_timespec(timeout);
    let timeout = &raw mut timeout;
    // SAFETY: the field outlives the breaker, and is used only through the pointer. Its first half is the low one.
    let breaker = unsafe { WaitBreaker::new((&raw mut (*timeout).tv_nsec).cast()) };
    critical::guarded(breaker, |_| match is_interrupted() {
        true => Err(Errno::INTR),
        // SAFETY: the timeout is alive, and the kernel checks `word`, which it only reads.
        false => checked(|| unsafe { cancellable_futex_wait(word, expected, timeout) }).map(drop),
    })
}

/// A cancellation can unwind from any instruction in here, so this frame must have nothing to drop.
#[inline(never)]
unsafe extern "C-unwind" fn cancellable_futex_wait(
    word: *const u32,
    expected: u32,
    timeout: *const timespec,
) -> c_long {
    const PTHREAD_CANCEL_ASYNCHRONOUS: c_int = 1;
    unsafe extern "C-unwind" {
        fn pthread_setcanceltype(kind: c_int, old: *mut c_int) -> c_int;
    }
    let mut old = 0;
    // SAFETY: the pointers are to a live integer, or vouched for by the caller.
    unsafe {
        pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, &raw mut old);
        let result = futex_wait(word, expected, timeout);
        pthread_setcanceltype(old, &raw mut old);
        if result < 0 {
            sys::errno::set(-result as c_int);
            return -1;
        }
        result
    }
}

/// Made inline, since a call to libc's `syscall` would first have to find it, which must not be cancelled halfway.
#[inline(always)]
unsafe fn futex_wait(word: *const u32, expected: u32, timeout: *const timespec) -> c_long {
    let (operation, expected, result) = (libc::FUTEX_WAIT as usize, expected as usize, &mut 0);
    // SAFETY: this is the platform's convention for a system call, which only reads through its pointers.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("syscall", inlateout("rax") libc::SYS_futex => *result, in("rdi") word, in("rsi") operation,
            in("rdx") expected, in("r10") timeout, lateout("rcx") _, lateout("r11") _, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("svc 0", in("x8") libc::SYS_futex, inlateout("x0") word.addr() as c_long => *result, in("x1") operation,
            in("x2") expected, in("x3") timeout, options(nostack));
    }
    *result
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::signal;

    #[test]
    fn a_handler_just_before_the_system_call_ends_the_wait() {
        extern "C" fn handler(_: c_int) {}
        // SAFETY: all-zero bytes are a valid `sigaction`.
        let action = libc::sigaction { sa_sigaction: handler as *const () as _, ..unsafe { std::mem::zeroed() } };
        signal::install(libc::SIGURG, Some(action), true).unwrap();
        let (mut fds, before) = ([pollfd { fd: -1, events: libc::POLLIN, revents: 0 }], signal::handlers_run());
        // SAFETY: has no preconditions.
        let says_no_too_early = || unsafe { libc::raise(libc::SIGURG) } != 0;
        assert_eq!(poll_unless(says_no_too_early, &mut fds, Some(Duration::from_secs(20)), None), Ok(1));
        assert_eq!((fds[0].revents, signal::handlers_run()), (libc::POLLNVAL, before + 1));
        assert_eq!(futex_wait_unless(says_no_too_early, &0, 0, Duration::from_secs(20)), Err(Errno::INVAL));
    }
}
