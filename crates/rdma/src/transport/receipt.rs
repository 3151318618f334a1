//! How a closing end learns that the peer's device has all its bytes.
//!
//! On iWARP a write completes as soon as the local TCP has it. If we destroyed the queue pair then, our TCP would
//! answer the peer's next message with a reset, and discard the bytes that it had not delivered.

use crate::protocol::Mode;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Receipt {
    /// The completion of the last request shows that the peer's device has everything.
    Completion,
    /// An empty RDMA Read must still be posted. The peer's device answers it only after all earlier requests.
    ReadDue,
    /// The peer accepts no RDMA Reads, so we must keep the queue pair until the peer closes.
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
