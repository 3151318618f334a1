//! Limits how often promotion dials a host that has never accepted a link, however many TCP connections it has.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

const BURST: u32 = 16;
/// One more dial is allowed after each such period, because a program with the library may start there later.
const RENEWAL: Duration = Duration::from_secs(2);
const MOST_HOSTS: usize = 1024;

#[derive(Clone, Copy)]
enum Quota {
    /// The time at which the host has all `BURST` dials available again.
    Renewed(Instant),
    Unlimited,
}

/// The quota of each host, with the most recently dialled one last.
#[derive(Default)]
pub struct Quotas(VecDeque<(IpAddr, Quota)>);

impl Quotas {
    /// Uses up one dial to `host`. Returns false if none is left.
    pub fn take(&mut self, host: IpAddr, now: Instant) -> bool {
        let renewed = match self.0.iter().rfind(|(known, _)| *known == host) {
            Some((_, Quota::Unlimited)) => return true,
            Some(&(_, Quota::Renewed(at))) => at.max(now) + RENEWAL,
            None => now + RENEWAL,
        };
        let is_allowed = renewed <= now + BURST * RENEWAL;
        if is_allowed {
            self.record(host, Quota::Renewed(renewed));
        }
        is_allowed
    }

    /// Removes the limit for a host that has accepted a dial. Otherwise failed dials to its programs without the
    /// library would use up the quota that those with the library need.
    pub fn lift(&mut self, host: IpAddr) {
        self.record(host, Quota::Unlimited);
    }

    fn record(&mut self, host: IpAddr, quota: Quota) {
        self.0.retain(|(known, _)| *known != host);
        if self.0.len() == MOST_HOSTS {
            self.0.pop_front();
        }
        self.0.push_back((host, quota));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_gets_a_burst_and_then_a_trickle_until_it_accepts() {
        let (mut quotas, now) = (Quotas::default(), Instant::now());
        let [host, other] = [1, 2].map(|number| IpAddr::from([192, 0, 2, number]));
        let mut granted = |host, at| (0..100).filter(|_| quotas.take(host, at)).count();
        assert_eq!(granted(host, now), BURST as usize);
        assert_eq!(granted(host, now + 3 * RENEWAL), 3);
        assert_eq!(granted(other, now), BURST as usize);
        quotas.lift(host);
        assert!((0..100).all(|_| quotas.take(host, now)));
    }
}
