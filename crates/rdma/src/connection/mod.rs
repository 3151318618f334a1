//! One connection, shared by the application's threads and the service thread.

mod care;
mod iomap;
mod keepalive;
mod link;
mod state;

use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

pub use care::Next;
use care::{Care, Closing};
use keepalive::Keepalive;
pub use keepalive::Probing;
pub use link::Health;
use once_cell::race::OnceBox;
use rustix::event::PollFlags;
use state::State;

use super::Options;
use super::service::{Service, Token};
use super::transport::{Pace, Transport};
use crate::verbs::Path;
use runtime::lock::Lock;
use sys::buffer::{Sink, Source};
use sys::{Errno, Result};

pub trait Observer: Send + Sync {
    /// Completions or connection events were handled, or a shutdown changed the state. It is called by
    /// the thread that did the work, after the state was recorded and with no lock of this module held.
    fn changed(&self);

    /// The connection manager has ended the connection. It is called like `changed`.
    fn lost(&self) {}

    /// Whether a listener's connect requests will be accepted by anybody.
    fn is_welcoming(&self) -> bool {
        true
    }
}

/// The outcome of the connect, whatever happened later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Connecting,
    Connected,
    Failed(Errno),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Readiness {
    /// IN, OUT, RDHUP, HUP and ERR as Linux TCP reports them. Empty while connecting.
    /// Once bytes have been placed, WRBAND tells that more can be.
    pub events: PollFlags,
    /// Grows with each arrival of data, end of file or an error.
    pub input_edge: u64,
    /// Grows when the stream turns writable after the connect or after a short send.
    pub output_edge: u64,
}

/// What a connection can tell about itself, even in a forked child.
#[derive(Clone)]
pub struct Facts {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub options: Options,
}

pub struct Connection {
    pub service: Arc<Service>,
    pub token: Token,
    requested: Facts,
    established: OnceBox<Facts>,
    pub route: OnceBox<Path>,
    observer: OnceBox<Arc<dyn Observer>>,
    /// Since the service thread last looked, the application made a call and left a backlog.
    pumped: AtomicBool,
    inner: Lock<Inner>,
}

struct Inner {
    state: State,
    care: Care,
    connect_deadline: Instant,
    closing: Option<Closing>,
    keepalive: Option<Keepalive>,
}

impl Connection {
    pub fn new(service: &Arc<Service>, token: Token, requested: Facts, connect_deadline: Instant) -> Arc<Self> {
        let keepalive = requested.options.keepalive.map(Keepalive::new);
        Arc::new(Self {
            service: service.clone(),
            token,
            requested,
            established: OnceBox::new(),
            route: OnceBox::new(),
            observer: OnceBox::new(),
            pumped: AtomicBool::new(false),
            inner: Lock::new(Inner {
                state: State::new(),
                care: Care::None,
                connect_deadline,
                closing: None,
                keepalive,
            }),
        })
    }

    pub fn facts(&self) -> &Facts {
        self.established.get().unwrap_or(&self.requested)
    }

    pub fn observe(&self, observer: Arc<dyn Observer>) {
        let _ = self.observer.set(Box::new(observer));
    }

    /// Changes the state, and tells the observer once the lock is free.
    fn update<R>(&self, change: impl FnOnce(&mut Inner) -> R) -> R {
        let mut inner = self.inner.lock();
        let result = change(&mut inner);
        let changed = std::mem::take(&mut inner.state.changed) && inner.closing.is_none();
        drop(inner);
        if changed && let Some(observer) = self.observer.get() {
            observer.changed();
        }
        result
    }

    /// Runs a call of the application's, and leaves any backlog in the service thread's care.
    ///
    /// `None` means that the process is exiting and has closed the connection under the caller.
    fn call<R>(&self, call: impl FnOnce(&mut State) -> R) -> Option<R> {
        self.update(|inner| {
            if inner.closing.is_some() {
                return None;
            }
            let result = call(&mut inner.state);
            if inner.has_backlog() {
                // The service thread stays away while the application keeps calling.
                inner.keep_alive();
                self.pumped.store(true, Ordering::Relaxed);
                if std::mem::replace(&mut inner.care, Care::Standby) != Care::Standby {
                    self.service.request_visit(self.token);
                }
            }
            Some(result)
        })
    }

    /// Other threads see the connection stand still, as they would if the exit had already ended them.
    fn error_at_exit(&self) -> Errno {
        if self.service.is_exiting_thread() { Errno::CONNABORTED } else { Errno::AGAIN }
    }

    pub fn send(&self, source: &mut Source) -> Result<usize> {
        self.call(|state| state.send(source)).unwrap_or_else(|| Err(self.error_at_exit()))
    }

    pub fn receive(&self, sink: &mut Sink, peek: bool) -> Result<usize> {
        self.call(|state| state.receive(sink, peek)).unwrap_or_else(|| Err(self.error_at_exit()))
    }

    pub fn readiness(&self) -> Readiness {
        let polled = self.call(|state| {
            state.pump(Pace::Coalesce);
            state.readiness()
        });
        polled.unwrap_or_else(|| {
            let events = if self.service.is_exiting_thread() { PollFlags::ERR } else { PollFlags::empty() };
            Readiness { events, ..self.inner.lock().state.readiness() }
        })
    }

    pub fn arm(&self) {
        self.call(State::arm);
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

    fn polled<R: Default>(&self, query: impl FnOnce(&mut State) -> R) -> R {
        let answer = self.call(|state| {
            state.pump(Pace::Coalesce);
            query(state)
        });
        answer.unwrap_or_default()
    }

    pub fn status(&self) -> Status {
        self.inner.lock().state.status
    }

    pub fn wake_fd(&self) -> Option<RawFd> {
        let inner = self.inner.lock();
        let transport = inner.state.transport.as_ref().filter(|_| inner.closing.is_none())?;
        transport.channel().map(|channel| channel.as_raw_fd())
    }

    pub fn extend_connect(&self, deadline: Instant) {
        self.inner.lock().connect_deadline = deadline;
    }

    pub fn fail_to_connect(&self, error: Errno) {
        self.update(|inner| inner.state.fail_to_connect(error));
        self.service.request_visit(self.token);
    }

    pub fn establish(&self, mut transport: Transport, local: SocketAddr, peer: SocketAddr) {
        if self.requested.options.tie.is_some() {
            transport.salvage_arrivals();
        }
        let options = self.requested.options.with_sizes(transport.sizes());
        let _ = self.established.set(Box::new(Facts { local, peer, options }));
        let needs_care = self.update(|inner| {
            inner.state.establish(transport);
            inner.keepalive.is_some() || inner.has_backlog()
        });
        if needs_care {
            self.service.request_visit(self.token);
        }
    }

    /// The connection manager reports that the peer's end is gone.
    pub fn lose_peer(&self) {
        self.update(|inner| inner.state.lose_peer("the peer disconnected"));
        self.observer.get().inspect(|observer| observer.lost());
    }

    /// Gives up the device. A connect that is still under way fails with `error`.
    pub fn release(&self, error: Errno) {
        // Destroyed after the observer has woken the threads that sleep on its channel.
        let _queue_pair = self.update(|inner| {
            inner.state.fail_to_connect(error);
            inner.state.lose_peer("released");
            inner.state.changed = true;
            inner.state.transport.as_mut().and_then(Transport::release)
        });
        self.observer.get().inspect(|observer| observer.lost());
    }
}
