//! Whether, and for how long, to busy-wait before sleeping.

use crate::critical;
use crate::settings::given_spin;
use crate::signal::Interruptions;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use sys::clock::{self, MICROSECOND, Ticks};

/// Outlasts a peer's wake-up from sleep, so that two ends that fell asleep find each other again.
const USUAL_BUDGET: Duration = Duration::from_micros(60);
/// A spin may also use up the microseconds that the fast path has saved, so that a busy flow sits out a
/// pause of its peer's. Otherwise the next message on each of its lanes would take the kernel.
const SAVED_PER_EVENT: usize = 2;
const MOST_SAVINGS: usize = 1000;
/// How long a spin goes without a full look, which sees what other threads and the kernel did.
const SLICE: Duration = Duration::from_micros(200);
/// A wait that took longer than this, sleep included, shows a connection too idle to spin for. It is
/// generous, because two sleeping ends on a slow machine take many budgets for one round trip.
const SHORT_WAIT: u64 = 1000 * MICROSECOND;
/// Failed spins that are forgiven before any wait goes without one.
const FORGIVEN: u8 = 2;
const MOST_MISSES: u8 = FORGIVEN + 8;
const SERVED_PER_SUCCESS: u8 = 16;

/// A spin on a queue pair may last as long as this many armings of one, up to a limit.
const ARMINGS_PER_SPIN: u32 = 32;
const LONGEST_ARMING: Duration = Duration::from_micros(32);
/// From here on a spin on a queue pair yields: a software device needs the processor to deliver.
const YIELD_AFTER: Duration = Duration::from_micros(10);

/// The recent cost of arming a queue pair, in nanoseconds. It shows how slow the device and its wake-ups are.
static ARMING: AtomicU32 = AtomicU32::new(0);

/// Runs `arm` and learns from its duration.
pub fn time_arming(arm: impl FnOnce()) {
    let start = clock::now();
    arm();
    let cost = (clock::now() - start).min(LONGEST_ARMING).as_nanos() as u32;
    ARMING.store((7 * ARMING.load(Relaxed) + cost) / 8, Relaxed);
}

/// What one waiter has learned from its recent waits.
#[derive(Clone, Copy, Default)]
pub struct SpinPolicy {
    misses: u8,
    /// Short waits to see before spinning again.
    abstain: u16,
    served: u8,
    savings: u16,
}

impl SpinPolicy {
    pub const NEW: Self = Self { misses: 0, abstain: 0, served: 0, savings: 0 };

    /// `peer_can_run` is false when the peer needs this very processor to make progress.
    #[inline]
    pub fn budget(self, peer_can_run: bool) -> Duration {
        self.budget_with(Duration::ZERO, peer_can_run)
    }

    /// For a wait that watches a queue pair.
    pub fn budget_on_queue(self) -> Duration {
        self.budget_with(Duration::from_nanos((ARMINGS_PER_SPIN * ARMING.load(Relaxed)).into()), true)
    }

    #[inline]
    fn budget_with(self, at_least: Duration, peer_can_run: bool) -> Duration {
        let full = (USUAL_BUDGET + Duration::from_micros(self.savings.into())).max(at_least);
        given_spin().unwrap_or(if peer_can_run && self.abstain == 0 { full } else { Duration::ZERO })
    }

    /// Records that `spin` has ended with so many `events`.
    #[inline]
    pub fn spin_succeeded(&mut self, spin: &Spin, events: usize) {
        self.misses = self.misses.saturating_sub(1);
        self.save(events);
        self.pay_for(spin);
    }

    /// Also for a spin that a signal or the kernel has ended: those could keep it from ever failing.
    #[inline]
    pub fn pay_for(&mut self, spin: &Spin) {
        self.savings = self.savings.saturating_sub(spin.spent.as_micros().try_into().unwrap_or(u16::MAX));
    }

    /// Records a wait that the fast path served without a spin. The slower end of a connection spins only
    /// when its peer is held up, and must not take those failures for the rule.
    #[inline(always)]
    pub fn served_at_once(&mut self, events: usize) {
        self.served = (self.served + 1) % SERVED_PER_SUCCESS;
        self.misses = self.misses.saturating_sub(u8::from(self.served == 0));
        self.save(events);
    }

    #[inline(always)]
    fn save(&mut self, events: usize) {
        self.savings = (usize::from(self.savings) + events * SAVED_PER_EVENT).min(MOST_SAVINGS) as u16;
    }

    pub fn spin_failed(&mut self) {
        self.savings = 0;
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

    /// Comes between two looks at a queue pair.
    pub fn make_way(&self) {
        if self.spent >= YIELD_AFTER {
            rustix::thread::sched_yield();
        }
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
        let mut habit = SpinPolicy::NEW;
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
        let mut habit = SpinPolicy::NEW;
        for _ in 0..100 {
            habit.spin_failed();
            assert_eq!(habit.budget(true), USUAL_BUDGET);
            (0..SERVED_PER_SUCCESS).for_each(|_| habit.served_at_once(1));
        }
    }

    #[test]
    fn only_a_flow_that_saves_more_than_it_spins_earns_a_longer_spin() {
        let budget_after = |spent| {
            let (mut habit, spin) =
                (SpinPolicy::NEW, Spin { spent: Duration::from_micros(spent), ..Spin::new(USUAL_BUDGET) });
            (0..10_000).for_each(|_| habit.spin_succeeded(&spin, 1));
            habit.budget(true)
        };
        assert_eq!(budget_after(0), USUAL_BUDGET + Duration::from_millis(1));
        assert_eq!(budget_after(20), USUAL_BUDGET);
    }

    #[test]
    fn nobody_spins_on_the_processor_that_the_peer_needs() {
        assert_eq!(SpinPolicy::NEW.budget(false), Duration::ZERO);
    }
}
