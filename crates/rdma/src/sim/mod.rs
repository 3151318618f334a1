//! Connected pairs of real [`Stream`]s on simulated verbs, for tests.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "only tests run this")]
#![cfg_attr(not(test), allow(dead_code, unused_imports, reason = "only the tests of this crate inject faults"))]

mod cable;
mod device;

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub(super) use cable::{Adapter, Cable};
use device::ACCEPTING_SIDE;
pub(super) use device::{Point, Simulated, Verb, Wire};
use parking_lot::Mutex;

use super::connection::{ConnectionInfo, RdmaConnection};
use super::host::Host;
use super::protocol::{Hello, Mode};
use super::transport::{Endpoint, Transport};
use super::{Options, Stream};
use sys::clock;

pub fn pair(options: &Options) -> (Stream, Stream) {
    let (a, b, _) = Setup { hosts: [Host::current(); 2], ..Setup::new(options) }.connect();
    (a, b)
}

pub(super) struct Setup {
    pub hosts: [&'static Host; 2],
    pub options: Options,
    pub mode: Mode,
    /// If false, each end treats its peer as upstream's rsockets.
    pub notices_reset: bool,
    pub answers_reads: bool,
    /// The connecting side is paused from the start.
    pub starts_paused: bool,
}

/// Lets a test pause, break and inspect the simulated devices of two streams.
#[derive(Clone)]
pub(super) struct SimulatedFabric {
    pub wire: Arc<Mutex<Wire>>,
    connections: [Weak<RdmaConnection>; 2],
}

impl Setup {
    /// Each end gets its own `Host`, and so its own service thread, as if it were in another process.
    pub fn new(options: &Options) -> Self {
        let hosts = [(); 2].map(|()| &*Box::leak(Box::default()));
        Self {
            hosts,
            options: options.clone(),
            mode: Mode::Immediate,
            notices_reset: true,
            answers_reads: true,
            starts_paused: false,
        }
    }

    pub fn connect(&self) -> (Stream, Stream, SimulatedFabric) {
        let wire = Arc::new(Mutex::new(Wire::new(self.mode, self.answers_reads)));
        let plug_in = |extent, capacity| Simulated::plug_in(&wire, extent, capacity);
        let ends = [(); 2].map(|()| Endpoint::new(self.options.sizes(u32::MAX), self.mode, plug_in).unwrap());
        wire.lock().ports[1 - ACCEPTING_SIDE].paused = self.starts_paused;
        let hellos = ends.each_ref().map(|end| Hello::decode(&end.hello().encode()).unwrap());
        let mut sides = 0..;
        let [a, b] = ends.map(|end| {
            let side = sides.next().unwrap();
            let peer = Hello { notices_reset: self.notices_reset, ..hellos[1 - side] };
            let end = if side == ACCEPTING_SIDE { end.accepting() } else { end };
            self.establish(side, Transport::new(end, peer, self.answers_reads))
        });
        let fabric = SimulatedFabric { wire, connections: [&a.1, &b.1].map(Arc::downgrade) };
        for side in 0..2 {
            let peer = fabric.connections[1 - side].clone();
            fabric.at(side, Point::Destroy, move || report_disconnect(&peer));
        }
        (a.0, b.0, fabric)
    }

    fn establish(&self, side: usize, transport: Transport) -> (Stream, Arc<RdmaConnection>) {
        let [local, peer] = [side, 1 - side].map(|side| SocketAddr::from(([192, 0, 2, side as u8 + 1], 7471)));
        let (service_handle, info) =
            (self.hosts[side].service_handle().unwrap(), ConnectionInfo { local, peer, options: self.options.clone() });
        let connection = RdmaConnection::new(
            service_handle.service.scheduler(),
            service_handle.service.scheduler().new_token(),
            info,
            clock::now() + Duration::from_secs(60),
        );
        // Let the service thread see the connection while it is still connecting, as in a real handshake.
        service_handle.service.registry.adopt(&connection).unwrap();
        service_handle.service.await_requests();
        connection.establish(transport, local, peer);
        (Stream::new(connection.clone(), self.hosts[side], &service_handle), connection)
    }
}

/// What the connection manager does when it learns that the peer's end is gone.
fn report_disconnect(connection: &Weak<RdmaConnection>) {
    if let Some(connection) = connection.upgrade() {
        connection.lose_peer();
    }
}

impl SimulatedFabric {
    /// Runs `hook` once, when the queue pair of `side` next reaches `point`.
    pub fn at(&self, side: usize, point: Point, hook: impl FnOnce() + Send + 'static) {
        self.wire.lock().ports[side].hooks.push((point, Box::new(hook)));
    }

    /// While it is paused, nothing that `side` posts arrives.
    pub fn pause(&self, side: usize, paused: bool) {
        let mut wire = self.wire.lock();
        wire.ports[side].paused = paused;
        wire.deliver(side);
    }

    /// The process of `side` dies.
    pub fn kill(&self, side: usize) {
        self.wire.lock().fail(side);
        self.report_disconnect(1 - side);
    }

    pub fn report_disconnect(&self, side: usize) {
        report_disconnect(&self.connections[side]);
    }

    /// The device of `side` is removed.
    pub fn remove_device(&self, side: usize) {
        self.connections[side].upgrade().unwrap().release(sys::Errno::NODEV);
    }

    pub fn is_freed(&self, side: usize) -> bool {
        self.connections[side].strong_count() == 0
    }
}
