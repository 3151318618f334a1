//! The RDMA state of one process. It starts afresh in a forked child, and after a change of user.

use std::net::IpAddr;
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use once_cell::race::OnceBox;
use rustix::process::Pid;
use rustix::thread::{Timespec, nanosleep};

use super::cm::{Destinations, Quotas};
use super::connection::{LINGER_AT_EXIT, SILENCE_LIMIT};
use super::service::{self, Service, ServiceHandle};
use crate::verbs::{self, EventChannel, Id, Library, sysfs};
use runtime::lock::Lock;
use runtime::log::info;
use sys::clock::Deadline;
use sys::{Errno, Result, tasks};

/// The head of a list of `Host`s, linked by `successor`: first those inherited from ancestors that used RDMA, then this
/// process's own. The last is the current one.
static FIRST: OnceBox<Host> = OnceBox::new();
/// Limits the `Host`s that changes of user create. Two threads with different credentials would otherwise
/// replace each other's for ever.
const MOST_OWN_HOSTS: usize = 4;

#[derive(Default)]
pub struct Host {
    pub destinations: Lock<Destinations>,
    pub quotas: Lock<Quotas>,
    pub pinned_by_links: AtomicUsize,
    library: Lock<Option<std::result::Result<&'static Library, String>>>,
    service_thread: Lock<ServiceThread>,
    inherited: AtomicBool,
    /// The user has changed. This host keeps its existing connections, and new ones go to its successor.
    retired: AtomicBool,
    successor: OnceBox<Host>,
}

#[derive(Default)]
struct ServiceThread {
    service: Weak<Service>,
    thread: Option<JoinHandle<Pid>>,
    finished: bool,
}

impl ServiceThread {
    /// The caller may be that thread itself, which runs the exit handlers if it was the last.
    fn join(&mut self) -> Option<Pid> {
        self.thread.take().filter(|thread| thread.as_pthread_t() != runtime::background::current())?.join().ok()
    }
}

impl Host {
    fn slot() -> &'static OnceBox<Self> {
        let mut slot = &FIRST;
        while let Some(host) = slot.get().filter(|host| host.is_inherited() || host.retired.load(Ordering::Relaxed)) {
            slot = &host.successor;
        }
        slot
    }

    pub fn current() -> &'static Self {
        Self::slot().get_or_init(Box::default)
    }

    /// This process's hosts, oldest first.
    pub fn own() -> impl Iterator<Item = &'static Self> {
        std::iter::successors(FIRST.get(), |host| host.successor.get()).filter(|host| !host.is_inherited())
    }

    /// The host for a new connection or listener. If the user has changed, the kernel refuses the current host's device
    /// files, so this starts a new host.
    pub fn usable() -> &'static Self {
        let host = Self::current();
        if host.service().is_some_and(|service| service.was_started_by_another_user())
            && Self::own().count() < MOST_OWN_HOSTS
        {
            host.retired.store(true, Ordering::Relaxed);
        }
        Self::current()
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

    /// Starts the service thread unless it is running. It keeps running at least until the handle is dropped.
    pub fn service_handle(&'static self) -> Result<ServiceHandle> {
        let mut service_thread = self.service_thread.lock();
        if service_thread.finished {
            return Err(Errno::NODEV);
        }
        if let Some(service_handle) = service_thread.service.upgrade().and_then(Service::service_handle) {
            return Ok(service_handle);
        }
        // The previous service thread, if any, has decided to stop, so this join does not wait for long.
        service_thread.join();
        runtime::sole::end();
        let (service_handle, thread) = service::start(&self.destinations)?;
        (service_thread.service, service_thread.thread) = (Arc::downgrade(&service_handle.service), Some(thread));
        Ok(service_handle)
    }

    pub fn finish(&self) {
        let finished = ServiceThread { finished: true, ..ServiceThread::default() };
        let mut service_thread = std::mem::replace(&mut *self.service_thread.lock(), finished);
        if let Some(service) = service_thread.service.upgrade() {
            service.registry.begin_exit();
        }
        service_thread.join();
    }

    fn service(&self) -> Option<Arc<Service>> {
        self.service_thread.lock().service.upgrade()
    }

    fn stop_if_unused(&self) {
        let mut service_thread = self.service_thread.lock();
        if service_thread.service.upgrade().is_none_or(|service| service.registry.dismiss()) {
            // The kernel goes on counting a joined thread for a moment, and has no event for the end of that.
            let (ended, deadline) = (service_thread.join(), Deadline::after(Some(Duration::from_secs(1))));
            while ended.is_some_and(|thread| !tasks::is_gone(thread)) && !deadline.has_passed() {
                std::thread::yield_now();
            }
        }
    }

    pub fn abandon(&self) {
        self.inherited.store(true, Ordering::Relaxed);
    }
}

/// At exit: closes every stream, waits until accepted bytes and disconnect messages have completed or the
/// peer has stalled for too long, and joins the service thread. Other threads may still be inside calls.
pub fn finish() {
    Host::own().for_each(Host::finish);
}

/// Before an exec: waits until the peers' devices have every byte that a direct rsocket has accepted, or until nothing has
/// moved for too long. Returns whether they have. The connections stay open, since the exec may fail.
pub fn deliver() -> bool {
    let (mut least, mut deadline, silence) = (usize::MAX, Deadline::after(None), Deadline::after(Some(SILENCE_LIMIT)));
    loop {
        let connections = Host::own().filter_map(Host::service).flat_map(|service| service.registry.connections());
        let left = connections.map(|connection| connection.flush(silence.has_passed())).sum();
        if left < least {
            (least, deadline) = (left, Deadline::after(Some(LINGER_AT_EXIT)));
        }
        if left == 0 || deadline.has_passed() {
            return left == 0;
        }
        // The completion channels belong to the program's own waits.
        let _ = nanosleep(&Timespec { tv_sec: 0, tv_nsec: 200_000 });
    }
}

/// Ends our thread, and closes the devices, unless a direct rsocket, a listener or a link needs them.
pub fn stop_if_unused() {
    Host::own().for_each(Host::stop_if_unused);
}

/// How many threads we have now.
pub fn thread_count() -> u64 {
    let runs = |host: &&Host| host.service_thread.lock().thread.as_ref().is_some_and(|thread| !thread.is_finished());
    Host::own().filter(runs).count() as u64
}

/// Whether there is a device, and libraries to use it with. If not, the reason is logged.
pub fn has_device() -> bool {
    Host::current().library().is_ok()
}

/// Whether `local` belongs to an iWARP device, where TCP and RDMA share one port space. The wildcard
/// address belongs to every device.
pub fn is_iwarp(local: IpAddr) -> bool {
    let (local, devices) = (local.to_canonical(), sysfs::iwarp_flags());
    if local.is_loopback() || !devices.contains(&true) {
        return false;
    }
    let bind_and_check = || {
        let id = Id::new(&Arc::new(EventChannel::new(Host::current().library()?)?), 0)?;
        id.bind((local, 0).into()).map(|()| id.is_iwarp())
    };
    local.is_unspecified() || bind_and_check().unwrap_or(false)
}

/// Call it in a forked child, after the fork handlers have released their locks. It marks the parent's RDMA state as
/// inherited, and closes the child's copies of its descriptors.
pub fn forget_after_fork() {
    Host::own().for_each(Host::abandon);
    verbs::close_inherited();
}
