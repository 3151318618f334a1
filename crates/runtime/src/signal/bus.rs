//! Keeps `SIGBUS` deliverable to our wrapper while a thread copies the program's bytes.
//!
//! A page of a mapped file that was truncated raises it, where the kernel's own copy would give `EFAULT`. So the signal gets a
//! stub whatever its action is. The kernel kills a thread that faults with the signal blocked, and unblocking it around each
//! copy would take two system calls. Instead we *borrow* it: it stays unblocked until the program reads or changes its
//! mask, or passes that on to a new thread or program.

use super::actions::{CATCHES_BUS, KernelAction, exchange, unwrapped, wrap_installed};
use super::mask::{bit, change_mask, send_again};
use super::stubs::Handler;
use crate::thread::local;
use libc::{SIGBUS, c_int, siginfo_t};
use rustix::process::{Signal, getpid, kill_process};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use sys::context::Interrupted;
use sys::errno;

/// The values of `ThreadState::bus`.
pub(super) const UNKNOWN: u32 = 0;
const READY: u32 = 1;
const BORROWED: u32 = 2;

static HAS_STUB: AtomicBool = AtomicBool::new(false);

/// Call it before a copy to or from the program's buffers.
#[inline(always)]
pub fn prepare_copy() {
    if local().bus.load(Relaxed) == UNKNOWN {
        unblock();
    }
}

#[cold]
fn unblock() {
    if !HAS_STUB.load(Acquire) {
        CATCHES_BUS.store(true, SeqCst);
        wrap_installed(SIGBUS);
        HAS_STUB.store(true, Release);
    }
    let is_blocked = change_mask(libc::SIG_BLOCK, 0) & bit(SIGBUS) != 0;
    local().bus.store(if is_blocked { BORROWED } else { READY }, Relaxed);
    if is_blocked {
        change_mask(libc::SIG_UNBLOCK, bit(SIGBUS));
    }
}

/// Gives the thread the mask that the program has set.
#[inline]
pub fn give_back() {
    if local().bus.load(Relaxed) == BORROWED {
        change_mask(libc::SIG_BLOCK, bit(SIGBUS));
        local().bus.store(UNKNOWN, Relaxed);
    }
}

/// Comes before the program's `sigprocmask`. `signals` reads the set, if there is one.
#[inline]
pub fn before_mask_change(how: c_int, signals: impl FnOnce() -> Option<u64>) {
    if !HAS_STUB.load(Acquire) {
        return;
    }
    give_back();
    match (how, signals().map(|signals| signals & bit(SIGBUS) != 0)) {
        (libc::SIG_UNBLOCK, Some(true)) | (libc::SIG_SETMASK, Some(false)) => local().bus.store(READY, Relaxed),
        (_, Some(true)) => local().bus.store(UNKNOWN, Relaxed),
        _ => {}
    }
}

/// The new program must inherit the mask, and a signal that is ignored.
pub fn around_exec<R>(exec: impl FnOnce() -> R) -> R {
    give_back();
    let action = HAS_STUB.load(Acquire).then(|| exchange(SIGBUS, None).ok()).flatten().map(unwrapped);
    let Some(ignored) = action.filter(|action| action.handler == libc::SIG_IGN) else { return exec() };
    let _ = exchange(SIGBUS, Some(&ignored));
    let (result, error) = (exec(), errno::get());
    wrap_installed(SIGBUS);
    errno::set(error);
    result
}

/// Does what the kernel would have done with a `SIGBUS` that no copy of ours has caused. Returns false if that is to run
/// the program's handler.
pub(super) fn act_for_kernel(handler: Handler, info: &siginfo_t, interrupted: Interrupted) -> bool {
    let is_fault = info.si_code > 0 && info.si_code != libc::BUS_MCEERR_AO;
    match (local().bus.load(Relaxed) == BORROWED, handler.address()) {
        (true, _) if !is_fault => {
            // It must stay pending, so until the mask changes again the thread goes without our protection.
            interrupted.block(bit(SIGBUS));
            local().bus.store(READY, Relaxed);
            change_mask(libc::SIG_BLOCK, bit(SIGBUS));
            match info.si_code {
                libc::SI_USER => {
                    let _ = kill_process(getpid(), Signal::BUS);
                }
                _ => send_again(SIGBUS, Some(info)),
            }
        }
        (_, libc::SIG_IGN) if !is_fault => {}
        (true, _) | (_, libc::SIG_DFL | libc::SIG_IGN) => take_default_action(Some(info)),
        _ => return false,
    }
    true
}

/// Ends the process as soon as the signal is unblocked.
pub(super) fn take_default_action(info: Option<&siginfo_t>) {
    let _ = exchange(SIGBUS, Some(&KernelAction::default()));
    send_again(SIGBUS, info);
}
