//! Joins a UDP socket and the fabric into one queue of datagrams. One thread at a time uses it.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFlags, Timespec};
use rustix::net::{self, RecvFlags, SendFlags};

use super::fabric::Fabric;
use super::port;
use crate::cm::{in_family_of, unmapped, wildcard_in_family_of};
use crate::protocol::datagram::{PACKET_SIZE, UdpHeader, decode_source, encode_source, max_payload};
use crate::verbs::Uninherited;
use crate::{Options, RdmaReadiness};
use sys::buffer::{Sink, Source};
use sys::memory::Span;
use sys::{Errno, Fd, Result, kernel};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DatagramPath {
    Udp,
    Rdma,
}

#[derive(Clone, Copy)]
pub struct Arrival {
    /// `None` after a shutdown, when there is no datagram.
    pub source: Option<SocketAddr>,
    pub way: DatagramPath,
    /// The length of the whole datagram, even if the receive buffer was shorter.
    pub length: usize,
}

/// While datagrams keep arriving over RDMA, only one call in this many spends a system call on the UDP socket.
const UDP_INTERVAL: u8 = 16;

/// The queue's capacity for each receive slot. A call moves every filled slot into the queue although the application
/// takes one datagram, so a smaller queue would drop datagrams in a burst.
const QUEUED_PER_SLOT: usize = 8;

struct Queued {
    source: SocketAddr,
    way: DatagramPath,
    payload: Vec<u8>,
}

pub struct Exchange {
    udp: Uninherited,
    /// An epoll set of the UDP socket, the completion channels and the connection manager's channel. Waiters poll it.
    set: Uninherited,
    options: Options,
    fabric: Fabric,
    local: SocketAddr,
    connected: Option<SocketAddr>,
    queue: VecDeque<Queued>,
    capacity: usize,
    packet: Vec<u8>,
    calls_until_udp: u8,
    udp_is_full: bool,
    awaits_room: bool,
    edges: [u64; 2],
    pub read_shut: bool,
    pub error: Option<Errno>,
    /// The state has changed, and `Observer::changed` has not been called for that yet.
    pub changed: bool,
}

impl Exchange {
    pub fn new(fd: Fd, options: Options) -> Result<Self> {
        let udp = Uninherited::new(rustix::io::fcntl_dupfd_cloexec(fd, 0)?)?;
        let set = Uninherited::new(epoll::create(CreateFlags::CLOEXEC)?)?;
        epoll::add(&set, &udp, EventData::new_u64(0), EventFlags::IN | EventFlags::OUT | EventFlags::ET)?;
        let mut exchange = Self {
            local: net::getsockname(&udp)?.try_into()?,
            udp,
            set,
            capacity: QUEUED_PER_SLOT * port::depths(&options, u32::MAX).1,
            options,
            fabric: Fabric::default(),
            connected: None,
            queue: VecDeque::new(),
            packet: Vec::with_capacity(PACKET_SIZE),
            calls_until_udp: 0,
            udp_is_full: false,
            awaits_room: true,
            edges: [0; 2],
            read_shut: false,
            error: None,
            changed: false,
        };
        exchange.read_addresses()?;
        exchange.fabric.prepare(unmapped(exchange.local), &exchange.options, exchange.set.as_fd());
        Ok(exchange)
    }

    pub fn read_addresses(&mut self) -> Result<()> {
        let local = net::getsockname(&self.udp)?.try_into()?;
        if std::mem::replace(&mut self.local, local) != local {
            self.fabric = Fabric::default();
        }
        self.connected = net::getpeername(&self.udp).ok().flatten().and_then(|peer| peer.try_into().ok());
        Ok(())
    }

    pub fn wake_fd(&self) -> RawFd {
        self.set.as_fd().as_raw_fd()
    }

    pub fn note_input(&mut self) {
        (self.edges[0], self.changed) = (self.edges[0] + 1, true);
    }

    /// Starts a UDP packet to `peer`.
    fn begin_udp(&mut self, peer: SocketAddr, is_reply: bool) {
        let (source, queue_pair) = self.fabric.record_peer(unmapped(self.local), peer, &self.options, self.set.as_fd());
        self.packet.clear();
        UdpHeader { is_reply, queue_pair }.encode(source, &mut self.packet);
    }

    fn append(&mut self, mut payload: Source) -> Result<()> {
        let start = self.packet.len();
        self.packet.resize(start + payload.remaining(), 0);
        payload.try_copy_to(Span::from_slice(&mut self.packet[start..])).then_some(()).ok_or(Errno::FAULT)
    }

    pub fn send(&mut self, payload: &Source, destination: Option<SocketAddr>) -> Result<DatagramPath> {
        let destination = destination.or(self.connected).ok_or(Errno::DESTADDRREQ)?;
        let peer = unmapped(destination);
        if destination.is_ipv6() && self.local.is_ipv4() {
            return Err(Errno::AFNOSUPPORT);
        }
        if payload.remaining() > max_payload(peer.ip()) {
            return Err(Errno::MSGSIZE);
        }
        if self.local.port() == 0 {
            // Bind to any port, as `sendto` would. If the program has bound the socket meanwhile, this fails
            // harmlessly.
            let _ = net::bind(&self.udp, &wildcard_in_family_of(self.local, 0));
            self.read_addresses()?;
        }
        self.progress(false);
        self.error.take().map_or(Ok(()), Err)?;
        let result = self.transmit(payload, destination, peer);
        self.awaits_room |= result == Err(Errno::AGAIN);
        result
    }

    fn transmit(&mut self, payload: &Source, destination: SocketAddr, peer: SocketAddr) -> Result<DatagramPath> {
        let (source, _) = self.fabric.record_peer(unmapped(self.local), peer, &self.options, self.set.as_fd());
        self.packet.clear();
        encode_source(SocketAddr::new(source, self.local.port()), &mut self.packet);
        self.append(payload.clone())?;
        if self.fabric.send(peer, &self.packet)? {
            return Ok(DatagramPath::Rdma);
        }
        self.begin_udp(peer, false);
        self.append(payload.clone())?;
        let sent = net::sendto(&self.udp, &self.packet, SendFlags::DONTWAIT | SendFlags::NOSIGNAL, &destination);
        (self.udp_is_full, self.calls_until_udp) = (sent == Err(Errno::AGAIN), 0);
        sent.map(|_| DatagramPath::Udp)
    }

    pub fn receive(&mut self, sink: &mut Sink, peek: bool) -> Result<Arrival> {
        if self.queue.is_empty() {
            self.progress(false);
        }
        if self.queue.is_empty() {
            self.progress(true);
        }
        self.error.take().map_or(Ok(()), Err)?;
        let Some(Queued { source, way, payload }) = self.queue.front_mut() else {
            return if self.read_shut {
                Ok(Arrival { source: None, way: DatagramPath::Udp, length: 0 })
            } else {
                Err(Errno::AGAIN)
            };
        };
        sink.try_copy_from(Span::from_slice(payload));
        let arrival = Arrival { source: Some(*source), way: *way, length: payload.len() };
        // UDP too drops a datagram that it has failed to copy.
        self.queue.pop_front_if(|_| !peek);
        if sink.has_faulted() { Err(Errno::FAULT) } else { Ok(arrival) }
    }

    pub fn next_length(&mut self) -> usize {
        self.progress(true);
        self.queue.front().map_or(0, |queued| queued.payload.len())
    }

    /// Drains the epoll set and arms the completion queues, so that `wake_fd` turns readable at the next change.
    pub fn arm(&mut self) {
        let _ = epoll::wait(&self.set, &mut [MaybeUninit::uninit(); 16], Some(&Timespec::default()));
        self.fabric.arm();
        self.fabric.handle_events();
        self.progress(true);
    }

    pub fn readiness(&mut self) -> RdmaReadiness {
        self.progress(self.queue.is_empty());
        let mut events = PollFlags::empty();
        events.set(PollFlags::IN, !self.queue.is_empty() || self.read_shut);
        events.set(PollFlags::OUT, self.has_room());
        events.set(PollFlags::RDHUP, self.read_shut);
        events.set(PollFlags::ERR, self.error.is_some());
        RdmaReadiness { events, input_edge: self.edges[0], output_edge: self.edges[1] }
    }

    fn has_room(&self) -> bool {
        !self.udp_is_full && self.fabric.has_room()
    }

    pub fn progress(&mut self, must_read_udp: bool) {
        let queued = self.queue.len();
        self.calls_until_udp = self.calls_until_udp.saturating_sub(1);
        // Read UDP first. A peer sends over UDP until it knows our queue pair, so its oldest datagrams are there.
        if must_read_udp || self.calls_until_udp == 0 {
            self.read_udp();
        }
        if self.fabric.is_resolving() || !self.fabric.has_room() {
            self.fabric.handle_events();
        }
        self.read_fabric();
        if self.queue.len() != queued {
            self.note_input();
        }
        self.udp_is_full =
            self.udp_is_full && kernel::events_now(Fd(self.udp.as_fd().as_raw_fd()), libc::POLLOUT as u32) == 0;
        if self.awaits_room && self.has_room() {
            (self.awaits_room, self.edges[1], self.changed) = (false, self.edges[1] + 1, true);
        }
        self.awaits_room |= !self.has_room();
    }

    fn read_fabric(&mut self) {
        let Self { fabric, queue, local, connected, capacity, .. } = self;
        let mut last = None;
        fabric.poll(|packet| {
            let Some((source, payload)) = decode_source(packet) else { return };
            let source = in_family_of(*local, source);
            let is_wanted = connected.is_none_or(|peer| (peer.ip(), peer.port()) == (source.ip(), source.port()));
            if is_wanted && source.is_ipv4() == local.is_ipv4() && queue.len() < *capacity {
                queue.push_back(Queued { source, way: DatagramPath::Rdma, payload: payload.to_vec() });
                last = Some(source);
            }
        });
        last.inspect(|&source| fabric.confirm(unmapped(source)));
    }

    fn read_udp(&mut self) {
        // The buffer is one byte too long, so that an oversized packet is recognised and not just truncated.
        let mut packet = [0; PACKET_SIZE + 1];
        self.calls_until_udp = UDP_INTERVAL;
        for _ in self.queue.len()..self.capacity {
            match net::recvfrom(&self.udp, &mut packet, RecvFlags::DONTWAIT) {
                Ok((length, _, Some(source))) => {
                    self.calls_until_udp = 0;
                    source.try_into().into_iter().for_each(|source| self.handle_udp(&packet[..length], source));
                }
                Ok(_) | Err(Errno::AGAIN) => return,
                Err(error) => {
                    self.error = Some(error);
                    self.note_input();
                }
            }
        }
        // The loop stopped before the socket was empty. The set is edge-triggered and would not report the remaining
        // packets, so rearm its entry.
        if self.queue.is_empty() {
            let events = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
            let _ = epoll::modify(&self.set, &self.udp, EventData::new_u64(0), events);
        }
    }

    fn handle_udp(&mut self, packet: &[u8], source: SocketAddr) {
        let Some((header, payload)) = UdpHeader::decode(packet, source.ip()) else { return };
        if self.local.port() == 0 {
            let _ = self.read_addresses();
        }
        self.begin_udp(unmapped(source), true);
        self.fabric.learn(unmapped(source), header.queue_pair, self.options.traffic_class);
        if !header.is_reply {
            // The reply tells the sender our queue pair's number. A sender without a queue pair could not use it.
            if header.queue_pair.is_some() {
                let _ = net::sendto(&self.udp, &self.packet, SendFlags::DONTWAIT | SendFlags::NOSIGNAL, &source);
            }
            self.queue.push_back(Queued { source, way: DatagramPath::Udp, payload: payload.to_vec() });
        }
    }
}
