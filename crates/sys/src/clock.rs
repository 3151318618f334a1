//! Time: exact for deadlines, and cheap for the hot path.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

pub fn now() -> Instant {
    Instant::now()
}

/// The time at which a wait times out, if it has a timeout.
#[derive(Clone, Copy)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    pub fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| now().checked_add(timeout)))
    }

    pub fn remaining(self) -> Option<Duration> {
        self.0.map(|end| end.saturating_duration_since(now()))
    }

    pub fn has_passed(self) -> bool {
        self.remaining() == Some(Duration::ZERO)
    }
}

/// A reading of the processor's cycle counter, which is cheaper than `clock_gettime`. A tick is a nanosecond only
/// within a factor of three, so use it to decide when to do work, and never for a timeout of the program's.
#[derive(Clone, Copy, Default)]
pub struct Ticks(u64);

impl Ticks {
    pub const ZERO: Self = Self(0);

    #[inline(always)]
    pub fn now() -> Self {
        // SAFETY: the instructions only read a counter that Linux leaves open to programs.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            return Self(std::arch::x86_64::_rdtsc() / 2);
            #[cfg(target_arch = "aarch64")]
            {
                let (count, frequency): (u64, u64);
                std::arch::asm!("mrs {}, cntvct_el0", "mrs {}, cntfrq_el0", out(reg) count, out(reg) frequency);
                Self(count.wrapping_mul((1_000_000_000 / frequency.max(1)).max(1)))
            }
        }
    }

    /// The ticks from `earlier` to `self`. If the counter ran backwards, as it can between processors, the result
    /// is huge, so a caller's periodic work comes early rather than never.
    #[inline(always)]
    pub fn since(self, earlier: Self) -> u64 {
        self.0.wrapping_sub(earlier.0)
    }

    pub fn after(self, ticks: u64) -> Self {
        Self(self.0.wrapping_add(ticks))
    }
}

impl From<u64> for Ticks {
    #[inline(always)]
    fn from(count: u64) -> Self {
        Self(count)
    }
}

impl From<Ticks> for u64 {
    fn from(ticks: Ticks) -> Self {
        ticks.0
    }
}

pub const MICROSECOND: u64 = 1_000;
pub const MILLISECOND: u64 = 1_000_000;
