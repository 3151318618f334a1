//! The ways that the bytes of a TCP connection can take.
//!
//! `route` lists the routes and the calls that each must answer. `connection` moves a connection from one route to
//! another. Only this folder knows which route a connection is on.

mod backoff;
mod change;
mod connection;
pub mod exclusion;
mod peer_search;
mod pinned;
mod plain;
mod rdma;
mod relay;
mod route;
pub mod service_thread;
mod shm;
mod stand_in;
#[cfg(test)]
#[cfg(not(loom))]
mod tests;

pub use backoff::Backoff;
pub use connection::Connection;
pub use shm::{check_every_call, note_kernel_events};

/// Whether any connection of the process holds a descriptor only to look for its peer. It takes no lock.
pub use ::shm::rendezvous::has_listeners as has_search_descriptors;
