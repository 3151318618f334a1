//! One connection, shared by the application's threads and the service thread.

mod background;
mod info;
mod iomap;
mod keepalive;
mod link;
mod state;

use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use background::{BacklogWatch, LockedState};
pub use background::{LINGER_AT_EXIT, NextService, SILENCE_LIMIT};
pub use info::ConnectionInfo;
use keepalive::Keepalive;
pub use link::Health;
use once_cell::race::OnceBox;
use rustix::event::PollFlags;
use state::StreamState;
pub use state::{RdmaReadiness, Status};

use super::scheduler::{Scheduler, Token};
use super::transport::{Batching, Transport};
use super::{KeepaliveTimes, Observer};
use crate::verbs::PathRecord;
use runtime::lock::Lock;
use sys::buffer::{Sink, Source};
use sys::{Errno, Result};

pub struct RdmaConnection {
    scheduler: Arc<Scheduler>,
    pub token: Token,
    requested: ConnectionInfo,
    established: OnceBox<ConnectionInfo>,
    pub route: OnceBox<PathRecord>,
    observer: OnceBox<Arc<dyn Observer>>,
    /// Set by each call of the application's that leaves a backlog, and cleared by the service thread in `serve`.
    is_application_active: AtomicBool,
    inner: Lock<LockedState>,
}

impl RdmaConnection {
    pub fn new(
        scheduler: &Arc<Scheduler>,
        token: Token,
        requested: ConnectionInfo,
        connect_deadline: Instant,
    ) -> Arc<Self> {
        let keepalive = requested.options.keepalive.map(Keepalive::new);
        Arc::new(Self {
            scheduler: scheduler.clone(),
            token,
            requested,
            established: OnceBox::new(),
            route: OnceBox::new(),
            observer: OnceBox::new(),
            is_application_active: AtomicBool::new(false),
            inner: Lock::new(LockedState::new(connect_deadline, keepalive)),
        })
    }

    pub fn info(&self) -> &ConnectionInfo {
        self.established.get().unwrap_or(&self.requested)
    }

    pub fn observe(&self, observer: Arc<dyn Observer>) {
        let _ = self.observer.set(Box::new(observer));
    }

    /// Changes the state, and tells the observer once the lock is free.
    fn update<R>(&self, change: impl FnOnce(&mut LockedState) -> R) -> R {
        let mut inner = self.inner.lock();
        let result = change(&mut inner);
        let changed = std::mem::take(&mut inner.state.changed) && !inner.is_closing();
        drop(inner);
        if changed && let Some(observer) = self.observer.get() {
            observer.changed();
        }
        result
    }

    /// Runs a call of the application's. If that leaves a backlog, it asks the service thread to watch over it.
    ///
    /// `None` means that the process is exiting and has closed the connection under the caller. The socket layer keeps
    /// the resulting error from the program's other threads.
    fn call<R>(&self, call: impl FnOnce(&mut StreamState) -> R) -> Option<R> {
        self.update(|inner| {
            if inner.is_closing() {
                return None;
            }
            let result = call(&mut inner.state);
            if inner.state.has_backlog() {
                // The service thread skips a connection whose application keeps calling, so send due keepalives here.
                inner.keep_alive();
                self.is_application_active.store(true, Ordering::Relaxed);
                if std::mem::replace(&mut inner.backlog_watch, BacklogWatch::Standby) != BacklogWatch::Standby {
                    self.scheduler.request_service(self.token);
                }
            }
            Some(result)
        })
    }

    pub fn send(&self, source: &mut Source) -> Result<usize> {
        self.call(|state| state.send(source)).unwrap_or(Err(Errno::CONNABORTED))
    }

    pub fn receive(&self, sink: &mut Sink, peek: bool) -> Result<usize> {
        self.call(|state| state.receive(sink, peek)).unwrap_or(Err(Errno::CONNABORTED))
    }

    pub fn readiness(&self) -> RdmaReadiness {
        let polled = self.call(|state| {
            state.progress(Batching::Coalesce);
            state.readiness()
        });
        polled.unwrap_or_else(|| RdmaReadiness { events: PollFlags::ERR, ..self.inner.lock().state.readiness() })
    }

    pub fn arm(&self) {
        self.call(StreamState::arm);
    }

    pub fn shutdown(&self, how: Shutdown) -> Result<()> {
        self.call(|state| state.shutdown(how)).unwrap_or(Ok(()))
    }

    pub fn take_error(&self) -> Option<Errno> {
        self.polled(|state| state.error.take())
    }

    pub fn unread(&self) -> usize {
        self.polled(|state| state.unread())
    }

    pub fn unsent(&self) -> usize {
        self.polled(|state| state.unsent())
    }

    fn polled<R: Default>(&self, query: impl FnOnce(&mut StreamState) -> R) -> R {
        let answer = self.call(|state| {
            state.progress(Batching::Coalesce);
            query(state)
        });
        answer.unwrap_or_default()
    }

    pub fn status(&self) -> Status {
        self.inner.lock().state.status
    }

    pub fn wake_fd(&self) -> Option<RawFd> {
        let inner = self.inner.lock();
        let transport = inner.state.transport.as_ref().filter(|_| !inner.is_closing())?;
        transport.channel().map(|channel| channel.as_raw_fd())
    }

    pub fn extend_connect(&self, deadline: Instant) {
        self.inner.lock().connect_deadline = deadline;
    }

    pub fn fail_to_connect(&self, error: Errno) {
        self.update(|inner| inner.state.fail_to_connect(error));
        self.scheduler.request_service(self.token);
    }

    pub fn establish(&self, mut transport: Transport, local: SocketAddr, peer: SocketAddr) {
        if self.is_link() {
            transport.serve_as_link();
        }
        let options = self.requested.options.with_sizes(transport.sizes());
        let _ = self.established.set(Box::new(ConnectionInfo { local, peer, options }));
        let needs_service = self.update(|inner| {
            inner.state.establish(transport);
            inner.keepalive.is_some() || inner.state.has_backlog()
        });
        if needs_service {
            self.scheduler.request_service(self.token);
        }
    }

    /// The connection manager reports that the peer's end is gone.
    pub fn lose_peer(&self) {
        self.update(|inner| inner.state.lose_peer("the peer disconnected"));
        self.observer.get().inspect(|observer| observer.lost());
    }

    pub fn set_keepalive(&self, probing: Option<KeepaliveTimes>) {
        self.inner.lock().keepalive = probing.map(Keepalive::new);
        self.scheduler.request_service(self.token);
    }

    /// Starts the close, which the service thread finishes. With `reset`, the peer gets ECONNRESET.
    pub fn close(&self, reset: bool) {
        let mut inner = self.inner.lock();
        if !inner.is_closing() {
            inner.begin_closing(reset);
            self.is_application_active.store(false, Ordering::Relaxed);
            drop(inner);
            self.scheduler.request_service(self.token);
        }
    }

    pub fn is_link(&self) -> bool {
        self.requested.options.promotion_tag.is_some()
    }

    /// Whether the service thread will release it without waiting for the peer. A link that is still connecting is given up.
    pub fn ends_at_once(&self) -> bool {
        if self.is_link() && self.status() == Status::Connecting {
            self.close(false);
        }
        self.is_link() && self.inner.lock().is_closing()
    }

    /// Posts all that a direct rsocket can. Returns zero once its bytes have arrived or cannot, and otherwise a number that falls
    /// as they do. With `is_overdue`, an iWARP server no longer waits for its client's first message.
    pub fn flush(&self, is_overdue: bool) -> usize {
        let left = |transport: &mut Transport, is_closing: bool| {
            if is_overdue {
                transport.speak_first();
            }
            let is_done = self.is_link() || transport.is_finished() || (!is_closing && transport.confirm_delivery());
            if is_done { 0 } else { transport.undelivered() + 1 }
        };
        self.call(|state| state.progress(Batching::Flush));
        let inner = &mut *self.inner.lock();
        let is_closing = inner.is_closing();
        inner.state.transport.as_mut().map_or(0, |transport| left(transport, is_closing))
    }

    /// Does the background work that is due, on the service thread. `watch` makes that thread call this again when the
    /// given descriptor turns readable.
    pub fn serve(&self, exiting: bool, watch: impl FnOnce(BorrowedFd) -> Result<()>) -> NextService {
        // The application is posting its backlog itself, so do not compete with it for the lock or the completions.
        if self.is_application_active.swap(false, Ordering::Relaxed) {
            return NextService::Standby;
        }
        self.update(|inner| inner.serve(self.info(), exiting, watch))
    }

    /// Destroys the queue pair. A connect that is still under way fails with `error`.
    pub fn release(&self, error: Errno) {
        // The queue pair is dropped only after `update` has woken the threads that sleep on its completion channel.
        let _queue_pair = self.update(|inner| {
            inner.state.fail_to_connect(error);
            inner.state.lose_peer("released");
            inner.state.changed = true;
            inner.state.transport.as_mut().and_then(Transport::release)
        });
        self.observer.get().inspect(|observer| observer.lost());
    }
}
