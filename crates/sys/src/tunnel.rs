//! Tells whether the kernel sends a TCP connection's packets as they are, or through IPsec or a tunnel.
//!
//! RDMA would bypass both, so only a plain connection may be promoted. Reading IPsec policies needs
//! `CAP_NET_ADMIN`, so this infers them from what any process may know:
//!
//! 1. The route of this very flow must not encapsulate, and must lead to devices that are known to be plain.
//! 2. The socket's MTU must equal the route's. The socket's includes the room that IPsec takes for its
//!    headers, and the route's does not.
//! 3. Where IPsec could apply without lowering the MTU, the host must have no security association at all.
//!
//! It sees only what this end sends. What this end receives is covered by the same check at the peer.

use crate::routing::{NetDevice, Routing, TcpFlow};
use crate::tcp::{self, Addresses};
use crate::{Errno, Fd, Result, diag};
use rustix::fd::{AsFd, AsRawFd};
use rustix::fs::{self, Mode, OFlags};
use rustix::net::netdevice;

const SO_NETNS_COOKIE: i32 = 71;
const LARGEST_IPV4_MTU: u32 = 65535;
const ECN_BITS: u8 = 3;
/// Devices stacked deeper than this, such as a VLAN on a bridge on a bond, are not followed.
const DEEPEST_STACK: u32 = 8;

/// Whether neither IPsec nor a tunnel applies to what `fd` sends. An error means that the check could not be
/// made, and the caller must then keep the connection on TCP too. The answer can change, so ask before each link.
pub fn is_plain(fd: Fd, addresses: Addresses) -> Result<bool> {
    let routing = Routing::open()?;
    if !shares_namespace(fd, addresses, &routing)? {
        return Err(Errno::XDEV);
    }
    let is_ipv4 = addresses.canonical().peer.is_ipv4();
    let (level, mtu, class, source_route) = match is_ipv4 {
        true => (libc::IPPROTO_IP, libc::IP_MTU, libc::IP_TOS, libc::IP_OPTIONS),
        false => (libc::IPPROTO_IPV6, libc::IPV6_MTU, libc::IPV6_TCLASS, libc::IPV6_RTHDR),
    };
    // With a source route, packets go to another first hop than the one that we would look up.
    if tcp::option(fd, level, source_route, &mut [0; 40])? != 0 {
        return Ok(false);
    }
    let socket_mtu = tcp::integer_option(fd, level, mtu)? as u32;
    let flow = TcpFlow {
        addresses,
        bound_device: bound_device(fd)?,
        mark: tcp::integer_option(fd, libc::SOL_SOCKET, libc::SO_MARK)? as u32,
        owner: fs::fstat(fd)?.st_uid,
        traffic_class: tcp::integer_option(fd, level, class)? as u8 & !ECN_BITS,
    };
    // Whether an IPv6 socket is routed by its traffic class depends on the kernel's version.
    let may_ignore_class = !is_ipv4 && flow.traffic_class != 0;
    Ok(plain_route_mtu(&routing, flow)? == Some(socket_mtu)
        && (!may_ignore_class || plain_route_mtu(&routing, TcpFlow { traffic_class: 0, ..flow })?.is_some())
        && !may_hide_ipsec(&routing, socket_mtu)?)
}

/// The routes of another network namespace would say nothing about the socket.
fn shares_namespace(fd: Fd, Addresses { local, peer }: Addresses, routing: &Routing) -> Result<bool> {
    let namespace = |fd| {
        let mut cookie = [0; 8];
        tcp::option(fd, libc::SOL_SOCKET, SO_NETNS_COOKIE, &mut cookie).map(|_| cookie)
    };
    match namespace(fd) {
        // Before Linux 5.14, look for the socket itself among those of our namespace.
        Err(Errno::NOPROTOOPT) => Ok(diag::far_owner(Addresses { local: peer, peer: local })?.is_some()),
        own => Ok(own? == namespace(Fd(routing.as_fd().as_raw_fd()))?),
    }
}

fn bound_device(fd: Fd) -> Result<u32> {
    let mut name = [0; libc::IFNAMSIZ];
    if tcp::option(fd, libc::SOL_SOCKET, libc::SO_BINDTODEVICE, &mut name)? == 0 {
        return Ok(0);
    }
    let name = std::str::from_utf8(&name).map_err(|_| Errno::NODEV)?;
    netdevice::name_to_index(fd, name.trim_end_matches('\0'))
}

/// The MTU that a socket of this flow has without IPsec, or `None` if its route leads into a tunnel.
fn plain_route_mtu(routing: &Routing, flow: TcpFlow) -> Result<Option<u32>> {
    // Only the table's entry has every next hop, and older kernels show `encap` nowhere else.
    let (route, entry) = (routing.route(flow)?, routing.table_entry(flow)?);
    if route.encapsulates || entry.encapsulates {
        return Ok(None);
    }
    let device = routing.device(*route.devices.first().ok_or(Errno::NODEV)?)?;
    if !route.is_local {
        let other_hops = entry.devices.iter().filter(|&&index| index != device.index);
        for hop in other_hops.map(|&index| routing.device(index)).chain([Ok(device.clone())]) {
            let hop = hop?;
            let is_plain = match leads_to(routing, &hop, DEEPEST_STACK)? {
                Egress::Wire => true,
                // RDMA leaves by the device that has the local address, so it then goes the same way.
                Egress::Unknown => has_local_address(routing, flow, hop.index)?,
                Egress::Tunnel => false,
            };
            if !is_plain {
                return Ok(None);
            }
        }
    }
    Ok(match flow.addresses.canonical().peer.is_ipv4() {
        true => Some(route.mtu.unwrap_or(device.mtu).min(LARGEST_IPV4_MTU)),
        false => route.mtu.or(device.ipv6_mtu),
    })
}

/// Where a device's packets end up, from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Egress {
    Wire,
    /// The other end of a veth, or a device of another network namespace. A tunnel could begin there.
    Unknown,
    Tunnel,
}

/// A kind that is not listed counts as a tunnel, so that one which Linux gains later is safe too.
fn leads_to(routing: &Routing, device: &NetDevice, depth: u32) -> Result<Egress> {
    if depth == 0 || ![libc::ARPHRD_ETHER, libc::ARPHRD_INFINIBAND].contains(&device.hardware) {
        return Ok(Egress::Tunnel);
    }
    match (&device.kind[..], device.parent) {
        (b"" | b"ipoib" | b"dsa" | b"dummy", _) => Ok(Egress::Wire),
        (b"vlan" | b"macvlan" | b"ipvlan", Some(parent)) => leads_to(routing, &routing.device(parent)?, depth - 1),
        (b"vlan" | b"macvlan" | b"ipvlan" | b"veth" | b"netkit", _) => Ok(Egress::Unknown),
        (b"bond" | b"team" | b"bridge", _) => (routing.devices(Some(device.index))?.iter())
            .try_fold(Egress::Wire, |worst, member| Ok(worst.max(leads_to(routing, member, depth - 1)?))),
        _ => Ok(Egress::Tunnel),
    }
}

fn has_local_address(routing: &Routing, flow: TcpFlow, device: u32) -> Result<bool> {
    let local = flow.addresses.local;
    let entry = routing.table_entry(TcpFlow { addresses: Addresses { local, peer: local }, ..flow })?;
    Ok(entry.is_local && entry.devices == [device])
}

/// IPsec leaves a socket's MTU unchanged in two cases. IPcomp in transport mode reserves no room. And in tunnel
/// mode, the outer packets may leave by a device whose MTU is so much larger that the headers fit anyway.
fn may_hide_ipsec(routing: &Routing, socket_mtu: u32) -> Result<bool> {
    // Without this folder, every module would look unused.
    fs::stat("/sys/module")?;
    if ["ipcomp", "ipcomp6"].into_iter().any(is_module_in_use) {
        return Ok(true);
    }
    let has_associations = ["esp4", "esp6", "ah4", "ah6"].into_iter().any(is_module_in_use)
        || read_text("/proc/crypto").map_or(true, |list| has_esp_cipher(&list));
    let has_room =
        |device: &NetDevice| device.is_up && device.hardware != libc::ARPHRD_LOOPBACK && device.mtu > socket_mtu;
    Ok(has_associations && routing.devices(None)?.iter().any(has_room))
}

fn read_text(path: &str) -> Result<String> {
    let file = fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    let (mut bytes, mut piece) = (Vec::new(), vec![0; 4096]);
    loop {
        match rustix::io::read(&file, &mut piece[..])? {
            0 => return Ok(String::from_utf8_lossy(&bytes).into_owned()),
            count => bytes.extend(piece.iter().take(count)),
        }
    }
}

/// Each security association, in any network namespace, holds a reference to its protocol's module.
fn is_module_in_use(name: &str) -> bool {
    match read_text(&format!("/sys/module/{name}/refcnt")) {
        Ok(count) => count.trim() != "0",
        // A kernel that cannot unload modules does not count their users.
        Err(_) => fs::stat(format!("/sys/module/{name}")).err() != Some(Errno::NOENT),
    }
}

/// Finds ESP that is built into the kernel, and so has no module. Only ESP wraps its ciphers in these IV
/// generators, and an entry of `/proc/crypto` that nothing uses has one reference.
fn has_esp_cipher(list: &str) -> bool {
    list.split("\n\n").any(|entry| {
        let field = |name| entry.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(": ")?.1));
        field("name").is_some_and(|name| name.starts_with("seqiv(") || name.starts_with("echainiv("))
            && field("refcnt") != Some("1")
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::{TcpListener, TcpStream};

    #[test]
    fn only_an_esp_cipher_in_use_counts() {
        let entry = |name, count| format!("name         : {name}\ndriver       : x\nrefcnt       : {count}\n\n");
        let idle = entry("seqiv(rfc4106(gcm(aes)))", 1) + &entry("gcm(aes)", 3);
        assert!(!has_esp_cipher(&idle));
        assert!(has_esp_cipher(&(idle + &entry("echainiv(authenc(hmac(sha256),cbc(aes)))", 2))));
    }

    #[test]
    fn the_mtu_of_a_plain_socket_is_that_of_its_route() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let fd = Fd(stream.as_raw_fd());
        let flow =
            TcpFlow { addresses: Addresses::of(fd).unwrap(), bound_device: 0, mark: 0, owner: 0, traffic_class: 0 };
        let socket_mtu = tcp::integer_option(fd, libc::IPPROTO_IP, libc::IP_MTU).unwrap() as u32;
        assert_eq!(plain_route_mtu(&Routing::open().unwrap(), flow), Ok(Some(socket_mtu)));
        assert!(is_plain(Fd(-1), flow.addresses).is_err());
    }
}
