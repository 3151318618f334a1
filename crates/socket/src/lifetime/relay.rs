//! A small process that feeds a socket's unread bytes, and then the socket itself, to a user that
//! knows only the kernel.

use crate::promoted::Unframer;
use libc::{POLLIN, POLLOUT, pollfd};
use runtime::detach;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fd::{AsRawFd, OwnedFd};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType, sockopt};
use rustix::{fs, io};
use std::net::SocketAddr;
use std::time::Duration;
use sys::tcp::{self, Addresses};
use sys::{Errno, Fd, Result, diag, kernel};

const BUFFER: usize = 64 * 1024;
/// No poll can wait for the rest of a header.
const PAUSE_WITHIN_A_HEADER: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };

/// Connects two sockets at the connection's own local address. Returns the user's and the relay's.
fn local_pair(mut address: SocketAddr) -> Result<(OwnedFd, OwnedFd)> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let open = || net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None);
    let (listener, user) = (open()?, open()?);
    address.set_port(0);
    net::bind(&listener, &address)?;
    net::listen(&listener, 8)?;
    net::connect(&user, &net::getsockname(&listener)?)?;
    let expected = net::getsockname(&user)?;
    loop {
        // Anybody could have connected first.
        let (near, caller) = net::acceptfrom_with(&listener, SocketFlags::CLOEXEC)?;
        if caller.as_ref() == Some(&expected) {
            return Ok((user, near));
        }
    }
}

/// Starts the relay for `far`, and returns the socket that takes its place.
pub fn start(far: Fd, unread: Vec<u8>, unframer: Option<Unframer>) -> Result<OwnedFd> {
    let (user, near_owner) = runtime::signal::with_all_blocked(|| local_pair(tcp::local_address(far)?))?;
    let near = Fd(near_owner.as_raw_fd());
    tcp::copy_options(far, &user);
    fs::fcntl_setfl(&user, fs::fcntl_getfl(far)?)?;
    if tcp::has_sent_fin(far) {
        net::shutdown(&user, Shutdown::Write)?;
    }
    sockopt::set_tcp_nodelay(near, true)?;
    // Finds out that the user's end is gone if it shut down before it closed.
    sockopt::set_socket_keepalive(near, true)?;
    sockopt::set_tcp_keepidle(near, Duration::from_secs(60))?;

    let has_unread = !unread.is_empty();
    let mut relay = Relay {
        inbound: Pump { unframer, ..Pump::new(far, near, unread) },
        outbound: Pump::new(near, far, Vec::new()),
    };
    // The unread bytes must be readable as soon as the hand-over returns. Nothing is taken from
    // `far` yet, so a failure below loses nothing.
    relay.inbound.flush();
    let addresses = Addresses::of(near)?;
    let mut ready = [PollFd::new(&user, PollFlags::IN)];
    if has_unread {
        io::retry_on_intr(|| rustix::event::poll(&mut ready, None))?;
    }
    detach::spawn(c"rsrs-relay", [far.0, near.0], || relay.run(addresses))?;
    Ok(user)
}

#[derive(Clone, Copy, PartialEq)]
enum Flow {
    Open,
    Ended,
    Broken,
}

/// One direction.
struct Pump {
    from: Fd,
    to: Fd,
    buffer: Vec<u8>,
    pending: std::ops::Range<usize>,
    flow: Flow,
    /// For a stream that has been on RDMA.
    unframer: Option<Unframer>,
}

impl Pump {
    fn new(from: Fd, to: Fd, mut buffer: Vec<u8>) -> Self {
        let pending = 0..buffer.len();
        buffer.resize(buffer.len().max(BUFFER), 0);
        Self { from, to, buffer, pending, flow: Flow::Open, unframer: None }
    }

    fn flush(&mut self) {
        while self.flow == Flow::Open && !self.pending.is_empty() {
            match net::send(self.to, &self.buffer[self.pending.clone()], SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(count) => self.pending.start += count,
                Err(Errno::AGAIN) => return,
                Err(_) => self.flow = Flow::Broken,
            }
        }
    }

    fn step(&mut self) {
        if self.flow == Flow::Open && self.pending.is_empty() {
            let received = match &mut self.unframer {
                Some(unframer) => unframer.receive(self.from, &mut self.buffer),
                None => net::recv(self.from, &mut self.buffer[..], RecvFlags::DONTWAIT).map(|(count, _)| count),
            };
            match received {
                Ok(0) => self.flow = Flow::Ended,
                Ok(count) => self.pending = 0..count,
                Err(Errno::AGAIN) if self.unframer.as_mut().is_some_and(|it| it.awaits_rest(self.from)) => {
                    let _ = rustix::thread::nanosleep(&PAUSE_WITHIN_A_HEADER);
                }
                Err(Errno::AGAIN) => {}
                Err(_) => self.flow = Flow::Broken,
            }
        }
        self.flush();
    }

    fn has_hidden_input(&mut self) -> bool {
        self.unframer.as_mut().is_some_and(|unframer| unframer.has_ready(self.from))
    }

    fn awaited(&mut self) -> pollfd {
        let is_empty = self.pending.is_empty() && !self.has_hidden_input();
        let (fd, events) = match self.flow {
            Flow::Open if is_empty => (self.from.0, POLLIN),
            Flow::Open => (self.to.0, POLLOUT),
            _ => (-1, 0),
        };
        pollfd { fd, events, revents: 0 }
    }

    /// Whether this direction has nothing more to deliver without new input.
    fn is_idle(&mut self) -> bool {
        self.flow != Flow::Open || (self.pending.is_empty() && !self.has_hidden_input() && tcp::unread(self.from) == 0)
    }
}

struct Relay {
    inbound: Pump,
    outbound: Pump,
}

impl Relay {
    /// Runs in a copy of the process, so it neither locks nor allocates.
    fn run(&mut self, near_addresses: Addresses) {
        let (far, near) = (self.inbound.from, self.inbound.to);
        loop {
            let before = [self.inbound.flow, self.outbound.flow];
            self.inbound.step();
            self.outbound.step();
            if before[0] == Flow::Open && self.inbound.flow == Flow::Ended {
                let _ = net::shutdown(near, Shutdown::Write);
            }
            if before[1] == Flow::Open && self.outbound.flow == Flow::Ended {
                // A close must not shut the socket down for another process that still holds it.
                if diag::far_owner(near_addresses) == Ok(None) {
                    return;
                }
                let _ = net::shutdown(far, Shutdown::Write);
            }
            let flows = [self.inbound.flow, self.outbound.flow];
            let has_failed = flows.contains(&Flow::Broken) || kernel::events_now(near, 0) & libc::POLLERR as u32 != 0;
            if has_failed && self.inbound.is_idle() && self.outbound.is_idle() {
                return [far, near].into_iter().for_each(tcp::reset_on_close);
            }
            if flows == [Flow::Ended; 2] {
                return;
            }
            // The last entry reports an error of the user's end once nothing else watches it.
            let watches_near = flows == [Flow::Open, Flow::Ended];
            let error = pollfd { fd: if watches_near { near.0 } else { -1 }, events: 0, revents: 0 };
            let _ = kernel::poll_without_libc(&mut [self.inbound.awaited(), self.outbound.awaited(), error]);
        }
    }
}
