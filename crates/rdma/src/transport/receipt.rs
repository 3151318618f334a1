//! How a closing end learns that the peer's device has all its bytes.
//!
//! On iWARP a write completes as soon as the local TCP has it. If the queue pair is destroyed then, the peer's
//! next message draws a reset, which discards whatever that TCP still holds.

use super::{Phase, Transport};
use crate::protocol::{Ending, Mode};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Receipt {
    /// The completion of the last request is one.
    Completion,
    /// The last request has to be an RDMA Read, which the peer's device answers after all that precedes it.
    ReadDue,
    /// The peer takes no reads, so only its own close tells.
    Teardown,
}

impl Receipt {
    pub(super) fn new(mode: Mode, peer_answers_reads: bool) -> Self {
        match mode {
            Mode::Immediate => Self::Completion,
            Mode::Send if peer_answers_reads => Self::ReadDue,
            Mode::Send => Self::Teardown,
        }
    }
}

impl Transport {
    fn has_posted_all(&self) -> bool {
        match self.phase {
            Phase::Running => self.protocol.is_disconnected(),
            Phase::Aborting { probed } => probed,
            Phase::Failed => false,
        }
    }

    pub(super) fn request_receipt(&mut self) {
        let peer_listens = self.protocol.peer_ending() != Ending::Disconnected;
        if self.receipt == Receipt::ReadDue && peer_listens && self.has_posted_all() && self.end.can_transmit() {
            self.receipt = Receipt::Completion;
            if let Err(error) = self.end.read_nothing() {
                self.fail(error);
            }
        }
    }

    /// Whether everything has left, and the peer has merely not closed yet.
    pub fn awaits_only_teardown(&self) -> bool {
        self.receipt == Receipt::Teardown && self.has_posted_all() && self.end.sends.in_flight() == 0
    }
}
