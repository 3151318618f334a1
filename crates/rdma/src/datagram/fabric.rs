//! The RDMA side of a datagram socket: its ports, and what it knows of each peer. No address here is IPv4-mapped.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::port::Port;
use crate::Options;
use crate::cm::wildcard_in_family_of;
use crate::host::Host;
use crate::verbs::{AddressHandle, EventChannel, EventKind, Id};
use runtime::log::{debug, info};
use runtime::settings::settings;
use sys::{Errno, Result, clock};

const MAX_PEERS: usize = 4096;
const MAX_RESOLUTIONS: usize = 64;
const RESOLVE_LIMIT: Duration = Duration::from_secs(2);
/// After this long without hearing from a peer's queue pair, one packet goes over UDP. A peer that has restarted has a
/// new queue pair, and we learn its number only from the reply to a UDP packet.
const CONFIRM_AFTER: Duration = Duration::from_secs(1);

enum DatagramRoute {
    Unknown,
    /// Being resolved, or failed.
    Asked,
    Known {
        handle: Arc<AddressHandle>,
        mtu: usize,
    },
}

struct Peer {
    /// The local address from which we send to this peer.
    source: IpAddr,
    queue_pair: Option<u32>,
    route: DatagramRoute,
    confirmed: Instant,
}

#[derive(Default)]
pub struct Fabric {
    peers: BTreeMap<SocketAddr, Peer>,
    resolutions: BTreeMap<usize, (Id, SocketAddr)>,
    last_token: usize,
    /// The port of each local address. `None` if none could be opened, so that the address uses UDP alone.
    ports: BTreeMap<IpAddr, Option<Port>>,
    channel: Option<Arc<EventChannel>>,
}

impl Fabric {
    /// Records `peer`, and returns the local address from which we send to it, with the number of our queue pair on
    /// that address. Any descriptor that this opens is added to the epoll set `set`.
    pub fn record_peer(
        &mut self,
        local: SocketAddr,
        peer: SocketAddr,
        options: &Options,
        set: BorrowedFd,
    ) -> (IpAddr, Option<u32>) {
        if self.peers.len() >= MAX_PEERS && !self.peers.contains_key(&peer) {
            self.peers.pop_first();
        }
        let new_peer = || Peer {
            source: source_towards(peer, local),
            queue_pair: None,
            route: DatagramRoute::Unknown,
            confirmed: clock::now(),
        };
        let source = self.peers.entry(peer).or_insert_with(new_peer).source;
        self.ensure_port(SocketAddr::new(source, local.port()), options, set);
        (source, self.port(source).map(|port| port.queue_pair.number()))
    }

    /// Opens the port of a bound socket now, or for a wildcard address the event channel, so that the first datagram
    /// does not wait for that.
    pub fn prepare(&mut self, local: SocketAddr, options: &Options, set: BorrowedFd) {
        match local.ip().is_unspecified() {
            _ if local.port() == 0 => {}
            true => drop(self.channel(set)),
            false => self.ensure_port(local, options, set),
        }
    }

    fn ensure_port(&mut self, address: SocketAddr, options: &Options, set: BorrowedFd) {
        if !self.ports.contains_key(&address.ip()) {
            let port = self.open(address, options, set);
            let port = port.inspect_err(|error| info!("datagrams from {address} use UDP alone: {error}"));
            self.ports.insert(address.ip(), port.ok());
        }
    }

    fn open(&mut self, address: SocketAddr, options: &Options, set: BorrowedFd) -> Result<Port> {
        if address.ip().is_loopback() || address.ip().is_unspecified() {
            return Err(Errno::NODEV);
        }
        let port = Port::open(&self.channel(set)?, address, options)?;
        watch(set, port.queue_pair.channel()).map(|()| port)
    }

    fn channel(&mut self, set: BorrowedFd) -> Result<Arc<EventChannel>> {
        if self.channel.is_none() && settings().transports.rdma {
            let channel = EventChannel::new(Host::current().library()?)?;
            watch(set, channel.fd())?;
            self.channel = Some(Arc::new(channel));
        }
        self.channel.clone().ok_or(Errno::NODEV)
    }

    fn port(&mut self, source: IpAddr) -> Option<&mut Port> {
        self.ports.get_mut(&source)?.as_mut()
    }

    /// Records the queue pair that a peer has named in a UDP header, and starts to resolve the route to it.
    /// `record_peer` must have recorded the peer first.
    pub fn learn(&mut self, address: SocketAddr, queue_pair: Option<u32>, traffic_class: Option<u8>) {
        let Some(peer) = self.peers.get_mut(&address) else { return };
        if std::mem::replace(&mut peer.queue_pair, queue_pair) != queue_pair {
            peer.route = DatagramRoute::Unknown;
        }
        let has_port = self.ports.get(&peer.source).is_some_and(Option::is_some);
        let is_due = matches!(peer.route, DatagramRoute::Unknown) && queue_pair.is_some() && has_port;
        let Some(channel) = self.channel.as_ref().filter(|_| is_due && self.resolutions.len() < MAX_RESOLUTIONS) else {
            return;
        };
        (peer.route, self.last_token) = (DatagramRoute::Asked, self.last_token + 1);
        let resolve = |id: Id| {
            traffic_class.map_or(Ok(()), |class| id.set_traffic_class(class))?;
            id.resolve_address(Some(SocketAddr::new(peer.source, 0)), address, RESOLVE_LIMIT).map(|()| id)
        };
        match Id::for_datagrams(channel, self.last_token).and_then(resolve) {
            Ok(id) => drop(self.resolutions.insert(self.last_token, (id, address))),
            Err(error) => debug!("rdma: no path for datagrams to {address}: {error}"),
        }
    }

    pub fn is_resolving(&self) -> bool {
        !self.resolutions.is_empty()
    }

    pub fn handle_events(&mut self) {
        while let Some(event) = self.channel.as_ref().and_then(EventChannel::next_event) {
            if matches!(event.kind, EventKind::DeviceRemoved) {
                // A queue pair on a removed adapter accepts sends and never completes them, so drop all ports. Those on
                // other devices are opened again on their next use.
                self.peers.clear();
                self.ports.clear();
            }
            let Some((id, address)) = self.resolutions.remove(&event.token) else { continue };
            match event.kind {
                EventKind::AddressResolved if id.resolve_route(RESOLVE_LIMIT).is_ok() => {
                    self.resolutions.insert(event.token, (id, address));
                }
                EventKind::RouteResolved if self.adopt_route(&id, address).is_some() => {}
                _ => debug!("rdma: no path for datagrams to {address}"),
            }
        }
    }

    fn adopt_route(&mut self, id: &Id, address: SocketAddr) -> Option<()> {
        let (path, source) = (id.route()?, self.peers.get(&address)?.source);
        let handle = Arc::new(self.port(source)?.queue_pair.address_handle(&path).ok()?);
        self.peers.get_mut(&address)?.route = DatagramRoute::Known { handle, mtu: path.mtu() };
        info!("datagrams {source} -> {address} path=rdma");
        Some(())
    }

    /// False means that the packet must go over UDP.
    pub fn send(&mut self, address: SocketAddr, packet: &[u8]) -> Result<bool> {
        let Some(peer) = self.peers.get_mut(&address) else { return Ok(false) };
        let (DatagramRoute::Known { handle, mtu }, Some(queue_pair), Some(Some(port))) =
            (&peer.route, peer.queue_pair, self.ports.get_mut(&peer.source))
        else {
            return Ok(false);
        };
        let now = clock::now();
        if packet.len() > *mtu || now > peer.confirmed + CONFIRM_AFTER {
            peer.confirmed = now;
            return Ok(false);
        }
        if port.has_room() { Ok(port.send(packet, handle, queue_pair).is_ok()) } else { Err(Errno::AGAIN) }
    }

    /// Postpones the `CONFIRM_AFTER` check, because a packet has arrived from the peer over RDMA.
    pub fn confirm(&mut self, address: SocketAddr) {
        if let Some(peer) = self.peers.get_mut(&address) {
            peer.confirmed = clock::now();
        }
    }

    pub fn has_room(&self) -> bool {
        self.ports.values().flatten().all(Port::has_room)
    }

    pub fn arm(&mut self) {
        self.for_each_port(|port| port.queue_pair.arm());
    }

    pub fn poll(&mut self, mut deliver: impl FnMut(&[u8])) {
        self.for_each_port(|port| port.poll(&mut deliver));
    }

    /// Runs `action` on each port, and closes those for which it fails. Our next UDP header then names no queue pair,
    /// so the peers return to UDP.
    fn for_each_port(&mut self, mut action: impl FnMut(&mut Port) -> Result<()>) {
        for port in self.ports.values_mut() {
            port.take_if(|port| action(port).is_err());
        }
    }
}

fn watch(set: BorrowedFd, fd: BorrowedFd) -> Result<()> {
    epoll::add(set, fd, EventData::new_u64(0), EventFlags::IN)
}

/// The address that the kernel sends from, or the wildcard if it has no route.
fn source_towards(peer: SocketAddr, local: SocketAddr) -> IpAddr {
    if !local.ip().is_unspecified() && local.is_ipv4() == peer.is_ipv4() {
        return local.ip();
    }
    let ask = || {
        let family = if peer.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let probe = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        net::connect(&probe, &peer)?;
        SocketAddr::try_from(net::getsockname(&probe)?)
    };
    ask().unwrap_or(wildcard_in_family_of(peer, 0)).ip()
}
