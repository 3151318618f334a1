//! How often a wait that fast sockets keep busy asks the kernel about its other descriptors.

use runtime::thread::kernel_calls;
use sys::clock::{MICROSECOND, MILLISECOND, Ticks};

/// Empty answers in a row before any wait goes without asking. Up to here a wait is exact.
const STREAK: u8 = 16;
/// While there is work, asking takes at most this share of the time.
const BUSY_SHARE: u64 = 24;
const SHORTEST_BUSY_PAUSE: u64 = 50 * MICROSECOND;
/// While there is none, an event should be seen sooner than a sleeper would have woken.
const IDLE_SHARE: u64 = 8;
const SHORTEST_IDLE_PAUSE: u64 = 5 * MICROSECOND;

#[derive(Clone, Copy)]
pub struct Pace {
    asked: Ticks,
    cost: u64,
    empty_answers: u8,
    kernel_calls: u32,
}

impl Pace {
    pub const NEW: Self = Self { asked: Ticks::ZERO, cost: 0, empty_answers: 0, kernel_calls: 0 };

    #[inline]
    pub fn is_due(&self, now: Ticks) -> bool {
        self.empty_answers < STREAK
            || self.kernel_calls != kernel_calls()
            || now.since(self.asked) >= (BUSY_SHARE * self.cost).clamp(SHORTEST_BUSY_PAUSE, MILLISECOND)
    }

    /// How long a spin goes on before it asks.
    pub fn idle_pause(&self) -> u64 {
        (IDLE_SHARE * self.cost).clamp(SHORTEST_IDLE_PAUSE, MILLISECOND)
    }

    /// Makes the next wait ask.
    pub fn hurry(&mut self) {
        self.asked = Ticks::ZERO;
    }

    /// Records a question that began at `start`, and whether the kernel knew more than we did.
    pub fn asked(&mut self, start: Ticks, had_news: bool) {
        self.asked = Ticks::now();
        self.cost = self.asked.since(start).min(MILLISECOND);
        self.kernel_calls = kernel_calls();
        self.empty_answers = if had_news { 0 } else { self.empty_answers.saturating_add(1) };
    }
}
