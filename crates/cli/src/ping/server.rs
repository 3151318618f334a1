//! The server. Its first thread takes every connection's events, and starts, stops and joins the sessions.

use super::Options;
use super::interrupt::Interrupt;
use super::link::wait;
use super::session::{self, Signals};
use super::summary::Latencies;
use crate::output::{self, Context, Outcome};
use rdma::verbs::{CmEvent, EventChannel, EventKind, Id};
use rustix::event::{EventfdFlags, eventfd};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::thread::{self, Scope, ScopedJoinHandle};

const BACKLOG: u16 = 1024;
const LISTENER: usize = 0;

struct EventFd(OwnedFd);

impl EventFd {
    fn new() -> Result<Self, String> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map(Self).context("cannot make an eventfd")
    }

    fn notify(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

struct RunningSession<'scope> {
    thread: ScopedJoinHandle<'scope, (Latencies, Result<(), String>)>,
    disconnected: Arc<EventFd>,
    name: String,
}

struct Server<'scope, 'outer> {
    options: &'scope Options,
    scope: &'scope Scope<'scope, 'outer>,
    stop: &'scope EventFd,
    /// A session's thread notifies this after it has sent its token to `ended`.
    has_ended: &'scope EventFd,
    ended: (mpsc::Sender<usize>, mpsc::Receiver<usize>),
    /// Keyed by the token of the connection's events, which is the client's serial number.
    sessions: HashMap<usize, RunningSession<'scope>>,
    clients: usize,
    failures: usize,
    latencies: Latencies,
}

impl Server<'_, '_> {
    fn fail(&mut self, client: &str, failure: &str) {
        self.failures += 1;
        output::error(&format!("{client}: {failure}"));
    }

    fn start_session(&mut self, request: &Arc<Id>, name: String) -> Result<(), String> {
        let (token, disconnected, mut latencies) = (self.clients, Arc::new(EventFd::new()?), Latencies::new()?);
        request.set_token(token);
        let (options, stop, has_ended) = (self.options, self.stop, self.has_ended);
        let (request, disconnect_fd, ended) = (request.clone(), disconnected.clone(), self.ended.0.clone());
        let serve = move || {
            let signals = Signals { disconnected: disconnect_fd.0.as_fd(), stop: stop.0.as_fd() };
            let outcome = session::serve(options, &request, signals, &mut latencies);
            drop(request);
            let _ = ended.send(token);
            has_ended.notify();
            (latencies, outcome)
        };
        let thread = thread::Builder::new().spawn_scoped(self.scope, serve).context("cannot start a thread")?;
        self.sessions.insert(token, RunningSession { thread, disconnected, name });
        Ok(())
    }

    fn admit(&mut self, request: Id) {
        if !self.options.persistent && self.clients != 0 {
            return request.reject();
        }
        self.clients += 1;
        let name = request.addresses().map_or("a client".into(), |(_, peer)| format!("client {peer}"));
        let request = Arc::new(request);
        if let Err(failure) = self.start_session(&request, name.clone()) {
            request.reject();
            self.fail(&name, &failure);
        }
    }

    fn join(&mut self, token: usize) {
        let Some(RunningSession { thread, name, .. }) = self.sessions.remove(&token) else { return };
        let (latencies, outcome) = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        self.latencies.add(&latencies);
        outcome.unwrap_or_else(|failure| self.fail(&name, &failure));
    }

    fn pump(&mut self, channel: &Arc<EventChannel>, interrupt: &Interrupt) -> Result<(), String> {
        while self.options.persistent || self.clients == 0 || !self.sessions.is_empty() {
            if let Some([_, _, true]) = wait([channel.fd(), self.has_ended.0.as_fd(), interrupt.as_fd()], None)? {
                break;
            }
            self.has_ended.clear();
            while let Ok(token) = self.ended.1.try_recv() {
                self.join(token);
            }
            match channel.next_event() {
                Some(CmEvent { kind: EventKind::Request(request), .. }) => self.admit(request),
                Some(CmEvent { kind: EventKind::DeviceRemoved, .. }) => return Err("the device was removed".into()),
                None
                | Some(CmEvent { kind: EventKind::Established | EventKind::AddressMoved | EventKind::Other, .. }) => {}
                Some(CmEvent { token, .. }) => {
                    self.sessions.get(&token).iter().for_each(|session| session.disconnected.notify())
                }
            }
        }
        Ok(())
    }

    fn run(mut self, channel: &Arc<EventChannel>, interrupt: &Interrupt) -> Outcome {
        let is_sound = self.pump(channel, interrupt).inspect_err(|failure| output::error(failure)).is_ok();
        self.stop.notify();
        self.sessions.keys().copied().collect::<Vec<_>>().into_iter().for_each(|token| self.join(token));
        let has_passed = is_sound && self.failures == 0 && (self.options.persistent || self.latencies.rounds() != 0);
        self.latencies.conclude(&format!("{} clients, {} with errors", self.clients, self.failures), has_passed)
    }
}

pub fn run(options: &Options, channel: &Arc<EventChannel>, interrupt: &Interrupt, address: SocketAddr) -> Outcome {
    let listener = Id::new(channel, LISTENER).context("cannot make an id")?;
    listener.bind(address).and_then(|()| listener.listen(BACKLOG)).context(format!("cannot listen on {address}"))?;
    output::print(&format!("listening on {address}\n"))?;
    let (stop, has_ended, latencies) = (&EventFd::new()?, &EventFd::new()?, Latencies::new()?);
    thread::scope(|scope| {
        let (ended, sessions) = (mpsc::channel(), HashMap::new());
        Server { options, scope, stop, has_ended, ended, sessions, clients: 0, failures: 0, latencies }
            .run(channel, interrupt)
    })
}
