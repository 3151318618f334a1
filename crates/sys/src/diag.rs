//! Asks the kernel, through `sock_diag`, about the TCP sockets of this network namespace.

use crate::tcp::Addresses;
use crate::{Errno, Fd, Result, clock, kernel, socket_table};
use linux_raw_sys::net::tcp_info;
use rustix::fd::OwnedFd;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, sockopt};
use std::mem::offset_of;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const LISTENING: u8 = 10;
const TIME_WAIT: u8 = 6;
/// The attribute that holds `struct tcp_info`.
const INET_DIAG_INFO: u16 = 2;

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
    let far = addresses.reversed();
    match open() {
        Err(Errno::AFNOSUPPORT) => Ok(search_tables(addresses.canonical(), far)?.1),
        kernel => Ok(look_up(&kernel?, far.local, far.peer)?.map(|far| far.uid)),
    }
}

/// The inode of the socket with the first addresses, and the uid of the one with the second. Sockets that are bound to
/// different devices can have the same addresses, and the tables do not show that. So there must be only one such user.
fn search_tables(own: Addresses, other: Addresses) -> Result<(Option<u64>, Option<u32>)> {
    let (mut near, mut far, mut is_ambiguous) = (None, None, false);
    for table in ["/proc/thread-self/net/tcp", "/proc/thread-self/net/tcp6"] {
        let outcome = socket_table::read(table, |row| {
            let ends = Some(row.addresses).filter(|_| row.inode != 0);
            near = near.or((ends == Some(own)).then_some(row.inode));
            if ends == Some(other) && row.is_established {
                is_ambiguous |= *far.get_or_insert(row.uid) != row.uid;
            }
            true
        });
        // A kernel without IPv6 has no second table.
        if outcome.is_err_and(|error| !(table.ends_with('6') && error == Errno::NOENT)) {
            outcome?;
        }
    }
    Ok((near, far.filter(|_| !is_ambiguous)))
}

/// `peer_owner` for a process that may not use netlink, as under systemd's `RestrictAddressFamilies=`. Reading the tables takes
/// time in proportion to the host's sockets, so a process spends only a small share of its time on it.
fn peer_owner_by_tables(fd: Fd, own: Addresses, other: Addresses) -> Result<Option<u32>> {
    const ONE_PART_IN: u64 = 50;
    const MOST_SAVED_MICROSECONDS: u64 = 250_000 * ONE_PART_IN;
    static BUDGET_USED_UNTIL: AtomicU64 = AtomicU64::new(0);
    let now = || clock::monotonic().as_micros() as u64;
    let start = now();
    if !other.local.ip().is_loopback() && other.local.ip() != own.local.ip() {
        return Ok(None);
    }
    if BUDGET_USED_UNTIL.fetch_max(start.saturating_sub(MOST_SAVED_MICROSECONDS), Relaxed) > start {
        return Err(Errno::AGAIN);
    }
    let found = search_tables(own, other);
    BUDGET_USED_UNTIL.fetch_add(ONE_PART_IN * now().saturating_sub(start), Relaxed);
    let ((near, far), (_, inode)) = (found?, kernel::identity(fd)?);
    Ok(far.filter(|_| near == Some(inode)))
}

/// The uid of the socket that has the addresses `far`, in the namespace of `fd`, which has the addresses `near`.
pub fn peer_owner(fd: Fd, near: Addresses, far: Addresses) -> Result<Option<u32>> {
    let (Addresses { local, peer }, far) = (near.canonical(), far.canonical());
    let kernel = match open() {
        Err(Errno::AFNOSUPPORT) => return peer_owner_by_tables(fd, near.canonical(), far),
        kernel => kernel?,
    };
    let Some(far) = look_up(&kernel, far.local, far.peer)? else { return Ok(None) };
    // The thread may have moved to another network namespace than the socket's, where the same addresses name a
    // different connection. Finding our own socket by its cookie rules that out.
    let cookie = sockopt::socket_cookie(fd)?;
    let is_here =
        look_up(&kernel, local, peer)?.is_some_and(|near| near.id.cookie == [cookie as u32, (cookie >> 32) as u32]);
    Ok(is_here.then_some(far.uid))
}

fn request(local: SocketAddr, peer: SocketAddr) -> DiagRequest {
    DiagRequest {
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
    }
}

fn look_up(kernel: &OwnedFd, local: SocketAddr, peer: SocketAddr) -> Result<Option<DiagReply>> {
    net::send(kernel, request(local, peer).as_bytes(), SendFlags::empty())?;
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

pub struct TcpSocketSummary {
    pub inode: u64,
    pub addresses: Addresses,
    pub is_listening: bool,
    /// Both are of the two directions together, and leave out segments without data.
    pub bytes: u64,
    pub segments: u64,
}

fn attribute(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let ([len, kind], _) = <[u16; 2]>::read_from_prefix(attributes).ok()?;
        let value = attributes.get(4..len.into())?;
        if kind == wanted {
            return Some(value);
        }
        attributes = attributes.get(usize::from(len).next_multiple_of(4)..)?;
    }
}

fn summarise(message: &[u8]) -> Option<TcpSocketSummary> {
    fn field<T: FromBytes + Into<u64>>(info: &[u8], offset: usize) -> u64 {
        info.get(offset..).and_then(|rest| T::read_from_prefix(rest).ok()).map_or(0, |(value, _)| value.into())
    }
    let (DiagReply { family, state, id, inode, .. }, attributes) = DiagReply::read_from_prefix(message).ok()?;
    let info = attribute(attributes, INET_DIAG_INFO).unwrap_or_default();
    let bytes = [offset_of!(tcp_info, tcpi_bytes_sent), offset_of!(tcp_info, tcpi_bytes_received)];
    let segments = [offset_of!(tcp_info, tcpi_data_segs_out), offset_of!(tcp_info, tcpi_data_segs_in)];
    Some(TcpSocketSummary {
        inode: inode.into(),
        addresses: Addresses {
            local: decode(family, id.local, id.local_port),
            peer: decode(family, id.peer, id.peer_port),
        },
        is_listening: state == LISTENING,
        bytes: bytes.into_iter().map(|offset| field::<u64>(info, offset)).sum(),
        segments: segments.into_iter().map(|offset| field::<u32>(info, offset)).sum(),
    })
}

/// For the tool: it takes time in proportion to the sockets.
pub fn all_tcp_sockets() -> Result<Vec<TcpSocketSummary>> {
    let (kernel, mut sockets, mut buffer) = (open()?, Vec::new(), vec![0; 32 * 1024]);
    'families: for any in [SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)), (Ipv6Addr::UNSPECIFIED, 0).into()] {
        let mut dump = request(any, any);
        dump.header.flags |= libc::NLM_F_DUMP as u16;
        (dump.extensions, dump.states) = (1 << (INET_DIAG_INFO - 1), !(1 << TIME_WAIT));
        net::send(&kernel, dump.as_bytes(), SendFlags::empty())?;
        loop {
            let (len, _) = net::recv(&kernel, &mut buffer[..], RecvFlags::empty())?;
            let mut rest = &buffer[..len];
            while let Ok((header, _)) = NetlinkHeader::read_from_prefix(rest) {
                if header.kind != SOCK_DIAG_BY_FAMILY {
                    continue 'families;
                }
                sockets
                    .extend(summarise(rest.get(size_of::<NetlinkHeader>()..header.len as usize).ok_or(Errno::PROTO)?));
                rest = rest.get((header.len as usize).next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
    Ok(sockets)
}
