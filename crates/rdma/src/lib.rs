//! Direct rsockets: streams on RDMA that speak rdma-core's rsocket protocol.
//!
//! No call here blocks. Each module uses only those that follow it:
//!
//! - `promotion` puts a stream beside a TCP connection.
//! - [`Listener`], [`Stream`] and [`Datagrams`] are the application's handles.
//! - `host` is the state of the process, and starts `service`, the background thread.
//! - `cm` sets connections up. It enters them into the thread's `registry`, and into a listener's `accept_queue`.
//! - `connection` gives a stream TCP's behaviour, and asks for the thread's help through the `scheduler`.
//! - `transport` moves bytes on a queue pair, and `protocol` decides what may be sent.
//! - [`verbs`] wraps libibverbs and the kernel's connection manager.

mod accept_queue;
mod cm;
mod connection;
mod datagram;
mod host;
mod listener;
mod observer;
mod options;
pub mod promotion;
mod protocol;
mod registry;
mod scheduler;
mod service;
#[cfg(any(test, feature = "sim"))]
pub mod sim;
mod stream;
#[cfg(test)]
mod tests;
mod transport;
pub mod verbs;

pub use connection::{RdmaReadiness, Status};
pub use datagram::{Arrival, DatagramPath, Datagrams};
pub use host::{deliver, finish, forget_after_fork, has_device, is_iwarp, stop_if_unused, thread_count};
pub use listener::Listener;
pub use observer::Observer;
pub use options::{KeepaliveTimes, Options};
#[cfg(feature = "fuzz")]
pub use protocol::fuzz;
pub use service::freeze;
pub use stream::Stream;
