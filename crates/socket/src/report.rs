//! What a socket tells about itself.

use super::Socket;
use super::state::State;
use rdma::Way;
use runtime::log::{self, Level, info};
use shared::reason::Reason;
use std::sync::atomic::Ordering::Relaxed;
use sys::Fd;

#[derive(Clone, Copy)]
pub enum Path {
    Tcp(Reason),
    Shm,
    Rdma,
}

pub struct Report {
    pub path: Path,
    /// Bytes sent and received.
    pub tcp: [u64; 2],
    pub shm: [u64; 2],
    pub rdma: [u64; 2],
    pub sleeps: u64,
    pub gate_wakeups: u64,
}

impl Report {
    fn new(socket: &Socket, state: &State) -> Self {
        if let Some(datagram) = socket.datagram() {
            let (tcp, rdma) = (datagram.bytes(Way::Udp), datagram.bytes(Way::Rdma));
            let path = if rdma == [0; 2] { Path::Tcp(Reason::Udp) } else { Path::Rdma };
            return Self { path, tcp, shm: [0; 2], rdma, sleeps: state.sleeps, gate_wakeups: state.gate_wakeups };
        }
        let direct = socket.direct.get().filter(|direct| direct.is_connected());
        let promoted = state.promoted.as_ref();
        let carried = promoted.map_or([0; 2], |promoted| promoted.carried.each_ref().map(|count| count.load(Relaxed)));
        Self {
            path: if direct.is_some() || promoted.is_some_and(|promoted| promoted.is_on_rdma()) {
                Path::Rdma
            } else {
                state.reason().map_or(Path::Shm, Path::Tcp)
            },
            tcp: [state.sent.bytes, state.received.bytes],
            shm: state.express.as_ref().map_or([0; 2], |express| [express.sent, express.received]),
            rdma: direct.map_or(carried, |direct| [direct.sent.load(Relaxed), direct.received.load(Relaxed)]),
            sleeps: state.sleeps,
            gate_wakeups: state.gate_wakeups,
        }
    }

    pub fn of(socket: &Socket, fd: Fd) -> Self {
        socket.direct(fd);
        let mut state = socket.state.lock();
        state.tend(fd);
        Self::new(socket, &state)
    }
}

pub(super) fn log_closed(socket: &Socket, state: &mut State, fd: Fd) {
    let Some(addresses) = log::enabled(Level::Info).then(|| state.addresses(fd)).flatten() else { return };
    let Report { path, tcp, shm, rdma, .. } = Report::new(socket, state);
    let path = match path {
        Path::Tcp(reason) => format!("tcp reason={}", reason.code()),
        Path::Shm => "shm".into(),
        Path::Rdma => "rdma".into(),
    };
    let counts = [("tcp", tcp), ("shm", shm), ("rdma", rdma)]
        .map(|(name, [sent, received])| format!("{name}_sent={sent} {name}_received={received}"));
    info!("closed {addresses} path={path} {}", counts.join(" "));
}
