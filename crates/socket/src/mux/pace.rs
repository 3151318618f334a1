//! How often a wait that our sockets keep busy asks the kernel about its other descriptors.

use runtime::thread::kernel_calls;
use sys::clock::{MICROSECOND, MILLISECOND, Ticks};

/// Every wait polls the kernel, until this many polls in a row have found no event that we did not know already.
const EMPTY_ANSWERS_BEFORE_SKIPPING: u8 = 16;
/// While our sockets are busy, the pause between two polls of the kernel is this many times as long as the last poll
/// took, and between 50 µs and 1 ms.
const BUSY_SHARE: u64 = 24;
const SHORTEST_BUSY_PAUSE: u64 = 50 * MICROSECOND;
/// While the wait spins it asks more often, so that it sees an event sooner than a sleeper would have woken.
const IDLE_SHARE: u64 = 8;
const SHORTEST_IDLE_PAUSE: u64 = 5 * MICROSECOND;

#[derive(Clone, Copy)]
pub struct Pace {
    last_asked: Ticks,
    /// How long the last poll of the kernel took.
    cost: u64,
    empty_answers: u8,
    /// `kernel_calls()` at the last poll of the kernel. If it has changed, this thread may have made a descriptor
    /// ready, as by a write to a pipe.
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

    /// Records a sleep that has ended while the kernel had no event.
    pub fn found_nothing(&mut self) {
        (self.last_asked, self.kernel_calls) = (Ticks::now(), kernel_calls());
        self.empty_answers = self.empty_answers.saturating_add(1);
    }

    /// Records a poll of the kernel that began at `start`, and whether it found an event that we did not know.
    pub fn asked(&mut self, start: Ticks, had_news: bool) {
        self.last_asked = Ticks::now();
        self.cost = self.last_asked.since(start).min(MILLISECOND);
        self.kernel_calls = kernel_calls();
        self.empty_answers = if had_news { 0 } else { self.empty_answers.saturating_add(1) };
    }
}
