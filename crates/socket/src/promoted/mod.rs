//! TCP connections that are promoted to RDMA, or are looking for the way there.
//!
//! While a connection is *engaged*, its TCP stream may hold headers of ours. Every call then goes
//! through its [`Session`], and waits watch the waker instead of the socket. Locks are taken in this
//! order: the socket's, `Promoted::inner`, the RDMA layer's, the attendant's.

mod attendant;
mod care;
mod ends;
mod io;
mod linger;
mod readiness;
mod search;
mod shared;
mod stream;
mod unframer;

pub use attendant::{finish, freeze, is_attending, reset_in_child};
pub use io::{receive, send};
pub use search::{Progress, may_find_link};
pub use unframer::Unframer;

use super::notifier::Notifier;
use super::statistics::Entry;
use ::shared::reason::Reason;
use care::Care;
use once_cell::race::OnceBox;
use rdma::Observer;
use rdma::promotion::{QueueLink, Session};
use readiness::Waker;
use runtime::critical::shielded;
use runtime::lock::Lock;
use runtime::log::info;
use search::Search;
use shared::Shared;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use stream::Stream;
use sys::tcp::Addresses;
use sys::{Fd, process};

pub struct Promoted {
    pub(super) inner: Lock<Inner>,
    /// Changes under both the socket's lock and ours.
    is_engaged: AtomicBool,
    is_on_rdma: AtomicBool,
    notifier: OnceBox<Arc<Notifier>>,
    addresses: Addresses,
    this: Weak<Self>,
    /// The application's bytes on RDMA, sent and received.
    pub carried: [AtomicU64; 2],
}

pub(super) struct Inner {
    /// A descriptor of the socket, for the attendant.
    fd: Fd,
    entry: Entry,
    session: Session<QueueLink>,
    search: Search,
    care: Care,
    waker: Waker,
    /// Set while other processes read from the same state.
    shared: Option<Shared>,
    is_read_shut: bool,
    is_write_shut: bool,
    /// The kernel has not been told of `is_read_shut`. Once both ways are shut, it would answer a
    /// header with a reset, and drop what it has yet to deliver.
    owes_read_shutdown: bool,
    /// A relay holds the socket too, and reads it.
    has_relay: bool,
    /// Spares a read from the link its look at TCP.
    was_tcp_empty: bool,
}

impl Promoted {
    fn new(fd: Fd, addresses: Addresses) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            inner: Lock::new(Inner {
                fd,
                entry: Entry::default(),
                session: Session::new(),
                search: Search::new(),
                care: Care::new(),
                waker: Waker::default(),
                shared: None,
                is_read_shut: false,
                is_write_shut: false,
                owes_read_shutdown: false,
                has_relay: false,
                was_tcp_empty: false,
            }),
            is_engaged: false.into(),
            is_on_rdma: false.into(),
            notifier: OnceBox::new(),
            addresses,
            this: this.clone(),
            carried: Default::default(),
        })
    }

    #[inline]
    pub fn is_engaged(&self) -> bool {
        self.is_engaged.load(Acquire)
    }

    pub fn is_on_rdma(&self) -> bool {
        self.is_on_rdma.load(Relaxed)
    }

    /// Wakes whoever waits for the socket.
    pub(super) fn announce(&self) {
        self.notifier.get().inspect(|notifier| notifier.changed());
    }

    /// Runs `body` on a session that is up to date, and draws the consequences. Without `fd`, or if
    /// that has been closed, another of the socket's descriptors serves.
    fn with<R>(&self, fd: Option<Fd>, body: impl FnOnce(&mut Inner, &mut Stream) -> R) -> R {
        shielded(|| {
            let inner = &mut *self.inner.lock();
            let mut stream = Stream::new(fd.unwrap_or(inner.fd), inner.is_read_shut && !inner.owes_read_shutdown);
            stream.was_empty = inner.was_tcp_empty;
            let turn = inner.shared.as_ref().map(|shared| shared.load(&mut inner.session.inbound));
            let before = (inner.session.link().is_some(), inner.session.is_promoted());
            inner.session.refresh(&mut stream);
            let result = body(inner, &mut stream);
            if stream.has_hung_up {
                inner.session.send_plainly();
            }
            if !inner.session.is_promoted() {
                inner.session.refresh(&mut stream);
            }
            if let Some(turn) = turn {
                turn.store(&inner.session.inbound);
            }
            stream.push();
            inner.was_tcp_empty = stream.was_empty;
            if before != (inner.session.link().is_some(), inner.session.is_promoted()) {
                self.note_link(inner);
            }
            self.plan_visit(inner);
            self.publish(inner);
            result
        })
    }

    #[cold]
    fn note_link(&self, inner: &mut Inner) {
        let is_promoted = inner.session.is_promoted();
        if is_promoted {
            inner.search.succeeded();
        } else if inner.session.link().is_none() {
            inner.care.note_unlinked();
            inner.waker.note_unlinked();
            inner.search.note_unlinked(inner.session.requested_class.take());
        }
        match (self.is_on_rdma.swap(is_promoted, Relaxed), is_promoted) {
            (false, true) => info!("connection {} path=rdma", self.addresses),
            (true, false) => info!("connection {} path=tcp reason={}", self.addresses, inner.search.reason.code()),
            _ => {}
        }
        self.announce();
    }

    #[inline]
    fn publish(&self, inner: &Inner) {
        inner.entry.set_rdma(self.carried.each_ref().map(|count| count.load(Relaxed)));
        inner.entry.set_link((!self.is_on_rdma()).then_some(inner.search.reason));
    }

    pub(super) fn set_entry(&self, entry: Entry) {
        self.inner.lock().entry = entry;
    }

    /// Why the connection is not on RDMA.
    pub fn reason(&self) -> Reason {
        self.inner.lock().search.reason
    }

    /// A vfork child may have put another file at the socket's number.
    pub fn is_at(&self, fd: Fd) -> bool {
        process::owns_memory() || Addresses::of(fd) == Ok(self.addresses)
    }

    /// The descriptor that the attendant uses may be about to close.
    pub fn renumber(&self, fd: Fd) {
        self.inner.lock().fd = fd;
    }
}

/// Hears from the RDMA layer, which may be running under our lock.
struct Ear(Weak<Promoted>, Arc<Notifier>);

impl Observer for Ear {
    fn changed(&self) {
        self.1.changed();
    }

    fn lost(&self) {
        attendant::request(self.0.clone(), std::time::Duration::ZERO);
    }
}
