//! Direct rsockets: streams on RDMA that speak rdma-core's rsocket protocol.
//!
//! No call here blocks. From the top: [`Stream`] and [`Listener`]; `connection`, which gives them TCP's
//! behaviour; `service`, the one background thread; `cm`, which sets connections up; `transport`, which
//! moves bytes on a queue pair; and `protocol`, which decides what may be sent. `promotion` puts such a
//! stream beside a TCP connection.

mod cm;
mod connection;
mod datagram;
mod host;
mod listener;
mod options;
pub mod promotion;
mod protocol;
mod service;
#[cfg(test)]
pub mod sim;
mod stream;
#[cfg(test)]
mod tests;
mod transport;

pub use cm::is_iwarp;
pub use connection::{Observer, Probing, Readiness, Status};
pub use datagram::{Arrival, Datagrams, Way};
pub use host::{finish, forget_after_fork, has_device};
pub use listener::Listener;
pub use options::Options;
#[cfg(any(fuzzing, all(test, not(loom))))]
pub use protocol::fuzz;
pub use service::freeze;
pub use stream::Stream;
