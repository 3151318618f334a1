//! Tells whether the peer's device still answers.

use super::{Phase, SentKeepalive, Transport};

impl Transport {
    pub fn is_open(&self) -> bool {
        self.phase == Phase::Running && !self.protocol.is_disconnected()
    }

    /// Posts a probe. If the send queue is full, the requests in it serve as the probe: any completion is an answer.
    pub fn send_keepalive(&mut self) {
        // On iWARP, stop waiting for the client's first message. It may never come, and we could not probe at all.
        self.speak_first();
        if self.end.can_transmit()
            && let Err(error) = self.end.probe()
        {
            self.fail(error);
        }
        self.keepalive =
            Some(SentKeepalive { id: self.end.sends.last_id(), last_completed: self.end.sends.completed_id() });
    }

    /// Whether nothing has completed since the last keepalive.
    pub fn is_unanswered(&self) -> bool {
        self.keepalive.is_some_and(|sent| sent.last_completed == self.end.sends.completed_id())
    }

    pub fn time_out(&mut self) {
        self.timed_out = true;
        self.fail("a keepalive went unanswered");
    }

    pub fn has_timed_out(&self) -> bool {
        self.timed_out
    }
}
