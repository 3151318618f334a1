//! Ends a stream whose application has closed it.

use super::{Batching, Phase, QueuePair, Receipt, Transport};
use crate::protocol::Ending;

impl Transport {
    /// Advances the close of the connection. Call it again after each poll, until `is_finished`.
    ///
    /// As on TCP, unread bytes turn the close into a reset. An upstream peer would not notice a reset, so for it the
    /// bytes are discarded instead. That also keeps two ends that have both closed with unsent bytes from waiting for
    /// each other.
    pub fn close(&mut self, reset: bool) {
        self.withdraw_mappings();
        let reset = (reset || self.protocol.unread() > 0) && self.peer.notices_reset;
        if reset && self.phase == Phase::Running && !self.protocol.is_disconnected() {
            self.transmit(Batching::Flush);
            if !self.has_failed() {
                self.phase = Phase::Aborting { probed: false };
            }
        }
        self.protocol.consume(usize::MAX);
        self.end(Ending::Disconnected);
        self.request_receipt();
    }

    fn has_posted_all(&self) -> bool {
        match self.phase {
            Phase::Running => self.protocol.is_disconnected(),
            Phase::Aborting { probed } => probed,
            Phase::Failed => false,
        }
    }

    fn request_receipt(&mut self) {
        let peer_listens = self.protocol.peer_ending() != Ending::Disconnected;
        if self.receipt == Receipt::ReadDue && peer_listens && self.has_posted_all() && self.end.can_transmit() {
            self.receipt = Receipt::Completion;
            if let Err(error) = self.end.read_nothing() {
                self.fail(error);
            }
        }
    }

    /// Like a close, finds out whether the peer's device has all that was accepted, but leaves the stream open. Call it again
    /// after each poll, until it returns true.
    pub fn confirm_delivery(&mut self) -> bool {
        let needs_read = self.receipt == Receipt::ReadDue && self.confirmed_up_to != self.end.sends.posted_bytes();
        if needs_read && self.unsent() == 0 && self.end.can_transmit() {
            self.confirmed_up_to = self.end.sends.posted_bytes();
            if let Err(error) = self.end.read_nothing() {
                self.fail(error);
            }
        }
        self.request_completion();
        self.undelivered() == 0 && self.end.sends.in_flight() == 0 && !needs_read
    }

    /// Whether all our requests have completed, and we only wait for the peer to close. See `Receipt::Teardown`.
    pub fn awaits_only_teardown(&self) -> bool {
        self.receipt == Receipt::Teardown && self.has_posted_all() && self.end.sends.in_flight() == 0
    }

    /// Stops the queue pair and returns it, for the caller to destroy. Unread bytes stay readable.
    pub fn release(&mut self) -> Option<Box<dyn QueuePair>> {
        self.fail("closed");
        self.sever();
        self.end.queue_pair.take()
    }
}
