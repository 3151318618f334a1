//! When a send asks the kernel whether the fast path may still be used.
//!
//! Only the kernel knows of a write or a close that has bypassed our hooks, of the peer's death, and of a new firewall
//! rule. Asking costs more than the send, so most sends go without.

use super::{LONGEST_WITHOUT_KERNEL, in_ticks};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use sys::clock::{MICROSECOND, MILLISECOND, Ticks};

/// A write to a TCP socket takes longer than this. So none has come between two sends that are closer.
const SHORTEST_KERNEL_WRITE: u64 = MICROSECOND;
/// Sends that are further apart are checked, as long as the process makes one check in this time on average.
const TIME_PER_CHECK: u64 = 2 * MILLISECOND;
const MOST_SAVED_CHECKS: u64 = 16;
/// Whatever that costs, a fast path in use is checked this often.
const LONGEST_UNCHECKED: u64 = 10 * MILLISECOND;

/// The time up to which the process has used its checks.
static BUDGET_USED_UNTIL: AtomicU64 = AtomicU64::new(0);
static CHECKS_EVERY_CALL: AtomicBool = AtomicBool::new(false);

/// Called when the program loads code that binds to libc past our hooks.
pub fn check_every_call() {
    CHECKS_EVERY_CALL.store(true, Relaxed);
}

#[inline(always)]
pub fn is_every_call_checked() -> bool {
    CHECKS_EVERY_CALL.load(Relaxed)
}

pub struct SendChecks {
    last_send: Ticks,
    last_check: Ticks,
    last_kernel_write: Ticks,
}

impl SendChecks {
    pub fn new(now: Ticks) -> Self {
        Self { last_send: now, last_check: now, last_kernel_write: now }
    }

    #[inline(always)]
    pub fn is_due(&self, now: Ticks) -> bool {
        let has_budget = || now.since(Ticks::from(BUDGET_USED_UNTIL.load(Relaxed))) >= TIME_PER_CHECK;
        is_every_call_checked()
            || now.since(self.last_check) >= LONGEST_UNCHECKED
            || (now.since(self.last_send) >= SHORTEST_KERNEL_WRITE && has_budget())
    }

    /// Returns the time since the last send.
    #[inline(always)]
    pub fn note_send(&mut self, now: Ticks) -> u64 {
        now.since(std::mem::replace(&mut self.last_send, now))
    }

    pub fn note_kernel_write(&mut self) {
        self.last_kernel_write = self.last_send;
    }

    pub fn check_next_send(&mut self) {
        self.last_check = Ticks::ZERO;
    }

    pub fn is_kernel_write_due(&self, now: Ticks) -> bool {
        now.since(self.last_kernel_write) >= in_ticks(LONGEST_WITHOUT_KERNEL)
    }

    pub fn note_check(&mut self, now: Ticks) {
        self.last_check = now;
        let saved = now.since(Ticks::from(BUDGET_USED_UNTIL.load(Relaxed))).min(MOST_SAVED_CHECKS * TIME_PER_CHECK);
        BUDGET_USED_UNTIL.store(u64::from(now).wrapping_sub(saved.saturating_sub(TIME_PER_CHECK)), Relaxed);
    }
}
