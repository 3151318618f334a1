//! io_uring. Each request is read before the kernel takes it, so that only a socket which goes through a ring returns to
//! TCP. Where that cannot be done, the whole process does.

mod epoll_requests;
mod queue;
mod set_up;
mod submission;

pub use queue::{LiburingRing, SubmissionQueue};
pub use set_up::{give_up, note_set_up, note_set_up_by_liburing};
pub use submission::{enter, registering, submit};
