//! The ways that the bytes of a TCP connection can take.
//!
//! `route` lists the routes and the calls that each must answer. `connection` moves a connection from one route to
//! another. Only this folder knows which route a connection is on.

mod backoff;
mod change;
mod company;
mod connection;
pub mod exclusion;
mod locating;
mod peer_search;
mod pinned;
mod plain;
mod rdma;
mod recall;
mod route;
pub mod service_thread;
mod services;
mod shm;
mod stand_in;
mod suspension;
#[cfg(test)]
#[cfg(not(loom))]
mod tests;

pub use backoff::Backoff;
pub use connection::Connection;
pub use rdma::may_have_links;
pub use recall::check_every_call;
pub use shm::note_kernel_events;

/// Whether any connection holds descriptors for shared memory that it can do without. It takes no lock.
pub fn has_spare_descriptors() -> bool {
    ::shm::rendezvous::has_listeners() || ::shm::peer::has_peers() || ::shm::mailbox::has_mailboxes()
}
