//! Finds out whether long spins raise a waiter's throughput.
//!
//! Requests that come at their own pace come no faster for a spin, whereas those that wait for our replies do. No single
//! wait shows the difference. So the waiter now and then sleeps through a window of events, and compares their pace.

use std::time::Duration;
use sys::clock::Ticks;

/// Enough events that random arrivals seldom look like a change of pace.
const WINDOW: u32 = 256;
/// Spins that take less for each event are cheaper than sleeps, and so need no trial.
const CHEAP_SPIN_NS: u32 = 2500;
/// Spinning pays if events are further apart without it, by more than this part.
const MARGIN: u64 = 4;
/// How many windows pass until the next trial, after the first, second and each further equal verdict. The first holds only
/// briefly, since one stall can decide a trial.
const SPINNING_WINDOWS: [u8; 3] = [8, 64, 255];
const SLEEPING_WINDOWS: [u8; 3] = [1, 8, 64];

#[derive(Clone, Copy)]
pub struct SpinTrial {
    is_sleeping: bool,
    /// Positive after so many verdicts in a row for spinning, and negative for sleeping.
    verdicts: i8,
    /// Windows that follow this one before the other way is tried.
    windows_left: u8,
    events: u32,
    window_began: Ticks,
    spun_ns: u32,
    /// The ticks from one event to the next, in the last window that had spins.
    spinning_gap: u64,
}

impl SpinTrial {
    pub const NEW: Self = Self {
        is_sleeping: false,
        verdicts: 0,
        // The first window has no beginning, so its pace is unknown.
        windows_left: 1,
        events: 0,
        window_began: Ticks::ZERO,
        spun_ns: 0,
        spinning_gap: 0,
    };

    #[inline(always)]
    pub fn allows_spin(&self) -> bool {
        !self.is_sleeping
    }

    #[inline(always)]
    pub fn count(&mut self, events: usize) {
        self.events = self.events.wrapping_add(events as u32);
    }

    #[inline]
    pub fn count_spin(&mut self, time: Duration) {
        self.spun_ns = self.spun_ns.saturating_add(time.subsec_nanos());
    }

    /// Called at the end of each wait that has lasted.
    #[inline]
    pub fn note_wait_ended(&mut self, now: Ticks) {
        let elapsed = now.since(self.window_began);
        if self.events >= WINDOW || (self.is_sleeping && self.is_slower(elapsed, WINDOW)) {
            if self.is_sleeping {
                self.end_sleeping_window(elapsed)
            } else {
                self.end_spinning_window(elapsed)
            }
            (self.window_began, self.events, self.spun_ns) = (now, 0, 0);
        }
    }

    fn is_slower(&self, elapsed: u64, events: u32) -> bool {
        elapsed / u64::from(events.max(1)) > self.spinning_gap.saturating_add(self.spinning_gap / MARGIN)
    }

    fn end_spinning_window(&mut self, elapsed: u64) {
        self.spinning_gap = elapsed / u64::from(self.events);
        if self.spun_ns / self.events < CHEAP_SPIN_NS {
            self.verdicts = self.verdicts.max(0);
        } else if self.windows_left != 0 {
            self.windows_left -= 1;
        } else {
            self.is_sleeping = true;
        }
    }

    fn end_sleeping_window(&mut self, elapsed: u64) {
        let (is_trial, is_slower) = (self.windows_left == 0, self.is_slower(elapsed, self.events));
        match (is_trial, is_slower) {
            (true, true) => {
                self.verdicts = (self.verdicts + 1).clamp(1, SPINNING_WINDOWS.len() as i8);
                self.windows_left = SPINNING_WINDOWS[self.verdicts as usize - 1];
            }
            (true, false) => {
                self.verdicts = (self.verdicts - 1).clamp(-(SLEEPING_WINDOWS.len() as i8), -1);
                self.windows_left = SLEEPING_WINDOWS[-self.verdicts as usize - 1];
            }
            // The load may just have fallen, so it takes a new trial to tell.
            (false, true) => self.windows_left = 0,
            (false, false) => self.windows_left -= 1,
        }
        self.is_sleeping = !is_slower && self.windows_left != 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sys::clock::MICROSECOND;

    const EVENTS: u32 = 1000 * WINDOW;

    struct Waiter {
        trial: SpinTrial,
        now: Ticks,
    }

    impl Waiter {
        fn new() -> Self {
            Self { trial: SpinTrial::NEW, now: Ticks::now() }
        }

        /// Waits for events that are so many microseconds apart with a spin and without. Returns how many waits slept.
        fn run(&mut self, events: u32, spinning_gap: u64, sleeping_gap: u64) -> u32 {
            let sleeps = (0..events).map(|_| {
                let spins = self.trial.allows_spin();
                let gap = if spins { spinning_gap } else { sleeping_gap };
                self.now = self.now.after(gap * MICROSECOND);
                self.trial.count(1);
                self.trial.count_spin(Duration::from_micros(if spins { gap } else { 0 }));
                self.trial.note_wait_ended(self.now);
                u32::from(!spins)
            });
            sleeps.sum()
        }
    }

    #[test]
    fn a_waiter_sleeps_when_events_come_at_their_own_pace() {
        assert!(Waiter::new().run(EVENTS, 20, 20) > EVENTS / 100 * 97);
    }

    #[test]
    fn a_waiter_spins_when_sleeps_slow_the_events_down() {
        assert!(Waiter::new().run(EVENTS, 20, 50) < EVENTS / 100);
    }

    #[test]
    fn spins_that_are_cheaper_than_sleeps_are_never_interrupted() {
        assert_eq!(Waiter::new().run(EVENTS, 2, 2), 0);
    }

    #[test]
    fn the_first_trial_waits_for_a_whole_window() {
        assert!(Waiter::new().run(4 * WINDOW, 20, 50) < WINDOW);
    }

    #[test]
    fn one_stall_costs_only_a_few_windows() {
        let mut waiter = Waiter::new();
        waiter.run(WINDOW + 1, 20, 50);
        waiter.run(1, 100_000, 100_000);
        assert!(waiter.run(EVENTS, 20, 50) < EVENTS / 100);
    }

    #[test]
    fn a_waiter_follows_a_change_of_the_load() {
        let mut waiter = Waiter::new();
        waiter.run(EVENTS, 40, 40);
        assert!(waiter.run(EVENTS, 10, 40) < EVENTS / 10);
        assert!(waiter.run(EVENTS, 20, 20) > EVENTS / 10 * 7);
    }
}
