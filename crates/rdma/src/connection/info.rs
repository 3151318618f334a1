//! The addresses and options of a connection.

use std::net::SocketAddr;

use crate::Options;

/// What a connection can tell about itself, even in a forked child.
#[derive(Clone)]
pub struct ConnectionInfo {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub options: Options,
}
