//! Keeps promoted connections inside half of `RLIMIT_MEMLOCK`. The program may use verbs itself.

use crate::host::Host;
use crate::transport::{FIRST_WINDOW, send_ring_size};
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::Relaxed;
use sys::memlock;

/// What one link pins at most before its window grows: two rings, tables, and the rounding to pages.
pub const PINNED: usize = 256 * 1024;
/// The sizes that a new link's receive ring can have. Half of the smallest, less a small write, is what a program may expect any socket to take.
pub const RECEIVE_RING: RangeInclusive<u32> = 56 * 1024..=FIRST_WINDOW as u32;
pub const SEND_RING: u32 = send_ring_size(0) as u32;

/// What links may pin in all, under this limit on locked memory.
fn for_links(limit: usize) -> usize {
    limit / 2
}

/// Growing windows leave an eighth of that to new links.
pub fn for_windows(limit: usize) -> usize {
    for_links(limit) / 8 * 7
}

/// A share of the host's budget, in bytes, which is given back on drop.
pub struct Permit(&'static Host, usize);

impl Permit {
    /// Simulated verbs pin no memory.
    #[cfg(feature = "sim")]
    pub fn simulated() -> Self {
        Self(Host::current(), 0)
    }

    pub fn take() -> Option<Self> {
        Self::within(PINNED, for_links)
    }

    pub fn for_ring(bytes: usize) -> Option<Self> {
        Self::within(bytes, for_windows)
    }

    fn within(bytes: usize, budget: fn(usize) -> usize) -> Option<Self> {
        let (host, most) = (Host::own().next().unwrap_or_else(Host::current), memlock::binding_limit().map(budget));
        let add = |pinned: usize| Some(pinned + bytes).filter(|&sum| most.is_none_or(|most| sum <= most));
        host.pinned_by_links.fetch_update(Relaxed, Relaxed, add).ok().map(|_| Self(host, bytes))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.pinned_by_links.fetch_sub(self.1, Relaxed);
    }
}
