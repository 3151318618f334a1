//! The timeouts of one promoted connection: for a blocked writer, a stalled link, and the handshake.

use super::tcp_channel::TcpChannel;
use rdma::promotion::{Link, QueueLink, RING, Session};
use std::time::{Duration, Instant};
use sys::clock;

/// How long a writer is blocked before some of its bytes may overflow onto TCP. A reader that is merely slow makes
/// room sooner.
const OVERFLOW_AFTER: Duration = Duration::from_millis(100);
/// How often a writer that is blocked is checked.
const PERIOD_WHILE_BLOCKED: Duration = Duration::from_millis(5);
/// How often the link is checked while it may have bytes to deliver.
const PERIOD_WHILE_OWING: Duration = Duration::from_millis(50);
/// How long accepted bytes may stay undelivered before TCP repeats them.
const STALL_LIMIT: Duration = Duration::from_millis(500);
/// How long a link may then go on delivering nothing before it makes way for a new one.
const RECOVERY_LIMIT: Duration = Duration::from_secs(5);
/// Firewalls forget a quiet TCP connection, and the way back to TCP would be gone.
const LONGEST_TCP_SILENCE: Duration = Duration::from_secs(20);
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// What a connection is waiting for, which decides when its next timeout comes.
#[derive(Clone, Copy)]
pub enum Awaiting {
    /// The connection manager, for a link.
    Link,
    /// The peer, to finish the handshake or to take a closed socket's bytes.
    Peer,
    /// Nothing in particular: the link is in use.
    Traffic,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    Fine,
    /// The link has delivered nothing for a while, so TCP should take over.
    Stalled,
    /// It has not recovered, and should end.
    Dead,
}

pub struct Timers {
    /// When the earliest timeout that we have asked for is due.
    due: Option<Instant>,
    /// That timeout comes soon enough for a writer that is blocked.
    is_due_soon: bool,
    /// When the link began or ended, or the socket was closed.
    phase_began: Instant,
    /// Since the last timeout.
    has_sent: bool,
    blocked_since: Option<Instant>,
    /// The link has taken nothing since a writer last overflowed onto TCP.
    is_overflowing: bool,
    /// Since when the link may have had bytes to deliver, and has delivered none.
    owing_since: Option<Instant>,
    /// How many it had delivered at the last timeout.
    delivered: u64,
    last_tcp_traffic: Instant,
}

impl Timers {
    pub fn new() -> Self {
        let now = clock::now();
        Self {
            due: None,
            is_due_soon: false,
            phase_began: now,
            has_sent: false,
            blocked_since: None,
            is_overflowing: false,
            owing_since: None,
            delivered: 0,
            last_tcp_traffic: now,
        }
    }

    /// Called when a link begins, and when the socket starts to linger.
    pub fn begin_phase(&mut self) {
        self.phase_began = clock::now();
    }

    /// The time since the link began or ended, or since the socket was closed.
    pub fn time_in_phase(&self) -> Duration {
        self.phase_began.elapsed()
    }

    pub fn note_unlinked(&mut self) {
        self.begin_phase();
        (self.blocked_since, self.owing_since, self.is_due_soon, self.is_overflowing) = (None, None, false, false);
    }

    pub fn note_sent(&mut self, is_on_link: bool) {
        self.has_sent = true;
        if is_on_link {
            (self.blocked_since, self.is_overflowing) = (None, false);
            self.owing_since.get_or_insert_with(clock::now);
        }
    }

    pub fn note_blocked(&mut self) {
        self.blocked_since.get_or_insert_with(clock::now);
    }

    /// The delay of a new timer, if none that is set comes soon enough.
    #[inline]
    pub fn plan(&mut self, awaiting: Awaiting) -> Option<Duration> {
        let delay = match (awaiting, self.blocked_since, self.owing_since) {
            (Awaiting::Link, ..) => LONGEST_PAUSE,
            // The longer the peer has taken already, the less often it is worth checking.
            (Awaiting::Peer, ..) => (self.time_in_phase() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE),
            (Awaiting::Traffic, Some(_), _) if !self.is_due_soon => {
                self.is_due_soon = true;
                PERIOD_WHILE_BLOCKED
            }
            (Awaiting::Traffic, None, Some(_)) if self.due.is_none() => PERIOD_WHILE_OWING,
            (Awaiting::Traffic, ..) => return None,
        };
        let due = clock::now() + delay;
        self.due.is_none_or(|planned| due < planned).then(|| {
            self.due = Some(due);
            delay
        })
    }

    pub fn cancel(&mut self) {
        self.due = None;
    }

    /// `None` for a timer that a later plan has replaced. Otherwise, whether the program has sent nothing since the
    /// last timeout.
    pub fn take_timeout(&mut self, now: Instant) -> Option<bool> {
        self.due.take_if(|due| *due <= now)?;
        self.is_due_soon = false;
        Some(!std::mem::take(&mut self.has_sent))
    }

    /// Returns whether a writer that was blocked can go on, on the link or by overflowing onto TCP.
    pub fn unblock_writer(&mut self, session: &mut Session<QueueLink>, tcp: &mut TcpChannel) -> bool {
        let (Some(since), Some(health)) = (self.blocked_since, session.link().map(Link::health)) else { return false };
        // This is polled, because no event says that TCP's backlog has become small enough for a return to the link.
        if !session.is_writable(tcp) {
            // If our own inbound ring is filling up too, the peer is probably blocked in a write, and will not read.
            let is_hopeless = !health.is_writable && (self.is_overflowing || health.unread > RING as usize / 2);
            if since.elapsed() < if is_hopeless { PERIOD_WHILE_BLOCKED } else { OVERFLOW_AFTER } {
                return false;
            }
            self.is_overflowing = true;
            session.grant_overflow_quota();
        }
        self.blocked_since = None;
        true
    }

    /// Whether TCP is due for some traffic, which keeps the connection in the tables of firewalls.
    pub fn take_tcp_keepalive(&mut self) -> bool {
        let is_due = self.last_tcp_traffic.elapsed() >= LONGEST_TCP_SILENCE;
        if is_due {
            self.last_tcp_traffic = clock::now();
        }
        is_due
    }

    /// Checks that the link delivers the `sent` bytes that it has accepted.
    pub fn check_delivery(&mut self, link: &mut QueueLink, sent: u64, is_idle: bool) -> Delivery {
        if self.owing_since.is_none() {
            return Delivery::Fine;
        }
        let delivered = sent.wrapping_sub(link.health().undelivered as u64);
        if std::mem::replace(&mut self.delivered, delivered) != delivered {
            self.owing_since = Some(clock::now());
            // Further sends will bring further completions.
            if !is_idle {
                return Delivery::Fine;
            }
        }
        link.stream.confirm_delivery();
        if link.health().undelivered == 0 {
            self.owing_since = None;
        }
        match self.owing_since.map_or(Duration::ZERO, |since| since.elapsed()) {
            waited if waited >= RECOVERY_LIMIT => Delivery::Dead,
            waited if waited >= STALL_LIMIT => Delivery::Stalled,
            _ => Delivery::Fine,
        }
    }
}
