//! A listener, and the queue of connections that were completed for it in the background.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::host::Host;
use super::service::{Lease, Token};
use super::{Observer, Options, Stream};
use runtime::lock::Lock;
use sys::Result;

/// Each waiting connection pins its buffers, so the bound is lower than the kernel's.
const MAX_BACKLOG: u32 = 1024;

pub struct Listener {
    queue: Arc<AcceptQueue>,
    token: Token,
    lease: Arc<Lease>,
}

impl Listener {
    pub fn bind(address: SocketAddr, backlog: u32, options: &Options, observer: Arc<dyn Observer>) -> Result<Self> {
        let host = Host::usable();
        let library = host.library()?;
        let lease = Arc::new(host.lease()?);
        let (token, queue) = (lease.service.new_token(), Arc::new(AcceptQueue::new(backlog, options, observer)));
        lease.service.with_manager(library, |manager| manager.listen(token, address, queue.clone()))?;
        host.destinations.lock().forget_refusals();
        Ok(Self { queue, token, lease })
    }

    /// Changes the sizes for connections that are still to come. Programs such as rstream set them after `listen`.
    pub fn set_options(&self, options: &Options) {
        if let Some(queue) = self.own() {
            *queue.options.lock() = options.clone();
        }
    }

    /// The listener of a promotion answers a request only after this. Call it on one of the program's threads.
    pub fn equip_caller(&self) -> Result<()> {
        match self.own().is_some_and(|queue| queue.wants_channel.swap(false, Ordering::Relaxed)) {
            true => self.lease.service.equip_caller(self.token),
            false => Ok(()),
        }
    }

    pub fn accept(&self) -> Option<Stream> {
        self.own()?.pop()
    }

    pub fn pending(&self) -> usize {
        self.own().map_or(0, AcceptQueue::len)
    }

    /// Whether a request has been admitted and its connection not accepted yet.
    pub fn expects_connection(&self) -> bool {
        Arc::strong_count(&self.queue.places) > 1
    }

    /// Whether the connection manager has let go of it, as when its device is removed.
    pub fn is_deaf(&self) -> bool {
        Arc::strong_count(&self.queue) == 1
    }

    /// How many connections have ever become ready to accept.
    pub fn arrivals(&self) -> u64 {
        self.queue.arrivals.load(Ordering::Acquire)
    }

    pub fn inherited(&self) -> bool {
        self.lease.service.host.is_inherited()
    }

    fn own(&self) -> Option<&AcceptQueue> {
        (!self.inherited()).then_some(&self.queue)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.inherited() {
            return std::mem::forget((self.queue.clone(), self.lease.clone()));
        }
        // Here and not in the background, so that the port can be bound again at once.
        self.lease.service.forget_id(self.token);
        self.queue.close();
    }
}

/// A place in the backlog, held from the connect request until the accept.
pub struct Place {
    _counted: Arc<()>,
}

pub struct AcceptQueue {
    /// `None` once the listener is closed.
    ready: Lock<Option<VecDeque<(Stream, Place)>>>,
    places: Arc<()>,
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
        Self {
            ready,
            places: Arc::new(()),
            backlog,
            options,
            arrivals: 0.into(),
            wants_channel: false.into(),
            observer,
        }
    }

    pub fn options(&self) -> Options {
        self.options.lock().clone()
    }

    /// Like Linux, admits one more than the backlog.
    pub fn reserve(&self) -> Option<Place> {
        let taken = Arc::strong_count(&self.places) - 1;
        (taken <= self.backlog && self.observer.is_welcoming()).then(|| Place { _counted: self.places.clone() })
    }

    pub fn ask_for_channel(&self) {
        self.wants_channel.store(true, Ordering::Relaxed);
    }

    pub fn push(&self, stream: Stream, place: Place) {
        let mut guard = self.ready.lock();
        let Some(ready) = guard.as_mut() else {
            drop(guard);
            return stream.reset();
        };
        ready.push_back((stream, place));
        self.arrivals.fetch_add(1, Ordering::Release);
        drop(guard);
        self.observer.changed();
    }

    pub fn pop(&self) -> Option<Stream> {
        self.ready.lock().as_mut()?.pop_front().map(|(stream, _)| stream)
    }

    fn len(&self) -> usize {
        self.ready.lock().as_ref().map_or(0, VecDeque::len)
    }

    pub fn close(&self) {
        let unaccepted = self.ready.lock().take();
        unaccepted.into_iter().flatten().for_each(|(stream, _)| stream.reset());
    }
}
