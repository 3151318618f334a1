//! Looks up the far end of a connection among this network namespace's sockets.

use super::tcp::Addresses;
use super::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const LISTENING: u8 = 10;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SocketId {
    local_port: U16,
    peer_port: U16,
    local: [u8; 16],
    peer: [u8; 16],
    interface: u32,
    cookie: [u32; 2],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Request {
    header: Header,
    family: u8,
    protocol: u8,
    extensions: u16,
    states: u32,
    id: SocketId,
}

#[derive(FromBytes)]
#[repr(C)]
struct Reply {
    family: u8,
    state: u8,
    _timers: [u8; 2],
    id: SocketId,
    _queues: [u32; 3],
    uid: u32,
    inode: u32,
}

fn encode(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    }
}

fn decode(family: u8, bytes: [u8; 16], port: U16) -> SocketAddr {
    let address = match i32::from(family) {
        libc::AF_INET => Ipv4Addr::new(bytes[0], bytes[1], bytes[2], bytes[3]).into(),
        _ => Ipv6Addr::from(bytes).to_canonical(),
    };
    SocketAddr::new(address, port.get())
}

/// The user who owns the peer's socket, or `None` if no process here has it open.
pub fn far_owner(addresses: Addresses) -> Result<Option<u32>> {
    let Addresses { local: near, peer: far } = addresses.canonical();
    let request = Request {
        header: Header {
            len: size_of::<Request>() as u32,
            kind: SOCK_DIAG_BY_FAMILY,
            flags: libc::NLM_F_REQUEST as u16,
            sequence: 0,
            port: 0,
        },
        family: if far.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u8,
        protocol: libc::IPPROTO_TCP as u8,
        extensions: 0,
        states: u32::MAX,
        id: SocketId {
            local_port: far.port().into(),
            peer_port: near.port().into(),
            local: encode(far.ip()),
            peer: encode(near.ip()),
            interface: 0,
            cookie: [u32::MAX; 2],
        },
    };
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, Some(netlink::SOCK_DIAG))?;
    // Once connected to the kernel, the socket takes messages from nobody else.
    net::connect(&socket, &netlink::SocketAddrNetlink::new(0, 0))?;
    net::send(&socket, request.as_bytes(), SendFlags::empty())?;
    let mut bytes = [0; 512];
    let (len, _) = net::recv(&socket, &mut bytes, RecvFlags::DONTWAIT)?;
    let (header, body) = Header::read_from_prefix(&bytes[..len]).map_err(|_| Errno::PROTO)?;
    if header.kind != SOCK_DIAG_BY_FAMILY {
        let missing = i32::read_from_prefix(body).is_ok_and(|(error, _)| error == -libc::ENOENT);
        return if missing { Ok(None) } else { Err(Errno::PROTO) };
    }
    let (Reply { family, state, id, uid, inode, .. }, _) = Reply::read_from_prefix(body).map_err(|_| Errno::PROTO)?;
    // For a connection that it does not have, the kernel answers with the port's listener.
    let found = (decode(family, id.local, id.local_port), decode(family, id.peer, id.peer_port));
    Ok((state != LISTENING && found == (far, near) && inode != 0).then_some(uid))
}
