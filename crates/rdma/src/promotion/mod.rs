//! Moves the bytes of a live TCP connection to an RDMA stream and back. `docs/promotion.md` is the
//! specification.
//!
//! [`Session`] is one end. It reads no clock and reaches both channels only through [`Tcp`] and
//! [`Link`], so `model` explores the very code that runs. `attempt` makes the real links.

mod attempt;
mod budget;
#[cfg(any(test, feature = "fuzz"))]
mod channels;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod handshake;
mod inbound;
#[cfg(test)]
mod model;
mod outbound;
mod session;
mod wire;

pub use attempt::{Denial, LinkAttempt, QueueLink};
pub use budget::RING;
pub use handshake::{Handshake, Role, Secrets};
pub use inbound::{Inbound, Leftover, NextInput};
pub use session::Session;

use super::connection::Health;
use sys::Result;
use sys::buffer::{Sink, Source};

/// The start of what TCP has received.
pub struct Glimpse {
    pub len: usize,
    /// Nothing more will arrive.
    pub has_ended: bool,
}

/// The receiving side of the TCP socket. No call blocks.
pub trait TcpInput {
    /// Leaves the bytes, and any error, where they are.
    fn peek(&mut self, bytes: &mut [u8]) -> Glimpse;
    fn read(&mut self, sink: &mut Sink) -> Result<usize>;
    /// Whether the last look found nothing, and nobody has been told of an arrival since.
    fn was_empty(&self) -> bool {
        false
    }
    /// Whether a read that has bytes already would go on.
    fn has_more(&mut self) -> bool {
        self.peek(&mut [0]).len != 0
    }
    /// Resets the connection and drops what is unread.
    fn abort(&mut self);
}

pub trait Tcp: TcpInput {
    /// The next write starts a new segment.
    fn write(&mut self, source: &mut Source) -> Result<usize>;
    /// Writes all of these bytes, or else the connection is lost.
    fn write_whole(&mut self, bytes: &[u8]);
    fn is_writable(&mut self) -> bool;
    /// Bytes that the peer's kernel has not acknowledged.
    fn unacknowledged(&mut self) -> u64;
}

/// The RDMA stream. No call waits for the peer.
pub trait Link {
    fn health(&mut self) -> Health;
    fn send(&mut self, source: &mut Source) -> usize;
    /// Sends a signal that is no part of the stream and arrives before any later byte, if it can now.
    fn mark(&mut self) -> bool;
    fn receive(&mut self, sink: &mut Sink, peek: bool) -> usize;
    fn copy_undelivered(&mut self) -> Vec<u8>;
    /// Stops both directions. All that the peer takes for delivered is readable afterwards.
    fn sever(&mut self);
}
