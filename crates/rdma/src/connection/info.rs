//! The addresses and options of a connection.

use std::net::SocketAddr;

use crate::Options;

/// These need no lock and no device, so a forked child can still answer `getsockname` and `getsockopt`.
#[derive(Clone)]
pub struct ConnectionInfo {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub options: Options,
}
