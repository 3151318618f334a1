//! How a route follows the other processes that hold its socket. `common::holders` says what each kind of them allows.

use super::change::Change;
use super::route::Route;
use crate::common::{Context, statistics};
use runtime::settings::settings;
use shared::reason::Reason;
use sys::tcp;

impl Route {
    /// Follows `Event::Fork`. `is_first` if the child is the first to share the socket.
    pub fn prepare_for_child(&mut self, cx: &mut Context, is_first: bool) {
        let has_own_lane = self.lane().is_some_and(|path| !path.is_passive());
        // The child must not take for idle a process that has the lane, or is inside a call.
        if has_own_lane || cx.kernel.sent().has_call_under_way() || cx.kernel.received().has_call_under_way() {
            cx.holders.note_use();
        }
        // A peer on this host looks remote until it has accepted the connection.
        let is_remote = |reason| reason == Reason::PeerNotLocal && cx.kernel.received().bytes() != 0;
        let may_get_lane = matches!(self, Self::Plain(backoff) if !is_remote(backoff.reason()));
        if is_first && may_get_lane && settings().transports.shm {
            cx.open_mailbox();
        }
    }
}

/// Tells the forked holders that this process uses the socket. `join_lane` must follow.
pub fn note_use(route: &mut Route, cx: &mut Context) {
    if cx.holders.note_use() {
        route.lane().into_iter().for_each(|path| path.forget_user());
    }
}

/// The change to a lane that another holder has got for the connection.
pub fn join_lane(cx: &mut Context) -> Option<Change> {
    // If we cannot map it, the owner recalls when it sees the demotion, or when its reader stands still.
    Some(cx.fetch_segment()?.map_or(Change::Demote(Reason::NoResources), Change::Join))
}

/// Learns what the forked holders have done, and returns the change that this calls for.
pub fn catch_up(route: &mut Route, cx: &mut Context) -> Option<Change> {
    // The holders of a connection on RDMA share their whole reading state, and load it in each call.
    route.lane().into_iter().for_each(|path| path.catch_up_with_holders());
    cx.holders.follow_programs();
    if cx.holders.has_foreign_epoll_edit() {
        cx.watchers.keep_input_in_kernel();
    }
    cx.holders.pinned_by_any().filter(|_| route.pinned().is_none()).map(Change::Demote)
}

/// The last forked holder has gone.
pub fn end_sharing(route: &mut Route, cx: &mut Context) {
    // After a FIN the kernel cannot tell the counts, so a lane that nobody has disturbed keeps its own. A forked holder
    // pauses the lane before any use, and the counts are taken from the kernel again when it resumes.
    let is_undisturbed = matches!(route, Route::Shm(_))
        && !route.is_passive()
        && (!cx.holders.may_explain_counts() || (!cx.holders.has_outsiders() && route.is_steady()));
    cx.end_sharing();
    if route.pinned().is_some() {
        cx.kernel.distrust_counts();
    } else if !is_undisturbed || tcp::is_established(cx.fd()) {
        cx.reload_counts();
    }
    statistics::share_after_fork();
    cx.publish(route.report(cx));
}

/// Counts a call beside outsiders. Returns whether they have just gone, so that the connection can be fast again.
#[cold]
pub fn have_outsiders_gone(route: &mut Route, cx: &mut Context) -> bool {
    let have_gone = route.pinned().is_none() && cx.review_outsiders();
    if have_gone {
        // The lane starts again from the kernel's counts.
        route.lane().into_iter().for_each(|path| path.pause(cx));
        cx.reload_settings();
        cx.reload_counts();
    }
    have_gone
}
