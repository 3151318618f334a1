//! What a socket tells about itself, for `rsrs_socket_info`, the log and the statistics.

use runtime::published;
use shared::reason::Reason;
use std::fmt;

/// Where a socket's bytes travel, as users see it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Path {
    Tcp(Reason),
    Shm,
    Rdma,
}

impl Path {
    /// Puts the switch before any other reason for TCP. The statistics go without, since the tool reads the switch itself.
    pub fn or_switched_off(self) -> Self {
        match self {
            Self::Tcp(_) if published::is_switched_off() => Self::Tcp(Reason::SwitchedOff),
            path => path,
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp(reason) => write!(formatter, "path=tcp reason={}", reason.code()),
            Self::Shm => formatter.write_str("path=shm"),
            Self::Rdma => formatter.write_str("path=rdma"),
        }
    }
}

/// A route's part of a [`Report`]. Pairs of counts are of bytes sent and received.
#[derive(Clone, Copy)]
pub struct RouteReport {
    pub path: Path,
    pub shm: [u64; 2],
    pub rdma: [u64; 2],
    /// The path can change between the program's calls, so the route keeps it up to date in the statistics itself.
    pub publishes_own_path: bool,
}

impl RouteReport {
    /// For a socket that has used no fast path.
    pub fn on_tcp(reason: Reason) -> Self {
        Self { path: Path::Tcp(reason), shm: [0; 2], rdma: [0; 2], publishes_own_path: false }
    }
}

/// Pairs of counts are of bytes sent and received.
pub struct Report {
    pub path: Path,
    pub tcp: [u64; 2],
    pub shm: [u64; 2],
    pub rdma: [u64; 2],
    pub sleeps: u64,
    pub gate_wakeups: u64,
}
