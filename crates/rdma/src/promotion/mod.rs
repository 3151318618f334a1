//! Moves the bytes of a live TCP connection to an RDMA stream and back. `docs/promotion.md` is the
//! specification.
//!
//! [`Session`] is one end. It reads no clock, and reaches TCP and RDMA only through the traits [`Tcp`] and [`Link`], so
//! the tests in `model` run the same code as real connections. `attempt` makes the real links.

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

/// The result of `TcpInput::peek`.
pub struct Peeked {
    pub len: usize,
    /// Nothing more will arrive.
    pub has_ended: bool,
}

/// The receiving side of the TCP socket. No call blocks.
pub trait TcpInput {
    /// Copies the first unread bytes. It consumes neither them nor a pending socket error.
    fn peek(&mut self, bytes: &mut [u8]) -> Peeked;
    fn read(&mut self, sink: &mut Sink) -> Result<usize>;
    /// Whether the socket was empty at the last read, and no wait has reported it readable since. The reader may then
    /// skip a system call.
    fn was_empty(&self) -> bool {
        false
    }
    /// Whether a `recv` that has already copied some bytes would continue with more.
    fn has_more(&mut self) -> bool {
        self.peek(&mut [0]).len != 0
    }
    /// Resets the connection and drops what is unread.
    fn abort(&mut self);
}

pub trait Tcp: TcpInput {
    /// Writes as much as fits, and ends the TCP segment there, so that a header written next starts its own.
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
    /// Sends a mark: a message that carries no bytes and that the peer counts. It arrives before any byte sent later.
    /// Returns false if it cannot be posted now.
    fn mark(&mut self) -> bool;
    fn receive(&mut self, sink: &mut Sink, peek: bool) -> usize;
    fn copy_undelivered(&mut self) -> Vec<u8>;
    /// Stops both directions. Every byte that the peer's device has seen acknowledged stays readable here.
    fn sever(&mut self);
}
