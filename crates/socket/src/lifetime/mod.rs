//! Follows a socket through its descriptors, and through fork, exec and exit.

mod descriptors;
mod handover;
pub mod process;
mod relay;
mod starvation;

pub use descriptors::{Heritage, closing, duplicated, forget, track};
pub use handover::{demote, give_up, hand_over, is_retired, may_have_rdma_left};
pub use starvation::{end_meetings, give_up_links};
