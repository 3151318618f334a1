//! What a promotion's link needs beyond a direct rsocket: notes, a copy of its last bytes, and an orderly stop.

use super::{Batching, Transport};
use std::time::Duration;
use sys::clock::Deadline;

/// How long `sever` waits for the device to flush its receives, which normally happens at once.
const FLUSH_LIMIT: Duration = Duration::from_secs(1);

impl Transport {
    /// From now on notes are kept, and a receive that succeeded is handled even if its completion is polled after a failure.
    pub fn serve_as_link(&mut self) {
        self.handles_late_completions = true;
        self.protocol.is_link = true;
        // Where the ends or a switch disagree about the MTU, only small packets pass. The handshake must then not succeed.
        if let Err(error) = self.end.post_full_packet(self.peer.first_buffer) {
            self.fail(error);
        }
    }

    pub fn has_failed_request(&self) -> bool {
        self.met_fault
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

    /// The last `length` bytes that were accepted, or as many as the send ring still has.
    pub fn copy_last_sent(&self, length: usize) -> Vec<u8> {
        let pieces = self.end.sends.last(length);
        let mut bytes = vec![0; pieces[0].len() + pieces[1].len()];
        let (first, second) = bytes.split_at_mut(pieces[0].len());
        for (piece, part) in pieces.into_iter().zip([first, second]) {
            self.end.memory.send_span(&piece).read(part);
        }
        bytes
    }

    pub fn send_note(&mut self, note: u64, is_keep: bool) {
        self.protocol.notes.send(note);
        if is_keep {
            self.protocol.notes.mark_keep();
        }
        self.transmit(Batching::Flush);
    }

    pub fn take_note(&mut self) -> Option<u64> {
        self.protocol.notes.take()
    }

    /// Whether the peer's device has acknowledged every note that we have sent.
    pub fn are_notes_delivered(&self) -> bool {
        !self.protocol.notes.has_unsent() && self.last_note.is_none()
    }

    pub fn is_keep_in_doubt(&self) -> bool {
        self.protocol.notes.is_keep_unsent() || self.last_keep.is_some()
    }
}
