//! A small process that stands between a socket and a user that knows only the kernel.
//!
//! An RDMA link may hold unread bytes when a socket is handed over, and so may a lane whose writer has bypassed its
//! hooks. The user then gets one end of a loopback connection
//! in the socket's place. The relay feeds it those bytes, and afterwards copies between it and the real socket.

use super::stand_in;
use crate::common::Context;
use libc::{POLLIN, POLLOUT, pollfd};
use runtime::detach;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fd::{AsRawFd, OwnedFd};
use rustix::io;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown, sockopt};
use std::time::Duration;
use sys::tcp::{self, Addresses};
use sys::{Errno, Fd, Result, diag, kernel};

const BUFFER: usize = 64 * 1024;
/// The start of a header keeps the socket readable, so a poll cannot wait for its rest.
const PAUSE_WITHIN_A_HEADER: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };

/// Reads a TCP stream that may have headers of ours left in it. It runs in the relay, so it must not lock or allocate.
pub trait Decoder {
    /// Like a non-blocking `recv`, but only the program's bytes come out.
    fn receive(&mut self, fd: Fd, buffer: &mut [u8]) -> Result<usize>;
    /// Whether the socket is readable only because of the start of a header.
    fn awaits_rest(&mut self, fd: Fd) -> bool;
    /// Whether `receive` has something that a poll of the socket would not show.
    fn has_ready(&mut self, fd: Fd) -> bool;
}

/// Starts a relay that delivers `unread` first, and puts its socket at every number of the real one.
pub fn take_over(cx: &mut Context, unread: Vec<u8>, decoder: Option<Box<dyn Decoder>>) -> Result<()> {
    let replacement = start(cx.fd(), unread, decoder)?;
    stand_in::put_in_place(cx, &replacement)
}

/// `far` is the real socket, and `near` the relay's end of the loopback connection. Returns the user's end.
fn start(far: Fd, unread: Vec<u8>, decoder: Option<Box<dyn Decoder>>) -> Result<OwnedFd> {
    let (user, near_owner) = stand_in::connect(far)?;
    let near = Fd(near_owner.as_raw_fd());
    // If the user shuts down and later closes, the close sends nothing. Only a probe shows the relay that it may end.
    sockopt::set_socket_keepalive(near, true)?;
    sockopt::set_tcp_keepidle(near, Duration::from_secs(60))?;

    let has_unread = !unread.is_empty();
    let mut relay =
        Relay { inbound: Pump { decoder, ..Pump::new(far, near, unread) }, outbound: Pump::new(near, far, Vec::new()) };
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
enum PumpState {
    Open,
    Ended,
    Broken,
}

/// Copies one direction.
struct Pump {
    from: Fd,
    to: Fd,
    buffer: Vec<u8>,
    pending: std::ops::Range<usize>,
    flow: PumpState,
    /// For a stream that has been on RDMA.
    decoder: Option<Box<dyn Decoder>>,
}

impl Pump {
    fn new(from: Fd, to: Fd, mut buffer: Vec<u8>) -> Self {
        let pending = 0..buffer.len();
        buffer.resize(buffer.len().max(BUFFER), 0);
        Self { from, to, buffer, pending, flow: PumpState::Open, decoder: None }
    }

    fn flush(&mut self) {
        while self.flow == PumpState::Open && !self.pending.is_empty() {
            match net::send(self.to, &self.buffer[self.pending.clone()], SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(count) => self.pending.start += count,
                Err(Errno::AGAIN) => return,
                Err(_) => self.flow = PumpState::Broken,
            }
        }
    }

    fn step(&mut self) {
        if self.flow == PumpState::Open && self.pending.is_empty() {
            let received = match &mut self.decoder {
                Some(decoder) => decoder.receive(self.from, &mut self.buffer),
                None => net::recv(self.from, &mut self.buffer[..], RecvFlags::DONTWAIT).map(|(count, _)| count),
            };
            match received {
                Ok(0) => self.flow = PumpState::Ended,
                Ok(count) => self.pending = 0..count,
                Err(Errno::AGAIN) if self.decoder.as_mut().is_some_and(|it| it.awaits_rest(self.from)) => {
                    let _ = rustix::thread::nanosleep(&PAUSE_WITHIN_A_HEADER);
                }
                Err(Errno::AGAIN) => {}
                Err(_) => self.flow = PumpState::Broken,
            }
        }
        self.flush();
    }

    fn has_hidden_input(&mut self) -> bool {
        self.decoder.as_mut().is_some_and(|decoder| decoder.has_ready(self.from))
    }

    fn awaited(&mut self) -> pollfd {
        let is_empty = self.pending.is_empty() && !self.has_hidden_input();
        let (fd, events) = match self.flow {
            PumpState::Open if is_empty => (self.from.0, POLLIN),
            PumpState::Open => (self.to.0, POLLOUT),
            _ => (-1, 0),
        };
        pollfd { fd, events, revents: 0 }
    }

    /// Whether this direction has nothing more to deliver without new input.
    fn is_idle(&mut self) -> bool {
        self.flow != PumpState::Open
            || (self.pending.is_empty() && !self.has_hidden_input() && tcp::unread(self.from) == 0)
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
            if before[0] == PumpState::Open && self.inbound.flow == PumpState::Ended {
                let _ = net::shutdown(near, Shutdown::Write);
            }
            if before[1] == PumpState::Open && self.outbound.flow == PumpState::Ended {
                // The user has closed, not shut down. A shutdown would also hit another process that holds the socket.
                if diag::far_owner(near_addresses) == Ok(None) {
                    return;
                }
                let _ = net::shutdown(far, Shutdown::Write);
            }
            let flows = [self.inbound.flow, self.outbound.flow];
            let has_failed =
                flows.contains(&PumpState::Broken) || kernel::events_now(near, 0) & libc::POLLERR as u32 != 0;
            if has_failed && self.inbound.is_idle() && self.outbound.is_idle() {
                return [far, near].into_iter().for_each(tcp::reset_on_close);
            }
            if flows == [PumpState::Ended; 2] {
                return;
            }
            // After the user's shutdown no pump polls `near`, so a third entry watches it for an error.
            let watches_near = flows == [PumpState::Open, PumpState::Ended];
            let error = pollfd { fd: if watches_near { near.0 } else { -1 }, events: 0, revents: 0 };
            let _ = kernel::poll_without_libc(&mut [self.inbound.awaited(), self.outbound.awaited(), error]);
        }
    }
}
