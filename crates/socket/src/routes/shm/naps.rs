//! When a blocking reader naps on the lane's futex, and for how long.

use std::time::Duration;
use sys::clock::{MILLISECOND, Ticks};

/// A nap cannot watch the TCP socket, which alone shows a killed peer or a write past its hooks. So it has a limit, after
/// which the reader closes the ring, and goes on waiting in the kernel. The limit is a multiple of the recent time between two
/// waits, because on a crowded host a peer that answers at once may still take long.
const LIMIT_IN_GAPS: u64 = 8;
const LIMITS: (u64, u64) = (20 * MILLISECOND, 200 * MILLISECOND);
/// With longer gaps a reader does not begin to nap.
const SLOW_GAP: u64 = 50 * MILLISECOND;

/// A reader tries a nap at least this often while the writer stays in the kernel.
const LONGEST_SKIP: u32 = 256;

/// Decides whether a nap is worth it. One that ends in the kernel makes the reader wake twice for a message.
#[derive(Default)]
pub struct Naps {
    last_asked: Ticks,
    /// The longest recent time between two waits. It fades with each one that is shorter.
    gap: u64,
    has_ring_been_closed: bool,
    /// The waits in a row that have found the writer not ready for the ring. It gets ready only for one that is open.
    waits_in_vain: u32,
}

impl Naps {
    pub fn note_opening(&mut self) {
        self.has_ring_been_closed = true;
    }

    pub fn is_worth_it(&mut self, now: Ticks, is_writer_ready: bool) -> bool {
        let gap = now.since(std::mem::replace(&mut self.last_asked, now));
        self.gap = gap.min(LIMITS.1).max(self.gap - self.gap / 8);
        if std::mem::take(&mut self.has_ring_been_closed) && gap >= SLOW_GAP {
            return false;
        }
        self.waits_in_vain = if is_writer_ready { 0 } else { self.waits_in_vain.wrapping_add(1) };
        self.waits_in_vain.is_power_of_two() || self.waits_in_vain.is_multiple_of(LONGEST_SKIP)
    }

    pub fn limit(&self) -> Duration {
        match cfg!(feature = "no-timers") {
            true => Duration::from_secs(1 << 20),
            false => Duration::from_nanos((LIMIT_IN_GAPS * self.gap).clamp(LIMITS.0, LIMITS.1)),
        }
    }

    /// When the last nap began.
    pub fn began(&self) -> Ticks {
        self.last_asked
    }
}
