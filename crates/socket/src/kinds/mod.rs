//! What a socket can be: a TCP connection, a listener, a direct rsocket or a datagram rsocket.
//!
//! `kind` has the type, and its answers to the calls that all kinds share. The other `impl Kind` blocks hold what
//! `connect`, `listen`, the options and the rsocket extensions do to each kind. Nothing here blocks.

mod connect;
mod datagram;
mod direct;
mod extensions;
mod kind;
mod lifetime;
mod listen;
mod listener;
mod options;
mod passing;

pub use connect::{ConnectStep, Destination};
pub use kind::Kind;
pub use listen::Inherited;
pub use listener::AcceptStep;
