//! The fork mode of librspreload: a TCP connection that becomes a direct rsocket at its first transfer.
//!
//! The server listens on RDMA and writes four zero bytes to TCP. The client reads them, and connects on RDMA.

use super::driver::retry;
use crate::common::{ForkRole, SwitchTurn};
use crate::interface::Direction;
use crate::kinds::Kind;
use crate::socket::Socket;
use libc::{POLLIN, POLLOUT, pollfd};
use rdma::{Observer, Options};
use runtime::critical::{guarded, shielded};
use runtime::log::warn;
use runtime::private::PrivateFd;
use runtime::semaphore::Semaphore;
use runtime::settings::settings;
use rustix::event::{EventfdFlags, eventfd};
use rustix::net::{self, RecvFlags, SendFlags, Shutdown};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;
use sys::clock::Deadline;
use sys::tcp::{self, Addresses};
use sys::{Errno, Fd, Result, kernel};

const INVITATION: [u8; 4] = [0; 4];
/// Servers take turns at the RDMA port through a named semaphore, which a killed process never releases. After this
/// long we go on without it, and only the bind of the port keeps two servers apart.
const SEMAPHORE_LIMIT: Duration = Duration::from_secs(5);
/// A client shuts TCP down once it is connected on RDMA, which the server may learn this much later.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(20);

/// Turns readable when the RDMA listener has a connection.
struct ArrivalEventfd(PrivateFd);

impl Observer for ArrivalEventfd {
    fn changed(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

/// What the server holds while it waits for its client. The port is free again before the semaphore is.
#[derive(Default)]
struct ServerPort {
    listener: Option<(rdma::Listener, Arc<ArrivalEventfd>)>,
    semaphore: Option<Semaphore>,
}

impl Drop for ServerPort {
    fn drop(&mut self) {
        shielded(|| self.listener = None);
    }
}

/// Comes before every call that moves bytes. Like upstream's switch, it blocks whatever the socket's mode.
#[inline(always)]
pub fn switch_if_due(socket: &Socket, fd: Fd) -> Result<()> {
    if socket.fork_switch().is_settled() { Ok(()) } else { switch_once(socket, fd) }
}

#[cold]
fn switch_once(socket: &Socket, fd: Fd) -> Result<()> {
    socket.fork_switch().run_once(|turn| switch(socket, fd, turn))
}

fn switch(socket: &Socket, fd: Fd, turn: &mut SwitchTurn) -> Result<()> {
    // The TCP connect may still be under way.
    if turn.role() == ForkRole::Client {
        await_any(&mut [pollfd { fd: fd.0, events: POLLOUT, revents: 0 }], Deadline::after(None))?;
    }
    let options = socket.lock().common().preferences.rdma().cloned();
    let (Some(options), Some(addresses)) = (options, Addresses::of(fd).ok().filter(can_switch)) else {
        turn.settle();
        return Ok(());
    };
    let options = Options { traffic_class: settings().rdma_tos, reuse_address: true, ..options };
    let outcome = match turn.role() {
        ForkRole::Server => guarded(ServerPort::default(), |port| {
            invite(socket, fd, addresses, port.open(addresses.local, &options)?, turn)
        }),
        ForkRole::Client => answer(socket, fd, addresses.peer, &options, turn),
    };
    turn.settle();
    if let Err(error) = outcome {
        warn!("connection {addresses} failed to become an rsocket in fork mode: {error}");
    }
    if outcome != Ok(false) {
        let _ = net::shutdown(fd, Shutdown::Both);
    }
    if outcome == Ok(true) {
        socket.call(fd, Kind::note_connected);
    }
    outcome.map(drop).map_err(|_| Errno::CONNRESET)
}

fn adopt(socket: &Socket, fd: Fd, stream: rdma::Stream, peer: SocketAddr) -> Result<bool> {
    if socket.call(fd, |kind, cx| kind.become_direct(cx, stream, peer)) { Ok(true) } else { Err(Errno::NOBUFS) }
}

/// The client's part. False means that the connection stays on TCP.
fn answer(socket: &Socket, fd: Fd, server: SocketAddr, options: &Options, turn: &mut SwitchTurn) -> Result<bool> {
    await_any(&mut [pollfd { fd: fd.0, events: POLLIN, revents: 0 }], Deadline::after(None))?;
    let mut first = [1; INVITATION.len()];
    // A peek at an empty socket would take its error, which the program has yet to see.
    if tcp::unread(fd) != 0 {
        net::recv(fd, &mut first, RecvFlags::PEEK | RecvFlags::DONTWAIT)?;
    }
    if first != INVITATION {
        return Ok(false);
    }
    turn.settle();
    net::recv(fd, &mut first, RecvFlags::DONTWAIT)?;
    adopt(socket, fd, shielded(|| rdma::Stream::connect(None, server, options))?, server)?;
    loop {
        match retry((socket, fd), Direction::Send, true, || socket.call(fd, Kind::poll_direct_connect)) {
            Err(Errno::INTR | Errno::AGAIN) => {}
            Ok(false) => return Err(Errno::CONNREFUSED),
            outcome => return outcome,
        }
    }
}

/// The server's part. False means that the connection stays on TCP.
fn invite(
    socket: &Socket,
    fd: Fd,
    addresses: Addresses,
    (listener, arrivals): &(rdma::Listener, Arc<ArrivalEventfd>),
    turn: &mut SwitchTurn,
) -> Result<bool> {
    turn.settle();
    if net::send(fd, &INVITATION, SendFlags::DONTWAIT | SendFlags::NOSIGNAL).is_err() {
        return Ok(false);
    }
    // Set once the client has written to TCP or closed it: it has either connected on RDMA, or never will.
    let mut last_chance: Option<Deadline> = None;
    loop {
        let _ = rustix::io::read(&arrivals.0, &mut [0; 8]);
        let is_client =
            |stream: &rdma::Stream| stream.peer_address().ip().to_canonical() == addresses.peer.ip().to_canonical();
        if let Some(stream) = shielded(|| std::iter::from_fn(|| listener.accept()).find(is_client)) {
            let peer = stream.peer_address();
            return adopt(socket, fd, stream, peer);
        }
        if last_chance.is_some_and(|deadline| !listener.expects_connection() || deadline.has_passed()) {
            return Ok(false);
        }
        let watched = [arrivals.0.raw(), if last_chance.is_none() { fd.0 } else { -1 }];
        let mut fds = watched.map(|fd| pollfd { fd, events: POLLIN, revents: 0 });
        await_any(&mut fds, last_chance.unwrap_or(Deadline::after(None)))?;
        if fds[1].revents != 0 {
            last_chance = Some(Deadline::after(Some(HANDSHAKE_LIMIT)));
        }
    }
}

impl ServerPort {
    fn open(&mut self, local: SocketAddr, options: &Options) -> Result<&(rdma::Listener, Arc<ArrivalEventfd>)> {
        let arrivals =
            Arc::new(ArrivalEventfd(PrivateFd::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)?));
        let wildcard = if local.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
        let semaphore = self.semaphore.insert(Semaphore::open(c"/rsocket_fork")?);
        guarded(arrivals, |arrivals| {
            loop {
                let acquired = runtime::sleep((), |()| semaphore.acquire(SEMAPHORE_LIMIT));
                if acquired == Err(Errno::INTR) {
                    continue;
                }
                match shielded(|| rdma::Listener::bind((wildcard, local.port()).into(), 1, options, arrivals.clone())) {
                    // The semaphore's holder is alive after all, and still has the port.
                    Err(Errno::ADDRINUSE) if acquired == Err(Errno::TIMEDOUT) => {}
                    listener => return Ok(&*self.listener.insert((listener?, arrivals.clone()))),
                }
            }
        })
    }
}

/// Each end decides this for itself, so it may depend only on what is the same for both.
fn can_switch(addresses: &Addresses) -> bool {
    let local = addresses.local.ip().to_canonical();
    settings().transports.rdma && !local.is_loopback() && shielded(|| rdma::has_device() && !rdma::is_iwarp(local))
}

/// Signal handlers run, but do not end the wait, because a switch that is half done cannot be taken up again.
fn await_any(fds: &mut [pollfd], deadline: Deadline) -> Result<usize> {
    loop {
        match runtime::sleep((), |()| kernel::poll(fds, deadline.remaining(), None)) {
            Err(Errno::INTR) => {}
            result => return result,
        }
    }
}
