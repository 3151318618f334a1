//! A direct connection, with a socket's flags and signals.

use crate::Socket;
use crate::blocking::wait_for;
use crate::readiness::{INPUT, Kernel, OUTPUT, Outlook, Spinning};
use crate::statistics::{Entry, Flow};
use libc::{MSG_NOSIGNAL, MSG_OOB, MSG_PEEK, MSG_WAITALL, c_int};
use rdma::{Observer, Status};
use runtime::critical::shielded;
use runtime::log::info;
use runtime::signal;
use rustix::fs::{self, OFlags};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use sys::buffer::{Sink, Source};
use sys::tcp::Addresses;
use sys::{Errno, Fd, Result};

const CONNECTING: u8 = 0;
const CONNECTED: u8 = 1;
/// The connect failed, and the kernel socket has taken over.
const FALLEN_BACK: u8 = 2;

pub struct Direct {
    /// Always present, but dropped under `shielded`.
    stream: Option<rdma::Stream>,
    pub destination: SocketAddr,
    phase: AtomicU8,
    /// A `connect` has returned success, so the next is an error.
    is_reported: AtomicBool,
    pub sent: AtomicU64,
    pub received: AtomicU64,
    entry: Entry,
}

impl Drop for Direct {
    fn drop(&mut self) {
        shielded(|| self.stream = None);
    }
}

impl Socket {
    /// The direct connection, or the attempt at one. A failed attempt starts the TCP connect here.
    #[inline(always)]
    pub(crate) fn direct(&self, fd: Fd) -> Option<&Direct> {
        let direct = self.direct.get()?;
        match direct.phase.load(Acquire) {
            CONNECTED => Some(direct),
            FALLEN_BACK => None,
            _ => self.follow_connect(direct, fd),
        }
    }

    /// Like `direct`, but first waits for the end of a connect, as data calls do.
    #[inline(always)]
    pub(crate) fn connected_direct(&self, fd: Fd, flags: c_int) -> Result<Option<&Direct>> {
        self.switch_if_due(fd)?;
        let attempt = |_: &mut bool| match self.direct(fd) {
            Some(direct) if !direct.is_connected() => Err(Errno::AGAIN),
            direct => Ok(direct),
        };
        match attempt(&mut false) {
            Err(_) if self.state.lock().blocks(flags) => wait_for(self, fd, OUTPUT, attempt),
            result => result,
        }
    }

    #[cold]
    fn follow_connect<'a>(&self, direct: &'a Direct, fd: Fd) -> Option<&'a Direct> {
        let status = direct.call(rdma::Stream::status)?;
        let addresses = matches!(status, Status::Connected).then(|| direct.addresses()).flatten();
        let mut state = self.state.lock();
        let is_first = direct.phase.load(Acquire) == CONNECTING;
        match status {
            Status::Connecting => {}
            Status::Connected => {
                direct.phase.store(CONNECTED, Release);
                if let Some(addresses) = addresses.filter(|_| is_first) {
                    state.addresses = Some(Box::new(addresses));
                    info!("connection {addresses} path=rdma");
                }
                state.publish_call();
                state.entry.set_link(None);
                state.publish();
            }
            Status::Failed(error) if is_first => {
                if state.rdma_first.as_ref().is_some_and(|options| options.native.is_some()) {
                    state.deferred_error = Some(error);
                } else {
                    info!("no direct rsocket at {} ({error}): connecting over TCP", direct.destination);
                    start_tcp_connect(state.live(fd), direct.destination);
                }
                direct.phase.store(FALLEN_BACK, Release);
                drop(state);
                self.notifier.get()?.changed();
                return None;
            }
            Status::Failed(_) => return None,
        }
        Some(direct)
    }

    /// Starts a direct connect. False means that TCP should serve at once.
    pub(crate) fn begin_direct(&self, fd: Fd, destination: SocketAddr, options: &rdma::Options) -> bool {
        let bound = self.rdma_address(fd).ok().filter(|local| local.port() != 0 || !local.ip().is_unspecified());
        match shielded(|| rdma::Stream::connect(bound, destination, options)) {
            Ok(stream) => self.adopt_stream(fd, stream, destination),
            Err(error) => {
                info!("no direct rsocket at {destination} ({error}): connecting over TCP");
                false
            }
        }
    }

    pub(crate) fn adopt_stream(&self, fd: Fd, stream: rdma::Stream, destination: SocketAddr) -> bool {
        let (sent, received, is_reported) = Default::default();
        let direct = Box::new(Direct {
            stream: Some(stream),
            destination,
            phase: CONNECTING.into(),
            is_reported,
            sent,
            received,
            entry: self.state.lock().entry,
        });
        let Some(notifier) = self.notifier() else { return false };
        direct.call(|stream| stream.observe(notifier.clone()));
        let refused = {
            let _state = self.state.lock();
            self.direct.set(direct)
        };
        notifier.changed();
        self.direct(fd);
        refused.is_ok()
    }
}

/// Never blocks, whatever the socket's mode. The outcome reaches the program through the kernel.
fn start_tcp_connect(fd: Fd, destination: SocketAddr) {
    let Ok(flags) = fs::fcntl_getfl(fd) else { return };
    let _ = fs::fcntl_setfl(fd, flags | OFlags::NONBLOCK);
    let _ = rustix::net::connect(fd, &destination);
    let _ = fs::fcntl_setfl(fd, flags);
}

impl Direct {
    #[inline]
    fn call<R>(&self, call: impl FnOnce(&rdma::Stream) -> R) -> Option<R> {
        self.stream.as_ref().map(|stream| shielded(|| call(stream)))
    }

    pub(super) fn try_call<R>(&self, call: impl FnOnce(&rdma::Stream) -> Result<R>) -> Result<R> {
        self.call(call).unwrap_or(Err(Errno::NOTCONN))
    }

    pub fn is_connected(&self) -> bool {
        self.phase.load(Acquire) == CONNECTED
    }

    /// What `connect` returns once the connection stands.
    pub fn report_connected(&self) -> Result<usize> {
        if self.is_reported.swap(true, Relaxed) { Err(Errno::ISCONN) } else { Ok(0) }
    }

    pub fn addresses(&self) -> Option<Addresses> {
        self.call(|stream| Addresses { local: stream.local_address(), peer: stream.peer_address() })
    }

    pub fn options(&self) -> Option<rdma::Options> {
        self.call(rdma::Stream::options)
    }

    pub fn unread(&self) -> usize {
        self.call(rdma::Stream::unread).unwrap_or(0)
    }

    pub fn unsent(&self) -> usize {
        self.call(rdma::Stream::unsent).unwrap_or(0)
    }

    pub fn take_error(&self) -> Option<Errno> {
        self.call(rdma::Stream::take_error).flatten().filter(|_| self.is_connected())
    }

    pub fn shutdown(&self, how: Shutdown) -> Result<()> {
        self.try_call(|stream| stream.shutdown(how))
    }

    pub(crate) fn arm(&self) {
        self.call(rdma::Stream::arm);
    }

    pub(crate) fn wake_fd(&self) -> Option<RawFd> {
        self.stream.as_ref()?.wake_fd()
    }

    pub(crate) fn outlook(&self) -> Outlook {
        let mut outlook = Outlook { kernel: Kernel::Replaced, on_rdma: true, ..Outlook::KERNEL_ONLY };
        // A connect that ends after the caller's look at the phase raises the gate, or stirs the set.
        if let Some(readiness) = self.is_connected().then(|| self.call(rdma::Stream::readiness)).flatten() {
            let events = u32::from(readiness.events.bits());
            let widened = |bits: u32| if events & bits != 0 { bits } else { 0 };
            outlook.events = events | widened(INPUT) | widened(OUTPUT);
            outlook.edges = [readiness.input_edge, readiness.output_edge];
            outlook.spinning = Spinning::OnQueue;
        }
        outlook
    }

    pub fn receive(&self, socket: &Socket, fd: Fd, sink: &mut Sink, flags: c_int) -> Result<usize> {
        let (peeks, wanted) = (flags & MSG_PEEK != 0, sink.remaining());
        let mut attempt = |wants_all: bool, has_moved: &mut bool| {
            *has_moved |= sink.done() != 0;
            // With bytes in hand, an error must stay for the next call.
            if wants_all && sink.done() != 0 && self.unread() == 0 && self.has_ended() {
                return Ok(sink.done());
            }
            let count = self.try_call(|stream| match peeks {
                true => sink.tentatively(|sink| stream.receive(sink, true)),
                false => stream.receive(sink, false),
            })?;
            self.count(Flow::Received, if peeks { 0 } else { count });
            let total = if peeks { count } else { sink.done() };
            *has_moved |= total != 0;
            let goes_on = wants_all && count != 0 && total < wanted && !(peeks && self.has_ended());
            if goes_on { Err(Errno::AGAIN) } else { Ok(total) }
        };
        let blocks = || socket.state.lock().blocks(flags);
        let wants_all = flags & MSG_WAITALL != 0 && blocks();
        let result = match attempt(wants_all, &mut false) {
            Err(Errno::AGAIN) if blocks() => wait_for(socket, fd, INPUT, |has_moved| attempt(wants_all, has_moved)),
            result => result,
        };
        result.or_else(|error| if sink.done() != 0 { Ok(sink.done()) } else { Err(error) })
    }

    pub(super) fn count(&self, flow: Flow, bytes: usize) {
        [&self.sent, &self.received][flow as usize].fetch_add(bytes as u64, Relaxed);
        self.entry.add_rdma(flow, bytes as u64);
    }

    fn has_ended(&self) -> bool {
        self.outlook().events & (libc::POLLRDHUP | libc::POLLHUP | libc::POLLERR) as u32 != 0
    }

    pub fn send(&self, socket: &Socket, fd: Fd, source: &mut Source, flags: c_int) -> Result<usize> {
        if flags & MSG_OOB != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        let mut attempt = |has_moved: &mut bool| loop {
            *has_moved |= source.done() != 0;
            // With bytes sent, an error must stay for the next call.
            if source.done() != 0 && self.outlook().events & libc::POLLERR as u32 != 0 {
                return Ok(source.done());
            }
            let count = self.try_call(|stream| stream.send(source))?;
            self.count(Flow::Sent, count);
            if source.remaining() == 0 {
                return Ok(source.done());
            }
        };
        let result = match attempt(&mut false) {
            Err(Errno::AGAIN) if socket.state.lock().blocks(flags) => wait_for(socket, fd, OUTPUT, attempt),
            result => result,
        };
        match result {
            Err(_) if source.done() != 0 => Ok(source.done()),
            Err(Errno::PIPE) if flags & MSG_NOSIGNAL == 0 => {
                crate::exit::stop_if_exiting();
                signal::raise_broken_pipe();
                result
            }
            result => result,
        }
    }
}
