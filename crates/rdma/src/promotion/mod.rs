//! Moves the bytes of a live TCP connection to an RDMA stream and back. `docs/promotion.md` is the
//! specification.
//!
//! [`Session`] is one end. It reads no clock, and reaches TCP and RDMA only through the traits [`Tcp`] and [`Link`], so
//! the tests in `model` run the same code as real connections. `attempt` makes the real links.

mod attempt;
pub(crate) mod budget;
mod challenge;
#[cfg(any(test, feature = "fuzz"))]
mod channels;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod handshake;
mod inbound;
mod input;
#[cfg(test)]
mod model;
mod outbound;
mod responder;
mod session;
mod sizing;
mod wire;

pub use attempt::{Denial, LinkAttempt, LinkWish, QueueLink};
pub use challenge::Challenge;
pub use handshake::{Handshake, Role, Secrets};
pub use inbound::{Inbound, NextInput};
pub use outbound::{RunNews, Sending};
pub use session::Session;
pub use sizing::{Flow, Sizing};

pub use crate::transport::{MOST_DOUBLINGS, Window, send_ring_size};

use super::connection::Health;
use sys::buffer::{Sink, Source};
use sys::{Errno, Result};
use wire::Note;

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
    fn unread(&mut self) -> u64;
    /// How many bytes have been read from the socket by anybody, given that we have `counted` this many.
    fn position(&mut self, counted: u64) -> u64;
    /// Whether a `recv` that has already copied some bytes would continue with more.
    fn has_more(&mut self) -> bool {
        self.unread() != 0
    }
    fn take_error(&mut self) -> Option<Errno>;
    /// Resets the connection and drops what is unread.
    fn abort(&mut self);
}

pub trait Tcp: TcpInput {
    /// Writes as much as fits.
    fn write(&mut self, source: &mut Source) -> Result<usize>;
    /// Writes all of these bytes, or else the connection is lost.
    fn write_whole(&mut self, bytes: &[u8]);
    /// How many of `wanted` bytes `write_whole` is sure to take, once the peer has read all earlier ones.
    fn room_for(&mut self, wanted: usize) -> usize {
        wanted
    }
    fn is_writable(&mut self) -> bool;
    /// Keeps other holders from writing until this call of the session's has ended. Returns false if one of them writes.
    fn lock_out_others(&mut self) -> bool {
        true
    }
    /// How many bytes have been written to the socket by anybody, given that we have `counted` this many. `None` if it takes no
    /// more, or is out of our reach.
    fn written(&mut self, counted: u64) -> Option<u64>;
}

/// The RDMA stream. No call waits for the peer.
pub trait Link {
    fn health(&mut self) -> Health;
    fn send(&mut self, source: &mut Source) -> usize;
    fn receive(&mut self, sink: &mut Sink, peek: bool) -> usize;
    /// Notes arrive in their order, however many bytes are unread.
    fn send_note(&mut self, note: Note);
    fn take_note(&mut self) -> Option<u64>;
    /// The last `length` bytes that `send` has taken. Of those that the peer has read, the oldest may be missing.
    fn copy_last_sent(&mut self, length: usize) -> Vec<u8>;
    /// Stops both directions. Every byte and note that the peer's device has seen acknowledged stays readable here.
    fn sever(&mut self);
}

/// The peer has broken the protocol, or the link cannot be trusted.
pub(super) struct Failed;
