//! The route of a connection that is on kernel TCP for good, with nothing of ours left in it.

use super::recall::{LONGEST_WAIT_FOR_OTHERS, lock_out_other_holders};
use crate::interface::{Path, RouteReport};
use shared::reason::Reason;
use sys::Fd;

pub struct Pinned {
    reason: Reason,
    /// The parent of this process has a link, and must learn of our first write before that happens.
    is_orphan: bool,
    /// Bytes sent and received on shared memory and on RDMA before. Boxed, since most connections have none.
    carried: Option<Box<[[u64; 2]; 2]>>,
}

impl Pinned {
    pub fn new(reason: Reason) -> Self {
        Self { reason, is_orphan: false, carried: None }
    }

    /// See `RdmaPath::is_orphaned`.
    pub fn orphan() -> Self {
        Self { is_orphan: true, ..Self::new(Reason::UnseenIo) }
    }

    #[inline(always)]
    pub fn is_orphan(&self) -> bool {
        self.is_orphan
    }

    /// An orphan keeps the lock, so that its parent no longer recalls.
    #[inline(always)]
    pub fn prepare_send(&mut self, fd: Fd) {
        if self.is_orphan {
            self.is_orphan = false;
            lock_out_other_holders(fd, LONGEST_WAIT_FOR_OTHERS);
        }
    }

    /// `last` is the report of the route that the connection is leaving.
    pub fn after(last: RouteReport, reason: Reason) -> Self {
        let carried = [last.shm, last.rdma];
        Self { reason, is_orphan: false, carried: (carried != [[0; 2]; 2]).then(|| Box::new(carried)) }
    }

    pub fn reason(&self) -> Reason {
        self.reason
    }

    pub fn report(&self) -> RouteReport {
        let [shm, rdma] = self.carried.as_deref().copied().unwrap_or_default();
        RouteReport { path: Path::Tcp(self.reason), shm, rdma, publishes_own_path: false }
    }
}
