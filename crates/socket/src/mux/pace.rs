//! How often a wait that our sockets keep busy asks the kernel about its other descriptors.

use runtime::thread::kernel_calls;
use sys::clock::{MICROSECOND, MILLISECOND, Ticks};

/// A wait skips the kernel only after so many answers in a row that held no news. Until then it is exact.
const EMPTY_ANSWERS_BEFORE_SKIPPING: u8 = 16;
/// While our sockets have work, asking the kernel takes at most one part in so many of the time.
const BUSY_SHARE: u64 = 24;
const SHORTEST_BUSY_PAUSE: u64 = 50 * MICROSECOND;
/// While the wait spins it asks more often, so that it sees an event sooner than a sleeper would have woken.
const IDLE_SHARE: u64 = 8;
const SHORTEST_IDLE_PAUSE: u64 = 5 * MICROSECOND;

#[derive(Clone, Copy)]
pub struct Pace {
    last_asked: Ticks,
    /// How long the last question took.
    cost: u64,
    empty_answers: u8,
    /// The thread's count of system calls at the last question. A later one may have made a descriptor ready.
    kernel_calls: u32,
}

impl Pace {
    pub const NEW: Self = Self { last_asked: Ticks::ZERO, cost: 0, empty_answers: 0, kernel_calls: 0 };

    #[inline]
    pub fn is_due(&self, now: Ticks) -> bool {
        self.empty_answers < EMPTY_ANSWERS_BEFORE_SKIPPING
            || self.kernel_calls != kernel_calls()
            || now.since(self.last_asked) >= (BUSY_SHARE * self.cost).clamp(SHORTEST_BUSY_PAUSE, MILLISECOND)
    }

    /// How long a spin goes on before it asks the kernel.
    pub fn idle_pause(&self) -> u64 {
        (IDLE_SHARE * self.cost).clamp(SHORTEST_IDLE_PAUSE, MILLISECOND)
    }

    /// Makes the next wait ask the kernel.
    pub fn ask_next_time(&mut self) {
        self.last_asked = Ticks::ZERO;
    }

    /// Records a question that began at `start`, and whether the kernel knew more than we did.
    pub fn asked(&mut self, start: Ticks, had_news: bool) {
        self.last_asked = Ticks::now();
        self.cost = self.last_asked.since(start).min(MILLISECOND);
        self.kernel_calls = kernel_calls();
        self.empty_answers = if had_news { 0 } else { self.empty_answers.saturating_add(1) };
    }
}
