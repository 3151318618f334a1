//! The shared-memory lane that runs beside a TCP connection within one host.

mod bell;
mod channel;
pub mod doorbell;
mod folder;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod lane;
mod layout;
pub mod mailbox;
mod meeting;
#[cfg(all(test, loom))]
mod model;
mod passing;
pub mod peer;
mod recall;
pub mod rendezvous;
mod ring;
mod segment;
pub mod share;
#[cfg(all(test, not(loom)))]
mod tests;

pub use bell::{BellAddress, PLACES};
pub use lane::{KernelStatus, Lane, Nap, ReaderProgress, Recalled, Snapshot, WriteError};
pub use layout::RING_BYTES;
pub use recall::{KernelWriter, Positions, Recall};
pub use ring::{Corrupt, PIECE_BYTES, Unread};
pub use segment::{Segment, has_segments};
