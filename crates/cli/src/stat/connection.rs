//! One row of the listing.

use shared::reason::Reason;
use std::time::Instant;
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

    /// The reason's code, which is empty on a fast path.
    pub fn code(self) -> &'static str {
        self.reason().map_or("", |(code, _)| code)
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

/// Sent and received, on each of `PATH_NAMES`.
#[derive(Clone, Copy, Default)]
pub struct Bytes(pub [[u64; 2]; 3]);

impl Bytes {
    fn combine(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self([0, 1, 2].map(|path| [0, 1].map(|way| combine(self.0[path][way], other.0[path][way]))))
    }

    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    /// If the total has fallen, the earlier counts were those of another socket.
    pub fn since(self, earlier: Self) -> Self {
        if self.total() < earlier.total() { self } else { self.combine(earlier, u64::saturating_sub) }
    }

    pub fn total(self) -> u64 {
        self.0.into_iter().flatten().fold(0, u64::saturating_add)
    }

    pub fn fast_share(self) -> Option<f64> {
        Rates::of(self, 1.0).fast_share()
    }
}

/// In bytes a second.
#[derive(Clone, Copy, Default)]
pub struct Rates {
    pub sent: f64,
    pub received: f64,
    on_tcp: f64,
}

impl Rates {
    pub fn of(bytes: Bytes, seconds: f64) -> Self {
        let [tcp, shm, rdma] = bytes.0.map(|pair| pair.map(|count| count as f64 / seconds));
        Self { sent: tcp[0] + shm[0] + rdma[0], received: tcp[1] + shm[1] + rdma[1], on_tcp: tcp[0] + tcp[1] }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            sent: self.sent + other.sent,
            received: self.received + other.received,
            on_tcp: self.on_tcp + other.on_tcp,
        }
    }

    pub fn total(self) -> f64 {
        self.sent + self.received
    }

    /// `None` if nothing has moved. It is rounded, because sums in different orders differ in their last bits.
    pub fn fast_share(self) -> Option<f64> {
        (self.total() > 0.0).then(|| ((1.0 - self.on_tcp / self.total()).abs() * 1e6).round() / 1e6)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub bytes: Bytes,
    pub sleeps: u64,
    pub gate_wakeups: u64,
}

pub struct Connection {
    pub pid: i32,
    /// The process's name. The process can set it to anything, so escape it before printing.
    pub process: String,
    pub container: Option<String>,
    pub fd: u32,
    pub inode: u64,
    /// The network namespace in which the addresses hold.
    pub network: Option<u64>,
    pub addresses: Addresses,
    pub server_port: u16,
    pub path: Path,
    /// It is an rsocket with no TCP connection beneath it.
    pub is_direct: bool,
    /// `None` if the process has no record of the socket.
    pub counts: Option<Counts>,
    pub read_at: Instant,
    /// `None` until the counts have been compared with earlier ones.
    pub rates: Option<Rates>,
}
