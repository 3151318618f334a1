//! The service thread, as other threads see it.
//!
//! It runs while a connection, a `ServiceHandle` or pooled memory exists. Locks are taken in this order: manager,
//! connection, registry, scheduler.

mod worker;

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
pub use worker::start;

use crate::cm::{Destinations, Manager};
use crate::registry::Registry;
use crate::scheduler::{MANAGER, Scheduler, Token, WAKE};
use crate::verbs::{Library, Uninherited};
use runtime::lock::Lock;
use sys::{Errno, Result};

/// The service thread holds this at all times, except while it sleeps in `epoll_wait`.
static WORKING: Lock<()> = Lock::new(());

/// Pauses the service thread until the result is dropped. The fork handlers hold it. Otherwise the child could inherit
/// a libibverbs lock that this thread held, and nobody would release it.
pub fn freeze() -> impl Sized {
    WORKING.lock()
}

pub struct Service {
    pub registry: Arc<Registry>,
    destinations: &'static Lock<Destinations>,
    epoll: Uninherited,
    manager: Lock<Option<Manager>>,
    /// The service thread must call `Manager::handle_event`, although epoll will not report the manager's channel.
    is_manager_due: AtomicBool,
}

/// Keeps the thread running.
pub struct ServiceHandle {
    pub service: Arc<Service>,
}

impl Drop for ServiceHandle {
    fn drop(&mut self) {
        self.service.registry.remove_handle();
    }
}

impl Service {
    fn new(destinations: &'static Lock<Destinations>) -> Result<Self> {
        let epoll = Uninherited::new(epoll::create(CreateFlags::CLOEXEC)?)?;
        let scheduler = Scheduler::new()?;
        epoll::add(&epoll, scheduler.wake_fd(), EventData::new_u64(WAKE as u64), EventFlags::IN)?;
        let registry = Arc::new(Registry::new(scheduler));
        Ok(Self { registry, destinations, epoll, manager: Lock::new(None), is_manager_due: false.into() })
    }

    /// `None` if the thread has stopped or is about to.
    pub fn service_handle(self: Arc<Self>) -> Option<ServiceHandle> {
        self.registry.add_handle().then(|| ServiceHandle { service: self })
    }

    pub fn scheduler(&self) -> &Arc<Scheduler> {
        &self.registry.scheduler
    }

    /// Runs `action` on the connection manager, which is opened on first need.
    pub fn with_manager<R>(
        &self,
        library: &'static Library,
        action: impl FnOnce(&mut Manager) -> Result<R>,
    ) -> Result<R> {
        let mut slot = self.manager.lock();
        if !self.registry.takes_work() {
            return Err(Errno::NODEV);
        }
        let manager = match &mut *slot {
            Some(manager) => manager,
            None => {
                let manager = Manager::new(library, &self.registry, self.destinations)?;
                // Edge-triggered, because after a change of user the channel stays readable while every read fails. A
                // level-triggered entry would make the thread spin.
                let flags = EventFlags::IN | EventFlags::ET;
                epoll::add(&self.epoll, manager.channel(), EventData::new_u64(MANAGER as u64), flags)?;
                slot.insert(manager)
            }
        };
        action(manager)
    }

    pub fn was_started_by_another_user(&self) -> bool {
        self.manager.lock().as_ref().is_some_and(Manager::was_opened_by_another_user)
    }

    /// Destroys the connection manager's id for `token`.
    pub fn forget_id(&self, token: Token) {
        if let Some(manager) = self.manager.lock().as_mut() {
            manager.forget(token);
        }
    }

    pub fn create_request_channel(&self, listener: Token) -> Result<()> {
        self.manager.lock().as_mut().map_or(Ok(()), |manager| manager.create_request_channel(listener))?;
        self.wake_for_manager();
        Ok(())
    }

    /// Frees the pool's idle memory, and returns whether there was any.
    pub fn free_idle_memory(&self) -> bool {
        self.manager.lock().as_mut().is_some_and(|manager| manager.pool.drain())
    }

    #[cfg(any(test, feature = "sim"))]
    pub fn await_requests(&self) {
        while self.scheduler().has_requests() {
            std::thread::yield_now();
        }
        drop(WORKING.lock());
    }

    fn wake_for_manager(&self) {
        self.is_manager_due.store(true, Ordering::Release);
        self.scheduler().wake();
    }

    /// Makes the thread serve `token` once, when `channel` turns readable. Closing the descriptor ends the
    /// registration.
    fn watch(&self, channel: BorrowedFd, token: Token) -> Result<()> {
        let (data, flags) = (EventData::new_u64(token as u64), EventFlags::IN | EventFlags::ONESHOT);
        epoll::modify(&self.epoll, channel, data, flags).or_else(|_| epoll::add(&self.epoll, channel, data, flags))
    }
}
