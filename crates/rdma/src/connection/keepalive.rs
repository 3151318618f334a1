//! Keepalives: empty writes that only the peer's device answers.

use std::time::{Duration, Instant};

use super::{Connection, Inner, Next};
use crate::transport::Pace;
use sys::clock;

#[derive(Clone, Copy, Debug)]
pub struct Probing {
    pub period: Duration,
    /// How long an answer may take. An adapter gives up by itself, but Soft-RoCE retries for ever.
    pub patience: Duration,
}

pub(super) struct Keepalive {
    probing: Probing,
    due: Instant,
    /// When the last keepalive was sent.
    asked: Option<Instant>,
}

impl Keepalive {
    pub fn new(probing: Probing) -> Self {
        Self { probing, due: clock::now() + probing.period, asked: None }
    }
}

impl Connection {
    pub fn set_keepalive(&self, probing: Option<Probing>) {
        self.inner.lock().keepalive = probing.map(Keepalive::new);
        self.service.request_visit(self.token);
    }
}

impl Inner {
    /// Sends a keepalive if one is due. If it fails, that wakes a sleeper like any other completion.
    pub(super) fn keep_alive(&mut self) {
        let Some(keepalive) = self.keepalive.as_mut().filter(|keepalive| keepalive.due <= clock::now()) else { return };
        let now = clock::now();
        self.state.pump(Pace::Flush);
        let Some(transport) = self.state.transport.as_mut().filter(|transport| transport.is_open()) else {
            self.keepalive = None;
            return;
        };
        let asked = keepalive.asked.filter(|_| transport.is_unanswered()).unwrap_or_else(|| {
            transport.send_keepalive();
            now
        });
        let deadline = asked + keepalive.probing.patience;
        (keepalive.asked, keepalive.due) = (Some(asked), deadline.min(now + keepalive.probing.period));
        if now >= deadline {
            transport.time_out();
        }
        self.state.settle();
    }

    pub(super) fn next_or_keepalive(&self, next: Next) -> Next {
        match (next, &self.keepalive) {
            (Next::Never, Some(keepalive)) => Next::At(keepalive.due),
            (next, _) => next,
        }
    }
}
