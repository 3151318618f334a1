//! Keepalives: empty RDMA Writes, which the peer's device acknowledges without involving the peer's program.

use std::time::Instant;

use super::state::StreamState;
use crate::KeepaliveTimes;
use crate::transport::Batching;
use sys::clock;

pub(super) struct Keepalive {
    probing: KeepaliveTimes,
    pub due: Instant,
    /// When the last keepalive was sent.
    sent_at: Option<Instant>,
}

impl Keepalive {
    pub fn new(probing: KeepaliveTimes) -> Self {
        Self { probing, due: clock::now() + probing.period, sent_at: None }
    }

    /// Sends a keepalive if one is due, and times the stream out if the last one is overdue. A keepalive that fails
    /// causes a completion, which wakes a sleeping thread. Returns false once the stream has ended and needs no more.
    pub fn send_if_due(&mut self, state: &mut StreamState) -> bool {
        let now = clock::now();
        if now < self.due {
            return true;
        }
        state.progress(Batching::Flush);
        let Some(transport) = state.transport.as_mut().filter(|transport| transport.is_open()) else { return false };
        let sent_at = self.sent_at.filter(|_| transport.is_unanswered()).unwrap_or_else(|| {
            transport.send_keepalive();
            now
        });
        let deadline = sent_at + self.probing.patience;
        (self.sent_at, self.due) = (Some(sent_at), deadline.min(now + self.probing.period));
        if now >= deadline {
            transport.time_out();
        }
        state.update_status();
        true
    }
}
