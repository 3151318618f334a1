//! Time: exact for deadlines, and cheap for the hot path.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

pub fn now() -> Instant {
    Instant::now()
}

/// When a wait gives up, if ever.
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

/// A reading of the processor's counter, in units of very roughly a nanosecond (within a factor
/// of three). It paces work and never decides an outcome.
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

    /// A counter that ran backwards gives a huge value, which errs on the side of doing the work.
    #[inline(always)]
    pub fn since(self, earlier: Self) -> u64 {
        self.0.wrapping_sub(earlier.0)
    }
}

pub const MICROSECOND: u64 = 1_000;
pub const MILLISECOND: u64 = 1_000_000;
