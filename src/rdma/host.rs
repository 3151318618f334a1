//! The RDMA state of one process. A forked child abandons its parent's and starts afresh.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use once_cell::race::OnceBox;

use super::cm::Destinations;
use super::promotion::Quotas;
use super::service::{Lease, Service};
use crate::sys::lock::Lock;
use crate::sys::log::info;
use crate::sys::verbs::{self, Library, sysfs};
use crate::sys::{Errno, Result};

/// The first of a chain that has one host for each forebear that used RDMA. The last is this process's.
static FIRST: OnceBox<Host> = OnceBox::new();

#[derive(Default)]
pub struct Host {
    pub destinations: Lock<Destinations>,
    pub quotas: Lock<Quotas>,
    pub promoted_links: AtomicU64,
    library: Lock<Option<std::result::Result<&'static Library, String>>>,
    worker: Lock<Worker>,
    inherited: AtomicBool,
    successor: OnceBox<Host>,
}

#[derive(Default)]
struct Worker {
    service: Weak<Service>,
    thread: Option<JoinHandle<()>>,
    finished: bool,
}

impl Worker {
    fn join(&mut self) {
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Host {
    fn slot() -> &'static OnceBox<Self> {
        let mut slot = &FIRST;
        while let Some(host) = slot.get().filter(|host| host.is_inherited()) {
            slot = &host.successor;
        }
        slot
    }

    pub fn current() -> &'static Self {
        Self::slot().get_or_init(Box::default)
    }

    pub fn is_inherited(&self) -> bool {
        self.inherited.load(Ordering::Relaxed)
    }

    pub fn library(&self) -> Result<&'static Library> {
        let mut library = self.library.lock();
        if library.is_none() && !sysfs::has_device() {
            info!("rdma: not available: no device");
            return Err(Errno::NODEV);
        }
        library.get_or_insert_with(Library::load).as_ref().copied().map_err(|reason| {
            info!("rdma: not available: {reason}");
            Errno::NODEV
        })
    }

    /// Starts the service thread unless it is running, and keeps it running.
    pub fn lease(&'static self) -> Result<Lease> {
        let mut worker = self.worker.lock();
        if worker.finished {
            return Err(Errno::NODEV);
        }
        if let Some(lease) = worker.service.upgrade().and_then(Service::lease) {
            return Ok(lease);
        }
        // The last thread has nothing left but to return.
        worker.join();
        let (lease, thread) = Service::start(self)?;
        (worker.service, worker.thread) = (Arc::downgrade(&lease.service), Some(thread));
        Ok(lease)
    }

    pub fn finish(&self) {
        let finished = Worker { finished: true, ..Worker::default() };
        let mut worker = std::mem::replace(&mut *self.worker.lock(), finished);
        if let Some(service) = worker.service.upgrade() {
            service.begin_exit();
        }
        worker.join();
    }

    pub fn abandon(&self) {
        self.inherited.store(true, Ordering::Relaxed);
    }
}

/// At exit: closes every stream, waits until accepted bytes and disconnect messages have completed or the
/// peer has stalled for too long, and joins the service thread. Other threads may still be inside calls.
pub fn finish() {
    if let Some(host) = Host::slot().get() {
        host.finish();
    }
}

/// Whether there is a device, and libraries to use it with. If not, the reason is logged.
pub fn has_device() -> bool {
    Host::current().library().is_ok()
}

/// In a forked child, once the locks that were held across the fork are free again.
pub fn forget_after_fork() {
    if let Some(host) = Host::slot().get() {
        host.abandon();
        verbs::close_inherited();
    }
}
