//! Finds the IPsec policies that RDMA traffic would bypass.
//!
//! The library keeps a connection under a policy on TCP by itself. That leaves direct rsockets, which have no TCP
//! connection to examine, and policies that select by a mark, which a firewall may set after the socket's routing.

use super::report::Report;
use crate::output::quoted;
use ipnet::IpNet;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use shared::rule;
use shared::scope::Facts;
use shared::settings::{Connect, Settings};
use std::net::IpAddr;
use sys::{Errno, Result, errno};
use zerocopy::{FromBytes, IntoBytes};

const XFRM_MSG_GETPOLICY: u16 = 0x15;
const XFRM_POLICY_OUT: u8 = 1;
const XFRMA_TMPL: u16 = 5;
const XFRMA_MARK: u16 = 21;

/// `struct xfrm_userpolicy_info`.
#[derive(FromBytes)]
#[repr(C)]
struct Policy {
    destination: [u8; 16],
    _source_and_ports: [u8; 24],
    family: u16,
    destination_prefix: u8,
    _source_prefix: u8,
    protocol: u8,
    _between: [u8; 115],
    direction: u8,
    _after: [u8; 7],
}

fn has_attribute(mut attributes: &[u8], wanted: u16) -> bool {
    while let Ok(([len @ 4..=u16::MAX, kind], _)) = <[u16; 2]>::read_from_prefix(attributes) {
        if kind == wanted {
            return true;
        }
        attributes = attributes.get(usize::from(len).next_multiple_of(4)..).unwrap_or_default();
    }
    false
}

/// Where a policy has outgoing TCP transformed.
#[derive(Clone, Copy, PartialEq)]
struct Protected {
    subnet: IpNet,
    needs_mark: bool,
}

fn protected_subnet(message: &[u8]) -> Option<Protected> {
    let (policy, attributes) = Policy::read_from_prefix(message).ok()?;
    let address = match i32::from(policy.family) {
        libc::AF_INET => IpAddr::from(*policy.destination.first_chunk::<4>()?),
        _ => IpAddr::from(policy.destination),
    };
    let covers_tcp = policy.direction == XFRM_POLICY_OUT && [0, libc::IPPROTO_TCP].contains(&policy.protocol.into());
    rule::subnet(address, policy.destination_prefix)
        .filter(|_| covers_tcp && has_attribute(attributes, XFRMA_TMPL))
        .map(|subnet| Protected { subnet, needs_mark: has_attribute(attributes, XFRMA_MARK) })
}

fn protected_subnets() -> Result<Vec<Protected>> {
    use sys::diag::NetlinkHeader;
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, Some(netlink::XFRM))?;
    net::connect(&socket, &netlink::SocketAddrNetlink::new(0, 0))?;
    let (len, flags) = (size_of::<NetlinkHeader>() as u32, (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16);
    let request = NetlinkHeader { len, kind: XFRM_MSG_GETPOLICY, flags, sequence: 0, port: 0 };
    net::send(&socket, request.as_bytes(), SendFlags::empty())?;
    let (mut subnets, mut bytes) = (Vec::new(), vec![0; 1 << 16]);
    loop {
        let (len, _) = net::recv(&socket, &mut bytes[..], RecvFlags::empty())?;
        let mut rest = &bytes[..len];
        while let Ok((header, _)) = NetlinkHeader::read_from_prefix(rest) {
            let body = rest.get(size_of::<NetlinkHeader>()..header.len as usize).ok_or(Errno::PROTO)?;
            match i32::from(header.kind) {
                libc::NLMSG_DONE => return Ok(subnets),
                libc::NLMSG_ERROR => {
                    let (code, _) = i32::read_from_prefix(body).map_err(|_| Errno::PROTO)?;
                    return Err(errno::from_code(code.saturating_abs()));
                }
                _ => subnets.extend(protected_subnet(body).filter(|subnet| !subnets.contains(subnet))),
            }
            rest = rest.get((header.len as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

pub fn check(report: &mut Report, peer: Option<IpAddr>, settings: &Settings, has_devices: bool) {
    let mut subnets = match protected_subnets() {
        Ok(subnets) => subnets,
        Err(Errno::PROTONOSUPPORT) => Vec::new(),
        Err(_) if !has_devices => return,
        Err(error) => {
            let finding = format!("cannot read the policies, to find those that RDMA would bypass: {error}");
            return report.note("ipsec", &finding, Some("sudo rsrs doctor"));
        }
    };
    let is_excluded = |peer| settings.scope.allows(Facts { peer: Some(peer), ..Facts::default() }) == Some(false);
    subnets.retain(|Protected { subnet, .. }| match peer {
        _ if !settings.transports.rdma => false,
        Some(peer) => subnet.contains(&peer.to_canonical()) && !is_excluded(peer),
        None => !settings.scope.excludes_all_of(*subnet),
    });
    let is_direct = matches!(settings.connect, Some(Connect::RdmaFirst | Connect::UpstreamFork));
    let (bypassed, kept): (Vec<_>, _) = subnets.into_iter().partition(|policy| is_direct || policy.needs_mark);
    let list = |policies: &[Protected]| policies.iter().map(|it| it.subnet.to_string()).collect::<Vec<_>>().join(",");
    if !kept.is_empty() {
        let finding =
            format!("connections under the policy for {} stay on TCP, unless rsocket() made them", list(&kept));
        report.note("ipsec", &finding, None);
    }
    if bypassed.is_empty() {
        return report.ok("ipsec", "no policy that RDMA would bypass");
    }
    let list = list(&bypassed);
    let cause = if is_direct { "RSRS_CONNECT asks for direct rsockets" } else { "it selects by a mark" };
    let finding = format!("RDMA would bypass the policy for {list}, and send in the clear: {cause}");
    let present = std::env::var("RSRS_EXCEPT").map(|rules| rules + ",").unwrap_or_default();
    let fix = format!("export RSRS_EXCEPT={}", quoted(&(present + &list)));
    if has_devices { report.problem("ipsec", &finding, &fix) } else { report.note("ipsec", &finding, Some(&fix)) }
}
