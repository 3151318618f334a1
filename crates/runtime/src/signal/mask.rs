//! The calling thread's signal mask, and the signals that it sends itself.
#![allow(unsafe_code)]

use crate::thread::local;
use libc::{c_int, siginfo_t};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use sys::{Errno, Result, kernel};

pub const fn bit(signal: c_int) -> u64 {
    1 << ((signal - 1) & 63)
}

/// Signals that the faulting instruction itself raises. The thread cannot continue until they are handled, so we
/// neither defer nor block them.
pub const FAULTS: u64 = bit(libc::SIGSEGV)
    | bit(libc::SIGBUS)
    | bit(libc::SIGILL)
    | bit(libc::SIGFPE)
    | bit(libc::SIGTRAP)
    | bit(libc::SIGSYS)
    | bit(libc::SIGABRT);
/// glibc's own signals for cancellation and `setuid`.
pub const RESERVED: u64 = bit(32) | bit(33);

pub fn first_word(signals: &libc::sigset_t) -> u64 {
    // SAFETY: a `sigset_t` starts with the word that holds all 64 signals.
    unsafe { *ptr::from_ref(signals).cast::<u64>() }
}

pub fn change_mask(how: c_int, signals: u64) -> u64 {
    let mut old = 0u64;
    let (new, out) = (&raw const signals as usize, &raw mut old as usize);
    // SAFETY: both pointers are to the 8 bytes that the call is told of.
    let _ = unsafe { kernel::raw(libc::SYS_rt_sigprocmask, [how as usize, new, out, 8, 0]) };
    old
}

/// Runs `body` with every signal blocked, which a thread or process started there inherits.
pub fn with_all_blocked<R>(body: impl FnOnce() -> R) -> R {
    let old = change_mask(libc::SIG_BLOCK, !RESERVED);
    let result = body();
    change_mask(libc::SIG_SETMASK, old);
    result
}

/// Runs a write of the library's own, such as a log line, and discards the `SIGPIPE` or `SIGXFSZ` that it raises.
/// Either would kill the program.
pub fn without_write_signals(write: impl FnOnce() -> Result<usize>) -> Result<usize> {
    let (old, mut pending) = (change_mask(libc::SIG_BLOCK, bit(libc::SIGPIPE) | bit(libc::SIGXFSZ)), 0u64);
    // SAFETY: the pointer is to the 8 bytes that the call is told of.
    let _ = unsafe { kernel::raw(libc::SYS_rt_sigpending, [&raw mut pending as usize, 8, 0, 0, 0]) };
    let result = write();
    let raised = match result {
        Err(Errno::PIPE) => bit(libc::SIGPIPE) & !pending,
        Err(Errno::FBIG) => bit(libc::SIGXFSZ) & !pending,
        _ => 0,
    };
    if raised != 0 {
        let zero = kernel::to_timespec(std::time::Duration::ZERO);
        // SAFETY: the pointers are to a set of 8 bytes and to a live timeout.
        let _ = unsafe {
            kernel::raw(libc::SYS_rt_sigtimedwait, [&raw const raised as usize, 0, &raw const zero as usize, 8, 0])
        };
    }
    change_mask(libc::SIG_SETMASK, old);
    result
}

/// Sends `SIGPIPE` to the calling thread, as a write to a broken connection does.
pub fn raise_broken_pipe() {
    // SAFETY: has no preconditions.
    unsafe { libc::raise(libc::SIGPIPE) };
}

/// Holds back the handlers of a process that has no wrappers, while its fork has our locks.
pub fn block_for_fork() {
    let signals = !(FAULTS | RESERVED);
    local().blocked_for_fork.store(signals & !change_mask(libc::SIG_BLOCK, signals), Relaxed);
}

pub fn unblock_after_fork() {
    let signals = local().blocked_for_fork.swap(0, Relaxed);
    if signals != 0 {
        change_mask(libc::SIG_UNBLOCK, signals);
    }
}

/// Sends a signal to the calling thread, with the details that it first had.
pub fn send_again(signal: c_int, info: Option<&siginfo_t>) {
    let [pid, tid] = [rustix::process::getpid(), rustix::thread::gettid()].map(|id| id.as_raw_pid() as usize);
    let (call, info) =
        info.map_or((libc::SYS_tgkill, 0), |it| (libc::SYS_rt_tgsigqueueinfo, ptr::from_ref(it) as usize));
    // SAFETY: both calls read at most the record, which is alive.
    let _ = unsafe { kernel::raw(call, [pid, tid, signal as usize, info, 0]) };
}
