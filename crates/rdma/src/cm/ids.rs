//! Makes connection manager ids with a socket's options.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::Options;
use crate::scheduler::Token;
use crate::verbs::{AckTimeout, EventChannel, Id};
use sys::{Result, kernel};

/// How many binds `new_dialler` tries. The kernel picks each port at random, so half have the right parity.
const MOST_PORT_DRAWS: usize = 32;

/// The start of `ip_local_port_range`. Linux gives TCP's `connect` ports of the same parity as this one.
fn first_ephemeral_port() -> Option<u16> {
    let range = kernel::read_file("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    str::from_utf8(&range).ok()?.split_whitespace().next()?.parse().ok()
}

pub fn new_id(channel: &Arc<EventChannel>, token: Token, options: &Options) -> Result<Id> {
    let mut id = Id::new(channel, token)?;
    id.is_native = options.native.is_some();
    if options.reuse_address {
        id.allow_address_reuse()?;
    }
    tune(&id, options).map(|()| id)
}

/// Sets what the packets of this end need, whether it connects or accepts.
pub fn tune(id: &Id, options: &Options) -> Result<()> {
    id.set_ack_timeout(if options.promotion_tag.is_some() { AckTimeout::Short } else { AckTimeout::Long });
    options.traffic_class.map_or(Ok(()), |class| id.set_traffic_class(class))
}

/// Makes the id with which a promotion dials its link, bound to a port whose parity TCP's `connect` avoids. A TCP
/// client on this host listens for its own link on the RDMA port with the number of its TCP port, and could not if we
/// held that port.
pub fn new_dialler(
    channel: &Arc<EventChannel>,
    token: Token,
    options: &Options,
    source: SocketAddr,
    remote: SocketAddr,
) -> Result<Id> {
    let spared = first_ephemeral_port().unwrap_or(remote.port()) % 2;
    let draw = || new_id(channel, token, options).and_then(|id| id.bind(source).map(|()| id));
    let mut id = draw()?;
    for _ in 1..MOST_PORT_DRAWS {
        if id.local_address().is_some_and(|local| local.port() % 2 != spared) {
            break;
        }
        // The old id goes only afterwards, so the device stays open.
        id = draw()?;
    }
    Ok(id)
}
