//! Nagle's algorithm beside a lane.
//!
//! A reply through the ring carries no ACK, so Nagle would hold the next kernel write back for 40 ms. We therefore set
//! `TCP_NODELAY`, and show the program its own value. But a one-way flow of small writes that stays in the kernel is
//! several times slower without Nagle. Such a flow gets it back, and its next reply then takes the kernel too.

use rustix::net::sockopt;
use shm::Segment;
use sys::Fd;

/// Kernel writes with no other traffic in between, after which a flow counts as one-way.
const ONE_WAY_AFTER: u8 = 64;

#[derive(Default)]
pub struct Nagle {
    /// The program's `TCP_NODELAY`, while we decide the kernel's.
    own_nodelay: Option<bool>,
    is_resumed: bool,
    writes: u8,
    /// The bytes received, and those sent through the ring, at the last kernel write.
    other_traffic: (u64, u64),
}

impl Nagle {
    pub fn take_over(&mut self, fd: Fd, segment: &Segment) {
        *self = Self { own_nodelay: sockopt::tcp_nodelay(fd).ok(), ..Self::default() };
        segment.set_nodelay_forced(self.own_nodelay == Some(false));
        self.set(fd, true);
    }

    /// Any holder of the socket may call this, so it goes by what shared memory says.
    pub fn hand_back(&mut self, fd: Option<Fd>, segment: &Segment) {
        if let Some(fd) = fd.filter(|_| segment.set_nodelay_forced(false)) {
            let _ = sockopt::set_tcp_nodelay(fd, false);
        }
        *self = Self::default();
    }

    /// Records the program's new `TCP_NODELAY`. Returns whether the kernel must not be told, since it would undo ours.
    pub fn intercept(&mut self, is_on: bool, segment: &Segment) -> bool {
        self.own_nodelay.as_mut().is_some_and(|own| {
            *own = is_on;
            segment.set_nodelay_forced(!is_on);
            !is_on
        })
    }

    fn set(&self, fd: Fd, nodelay: bool) {
        if self.own_nodelay == Some(false) {
            let _ = sockopt::set_tcp_nodelay(fd, nodelay);
        }
    }

    /// Counts a kernel write, and returns whether it is time to `resume`.
    pub fn count_write(&mut self, received: u64, sent_through_ring: u64) -> bool {
        let traffic = (received, sent_through_ring);
        if self.is_resumed || self.own_nodelay != Some(false) {
            return false;
        }
        let is_one_way = std::mem::replace(&mut self.other_traffic, traffic) == traffic;
        self.writes = if is_one_way { (self.writes + 1) % ONE_WAY_AFTER } else { 1 };
        self.writes == 0
    }

    /// Turns Nagle on again. The inbound ring must be closed and empty, so that the next reply carries an ACK.
    pub fn resume(&mut self, fd: Fd) {
        self.is_resumed = true;
        self.set(fd, false);
    }

    /// Turns Nagle off again, which also sends what it has held back.
    pub fn suspend(&mut self, fd: Fd) {
        if std::mem::take(&mut self.is_resumed) {
            self.set(fd, true);
        }
    }

    /// Whether the inbound ring may open. The first reply ends a one-way flow.
    pub fn admits_ring_replies(&mut self, fd: Fd, received: u64) -> bool {
        if received != self.other_traffic.0 {
            self.suspend(fd);
        }
        !self.is_resumed
    }
}
