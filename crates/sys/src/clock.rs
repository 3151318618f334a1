//! Time: exact for deadlines, and cheap for the hot path.
#![allow(unsafe_code)]

use crate::{elf, inline};
use libc::{c_int, clockid_t, timespec};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

/// The address of libc's own `clock_gettime`, or zero to ask the kernel.
static CLOCK_GETTIME: AtomicUsize = AtomicUsize::new(0);
/// Zero while the cycle counter may be read. After that, what ticks are ahead of the monotonic clock's nanoseconds.
static TICKS_AHEAD: AtomicU64 = AtomicU64::new(0);

/// Called at start-up.
pub fn find_libcs_clock() {
    CLOCK_GETTIME.store(elf::c_library().function(c"clock_gettime").unwrap_or(0), Relaxed);
}

/// `clock_gettime`, which no other library can replace. All code in our library calls this one under that name.
///
/// # Safety
/// As for the C function.
pub unsafe extern "C" fn read_clock(clock: clockid_t, time: *mut timespec) -> c_int {
    type Function = unsafe extern "C" fn(clockid_t, *mut timespec) -> c_int;
    // SAFETY: the address is zero or that function's, and the caller vouches for the pointer.
    unsafe {
        match std::mem::transmute::<usize, Option<Function>>(CLOCK_GETTIME.load(Relaxed)) {
            // It reads the cycle counter too.
            Some(function) if TICKS_AHEAD.load(Relaxed) == 0 => function(clock, time),
            _ => inline::raw(libc::SYS_clock_gettime, [clock as usize, time as usize, 0, 0, 0]).map_or(-1, |_| 0),
        }
    }
}

/// `CLOCK_MONOTONIC`, which other processes share.
pub fn monotonic() -> Duration {
    let mut time = timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live record.
    unsafe { read_clock(libc::CLOCK_MONOTONIC, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Called before the program makes the cycle counter raise `SIGSEGV`. Ticks go on from where they are.
pub fn avoid_cycle_counter() {
    if TICKS_AHEAD.load(Acquire) == 0 {
        TICKS_AHEAD.store(Ticks::now().0.wrapping_sub(monotonic().as_nanos() as u64) | 1, Release);
    }
}

/// The same if the program has already done so, past our hooks.
pub fn check_cycle_counter() {
    let mut mode: c_int = 0;
    // SAFETY: the kernel writes one integer.
    let _ = unsafe { inline::raw(libc::SYS_prctl, [libc::PR_GET_TSC as usize, &raw mut mode as usize, 0, 0, 0]) };
    if mode == libc::PR_TSC_SIGSEGV {
        let _ = TICKS_AHEAD.compare_exchange(0, 1, Release, Relaxed);
    }
}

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

    #[cold]
    #[inline(never)]
    fn by_kernel() -> Self {
        Self((monotonic().as_nanos() as u64).wrapping_add(TICKS_AHEAD.load(Relaxed)))
    }

    #[inline(always)]
    pub fn now() -> Self {
        if TICKS_AHEAD.load(Relaxed) != 0 {
            return Self::by_kernel();
        }
        // SAFETY: the instructions only read a counter, which the program has not forbidden.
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
