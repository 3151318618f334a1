//! The calls through which a thread blocks on behalf of the program.
//!
//! Those whose names end in `_unless` are for a call of the program's that has already waited. They fail with `EINTR` if
//! `is_interrupted` returns true, and ask it again whenever a signal handler runs before the kernel has begun to wait. Call
//! them inside [`sleep`].
#![allow(unsafe_code)]

use crate::{critical, signal, thread};
use libc::{c_int, c_long, epoll_event, pollfd};
use std::cell::Cell;
use std::ptr;
use std::time::Duration;
use sys::kernel::{Mask, Rest, to_timespec};
use sys::{Errno, Fd, Result, blocking};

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

/// # Safety
/// The arguments must be valid for system call `number`.
unsafe fn call_unless(
    mut is_interrupted: impl FnMut() -> bool,
    number: c_long,
    arguments: [usize; 6],
) -> Result<usize> {
    loop {
        let seen = signal::handlers_run();
        if is_interrupted() {
            return Err(Errno::INTR);
        }
        // SAFETY: the same contract as this function's.
        if let Some(result) = unsafe { blocking::call(number, &arguments, &thread::local().handlers_run, seen) } {
            return result;
        }
    }
}

const MASK_BYTES: usize = size_of::<u64>();

fn address<T>(value: Option<&T>) -> usize {
    value.map_or(0, |value| ptr::from_ref(value) as usize)
}

pub fn poll_unless(
    is_interrupted: impl FnMut() -> bool,
    fds: &mut [pollfd],
    timeout: Option<Duration>,
    mask: Mask,
) -> Result<usize> {
    let timeout = timeout.map(to_timespec).map(Cell::new);
    let arguments = [fds.as_mut_ptr() as usize, fds.len(), address(timeout.as_ref()), address(mask), MASK_BYTES, 0];
    // SAFETY: the pointers are to the slice, to live values, or null. The kernel may write the timeout.
    unsafe { call_unless(is_interrupted, libc::SYS_ppoll, arguments) }
}

/// `epoll_pwait`, with the timeout rounded up to milliseconds. If `is_precise`, because the program itself called
/// `epoll_pwait2`, it makes that call instead.
pub fn epoll_unless(
    is_interrupted: impl FnMut() -> bool,
    set: Fd,
    events: &[Cell<epoll_event>],
    timeout: Option<Duration>,
    mask: Mask,
    is_precise: bool,
) -> Result<usize> {
    let (exact, rounded) = (timeout.map(to_timespec), |time: Duration| time.as_nanos().div_ceil(1_000_000));
    let (number, timeout) = match is_precise {
        true => (libc::SYS_epoll_pwait2, address(exact.as_ref())),
        false => (libc::SYS_epoll_pwait, timeout.map_or(usize::MAX, |it| rounded(it).min(c_int::MAX as u128) as usize)),
    };
    let arguments = [set.0 as usize, events.as_ptr() as usize, events.len(), timeout, address(mask), MASK_BYTES];
    // SAFETY: the pointers are to the slice, to live values, or null.
    unsafe { call_unless(is_interrupted, number, arguments) }
}

/// Waits while the shared futex at `word` holds `expected`.
pub fn futex_wait_unless(
    is_interrupted: impl FnMut() -> bool,
    word: *const u32,
    expected: u32,
    timeout: Duration,
) -> Result<()> {
    let timeout = to_timespec(timeout);
    let arguments = [word as usize, libc::FUTEX_WAIT as usize, expected as usize, address(Some(&timeout)), 0, 0];
    // SAFETY: the timeout is alive, and the kernel checks `word`, which it only reads.
    unsafe { call_unless(is_interrupted, libc::SYS_futex, arguments) }.map(drop)
}

/// `sendmsg` or `recvmsg`.
pub fn transfer_unless(is_interrupted: impl FnMut() -> bool, fd: Fd, rest: Rest, flags: c_int) -> Result<usize> {
    critical::guarded(rest, |rest| {
        let (number, mut message) = rest.call();
        // SAFETY: the message describes buffers that `rest` has borrowed for this call.
        unsafe {
            call_unless(is_interrupted, number, [fd.0 as usize, &raw mut message as usize, flags as usize, 0, 0, 0])
        }
    })
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_handler_just_before_the_system_call_ends_the_wait() {
        extern "C" fn handler(_: c_int) {}
        // SAFETY: all-zero bytes are a valid `sigaction`.
        let action = libc::sigaction { sa_sigaction: handler as *const () as _, ..unsafe { std::mem::zeroed() } };
        // SAFETY: the pointers are to a live action, or null.
        assert_eq!(unsafe { libc::sigaction(libc::SIGURG, &action, ptr::null_mut()) }, 0);
        signal::begin_wrapping();
        let says_no_too_early = || {
            let before = signal::handlers_run();
            // SAFETY: has no preconditions.
            move || signal::handlers_run() != before || unsafe { libc::raise(libc::SIGURG) } != 0
        };
        let limit = Duration::from_secs(20);
        assert_eq!(poll_unless(says_no_too_early(), &mut [], Some(limit), None), Err(Errno::INTR));
        assert_eq!(futex_wait_unless(says_no_too_early(), &0, 0, limit), Err(Errno::INTR));
    }
}
