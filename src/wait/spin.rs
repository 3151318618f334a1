//! Whether, and for how long, to busy-wait before sleeping.

use crate::sys::clock::{self, MICROSECOND, Ticks};
use crate::sys::critical;
use crate::sys::settings::settings;
use crate::sys::signal::Interruptions;
use std::time::{Duration, Instant};

/// Outlasts a peer's wake-up from sleep, so that two ends that fell asleep find each other again.
const USUAL_BUDGET: Duration = Duration::from_micros(60);
/// About what it costs to close a lane for a sleep, and to open it again.
const NANOSECONDS_PER_LANE: u64 = 500;
/// How long a spin goes without a full look, which sees what other threads and the kernel did.
const SLICE: Duration = Duration::from_micros(200);
/// A wait that took longer than this, sleep included, shows a connection too idle to spin for. It is
/// generous, because two sleeping ends on a slow machine take many budgets for one round trip.
const SHORT_WAIT: u64 = 1000 * MICROSECOND;
/// Failed spins that are forgiven before any wait goes without one.
const FORGIVEN: u8 = 2;
const MOST_MISSES: u8 = FORGIVEN + 8;
const SERVED_PER_SUCCESS: u8 = 16;

/// What one waiter has learned from its recent waits.
#[derive(Clone, Copy, Default)]
pub struct Habit {
    misses: u8,
    /// Short waits to see before spinning again.
    abstain: u16,
    served: u8,
}

impl Habit {
    pub const NEW: Self = Self { misses: 0, abstain: 0, served: 0 };

    /// `peer_can_run` is false when the peer needs this very processor to make progress.
    #[inline]
    pub fn budget(self, peer_can_run: bool) -> Duration {
        self.budget_for(0, peer_can_run)
    }

    /// For a wait that watches `lanes`.
    #[inline]
    pub fn budget_for(self, lanes: u32, peer_can_run: bool) -> Duration {
        let full = USUAL_BUDGET + Duration::from_nanos(u64::from(lanes.min(2000)) * NANOSECONDS_PER_LANE);
        settings().given_spin().unwrap_or(if peer_can_run && self.abstain == 0 { full } else { Duration::ZERO })
    }

    #[inline]
    pub fn spin_succeeded(&mut self) {
        self.misses = self.misses.saturating_sub(1);
    }

    /// Records a wait that the fast path served without a spin. The slower end of a connection spins only
    /// when its peer is held up, and must not take those failures for the rule.
    #[inline(always)]
    pub fn served_at_once(&mut self) {
        self.served = (self.served + 1) % SERVED_PER_SUCCESS;
        if self.served == 0 {
            self.spin_succeeded();
        }
    }

    pub fn spin_failed(&mut self) {
        self.misses = (self.misses + 1).min(MOST_MISSES);
        self.abstain = (1 << self.misses.saturating_sub(FORGIVEN)) - 1;
    }

    /// Records a wait that was not spun for.
    pub fn abstained(&mut self) {
        self.abstain = self.abstain.saturating_sub(1);
    }

    /// Records a sleep that began at `start`. Only short ones bring the next spin nearer.
    pub fn slept(&mut self, start: Ticks) {
        if Ticks::now().since(start) < SHORT_WAIT {
            self.abstained();
        }
    }
}

/// Lets the other end of a stream get ahead. Following on its heels takes each cache line away from
/// it just before it is written, which costs it more than the whole call.
/// Returns the time, once a little has passed since `start`.
pub fn fall_behind(start: Ticks) -> Ticks {
    loop {
        let now = Ticks::now();
        if now.since(start) >= 4 * MICROSECOND {
            return now;
        }
        std::hint::spin_loop();
    }
}

/// One wait's spin.
pub struct Spin {
    budget: Duration,
    /// Taken late: most spins end before a clock reading would have paid off.
    start: Option<Instant>,
    spent: Duration,
    rounds: u32,
}

impl Spin {
    /// Looks between two readings of the clock.
    const LOOKS: u32 = 32;

    #[inline]
    pub fn new(budget: Duration) -> Self {
        Self { budget, start: None, spent: Duration::ZERO, rounds: 0 }
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.spent >= self.budget
    }

    #[inline]
    pub fn has_begun(&self) -> bool {
        self.rounds != 0
    }

    pub fn is_long(&self) -> bool {
        self.spent >= SLICE
    }

    /// Spins until `changed` comes true, a signal ends the call, or a slice of the budget is over.
    #[inline(always)]
    pub fn until(&mut self, interruptions: Interruptions, mut changed: impl FnMut() -> bool) -> bool {
        let end = self.budget.min(self.spent + SLICE);
        loop {
            if self.round(&mut changed) {
                return true;
            }
            if self.spent >= end || interruptions.occurred() {
                return false;
            }
        }
    }

    /// Spins for about a microsecond at most, and tells whether `changed` came true. Signal
    /// handlers run in between, so the rules of `sleep` apply to the caller.
    #[inline(always)]
    pub fn round(&mut self, mut changed: impl FnMut() -> bool) -> bool {
        critical::interruption_point();
        self.rounds = self.rounds.saturating_add(1);
        let mut found = false;
        for _ in 0..Self::LOOKS {
            found = changed();
            if found {
                break;
            }
            std::hint::spin_loop();
        }
        if !found || self.rounds > 1 {
            let now = clock::now();
            self.spent = now - *self.start.get_or_insert(now);
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_failures_stop_the_spin_until_waits_are_short_again() {
        let mut habit = Habit::NEW;
        (0..FORGIVEN).for_each(|_| habit.spin_failed());
        assert_eq!(habit.budget(true), USUAL_BUDGET);
        habit.spin_failed();
        habit.slept(Ticks::default());
        assert_eq!(habit.budget(true), Duration::ZERO);
        habit.abstained();
        assert_eq!(habit.budget(true), USUAL_BUDGET);
    }

    #[test]
    fn rare_failures_between_waits_that_need_no_spin_are_forgiven() {
        let mut habit = Habit::NEW;
        for _ in 0..100 {
            habit.spin_failed();
            assert_eq!(habit.budget(true), USUAL_BUDGET);
            (0..SERVED_PER_SUCCESS).for_each(|_| habit.served_at_once());
        }
    }

    #[test]
    fn nobody_spins_on_the_processor_that_the_peer_needs() {
        assert_eq!(Habit::NEW.budget(false), Duration::ZERO);
    }
}
