//! What earlier connects have shown about other hosts.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use sys::{Errno, Result};

/// A host without RDMA never answers, and the fallback to TCP waits this long.
const UNKNOWN_HOST_LIMIT: Duration = Duration::from_secs(2);
/// A host that has answered before is more likely busy than deaf.
pub const KNOWN_HOST_LIMIT: Duration = Duration::from_secs(20);
const REMEMBER_UNREACHABLE: Duration = Duration::from_secs(30);
/// A refusal is cheap to get again, and the listener may be about to start.
const REMEMBER_REFUSAL: Duration = Duration::from_millis(20);
const MAX_HOSTS: usize = 256;

#[derive(Clone, Copy)]
enum Verdict {
    Answered,
    Refused { port: u16, until: Instant },
    Unreachable { error: Errno, until: Instant },
}

/// The latest verdict on each host, oldest first.
#[derive(Default)]
pub struct Destinations(VecDeque<(IpAddr, Verdict)>);

impl Destinations {
    /// How long a connect may take, or the error that the last one just had.
    pub fn time_limit(&self, remote: SocketAddr, now: Instant) -> Result<Duration> {
        match self.0.iter().find(|(host, _)| *host == remote.ip()).map(|&(_, verdict)| verdict) {
            Some(Verdict::Unreachable { error, until }) if now < until => Err(error),
            Some(Verdict::Refused { port, until }) if port == remote.port() && now < until => Err(Errno::CONNREFUSED),
            Some(Verdict::Answered | Verdict::Refused { .. }) => Ok(KNOWN_HOST_LIMIT),
            Some(Verdict::Unreachable { .. }) | None => Ok(UNKNOWN_HOST_LIMIT),
        }
    }

    pub fn record_success(&mut self, remote: SocketAddr) {
        self.record(remote, Verdict::Answered);
    }

    /// Errors that say nothing about the destination, such as a lack of memory, are not recorded.
    pub fn record_failure(&mut self, remote: SocketAddr, error: Errno, now: Instant) {
        match error {
            Errno::CONNREFUSED => {
                self.record(remote, Verdict::Refused { port: remote.port(), until: now + REMEMBER_REFUSAL });
            }
            Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::NODEV => {
                self.record(remote, Verdict::Unreachable { error, until: now + REMEMBER_UNREACHABLE });
            }
            _ => {}
        }
    }

    /// For a process that has begun to listen, and may be its own destination.
    pub fn forget_refusals(&mut self) {
        for (_, verdict) in &mut self.0 {
            if matches!(verdict, Verdict::Refused { .. }) {
                *verdict = Verdict::Answered;
            }
        }
    }

    fn record(&mut self, remote: SocketAddr, verdict: Verdict) {
        self.0.retain(|(host, _)| *host != remote.ip());
        if self.0.len() == MAX_HOSTS {
            self.0.pop_front();
        }
        self.0.push_back((remote.ip(), verdict));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(host: u32, port: u16) -> SocketAddr {
        (host.to_be_bytes(), port).into()
    }

    #[test]
    fn silence_bars_the_host_for_a_while() {
        let (mut known, now) = (Destinations::default(), Instant::now());
        known.record_failure(address(1, 80), Errno::TIMEDOUT, now);
        known.record_failure(address(2, 80), Errno::NOMEM, now);
        assert_eq!(known.time_limit(address(1, 81), now), Err(Errno::TIMEDOUT));
        assert_eq!(known.time_limit(address(2, 80), now), Ok(UNKNOWN_HOST_LIMIT));
        assert_eq!(known.time_limit(address(1, 80), now + REMEMBER_UNREACHABLE), Ok(UNKNOWN_HOST_LIMIT));
    }

    #[test]
    fn a_refusal_bars_one_port_briefly_and_shows_that_the_host_answers() {
        let (mut known, now) = (Destinations::default(), Instant::now());
        known.record_failure(address(1, 80), Errno::CONNREFUSED, now);
        assert_eq!(known.time_limit(address(1, 80), now), Err(Errno::CONNREFUSED));
        assert_eq!(known.time_limit(address(1, 81), now), Ok(KNOWN_HOST_LIMIT));
        assert_eq!(known.time_limit(address(1, 80), now + REMEMBER_REFUSAL), Ok(KNOWN_HOST_LIMIT));
        known.forget_refusals();
        assert_eq!(known.time_limit(address(1, 80), now), Ok(KNOWN_HOST_LIMIT));
    }

    #[test]
    fn the_oldest_host_makes_way() {
        let (mut known, now) = (Destinations::default(), Instant::now());
        (0..=MAX_HOSTS as u32).for_each(|host| known.record_success(address(host, 80)));
        assert_eq!(known.time_limit(address(0, 80), now), Ok(UNKNOWN_HOST_LIMIT));
        assert_eq!(known.time_limit(address(1, 80), now), Ok(KNOWN_HOST_LIMIT));
    }
}
