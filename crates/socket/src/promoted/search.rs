//! Finds the peer on RDMA. A connection that is looking is still the kernel's alone.

use super::{Ear, Inner, Promoted};
use crate::Socket;
use crate::state::State;
use rdma::promotion::{Denial, Handshake, LinkAttempt, Role, Secrets};
use rdma::verbs::sysfs;
use runtime::critical::shielded;
use runtime::log::{debug, info};
use runtime::settings::settings;
use rustix::rand::{GetRandomFlags, getrandom};
use shared::reason::Reason;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant};
use sys::tcp::{self, Addresses};
use sys::{Errno, Fd, Result, clock, tunnel};

/// The pause doubles after each failure, so the attempts are spread over about a minute.
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const MOST_ATTEMPTS: u32 = 12;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// These cost nothing but a look at a counter, and are not attempts.
const PAUSE_WITHOUT_MEMORY: Duration = Duration::from_secs(1);
const PAUSE_WITHOUT_QUOTA: Duration = Duration::from_millis(100);
/// A meeting ends once its connection has made no calls for this long.
const IDLE_LIMIT: Duration = Duration::from_secs(5);

/// When the search wants its next step.
pub enum Progress {
    AtOnce,
    Soon,
    Eventually,
    Never,
}

pub struct Search {
    meeting: Option<LinkAttempt>,
    attempts: u32,
    /// When a link that had been proven ended. Its peer may be away for long, as during a save in the
    /// background, so it is never given up.
    lost_at: Option<Instant>,
    is_proven: bool,
    /// `check_path` has passed since the last attempt, so a wait for memory or quota need not repeat it.
    is_path_checked: bool,
    /// The traffic class that the peer has asked for.
    peer_class: Option<u8>,
    /// That of the meeting's link.
    class: Option<u8>,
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
            lost_at: None,
            is_proven: false,
            is_path_checked: false,
            peer_class: None,
            class: None,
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
        self.is_proven = true;
    }

    pub fn note_unlinked(&mut self, requested_class: Option<u8>) {
        if std::mem::take(&mut self.is_proven) {
            self.lost_at = Some(clock::now());
        }
        self.peer_class = requested_class.or(self.peer_class);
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
        let pause = self.lost_at.map_or(FIRST_PAUSE * (1 << self.attempts), |lost_at| lost_at.elapsed() / 4);
        self.not_before = clock::now() + pause.clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.attempts += u32::from(self.lost_at.is_none());
        self.is_path_checked = false;
    }

    /// Whether a link would bypass neither IPsec nor a tunnel. If it might, this attempt has failed.
    fn check_path(&mut self, fd: Fd, addresses: Addresses) -> bool {
        let reason = match tunnel::is_plain(fd, addresses) {
            Ok(true) => {
                self.is_path_checked = true;
                return true;
            }
            Ok(false) => Reason::IpsecOrTunnel,
            Err(error) => {
                debug!("connection {addresses}: cannot check for IPsec and tunnels: {error}");
                Reason::NoResources
            }
        };
        self.meeting = None;
        self.explain(addresses, reason);
        self.count_attempt();
        false
    }

    fn failed(&mut self, addresses: Addresses, error: Errno) {
        debug!("connection {addresses}: no RDMA link: {error}");
        self.meeting = None;
        let reason = match error {
            Errno::NOMEM | Errno::PERM => Reason::Memlock,
            Errno::CONNREFUSED if self.lost_at.is_some() => Reason::PeerOnTcp,
            Errno::CONNREFUSED | Errno::CONNRESET | Errno::CONNABORTED => Reason::NoPeerLibrary,
            Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::NODEV | Errno::ADDRNOTAVAIL => {
                Reason::RdmaUnreachable
            }
            _ => Reason::NoResources,
        };
        self.explain(addresses, reason);
        self.count_attempt();
    }

    fn put_off(&mut self, addresses: Addresses, reason: Reason, pause: Duration) {
        self.explain(addresses, reason);
        self.not_before = clock::now() + pause;
    }

    fn explain(&mut self, addresses: Addresses, reason: Reason) {
        if std::mem::replace(&mut self.reason, reason) != reason {
            info!("connection {addresses} path=tcp reason={}", reason.code());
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
        self.promoted = Some(socket.promoted.get_or_init(|| Box::new(Promoted::new(fd, addresses))).clone());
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
        if self.receives_on_tcp || self.registrations.iter().any(|known| known.watcher.is_exposed()) {
            inner.search.stop(Reason::UnseenWait);
            return Progress::Never;
        }
        let (role, addresses) = (if self.is_connector { Role::Listener } else { Role::Dialler }, promoted.addresses);
        (inner.fd, inner.search.last_step) = (fd, clock::now());
        match inner.search.meeting.as_ref().map(LinkAttempt::advance) {
            Some(Ok(false)) if inner.search.meeting.as_ref().is_some_and(LinkAttempt::is_awaited) => {
                return Progress::AtOnce;
            }
            Some(Ok(false)) => {}
            Some(Ok(true)) => {
                if let Err(error) = self.engage(socket, fd, promoted, inner, role) {
                    inner.search.failed(addresses, error);
                }
            }
            Some(Err(error)) => inner.search.failed(addresses, error),
            None if inner.search.attempts >= MOST_ATTEMPTS => return Progress::Never,
            None if inner.search.last_step < inner.search.not_before => {}
            None if !inner.search.is_path_checked && !inner.search.check_path(fd, addresses) => {}
            // Its port space is TCP's, and its completions do not tell that bytes have arrived.
            None if rdma::is_iwarp(addresses.local.ip()) => {
                inner.search.failed(addresses, Errno::NODEV);
                return Progress::Never;
            }
            None => match LinkAttempt::permit(role, addresses) {
                Err(Denial::Memlock) => inner.search.put_off(addresses, Reason::Memlock, PAUSE_WITHOUT_MEMORY),
                Err(Denial::Quota) => inner.search.put_off(addresses, inner.search.reason, PAUSE_WITHOUT_QUOTA),
                Ok(_) if !promoted.enrol(inner) => inner.search.failed(addresses, Errno::AGAIN),
                Ok(permit) => {
                    inner.search.class = traffic_class(fd, addresses).or(inner.search.peer_class);
                    match LinkAttempt::begin(role, addresses, inner.search.class, permit) {
                        Ok(meeting) => inner.search.meeting = Some(meeting),
                        Err(error) => inner.search.failed(addresses, error),
                    }
                }
            },
        }
        Progress::Soon
    }

    /// Whether every reader and writer is sure to come through our hooks, and to find us engaged.
    fn can_engage(&mut self, search: &mut Search) -> bool {
        let mut admissions = self.registrations.iter().map(|known| known.watcher.admit(known.entry));
        // A set that does not admit is asleep, and `Notifier` reaches it.
        self.waits_seen |= admissions.any(|admission| admission.is_none_or(|admission| admission.is_waited_on));
        let is_seen = self.waits_seen || self.sleeps != 0 || !self.nonblocking;
        if !is_seen {
            search.reason = Reason::UnseenWait;
        }
        is_seen && self.sent.calls == 0 && self.received.calls == 0
    }

    /// Starts the handshake on the meeting's link, unless this is the wrong moment.
    fn engage(&mut self, socket: &Socket, fd: Fd, promoted: &Promoted, inner: &mut Inner, role: Role) -> Result<()> {
        if !promoted.is_engaged() && !self.can_engage(&mut inner.search) {
            return Ok(());
        }
        let counts = match (tcp::bytes_written(fd, self.is_connector), tcp::bytes_read(fd)) {
            (Err(Errno::AGAIN), _) | (_, Err(Errno::AGAIN)) => return Ok(()),
            (sent, received) => [sent?, received?],
        };
        // A policy or a route may have been added while the link was being made.
        if !inner.search.check_path(fd, promoted.addresses) {
            return Ok(());
        }
        let notifier = socket.notifier_for(self).ok_or(Errno::MFILE)?;
        let mut random = [0; _];
        getrandom(&mut random, GetRandomFlags::NONBLOCK)?;
        let (link, port) = inner.search.meeting.take().and_then(LinkAttempt::link).ok_or(Errno::CONNABORTED)?;
        inner.waker.watch(fd, link.stream.wake_fd())?;
        link.stream.observe(Arc::new(Ear(promoted.this.clone(), notifier.clone())));
        let _ = promoted.notifier.set(Box::new(notifier.clone()));
        inner.shared.take().inspect(|shared| shared.load(&mut inner.session.inbound).store(&inner.session.inbound));
        let handshake = Handshake::new(role, Secrets::new(random, port), inner.search.class.unwrap_or(0));
        inner.session.attach(link, handshake, counts);
        inner.search.count_attempt();
        inner.care.since = clock::now();
        promoted.is_engaged.store(true, Release);
        promoted.announce();
        Ok(())
    }
}
