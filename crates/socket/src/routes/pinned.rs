//! The route of a connection that is on kernel TCP for good, with nothing of ours left in it.

use crate::interface::{Path, RouteReport};
use shared::reason::Reason;

pub struct Pinned {
    reason: Reason,
    /// Bytes sent and received on shared memory and on RDMA before. Boxed, since most connections have none.
    carried: Option<Box<[[u64; 2]; 2]>>,
}

impl Pinned {
    pub fn new(reason: Reason) -> Self {
        Self { reason, carried: None }
    }

    /// `last` is the report of the route that the connection is leaving.
    pub fn after(last: RouteReport, reason: Reason) -> Self {
        let carried = [last.shm, last.rdma];
        Self { reason, carried: (carried != [[0; 2]; 2]).then(|| Box::new(carried)) }
    }

    pub fn reason(&self) -> Reason {
        self.reason
    }

    pub fn report(&self) -> RouteReport {
        let [shm, rdma] = self.carried.as_deref().copied().unwrap_or_default();
        RouteReport { path: Path::Tcp(self.reason), shm, rdma, publishes_own_path: false }
    }
}
