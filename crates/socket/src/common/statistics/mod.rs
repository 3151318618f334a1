//! Publishes each socket's path and counts for `rsrs stat`, by plain stores into shared memory.

mod record;
mod segments;

pub use record::Record;
pub use segments::{freeze, give_back, publish_general_reason, reset_in_child, retire, share_after_fork, take_record};
