//! How a closing end learns that the peer's device has all its bytes.
//!
//! On iWARP a write completes as soon as the local TCP has it. If the queue pair is destroyed then, the peer's
//! next message draws a reset, which discards whatever that TCP still holds.

use crate::protocol::Mode;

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
