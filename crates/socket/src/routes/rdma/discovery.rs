//! Makes a link to the peer: when to try, the attempt that is under way, and why there is no link yet.

use super::redial::Redial;
use crate::common::{Context, Probes};
use rdma::promotion::{Denial, LinkAttempt, LinkWish, QueueLink, Role};
use rdma::verbs::sysfs;
use runtime::log::{debug, info};
use runtime::settings::settings;
use shared::reason::Reason;
use std::time::{Duration, Instant};
use sys::tcp::{self, Addresses};
use sys::{Errno, Fd, clock, tunnel};

// Being refused memory or quota costs only a read of a counter, so it does not count as an attempt.
const PAUSE_WITHOUT_MEMORY: Duration = Duration::from_secs(1);
const PAUSE_WHILE_BARRED: Duration = Duration::from_secs(1);
const PAUSE_WITHOUT_QUOTA: Duration = Duration::from_millis(100);
/// A host with no listener refuses a dialler at once, but the connection manager takes far longer to give up on a silent one.
const LONGEST_ANSWER: Duration = Duration::from_secs(2);
/// An attempt ends once its connection has made no calls for this long.
const IDLE_LIMIT: Duration = Duration::from_secs(5);

/// A dialler can test one guess at the sequence number on each link, and then leave without a word.
const MOST_UNCONFIRMED_LINKS: u32 = 12;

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
    redial: Redial,
    /// How many links in a row have ended before the peer's greeting came.
    mute_links: u32,
    /// Those, and the ones whose far end has failed the challenge.
    unconfirmed_links: u32,
    /// `check_path` has passed since the last attempt, so a wait for memory or quota need not repeat it.
    is_path_checked: bool,
    has_asked_for_probe: bool,
    /// The traffic class that the peer has asked for.
    peer_class: Option<u8>,
    /// The traffic class of the current attempt.
    class: Option<u8>,
    /// What our own socket and settings asked for then.
    own_class: Option<u8>,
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

/// The same for the connections that a listener will accept.
pub fn may_have_links(listener: Fd) -> bool {
    let is_loopback = || tcp::local_address(listener).is_ok_and(|address| address.ip().to_canonical().is_loopback());
    settings().transports.rdma && !is_loopback() && sysfs::has_device()
}

fn traffic_class(fd: Fd, addresses: Addresses) -> Option<u8> {
    let own = match addresses.canonical().peer.is_ipv4() {
        true => tcp::integer_option(fd, libc::IPPROTO_IP, libc::IP_TOS),
        false => tcp::integer_option(fd, libc::IPPROTO_IPV6, libc::IPV6_TCLASS),
    };
    // TCP sets the low two bits itself, for congestion notification.
    settings().rdma_tos.or(own.ok().map(|class| class as u8 & !3).filter(|&class| class > 0))
}

impl Discovery {
    pub fn new(addresses: Addresses) -> Self {
        let now = clock::now();
        Self {
            addresses,
            attempt: None,
            attempt_began: now,
            redial: Redial::new(now),
            mute_links: 0,
            unconfirmed_links: 0,
            is_path_checked: false,
            has_asked_for_probe: false,
            peer_class: None,
            class: None,
            own_class: None,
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
    pub fn step(&mut self, cx: &mut Context, role: Role, start_timers: impl FnOnce() -> bool) -> NextStep {
        let fd = cx.fd();
        self.last_step = clock::now();
        match self.attempt.as_ref().map(LinkAttempt::advance) {
            Some(Ok(true)) => return NextStep::Linked,
            Some(Ok(false)) if self.attempt.as_ref().is_some_and(LinkAttempt::is_awaited) => return NextStep::AtOnce,
            Some(Ok(false)) if role == Role::Dialler && self.last_step - self.attempt_began >= LONGEST_ANSWER => {
                self.explain(Reason::RdmaUnreachable);
            }
            Some(Ok(false)) => {}
            Some(Err(error)) => self.fail(error),
            None if self.redial.has_given_up() || self.unconfirmed_links >= MOST_UNCONFIRMED_LINKS => {
                return NextStep::Never;
            }
            None if !self.redial.is_due(self.last_step) => {}
            None if !self.is_path_checked && !self.check_path(fd) => {}
            // iWARP shares its ports with TCP, and its completions do not prove that bytes have arrived.
            None if rdma::is_iwarp(self.addresses.local.ip()) => {
                self.fail(Errno::NODEV);
                return NextStep::Never;
            }
            None => {
                Probes::note_need();
                if cx.client_number().is_some() {
                    self.begin_attempt(fd, role, start_timers)
                } else {
                    self.ask_for_probe(cx)
                }
            }
        }
        NextStep::Soon
    }

    /// The first such request mostly succeeds at the next send, so it gives no reason yet.
    fn ask_for_probe(&mut self, cx: &mut Context) {
        cx.kernel.probes().request();
        if std::mem::replace(&mut self.has_asked_for_probe, true) {
            self.explain(Reason::NoProof);
        }
        self.count_attempt();
    }

    fn begin_attempt(&mut self, fd: Fd, role: Role, start_timers: impl FnOnce() -> bool) {
        if self.reason == Reason::NoProof {
            self.reason = Reason::NoPeerLibrary;
        }
        match LinkAttempt::permit(role, self.addresses) {
            Err(Denial::Memlock) => self.put_off(Reason::Memlock, PAUSE_WITHOUT_MEMORY),
            Err(Denial::Quota) => self.put_off(self.reason, PAUSE_WITHOUT_QUOTA),
            Err(Denial::Barred) => self.put_off(Reason::UntrustedPeer, PAUSE_WHILE_BARRED),
            Ok(permit) => {
                if !start_timers() {
                    return self.fail(Errno::AGAIN);
                }
                self.own_class = traffic_class(fd, self.addresses);
                self.class = self.own_class.or(self.peer_class);
                let receive_buffer = tcp::integer_option(fd, libc::SOL_SOCKET, libc::SO_RCVBUF).unwrap_or(0) as u32;
                let wish =
                    LinkWish { traffic_class: self.class, receive_buffer, has_had_link: self.redial.has_had_link() };
                match LinkAttempt::begin(role, self.addresses, wish, permit) {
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

    pub fn count_attempt(&mut self) {
        self.redial.count_attempt(clock::now(), false);
        self.is_path_checked = false;
    }

    pub fn has_class_changed(&self, fd: Fd) -> bool {
        traffic_class(fd, self.addresses) != self.own_class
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
        (self.reason, self.mute_links, self.unconfirmed_links) = (Reason::PeerOnTcp, 0, 0);
        self.redial.note_proven(clock::now());
        // The peer may want another by the time of the next link, and asks again.
        self.peer_class = None;
    }

    /// The connection manager's packets are small, and have passed. The greeting comes behind a full-sized one. A peer that
    /// happens to fork can also cause this, but hardly twice.
    pub fn note_mute_link(&mut self) {
        (self.mute_links, self.unconfirmed_links) = (self.mute_links + 1, self.unconfirmed_links + 1);
        if self.mute_links > 1 {
            self.explain(Reason::RdmaMtu);
        }
    }

    /// The link's far end has failed the challenge.
    pub fn note_stranger(&mut self) {
        self.unconfirmed_links += 1;
        LinkAttempt::bar_peer(self.addresses);
        self.explain(Reason::UntrustedPeer);
    }

    /// `is_fault` unless an end has closed the link in order.
    pub fn note_unlinked(&mut self, requested_class: Option<u8>, is_fault: bool) {
        let was_proven = self.redial.is_proven();
        self.redial.note_unlinked(clock::now(), is_fault);
        if was_proven && is_fault && self.redial.keeps_failing() && self.reason != Reason::SocketOption {
            self.reason = Reason::RdmaUnstable;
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
            // The peer pauses between its attempts too.
            Errno::CONNREFUSED | Errno::CONNRESET if self.mute_links > 1 => Reason::RdmaMtu,
            Errno::CONNREFUSED if self.redial.has_had_link() => Reason::PeerOnTcp,
            Errno::CONNREFUSED | Errno::CONNRESET | Errno::CONNABORTED => Reason::NoPeerLibrary,
            Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::NODEV | Errno::ADDRNOTAVAIL => {
                Reason::RdmaUnreachable
            }
            _ => Reason::NoResources,
        });
        self.redial.count_attempt(clock::now(), self.reason == Reason::RdmaUnreachable);
        self.is_path_checked = false;
    }

    fn put_off(&mut self, reason: Reason, pause: Duration) {
        self.explain(reason);
        self.redial.put_off(clock::now() + pause);
    }

    fn explain(&mut self, reason: Reason) {
        if std::mem::replace(&mut self.reason, reason) != reason {
            info!("connection {} path=tcp reason={}", self.addresses, reason.code());
        }
    }
}
