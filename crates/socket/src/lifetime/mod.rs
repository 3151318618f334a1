//! Follows a socket through its descriptors, and through fork, exec and exit. All of it runs inside critical sections.

mod give_up;
mod handover;
mod numbers;
pub(crate) mod process;
pub(crate) mod programs;
mod standing;

pub(crate) use give_up::{give_up, shed_descriptors};
pub use handover::demote;
pub(crate) use handover::hand_over;
pub use numbers::forget;
pub(crate) use numbers::{closing, duplicated, track, track_datagram};
pub(crate) use standing::{are_tables_split, may_have_rdma_left, set_general_reason};
pub use standing::{has_given_up, is_retired};
