//! A datagram rsocket, with a socket's flags and waits. Its kernel socket is the UDP one that it uses.

use super::Socket;
use super::blocking::wait_for;
use super::readiness::{INPUT, Kernel, OUTPUT, Outlook, Spinning};
use super::statistics::{Entry, Flow};
use libc::{MSG_OOB, MSG_PEEK, c_int};
use once_cell::race::OnceBox;
use rdma::{Arrival, Datagrams, Way};
use runtime::critical::shielded;
use runtime::settings::settings;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use sys::buffer::{Sink, Source};
use sys::{Errno, Fd, Result, tcp};

pub struct Datagram {
    /// Made by the first transfer or wait, so that until then options apply and a fork does no harm.
    started: OnceBox<Datagrams>,
    /// Bytes sent and received, by `Way`.
    counts: [[AtomicU64; 2]; 2],
    entry: Entry,
}

impl Drop for Datagram {
    fn drop(&mut self) {
        shielded(|| self.started = OnceBox::new());
    }
}

impl Socket {
    #[inline(always)]
    pub fn datagram(&self) -> Option<&Datagram> {
        self.datagram.get()
    }

    pub(super) fn become_datagram(&self) -> Result<()> {
        self.notifier().ok_or(Errno::MFILE)?;
        let state = self.state.lock();
        let new = || Datagram { started: OnceBox::new(), counts: Default::default(), entry: state.entry };
        self.datagram.get_or_init(|| Box::new(new()));
        Ok(())
    }
}

impl Datagram {
    fn call<R>(&self, socket: &Socket, fd: Fd, call: impl FnOnce(&Datagrams) -> Result<R>) -> Result<R> {
        let start = || {
            let state = socket.state.lock();
            let (fd, options) = (state.live(fd), state.rdma_first.as_deref().cloned().unwrap_or_default());
            state.publish_call();
            drop(state);
            let own_class = || tcp::integer_option(fd, libc::IPPROTO_IP, libc::IP_TOS).ok().map(|class| class as u8);
            let options = rdma::Options { traffic_class: settings().rdma_tos.or_else(own_class), ..options };
            Datagrams::new(fd, options, socket.notifier.get().ok_or(Errno::MFILE)?.clone()).map(Box::new)
        };
        shielded(|| call(self.started.get_or_try_init(start)?))
    }

    /// For a call that has nothing to do before the first transfer or wait.
    pub(super) fn if_started<R>(&self, call: impl FnOnce(&Datagrams) -> Result<R>) -> Option<R> {
        shielded(|| call(self.started.get()?).ok())
    }

    pub(super) fn has_started(&self) -> bool {
        self.started.get().is_some()
    }

    pub(super) fn bytes(&self, way: Way) -> [u64; 2] {
        self.counts[way as usize].each_ref().map(|count| count.load(Relaxed))
    }

    fn count(&self, way: Way, flow: Flow, bytes: usize) {
        self.counts[way as usize][flow as usize].fetch_add(bytes as u64, Relaxed);
        if matches!(way, Way::Rdma) {
            self.entry.add_rdma(flow, bytes as u64);
            self.entry.set_link(None);
        } else {
            self.entry.set_tcp(self.bytes(way));
        }
    }

    pub fn send(
        &self,
        socket: &Socket,
        fd: Fd,
        payload: &Source,
        to: Option<SocketAddr>,
        flags: c_int,
    ) -> Result<usize> {
        if flags & MSG_OOB != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        let way = persist(socket, fd, OUTPUT, flags, || self.call(socket, fd, |all| all.send(payload, to)))?;
        self.count(way, Flow::Sent, payload.remaining());
        Ok(payload.remaining())
    }

    pub fn receive(&self, socket: &Socket, fd: Fd, sink: &mut Sink, flags: c_int) -> Result<Arrival> {
        let peeks = flags & MSG_PEEK != 0;
        let arrival = persist(socket, fd, INPUT, flags, || self.call(socket, fd, |all| all.receive(sink, peeks)))?;
        self.count(arrival.way, Flow::Received, if peeks { 0 } else { arrival.length });
        Ok(arrival)
    }

    pub fn next_length(&self, socket: &Socket, fd: Fd) -> Result<usize> {
        self.call(socket, fd, Datagrams::next_length)
    }

    pub(super) fn arm(&self, socket: &Socket, fd: Fd) {
        let _ = self.call(socket, fd, Datagrams::arm);
    }

    pub(super) fn wake_fd(&self) -> Option<RawFd> {
        self.if_started(Datagrams::wake_fd)
    }

    pub(super) fn shut_down_reading(&self, socket: &Socket, fd: Fd) {
        let _ = self.call(socket, fd, Datagrams::shut_down_reading);
    }

    pub(super) fn outlook(&self, socket: &Socket, fd: Fd) -> Outlook {
        let outlook = Outlook { kernel: Kernel::Replaced, on_rdma: true, ..Outlook::KERNEL_ONLY };
        let Ok(readiness) = self.call(socket, fd, Datagrams::readiness) else {
            return Outlook { events: libc::POLLERR as u32, ..outlook };
        };
        let events = u32::from(readiness.events.bits());
        let widened = |bits: u32| if events & bits != 0 { bits } else { 0 };
        let edges = [readiness.input_edge, readiness.output_edge];
        Outlook { events: events | widened(INPUT) | widened(OUTPUT), edges, spinning: Spinning::OnQueue, ..outlook }
    }
}

/// Repeats a call for as long as it would block and the socket does.
fn persist<T>(
    socket: &Socket,
    fd: Fd,
    interest: u32,
    flags: c_int,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    match attempt() {
        Err(Errno::AGAIN) if socket.state.lock().blocks(flags) => wait_for(socket, fd, interest, |_| attempt()),
        result => result,
    }
}
