//! A direct rsocket: a connection that exists on RDMA alone.
//!
//! The program's descriptor is an unconnected kernel socket, which only keeps the flags and options.

use crate::common::{Common, Context, keepalive};
use crate::interface::{Direction, Event, Path, Payload, Read, Readiness, RouteReport, Step, Write};
use crate::routes::Backoff;
use libc::MSG_OOB;
use rdma::verbs::UserBuffer;
use rdma::{Options, Status, Stream};
use runtime::critical::shielded;
use runtime::log::warn;
use runtime::spin::time_arming;
use shared::reason::Reason;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::RawFd;
use sys::tcp::Addresses;
use sys::{Errno, Result};

const ENDED: u32 = (libc::POLLRDHUP | libc::POLLHUP | libc::POLLERR) as u32;

#[derive(Clone, Copy, PartialEq)]
enum DirectPhase {
    Connecting,
    /// The connection stands, but no `connect` has said so yet.
    Unreported,
    Reported,
}

/// Dropping it calls the RDMA libraries, so that must happen inside `shielded`.
pub struct Direct {
    stream: Stream,
    destination: SocketAddr,
    phase: DirectPhase,
    /// The reason for which TCP, if it takes over from a failed connect, must stay TCP.
    pinned: Option<Reason>,
    /// Bytes sent and received.
    carried: [u64; 2],
    /// What the last `advance` has found.
    readiness: Readiness,
}

impl Direct {
    /// `None` if the process has no descriptors left for the gate.
    pub fn new(cx: &Context, stream: Stream, destination: SocketAddr, pinned: Option<Reason>) -> Option<Self> {
        stream.observe(cx.make_notifier()?.clone());
        let (phase, readiness) = (DirectPhase::Connecting, Readiness::REPLACED);
        Some(Self { stream, destination, phase, pinned, carried: [0; 2], readiness })
    }

    #[inline]
    fn call<R>(&self, call: impl FnOnce(&Stream) -> R) -> R {
        shielded(|| call(&self.stream))
    }

    #[inline(always)]
    pub fn is_connecting(&self) -> bool {
        self.phase == DirectPhase::Connecting
    }

    /// Checks on a connect that is under way, and fails if that has.
    pub fn follow_connect(&mut self, cx: &mut Context) -> Result<()> {
        match self.call(Stream::status) {
            Status::Connecting => {}
            Status::Connected => {
                self.phase = DirectPhase::Unreported;
                cx.kernel.set_addresses(self.addresses());
                cx.log_path(Path::Rdma);
                cx.publish_call(|| self.report(cx));
                cx.publish(self.report(cx));
            }
            Status::Failed(error) => return Err(error),
        }
        Ok(())
    }

    /// What `connect` returns once the connection stands: success once, and `EISCONN` after that.
    pub fn report_connected(&mut self) -> Result<usize> {
        match std::mem::replace(&mut self.phase, DirectPhase::Reported) {
            DirectPhase::Reported => Err(Errno::ISCONN),
            DirectPhase::Connecting | DirectPhase::Unreported => Ok(0),
        }
    }

    pub fn destination(&self) -> SocketAddr {
        self.destination
    }

    pub fn pinned(&self) -> Option<Reason> {
        self.pinned
    }

    pub fn addresses(&self) -> Addresses {
        self.call(|stream| Addresses { local: stream.local_address(), peer: stream.peer_address() })
    }

    fn count(&mut self, cx: &Context, direction: Direction, bytes: usize) {
        self.carried[direction as usize] += bytes as u64;
        cx.record.set_rdma(self.carried);
    }

    fn events(&self) -> u32 {
        self.call(Stream::readiness).events.bits().into()
    }

    pub fn try_send(&mut self, cx: &Context, write: &mut Write) -> Step {
        let is_urgent = write.call.flags() & MSG_OOB != 0;
        match write.payload() {
            _ if self.is_connecting() => Step::WouldBlock,
            Payload::Invalid(error) | Payload::KernelOnly { error, .. } => Step::Failed(*error),
            Payload::Bytes(_) if is_urgent => Step::Failed(Errno::OPNOTSUPP),
            // A call that has sent bytes returns those, and must leave the error for the next call.
            Payload::Bytes(source) if source.done() != 0 && self.events() & libc::POLLERR as u32 != 0 => Step::Ended,
            Payload::Bytes(source) => self.call(|stream| stream.send(source)).map_or_else(Step::from, |count| {
                self.count(cx, Direction::Send, count);
                Step::Moved
            }),
        }
    }

    pub fn try_recv(&mut self, cx: &Context, read: &mut Read) -> Step {
        if self.is_connecting() {
            return Step::WouldBlock;
        }
        if read.is_peek() {
            // Asked first, so that no byte can arrive between the peek and the end.
            let has_ended = read.wants_all() && self.events() & ENDED != 0;
            let peeked = self.call(|stream| read.sink().tentatively(|sink| stream.receive(sink, true)));
            return peeked.map_or_else(Step::from, |count| {
                read.set_peeked(count);
                if count == 0 || has_ended { Step::Ended } else { Step::Moved }
            });
        }
        // A call that has received bytes returns those, and must leave an error for the next call.
        if read.done() != 0 && self.events() & ENDED != 0 && self.unread() == 0 {
            return Step::Ended;
        }
        self.call(|stream| stream.receive(read.sink(), false)).map_or_else(Step::from, |count| {
            self.count(cx, Direction::Receive, count);
            if count == 0 { Step::Ended } else { Step::Moved }
        })
    }

    /// One attempt of `riowrite`. The call ends where the peer's mappings do.
    pub fn try_place(&mut self, cx: &Context, write: &mut Write, offset: u64) -> Step {
        match write.payload() {
            _ if self.is_connecting() => Step::WouldBlock,
            Payload::Invalid(error) | Payload::KernelOnly { error, .. } => Step::Failed(*error),
            Payload::Bytes(source) => {
                let next = offset.saturating_add(source.done() as u64);
                self.call(|stream| stream.place(source, next)).map_or_else(Step::from, |count| {
                    self.count(cx, Direction::Send, count);
                    if count == 0 { Step::Ended } else { Step::Moved }
                })
            }
        }
    }

    /// With an `offset`, the peer may write the buffer there.
    pub fn map(&self, buffer: UserBuffer, offset: Option<u64>) -> Result<()> {
        self.call(|stream| stream.map(buffer, offset))
    }

    pub fn unmap(&self, address: u64, length: u32) -> Result<()> {
        self.call(|stream| stream.unmap(address, length))
    }

    pub fn advance(&mut self) {
        // The end of a connect needs no check here: the notifier wakes the waiters for it.
        if !self.is_connecting() {
            self.readiness = self.call(Stream::readiness).into();
        }
    }

    pub fn readiness(&self) -> Readiness {
        self.readiness
    }

    pub fn prepare_sleep(&self) {
        time_arming(|| self.call(Stream::arm));
    }

    pub fn wake_fd(&self) -> Option<RawFd> {
        self.stream.wake_fd()
    }

    pub fn shut_down(&self, how: Shutdown) -> Result<()> {
        self.call(|stream| stream.shutdown(how))
    }

    pub fn on(&mut self, cx: &mut Context, event: Event) {
        match event {
            Event::OptionSet { level, name, .. } if keepalive::is_option(level, name) => {
                let probing = cx.preferences.rdma().and_then(|options| options.keepalive);
                let _ = self.call(|stream| stream.set_keepalive(probing));
            }
            Event::Demote(reason) => _ = self.pinned.get_or_insert(reason),
            Event::HandOver(reason) => {
                // Every spawned program inherits a socket without `FD_CLOEXEC`, and hardly any means to use it.
                if reason != Reason::Exec {
                    warn!(
                        "descriptor {} is a direct rsocket, which only hooked calls can use ({})",
                        cx.fd().0,
                        reason.code()
                    );
                }
                self.pinned.get_or_insert(reason);
            }
            // `shut_down` serves this, since it can fail.
            Event::Shutdown(_) => {}
            // There is no TCP connection to return to. The stream itself refuses calls in a forked child, and closes
            // when it is dropped.
            Event::Disconnect
            | Event::OptionSet { .. }
            | Event::PrepareHandOver(_)
            | Event::PrepareFork
            | Event::PrepareExit
            | Event::UnseenWait
            | Event::SetExposed
            | Event::Fork
            | Event::Forked
            | Event::Renumber
            | Event::CloseDuringCall
            | Event::Close { .. }
            | Event::Exec { .. } => {}
        }
    }

    pub fn report(&self, common: &Common) -> RouteReport {
        if self.is_connecting() {
            return self.pinned.map_or_else(|| common.report_waiting(Backoff::new().reason()), RouteReport::on_tcp);
        }
        RouteReport { path: Path::Rdma, shm: [0; 2], rdma: self.carried, publishes_own_path: false }
    }

    pub fn options(&self) -> Options {
        self.call(Stream::options)
    }

    pub fn unread(&self) -> usize {
        self.call(Stream::unread)
    }

    pub fn unsent(&self) -> usize {
        self.call(Stream::unsent)
    }

    /// The error of a connect is not the program's to see, since TCP tries next.
    pub fn take_error(&self) -> Option<Errno> {
        self.call(Stream::take_error).filter(|_| !self.is_connecting())
    }
}
