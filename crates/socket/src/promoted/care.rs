//! What the attendant does for a connection, and when.

use super::stream::Stream;
use super::{Inner, Promoted, attendant};
use rdma::promotion::{Link, RING};
use rdma::verbs::Uninherited;
use runtime::log::debug;
use shared::reason::Reason;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use sys::clock;

/// How long a writer is held up before some of its bytes go over TCP. A reader that is merely slow
/// makes room sooner.
const PATIENCE: Duration = Duration::from_millis(100);
/// How often a writer that is held up is looked after, and one that is not.
const WHILE_BLOCKED: Duration = Duration::from_millis(5);
const WHILE_OWING: Duration = Duration::from_millis(50);
/// How long accepted bytes may stay undelivered before TCP repeats them.
const STALL_LIMIT: Duration = Duration::from_millis(500);
/// How long a link may then go on delivering nothing before it makes way for a new one.
const RECOVERY_LIMIT: Duration = Duration::from_secs(5);
/// Firewalls forget a quiet TCP connection, and the way back to TCP would be gone.
const LONGEST_TCP_SILENCE: Duration = Duration::from_secs(20);
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub struct Care {
    is_enrolled: bool,
    /// When the earliest visit that we have asked for is due.
    due: Option<Instant>,
    /// That visit comes soon enough for a writer that is held up.
    is_due_soon: bool,
    /// When the link began or ended, or the socket was closed.
    pub since: Instant,
    /// Since the last visit.
    pub has_sent: bool,
    /// Since when a writer has been waiting.
    blocked: Option<Instant>,
    /// The link has taken nothing since a writer was last allowed onto TCP.
    is_overflowing: bool,
    /// Since when RDMA may owe the peer bytes, with none delivered meanwhile.
    owing: Option<Instant>,
    /// How many it had delivered at the last visit.
    delivered: u64,
    last_exercise: Instant,
    /// Keeps a closed socket open until its bytes have arrived.
    pub keeper: Option<Uninherited>,
}

impl Care {
    pub fn new() -> Self {
        let since = clock::now();
        Self {
            is_enrolled: false,
            due: None,
            is_due_soon: false,
            is_overflowing: false,
            since,
            has_sent: false,
            blocked: None,
            owing: None,
            delivered: 0,
            last_exercise: since,
            keeper: None,
        }
    }

    pub fn note_unlinked(&mut self) {
        (self.since, self.blocked, self.owing) = (clock::now(), None, None);
        (self.is_due_soon, self.is_overflowing) = (false, false);
    }

    pub fn note_sent_fast(&mut self) {
        (self.blocked, self.is_overflowing) = (None, false);
        self.owing.get_or_insert_with(clock::now);
    }

    pub fn note_blocked(&mut self) {
        self.blocked.get_or_insert_with(clock::now);
    }

    /// Grows with the time that something has taken already.
    fn backoff(&self) -> Duration {
        (self.since.elapsed() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
    }
}

impl Promoted {
    pub(super) fn enrol(&self, inner: &mut Inner) -> bool {
        inner.care.is_enrolled =
            inner.care.is_enrolled || self.this.upgrade().is_some_and(|this| attendant::enrol(this).is_ok());
        inner.care.is_enrolled
    }

    #[inline]
    pub(super) fn plan_visit(&self, inner: &mut Inner) {
        let care = &mut inner.care;
        let pause = match inner.session.link().is_some() {
            true if inner.session.is_promoted() => match (care.blocked, care.owing) {
                (Some(_), _) if !care.is_due_soon => {
                    care.is_due_soon = true;
                    WHILE_BLOCKED
                }
                (None, Some(_)) if care.due.is_none() => WHILE_OWING,
                _ => return,
            },
            false if inner.search.is_meeting() => LONGEST_PAUSE,
            false if care.keeper.is_none() => {
                if std::mem::take(&mut care.is_enrolled) {
                    care.due = None;
                    attendant::dismiss(self);
                }
                return;
            }
            _ => care.backoff(),
        };
        let due = clock::now() + pause;
        if care.due.is_none_or(|planned| due < planned) {
            care.due = Some(due);
            attendant::request(self.this.clone(), pause);
        }
    }

    pub(super) fn visit(&self) {
        if !self.inner.lock().care.is_enrolled {
            return;
        }
        self.with(None, |inner, stream| {
            let now = clock::now();
            if inner.care.due.take_if(|due| *due <= now).is_none() {
                return;
            }
            inner.care.is_due_soon = false;
            let is_idle = !std::mem::take(&mut inner.care.has_sent);
            inner.search.expire(now);
            if inner.care.keeper.is_some() {
                inner.linger();
            } else if inner.session.is_promoted() {
                self.look_after_writer(inner, stream);
                self.look_after_delivery(inner, stream, is_idle);
            } else if inner.care.since.elapsed() < HANDSHAKE_LIMIT {
                inner.session.retry_offer(is_idle);
            } else if inner.session.link().is_some() {
                debug!("connection {}: the link was not proven in time", self.addresses);
                inner.session.leave(stream);
            }
        });
    }

    fn look_after_writer(&self, inner: &mut Inner, stream: &mut Stream) {
        let (care, session) = (&mut inner.care, &mut inner.session);
        let (Some(since), Some(health)) = (care.blocked, session.link().map(Link::health)) else { return };
        // No event tells that TCP's backlog has become small enough for a return to the link.
        if !session.is_writable(stream) {
            // With its own window shut too, the peer is unlikely to read before we do.
            let is_hopeless = !health.is_writable && (care.is_overflowing || health.unread > RING as usize / 2);
            if since.elapsed() < if is_hopeless { WHILE_BLOCKED } else { PATIENCE } {
                return;
            }
            care.is_overflowing = true;
            session.grant_overflow_quota();
        }
        care.blocked = None;
        self.announce();
    }

    fn look_after_delivery(&self, inner: &mut Inner, stream: &mut Stream, is_idle: bool) {
        let (care, session) = (&mut inner.care, &mut inner.session);
        if !is_idle && care.last_exercise.elapsed() >= LONGEST_TCP_SILENCE {
            care.last_exercise = clock::now();
            session.exercise_tcp(stream);
        }
        let sends_fast = session.sends_fast();
        let Some(link) = session.link().filter(|_| care.owing.is_some()) else { return };
        let delivered = self.carried[0].load(Relaxed).wrapping_sub(link.health().undelivered as u64);
        if std::mem::replace(&mut care.delivered, delivered) != delivered {
            care.owing = Some(clock::now());
            if !is_idle {
                return;
            }
        }
        link.stream.confirm_delivery();
        let waited = care.owing.map_or(Duration::ZERO, |since| since.elapsed());
        if link.health().undelivered == 0 {
            care.owing = None;
        } else if waited >= RECOVERY_LIMIT {
            inner.search.stop(Reason::RdmaUnreachable);
            session.leave(stream);
        } else if waited >= STALL_LIMIT && sends_fast {
            debug!("connection {}: RDMA has stalled, so TCP takes over", self.addresses);
            session.bypass(stream);
            self.announce();
        }
    }
}
