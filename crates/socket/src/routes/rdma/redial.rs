//! When a connection may next try to make a link.

use std::time::{Duration, Instant};

/// The pause doubles after each failure, so the attempts are spread over a few minutes.
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const MOST_ATTEMPTS: u32 = 12;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// Each link that fails costs the program a stall. So the pause after one doubles, from the first of these to the second.
const PAUSES_AFTER_FAULT: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(600));
/// A link that has worked for this long shows that earlier faults are over.
const GOOD_LIFE: Duration = Duration::from_secs(30);

pub struct Redial {
    not_before: Instant,
    attempts: u32,
    proven_at: Option<Instant>,
    /// When a link that had been proven ended. Its peer has the library, but may stay on TCP for long, as during a
    /// background save. So the attempts are then no longer limited.
    lost_at: Option<Instant>,
    /// When an attempt last found a device missing or the peer's silent.
    unreachable_at: Option<Instant>,
    /// How many links in a row have failed soon after they were proven.
    faults: u32,
}

impl Redial {
    pub fn new(now: Instant) -> Self {
        Self { not_before: now, attempts: 0, proven_at: None, lost_at: None, unreachable_at: None, faults: 0 }
    }

    pub fn is_due(&self, now: Instant) -> bool {
        now >= self.not_before
    }

    pub fn has_given_up(&self) -> bool {
        self.attempts >= MOST_ATTEMPTS
    }

    pub fn has_had_link(&self) -> bool {
        self.lost_at.is_some()
    }

    pub fn is_proven(&self) -> bool {
        self.proven_at.is_some()
    }

    pub fn keeps_failing(&self) -> bool {
        self.faults > 1
    }

    pub fn put_off(&mut self, until: Instant) {
        self.not_before = until;
    }

    /// Every attempt counts as a failure until the handshake has proven its link. Once there has been a link, the pause is a
    /// share of the time without one. That share is small while a device is away, so that its return is soon noticed.
    pub fn count_attempt(&mut self, now: Instant, is_unreachable: bool) {
        self.unreachable_at = if is_unreachable { Some(now) } else { self.unreachable_at };
        let pause = match self.lost_at {
            None => FIRST_PAUSE * (1 << self.attempts),
            Some(lost_at) if is_unreachable => (now - lost_at) / 32,
            Some(lost_at) => (now - lost_at.max(self.unreachable_at.unwrap_or(lost_at))) / 4,
        };
        self.not_before = now + pause.clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.attempts += u32::from(self.lost_at.is_none());
    }

    pub fn note_proven(&mut self, now: Instant) {
        (self.attempts, self.not_before, self.proven_at) = (0, now, Some(now));
    }

    /// `is_fault` unless an end has closed the link in order.
    pub fn note_unlinked(&mut self, now: Instant, is_fault: bool) {
        let Some(proven_at) = self.proven_at.take() else { return };
        self.faults = if now - proven_at < GOOD_LIFE { self.faults } else { 0 } + u32::from(is_fault);
        self.lost_at = Some(now);
        if is_fault && self.keeps_failing() {
            let (first, longest) = PAUSES_AFTER_FAULT;
            self.not_before = now + first.saturating_mul(2u32.saturating_pow(self.faults - 2)).min(longest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_link_that_keeps_failing_is_tried_ever_more_rarely() {
        let start = Instant::now();
        let (mut redial, mut now, mut links) = (Redial::new(start), start, 0);
        while now < start + 3600 * SECOND {
            redial.note_proven(now);
            redial.note_unlinked(now + SECOND / 4, true);
            (now, links) = (redial.not_before.max(now + SECOND / 4), links + 1);
        }
        assert!(redial.keeps_failing() && (10..20).contains(&links), "{links}");
        redial.note_proven(now);
        redial.note_unlinked(now + GOOD_LIFE, true);
        assert!(!redial.keeps_failing() && redial.is_due(now + GOOD_LIFE));
    }

    #[test]
    fn a_device_that_was_away_for_a_minute_is_found_within_seconds() {
        let start = Instant::now();
        let (mut redial, back) = (Redial::new(start), start + 60 * SECOND);
        redial.note_proven(start);
        redial.note_unlinked(start, false);
        redial.count_attempt(back, true);
        // The peer is not listening yet.
        redial.count_attempt(redial.not_before, false);
        assert!(redial.is_due(back + 3 * SECOND));
    }
}
