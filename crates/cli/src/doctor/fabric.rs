//! Asks the RDMA connection manager, as the library would, which addresses and routes have a device.

use super::devices::Device;
use super::report::Report;
use crate::output::quoted;
use rdma::verbs::{Capacity, EventChannel, EventKind, Extent, Id, Library, QueuePair, RegisteredBlock};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;
use sys::Errno;

/// The discard port. The peer's kernel refuses a connect to it, which shows that RDMA packets pass both ways.
pub const ANY_PORT: u16 = 9;
const RESOLUTION_LIMIT: Duration = Duration::from_secs(4);
const INSTALL: &str = "sudo apt install libibverbs1 ibverbs-providers";

pub struct Fabric(Arc<EventChannel>);

/// A local address that a device serves.
pub struct Endpoint {
    pub address: IpAddr,
    pub is_iwarp: bool,
}

pub fn open(report: &mut Report, has_devices: bool) -> Option<Fabric> {
    let library = match Library::load() {
        Ok(library) => library,
        Err(failure) => {
            if has_devices {
                report.problem("rdma-core", &failure, INSTALL);
            } else {
                report.note("rdma-core", &format!("{failure}; only RDMA needs it"), Some(INSTALL));
            }
            return None;
        }
    };
    report.ok("rdma-core", "libibverbs loads");
    let channel = has_devices.then(|| EventChannel::new(library))?;
    let complain = |error| report.problem("rdma-core", &format!("it can open no device: {error}"), INSTALL);
    channel.map(|channel| Fabric(Arc::new(channel))).map_err(complain).ok()
}

impl Fabric {
    fn endpoint(&self, address: IpAddr) -> Option<Endpoint> {
        let id = Id::new(&self.0, 0).ok()?;
        id.bind((address, 0).into()).ok().map(|()| Endpoint { address, is_iwarp: id.is_iwarp() })
    }

    /// Returns one endpoint of each device.
    pub fn check_addresses(&self, report: &mut Report, devices: &[Device]) -> Vec<Endpoint> {
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        let check = |device: &Device| {
            let own = interfaces.iter().filter(|interface| device.interfaces.contains(&interface.name));
            let usable = own.filter(|interface| !interface.is_loopback() && !interface.is_link_local());
            let endpoints: Vec<_> = usable.filter_map(|interface| self.endpoint(interface.ip())).collect();
            if endpoints.is_empty() {
                let interface = device.interfaces.first().map_or("INTERFACE".into(), |name| quoted(name));
                let fix = format!("sudo ip address add ADDRESS/PREFIX dev {interface}");
                report.problem("address", &format!("{} has no usable IP address", device.name), &fix);
            } else {
                let list: Vec<_> = endpoints.iter().map(|endpoint| endpoint.address.to_string()).collect();
                report.ok("address", &format!("{} serves {}", device.name, list.join(", ")));
            }
            endpoints.into_iter().next()
        };
        devices.iter().filter_map(check).collect()
    }

    fn next_event(&self) -> Result<EventKind, Errno> {
        let limit = Timespec { tv_sec: 2 * RESOLUTION_LIMIT.as_secs() as i64, tv_nsec: 0 };
        poll(&mut [PollFd::from_borrowed_fd(self.0.fd(), PollFlags::IN)], Some(&limit))?;
        match self.0.next_event().ok_or(Errno::TIMEDOUT)?.kind {
            EventKind::Unreachable(error) => Err(error),
            kind => Ok(kind),
        }
    }

    /// Returns whether the peer's device has answered a connect.
    fn reach(&self, source: IpAddr, peer: SocketAddr) -> Result<bool, Errno> {
        let id = Arc::new(Id::new(&self.0, 0)?);
        id.resolve_address(Some((source, 0).into()), peer, RESOLUTION_LIMIT)?;
        self.next_event()?;
        id.resolve_route(RESOLUTION_LIMIT)?;
        self.next_event()?;
        // On iWARP the kernel's TCP would refuse just the same.
        if id.is_iwarp() {
            return Ok(true);
        }
        let block = Arc::new(RegisteredBlock::new(&id, Extent { length: 2, exposed: 1 })?);
        let _queue_pair = QueuePair::new(&id, &block, Capacity { sends: 1, receives: 1, inline: 0 }, None)?;
        id.connect(&[]).map(|()| self.next_event().is_ok())
    }
}

/// The address that a TCP connection to `peer` would have.
fn source_for(peer: SocketAddr) -> std::io::Result<IpAddr> {
    let any: IpAddr = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(peer)?;
    Ok(socket.local_addr()?.ip())
}

pub fn check_route(report: &mut Report, fabric: Option<&Fabric>, peer: SocketAddr) {
    let host = peer.ip();
    let add_route = format!("sudo ip route add {host} dev INTERFACE    # one that an RDMA device serves");
    let source = match source_for(peer) {
        Ok(source) => source,
        Err(error) => return report.problem("route", &format!("no route to {host}: {error}"), &add_route),
    };
    if host.is_loopback() || source == host {
        return report.ok("route", &format!("{host} is this host, which shared memory serves"));
    }
    match fabric.filter(|fabric| fabric.endpoint(source).is_some()).map(|fabric| fabric.reach(source, peer)) {
        None => {
            let finding = format!("the route to {host} starts at {source}, which no RDMA device serves");
            report.problem("route", &finding, &add_route);
        }
        Some(Err(error)) => {
            let fix = format!("ping -c 3 {host}    # and run `rsrs doctor` there");
            report.problem("route", &format!("RDMA finds no way from {source} to {host}: {error}"), &fix);
        }
        Some(Ok(false)) => {
            let fix = "rsrs doctor    # there; and let UDP port 4791 pass between the hosts, for RoCE";
            report.problem("route", &format!("RDMA has a route from {source} to {host}, but no answer comes"), fix);
        }
        Some(Ok(true)) => {
            let next = format!("to measure it, run `rsrs doctor --serve` there and `rsrs doctor --report {host}` here");
            report.ok("route", &format!("RDMA has a route from {source} to {host}; {next}"));
        }
    }
}
