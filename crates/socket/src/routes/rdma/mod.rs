//! A TCP connection that is promoted to RDMA, or is trying to be.
//!
//! Three routes hold an [`RdmaPath`]. On `Dialling` the kernel serves every call. On `Rdma` and `DrainingLink` the
//! connection is *engaged*: the tail of its stream may be on a link, so calls go through the promotion protocol, and
//! waits sleep on a waker in place of the socket. `docs/promotion.md` describes that protocol.
//!
//! Locks are taken in this order: the socket's, `Promoted`'s, those of the `rdma` crate, the service thread's.

mod deferral;
mod delivery;
mod discovery;
mod pacing;
mod path;
mod promoted;
mod redial;
mod shared_inbound;
mod tcp_channel;
mod timers;
mod waker;

pub use discovery::{may_find_link, may_have_links};
pub use path::RdmaPath;
