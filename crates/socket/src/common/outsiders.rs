//! The holders of a socket that no share counts: programs that were started with it, and whoever has passed it to us.
//!
//! While one may exist we send on TCP, since it could write behind bytes that are unread in our ring. We may still receive
//! through the ring, because the peer recalls what stays unread.

use super::census;
use super::marks::{self, Mark, Passage};
use shared::reason::Reason;
use shm::share::Programs;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;
use sys::{Fd, clock};

/// The calls between two reviews grow from the first number to the second.
const REVIEW_INTERVAL: (u32, u32) = (16, 1024);
/// We receive through the ring only after this many calls of our own.
const CALLS_BEFORE_RECEIVING: u32 = 128;

static PROCESSES_MADE: AtomicU32 = AtomicU32::new(0);

/// Comes before each fork and spawn. The child may get sockets that are on TCP for good, whose holders nobody counts.
pub fn note_new_process() {
    PROCESSES_MADE.fetch_add(1, SeqCst);
}

#[derive(Default)]
pub struct Outsiders {
    /// With the time at which we have heard of the last one.
    programs: Option<(Programs, Instant)>,
    /// How the socket has come to us, until its sender has released it.
    arrival: Option<Passage>,
    /// `PROCESSES_MADE` when we sent the socket in a message, if that was the only way by which it has left us.
    sent_once_at: Option<u32>,
    was_sent: bool,
    calls: u32,
    calls_at_review: u32,
    may_receive: bool,
}

impl Outsiders {
    /// Why they keep the connection on TCP. `None` once they have all gone.
    pub fn reason(&self) -> Option<Reason> {
        match (self.programs, self.arrival) {
            (Some(_), _) | (_, Some(Passage::Exec)) => Some(Reason::Exec),
            (None, Some(Passage::Message)) => Some(Reason::HandedOver),
            (None, None) => None,
        }
    }

    pub fn may_receive(&self) -> bool {
        self.may_receive
    }

    /// For a connection on which the kernel has counted no bytes but ours since the last review.
    pub fn note_exclusive_use(&mut self) {
        self.may_receive |= self.calls >= CALLS_BEFORE_RECEIVING;
    }

    pub fn was_sent(&self) -> bool {
        self.was_sent
    }

    pub fn note_arrival(&mut self, passage: Passage) {
        self.arrival = Some(passage);
    }

    pub fn add_programs(&mut self, new: Programs) {
        let join = |(old, _): (Programs, _)| Programs {
            since: old.since.min(new.since),
            count: old.count.saturating_add(new.count),
        };
        self.programs = Some((self.programs.map_or(new, join), clock::now()));
        (self.calls, self.calls_at_review, self.may_receive) = (0, 0, false);
    }

    /// Comes before this process starts a program with the socket.
    pub fn before_program(&mut self, fd: Fd) {
        if !self.check_sender(fd) {
            Mark::Ambiguous.set(fd);
        }
    }

    /// Comes before this process sends the socket in a message. `are_others_known` is false if a fork or an earlier
    /// hand-over may have made another holder.
    pub fn before_message(&mut self, fd: Fd, are_others_known: bool) {
        let is_only_holder = self.check_sender(fd) && self.programs.is_none() && !self.was_sent && are_others_known;
        self.sent_once_at = is_only_holder.then(|| PROCESSES_MADE.load(SeqCst));
        self.was_sent = true;
        if !is_only_holder {
            Mark::Escaped.set(fd);
        }
    }

    pub fn note_hand_over(&mut self) {
        self.sent_once_at = None;
    }

    /// Comes when the last counted holder lets go. `are_others_known` is false if the socket has been handed over for good.
    pub fn release(&self, fd: Fd, are_others_known: bool) {
        let passage = match self.programs {
            None if self.sent_once_at == Some(PROCESSES_MADE.load(SeqCst)) => Passage::Message,
            Some((Programs { count: 1, .. }, _)) if self.arrival.is_none() && are_others_known => Passage::Exec,
            _ => return,
        };
        // The offer also shows that no other file has taken the number.
        if marks::find_offer(fd, passage, false).is_some() {
            Mark::Released(passage).set(fd);
        }
    }

    /// Counts a call of the program's, and returns whether a review is due.
    pub fn count_call(&mut self) -> bool {
        self.calls = self.calls.wrapping_add(1);
        let interval = (self.calls_at_review / 4).clamp(REVIEW_INTERVAL.0, REVIEW_INTERVAL.1);
        let is_due = self.calls.wrapping_sub(self.calls_at_review) >= interval;
        if is_due {
            self.calls_at_review = self.calls;
        }
        is_due
    }

    /// Finds out whether they have all gone.
    pub fn review(&mut self, fd: Fd) -> bool {
        let has_left = |(programs, noticed): (Programs, _)| {
            census::is_free(fd, programs.since, noticed) && !Mark::Escaped.is_set(fd)
        };
        let have_all_gone = self.check_sender(fd) && self.programs.is_none_or(has_left);
        if have_all_gone {
            marks::clear_all(fd);
            *self = Self::default();
        }
        have_all_gone
    }

    /// Returns whether no holder can be left of those who had the socket before us.
    fn check_sender(&mut self, fd: Fd) -> bool {
        // The release is read first, since a holder sets the other marks before it lets go.
        let has_released = |passage: &mut Passage| {
            Mark::Released(*passage).is_set(fd) && !Mark::Ambiguous.is_set(fd) && !Mark::Escaped.is_set(fd)
        };
        if let Some(passage) = self.arrival.take_if(has_released) {
            // It must not count for whoever gets the socket from us.
            Mark::Released(passage).clear(fd);
        }
        self.arrival.is_none()
    }
}
