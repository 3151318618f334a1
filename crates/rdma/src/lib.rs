//! Direct rsockets: streams on RDMA that speak rdma-core's rsocket protocol.
//!
//! No call here blocks. From the top: `promotion` puts a stream beside a TCP connection; [`Stream`] and
//! [`Listener`] are the handles; `connection` gives them TCP's behaviour, together with `cm`, which sets
//! connections up, and `service`, the background thread; `transport` moves bytes on a queue pair; and
//! `protocol` decides what may be sent.

mod cm;
mod connection;
mod datagram;
mod host;
mod listener;
mod options;
pub mod promotion;
mod protocol;
mod service;
#[cfg(any(test, feature = "sim"))]
pub mod sim;
mod stream;
#[cfg(test)]
mod tests;
mod transport;
pub mod verbs;

pub use cm::is_iwarp;
pub use connection::{Observer, Probing, Readiness, Status};
pub use datagram::{Arrival, Datagrams, Way};
pub use host::{finish, forget_after_fork, has_device};
pub use listener::Listener;
pub use options::Options;
#[cfg(feature = "fuzz")]
pub use protocol::fuzz;
pub use service::freeze;
pub use stream::Stream;
