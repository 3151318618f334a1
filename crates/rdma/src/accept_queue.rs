//! The connections that the service thread has completed for a listener, until the application accepts them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::connection::RdmaConnection;
use crate::{Observer, Options};
use runtime::lock::Lock;

/// Each waiting connection pins its buffers, so the bound is lower than the kernel's.
const MAX_BACKLOG: u32 = 1024;

/// One slot of the listener's backlog, held from the connect request until the application accepts the connection.
pub struct BacklogSlot {
    _counted: Arc<()>,
}

type Unaccepted = (Arc<RdmaConnection>, BacklogSlot);

pub struct AcceptQueue {
    /// `None` once the listener is closed.
    ready: Lock<Option<VecDeque<Unaccepted>>>,
    slots: Arc<()>,
    backlog: usize,
    options: Lock<Options>,
    arrivals: AtomicU64,
    wants_channel: AtomicBool,
    observer: Arc<dyn Observer>,
}

impl AcceptQueue {
    pub fn new(backlog: u32, options: &Options, observer: Arc<dyn Observer>) -> Self {
        let (ready, backlog) = (Lock::new(Some(VecDeque::new())), backlog.min(MAX_BACKLOG) as usize);
        let options = Lock::new(options.clone());
        Self { ready, slots: Arc::new(()), backlog, options, arrivals: 0.into(), wants_channel: false.into(), observer }
    }

    pub fn options(&self) -> Options {
        self.options.lock().clone()
    }

    pub fn set_options(&self, options: &Options) {
        *self.options.lock() = options.clone();
    }

    /// Whether a request has been admitted and its connection not accepted yet.
    pub fn expects_connection(&self) -> bool {
        Arc::strong_count(&self.slots) > 1
    }

    /// How many connections have ever become ready to accept.
    pub fn arrivals(&self) -> u64 {
        self.arrivals.load(Ordering::Acquire)
    }

    /// Takes a slot for a connect request. `None` if the backlog is full, or the observer wants no connections. Like
    /// Linux, it admits one more than the backlog.
    pub fn reserve(&self) -> Option<BacklogSlot> {
        let taken = Arc::strong_count(&self.slots) - 1;
        (taken <= self.backlog && self.observer.accepts_requests())
            .then(|| BacklogSlot { _counted: self.slots.clone() })
    }

    pub fn ask_for_channel(&self) {
        self.wants_channel.store(true, Ordering::Relaxed);
    }

    /// Whether `ask_for_channel` was called since the last call of this.
    pub fn take_channel_request(&self) -> bool {
        self.wants_channel.swap(false, Ordering::Relaxed)
    }

    pub fn push(&self, connection: Arc<RdmaConnection>, slot: BacklogSlot) {
        let mut guard = self.ready.lock();
        let Some(ready) = guard.as_mut() else {
            drop(guard);
            return connection.close(true);
        };
        ready.push_back((connection, slot));
        self.arrivals.fetch_add(1, Ordering::Release);
        drop(guard);
        self.observer.changed();
    }

    pub fn pop(&self) -> Option<Arc<RdmaConnection>> {
        self.ready.lock().as_mut()?.pop_front().map(|(connection, _)| connection)
    }

    pub fn len(&self) -> usize {
        self.ready.lock().as_ref().map_or(0, VecDeque::len)
    }

    pub fn close(&self) {
        let unaccepted = self.ready.lock().take();
        unaccepted.into_iter().flatten().for_each(|(connection, _)| connection.close(true));
    }
}
