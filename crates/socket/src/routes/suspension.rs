//! A return to TCP that lasts only as long as its cause, such as an option or a subprocess.
//!
//! The caller records the cause first, which keeps the lane from resuming. A connection on RDMA cannot be suspended. For a
//! subprocess it first becomes plain again, and an option demotes it for good.

use super::change::Change;
use super::connection::Connection;
use super::route::Route;
use super::shm::ShmPath;
use crate::common::Context;
use sys::process;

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
    /// Comes before `leave_rdma`, for all sockets, so that the waits for their peers overlap.
    pub fn prepare_leaving_rdma(&mut self, cx: &Context) {
        if let Route::Rdma(path) = self.route()
            && !path.is_orphaned()
        {
            path.prepare_lending(cx);
        }
    }

    /// Makes the route plain if it is RDMA's, unless bytes or a header of the link's are left.
    pub fn leave_rdma(&mut self, cx: &mut Context) {
        // A vfork child cannot end its parent's use of the waker.
        let may_leave = process::owns_memory() && !self.route().is_orphaned();
        let (Route::Dialling(path) | Route::Rdma(path)) = self.route() else { return };
        if may_leave && path.leave_for_a_while(cx) {
            self.refresh(cx);
            // A new search begins from the kernel's counts, so it would forget such a reader.
            if matches!(self.route(), Route::Dialling(path) if !path.has_had_unseen_reader(cx)) {
                self.change_route(cx, Change::BackOff);
            }
        }
    }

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
