//! A return to TCP that lasts only as long as its cause, such as an option or a subprocess.
//!
//! The caller records the cause first, which keeps the lane from resuming. A connection on RDMA cannot be suspended, and
//! is handed over for good instead.

use super::connection::Connection;
use super::route::Route;
use super::shm::ShmPath;
use crate::common::Context;

impl Route {
    /// `Some` if the route can be suspended, with its lane if it has one.
    fn suspendable(&mut self) -> Option<Option<&mut ShmPath>> {
        match self {
            Self::Plain(_) | Self::Rendezvous(_) => Some(None),
            Self::Shm(path) | Self::Paused(path) => Some(Some(path)),
            Self::DrainingRing(..) | Self::Dialling(_) | Self::Rdma(_) | Self::DrainingLink(..) | Self::Pinned(_) => {
                None
            }
        }
    }
}

impl Connection {
    pub fn can_suspend(&mut self, cx: &Context) -> bool {
        // A socket that may yet become a direct rsocket must know the reason against that.
        cx.preferences.rdma().is_none() && self.route_as_it_is().suspendable().is_some()
    }

    /// Pauses the lane, and asks the peer for a recall.
    pub fn begin_suspension(&mut self, cx: &mut Context) {
        self.call(cx, |route, cx| route.suspendable().flatten().into_iter().for_each(|path| path.suspend(cx)));
        self.refresh(cx);
        cx.publish(self.route().report(cx));
    }

    /// Waits for that recall, and returns whether the kernel now has all that is left of both directions.
    pub fn finish_suspension(&mut self, cx: &mut Context) -> bool {
        self.call(cx, |route, cx| route.suspendable().is_some_and(|path| path.is_none_or(|path| path.settle(cx))))
    }

    /// Follows that if the kernel alone must serve this program's reads.
    pub fn leave_reads_to_kernel(&mut self) {
        self.route_as_it_is().lane().into_iter().for_each(ShmPath::forget_in_flight);
    }
}
