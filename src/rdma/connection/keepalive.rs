//! Keepalives: empty writes that only the peer's device answers.

use std::time::{Duration, Instant};

use super::{Connection, Inner, Next};
use crate::rdma::transport::Pace;
use crate::sys::clock;

pub(super) struct Keepalive {
    period: Duration,
    due: Instant,
}

impl Keepalive {
    pub fn new(period: Duration) -> Self {
        Self { period, due: clock::now() + period }
    }
}

impl Connection {
    pub fn set_keepalive(&self, period: Option<Duration>) {
        self.inner.lock().keepalive = period.map(Keepalive::new);
        self.service.request_visit(self.token);
    }
}

impl Inner {
    /// Sends a keepalive if one is due. If it fails, that wakes a sleeper like any other completion.
    pub(super) fn keep_alive(&mut self) {
        let Some(keepalive) = self.keepalive.as_mut().filter(|keepalive| keepalive.due <= clock::now()) else { return };
        *keepalive = Keepalive::new(keepalive.period);
        self.state.pump(Pace::Flush);
        if !self.state.transport.as_mut().is_some_and(|transport| transport.keep_alive()) {
            self.keepalive = None;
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
