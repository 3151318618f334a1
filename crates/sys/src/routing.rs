//! Asks the kernel about routes and network devices, as `ip route get` and `ip link show` do.
//!
//! None of it needs privileges. It makes raw system calls only, so a hook may use it.

use crate::diag::NetlinkHeader;
use crate::tcp::Addresses;
use crate::{Errno, Result, errno};
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use std::net::IpAddr;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const RTA_IP_PROTO: u16 = 27;
const RTA_SPORT: u16 = 28;
const RTA_DPORT: u16 = 29;
const RTAX_MTU: u16 = 2;
const IFLA_INET6_CONF: u16 = 2;
const DEVCONF_MTU6: usize = 2;
/// The kernel puts no more than this into one datagram of a dump.
const LONGEST_REPLY: usize = 32 * 1024;

/// `struct rtmsg`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RouteHeader {
    family: u8,
    destination_bits: u8,
    source_bits: u8,
    traffic_class: u8,
    _table_protocol_and_scope: [u8; 3],
    kind: u8,
    flags: u32,
}

/// `struct rtnexthop`.
#[derive(FromBytes)]
#[repr(C)]
struct NextHopHeader {
    len: u16,
    _flags_and_weight: u16,
    device: u32,
}

/// `struct ifinfomsg`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct DeviceHeader {
    _family: u16,
    hardware: u16,
    index: u32,
    flags: u32,
    _changed_flags: u32,
}

/// Everything by which a routing rule can tell one TCP connection from another.
#[derive(Clone, Copy)]
pub struct TcpFlow {
    pub addresses: Addresses,
    /// The index of the device that the socket is bound to, or 0.
    pub bound_device: u32,
    pub mark: u32,
    pub owner: u32,
    pub traffic_class: u8,
}

#[derive(Debug, Default, PartialEq)]
pub struct IpRoute {
    /// The destination is an address of this host.
    pub is_local: bool,
    /// The index of each next hop's device.
    pub devices: Vec<u32>,
    /// The route's own MTU or a discovered path MTU. Without one, the device's applies.
    pub mtu: Option<u32>,
    /// A next hop has a lightweight tunnel (`ip route ... encap`).
    pub encapsulates: bool,
}

#[derive(Clone, Debug, Default)]
pub struct NetDevice {
    pub index: u32,
    /// An `ARPHRD_*` number.
    pub hardware: u16,
    /// As in `ip link add type KIND`. Empty for a physical device.
    pub kind: Vec<u8>,
    pub is_up: bool,
    pub mtu: u32,
    pub ipv6_mtu: Option<u32>,
    /// The device that this one is stacked on, if that is in our network namespace.
    pub parent: Option<u32>,
}

/// The payload of the first attribute of this kind.
fn attribute(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let ([len, kind], _) = <[u16; 2]>::read_from_prefix(attributes).ok()?;
        let payload = attributes.get(4..len.into())?;
        if kind & libc::NLA_TYPE_MASK as u16 == wanted {
            return Some(payload);
        }
        attributes = attributes.get(usize::from(len).next_multiple_of(4)..)?;
    }
}

fn number(attributes: &[u8], wanted: u16) -> Option<u32> {
    u32::read_from_bytes(attribute(attributes, wanted)?).ok()
}

fn append(request: &mut Vec<u8>, kind: u16, payload: &[u8]) {
    request.extend([4 + payload.len() as u16, kind].as_bytes());
    request.extend(payload);
    request.resize(request.len().next_multiple_of(4), 0);
}

fn append_address(request: &mut Vec<u8>, kind: u16, address: IpAddr) {
    match address {
        IpAddr::V4(address) => append(request, kind, &address.octets()),
        IpAddr::V6(address) => append(request, kind, &address.octets()),
    }
}

impl IpRoute {
    fn parse(message: &[u8]) -> Option<Self> {
        let (header, attributes) = RouteHeader::read_from_prefix(message).ok()?;
        let mut route = Self {
            is_local: header.kind == libc::RTN_LOCAL,
            devices: number(attributes, libc::RTA_OIF).into_iter().collect(),
            mtu: attribute(attributes, libc::RTA_METRICS).and_then(|metrics| number(metrics, RTAX_MTU)),
            encapsulates: attribute(attributes, libc::RTA_ENCAP_TYPE).is_some(),
        };
        let mut hops = attribute(attributes, libc::RTA_MULTIPATH).unwrap_or_default();
        while let Ok((hop, _)) = NextHopHeader::read_from_prefix(hops) {
            let attributes = hops.get(size_of::<NextHopHeader>()..hop.len.into())?;
            route.devices.push(hop.device);
            route.encapsulates |= attribute(attributes, libc::RTA_ENCAP_TYPE).is_some();
            hops = hops.get(usize::from(hop.len).next_multiple_of(4)..).unwrap_or_default();
        }
        Some(route)
    }
}

impl NetDevice {
    fn parse(message: &[u8]) -> Option<Self> {
        let (header, attributes) = DeviceHeader::read_from_prefix(message).ok()?;
        let nested = |path: &[u16]| path.iter().try_fold(attributes, |outer, &kind| attribute(outer, kind));
        let kind = nested(&[libc::IFLA_LINKINFO, libc::IFLA_INFO_KIND]).unwrap_or_default();
        let ipv6_settings = nested(&[libc::IFLA_AF_SPEC, libc::AF_INET6 as u16, IFLA_INET6_CONF]).unwrap_or_default();
        let is_parent_here = attribute(attributes, libc::IFLA_LINK_NETNSID).is_none();
        Some(Self {
            index: header.index,
            hardware: header.hardware,
            kind: kind.strip_suffix(b"\0").unwrap_or(kind).to_vec(),
            is_up: header.flags & libc::IFF_UP as u32 != 0,
            mtu: number(attributes, libc::IFLA_MTU)?,
            ipv6_mtu: ipv6_settings.as_chunks().0.get(DEVCONF_MTU6).copied().map(u32::from_ne_bytes),
            parent: number(attributes, libc::IFLA_LINK).filter(|_| is_parent_here),
        })
    }
}

/// A connection to the routing tables of the calling thread's network namespace.
pub struct Routing(OwnedFd);

impl AsFd for Routing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Routing {
    pub fn open() -> Result<Self> {
        let socket = net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        // Once connected to the kernel, the socket takes messages from nobody else.
        net::connect(&socket, &netlink::SocketAddrNetlink::new(0, 0))?;
        Ok(Self(socket))
    }

    /// Returns one item, or with `NLM_F_DUMP` all of them. It never waits: the kernel queues each reply
    /// during the `send` or `recv` before it.
    fn ask<T>(&self, kind: u16, flags: i32, body: &[u8], parse: fn(&[u8]) -> Option<T>) -> Result<Vec<T>> {
        let len = (size_of::<NetlinkHeader>() + body.len()) as u32;
        let flags = (libc::NLM_F_REQUEST | flags) as u16;
        let header = NetlinkHeader { len, kind, flags, sequence: 0, port: 0 };
        net::send(self, &[header.as_bytes(), body].concat(), SendFlags::empty())?;
        let (mut items, mut buffer) = (Vec::new(), vec![0; LONGEST_REPLY]);
        loop {
            let (_, len) = net::recv(self, &mut buffer[..], RecvFlags::DONTWAIT | RecvFlags::TRUNC)?;
            let mut rest = buffer.get(..len).ok_or(Errno::MSGSIZE)?;
            while let Ok((header, _)) = NetlinkHeader::read_from_prefix(rest) {
                let body = rest.get(size_of::<NetlinkHeader>()..header.len as usize).ok_or(Errno::PROTO)?;
                // The list changed during the dump, which may therefore have missed an item.
                if i32::from(header.flags) & libc::NLM_F_DUMP_INTR != 0 {
                    return Err(Errno::AGAIN);
                }
                if [libc::NLMSG_DONE, libc::NLMSG_ERROR].contains(&header.kind.into()) {
                    let (code, _) = i32::read_from_prefix(body).map_err(|_| Errno::PROTO)?;
                    return if code == 0 { Ok(items) } else { Err(errno::from_code(code.saturating_abs())) };
                }
                items.push(parse(body).ok_or(Errno::PROTO)?);
                if i32::from(header.flags) & libc::NLM_F_MULTI == 0 {
                    return Ok(items);
                }
                rest = rest.get((header.len as usize).next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }

    fn look_up(&self, flow: TcpFlow, flags: u32) -> Result<IpRoute> {
        let Addresses { local, peer } = flow.addresses.canonical();
        let (family, bits) = if peer.is_ipv4() { (libc::AF_INET, 32) } else { (libc::AF_INET6, 128) };
        let header = RouteHeader {
            family: family as u8,
            destination_bits: bits,
            source_bits: bits,
            traffic_class: flow.traffic_class,
            flags,
            ..RouteHeader::default()
        };
        let request = &mut header.as_bytes().to_vec();
        append_address(request, libc::RTA_SRC, local.ip());
        append_address(request, libc::RTA_DST, peer.ip());
        append(request, libc::RTA_OIF, flow.bound_device.as_bytes());
        append(request, libc::RTA_MARK, flow.mark.as_bytes());
        append(request, libc::RTA_UID, flow.owner.as_bytes());
        append(request, RTA_IP_PROTO, &[libc::IPPROTO_TCP as u8]);
        append(request, RTA_SPORT, &local.port().to_be_bytes());
        append(request, RTA_DPORT, &peer.port().to_be_bytes());
        self.ask(libc::RTM_GETROUTE, 0, request, IpRoute::parse)?.pop().ok_or(Errno::PROTO)
    }

    /// The one next hop that the flow takes, with its path MTU. IPsec policies play no part in the answer.
    pub fn route(&self, flow: TcpFlow) -> Result<IpRoute> {
        self.look_up(flow, 0)
    }

    /// The entry of the routing table that the flow matches, with all its next hops.
    pub fn table_entry(&self, flow: TcpFlow) -> Result<IpRoute> {
        self.look_up(flow, libc::RTM_F_FIB_MATCH)
    }

    pub fn device(&self, index: u32) -> Result<NetDevice> {
        let request = DeviceHeader { index, ..DeviceHeader::default() };
        self.ask(libc::RTM_GETLINK, 0, request.as_bytes(), NetDevice::parse)?.pop().ok_or(Errno::PROTO)
    }

    /// The members of a bond or a bridge, or with `None` every device.
    pub fn devices(&self, master: Option<u32>) -> Result<Vec<NetDevice>> {
        let request = &mut DeviceHeader::default().as_bytes().to_vec();
        if let Some(master) = master {
            append(request, libc::IFLA_MASTER, master.as_bytes());
        }
        self.ask(libc::RTM_GETLINK, libc::NLM_F_DUMP, request, NetDevice::parse)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tunnel_on_any_next_hop_is_found() {
        let mut tunnel = Vec::new();
        append(&mut tunnel, libc::RTA_ENCAP_TYPE, 1u16.as_bytes());
        let hop = |device: u32, attributes: &[u8]| {
            [[8 + attributes.len() as u16, 0].as_bytes(), device.as_bytes(), attributes].concat()
        };
        let mut message = RouteHeader::default().as_bytes().to_vec();
        append(&mut message, libc::RTA_MULTIPATH, &[hop(2, &[]), hop(3, &tunnel)].concat());
        assert_eq!(
            IpRoute::parse(&message),
            Some(IpRoute { devices: vec![2, 3], encapsulates: true, ..IpRoute::default() })
        );
    }

    proptest::proptest! {
        #[test]
        fn any_reply_can_be_parsed(words in proptest::collection::vec(0u16..32, 0..64)) {
            let _ = (IpRoute::parse(words.as_bytes()), NetDevice::parse(words.as_bytes()));
        }
    }
}
