//! When a connection looks for its peer. Its own calls are the only clock.

use super::Express;
use crate::Socket;
use crate::promoted::{self, Progress as SearchProgress};
use crate::state::State;
use runtime::log::{self, Level, debug};
use runtime::settings::settings;
use runtime::{private, reserve};
use shared::reason::Reason;
use shm::Segment;
use shm::rendezvous::{Failure, Progress, Rendezvous};
use std::sync::Arc;
use sys::{Errno, Fd, Result, process, tcp};

/// Rendezvous costs about as much as ten round trips on TCP.
const BUSY_AFTER_CALLS: u64 = 128;
/// By default a large transfer counts as one more call for each of these.
const BYTES_PER_CALL: usize = 8 * 1024;
/// How often one meeting is looked at, at growing intervals: about 4,000 calls in all.
const LOOKS_PER_MEETING: u16 = 256;
const LONGEST_PAUSE: u64 = 1 << 16;
/// A local peer looks remote until it has accepted, so it gets a few tries.
const TRIES_IF_NOT_LOCAL: u8 = 12;

pub struct Promotion {
    calls: u64,
    next_step: u64,
    meeting: Option<Box<Rendezvous>>,
    looks: u16,
    failures: u8,
    reason: Reason,
}

impl Promotion {
    pub fn new() -> Self {
        let (next_step, reason) = match settings().transports.shm || settings().transports.rdma {
            true => (settings().promote_after.unwrap_or(BUSY_AFTER_CALLS), Reason::NotBusy),
            false => (u64::MAX, Reason::Disabled),
        };
        Self { calls: 0, next_step, meeting: None, looks: 0, failures: 0, reason }
    }

    pub(super) fn reason(&self) -> Reason {
        self.reason
    }

    pub fn stop(&mut self) {
        self.next_step = u64::MAX;
        // A peer that has just attached finds that we never arrive, and stays on TCP.
        self.meeting.take().map(|meeting| meeting.abandon());
    }

    fn retry_soon(&mut self) {
        self.next_step = self.calls + (1 << self.failures.min(16));
        self.failures = self.failures.saturating_add(1);
    }

    fn retry_later(&mut self) {
        self.next_step = self.calls + self.calls.clamp(BUSY_AFTER_CALLS, LONGEST_PAUSE);
    }
}

impl State {
    /// Counts a call on a connection that has no lane, and takes the next step when it is due.
    #[inline]
    pub fn count_call(&mut self, socket: &Socket, fd: Fd, bytes: usize) {
        let extra = if settings().promote_after.is_none() { bytes / BYTES_PER_CALL } else { 0 };
        self.promotion.calls += 1 + extra as u64;
        if bytes != 0 && log::enabled(Level::Info) {
            self.addresses(fd);
        }
        if self.share.is_some() {
            self.tend(fd);
            // Counting afresh now lets the check before promotion catch unseen I/O from here on.
            if self.share.is_none() && self.pinned.is_none() && tcp::is_established(fd) {
                let _ = self.recount_sent(fd) && self.recount_received(fd);
            }
        }
        let is_due = self.promotion.calls >= self.promotion.next_step;
        if is_due && self.share.is_none() && self.pinned.is_none() && !self.departing {
            self.step_promotion(socket, fd);
            self.publish();
        }
        self.publish_call();
    }

    #[cold]
    fn step_promotion(&mut self, socket: &Socket, fd: Fd) {
        if !process::owns_memory() {
            return;
        }
        if self.promoted.is_some() {
            return self.step_search(socket, fd);
        }
        let step = match self.promotion.meeting.take() {
            Some(meeting) => meeting.step(),
            None => match self.begin_meeting(fd) {
                Some(meeting) => meeting.map(Progress::Waiting),
                None if self.pinned.is_some() => return,
                None => return self.promotion.retry_soon(),
            },
        };
        let promotion = &mut self.promotion;
        match step {
            Ok(Progress::Met(segment)) => self.adopt(socket, fd, segment),
            Ok(Progress::Waiting(meeting)) => {
                promotion.looks += 1;
                promotion.next_step = promotion.calls + 1 + u64::from(promotion.looks / 8);
                promotion.meeting = Some(Box::new(meeting));
                self.explain(fd, Reason::NoPeerLibrary, false);
                if self.promotion.looks > LOOKS_PER_MEETING {
                    self.promotion.retry_later();
                    self.end_meeting(socket, fd);
                }
            }
            Err(Failure::Contended) => promotion.retry_soon(),
            Err(Failure::NotLocal) => self.turn_to_rdma(socket, fd),
            Err(Failure::HungUp) => {
                promotion.retry_later();
                self.explain(fd, Reason::PeerOnTcp, true);
            }
            Err(Failure::Untrusted) => {
                promotion.retry_later();
                self.explain(fd, Reason::UntrustedPeer, true);
            }
            Err(Failure::System(error)) => {
                debug!("descriptor {}: cannot set up a fast path: {error}", fd.0);
                promotion.retry_later();
                self.explain(fd, Reason::NoResources, true);
            }
        }
    }

    fn turn_to_rdma(&mut self, socket: &Socket, fd: Fd) {
        if let Some(addresses) = self.addresses(fd).filter(|&addresses| promoted::may_find_link(addresses)) {
            self.read_status_flags(fd);
            self.begin_search(socket, fd, addresses);
            return self.step_search(socket, fd);
        }
        if self.promotion.failures < TRIES_IF_NOT_LOCAL {
            self.promotion.retry_soon()
        } else {
            // A device may yet appear.
            self.promotion.retry_later()
        }
        self.explain(fd, if settings().transports.shm { Reason::PeerNotLocal } else { Reason::Disabled }, true);
    }

    fn step_search(&mut self, socket: &Socket, fd: Fd) {
        let (progress, promotion) = (self.search(socket, fd), &mut self.promotion);
        promotion.looks = match progress {
            SearchProgress::AtOnce => 0,
            SearchProgress::Soon => (promotion.looks + 1).min(LOOKS_PER_MEETING),
            SearchProgress::Eventually => LOOKS_PER_MEETING,
            SearchProgress::Never => return promotion.stop(),
        };
        promotion.next_step = promotion.calls + 1 + u64::from(promotion.looks / 8);
    }

    fn explain(&mut self, fd: Fd, reason: Reason, is_news: bool) {
        if std::mem::replace(&mut self.promotion.reason, reason) != reason && is_news && log::enabled(Level::Info) {
            self.log_path(fd);
        }
    }

    /// `None` if the socket is not fit, now or ever.
    fn begin_meeting(&mut self, fd: Fd) -> Option<std::result::Result<Rendezvous, Failure>> {
        if !tcp::is_established(fd) || !self.recount_sent(fd) || !self.recount_received(fd) {
            return None;
        }
        self.judge_connection(fd);
        if self.pinned.is_some() {
            return None;
        }
        match self.saw_every_byte(fd) {
            Ok(true) => {}
            Err(Errno::AGAIN | Errno::NOTCONN) => return None,
            Ok(false) | Err(_) => {
                self.pin(fd, Reason::UnseenIo);
                return None;
            }
        }
        // An inherited listener may have passed it on.
        if tcp::integer_option(fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT) != Ok(1) {
            self.pin(fd, Reason::SocketOption);
            return None;
        }
        self.promotion.looks = 0;
        let begin = |addresses| {
            reserve::refill()?;
            if private::is_crowded() {
                return Err(Errno::MFILE.into());
            }
            if settings().transports.shm { Rendezvous::begin(fd, addresses) } else { Err(Failure::NotLocal) }
        };
        self.addresses(fd).filter(|addresses| addresses.local != addresses.peer).map(begin)
    }

    fn saw_every_byte(&self, fd: Fd) -> Result<bool> {
        Ok(self.sent.matches(tcp::bytes_written(fd, self.is_connector)?)?
            && self.received.matches(tcp::bytes_read(fd)?)?)
    }

    /// Ends a meeting that holds descriptors, because the program needs them.
    pub fn give_way(&mut self) {
        if self.promotion.meeting.take_if(|meeting| matches!(**meeting, Rendezvous::Listening(_))).is_some() {
            self.promotion.retry_later();
            self.explain(self.live(Fd(-1)), Reason::NoResources, true);
        }
    }

    pub fn end_meeting(&mut self, socket: &Socket, fd: Fd) {
        if let Some(segment) = self.promotion.meeting.take().and_then(|meeting| meeting.abandon()) {
            self.adopt(socket, fd, segment);
        }
    }

    fn adopt(&mut self, socket: &Socket, fd: Fd, segment: Segment) {
        let segment = socket.segment.get_or_init(|| Arc::new(segment));
        self.express = Some(Box::new(Express::new(segment.clone())));
        self.promotion.stop();
        self.read_status_flags(fd);
        self.tend(fd);
        self.open_lane(fd);
    }
}
