//! The part of an RDMA route that the service thread shares, under a lock of its own.

mod ending;
mod linking;
mod transfers;
mod waits;

use super::discovery::Discovery;
use super::linger::{self, LINGER_LIMIT};
use super::shared_inbound::SharedInbound;
use super::tcp_channel::TcpChannel;
use super::timers::{Awaiting, Delivery, Timers};
use super::unframer::Unframer;
use super::waker::LinkWaker;
use crate::common::Notifier;
use crate::common::statistics::Record;
use crate::interface::Path;
use crate::routes::service_thread::{self, TimerClient};
use once_cell::race::OnceBox;
use rdma::Observer;
use rdma::promotion::{QueueLink, Session, TcpInput};
use rdma::verbs::Uninherited;
use runtime::critical::shielded;
use runtime::lock::{self, Lock};
use runtime::log::{debug, info, warn};
use shared::reason::Reason;
use std::any::Any;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Weak};
use std::time::Duration;
use sys::tcp::{self, Addresses};
use sys::{Fd, Result, clock};

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);

pub struct Promoted {
    state: Lock<PromotedState>,
    /// Set with the first link.
    notifier: OnceBox<Arc<Notifier>>,
    addresses: Addresses,
    this: Weak<Self>,
}

struct PromotedState {
    /// A descriptor of the socket, for the service thread.
    fd: Fd,
    record: Record,
    session: Session<QueueLink>,
    discovery: Discovery,
    timers: Timers,
    is_timer_client: bool,
    waker: LinkWaker,
    /// The program's bytes on RDMA, sent and received.
    carried: [u64; 2],
    /// What the log and the statistics have last said.
    is_on_rdma: bool,
    /// Set while other processes may read the stream too.
    shared: Option<SharedInbound>,
    /// Keeps a closed socket open while it lingers.
    keeper: Option<Uninherited>,
    is_read_shut: bool,
    is_write_shut: bool,
    /// The kernel has not been told of `is_read_shut` yet. Once both directions are shut, it would answer the peer's
    /// last header with a reset, and drop what it has yet to deliver.
    owes_read_shutdown: bool,
    /// A relay holds the socket too, and reads it.
    has_relay: bool,
    /// TCP had no input at the last check, which saves a read from the link a system call.
    was_tcp_empty: bool,
}

impl Promoted {
    pub fn new(fd: Fd, addresses: Addresses, record: Record) -> Arc<Self> {
        let state = PromotedState {
            fd,
            record,
            session: Session::new(),
            discovery: Discovery::new(addresses),
            timers: Timers::new(),
            is_timer_client: false,
            waker: LinkWaker::default(),
            carried: [0; 2],
            is_on_rdma: false,
            shared: None,
            keeper: None,
            is_read_shut: false,
            is_write_shut: false,
            owes_read_shutdown: false,
            has_relay: false,
            was_tcp_empty: false,
        };
        Arc::new_cyclic(|this| Self {
            state: Lock::new(state),
            notifier: OnceBox::new(),
            addresses,
            this: this.clone(),
        })
    }

    pub fn addresses(&self) -> Addresses {
        self.addresses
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
        self.state.lock().fd = fd;
    }

    /// Takes the lock for the length of a fork.
    pub fn hold(self: Arc<Self>) -> Box<dyn Any> {
        lock::hold(self, |promoted| &promoted.state)
    }

    /// Wakes whoever waits for the socket.
    pub fn notify(&self) {
        self.notifier.get().inspect(|notifier| notifier.changed());
    }

    /// Polls the link and runs `body`. Then it sends what `body` has written, wakes the waiters if the link has come
    /// or gone, sets the next timer and updates the statistics. Without `fd`, the service thread's descriptor serves.
    fn with<R>(&self, fd: impl Into<Option<Fd>>, body: impl FnOnce(&mut PromotedState, &mut TcpChannel) -> R) -> R {
        shielded(|| {
            let state = &mut *self.state.lock();
            let is_kernel_read_shut = state.is_read_shut && !state.owes_read_shutdown;
            let mut tcp = TcpChannel::new(fd.into().unwrap_or(state.fd), is_kernel_read_shut, state.was_tcp_empty);
            let guard = state.shared.as_ref().map(|shared| shared.load(&mut state.session.inbound));
            let before = (state.session.link().is_some(), state.session.is_promoted());
            state.session.refresh(&mut tcp);
            let result = body(state, &mut tcp);
            if tcp.has_hung_up() {
                state.session.send_plainly();
            }
            // `body` may have made the handshake's next step possible.
            if !state.session.is_promoted() {
                state.session.refresh(&mut tcp);
            }
            if let Some(guard) = guard {
                guard.store(&state.session.inbound);
            }
            tcp.push();
            state.was_tcp_empty = tcp.was_empty();
            if before != (state.session.link().is_some(), state.session.is_promoted()) {
                self.follow_link(state);
            }
            self.plan_timeout(state);
            state.publish();
            result
        })
    }

    /// Called when a link appears, is proven, or ends.
    #[cold]
    fn follow_link(&self, state: &mut PromotedState) {
        let is_promoted = state.session.is_promoted();
        if is_promoted {
            state.discovery.note_proven();
        } else if state.session.link().is_none() {
            state.timers.note_unlinked();
            state.waker.note_unlinked();
            state.discovery.note_unlinked(state.session.requested_class.take());
        }
        if std::mem::replace(&mut state.is_on_rdma, is_promoted) != is_promoted {
            info!("connection {} {}", self.addresses, state.path());
        }
        self.notify();
    }

    /// Makes sure that the service thread runs and keeps us alive. Returns whether that has worked.
    fn start_timers(&self, is_timer_client: &mut bool) -> bool {
        *is_timer_client =
            *is_timer_client || self.this.upgrade().is_some_and(|this| service_thread::add_client(this).is_ok());
        *is_timer_client
    }

    #[inline]
    fn plan_timeout(&self, state: &mut PromotedState) {
        let awaiting = match state.session.link().is_some() {
            true if state.session.is_promoted() => Awaiting::Traffic,
            false if state.discovery.has_attempt() => Awaiting::Link,
            false if state.keeper.is_none() => {
                if std::mem::take(&mut state.is_timer_client) {
                    state.timers.cancel();
                    service_thread::remove_client(self);
                }
                return;
            }
            _ => Awaiting::Peer,
        };
        if let Some(delay) = state.timers.plan(awaiting) {
            service_thread::set_timer(self.this.clone(), delay);
        }
    }

    fn check_link(&self, state: &mut PromotedState, tcp: &mut TcpChannel, is_idle: bool) {
        let PromotedState { session, timers, discovery, carried, .. } = state;
        if timers.unblock_writer(session, tcp) {
            self.notify();
        }
        if !is_idle && timers.take_tcp_keepalive() {
            session.send_back_header(tcp);
        }
        match session.link().map(|link| timers.check_delivery(link, carried[0], is_idle)) {
            Some(Delivery::Dead) => {
                discovery.stop(Reason::RdmaUnreachable);
                session.leave(tcp);
            }
            Some(Delivery::Stalled) if session.sends_fast() => {
                debug!("connection {}: RDMA has stalled, so TCP takes over", self.addresses);
                session.bypass(tcp);
                self.notify();
            }
            Some(Delivery::Stalled | Delivery::Fine) | None => {}
        }
    }
}

impl TimerClient for Promoted {
    fn on_timeout(&self) {
        if !self.state.lock().is_timer_client {
            return;
        }
        self.with(None, |state, tcp| {
            let now = clock::now();
            let Some(is_idle) = state.timers.take_timeout(now) else { return };
            state.discovery.expire(now);
            if let Some(mut kept) = state.kept_channel() {
                if !state.must_linger(&mut kept) || state.timers.time_in_phase() >= LINGER_LIMIT {
                    state.keeper = None;
                }
            } else if state.session.is_promoted() {
                self.check_link(state, tcp, is_idle);
            } else if state.timers.time_in_phase() < HANDSHAKE_LIMIT {
                state.session.retry_offer(is_idle);
            } else if state.session.link().is_some() {
                debug!("connection {}: the link was not proven in time", self.addresses);
                state.session.leave(tcp);
            }
        });
    }

    fn on_process_end(&self) {
        if self.state.lock().keeper.is_some() {
            self.with(None, |state, _| {
                state.kept_channel().iter_mut().for_each(|kept| state.linger_in_own_process(kept));
                state.keeper = None;
            });
        }
    }
}

impl PromotedState {
    fn path(&self) -> Path {
        if self.is_on_rdma { Path::Rdma } else { Path::Tcp(self.discovery.reason()) }
    }

    #[inline]
    fn publish(&self) {
        self.record.set_rdma(self.carried);
        self.record.set_link((!self.is_on_rdma).then(|| self.discovery.reason()));
    }

    /// Moves the reading state to shared memory, because other processes are about to read too.
    fn share_inbound(&mut self) -> Result<SharedInbound> {
        let shared = self.shared.take().map_or_else(|| SharedInbound::new(&self.session.inbound), Ok)?;
        Ok(self.shared.insert(shared).clone())
    }

    fn kept_channel(&self) -> Option<TcpChannel> {
        self.keeper.as_ref().map(|keeper| TcpChannel::new(Fd(keeper.as_fd().as_raw_fd()), false, false))
    }

    fn must_linger(&mut self, tcp: &mut TcpChannel) -> bool {
        linger::must_linger(self.session.next(tcp), &self.session.inbound, tcp)
    }

    /// For when the service thread cannot keep the socket. A process is started only if some bytes have not even left.
    fn linger_in_own_process(&mut self, tcp: &mut TcpChannel) {
        let fd = tcp.fd();
        if tcp::unsent(fd) <= 1 || !self.must_linger(tcp) {
            return;
        }
        let unframer = self.share_inbound().map(|shared| Unframer::new(shared, self.session.leftover()));
        if let Err(error) = unframer.and_then(|unframer| linger::linger_in_own_process(fd, unframer)) {
            warn!("descriptor {}: cannot keep the socket until its bytes have left: {error}", fd.0);
        }
    }
}
