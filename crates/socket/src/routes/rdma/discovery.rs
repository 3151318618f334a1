//! Makes a link to the peer: when to try, the attempt that is under way, and why there is no link yet.

use rdma::promotion::{Denial, LinkAttempt, QueueLink, Role};
use rdma::verbs::sysfs;
use runtime::log::{debug, info};
use runtime::settings::settings;
use shared::reason::Reason;
use std::time::{Duration, Instant};
use sys::tcp::{self, Addresses};
use sys::{Errno, Fd, clock, tunnel};

/// The pause doubles after each failure, so the attempts are spread over about a minute.
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const MOST_ATTEMPTS: u32 = 12;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
// Being refused memory or quota costs only a read of a counter, so it does not count as an attempt.
const PAUSE_WITHOUT_MEMORY: Duration = Duration::from_secs(1);
const PAUSE_WITHOUT_QUOTA: Duration = Duration::from_millis(100);
/// A host with no listener refuses a dialler at once, but the connection manager takes far longer to give up on a silent one.
const LONGEST_ANSWER: Duration = Duration::from_secs(2);
/// An attempt ends once its connection has made no calls for this long.
const IDLE_LIMIT: Duration = Duration::from_secs(5);

/// When the search for a link wants its next step.
#[derive(Clone, Copy, PartialEq)]
pub enum NextStep {
    /// The peer is waiting for it.
    AtOnce,
    Soon,
    /// A new link is ready. The caller starts the handshake on it.
    Linked,
    /// There is a link, so the next step only has to notice its loss.
    Rarely,
    Never,
}

pub struct Discovery {
    addresses: Addresses,
    attempt: Option<LinkAttempt>,
    attempt_began: Instant,
    attempts: u32,
    /// When a link that had been proven ended. Its peer has the library, but may stay on TCP for long, as during a
    /// background save. So the attempts are then no longer limited.
    lost_at: Option<Instant>,
    is_proven: bool,
    /// `check_path` has passed since the last attempt, so a wait for memory or quota need not repeat it.
    is_path_checked: bool,
    /// The traffic class that the peer has asked for.
    peer_class: Option<u8>,
    /// The traffic class of the current attempt.
    class: Option<u8>,
    not_before: Instant,
    last_step: Instant,
    reason: Reason,
}

/// Whether RDMA is allowed and could reach the peer. It loads no library.
pub fn may_find_link(addresses: Addresses) -> bool {
    let Addresses { local, peer } = addresses.canonical();
    // Two ends with one address are on one host, so they keep waiting for shared memory.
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

impl Discovery {
    pub fn new(addresses: Addresses) -> Self {
        let now = clock::now();
        Self {
            addresses,
            attempt: None,
            attempt_began: now,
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

    /// Why the connection is not on RDMA.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    pub fn set_reason(&mut self, reason: Reason) {
        self.reason = reason;
    }

    pub fn has_attempt(&self) -> bool {
        self.attempt.is_some()
    }

    pub fn class(&self) -> u8 {
        self.class.unwrap_or(0)
    }

    /// Advances the attempt, or begins one. `start_timers` is called just before that, and returns whether it worked.
    pub fn step(&mut self, fd: Fd, role: Role, start_timers: impl FnOnce() -> bool) -> NextStep {
        self.last_step = clock::now();
        match self.attempt.as_ref().map(LinkAttempt::advance) {
            Some(Ok(true)) => return NextStep::Linked,
            Some(Ok(false)) if self.attempt.as_ref().is_some_and(LinkAttempt::is_awaited) => return NextStep::AtOnce,
            Some(Ok(false)) if role == Role::Dialler && self.last_step - self.attempt_began >= LONGEST_ANSWER => {
                self.explain(Reason::RdmaUnreachable);
            }
            Some(Ok(false)) => {}
            Some(Err(error)) => self.fail(error),
            None if self.attempts >= MOST_ATTEMPTS => return NextStep::Never,
            None if self.last_step < self.not_before => {}
            None if !self.is_path_checked && !self.check_path(fd) => {}
            // iWARP shares its ports with TCP, and its completions do not prove that bytes have arrived.
            None if rdma::is_iwarp(self.addresses.local.ip()) => {
                self.fail(Errno::NODEV);
                return NextStep::Never;
            }
            None => self.begin_attempt(fd, role, start_timers),
        }
        NextStep::Soon
    }

    fn begin_attempt(&mut self, fd: Fd, role: Role, start_timers: impl FnOnce() -> bool) {
        match LinkAttempt::permit(role, self.addresses) {
            Err(Denial::Memlock) => self.put_off(Reason::Memlock, PAUSE_WITHOUT_MEMORY),
            Err(Denial::Quota) => self.put_off(self.reason, PAUSE_WITHOUT_QUOTA),
            Ok(permit) => {
                if !start_timers() {
                    return self.fail(Errno::AGAIN);
                }
                self.class = traffic_class(fd, self.addresses).or(self.peer_class);
                let receive_buffer = tcp::integer_option(fd, libc::SOL_SOCKET, libc::SO_RCVBUF).unwrap_or(0) as u32;
                match LinkAttempt::begin(role, self.addresses, self.class, receive_buffer, permit) {
                    Ok(attempt) => (self.attempt, self.attempt_began) = (Some(attempt), clock::now()),
                    Err(error) => self.fail(error),
                }
            }
        }
    }

    /// After `NextStep::Linked`: the link, and the dialler's port on it.
    pub fn take_link(&mut self) -> Option<(QueueLink, u16)> {
        self.attempt.take().and_then(LinkAttempt::link)
    }

    /// Every attempt counts as a failure until the handshake has proven its link.
    pub fn count_attempt(&mut self) {
        let pause = self.lost_at.map_or(FIRST_PAUSE * (1 << self.attempts), |lost_at| lost_at.elapsed() / 4);
        self.not_before = clock::now() + pause.clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.attempts += u32::from(self.lost_at.is_none());
        self.is_path_checked = false;
    }

    /// Whether a link would bypass neither IPsec nor a tunnel. If it might, this attempt has failed.
    pub fn check_path(&mut self, fd: Fd) -> bool {
        let reason = match tunnel::is_plain(fd, self.addresses) {
            Ok(true) => {
                self.is_path_checked = true;
                return true;
            }
            Ok(false) => Reason::IpsecOrTunnel,
            Err(error) => {
                debug!("connection {}: cannot check for IPsec and tunnels: {error}", self.addresses);
                Reason::NoResources
            }
        };
        self.attempt = None;
        self.explain(reason);
        self.count_attempt();
        false
    }

    pub fn note_proven(&mut self) {
        // Unless this end finds a reason of its own, a proven link ends because of the peer.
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
        (self.attempt, self.reason) = (None, reason);
    }

    /// Ends the attempt of a connection that has gone idle, which frees its port and its memory.
    pub fn expire(&mut self, now: Instant) {
        self.attempt.take_if(|_| now.duration_since(self.last_step) >= IDLE_LIMIT);
    }

    pub fn fail(&mut self, error: Errno) {
        debug!("connection {}: no RDMA link: {error}", self.addresses);
        self.attempt = None;
        self.explain(match error {
            Errno::NOMEM | Errno::PERM => Reason::Memlock,
            Errno::CONNREFUSED if self.lost_at.is_some() => Reason::PeerOnTcp,
            Errno::CONNREFUSED | Errno::CONNRESET | Errno::CONNABORTED => Reason::NoPeerLibrary,
            Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::NODEV | Errno::ADDRNOTAVAIL => {
                Reason::RdmaUnreachable
            }
            _ => Reason::NoResources,
        });
        self.count_attempt();
    }

    fn put_off(&mut self, reason: Reason, pause: Duration) {
        self.explain(reason);
        self.not_before = clock::now() + pause;
    }

    fn explain(&mut self, reason: Reason) {
        if std::mem::replace(&mut self.reason, reason) != reason {
            info!("connection {} path=tcp reason={}", self.addresses, reason.code());
        }
    }
}
