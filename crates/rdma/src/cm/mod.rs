//! Sets connections up through the RDMA connection manager.

mod address;
mod destinations;
mod handshake;
mod ids;
mod manager;
mod pool;
mod private_data;
mod quota;
mod request;
mod resources;

pub use address::{in_family_of, source_for, unmapped, wildcard_in_family_of};
pub use destinations::{Destinations, KNOWN_HOST_LIMIT};
pub use handshake::Outcome;
pub use manager::Manager;
pub use quota::Quotas;
