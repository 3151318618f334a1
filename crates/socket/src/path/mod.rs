//! Where a connection's bytes travel: promotion to the lane, pauses, and demotion for good.

pub mod exclusion;
mod express;
mod nagle;
mod promotion;
mod share;
mod tally;

pub use express::{Express, note_kernel_events};
pub use promotion::Promotion;
pub use share::Share;
use shared::reason::Reason;
pub use tally::Tally;

use super::state::State;
use runtime::log::info;
use rustix::fs::{OFlags, fcntl_getfl};
use sys::{Errno, Fd, tcp};

impl State {
    /// Catches up with the peer and with other holders. Comes first in every use of the lane.
    #[inline(always)]
    pub fn tend(&mut self, fd: Fd) {
        if !self.express.as_mut().is_some_and(|express| express.lane.refresh() && express.in_force) {
            self.tend_slowly(fd);
        }
    }

    fn tend_slowly(&mut self, fd: Fd) {
        self.follow_other_holders(fd);
        if self.express.as_ref().is_some_and(|express| express.lane.has_peer_detached()) {
            self.pin(fd, Reason::PeerOnTcp);
        }
        let may_arrive = self.pinned.is_none() && self.share.is_none() && !self.departing;
        if may_arrive && self.express.as_ref().is_some_and(|express| !express.lane.is_attached()) {
            self.arrive(fd);
        }
        if let Some(express) = self.express.as_mut().filter(|express| !express.lane.is_active()) {
            express.lane.close();
        }
        self.note_path(fd);
    }

    fn follow_other_holders(&mut self, fd: Fd) {
        let Some(share) = &mut self.share else { return };
        let is_sole = !self.departing && share.take_if_sole();
        let pinned = share.pinned();
        self.had_foreign_epoll_edit |= share.has_foreign_epoll_edit();
        self.receives_on_tcp |= self.had_foreign_epoll_edit;
        if let Some(express) = &mut self.express {
            share.catch_up(&mut express.lane);
        }
        if let Some(reason) = pinned {
            self.pin(fd, reason);
        }
        if is_sole {
            // The others may have moved bytes and changed flags.
            (self.share, self.lacks_timeout) = (None, [false; 2]);
            (self.sent.exact, self.received.exact) = (false, false);
            self.read_status_flags(fd);
            self.publish_call();
        }
    }

    pub fn read_status_flags(&mut self, fd: Fd) {
        if let Ok(flags) = fcntl_getfl(fd) {
            self.nonblocking = flags.contains(OFlags::NONBLOCK);
            if flags.contains(OFlags::ASYNC) {
                self.keep_receiving_on_tcp();
            }
        }
    }

    fn arrive(&mut self, fd: Fd) {
        if !self.recount_sent(fd) {
            return;
        }
        let (sent, writing) = (self.sent.bytes, self.sent.calls != 0);
        if let Some(express) = &mut self.express {
            express.arrive(fd, sent, writing);
        }
    }

    /// Makes the count of kernel writes exact if it can be done now.
    pub fn recount_sent(&mut self, fd: Fd) -> bool {
        let outcome = self.sent.recount(|| tcp::bytes_written(fd, self.is_connector));
        self.accept_recount(fd, outcome)
    }

    pub fn recount_received(&mut self, fd: Fd) -> bool {
        let outcome = self.received.recount(|| tcp::bytes_read(fd));
        self.accept_recount(fd, outcome)
    }

    fn accept_recount(&mut self, fd: Fd, outcome: Result<(), Errno>) -> bool {
        if outcome.is_err_and(|error| error != Errno::AGAIN) {
            self.pin(fd, Reason::Closing);
        }
        outcome.is_ok()
    }

    /// Keeps the socket on TCP for good, in every process that holds it. What is in the ring stays
    /// readable.
    pub fn pin(&mut self, fd: Fd, reason: Reason) {
        if self.pinned.is_some() {
            return;
        }
        self.pinned = Some(reason);
        if let Some(share) = &self.share {
            share.pin(reason);
        }
        self.promotion.stop();
        self.leave_rdma(fd, reason);
        if let Some(express) = &mut self.express {
            express.lane.detach();
            express.nagle.hand_back(fd);
        }
        self.note_path(fd);
    }

    /// Stops using the lane until `tend` finds the socket in one pair of hands again.
    pub fn pause(&mut self, fd: Fd) {
        if let Some(express) = &mut self.express {
            express.lane.pause();
            express.nagle.hand_back(fd);
        }
        self.note_path(fd);
    }

    pub fn leave_rdma(&self, fd: Fd, reason: Reason) {
        self.promoted.iter().for_each(|promoted| promoted.leave(fd, reason));
    }

    pub fn keep_receiving_on_tcp(&mut self) {
        self.leave_rdma(self.live(Fd(-1)), Reason::UnseenWait);
        self.receives_on_tcp = true;
        self.close_lane();
    }

    pub fn close_lane(&mut self) {
        if let Some(express) = &mut self.express {
            express.lane.close();
        }
    }

    /// Lets the peer write to the ring, if every reader is sure to look there before it sleeps.
    #[inline(always)]
    pub fn open_lane(&mut self, fd: Fd) {
        if self.express.as_ref().is_some_and(|express| !express.lane.is_open() && express.lane.is_active()) {
            self.open_lane_slowly(fd);
        }
    }

    fn open_lane_slowly(&mut self, fd: Fd) {
        if self.received.calls != 0 || self.receives_on_tcp || self.departing || !self.recount_received(fd) {
            return;
        }
        let received = self.received.bytes;
        if !self.express.as_mut().is_some_and(|it| it.nagle.admits_ring_replies(fd, received + it.received)) {
            return;
        }
        for registration in self.registrations.iter().filter(|registration| registration.wants_input) {
            let Some(admission) = registration.watcher.admit(registration.entry) else { return };
            self.waits_seen |= admission.is_waited_on;
        }
        if self.waits_seen
            && self.acknowledge_kernel_reads(fd)
            && let Some(express) = &mut self.express
        {
            express.lane.open();
        }
    }

    /// Follows a write that the kernel has served.
    pub fn count_kernel_write(&mut self, fd: Fd) {
        let Some(express) = &mut self.express else { return };
        if express.nagle.count_write(self.received.bytes + express.received, express.sent) {
            express.lane.close();
            if !express.lane.has_unread() {
                express.nagle.resume(fd);
            }
        }
    }

    pub fn acknowledge_kernel_reads(&mut self, fd: Fd) -> bool {
        let received = self.received.bytes;
        let adds_up = self.express.as_mut().is_some_and(|express| express.lane.acknowledge_kernel(received));
        if !adds_up {
            self.pin(fd, Reason::UnseenIo);
        }
        adds_up
    }

    pub fn has_unread_in_ring(&mut self) -> bool {
        self.express.as_mut().is_some_and(|express| express.lane.has_unread())
    }

    /// Why the connection is not on the lane, or `None` if it is.
    pub fn reason(&self) -> Option<Reason> {
        match &self.express {
            Some(express) if express.in_force => None,
            _ if self.pinned.is_some() => self.pinned,
            _ if self.share.is_some() => Some(Reason::SharedAfterFork),
            Some(_) => Some(Reason::PeerOnTcp),
            None => Some(self.promoted.as_ref().map_or(self.promotion.reason(), |promoted| promoted.reason())),
        }
    }

    fn note_path(&mut self, fd: Fd) {
        if let Some(express) = self.express.as_mut().filter(|express| express.in_force != express.lane.is_active()) {
            express.in_force = !express.in_force;
            self.log_path(fd);
        }
        self.publish();
    }

    fn log_path(&mut self, fd: Fd) {
        if let Some(addresses) = self.addresses(fd) {
            match self.reason() {
                None => info!("connection {addresses} path=shm"),
                Some(reason) => info!("connection {addresses} path=tcp reason={}", reason.code()),
            }
        }
    }
}
