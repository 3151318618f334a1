//! One row of the listing.

use shared::reason::Reason;
use sys::tcp::Addresses;

#[derive(Clone, Copy, PartialEq)]
pub enum Path {
    Shm,
    Rdma,
    /// The reason is `None` if the library is newer than the tool and gives one that the tool does not know.
    Tcp(Option<Reason>),
    /// The process has a fast path, but does not say for which sockets.
    Unknown,
}

impl Path {
    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Rdma => "rdma",
            Self::Tcp(_) => "tcp",
            Self::Unknown => "unknown",
        }
    }

    /// The reason's code and its explanation, for a connection that is not known to be on a fast path.
    pub fn reason(self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::Shm | Self::Rdma => None,
            Self::Tcp(Some(reason)) => Some((reason.code(), reason.words())),
            Self::Tcp(None) => Some(("unknown", "The library gives a reason that this older tool does not know.")),
            Self::Unknown => Self::Tcp(Some(Reason::NoStatistics)).reason(),
        }
    }
}

pub const PATH_NAMES: [&str; 3] = ["tcp", "shm", "rdma"];

#[derive(Clone, Copy, Default)]
pub struct Counts {
    /// Sent and received, on each of `PATH_NAMES`.
    pub bytes: [[u64; 2]; 3],
    pub sleeps: u64,
    pub gate_wakeups: u64,
}

pub struct Connection {
    pub pid: i32,
    /// The process's name. The process can set it to anything, so escape it before printing.
    pub process: String,
    pub fd: u32,
    pub inode: u64,
    pub addresses: Addresses,
    pub path: Path,
    /// `None` if the process has no record of the socket.
    pub counts: Option<Counts>,
}
