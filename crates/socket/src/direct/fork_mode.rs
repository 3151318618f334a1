//! The fork mode of librspreload: a TCP connection that becomes a direct rsocket at its first data call.
//!
//! The server listens on RDMA and writes four zero bytes to TCP. The client reads them and connects.

use crate::Socket;
use crate::blocking::wait_for;
use crate::readiness::OUTPUT;
use libc::{POLLIN, pollfd};
use rdma::Observer;
use runtime::critical::{guarded, shielded};
use runtime::log::warn;
use runtime::private::PrivateFd;
use runtime::semaphore::Semaphore;
use runtime::settings::settings;
use rustix::event::{EventfdFlags, eventfd};
use rustix::net::{self, RecvFlags, SendFlags, Shutdown};
use rustix::thread::futex;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;
use sys::clock::Deadline;
use sys::tcp::Addresses;
use sys::{Errno, Fd, Result, kernel};

const INVITATION: [u8; 4] = [0; 4];
/// A process that was killed never releases the semaphore. The port itself then has to keep order.
const SEMAPHORE_PATIENCE: Duration = Duration::from_secs(5);
/// A client leaves TCP once it is connected, which can be before the server is.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(20);

const SETTLED: u32 = 0;
const UNDER_WAY: u32 = 1;

#[derive(Clone, Copy)]
pub enum Role {
    Client = 2,
    Server = 3,
}

/// Settled, under way, or the role in which the switch is due.
#[derive(Default)]
pub struct Switch(AtomicU32);

impl Switch {
    pub fn expect(&self, role: Role) {
        self.0.store(role as u32, Release);
    }
}

/// Lets the threads go that arrived during a switch.
struct Turn<'a> {
    switch: &'a Switch,
    afterwards: u32,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.switch.0.store(self.afterwards, Release);
        let _ = futex::wake(&self.switch.0, futex::Flags::PRIVATE, i32::MAX as u32);
    }
}

struct Bell(PrivateFd);

impl Observer for Bell {
    fn changed(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

/// What the server holds while it waits. The port is free again before the semaphore is.
#[derive(Default)]
struct Reception {
    listener: Option<(rdma::Listener, Arc<Bell>)>,
    semaphore: Option<Semaphore>,
}

impl Drop for Reception {
    fn drop(&mut self) {
        shielded(|| self.listener = None);
    }
}

impl Socket {
    /// Comes before every call that moves bytes. As upstream's does, it blocks whatever the socket's mode.
    #[inline(always)]
    pub(crate) fn switch_if_due(&self, fd: Fd) -> Result<()> {
        if self.switch.0.load(Acquire) == SETTLED { Ok(()) } else { self.take_turn(fd) }
    }

    #[cold]
    fn take_turn(&self, fd: Fd) -> Result<()> {
        let word = &self.switch.0;
        loop {
            match word.load(Acquire) {
                SETTLED => return Ok(()),
                UNDER_WAY => drop(runtime::sleep((), |()| futex::wait(word, futex::Flags::PRIVATE, UNDER_WAY, None))),
                role if word.compare_exchange(role, UNDER_WAY, Acquire, Acquire).is_ok() => {
                    return guarded(Turn { switch: &self.switch, afterwards: role }, |turn| self.switch(fd, turn));
                }
                _ => {}
            }
        }
    }

    fn switch(&self, fd: Fd, turn: &mut Turn) -> Result<()> {
        let is_server = turn.afterwards == Role::Server as u32;
        // The connect may still be under way.
        if !is_server {
            await_any(&mut [pollfd { fd: fd.0, events: libc::POLLOUT, revents: 0 }], Deadline::after(None))?;
        }
        let options = self.state.lock().rdma_first.clone();
        let (Some(options), Some(addresses)) = (options, Addresses::of(fd).ok().filter(can_switch)) else {
            turn.afterwards = SETTLED;
            return Ok(());
        };
        let options = rdma::Options { traffic_class: settings().rdma_tos, reuse_address: true, ..*options };
        let outcome = match is_server {
            true => guarded(Reception::default(), |reception| self.invite(fd, addresses, &options, reception, turn)),
            false => self.answer(fd, addresses.peer, &options, turn),
        };
        turn.afterwards = SETTLED;
        if let Err(error) = outcome {
            warn!("connection {addresses} failed to become an rsocket in fork mode: {error}");
        }
        if outcome != Ok(false) {
            let _ = net::shutdown(fd, Shutdown::Both);
        }
        self.direct(fd).map(|direct| direct.report_connected());
        outcome.map(drop).map_err(|_| Errno::CONNRESET)
    }

    /// The client's part. False means that the connection stays on TCP.
    fn answer(&self, fd: Fd, server: SocketAddr, options: &rdma::Options, turn: &mut Turn) -> Result<bool> {
        await_any(&mut [pollfd { fd: fd.0, events: POLLIN, revents: 0 }], Deadline::after(None))?;
        let mut first = [1; INVITATION.len()];
        // Asked only with bytes there, so that an error stays in the kernel for the program.
        if sys::tcp::unread(fd) != 0 {
            net::recv(fd, &mut first, RecvFlags::PEEK | RecvFlags::DONTWAIT)?;
        }
        if first != INVITATION {
            return Ok(false);
        }
        turn.afterwards = SETTLED;
        net::recv(fd, &mut first, RecvFlags::DONTWAIT)?;
        if !self.adopt_stream(fd, shielded(|| rdma::Stream::connect(None, server, options))?, server) {
            return Err(Errno::NOBUFS);
        }
        let attempt = |_: &mut bool| match self.direct(fd) {
            Some(direct) if direct.is_connected() => Ok(true),
            Some(_) => Err(Errno::AGAIN),
            None => Err(Errno::CONNREFUSED),
        };
        loop {
            match wait_for(self, fd, OUTPUT, attempt) {
                Err(Errno::INTR | Errno::AGAIN) => {}
                outcome => return outcome,
            }
        }
    }

    /// The server's part. False means that the connection stays on TCP.
    fn invite(
        &self,
        fd: Fd,
        addresses: Addresses,
        options: &rdma::Options,
        reception: &mut Reception,
        turn: &mut Turn,
    ) -> Result<bool> {
        let (listener, bell) = reception.open(addresses.local, options)?;
        turn.afterwards = SETTLED;
        if net::send(fd, &INVITATION, SendFlags::DONTWAIT | SendFlags::NOSIGNAL).is_err() {
            return Ok(false);
        }
        let mut leaving: Option<Deadline> = None;
        loop {
            let _ = rustix::io::read(&bell.0, &mut [0; 8]);
            let is_client =
                |stream: &rdma::Stream| stream.peer_address().ip().to_canonical() == addresses.peer.ip().to_canonical();
            if let Some(stream) = shielded(|| std::iter::from_fn(|| listener.accept()).find(is_client)) {
                let peer = stream.peer_address();
                return if self.adopt_stream(fd, stream, peer) { Ok(true) } else { Err(Errno::NOBUFS) };
            }
            if leaving.is_some_and(|deadline| !listener.expects_connection() || deadline.has_passed()) {
                return Ok(false);
            }
            let watched = [bell.0.raw(), if leaving.is_none() { fd.0 } else { -1 }];
            let mut fds = watched.map(|fd| pollfd { fd, events: POLLIN, revents: 0 });
            await_any(&mut fds, leaving.unwrap_or(Deadline::after(None)))?;
            if fds[1].revents != 0 {
                leaving = Some(Deadline::after(Some(HANDSHAKE_LIMIT)));
            }
        }
    }
}

impl Reception {
    fn open(&mut self, local: SocketAddr, options: &rdma::Options) -> Result<&(rdma::Listener, Arc<Bell>)> {
        let bell = Arc::new(Bell(PrivateFd::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)?));
        let wildcard = if local.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
        let semaphore = self.semaphore.insert(Semaphore::open(c"/rsocket_fork")?);
        guarded(bell, |bell| {
            loop {
                let acquired = runtime::sleep((), |()| semaphore.acquire(SEMAPHORE_PATIENCE));
                if acquired == Err(Errno::INTR) {
                    continue;
                }
                match shielded(|| rdma::Listener::bind((wildcard, local.port()).into(), 1, options, bell.clone())) {
                    Err(Errno::ADDRINUSE) if acquired == Err(Errno::TIMEDOUT) => {}
                    listener => return Ok(&*self.listener.insert((listener?, bell.clone()))),
                }
            }
        })
    }
}

/// Both ends must come to the same answer.
fn can_switch(addresses: &Addresses) -> bool {
    let local = addresses.local.ip().to_canonical();
    settings().transports.rdma && !local.is_loopback() && shielded(|| rdma::has_device() && !rdma::is_iwarp(local))
}

/// Handlers run, but no signal can end the wait: half a switch cannot be taken up again.
fn await_any(fds: &mut [pollfd], deadline: Deadline) -> Result<usize> {
    loop {
        match runtime::sleep((), |()| kernel::poll(fds, deadline.remaining(), None)) {
            Err(Errno::INTR) => {}
            result => return result,
        }
    }
}
