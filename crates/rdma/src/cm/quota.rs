//! Limits how often promotion dials a host that has never accepted a link, however many TCP connections it has.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

const BURST: u32 = 16;
/// One more dial is allowed after each such period, because a program with the library may start there later.
const RENEWAL: Duration = Duration::from_secs(2);
/// Each link gives its listener one guess at a connection's sequence number. A host that has guessed wrong waits this long.
const BAR: Duration = Duration::from_secs(3600);
const MOST_HOSTS: usize = 1024;

#[derive(Clone, Copy)]
enum Quota {
    /// The time at which the host has all `BURST` dials available again.
    Renewed(Instant),
    Unlimited,
    BarredUntil(Instant),
}

/// The quota of each host, with the most recently dialled one last.
#[derive(Default)]
pub struct Quotas(VecDeque<(IpAddr, Quota)>);

impl Quotas {
    /// Uses up one dial to `host`. Returns false if none is left.
    pub fn take(&mut self, host: IpAddr, now: Instant) -> bool {
        let renewed = match self.of(host) {
            Some(Quota::Unlimited) => return true,
            Some(Quota::BarredUntil(end)) if now < end => return false,
            Some(Quota::Renewed(at)) => at.max(now) + RENEWAL,
            Some(Quota::BarredUntil(_)) | None => now + RENEWAL,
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
        if !matches!(self.of(host), Some(Quota::BarredUntil(_))) {
            self.record(host, Quota::Unlimited);
        }
    }

    pub fn bar(&mut self, host: IpAddr, now: Instant) {
        self.record(host, Quota::BarredUntil(now + BAR));
    }

    pub fn is_barred(&self, host: IpAddr, now: Instant) -> bool {
        matches!(self.of(host), Some(Quota::BarredUntil(end)) if now < end)
    }

    fn of(&self, host: IpAddr) -> Option<Quota> {
        self.0.iter().rfind(|(known, _)| *known == host).map(|&(_, quota)| quota)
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

    #[test]
    fn a_bar_outlasts_the_dials_that_were_under_way() {
        let (mut quotas, now, host) = (Quotas::default(), Instant::now(), IpAddr::from([192, 0, 2, 1]));
        quotas.bar(host, now);
        quotas.lift(host);
        assert!(quotas.is_barred(host, now + BAR / 2) && !quotas.take(host, now + BAR / 2));
        assert!(!quotas.is_barred(host, now + BAR) && quotas.take(host, now + BAR));
    }
}
