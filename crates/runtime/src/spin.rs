//! Whether, and for how long, to busy-wait before sleeping.

use crate::settings::given_spin;
use crate::signal::Interruptions;
use crate::spin_trial::SpinTrial;
use crate::thread::local;
use crate::{critical, idle_core, published};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use sys::clock::{self, MICROSECOND, Ticks};

/// The basic length of a spin. It is longer than a sleeping peer needs to wake up and answer. With a shorter one,
/// two ends that have both fallen asleep would go on sleeping for every message.
const USUAL_BUDGET: Duration = Duration::from_micros(60);
/// Where a yield would cost a time slice, a spin keeps its core, for about as long as a sleep and a wake-up would use it.
const BUDGET_ON_BUSY_CORE: Duration = Duration::from_micros(12);
/// Each event on RDMA earns this many microseconds of extra spinning. A busy connection can so spin through a pause of
/// its peer, and need not arm its queue.
const CREDIT_US_PER_EVENT: usize = 2;
const MOST_CREDIT_US: usize = 1000;
/// How long `Spin::until` runs before it returns to its caller, who then checks what the spin does not watch: the
/// kernel's descriptors, and changes by other threads.
const SLICE: Duration = Duration::from_micros(200);
/// A sleep that lasts longer than this shows that the connection is too idle to spin for. The limit is generous,
/// because on a slow machine one round trip between two sleeping ends takes many times the budget.
const SHORT_WAIT: u64 = 1000 * MICROSECOND;
/// How many spins may run out before waits start to skip theirs.
const FREE_FAILURES: u8 = 2;
const MOST_FAILURES: u8 = FREE_FAILURES + 8;
/// This many waits that needed no spin cancel one failed spin.
const SERVED_PER_SUCCESS: u8 = 16;

/// A spin on an RDMA completion queue may last as long as arming the queue this many times. A device that is slow
/// to arm is also slow to wake a sleeper, so a longer spin pays there.
const ARMINGS_PER_SPIN: u32 = 32;
const LONGEST_ARMING: Duration = Duration::from_micros(32);
/// After this long, a spin on a completion queue calls `sched_yield`, because a software device needs the processor
/// to deliver the completion.
const YIELD_AFTER: Duration = Duration::from_micros(10);

/// A thread that takes longer than this from one wait to its next message is not held back by the connection.
const UNHURRIED_AFTER: u64 = 30 * MICROSECOND;

/// Called when a send has had to wake its reader. If the thread was in no hurry to send, its next wait goes without a
/// spin: that would last through the reader's wake-up, and the reader would be asleep again by the next message.
pub fn note_peer_woken() {
    let is_unhurried = Ticks::now().since(local().woke_at.load(Relaxed).into()) >= UNHURRIED_AFTER;
    local().is_unhurried.store(is_unhurried.into(), Relaxed);
}

fn note_wait_ended(now: Ticks) {
    local().woke_at.store(now.into(), Relaxed);
    local().is_unhurried.store(0, Relaxed);
}

/// How long a writer may spin for room in a ring. That it has filled the ring shows that it is in a hurry.
pub fn budget_for_room(pays: bool) -> Duration {
    given_spin().unwrap_or_else(|| if pays && !idle_core::has_quota() { USUAL_BUDGET } else { Duration::ZERO })
}

/// A moving average of the time that it takes to arm a completion queue.
static ARMING_NS: AtomicU32 = AtomicU32::new(0);

/// Runs `arm`, which arms a completion queue, and adds its duration to the average.
pub fn time_arming(arm: impl FnOnce()) {
    let start = clock::now();
    arm();
    let cost = (clock::now() - start).min(LONGEST_ARMING).as_nanos() as u32;
    ARMING_NS.store((7 * ARMING_NS.load(Relaxed) + cost) / 8, Relaxed);
}

/// Decides how long one waiter spins, from how its recent spins have ended.
#[derive(Clone, Copy)]
pub struct SpinPolicy {
    failures: u8,
    /// How many short waits must pass without a spin before the next spin. It doubles with each further failure.
    waits_to_skip: u16,
    /// Waits that needed no spin, modulo `SERVED_PER_SUCCESS`.
    served: u8,
    /// Earned time that the next spin may use beyond `USUAL_BUDGET`.
    credit_us: u16,
    trial: SpinTrial,
}

impl Default for SpinPolicy {
    fn default() -> Self {
        Self::NEW
    }
}

impl SpinPolicy {
    pub const NEW: Self = Self { failures: 0, waits_to_skip: 0, served: 0, credit_us: 0, trial: SpinTrial::NEW };

    /// How long the next wait may spin on shared memory.
    #[inline]
    pub fn budget(&self) -> Duration {
        let pays = || {
            self.is_willing()
                && self.trial.allows_spin()
                && local().is_unhurried.load(Relaxed) == 0
                && !idle_core::has_quota()
        };
        given_spin().unwrap_or_else(|| if pays() { USUAL_BUDGET } else { Duration::ZERO })
    }

    /// Like `budget`, for a wait that polls an RDMA completion queue.
    pub fn budget_on_queue(&self) -> Duration {
        let armings = Duration::from_nanos((ARMINGS_PER_SPIN * ARMING_NS.load(Relaxed)).into());
        let full = (USUAL_BUDGET + Duration::from_micros(self.credit_us.into())).max(armings);
        given_spin().unwrap_or(if self.is_willing() { full } else { Duration::ZERO })
    }

    /// False while waits are skipping their spins, after some have failed.
    #[inline]
    pub fn is_willing(&self) -> bool {
        self.waits_to_skip == 0
    }

    /// Records that `spin` has found this many `events`.
    #[inline]
    pub fn spin_succeeded(&mut self, spin: &Spin, events: usize) {
        self.failures = self.failures.saturating_sub(1);
        self.earn(events);
        self.deduct_spin_time(spin);
        if spin.start.is_some() {
            let now = Ticks::now();
            note_wait_ended(now);
            self.trial.count_spin(spin.on_core);
            self.trial.note_wait_ended(now);
        }
    }

    /// Records that a read or a wait has found so many `events`, whether at once, by a spin or after a sleep.
    #[inline(always)]
    pub fn count_events(&mut self, events: usize) {
        self.trial.count(events);
    }

    /// Takes the time that `spin` has used from the credit. Call it also when a signal or a kernel descriptor has
    /// ended the spin. Otherwise frequent signals would let every wait spin at full length, without ever failing.
    #[inline]
    pub fn deduct_spin_time(&mut self, spin: &Spin) {
        self.credit_us = self.credit_us.saturating_sub(spin.spent.as_micros().try_into().unwrap_or(u16::MAX));
    }

    /// Records a wait whose events were there already. This slowly cancels failures: the slower end of a connection
    /// spins only when its peer is held up, so most of its spins fail although the connection is busy.
    #[inline(always)]
    pub fn served_at_once(&mut self, events: usize) {
        self.served_by_lane();
        self.earn(events);
    }

    /// The same for a waiter that never spins on a completion queue, and so has no use for credit.
    #[inline(always)]
    pub fn served_by_lane(&mut self) {
        if self.failures != 0 {
            self.served = (self.served + 1) % SERVED_PER_SUCCESS;
            self.failures -= u8::from(self.served == 0);
        }
    }

    #[inline(always)]
    fn earn(&mut self, events: usize) {
        self.credit_us = (usize::from(self.credit_us) + events * CREDIT_US_PER_EVENT).min(MOST_CREDIT_US) as u16;
    }

    pub fn spin_failed(&mut self, spin: &Spin) {
        self.trial.count_spin(spin.on_core);
        self.credit_us = 0;
        self.failures = (self.failures + 1).min(MOST_FAILURES);
        self.waits_to_skip = (1 << self.failures.saturating_sub(FREE_FAILURES)) - 1;
    }

    /// Records a wait that went without a spin, which brings the next spin one wait closer.
    pub fn spin_skipped(&mut self) {
        self.waits_to_skip = self.waits_to_skip.saturating_sub(1);
    }

    /// Records a sleep that began at `start`. Only a short one counts towards `waits_to_skip`, unless the core is
    /// crowded: every sleep is long there, and a spin costs no more than a yield.
    pub fn slept(&mut self, start: Ticks) {
        let now = Ticks::now();
        note_wait_ended(now);
        self.trial.note_wait_ended(now);
        if now.since(start) < SHORT_WAIT || local().has_lost_core.load(Relaxed) != 0 {
            self.spin_skipped();
        }
    }
}

/// Spins until about 4 µs have passed since `start`, and returns the time. This lets the other end of a one-way
/// stream get ahead. An end that follows closely takes each cache line from the other just before that one writes
/// it, which costs more than the pause.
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
    /// Set only after the first round. Most spins end within it, and so never pay for reading the clock.
    start: Option<Instant>,
    spent: Duration,
    /// The part of `spent` in which no other thread had the core.
    on_core: Duration,
    rounds: u32,
    /// After this many rounds, each begins with an offer of the core to other threads.
    greedy_rounds: u32,
    lost_cores: u8,
}

impl Spin {
    /// How often `round` calls `changed` between two readings of the clock.
    const CHECKS_PER_ROUND: u32 = 32;
    /// The scheduler may give us the core back before the peer has had its turn, so one yield is not always enough.
    const MOST_LOST_CORES: u8 = 3;

    /// A spin that keeps its core.
    #[inline]
    pub fn new(budget: Duration) -> Self {
        Self {
            budget,
            start: None,
            spent: Duration::ZERO,
            on_core: Duration::ZERO,
            rounds: 0,
            greedy_rounds: u32::MAX,
            lost_cores: 0,
        }
    }

    /// A spin that ends once other threads have had its core, unless the user has set its length. `runs_apart` is false
    /// if the peer was last seen on this core, which it then gets at once.
    #[inline]
    pub fn on_idle_core(budget: Duration, runs_apart: bool) -> Self {
        idle_core::count_wait();
        match runs_apart {
            _ if given_spin().is_some() => Self::new(budget),
            true if idle_core::is_resting() => Self::new(budget.min(BUDGET_ON_BUSY_CORE)),
            false if idle_core::is_resting() || idle_core::has_busy_neighbour() => Self::new(Duration::ZERO),
            _ => Self { greedy_rounds: runs_apart.into(), ..Self::new(budget) },
        }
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

    /// Call it between two polls of a completion queue. It yields the processor once the spin has lasted
    /// `YIELD_AFTER`.
    pub fn yield_if_due(&self) {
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
            if self.spent >= end || self.is_over() || interruptions.occurred() {
                return false;
            }
        }
    }

    /// Spins for about a microsecond at most, and returns whether `changed` came true. Signal handlers and
    /// cancellation can act first, so as for `sleep` the caller must hold no lock.
    #[inline(always)]
    pub fn round(&mut self, mut changed: impl FnMut() -> bool) -> bool {
        critical::interruption_point();
        let has_lost_core = self.rounds >= self.greedy_rounds && !idle_core::offer_core(self.greedy_rounds == 0);
        self.rounds = self.rounds.saturating_add(1);
        self.lost_cores = self.lost_cores.saturating_add(has_lost_core.into());
        if self.lost_cores >= Self::MOST_LOST_CORES
            || (has_lost_core && (idle_core::is_resting() || idle_core::has_quota()))
        {
            self.budget = Duration::ZERO;
            return changed();
        }
        let mut found = false;
        for _ in 0..Self::CHECKS_PER_ROUND {
            found = changed();
            if found {
                break;
            }
            std::hint::spin_loop();
        }
        if !found || self.rounds > 1 || self.greedy_rounds == 0 {
            let now = clock::now();
            let spent = now - *self.start.get_or_insert(now);
            let this_round = spent.saturating_sub(std::mem::replace(&mut self.spent, spent));
            if !has_lost_core {
                self.on_core += this_round;
            }
            published::count_spin(this_round);
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_failures_stop_the_spin_until_waits_are_short_again() {
        let mut policy = SpinPolicy::NEW;
        (0..FREE_FAILURES).for_each(|_| policy.spin_failed(&Spin::new(USUAL_BUDGET)));
        assert_eq!(policy.budget_on_queue(), USUAL_BUDGET);
        policy.spin_failed(&Spin::new(USUAL_BUDGET));
        policy.slept(Ticks::default());
        assert_eq!(policy.budget_on_queue(), Duration::ZERO);
        policy.spin_skipped();
        assert_eq!(policy.budget_on_queue(), USUAL_BUDGET);
    }

    #[test]
    fn rare_failures_between_waits_that_need_no_spin_are_forgiven() {
        let mut policy = SpinPolicy::NEW;
        for _ in 0..100 {
            policy.spin_failed(&Spin::new(USUAL_BUDGET));
            assert_eq!(policy.budget_on_queue(), USUAL_BUDGET);
            (0..SERVED_PER_SUCCESS).for_each(|_| policy.served_at_once(1));
        }
    }

    #[test]
    fn only_a_flow_that_saves_more_than_it_spins_earns_a_longer_spin() {
        let budget_after = |spent| {
            let (mut policy, spin) =
                (SpinPolicy::NEW, Spin { spent: Duration::from_micros(spent), ..Spin::new(USUAL_BUDGET) });
            (0..10_000).for_each(|_| policy.spin_succeeded(&spin, 1));
            policy.budget_on_queue()
        };
        assert_eq!(budget_after(0), USUAL_BUDGET + Duration::from_millis(1));
        assert_eq!(budget_after(20), USUAL_BUDGET);
    }

    #[test]
    fn a_thread_that_takes_its_time_to_wake_its_peer_sleeps_at_once() {
        let mut policy = SpinPolicy::NEW;
        note_peer_woken();
        assert_eq!(policy.budget(), Duration::ZERO);
        policy.slept(Ticks::now());
        assert_eq!(policy.budget(), USUAL_BUDGET);
    }
}
