//! Finds the peer on RDMA. A connection that is looking is still the kernel's alone.

use super::{Ear, Inner, Promoted};
use crate::rdma;
use crate::rdma::promotion::{Meeting, Role, Secrets};
use crate::socket::Socket;
use crate::socket::path::Reason;
use crate::socket::state::State;
use crate::sys::critical::shielded;
use crate::sys::log::debug;
use crate::sys::settings::settings;
use crate::sys::tcp::{self, Addresses};
use crate::sys::verbs::sysfs;
use crate::sys::{Errno, Fd, Result, clock};
use rustix::rand::{GetRandomFlags, getrandom};
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant};

/// The pause doubles after each failure, so the attempts are spread over about a minute.
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const MOST_ATTEMPTS: u32 = 12;
const MOST_DOUBLINGS: u32 = 7;
const PAUSE_WITHOUT_MEMORY: Duration = Duration::from_secs(1);
/// A meeting ends once its connection has made no calls for this long.
const IDLE_LIMIT: Duration = Duration::from_secs(5);

/// When the search wants its next step.
pub enum Progress {
    Soon,
    Eventually,
    Never,
}

pub struct Search {
    meeting: Option<Meeting>,
    attempts: u32,
    /// A peer that is known to answer may be away for long, as during a save in the background.
    has_succeeded: bool,
    not_before: Instant,
    last_step: Instant,
    pub reason: Reason,
}

impl Search {
    pub fn new() -> Self {
        let now = clock::now();
        Self {
            meeting: None,
            attempts: 0,
            has_succeeded: false,
            not_before: now,
            last_step: now,
            reason: Reason::NoPeerLibrary,
        }
    }

    pub fn is_meeting(&self) -> bool {
        self.meeting.is_some()
    }

    pub fn succeeded(&mut self) {
        (self.attempts, self.not_before, self.reason) = (0, clock::now(), Reason::PeerOnTcp);
        self.has_succeeded = true;
    }

    pub fn stop(&mut self, reason: Reason) {
        (self.meeting, self.reason) = (None, reason);
    }

    pub fn expire(&mut self, now: Instant) {
        if self.meeting.take_if(|_| now.duration_since(self.last_step) >= IDLE_LIMIT).is_some() {
            self.reason = Reason::NotBusy;
        }
    }

    /// Every attempt counts as a failure until its link is proven.
    fn count_attempt(&mut self) {
        self.not_before = clock::now() + FIRST_PAUSE * (1 << self.attempts);
        self.attempts += u32::from(!self.has_succeeded || self.attempts < MOST_DOUBLINGS);
    }

    fn failed(&mut self, addresses: Addresses, error: Errno) {
        debug!("connection {addresses}: no RDMA link: {error}");
        self.meeting = None;
        self.reason = if error == Errno::NOMEM { Reason::NoResources } else { Reason::NoPeerLibrary };
        if error == Errno::NOMEM {
            self.not_before = clock::now() + PAUSE_WITHOUT_MEMORY;
        } else {
            self.count_attempt();
        }
    }
}

/// Whether RDMA is allowed and could reach the peer. It loads no library.
pub fn may_find_link(addresses: Addresses) -> bool {
    let Addresses { local, peer } = addresses.canonical();
    // Within one host, shared memory has its turn for as long as it takes.
    let is_for_shm = local.ip() == peer.ip() && settings().transports.shm;
    settings().transports.rdma && !peer.ip().is_loopback() && !is_for_shm && sysfs::has_device()
}

fn traffic_class(fd: Fd, addresses: Addresses) -> Option<u8> {
    let own = match addresses.canonical().peer.is_ipv4() {
        true => tcp::integer_option(fd, libc::IPPROTO_IP, libc::IP_TOS),
        false => tcp::integer_option(fd, libc::IPPROTO_IPV6, libc::IPV6_TCLASS),
    };
    settings().rdma_tos.or(own.ok().filter(|&class| class > 0).map(|class| class as u8))
}

impl State {
    pub fn begin_search(&mut self, socket: &Socket, fd: Fd, addresses: Addresses) {
        self.promoted = Some(socket.promoted.get_or_init(|| Promoted::new(fd, addresses)).clone());
        self.promoted.iter().for_each(|promoted| promoted.set_entry(self.entry));
    }

    /// Takes the next step. The socket has one holder, and nothing keeps it on TCP.
    pub fn search(&mut self, socket: &Socket, fd: Fd) -> Progress {
        let Some(promoted) = self.promoted.clone() else { return Progress::Never };
        shielded(|| {
            let inner = &mut *promoted.inner.lock();
            let progress = self.follow_meeting(socket, fd, &promoted, inner);
            promoted.plan_visit(inner);
            promoted.publish(inner);
            progress
        })
    }

    fn follow_meeting(&mut self, socket: &Socket, fd: Fd, promoted: &Promoted, inner: &mut Inner) -> Progress {
        if inner.session.link().is_some() {
            return Progress::Eventually;
        }
        if self.receives_on_tcp {
            inner.search.stop(Reason::SocketOption);
            return Progress::Never;
        }
        let (role, addresses) = (if self.is_connector { Role::Listener } else { Role::Dialler }, promoted.addresses);
        (inner.fd, inner.search.last_step) = (fd, clock::now());
        match inner.search.meeting.as_ref().map(Meeting::is_ready) {
            Some(Ok(false)) => {}
            Some(Ok(true)) => {
                if let Err(error) = self.engage(socket, fd, promoted, inner, role) {
                    inner.search.failed(addresses, error);
                }
            }
            Some(Err(error)) => inner.search.failed(addresses, error),
            None if inner.search.attempts >= MOST_ATTEMPTS => return Progress::Never,
            None if inner.search.last_step < inner.search.not_before => {}
            // Its port space is TCP's, and its completions do not tell that bytes have arrived.
            None if rdma::is_iwarp(addresses.local.ip()) => return Progress::Never,
            None if !promoted.enrol(inner) => inner.search.failed(addresses, Errno::NOMEM),
            None => match Meeting::begin(role, addresses, traffic_class(fd, addresses)) {
                Ok(meeting) => inner.search.meeting = Some(meeting),
                Err(error) => inner.search.failed(addresses, error),
            },
        }
        Progress::Soon
    }

    /// Whether every reader and writer is sure to come through our hooks, and to find us engaged.
    fn can_engage(&mut self) -> bool {
        let mut admissions = self.registrations.iter().map(|known| known.watcher.admit(known.entry));
        // A set that does not admit is asleep or polled, and `Notifier` reaches it.
        self.waits_seen |= admissions.any(|admission| admission.is_none_or(|admission| admission.is_waited_on));
        let is_seen = self.waits_seen || self.sleeps != 0 || !self.nonblocking;
        is_seen && self.sent.calls == 0 && self.received.calls == 0
    }

    /// Starts the handshake on the meeting's link, unless this is the wrong moment.
    fn engage(&mut self, socket: &Socket, fd: Fd, promoted: &Promoted, inner: &mut Inner, role: Role) -> Result<()> {
        if self.receives_on_tcp || !(promoted.is_engaged() || self.can_engage()) {
            return Ok(());
        }
        let counts = match (tcp::bytes_written(fd), tcp::bytes_read(fd)) {
            (_, Err(Errno::AGAIN)) => return Ok(()),
            (sent, received) => [sent?, received?],
        };
        let notifier = socket.notifier_for(self).ok_or(Errno::NOMEM)?;
        let mut random = [0; _];
        getrandom(&mut random, GetRandomFlags::NONBLOCK)?;
        let (link, port) = inner.search.meeting.take().and_then(Meeting::link).ok_or(Errno::CONNABORTED)?;
        inner.waker.watch(fd, link.stream.wake_fd())?;
        link.stream.observe(Arc::new(Ear(promoted.this.clone(), notifier.clone())));
        let _ = promoted.notifier.set(Box::new(notifier.clone()));
        inner.shared.take().inspect(|shared| shared.load(&mut inner.session.inbound).store(&inner.session.inbound));
        inner.session.attach(link, role, Secrets::new(random, port), counts);
        inner.search.count_attempt();
        inner.care.since = clock::now();
        promoted.is_engaged.store(true, Release);
        promoted.announce();
        Ok(())
    }
}
