//! From a plain TCP stream to an engaged one, and back.

use super::{Promoted, PromotedState};
use crate::common::Context;
use crate::interface::Direction;
use crate::routes::rdma::deferral::DeferringNotifier;
use crate::routes::rdma::delivery::Delivery;
use crate::routes::rdma::discovery::NextStep;
use crate::routes::service_thread;
use rdma::Observer;
use rdma::promotion::{Challenge, Handshake, QueueLink, Role, Secrets, Session};
use runtime::critical::shielded;
use rustix::rand::{GetRandomFlags, getrandom};
use shared::reason::Reason;
use std::sync::{Arc, Weak};
use std::time::Duration;
use sys::{Errno, Fd, Result, process, tcp};

/// Takes the link's events. The `rdma` crate may call it while `Promoted`'s lock is held, so it must not take that.
struct LinkObserver {
    promoted: Weak<Promoted>,
    notifier: Arc<DeferringNotifier>,
}

impl Observer for LinkObserver {
    fn changed(&self) {
        self.notifier.changed();
    }

    fn lost(&self) {
        service_thread::set_timer(self.promoted.clone(), Duration::ZERO);
    }
}

/// The end that has connected listens on RDMA, at its own TCP port, and the end that has accepted dials it.
fn role(cx: &Context) -> Role {
    if cx.kernel.is_connector() { Role::Listener } else { Role::Dialler }
}

impl Promoted {
    /// Whether code that bypasses our hooks has read the socket. The connection must not be engaged.
    pub fn has_had_unseen_reader(&self, cx: &Context) -> bool {
        let counted = cx.kernel.received();
        let can_compare = counted.is_final() && cx.holders.allow_fast_path();
        self.state.lock().has_had_unseen_reader
            || (can_compare && tcp::read_position(cx.fd(), counted.bytes()).is_ok_and(|read| read != counted.bytes()))
    }

    /// Takes the next step towards a link. After `NextStep::Linked` the connection is engaged.
    pub fn seek_link(&self, cx: &mut Context, is_engaged: bool) -> NextStep {
        shielded(|| {
            let state = &mut *self.state.lock();
            let next_step = self.step_discovery(cx, state, is_engaged);
            self.plan_timeout(state);
            state.publish();
            next_step
        })
    }

    fn step_discovery(&self, cx: &mut Context, state: &mut PromotedState, is_engaged: bool) -> NextStep {
        if is_engaged {
            // The next link can begin only when the last has left nothing behind.
            return if state.session.has_link() { NextStep::Rarely } else { NextStep::Soon };
        }
        // Such a reader would get the proof.
        if state.has_had_unseen_reader {
            cx.demote(Reason::UnseenIo);
            return NextStep::Never;
        }
        if cx.watchers.must_input_pass_kernel() || cx.watchers.is_any_set_exposed() {
            state.discovery.stop(Reason::UnseenWait);
            return NextStep::Never;
        }
        state.socket.fd = cx.fd();
        match state.discovery.step(cx, role(cx), || self.start_timers(&mut state.is_timer_client)) {
            NextStep::Linked if may_engage(cx, state) => {}
            NextStep::Linked => return NextStep::Soon,
            next_step => return next_step,
        }
        // A policy or a route may have been added while the link was being made.
        if !state.discovery.check_path(cx.fd()) {
            return NextStep::Soon;
        }
        let Some(client_number) = cx.client_number() else { return NextStep::Soon };
        match self.engage(cx, state, client_number, |state| state.discovery.take_link()) {
            Ok(true) => return NextStep::Linked,
            Ok(false) => {}
            Err(error) => state.discovery.fail(error),
        }
        NextStep::Soon
    }

    /// Starts the handshake. Returns false, and leaves the link where it is, if the kernel's counts are moving.
    fn engage(
        &self,
        cx: &mut Context,
        state: &mut PromotedState,
        client_number: u32,
        take_link: impl FnOnce(&mut PromotedState) -> Option<(QueueLink, u16)>,
    ) -> Result<bool> {
        let fd = cx.fd();
        let counts = match (tcp::bytes_written(fd, cx.kernel.is_connector()), tcp::bytes_read(fd)) {
            (Err(Errno::AGAIN), _) | (_, Err(Errno::AGAIN)) => return Ok(false),
            (sent, received) => [sent?, received?],
        };
        // The counts are not exact after a fork or a cancelled call.
        if !cx.recount(Direction::Send) || !cx.recount(Direction::Receive) {
            return Ok(false);
        }
        // Later links find headers and recalled bytes among those that the kernel has sent.
        let is_first_link = self.notifier.get().is_none();
        if counts[1] != cx.kernel.received().bytes() || (is_first_link && counts[0] != cx.kernel.sent().bytes()) {
            cx.demote(Reason::UnseenIo);
            return Ok(false);
        }
        let notifier = cx.make_notifier().ok_or(Errno::MFILE)?;
        let (mut for_secrets, mut for_challenge) = ([0; _], [0; _]);
        getrandom(&mut for_secrets, GetRandomFlags::NONBLOCK)?;
        getrandom(&mut for_challenge, GetRandomFlags::NONBLOCK)?;
        let (link, port) = take_link(state).ok_or(Errno::CONNABORTED)?;
        state.waker.watch(fd, link.stream.wake_fd())?;
        // The last write to TCP may have been short, and epoll sets now stop hearing of the kernel's room.
        state.waker.note_short_write();
        let notifier = self.notifier.get_or_init(|| Box::new(Arc::new(DeferringNotifier::new(notifier.clone()))));
        link.stream.observe(Arc::new(LinkObserver { promoted: self.this.clone(), notifier: notifier.clone() }));
        let handshake = Handshake::new(role(cx), Secrets::new(for_secrets, port), state.discovery.class())
            .after(Challenge::new(client_number, port, for_challenge));
        state.session = Session::linked(link, handshake, counts);
        state.socket.read_limits();
        state.awaits_greeting = true;
        state.discovery.count_attempt();
        state.timers.begin_phase();
        self.start_timers(&mut state.is_timer_client);
        self.notify();
        Ok(true)
    }

    #[cfg(test)]
    pub fn engage_simulated(&self, cx: &mut Context, link: QueueLink) -> Result<()> {
        self.engage(cx, &mut self.state.lock(), 0, |_| Some((link, 1)))?.then_some(()).ok_or(Errno::AGAIN)
    }

    /// After a change of `IP_TOS` or `IPV6_TCLASS`. A link keeps the class that it was made with, so a new one takes over.
    pub fn follow_traffic_class(&self, fd: Fd) {
        self.with(fd, |state, tcp| {
            if state.discovery.has_class_changed(fd) {
                state.discovery.stop(Reason::SocketOption);
                // So a program that changes its class all the time stays on TCP.
                state.has_link_failed = state.session.has_link();
                state.begin_leaving(tcp);
            }
        });
    }

    /// Returns whether the kernel alone can serve the connection again. The waker then no longer watches it.
    pub fn try_disengage(&self, cx: &mut Context) -> bool {
        {
            let state = &mut *self.state.lock();
            if std::mem::take(&mut state.has_unseen_writer) {
                cx.demote(Reason::UnseenIo);
            }
            if state.is_on_rdma {
                return false;
            }
        }
        self.with(cx.fd(), |state, tcp| {
            state.session.next(tcp);
            // A vfork child's descriptors are not its parent's, so the waker's entry could not be named.
            let is_plain =
                state.session.is_plain() && state.delivery.check(tcp) == Delivery::Settled && process::owns_memory();
            if is_plain {
                // A connection that has ended gets no further link, and the kernel may have begun to count afresh.
                if tcp::is_established(tcp.fd()) && !cx.kernel.has_stand_in() {
                    let inbound = &mut state.session.inbound;
                    inbound.recount(tcp);
                    // A forked holder that has disengaged no longer counts its reads there.
                    state.has_had_unseen_reader |= inbound.has_unseen_reader() && state.shared.is_none();
                    // The kernel has counted our headers too, and the next link compares the two counts.
                    cx.kernel.count(Direction::Receive).set(inbound.position());
                }
                (state.session, state.shared) = (Session::new(), None);
                state.settle_read_shutdown(tcp.fd());
                state.waker.unwatch(tcp.fd());
                self.notify();
            }
            is_plain
        })
    }
}

/// Whether every reader and writer is sure to come through our hooks, and to find the connection engaged.
fn may_engage(cx: &mut Context, state: &mut PromotedState) -> bool {
    let are_waits_seen = cx.watchers.has_any_wait_been_seen() || cx.preferences.blocks(0);
    if !are_waits_seen {
        state.discovery.set_reason(Reason::UnseenWait);
    }
    let has_call_under_way = cx.kernel.sent().has_call_under_way() || cx.kernel.received().has_call_under_way();
    are_waits_seen && !has_call_under_way && end_probes(cx)
}

/// Returns whether no probe will cause a `POLLERR` any more, which a link would take for a broken connection.
fn end_probes(cx: &mut Context) -> bool {
    let (fd, sent, queue) = (cx.fd(), cx.kernel.sent().bytes(), cx.attachments().error_queue());
    cx.kernel.probes().stop();
    let have_ended = !queue.is_ours() || cx.kernel.probes().are_acknowledged(fd, sent);
    queue.clear(fd);
    have_ended
}
