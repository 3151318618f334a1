//! What earlier connects have shown about other hosts.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use sys::{Errno, Result};

/// The connect timeout for a new host. One without RDMA never answers, so the fallback to TCP waits this long.
const UNKNOWN_HOST_LIMIT: Duration = Duration::from_secs(2);
/// The connect timeout for a host that has answered before. It has RDMA, so a late answer probably means that it is
/// busy.
pub const KNOWN_HOST_LIMIT: Duration = Duration::from_secs(20);
const REMEMBER_UNREACHABLE: Duration = Duration::from_secs(30);
/// Short, because a refused connect costs little to repeat, and the peer may be about to call `listen`.
const REMEMBER_REFUSAL: Duration = Duration::from_millis(20);
const MAX_HOSTS: usize = 256;

#[derive(Clone, Copy)]
enum LastResult {
    Answered,
    Refused { port: u16, until: Instant },
    Unreachable { error: Errno, until: Instant },
}

/// The result of the latest connect to each host, oldest first.
#[derive(Default)]
pub struct Destinations(VecDeque<(IpAddr, LastResult)>);

impl Destinations {
    /// The timeout for a connect to `remote`. If a recent connect to it has failed, returns that error instead.
    pub fn time_limit(&self, remote: SocketAddr, now: Instant) -> Result<Duration> {
        match self.0.iter().find(|(host, _)| *host == remote.ip()).map(|&(_, result)| result) {
            Some(LastResult::Unreachable { error, until }) if now < until => Err(error),
            Some(LastResult::Refused { port, until }) if port == remote.port() && now < until => {
                Err(Errno::CONNREFUSED)
            }
            Some(LastResult::Answered | LastResult::Refused { .. }) => Ok(KNOWN_HOST_LIMIT),
            Some(LastResult::Unreachable { .. }) | None => Ok(UNKNOWN_HOST_LIMIT),
        }
    }

    pub fn record_success(&mut self, remote: SocketAddr) {
        self.record(remote, LastResult::Answered);
    }

    /// Errors that say nothing about the destination, such as a lack of memory, are not recorded.
    pub fn record_failure(&mut self, remote: SocketAddr, error: Errno, now: Instant) {
        match error {
            Errno::CONNREFUSED => {
                self.record(remote, LastResult::Refused { port: remote.port(), until: now + REMEMBER_REFUSAL });
            }
            Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::NODEV => {
                self.record(remote, LastResult::Unreachable { error, until: now + REMEMBER_UNREACHABLE });
            }
            _ => {}
        }
    }

    /// Called when this process starts to listen. It may connect to itself next, and an earlier refusal must not make
    /// that connect fail.
    pub fn forget_refusals(&mut self) {
        for (_, result) in &mut self.0 {
            if matches!(result, LastResult::Refused { .. }) {
                *result = LastResult::Answered;
            }
        }
    }

    fn record(&mut self, remote: SocketAddr, result: LastResult) {
        self.0.retain(|(host, _)| *host != remote.ip());
        if self.0.len() == MAX_HOSTS {
            self.0.pop_front();
        }
        self.0.push_back((remote.ip(), result));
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
    fn the_oldest_host_is_forgotten_first() {
        let (mut known, now) = (Destinations::default(), Instant::now());
        (0..=MAX_HOSTS as u32).for_each(|host| known.record_success(address(host, 80)));
        assert_eq!(known.time_limit(address(0, 80), now), Ok(UNKNOWN_HOST_LIMIT));
        assert_eq!(known.time_limit(address(1, 80), now), Ok(KNOWN_HOST_LIMIT));
    }
}
