//! Sets connections up through the RDMA connection manager.

mod address;
mod destinations;
mod manager;
mod pool;
mod quota;
mod request;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

pub use address::{in_family_of, unmapped, wildcard_in_family_of};
pub use destinations::Destinations;
pub use manager::{Manager, Outcome};
pub use quota::Quotas;

use super::Options;
use super::connection::{Connection, Facts};
use super::host::Host;
use crate::verbs::{EventChannel, Id, sysfs};
use sys::{Result, clock};

pub fn connect(
    host: &'static Host,
    local: Option<SocketAddr>,
    peer: SocketAddr,
    options: &Options,
) -> Result<Arc<Connection>> {
    let remote = address::unmapped(peer);
    let source = address::source_for(remote, local);
    let limit = host.destinations.lock().time_limit(remote, clock::now())?;
    // Nobody waits for the link of a promotion, so it can be patient with any host.
    let limit = if options.tie.is_some() { destinations::KNOWN_HOST_LIMIT } else { limit };
    let library = host.library()?;
    let lease = host.lease()?;
    let service = &lease.service;
    let local = local.unwrap_or(address::wildcard_in_family_of(peer, 0));
    service.with_manager(library, |manager| {
        let facts = Facts { local, peer, options: options.clone() };
        let connection = Connection::new(service, service.new_token(), facts, clock::now() + limit);
        manager.dial(&connection, source, remote, limit).map(|()| connection)
    })
}

/// Whether `local` belongs to an iWARP device, where TCP and RDMA share one port space. The wildcard
/// address belongs to every device.
pub fn is_iwarp(local: IpAddr) -> bool {
    let (local, devices) = (local.to_canonical(), sysfs::iwarp_flags());
    if local.is_loopback() || !devices.contains(&true) {
        return false;
    }
    let ask_the_manager = || {
        let library = Host::usable().library()?;
        library.refresh_devices()?;
        let id = Id::new(&Arc::new(EventChannel::new(library)?), 0)?;
        id.bind((local, 0).into()).map(|()| id.is_iwarp())
    };
    local.is_unspecified() || ask_the_manager().unwrap_or(false)
}
