//! A TCP connection: its route, and the one function that changes it.

use super::backoff::Backoff;
use super::change::Change;
use super::company;
use super::peer_search::PeerSearch;
use super::pinned::Pinned;
use super::rdma::RdmaPath;
use super::route::Route;
use super::shm::ShmPath;
use crate::common::Context;
use crate::interface::{CallState, Event, KernelCall, Path, Purpose, Read, Step, Write};
use libc::{MSG_FASTOPEN, MSG_OOB};
use runtime::published;
use shared::reason::Reason;
use sys::{process, tcp};

/// A TCP socket that is not listening. It need not be connected yet.
pub struct Connection {
    route: Route,
}

impl Connection {
    /// With a reason, the connection is on TCP for good from the start.
    pub fn new(pinned: Option<Reason>) -> Self {
        Self { route: pinned.map_or_else(|| Route::Plain(Backoff::new()), |reason| Route::Pinned(Pinned::new(reason))) }
    }

    /// For questions, which change nothing.
    #[inline(always)]
    pub fn route(&self) -> &Route {
        &self.route
    }

    /// For the calls that neither need a fresh view of the peer nor ask for a demotion.
    #[inline(always)]
    pub fn route_as_it_is(&mut self) -> &mut Route {
        &mut self.route
    }

    /// Brings the route up to date, makes a call on it, and carries out a demotion that the call has asked for.
    #[inline(always)]
    pub fn call<R>(&mut self, cx: &mut Context, call: impl FnOnce(&mut Route, &mut Context) -> R) -> R {
        self.refresh(cx);
        let result = call(&mut self.route, cx);
        self.carry_out_demotion(cx);
        result
    }

    /// The only function that changes the route. It logs and publishes the change. A route that must wake sleepers for
    /// it has done so already, and they cannot look at the socket before our caller has released its lock.
    #[cold]
    pub(super) fn change_route(&mut self, cx: &mut Context, change: Change) {
        // Another holder may have a lane, which must be recalled like our own.
        if matches!(change, Change::Demote(_)) && cx.holders.has_mailbox() {
            company::note_use(&mut self.route, cx);
            self.join_lane(cx);
            cx.close_mailbox();
        }
        let old = std::mem::replace(&mut self.route, Route::Pinned(Pinned::new(Reason::Closing)));
        let was_on_shm = matches!(old, Route::Shm(_));
        if let Change::Demote(reason) = change {
            cx.holders.pin(old.pinned().unwrap_or(reason));
        }
        self.route = match (old, change) {
            (Route::Plain(backoff), Change::Search(rendezvous)) => {
                Route::Rendezvous(Box::new(PeerSearch::new(cx, backoff, rendezvous)))
            }
            (Route::Rendezvous(search), Change::BackOff) => Route::Plain(search.backoff()),
            (Route::Rendezvous(mut search), Change::Met(meeting)) => {
                cx.read_status_flags();
                cx.share_segment(&meeting);
                let bet = search.note_meeting(cx);
                Route::Paused(Box::new(ShmPath::new(cx, meeting.segment, meeting.peer, bet)))
            }
            (Route::Plain(_) | Route::Rendezvous(_), Change::Join(segment)) => {
                let mut path = Box::new(ShmPath::new(cx, segment, None, None));
                path.forget_user();
                Route::Paused(path)
            }
            (Route::Paused(path), Change::Renew) => {
                cx.kernel.set_on_earlier_lanes(path.report(Path::Shm).shm);
                let mut backoff = Backoff::new();
                backoff.set_reason(Reason::PeerOnTcp);
                drop(path);
                cx.reload_counts();
                Route::Plain(backoff)
            }
            (Route::Paused(path), Change::Resume) => Route::Shm(path),
            (Route::Shm(path), Change::Pause) => Route::Paused(path),

            (Route::Plain(backoff), Change::Dial(addresses)) => {
                cx.read_status_flags();
                Route::Dialling(Box::new(RdmaPath::new(cx, backoff, addresses)))
            }
            (Route::Dialling(path), Change::BackOff) => {
                let report = path.retire(cx);
                cx.kernel.set_on_earlier_links(report.rdma);
                // The kernel's counts have headers and recalled bytes in them.
                cx.reload_counts();
                Route::Plain(Backoff::new())
            }
            (Route::Dialling(path), Change::Engage) => Route::Rdma(path),
            (Route::Rdma(path), Change::Drained) => Route::Dialling(path),

            (route, Change::Abandon) => {
                std::mem::forget(route);
                Route::Pinned(Pinned::orphan())
            }

            (route @ (Route::Plain(_) | Route::Rendezvous(_)), Change::Demote(reason)) => {
                Route::Pinned(Pinned::after(route.report(cx), reason))
            }
            (Route::Shm(mut path) | Route::Paused(mut path), Change::Demote(reason)) => {
                path.detach(cx);
                // The first reason stands.
                cx.take_demotion();
                match path.is_drained(cx) {
                    true => Route::Pinned(Pinned::after(path.report(Path::Shm), reason)),
                    false => Route::DrainingRing(path, reason),
                }
            }
            (Route::Dialling(path), Change::Demote(reason)) => {
                path.leave(cx, reason);
                Route::Pinned(Pinned::after(path.retire(cx), reason))
            }
            (Route::Rdma(path), Change::Demote(reason)) => {
                path.leave(cx, reason);
                Route::DrainingLink(path, reason)
            }
            (Route::DrainingRing(path, reason), Change::Drained) => {
                Route::Pinned(Pinned::after(path.report(Path::Shm), reason))
            }
            (Route::DrainingLink(path, reason), Change::Drained) => {
                Route::Pinned(Pinned::after(path.retire(cx), reason))
            }
            // A connection that a rule leaves out must not become an rsocket in fork mode either.
            (Route::Pinned(pinned), Change::Demote(Reason::Excluded)) if pinned.reason() == Reason::UpstreamFork => {
                Route::Pinned(Pinned::new(Reason::Excluded))
            }
            // A second demotion keeps the first one's reason.
            (route @ (Route::DrainingRing(..) | Route::DrainingLink(..) | Route::Pinned(_)), Change::Demote(_)) => {
                route
            }
            // These concern one route each, and leave any other as it is. A second link keeps the route `Rdma`.
            (
                route,
                Change::Search(_)
                | Change::BackOff
                | Change::Met(_)
                | Change::Join(_)
                | Change::Renew
                | Change::Resume
                | Change::Pause
                | Change::Dial(_)
                | Change::Engage
                | Change::Drained,
            ) => route,
        };
        let report = self.route.report(cx);
        // RDMA logs its changes of path itself, since they also happen between the program's calls.
        if was_on_shm != matches!(self.route, Route::Shm(_)) {
            let path = report.path.or_switched_off();
            match path {
                Path::Tcp(reason) => published::count_demotion(reason),
                Path::Shm | Path::Rdma => published::count_promotion_to_shm(),
            }
            cx.log_path(path);
        }
        cx.publish(report);
    }

    #[inline(always)]
    fn carry_out_demotion(&mut self, cx: &mut Context) {
        if let Some(reason) = cx.take_demotion() {
            self.change_route(cx, Change::Demote(reason));
        }
    }

    /// Catches up with the peer and with the other holders, before a use of the socket.
    #[inline(always)]
    pub fn refresh(&mut self, cx: &mut Context) {
        if !self.route.is_steady() || cx.holders.is_shared() {
            self.refresh_slowly(cx, true);
        }
    }

    /// Like `refresh`, for a caller that does not use the socket, and so must leave its lane to the owner.
    pub fn refresh_unless_passive(&mut self, cx: &mut Context) {
        let may_refresh = !self.route.is_passive() || (cx.holders.is_shared() && !cx.holders.has_others());
        if may_refresh && (!self.route.is_steady() || cx.holders.is_shared()) {
            self.refresh_slowly(cx, false);
        }
    }

    #[inline(never)]
    fn refresh_slowly(&mut self, cx: &mut Context, is_use: bool) {
        if self.route.is_orphaned() {
            return self.change_route(cx, Change::Abandon);
        }
        let was_passive = self.route.is_passive();
        if cx.holders.is_shared() {
            self.follow_forked_holders(cx, is_use);
        }
        let change = self.route.refresh(cx);
        self.carry_out_demotion(cx);
        if let Some(change) = change {
            self.change_route(cx, change);
        } else if was_passive {
            cx.publish(self.route.report(cx));
        }
    }

    /// Unless the call `is_use`, the other holders go on undisturbed.
    fn follow_forked_holders(&mut self, cx: &mut Context, is_use: bool) {
        // First, so that no other holder can change the share after we have read it for the last time.
        let is_sole = cx.holders.take_if_sole();
        if is_use && !is_sole {
            company::note_use(&mut self.route, cx);
        }
        if is_use || is_sole {
            self.join_lane(cx);
        }
        if let Some(change) = company::catch_up(&mut self.route, cx) {
            self.change_route(cx, change);
        }
        if is_sole {
            company::end_sharing(&mut self.route, cx);
        }
    }

    fn join_lane(&mut self, cx: &mut Context) {
        company::join_lane(cx).into_iter().for_each(|change| self.change_route(cx, change));
    }

    #[inline(always)]
    pub fn advance(&mut self, cx: &mut Context, interest: u32, purpose: Purpose) {
        self.refresh(cx);
        self.route.advance(cx, interest, purpose);
        self.carry_out_demotion(cx);
    }

    #[inline(always)]
    pub fn try_send(&mut self, cx: &mut Context, write: &mut Write) -> Step {
        if write.call.flags() & (MSG_OOB | MSG_FASTOPEN) != 0 {
            self.prepare_unusual_send(cx, &write.call);
        }
        let before = write.done();
        self.refresh(cx);
        let step = self.route.try_send(cx, write);
        self.carry_out_demotion(cx);
        self.count_attempt(cx, step, &write.call, write.done() - before);
        // A probe has served the whole call. The kernel call that sends any rest counts itself.
        if matches!((&self.route, step), (Route::Plain(_) | Route::Rendezvous(_) | Route::Dialling(_), Step::Moved))
            && write.remaining() == 0
        {
            self.count_call(cx, write.done());
        }
        step
    }

    #[cold]
    fn prepare_unusual_send(&mut self, cx: &mut Context, call: &CallState) {
        if call.flags() & MSG_OOB != 0 {
            self.on(cx, Event::Demote(Reason::UrgentData));
        } else if cx.kernel.has_had_peer() && tcp::is_unused(cx.fd()) {
            // With `MSG_FASTOPEN` the send is also a connect, and may lead to a new peer.
            self.on(cx, Event::Demote(Reason::Closing));
        }
    }

    #[inline(always)]
    pub fn try_recv(&mut self, cx: &mut Context, read: &mut Read) -> Step {
        cx.watchers.note_wait(read.call.blocks());
        let before = read.done();
        self.refresh(cx);
        let step = self.route.try_recv(cx, read);
        self.carry_out_demotion(cx);
        self.count_attempt(cx, step, &read.call, read.done().saturating_sub(before));
        step
    }

    /// A connection whose link has failed needs its calls counted to try again, although none reaches the kernel.
    #[inline(always)]
    fn count_attempt(&mut self, cx: &mut Context, step: Step, call: &CallState, bytes: usize) {
        if matches!(self.route, Route::Rdma(_)) && !(matches!(step, Step::WouldBlock) && call.blocks()) {
            self.count_call(cx, bytes);
        }
    }

    #[inline(always)]
    pub fn end_kernel_call(&mut self, cx: &mut Context, call: &KernelCall) {
        self.route.end_kernel_call(cx, call);
        self.refresh(cx);
        self.count_call(cx, call.moved.unwrap_or(0));
    }

    /// Counts a call of the program's, and takes the next step towards a fast path when that is due.
    #[inline(always)]
    pub fn count_call(&mut self, cx: &mut Context, bytes: usize) {
        if bytes != 0 {
            cx.remember_addresses_for_log();
        }
        if cx.holders.has_outsiders() && company::have_outsiders_gone(&mut self.route, cx) {
            self.refresh(cx);
            cx.publish(self.route.report(cx));
        }
        if self.route.count_call(cx, bytes) && self.route.may_step(cx) {
            self.step_promotion(cx);
        }
        self.carry_out_demotion(cx);
        cx.publish_call(|| self.route.report(cx));
    }

    #[cold]
    fn step_promotion(&mut self, cx: &mut Context) {
        // The descriptors that a vfork child made would not exist in its parent, whose memory this is.
        if !process::owns_memory() {
            return;
        }
        let Some(change) = self.route.step_promotion(cx) else { return cx.publish(self.route.report(cx)) };
        let (begins_dialling, has_met) = (matches!(change, Change::Dial(_)), matches!(change, Change::Met(_)));
        self.change_route(cx, change);
        if begins_dialling {
            self.step_promotion(cx);
        } else if has_met {
            self.carry_out_demotion(cx);
            self.call(cx, |route, cx| route.count_call(cx, 0));
        }
    }

    pub fn on(&mut self, cx: &mut Context, event: Event) {
        // A socket that has never had a peer is as good as new after a disconnect.
        if event == Event::Disconnect && !cx.kernel.has_had_peer() {
            return;
        }
        if event != Event::Forked && self.route.is_orphaned() {
            self.change_route(cx, Change::Abandon);
        }
        let may_join = cx.holders.has_mailbox() && event == Event::UnseenWait;
        if matches!(event, Event::Shutdown(_) | Event::HandOver(_)) || may_join {
            self.refresh(cx);
        }
        if matches!(event, Event::HandOver(_) | Event::Exec { .. } | Event::UnseenWait) {
            cx.attachments().error_queue().clear(cx.fd());
        }
        if matches!(event, Event::HandOver(reason) if reason != Reason::HandedOver) {
            cx.holders.note_hand_over();
        }
        if let Route::Rendezvous(search) = &mut self.route
            && let Some(change) = search.on(event)
        {
            self.change_route(cx, change);
        }
        match event {
            Event::Demote(reason) | Event::HandOver(reason) => self.change_route(cx, Change::Demote(reason)),
            // The kernel starts its counts again, and the old peer may still have our segment or link.
            Event::Disconnect => self.change_route(cx, Change::Demote(Reason::Closing)),
            _ => {}
        }
        self.route.on(cx, event);
        self.carry_out_demotion(cx);
        // These events change the holders, or leave nothing to drain.
        if matches!(event, Event::Fork | Event::Exec { .. } | Event::HandOver(_) | Event::Disconnect) {
            self.refresh_unless_passive(cx);
            cx.publish(self.route.report(cx));
        }
    }

    /// Closes descriptors of ours because the program has run out, and returns whether there were any. Only if
    /// `may_demote` does the connection give up a fast path for that.
    pub fn shed_descriptors(&mut self, cx: &mut Context, may_demote: bool) -> bool {
        match &mut self.route {
            Route::Rendezvous(search) => {
                let change = search.give_up(cx);
                self.change_route(cx, change);
                self.shed_descriptors(cx, may_demote);
                true
            }
            Route::Dialling(path) | Route::Rdma(path) | Route::DrainingLink(path, _)
                if may_demote && path.has_descriptors() =>
            {
                let had_link = path.release_link(cx);
                // For good, because the waker closes only with the path.
                self.on(cx, Event::HandOver(Reason::NoResources));
                had_link || self.route.is_kernels_alone()
            }
            Route::Dialling(_) | Route::Rdma(_) | Route::DrainingLink(..) => false,
            Route::Shm(path) | Route::Paused(path) | Route::DrainingRing(path, _) => path.give_up_bells(),
            Route::Plain(_) if cx.holders.has_mailbox() => {
                cx.holders.shut_mailbox();
                self.join_lane(cx);
                cx.close_mailbox();
                true
            }
            Route::Plain(_) | Route::Pinned(_) => false,
        }
    }
}
