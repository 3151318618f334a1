//! The shared-memory lane that runs beside a TCP connection within one host.

mod caller;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod lane;
mod layout;
#[cfg(all(test, loom))]
mod model;
pub mod rendezvous;
mod ring;
mod segment;
#[cfg(all(test, not(loom)))]
mod tests;

pub use lane::{KernelStatus, Lane, ReaderProgress, Snapshot, WriteError};
pub use ring::RECORD_BYTES;
pub use segment::Segment;
