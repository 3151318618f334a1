//! A datagram rsocket. Its kernel socket is a real UDP one, which carries a datagram until RDMA can.

use crate::common::Context;
use crate::interface::{Direction, Event, Path, Readiness, RouteReport};
use rdma::{Arrival, DatagramPath, Datagrams, Options};
use runtime::critical::shielded;
use runtime::settings::settings;
use runtime::signal::bus;
use runtime::spin::time_arming;
use shared::reason::Reason;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::RawFd;
use sys::buffer::{Sink, Source};
use sys::{Errno, Result, tcp};

/// Dropping it calls the RDMA libraries, so that must happen inside `shielded`.
pub struct Datagram {
    /// Made by the first transfer or wait. Until then options can still be set, and a fork does no harm.
    started: Option<Datagrams>,
    /// Bytes sent and received on RDMA.
    carried: [u64; 2],
    /// What the last `advance` has found.
    readiness: Readiness,
}

impl Datagram {
    pub const NEW: Self = Self { started: None, carried: [0; 2], readiness: Readiness::REPLACED };

    fn call<R>(&mut self, cx: &Context, call: impl FnOnce(&Datagrams) -> Result<R>) -> Result<R> {
        shielded(|| match &self.started {
            Some(datagrams) => call(datagrams),
            None => {
                cx.publish_call(|| self.report());
                call(self.started.insert(start(cx)?))
            }
        })
    }

    /// For a call that has nothing to do before the first transfer or wait.
    fn if_started<R>(&self, call: impl FnOnce(&Datagrams) -> Result<R>) -> Option<R> {
        shielded(|| call(self.started.as_ref()?).ok())
    }

    pub fn has_started(&self) -> bool {
        self.started.is_some()
    }

    fn count(&mut self, cx: &mut Context, way: DatagramPath, direction: Direction, bytes: usize) {
        match way {
            DatagramPath::Udp => {
                cx.kernel.count(direction).add(bytes);
                cx.publish_counts();
            }
            DatagramPath::Rdma => {
                self.carried[direction as usize] += bytes as u64;
                cx.record.set_route(self.report());
            }
        }
    }

    pub fn try_send_to(&mut self, cx: &mut Context, payload: &Source, to: Option<SocketAddr>) -> Result<usize> {
        bus::prepare_copy();
        let way = self.call(cx, |datagrams| datagrams.send(payload, to))?;
        self.count(cx, way, Direction::Send, payload.remaining());
        Ok(payload.remaining())
    }

    pub fn try_recv_from(&mut self, cx: &mut Context, sink: &mut Sink, peeks: bool) -> Result<Arrival> {
        bus::prepare_copy();
        let arrival = self.call(cx, |datagrams| datagrams.receive(sink, peeks))?;
        self.count(cx, arrival.way, Direction::Receive, if peeks { 0 } else { arrival.length });
        Ok(arrival)
    }

    pub fn next_length(&mut self, cx: &Context) -> Result<usize> {
        self.call(cx, Datagrams::next_length)
    }

    /// Follows a `connect` that the kernel has served.
    pub fn follow_connect(&self) {
        self.if_started(Datagrams::follow_connect);
    }

    pub fn take_error(&self) -> Option<Errno> {
        self.if_started(Datagrams::take_error)?
    }

    pub fn advance(&mut self, cx: &Context) {
        let broken = Readiness { events: libc::POLLERR as u32, ..Readiness::REPLACED };
        self.readiness = self.call(cx, Datagrams::readiness).map_or(broken, Readiness::from);
    }

    pub fn readiness(&self) -> Readiness {
        self.readiness
    }

    pub fn prepare_sleep(&mut self, cx: &Context) {
        time_arming(|| _ = self.call(cx, Datagrams::arm));
    }

    pub fn wake_fd(&self) -> Option<RawFd> {
        self.if_started(Datagrams::wake_fd)
    }

    pub fn on(&mut self, cx: &mut Context, event: Event) {
        match event {
            Event::Shutdown(Shutdown::Read | Shutdown::Both) => _ = self.call(cx, Datagrams::shut_down_reading),
            // Its UDP packets have a header, so it can never be left to the kernel. `Datagrams` has its own copy of the
            // descriptor, and refuses calls in a forked child.
            Event::Shutdown(Shutdown::Write)
            | Event::Disconnect
            | Event::OptionSet { .. }
            | Event::Demote(_)
            | Event::PrepareHandOver(_)
            | Event::PrepareFork
            | Event::PrepareExit
            | Event::HandOver(_)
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

    pub fn report(&self) -> RouteReport {
        let path = if self.carried == [0; 2] { Path::Tcp(Reason::Udp) } else { Path::Rdma };
        RouteReport { path, shm: [0; 2], rdma: self.carried, publishes_own_path: false }
    }
}

fn start(cx: &Context) -> Result<Datagrams> {
    let own_class = || tcp::integer_option(cx.fd(), libc::IPPROTO_IP, libc::IP_TOS).ok().map(|class| class as u8);
    let options = Options {
        traffic_class: settings().rdma_tos.or_else(own_class),
        ..cx.preferences.rdma().cloned().unwrap_or_default()
    };
    Datagrams::new(cx.fd(), options, cx.make_notifier().ok_or(Errno::MFILE)?.clone())
}
