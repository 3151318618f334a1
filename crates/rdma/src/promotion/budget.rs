//! Keeps promoted connections inside half of `RLIMIT_MEMLOCK`. The program may use verbs itself.

use crate::host::Host;
use crate::transport::SMALL_WRITE;
use rustix::process::{Resource, getrlimit};
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::Relaxed;

/// What one link pins at most.
const PINNED: u64 = 256 * 1024;
/// The sizes that a link's receive ring can have. Half of the smallest is what a program may expect any socket to take.
pub const RECEIVE_RING: RangeInclusive<u32> = 48 * 1024..=120 * 1024;
/// The send ring still has every byte that the peer has not read, so a recall needs no other copy. The rest of `PINNED`
/// is for tables, and for rounding to pages.
pub const SEND_RING: u32 = *RECEIVE_RING.end() + SMALL_WRITE as u32;

/// Reserves one link's share of the memlock budget until it is dropped.
pub struct Permit(&'static Host);

impl Permit {
    /// Simulated verbs pin no memory, so this is granted whatever the limit.
    #[cfg(feature = "sim")]
    pub fn simulated() -> Self {
        let host = Host::current();
        host.promoted_links.fetch_add(1, Relaxed);
        Self(host)
    }

    pub fn take() -> Option<Self> {
        let host = Host::own().next().unwrap_or_else(Host::current);
        let limit = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
        let add = |links: u64| (links < limit / 2 / PINNED).then_some(links + 1);
        host.promoted_links.fetch_update(Relaxed, Relaxed, add).ok().map(|_| Self(host))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.promoted_links.fetch_sub(1, Relaxed);
    }
}
