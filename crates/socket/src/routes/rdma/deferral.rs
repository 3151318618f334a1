//! Keeps the service thread from raising the gate, which would wake the sleepers of every other socket.

use crate::common::Notifier;
use rdma::Observer;
use runtime::thread;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

pub struct DeferringNotifier {
    notifier: Arc<Notifier>,
    /// The identity of the thread that is inside `collect`, or zero. Only that thread uses `has_news`.
    collector: AtomicUsize,
    has_news: AtomicBool,
    changes: AtomicUsize,
}

impl DeferringNotifier {
    pub fn new(notifier: Arc<Notifier>) -> Self {
        Self { notifier, collector: 0.into(), has_news: false.into(), changes: 0.into() }
    }

    /// Runs `body`, and returns whether that would have notified. The caller must then wake the socket's waiters. Only one
    /// thread may call this.
    pub fn collect(&self, body: impl FnOnce()) -> bool {
        self.collector.store(thread::identity(), Relaxed);
        body();
        self.collector.store(0, Relaxed);
        self.has_news.swap(false, Relaxed)
    }

    /// A thread of the child may get the identity of the parent's service thread.
    pub fn reset_in_child(&self) {
        self.collector.store(0, Relaxed);
    }

    /// Counts the calls of `changed`, which follows each poll that takes a completion.
    pub fn changes(&self) -> usize {
        self.changes.load(Relaxed)
    }

    pub fn changed(&self) {
        self.changes.fetch_add(1, Relaxed);
        match self.collector.load(Relaxed) == thread::identity() {
            true => self.has_news.store(true, Relaxed),
            false => self.notifier.changed(),
        }
    }
}
