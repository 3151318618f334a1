//! Follows a socket through its descriptors, and through fork, exec and exit.

mod descriptors;
mod handover;
pub mod process;
mod relay;

pub use descriptors::{Heritage, closing, duplicated, end_meetings, forget, give_up_links, track};
pub use handover::{demote, give_up, hand_over, is_retired, may_have_rdma_left};
