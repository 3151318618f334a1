//! The service thread's loop.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{Timespec, epoll};
use rustix::process::Pid;
use rustix::thread::gettid;

use super::{Service, ServiceHandle, WORKING};
use crate::cm::{Destinations, Manager, Outcome};
use crate::connection::{NextService, RdmaConnection};
use crate::scheduler::{MANAGER, Token, WAKE};
use runtime::lock::Lock;
use runtime::signal;
use sys::{Errno, Result, clock};

/// How long the service thread waits for another call of the application's before it posts the backlog itself. The wait
/// doubles, up to `LAST_STANDBY`, while the application keeps calling.
const FIRST_STANDBY: Duration = Duration::from_millis(1);
const LAST_STANDBY: Duration = Duration::from_millis(4);
/// The most events in one pass of the loop, so that a flood of connect requests cannot starve the connections.
const EVENTS_PER_PASS: usize = 64;

struct Timer {
    due: Instant,
    standby: Duration,
}

struct Worker {
    service: Arc<Service>,
    timers: BTreeMap<Token, Timer>,
    /// When the oldest pooled memory is to be freed.
    expiry: Option<Instant>,
}

/// Starts a service thread. It runs at least until the handle is dropped, and its result is its thread id.
pub fn start(destinations: &'static Lock<Destinations>) -> Result<(ServiceHandle, JoinHandle<Pid>)> {
    let service = Arc::new(Service::new(destinations)?);
    let worker = Worker { service: service.clone(), timers: BTreeMap::new(), expiry: None };
    let thread = signal::with_all_blocked(|| thread::Builder::new().name("rsrs-rdma".into()).spawn(|| worker.run()));
    Ok((ServiceHandle { service }, thread.map_err(|_| Errno::NOMEM)?))
}

impl Worker {
    fn run(mut self) -> Pid {
        while !self.service.registry.stop_if_idle(self.expiry.is_some()) {
            let mut due = self.wait();
            let _working = WORKING.lock();
            // Handle these before the timers, so that a connect whose answer has arrived does not time out.
            if self.service.is_manager_due.swap(false, Ordering::Acquire) || due.contains(&MANAGER) {
                self.handle_connection_events();
                self.expire_pool();
            }
            let now = clock::now();
            due.extend(self.timers.iter().filter(|(_, timer)| timer.due <= now).map(|(&token, _)| token));
            self.service.scheduler().take_requests(&mut due);
            due.sort_unstable();
            due.dedup();
            due.into_iter().for_each(|token| self.serve(token));
            if self.expiry.is_some_and(|expiry| expiry <= now) {
                self.expire_pool();
            }
        }
        let _working = WORKING.lock();
        let manager = self.service.manager.lock().take();
        drop(manager);
        gettid()
    }

    fn expire_pool(&mut self) {
        self.expiry = self.service.manager.lock().as_mut().and_then(|manager| manager.pool.expire(clock::now()));
    }

    fn wait(&self) -> Vec<Token> {
        let next = self.timers.values().map(|timer| timer.due).chain(self.expiry).min();
        let timeout = next.and_then(|next| Timespec::try_from(next.saturating_duration_since(clock::now())).ok());
        let mut events = [MaybeUninit::uninit(); EVENTS_PER_PASS];
        let Ok((events, _)) = epoll::wait(&self.service.epoll, &mut events, timeout.as_ref()) else {
            return Vec::new();
        };
        let ready: Vec<_> = events.iter().map(|event| event.data.u64() as Token).collect();
        if ready.contains(&WAKE) {
            self.service.scheduler().clear_wake();
        }
        ready
    }

    fn serve(&mut self, token: Token) {
        let last_standby = self.timers.remove(&token).map_or(Duration::ZERO, |timer| timer.standby);
        let Some((connection, exiting)) = self.service.registry.get(token) else { return };
        let timer = match connection.serve(exiting, |channel| self.service.watch(channel, token)) {
            NextService::Never => return,
            NextService::Release(error) => return self.release(&connection, error),
            NextService::At(due) => Timer { due, standby: Duration::ZERO },
            NextService::Standby => {
                let standby = (last_standby * 2).clamp(FIRST_STANDBY, LAST_STANDBY);
                Timer { due: clock::now() + standby, standby }
            }
        };
        self.timers.insert(token, timer);
    }

    fn release(&mut self, connection: &RdmaConnection, error: Errno) {
        let dialled = self.service.manager.lock().as_ref().and_then(|manager| manager.dialled(connection.token));
        if let Some(remote) = dialled {
            self.service.destinations.lock().record_failure(remote, error, clock::now());
        }
        connection.release(error);
        self.service.forget_id(connection.token);
        self.expire_pool();
        self.timers.remove(&connection.token);
        self.service.registry.remove(connection.token);
    }

    /// Outcomes are applied with the manager unlocked, because they call observers.
    fn handle_connection_events(&mut self) {
        for _ in 0..EVENTS_PER_PASS {
            let outcome = self.service.manager.lock().as_mut().and_then(Manager::handle_event);
            match outcome {
                None => return,
                Some(Outcome::Nothing) => {}
                Some(Outcome::Established { connection, transport, addresses: (local, peer), listener, lost }) => {
                    self.timers.remove(&connection.token);
                    connection.establish(*transport, local, peer);
                    if lost {
                        connection.lose_peer();
                    }
                    if let Some((queue, slot)) = listener {
                        queue.push(connection, slot);
                    }
                }
                Some(Outcome::Failed(connection, error)) => self.release(&connection, error),
                Some(Outcome::Lost(connection)) => {
                    connection.lose_peer();
                    // If the connection is closing, the peer's disconnect may be all that it was waiting for.
                    self.service.scheduler().request_service(connection.token);
                }
            }
        }
        self.service.wake_for_manager();
    }
}
