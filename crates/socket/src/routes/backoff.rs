//! When a connection next looks for a fast path. Its own calls are the only clock, so an idle one costs nothing.

use super::services;
use crate::common::Context;
use crate::interface::Path;
use runtime::log::{self, Level};
use runtime::published;
use runtime::settings::settings;
use shared::reason::Reason;
use shared::settings::{BUSY_AFTER_CALLS, BYTES_PER_CALL, EARLY_CALLS};
use sys::clock::Ticks;

/// How often one attempt is checked, at growing intervals: over about 4,000 calls in all. A rendezvous has fewer checks,
/// because a peer without the library never comes, and each costs two system calls.
const MOST_CHECKS: u16 = 256;
const MOST_RENDEZVOUS_CHECKS: u16 = 46;
/// While the process was switched off, the peer's tries have grown rare. This many checks outlast its longest pause.
const MOST_PATIENT_CHECKS: u16 = 1000;
/// A connection that needs a probe waits this often for a send, after 1, 2 and 4 calls.
const WAITS_FOR_PROBE: u8 = 3;
/// The most calls that may pass between two tries at promotion.
const LONGEST_PAUSE: u64 = 1 << 16;
const NEVER: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub struct Backoff {
    calls: u64,
    /// The count of calls at which the next step is due.
    next_step: u64,
    /// How often the current attempt has been checked.
    checks: u16,
    failures: u8,
    waits_for_probe: u8,
    /// A whole rendezvous in the folder has passed without the peer.
    has_missed_in_folder: bool,
    /// A step has fallen due while the process was switched off.
    was_held_back: bool,
    /// Why the connection is still on TCP.
    reason: Reason,
}

impl Backoff {
    pub fn new() -> Self {
        let usual = if services::has_any_scored() { EARLY_CALLS } else { BUSY_AFTER_CALLS };
        let (next_step, reason) = match settings().transports.shm || settings().transports.rdma {
            true => (settings().promote_after.unwrap_or(usual), Reason::NotBusy),
            false => (NEVER, Reason::Disabled),
        };
        Self {
            calls: 0,
            next_step,
            checks: 0,
            failures: 0,
            waits_for_probe: 0,
            has_missed_in_folder: false,
            was_held_back: false,
            reason,
        }
    }

    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// Counts a call that has moved this many bytes, and returns whether the next step is due.
    #[inline]
    pub(super) fn count_call(&mut self, bytes: usize) -> bool {
        let extra = if settings().promote_after.is_none() { bytes / BYTES_PER_CALL } else { 0 };
        self.calls += 1 + extra as u64;
        self.calls >= self.next_step && !self.is_held_back()
    }

    fn is_held_back(&mut self) -> bool {
        let is_off = published::is_switched_off();
        self.was_held_back |= is_off;
        is_off
    }

    /// Whether the connection has yet to show that it is busy.
    pub(super) fn is_early(&self) -> bool {
        settings().promote_after.is_none() && self.calls < BUSY_AFTER_CALLS
    }

    pub(super) fn wait_until_busy(&mut self) {
        self.next_step = BUSY_AFTER_CALLS;
    }

    pub(super) fn stop(&mut self) {
        self.next_step = NEVER;
    }

    pub(super) fn failures(&self) -> u8 {
        self.failures
    }

    /// For an obstacle that usually passes at once. The pause doubles with each failure.
    pub(super) fn retry_soon(&mut self) {
        self.next_step = self.calls + (1 << self.failures.min(16));
        self.failures = self.failures.saturating_add(1);
    }

    /// Plans a step in a few calls, unless the connection has waited often enough.
    pub(super) fn wait_for_probe(&mut self) -> bool {
        let waits = self.waits_for_probe < WAITS_FOR_PROBE;
        if waits {
            self.next_step = self.calls + (1 << self.waits_for_probe);
            self.waits_for_probe += 1;
        }
        waits
    }

    pub(super) fn note_miss_in_folder(&mut self) {
        self.has_missed_in_folder = true;
    }

    pub(super) fn has_missed_in_folder(&self) -> bool {
        self.has_missed_in_folder
    }

    /// For a connection that waits behind others. The pause is short, and differs among connections that are used in turn.
    pub(super) fn retry_in_turn(&mut self) {
        let jitter = u64::from(Ticks::now()) / 16;
        self.next_step = self.calls + 1 + jitter % (self.calls / 4).clamp(8, LONGEST_PAUSE);
    }

    /// Waits for as many calls again as the connection has made.
    pub(super) fn retry_later(&mut self) {
        self.next_step = self.calls + self.calls.clamp(BUSY_AFTER_CALLS, LONGEST_PAUSE);
    }

    /// Makes the program's next call check whether the peer has answered.
    pub(super) fn check_at_once(&mut self) {
        self.plan_check(0);
    }

    /// Checks an attempt after a slightly longer pause than last time.
    pub(super) fn check_again(&mut self) {
        self.plan_check(MOST_CHECKS.min(self.checks + 1));
    }

    /// Like `check_again`, with pauses that grow faster. Returns false when it is time to give up.
    pub(super) fn check_rendezvous_again(&mut self) -> bool {
        self.checks += 1;
        self.next_step = self.calls + 1 + u64::from(self.checks.min(MOST_RENDEZVOUS_CHECKS)).pow(2) / 8;
        self.was_held_back &= self.checks <= MOST_PATIENT_CHECKS;
        self.was_held_back || self.checks <= MOST_RENDEZVOUS_CHECKS
    }

    /// Checks after the longest pause.
    pub(super) fn check_rarely(&mut self) {
        self.plan_check(MOST_CHECKS);
    }

    fn plan_check(&mut self, checks: u16) {
        (self.checks, self.next_step) = (checks, self.calls + 1 + u64::from(checks / 8));
    }

    pub(super) fn set_reason(&mut self, reason: Reason) {
        self.reason = reason;
    }

    /// Like `set_reason`, and logs a reason that is new.
    pub(super) fn explain(&mut self, cx: &mut Context, reason: Reason) {
        if std::mem::replace(&mut self.reason, reason) != reason && log::enabled(Level::Info) {
            cx.log_path(Path::Tcp(reason));
        }
    }
}
