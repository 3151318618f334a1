//! The service thread, as other threads see it.
//!
//! It runs while a connection, a lease or pooled memory exists.
//! Locks are taken in this order: manager, connection, agenda.

mod worker;

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::thread::{Pid, gettid};
use worker::Worker;

use super::cm::Manager;
use super::connection::Connection;
use super::host::Host;
use crate::verbs::{Library, Uninherited};
use runtime::lock::Lock;
use runtime::signal;
use sys::{Errno, Result};

/// Names a connection or a listener in events. None is reused, so a late event finds nothing.
pub type Token = usize;

const WAKE: Token = 0;
const MANAGER: Token = 1;

/// Held while the thread is not waiting.
static AT_WORK: Lock<()> = Lock::new(());

/// Held across a fork, or the child could inherit a lock of libibverbs that nobody will release.
pub fn freeze() -> impl Sized {
    AT_WORK.lock()
}

pub struct Service {
    pub host: &'static Host,
    epoll: Uninherited,
    wake: Uninherited,
    next_token: AtomicUsize,
    manager: Lock<Option<Manager>>,
    /// The manager has work of which its channel will not tell.
    is_manager_due: AtomicBool,
    agenda: Lock<Agenda>,
}

#[derive(Default)]
struct Agenda {
    connections: BTreeMap<Token, Arc<Connection>>,
    visits: Vec<Token>,
    leases: usize,
    exiting_thread: Option<Pid>,
    stopped: bool,
}

impl Agenda {
    fn takes_work(&self) -> bool {
        !self.stopped && self.exiting_thread.is_none()
    }
}

/// Keeps the thread running.
pub struct Lease {
    pub service: Arc<Service>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut agenda = self.service.agenda.lock();
        agenda.leases -= 1;
        if agenda.leases == 0 && agenda.connections.is_empty() {
            drop(agenda);
            self.service.wake();
        }
    }
}

impl Service {
    pub fn start(host: &'static Host) -> Result<(Lease, JoinHandle<()>)> {
        let epoll = Uninherited::new(epoll::create(CreateFlags::CLOEXEC)?)?;
        let wake = Uninherited::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)?;
        epoll::add(&epoll, &wake, EventData::new_u64(WAKE as u64), EventFlags::IN)?;
        let (next_token, agenda) =
            (AtomicUsize::new(MANAGER + 1), Lock::new(Agenda { leases: 1, ..Agenda::default() }));
        let (manager, is_manager_due) = (Lock::new(None), false.into());
        let service = Arc::new(Self { host, epoll, wake, next_token, manager, is_manager_due, agenda });
        let worker = Worker::new(service.clone());
        let thread =
            signal::with_all_blocked(|| thread::Builder::new().name("rsrs-rdma".into()).spawn(|| worker.run()));
        Ok((Lease { service }, thread.map_err(|_| Errno::NOMEM)?))
    }

    /// `None` if the thread has stopped or is about to.
    pub fn lease(self: Arc<Self>) -> Option<Lease> {
        let mut agenda = self.agenda.lock();
        agenda.takes_work().then(|| {
            agenda.leases += 1;
            Lease { service: self.clone() }
        })
    }

    pub fn new_token(&self) -> Token {
        self.next_token.fetch_add(1, Ordering::Relaxed)
    }

    /// Runs `action` on the connection manager, which is opened on first need.
    pub fn with_manager<R>(
        &self,
        library: &'static Library,
        action: impl FnOnce(&mut Manager) -> Result<R>,
    ) -> Result<R> {
        let mut slot = self.manager.lock();
        if !self.agenda.lock().takes_work() {
            return Err(Errno::NODEV);
        }
        let manager = match &mut *slot {
            Some(manager) => manager,
            None => {
                let manager = Manager::new(library)?;
                // By edge, since a change of user leaves the channel readable and impossible to read.
                let flags = EventFlags::IN | EventFlags::ET;
                epoll::add(&self.epoll, manager.channel(), EventData::new_u64(MANAGER as u64), flags)?;
                slot.insert(manager)
            }
        };
        action(manager)
    }

    /// Destroys the connection manager's id for `token`.
    pub fn forget_id(&self, token: Token) {
        if let Some(manager) = self.manager.lock().as_mut() {
            manager.forget(token);
        }
    }

    pub fn equip_caller(&self, listener: Token) -> Result<()> {
        self.manager.lock().as_mut().map_or(Ok(()), |manager| manager.equip_caller(listener))?;
        self.wake_for_manager();
        Ok(())
    }

    /// Returns whether any was pinned.
    pub fn free_idle_memory(&self) -> bool {
        self.manager.lock().as_mut().is_some_and(|manager| manager.pool.drain())
    }

    /// Keeps the connection until a visit releases it.
    pub fn adopt(&self, connection: &Arc<Connection>) -> Result<()> {
        let mut agenda = self.agenda.lock();
        if !agenda.takes_work() {
            return Err(Errno::NODEV);
        }
        agenda.connections.insert(connection.token, connection.clone());
        drop(agenda);
        self.request_visit(connection.token);
        Ok(())
    }

    pub fn request_visit(&self, token: Token) {
        let mut agenda = self.agenda.lock();
        agenda.visits.push(token);
        // A longer list means that a wake-up is on its way already.
        if agenda.visits.len() == 1 {
            drop(agenda);
            self.wake();
        }
    }

    #[cfg(any(test, feature = "sim"))]
    pub fn await_visits(&self) {
        while !self.agenda.lock().visits.is_empty() {
            thread::yield_now();
        }
        drop(AT_WORK.lock());
    }

    /// Closes every connection. The thread stops when they are finished, whatever leases remain.
    pub fn begin_exit(&self) {
        let mut agenda = self.agenda.lock();
        agenda.exiting_thread = Some(gettid());
        let connections: Vec<_> = agenda.connections.values().cloned().collect();
        drop(agenda);
        for connection in connections {
            connection.close(false);
            // One that was closed before has a shorter deadline now.
            self.request_visit(connection.token);
        }
        self.wake();
    }

    pub fn is_exiting_thread(&self) -> bool {
        self.agenda.lock().exiting_thread == Some(gettid())
    }

    fn wake_for_manager(&self) {
        self.is_manager_due.store(true, Ordering::Release);
        self.wake();
    }

    fn wake(&self) {
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }

    /// Asks for one event. The registration ends when the descriptor is closed.
    fn watch(&self, channel: BorrowedFd, token: Token) -> Result<()> {
        let (data, flags) = (EventData::new_u64(token as u64), EventFlags::IN | EventFlags::ONESHOT);
        epoll::modify(&self.epoll, channel, data, flags).or_else(|_| epoll::add(&self.epoll, channel, data, flags))
    }
}
