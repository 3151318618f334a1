//! Lets a promoted connection continue on TCP when its queue pair stops: collects the bytes that have arrived, and
//! copies those that the peer may not have.

use super::{Phase, Transport};
use crate::protocol::{Message, SendData, Transmit};
use std::time::Duration;
use sys::clock::Deadline;

/// How long `sever` waits for the device to flush its receives, which normally happens at once. If bytes that the
/// device acknowledged are still missing then, the reader detects the gap and resets the connection.
const FLUSH_LIMIT: Duration = Duration::from_secs(1);

impl Transport {
    /// From now on, a receive that succeeded is handled even if its completion is polled after a failure.
    pub fn handle_late_completions(&mut self) {
        self.handles_late_completions = true;
    }

    /// Stops the queue pair, and handles all that arrived before.
    pub fn sever(&mut self) {
        self.fail("severed");
        let deadline = Deadline::after(Some(FLUSH_LIMIT));
        // Some receives are always posted, and their flushed completions follow the last successful one. So poll until
        // `handle_batch` sees a flushed receive and clears the flag.
        while self.handles_late_completions && self.end.queue_pair.is_some() && !deadline.has_passed() {
            match self.poll() {
                true => {}
                false if self.awaits_flush => std::thread::yield_now(),
                false => break,
            }
        }
        self.handles_late_completions = false;
    }

    pub fn copy_undelivered(&self) -> Vec<u8> {
        let (mut bytes, ring) = (vec![0; self.undelivered()], self.end.memory.send_ring);
        let mut rest = &mut bytes[..];
        for piece in self.end.sends.undelivered() {
            let (part, after) = rest.split_at_mut(piece.len());
            self.end.memory.span(&(ring + piece.start..ring + piece.end)).read(part);
            rest = after;
        }
        bytes
    }

    /// Posts a keepalive message, which the peer counts. Returns whether that could be done now.
    pub fn mark(&mut self) -> bool {
        let can_post = self.phase == Phase::Running && self.end.can_transmit();
        let transmit = Transmit { message: Message::Ignored, payload: SendData::None };
        can_post && self.end.transmit(transmit).map_err(|error| self.fail(error)).is_ok()
    }

    pub fn confirm_delivery(&mut self) {
        let is_due = self.phase == Phase::Running && self.end.sends.has_unsignalled() && self.end.can_transmit();
        if is_due && let Err(error) = self.end.probe() {
            self.fail(error);
        }
    }
}
