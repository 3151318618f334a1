//! Asks the kernel, through `sock_diag`, who owns the other end of a TCP connection within this network namespace.

use crate::tcp::Addresses;
use crate::{Errno, Fd, Result};
use rustix::fd::OwnedFd;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, sockopt};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const LISTENING: u8 = 10;

/// `struct nlmsghdr`, which starts every netlink message.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct NetlinkHeader {
    pub len: u32,
    pub kind: u16,
    pub flags: u16,
    pub sequence: u32,
    pub port: u32,
}

/// `struct inet_diag_sockid`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct DiagSocketId {
    local_port: U16,
    peer_port: U16,
    local: [u8; 16],
    peer: [u8; 16],
    interface: u32,
    cookie: [u32; 2],
}

/// A netlink header and `struct inet_diag_req_v2`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct DiagRequest {
    header: NetlinkHeader,
    family: u8,
    protocol: u8,
    extensions: u16,
    states: u32,
    id: DiagSocketId,
}

/// `struct inet_diag_msg`.
#[derive(FromBytes)]
#[repr(C)]
struct DiagReply {
    family: u8,
    state: u8,
    _timers: [u8; 2],
    id: DiagSocketId,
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

/// Opens a `sock_diag` socket. It sees the calling thread's network namespace.
fn open() -> Result<OwnedFd> {
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, Some(netlink::SOCK_DIAG))?;
    // Once connected to the kernel, the socket takes messages from nobody else.
    net::connect(&socket, &netlink::SocketAddrNetlink::new(0, 0))?;
    Ok(socket)
}

/// The uid of the socket whose local and peer addresses are the reverse of `addresses`. `None` if no process in
/// this network namespace has such a socket open.
pub fn far_owner(addresses: Addresses) -> Result<Option<u32>> {
    let Addresses { local, peer } = addresses.canonical();
    Ok(look_up(&open()?, peer, local)?.map(|far| far.uid))
}

/// Like `far_owner`, and makes sure that this socket is the other end of `fd`.
pub fn peer_owner(fd: Fd, addresses: Addresses) -> Result<Option<u32>> {
    let (kernel, Addresses { local, peer }) = (open()?, addresses.canonical());
    let Some(far) = look_up(&kernel, peer, local)? else { return Ok(None) };
    // The thread may have moved to another network namespace than the socket's, where the same addresses name a
    // different connection. Finding our own socket by its cookie rules that out.
    let cookie = sockopt::socket_cookie(fd)?;
    let is_here =
        look_up(&kernel, local, peer)?.is_some_and(|near| near.id.cookie == [cookie as u32, (cookie >> 32) as u32]);
    Ok((is_here && !is_redirected(fd, local, peer)).then_some(far.uid))
}

/// Whether netfilter has rewritten the destination of the connection. The socket with the reverse addresses may
/// then belong to a different connection.
fn is_redirected(fd: Fd, local: SocketAddr, peer: SocketAddr) -> bool {
    let dialled = match local {
        SocketAddr::V4(_) => sockopt::ip_original_dst(fd).map(SocketAddr::from),
        SocketAddr::V6(_) => sockopt::ipv6_original_dst(fd).map(SocketAddr::from),
    };
    dialled
        .is_ok_and(|dialled| [local, peer].iter().all(|end| (end.ip(), end.port()) != (dialled.ip(), dialled.port())))
}

fn look_up(kernel: &OwnedFd, local: SocketAddr, peer: SocketAddr) -> Result<Option<DiagReply>> {
    let request = DiagRequest {
        header: NetlinkHeader {
            len: size_of::<DiagRequest>() as u32,
            kind: SOCK_DIAG_BY_FAMILY,
            flags: libc::NLM_F_REQUEST as u16,
            sequence: 0,
            port: 0,
        },
        family: if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u8,
        protocol: libc::IPPROTO_TCP as u8,
        extensions: 0,
        states: u32::MAX,
        id: DiagSocketId {
            local_port: local.port().into(),
            peer_port: peer.port().into(),
            local: encode(local.ip()),
            peer: encode(peer.ip()),
            interface: 0,
            cookie: [u32::MAX; 2],
        },
    };
    net::send(kernel, request.as_bytes(), SendFlags::empty())?;
    let mut bytes = [0; 512];
    let (len, _) = net::recv(kernel, &mut bytes, RecvFlags::DONTWAIT)?;
    let (header, body) = NetlinkHeader::read_from_prefix(&bytes[..len]).map_err(|_| Errno::PROTO)?;
    if header.kind != SOCK_DIAG_BY_FAMILY {
        let missing = i32::read_from_prefix(body).is_ok_and(|(error, _)| error == -libc::ENOENT);
        return if missing { Ok(None) } else { Err(Errno::PROTO) };
    }
    let (reply, _) = DiagReply::read_from_prefix(body).map_err(|_| Errno::PROTO)?;
    // For a connection that it does not have, the kernel answers with the port's listener.
    let DiagReply { family, id, .. } = &reply;
    let found = (decode(*family, id.local, id.local_port), decode(*family, id.peer, id.peer_port));
    Ok((reply.state != LISTENING && found == (local, peer) && reply.inode != 0).then_some(reply))
}
