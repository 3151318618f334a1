//! The part of an RDMA route that the service thread shares, under a lock of its own.

mod ending;
mod linking;
mod transfers;
mod waits;

use super::deferral::DeferringNotifier;
use super::delivery::Delivery;
use super::discovery::Discovery;
use super::pacing::Pacing;
use super::shared_inbound::SharedInbound;
use super::tcp_channel::{TcpChannel, TcpSocket};
use super::timers::{Awaiting, Timers, Verdict};
use super::waker::LinkWaker;
use crate::common::statistics::Record;
use crate::interface::Path;
use crate::routes::service_thread::{self, TimerClient};
use once_cell::race::OnceBox;
use rdma::promotion::{QueueLink, RunNews, Sending, Session, Sizing, Window};
use runtime::critical::shielded;
use runtime::lock::{self, Lock};
use runtime::log::{debug, info};
use runtime::published;
use runtime::settings::settings;
use rustix::thread::{Timespec, nanosleep};
use shared::reason::Reason;
use shared::settings::GateMode;
use std::any::Any;
use std::sync::{Arc, Weak};
use std::time::Duration;
use sys::Fd;
use sys::clock::{self, Ticks};
use sys::tcp::Addresses;

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// The pause between two polls of the link, in nanoseconds, doubles from the first to the second.
const POLLING_PAUSES: (i64, i64) = (10_000, 1_000_000);

pub struct Promoted {
    state: Lock<PromotedState>,
    /// Set with the first link.
    notifier: OnceBox<Arc<DeferringNotifier>>,
    addresses: Addresses,
    this: Weak<Self>,
}

struct PromotedState {
    socket: TcpSocket,
    record: Record,
    session: Session<QueueLink>,
    discovery: Discovery,
    timers: Timers,
    is_timer_client: bool,
    waker: LinkWaker,
    pacing: Pacing,
    delivery: Delivery,
    /// The program's bytes on RDMA, sent and received.
    carried: [u64; 2],
    /// What the log and the statistics have last said.
    is_on_rdma: bool,
    /// The link ends only because the socket does, which the log does not report as a change of path.
    is_closing: bool,
    /// Set while other processes may read the stream too.
    shared: Option<SharedInbound>,
    /// The kernel has not been told of a shutdown of both directions, but only of the sending one. It would answer recalled
    /// bytes that are still on their way with a reset, and drop what it has yet to deliver.
    owes_read_shutdown: bool,
    /// The program may have seen the peer's end of file, so a recall must not hold that back again.
    has_shown_end: bool,
    /// The link ends because the peer is silent, or for another reason that would end the next one too.
    has_link_failed: bool,
    /// The connection manager has made the link, and the peer's greeting has not come.
    awaits_greeting: bool,
    has_unseen_writer: bool,
    has_had_unseen_reader: bool,
}

impl Promoted {
    pub fn new(socket: TcpSocket, addresses: Addresses, record: Record, carried: [u64; 2]) -> Arc<Self> {
        let state = PromotedState {
            socket,
            record,
            session: Session::new(),
            discovery: Discovery::new(addresses),
            timers: Timers::new(),
            is_timer_client: false,
            waker: LinkWaker::new(),
            pacing: Pacing::new(),
            delivery: Delivery::Settled,
            carried,
            is_on_rdma: false,
            is_closing: false,
            shared: None,
            owes_read_shutdown: false,
            has_shown_end: false,
            has_link_failed: false,
            awaits_greeting: false,
            has_unseen_writer: false,
            has_had_unseen_reader: false,
        };
        Arc::new_cyclic(|this| Self {
            state: Lock::new(state),
            notifier: OnceBox::new(),
            addresses,
            this: this.clone(),
        })
    }

    pub fn path(&self) -> Path {
        self.state.lock().path()
    }

    pub fn carried(&self) -> [u64; 2] {
        self.state.lock().carried
    }

    pub fn set_record(&self, record: Record) {
        self.state.lock().record = record;
    }

    /// Gives the service thread another descriptor, before the one that it uses closes.
    pub fn renumber(&self, fd: Fd) {
        self.state.lock().socket.fd = fd;
    }

    pub fn is_at(&self, fd: Fd) -> bool {
        self.state.lock().socket.is_at(fd)
    }

    /// Takes the lock for the length of a fork.
    pub fn hold(self: Arc<Self>) -> Box<dyn Any> {
        lock::hold(self, |promoted| &promoted.state)
    }

    /// The service thread has stayed with the parent.
    pub fn reset_in_child(&self) {
        let state = &mut *self.state.lock();
        state.is_timer_client = false;
        state.timers.cancel();
        self.notifier.get().inspect(|notifier| notifier.reset_in_child());
    }

    #[cfg(test)]
    pub fn stop_timers_for_test(&self) {
        self.reset_in_child();
        service_thread::remove_client(self);
    }

    /// Wakes whoever waits for the socket.
    pub fn notify(&self) {
        self.notifier.get().inspect(|notifier| notifier.changed());
    }

    /// Polls the link and runs `body`. Then it sends what `body` has written, wakes the waiters if the link has come
    /// or gone, sets the next timer and updates the statistics. Without `fd`, the service thread's descriptor serves.
    fn with<R>(&self, fd: impl Into<Option<Fd>>, body: impl FnOnce(&mut PromotedState, &mut TcpChannel) -> R) -> R {
        shielded(|| self.with_locked(&mut self.state.lock(), fd.into(), body))
    }

    #[inline(always)]
    fn with_locked<R>(
        &self,
        state: &mut PromotedState,
        fd: Option<Fd>,
        body: impl FnOnce(&mut PromotedState, &mut TcpChannel) -> R,
    ) -> R {
        let mut tcp = state.socket.channel(fd);
        let guard = state.shared.as_ref().map(|shared| shared.load(&mut state.session.inbound));
        let mut followed = state.link_stage();
        state.refresh(&mut tcp);
        // At once, because `body` may replace the session, which alone knows why its link has ended.
        self.follow_link(state, &mut followed);
        let result = body(state, &mut tcp);
        // `body` may have made the handshake's next step possible.
        if !state.session.is_promoted() {
            state.awaits_greeting &= !state.session.has_heard_peer();
            state.session.refresh(&mut tcp);
        }
        state.follow_recalls(&mut tcp);
        if let Some(guard) = guard {
            guard.store(&state.session.inbound);
        }
        tcp.finish();
        self.follow_link(state, &mut followed);
        self.plan_timeout(state);
        state.publish();
        result
    }

    /// Polls until `is_done`, which must come true within a bound of its own. The lock is free in between, because the
    /// service thread may have to serve this connection before it gets to the peer's, if that is in this process too.
    fn poll_until(
        &self,
        fd: impl Into<Option<Fd>>,
        mut is_done: impl FnMut(&mut PromotedState, &mut TcpChannel) -> bool,
    ) {
        let (fd, mut pause) = (fd.into(), POLLING_PAUSES.0);
        while !self.with(fd, &mut is_done) {
            let _ = nanosleep(&Timespec { tv_sec: 0, tv_nsec: pause });
            pause = (2 * pause).min(POLLING_PAUSES.1);
        }
    }

    /// Waits for what `begin_leaving` has asked of the peer, and ends the link.
    fn finish_leaving(&self, fd: impl Into<Option<Fd>> + Copy) -> Option<QueueLink> {
        self.poll_until(fd, |state, _| state.session.can_unlink() || state.timers.is_leaving_overdue());
        self.with(fd, |state, tcp| state.session.unlink(tcp))
    }

    #[inline]
    fn follow_link(&self, state: &mut PromotedState, followed: &mut (bool, bool)) {
        if std::mem::replace(followed, state.link_stage()) != *followed {
            self.on_link_change(state);
        }
    }

    /// Called when a link appears, is proven, or ends.
    #[cold]
    fn on_link_change(&self, state: &mut PromotedState) {
        let is_promoted = state.session.is_promoted();
        if is_promoted {
            state.awaits_greeting = false;
            state.discovery.note_proven();
        } else if !state.session.has_link() {
            state.timers.begin_phase();
            state.waker.note_unlinked();
            let (requested_class, has_met_fault) = (state.session.requested_class.take(), state.session.has_met_fault);
            let has_failed = std::mem::take(&mut state.has_link_failed) || has_met_fault;
            let was_mute = std::mem::take(&mut state.awaits_greeting) && (has_failed || !state.session.was_left());
            if has_met_fault && state.discovery.reason() == Reason::PeerOnTcp && state.is_on_rdma {
                state.discovery.set_reason(Reason::RdmaUnreachable);
            }
            if state.session.has_refuted_peer {
                state.discovery.note_stranger();
            } else if was_mute {
                state.discovery.note_mute_link();
            }
            state.discovery.note_unlinked(requested_class, has_failed);
            (state.pacing.sizing, state.pacing.window) = (Sizing::new(), Window::default());
            state.has_had_unseen_reader |= state.session.inbound.has_unseen_reader();
        }
        if !state.is_closing && std::mem::replace(&mut state.is_on_rdma, is_promoted) != is_promoted {
            let path = state.path().or_switched_off();
            match path {
                Path::Tcp(reason) => published::count_demotion(reason),
                Path::Shm | Path::Rdma => published::count_promotion_to_rdma(),
            }
            info!("connection {} {path}", self.addresses);
        }
        self.notify();
    }

    /// Makes sure that the service thread runs and keeps us alive. Returns whether that has worked.
    fn start_timers(&self, is_timer_client: &mut bool) -> bool {
        *is_timer_client =
            *is_timer_client || self.this.upgrade().is_some_and(|this| service_thread::add_client(this).is_ok());
        *is_timer_client
    }

    fn stop_timers(&self, state: &mut PromotedState) {
        state.is_timer_client = false;
        state.timers.cancel();
        state.delivery.stop_waiting();
        service_thread::remove_client(self);
        self.notify();
    }

    #[inline]
    fn plan_timeout(&self, state: &mut PromotedState) {
        let PromotedState { session, timers, delivery, pacing, .. } = state;
        let is_unsettled = || timers.is_reading_unsettled(session) || matches!(delivery, Delivery::Awaited(_));
        let awaiting = match session.sending() {
            _ if !state.is_timer_client => return,
            _ if session.is_leaving() => Awaiting::Answer,
            Sending::Recalling | Sending::Finishing => Awaiting::Answer,
            Sending::Offered | Sending::OnLink => Awaiting::Traffic,
            Sending::OnTcp if pacing.sizing.prefers_tcp() || !session.is_output_safe() => Awaiting::Traffic,
            Sending::OnTcp if session.is_resized() && !is_unsettled() => Awaiting::Link,
            Sending::OnTcp if session.is_promoted() && !is_unsettled() => return,
            Sending::OnTcp if session.has_link() => Awaiting::Traffic,
            Sending::OnTcp if is_unsettled() && !state.socket.fd.0.is_negative() && timers.is_header_due() => {
                Awaiting::Traffic
            }
            Sending::OnTcp if state.discovery.has_attempt() => Awaiting::Link,
            Sending::OnTcp => return self.stop_timers(state),
        };
        if let Some(delay) = timers.plan(awaiting) {
            service_thread::set_timer(self.this.clone(), delay);
        }
    }

    fn tick(&self, state: &mut PromotedState, tcp: &mut TcpChannel, elapsed: Duration) {
        let (verdict, delivery) = (state.timers.tick(&mut state.session, tcp, elapsed), state.delivery);
        let has_changed_channel = state.pacing.size_window(&mut state.session, tcp, elapsed);
        if state.delivery.check(tcp) != delivery || verdict == Verdict::WakeWaiters || has_changed_channel {
            self.notify();
        }
        let is_unproven = !state.session.is_promoted() && state.timers.time_in_phase() >= HANDSHAKE_LIMIT;
        if verdict == Verdict::PeerIsSilent {
            debug!("connection {}: the peer is silent on RDMA, so TCP takes over", self.addresses);
            state.discovery.set_reason(Reason::RdmaUnreachable);
            state.has_link_failed = true;
            state.session.unlink(tcp);
        } else if state.session.is_leaving() {
            if state.session.can_unlink() || state.timers.is_leaving_overdue() {
                state.session.unlink(tcp);
            }
        } else if state.session.has_link() && (is_unproven || tcp.is_out_of_reach()) {
            debug!("connection {}: the link was not proven in time, or its socket has gone", self.addresses);
            state.has_link_failed = is_unproven;
            state.begin_leaving(tcp);
        }
    }
}

impl TimerClient for Promoted {
    fn prepare_stop(&self) {
        self.with(None, |state, tcp| {
            state.discovery.stop(if state.session.has_link() { Reason::NotBusy } else { state.discovery.reason() });
            state.begin_leaving(tcp);
        });
    }

    fn stop(&self) {
        shielded(|| drop(self.finish_leaving(None)));
        let state = &mut *self.state.lock();
        // Another thread may have begun the next link already.
        if !state.session.has_link() && !state.discovery.has_attempt() {
            self.stop_timers(state);
        }
    }

    fn on_timeout(&self) {
        let tick = |state: &mut PromotedState| {
            self.with_locked(state, None, |state, tcp| {
                let now = clock::now();
                if let Some(elapsed) = state.timers.take_timeout(now) {
                    state.discovery.expire(now);
                    self.tick(state, tcp, elapsed);
                }
            });
        };
        // The lock is held until the waiters have been told. Otherwise a call could see input that its epoll set then misses.
        shielded(|| {
            let state = &mut *self.state.lock();
            if !state.is_timer_client {
                return;
            }
            let Some(notifier) = self.notifier.get() else { return tick(state) };
            // A given `RSRS_GATE=always` wants every sleeper woken.
            if notifier.collect(|| tick(state)) && (settings().gate == Some(GateMode::Always) || !state.waker.ring()) {
                notifier.changed();
            }
        });
    }
}

impl PromotedState {
    /// Whether there is a link, and whether it is proven.
    #[inline]
    fn link_stage(&self) -> (bool, bool) {
        (self.session.has_link(), self.session.is_promoted())
    }

    fn path(&self) -> Path {
        self.reason_for_tcp().map_or(Path::Rdma, Path::Tcp)
    }

    #[inline]
    fn reason_for_tcp(&self) -> Option<Reason> {
        match self.is_on_rdma {
            true => self.pacing.sizing.has_found_tcp_faster().then_some(Reason::TcpFaster),
            false => Some(self.discovery.reason()),
        }
    }

    #[inline]
    fn publish(&self) {
        self.record.set_rdma(self.carried);
        self.record.set_link(self.reason_for_tcp());
    }

    #[inline]
    fn refresh(&mut self, tcp: &mut TcpChannel) {
        self.session.refresh(tcp);
        if published::is_switched_off() {
            self.discovery.stop(self.discovery.reason());
            self.begin_leaving(tcp);
        }
        self.follow_recalls(tcp);
    }

    #[inline]
    fn follow_recalls(&mut self, tcp: &mut TcpChannel) {
        let RunNews { was_reader_still, has_repeated, has_unseen_writer, repeated_in_doubt } = self.session.take_news();
        if has_repeated {
            published::count_recall();
        }
        if was_reader_still {
            self.pacing.pause.begin(Ticks::now());
        }
        self.has_unseen_writer |= has_unseen_writer;
        if std::mem::take(&mut tcp.has_taken_reset) {
            self.delivery = Delivery::Refused;
        } else if repeated_in_doubt != 0 && !self.has_shown_end {
            self.delivery = Delivery::Awaited(repeated_in_doubt);
        }
    }

    fn begin_leaving(&mut self, tcp: &mut TcpChannel) {
        if self.session.has_link() && !self.session.is_leaving() {
            self.timers.begin_leaving();
            self.session.begin_leaving(tcp);
        }
    }
}
