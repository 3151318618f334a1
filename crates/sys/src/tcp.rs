//! What the kernel knows about a TCP socket.
#![allow(unsafe_code)]

use crate::{Errno, Fd, Result, kernel};
use libc::c_int;
use linux_raw_sys::net::tcp_info;
use rustix::net::{self, sockopt};
use std::mem::offset_of;
use std::net::SocketAddr;
use std::time::Duration;

const ESTABLISHED: u8 = 1;
const FIN_WAIT1: u8 = 4;
const FIN_WAIT2: u8 = 5;
const CLOSED: u8 = 7;
const CLOSE_WAIT: u8 = 8;
const LAST_ACK: u8 = 9;
const CLOSING: u8 = 11;
const RECEIVING: [u8; 3] = [ESTABLISHED, FIN_WAIT1, FIN_WAIT2];
const AFTER_PEERS_FIN: [u8; 3] = [CLOSE_WAIT, LAST_ACK, CLOSING];

/// The two ends of a connection, seen from here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Addresses {
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

impl Addresses {
    pub fn of(fd: Fd) -> Result<Self> {
        let peer = net::getpeername(fd)?.ok_or(Errno::NOTCONN)?.try_into()?;
        Ok(Self { local: local_address(fd)?, peer })
    }

    /// The form on which both ends agree: no IPv4-mapped addresses, scopes or flow labels.
    pub fn canonical(self) -> Self {
        let plain = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
        Self { local: plain(self.local), peer: plain(self.peer) }
    }

    /// As the other end sees them without NAT, in canonical form.
    pub fn reversed(self) -> Self {
        Self { local: self.peer, peer: self.local }.canonical()
    }
}

impl std::fmt::Display for Addresses {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} -> {}", self.local, self.peer)
    }
}

pub fn local_address(fd: Fd) -> Result<SocketAddr> {
    net::getsockname(fd)?.try_into()
}

/// The address that the client has dialled, before any NAT in this namespace. `None` if netfilter does not track the connection.
pub fn original_destination(fd: Fd, addresses: Addresses) -> Option<SocketAddr> {
    let dialled = match addresses.canonical().local {
        SocketAddr::V4(_) => sockopt::ip_original_dst(fd).map(SocketAddr::from),
        SocketAddr::V6(_) => sockopt::ipv6_original_dst(fd).map(SocketAddr::from),
    };
    dialled.ok().map(|dialled| SocketAddr::new(dialled.ip(), dialled.port()))
}

/// Reads an option into `value`, and returns its length.
pub fn option(fd: Fd, level: c_int, name: c_int, value: &mut [u8]) -> Result<usize> {
    let mut len = value.len() as libc::socklen_t;
    let arguments = [fd.0 as usize, level as usize, name as usize, value.as_mut_ptr() as usize, &raw mut len as usize];
    // SAFETY: the kernel writes at most `len` bytes.
    unsafe { kernel::raw(libc::SYS_getsockopt, arguments) }.map(|_| len as usize)
}

pub fn integer_option(fd: Fd, level: c_int, name: c_int) -> Result<c_int> {
    let mut value = [0; 4];
    option(fd, level, name, &mut value).map(|_| c_int::from_ne_bytes(value))
}

pub fn set_option(fd: Fd, level: c_int, name: c_int, value: &[u8]) -> Result<()> {
    let arguments = [fd.0 as usize, level as usize, name as usize, value.as_ptr() as usize, value.len()];
    // SAFETY: the kernel reads at most the slice.
    unsafe { kernel::raw(libc::SYS_setsockopt, arguments) }.map(drop)
}

/// Sets `SO_LINGER` to zero, so that the last close sends a reset, as the kernel's does when received bytes are
/// unread.
pub fn reset_on_close(fd: impl rustix::fd::AsFd) {
    let _ = sockopt::set_socket_linger(fd, Some(Duration::ZERO));
}

pub fn unread(fd: Fd) -> usize {
    rustix::io::ioctl_fionread(fd).map_or(0, |count| count as usize)
}

/// `sockatmark`: whether the socket has been read up to the urgent byte.
pub fn is_at_mark(fd: Fd) -> bool {
    // SAFETY: takes no pointers.
    unsafe { crate::real::sockatmark(fd.0) == 1 }
}

fn queue_length(fd: Fd, request: libc::Ioctl) -> usize {
    let mut count: c_int = 0;
    // SAFETY: both requests write one integer.
    let asked =
        unsafe { kernel::raw(libc::SYS_ioctl, [fd.0 as usize, request as usize, &raw mut count as usize, 0, 0]) };
    asked.map_or(0, |_| count as usize)
}

/// Bytes that the peer has not acknowledged. A FIN counts as one.
pub fn unacknowledged(fd: Fd) -> usize {
    queue_length(fd, libc::TIOCOUTQ)
}

/// Bytes in the send queue that the kernel has not transmitted yet.
pub fn unsent(fd: Fd) -> usize {
    queue_length(fd, libc::SIOCOUTQNSD as _)
}

/// `getsockopt(TCP_INFO)`. Fails with `ENOSYS` before Linux 4.19, which added the last of the fields that we use.
fn info(fd: Fd) -> Result<tcp_info> {
    const NEEDED: usize = offset_of!(tcp_info, tcpi_bytes_retrans) + size_of::<u64>();
    // SAFETY: the structure holds only integers, so any bytes are valid, and the slice lies inside it.
    unsafe {
        let mut info: tcp_info = std::mem::zeroed();
        let bytes = std::slice::from_raw_parts_mut((&raw mut info).cast(), NEEDED);
        if option(fd, libc::IPPROTO_TCP, libc::TCP_INFO, bytes)? == NEEDED { Ok(info) } else { Err(Errno::NOSYS) }
    }
}

/// The bytes that the program has written, without the SYN. The count is too high once this host has dropped an
/// outgoing segment, because the kernel then counts its bytes again.
fn bytes_offered(info: &tcp_info) -> u64 {
    info.tcpi_bytes_sent.wrapping_sub(info.tcpi_bytes_retrans).wrapping_add(info.tcpi_notsent_bytes.into())
}

pub fn is_established(fd: Fd) -> bool {
    info(fd).is_ok_and(|info| info.tcpi_state == ESTABLISHED)
}

/// Whether the socket is neither connected, connecting nor listening.
pub fn is_unused(fd: Fd) -> bool {
    info(fd).is_ok_and(|info| info.tcpi_state == CLOSED)
}

pub fn has_sent_fin(fd: Fd) -> bool {
    info(fd).is_ok_and(|info| [FIN_WAIT1, FIN_WAIT2, CLOSED, LAST_ACK, CLOSING].contains(&info.tcpi_state))
}

/// Whether the peer's FIN has arrived, and no reset since.
pub fn has_received_fin(fd: Fd) -> bool {
    info(fd).is_ok_and(|info| AFTER_PEERS_FIN.contains(&info.tcpi_state))
}

/// Whether more bytes can arrive.
pub fn is_receiving(fd: Fd) -> bool {
    info(fd).is_ok_and(|info| RECEIVING.contains(&info.tcpi_state))
}

/// The shortest round trip that TCP has measured in the last minutes.
pub fn least_round_trip(fd: Fd) -> Option<Duration> {
    let microseconds = info(fd).ok()?.tcpi_min_rtt;
    (microseconds != u32::MAX).then(|| Duration::from_micros(microseconds.into()))
}

pub struct SendingState {
    /// The bytes that have been written. The count is too high once this host has dropped an outgoing segment.
    pub offered: u64,
    pub has_fin: bool,
}

/// Takes one system call. Fails with `ENOTCONN` if the socket takes no more bytes.
pub fn sending_state(fd: Fd) -> Result<SendingState> {
    let info = info(fd)?;
    let state = SendingState { offered: bytes_offered(&info), has_fin: info.tcpi_state == CLOSE_WAIT };
    [ESTABLISHED, CLOSE_WAIT].contains(&info.tcpi_state).then_some(state).ok_or(Errno::NOTCONN)
}

/// Runs `send` with `TCP_NODELAY` on, if Nagle's algorithm could hold a segment back.
pub fn without_nagle<R>(fd: Fd, send: impl FnOnce() -> R) -> R {
    let may_hold = unacknowledged(fd) != 0 && sockopt::tcp_nodelay(fd) == Ok(false);
    let is_changed = may_hold && sockopt::set_tcp_nodelay(fd, true).is_ok();
    let result = send();
    let _ = is_changed.then(|| sockopt::set_tcp_nodelay(fd, false));
    result
}

/// The size of a segment, if the kernel would transmit one during a send, and not queue it behind others.
pub fn immediate_segment(fd: Fd) -> Option<usize> {
    let info = info(fd).ok()?;
    let has_room = info.tcpi_notsent_bytes == 0 && info.tcpi_unacked < info.tcpi_snd_cwnd;
    (info.tcpi_state == ESTABLISHED && has_room && sockopt::tcp_cork(fd) == Ok(false))
        .then_some(info.tcpi_snd_mss as usize)
}

/// How many bytes have ever reached the socket. Fails with `ENOTCONN` if no more can.
pub fn bytes_arrived(fd: Fd) -> Result<u64> {
    let info = info(fd)?;
    RECEIVING.contains(&info.tcpi_state).then_some(info.tcpi_bytes_received).ok_or(Errno::NOTCONN)
}

/// The same for a connection that is closed. If a FIN has come first, that counts as a byte.
pub fn bytes_before_reset(fd: Fd) -> Option<u64> {
    info(fd).ok().filter(|info| info.tcpi_state == CLOSED).map(|info| info.tcpi_bytes_received)
}

/// How many bytes came before the peer's FIN. Fails with `EAGAIN` before that, and with `ENOTCONN` once the connection is
/// closed, because the kernel's count then does not show whether it includes a FIN.
pub fn length_of_input(fd: Fd) -> Result<u64> {
    match info(fd)? {
        info if AFTER_PEERS_FIN.contains(&info.tcpi_state) => Ok(info.tcpi_bytes_received.wrapping_sub(1)),
        info => Err(if RECEIVING.contains(&info.tcpi_state) { Errno::AGAIN } else { Errno::NOTCONN }),
    }
}

/// Gives the socket the largest send buffer that it may have.
pub fn enlarge_send_buffer(fd: impl rustix::fd::AsFd) {
    let _ = sockopt::set_socket_send_buffer_size(fd, c_int::MAX as usize);
}

/// Runs `send` with `TCP_NOTSENT_LOWAT` out of the way.
pub fn without_unsent_limit<R>(fd: Fd, send: impl FnOnce() -> R) -> R {
    let set = |limit: c_int| set_option(fd, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, &limit.to_ne_bytes());
    let old =
        integer_option(fd, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT).and_then(|old| set(c_int::MAX).map(|()| old));
    let result = send();
    let _ = old.and_then(set);
    result
}

/// Copies the options that a program is likely to rely on from `from` to the socket that will replace it.
pub fn copy_options(from: Fd, to: &impl rustix::fd::AsRawFd) {
    const OPTIONS: [(c_int, c_int); 9] = [
        (libc::SOL_SOCKET, libc::SO_RCVTIMEO),
        (libc::SOL_SOCKET, libc::SO_SNDTIMEO),
        (libc::SOL_SOCKET, libc::SO_KEEPALIVE),
        (libc::SOL_SOCKET, libc::SO_LINGER),
        (libc::SOL_SOCKET, libc::SO_OOBINLINE),
        (libc::IPPROTO_TCP, libc::TCP_NODELAY),
        (libc::IPPROTO_TCP, libc::TCP_KEEPIDLE),
        (libc::IPPROTO_TCP, libc::TCP_KEEPINTVL),
        (libc::IPPROTO_TCP, libc::TCP_KEEPCNT),
    ];
    for (level, name) in OPTIONS {
        let mut value = [0; 16];
        let _ = option(from, level, name, &mut value)
            .and_then(|len| set_option(Fd(to.as_raw_fd()), level, name, &value[..len]));
    }
}

/// How many bytes have been written to the socket, by the kernel's count. `is_connector` says that this end called
/// `connect`, so that the count of acknowledged bytes includes its SYN.
///
/// Fails with `ENOTCONN` after a shutdown, because the FIN would count as a byte, and with `EAGAIN` if an
/// acknowledgement arrived between the system calls that this takes.
pub fn bytes_written(fd: Fd, is_connector: bool) -> Result<u64> {
    let (before, queued, info) = (info(fd)?, unacknowledged(fd), info(fd)?);
    if ![ESTABLISHED, CLOSE_WAIT].contains(&info.tcpi_state) {
        return Err(Errno::NOTCONN);
    }
    if before.tcpi_bytes_acked != info.tcpi_bytes_acked {
        return Err(Errno::AGAIN);
    }
    let sequence = info.tcpi_bytes_acked + queued as u64;
    // A send with `MSG_FASTOPEN` connects without `connect`, so `sequence` may include a SYN although
    // `is_connector` is false. `bytes_offered` never includes one.
    Ok(if is_connector { sequence.saturating_sub(1) } else { sequence.min(bytes_offered(&info)) })
}

/// How many bytes have been read from the socket, by the kernel's count.
///
/// Fails with `ENOTCONN` once the peer's FIN has arrived, because it would count as a byte, and with `EAGAIN` if
/// bytes arrived between the system calls that this takes.
pub fn bytes_read(fd: Fd) -> Result<u64> {
    let before = info(fd)?.tcpi_bytes_received;
    let unread = rustix::io::ioctl_fionread(fd)?;
    let info = info(fd)?;
    if !RECEIVING.contains(&info.tcpi_state) {
        return Err(Errno::NOTCONN);
    }
    if info.tcpi_bytes_received == before { Ok(before.wrapping_sub(unread)) } else { Err(Errno::AGAIN) }
}

/// Like `bytes_read`, in any state. The kernel's count for a closed connection does not show whether it includes a FIN, so
/// that one is compared with what the caller has `counted`.
pub fn read_position(fd: Fd, counted: u64) -> Result<u64> {
    loop {
        let (before, unread, info) = (info(fd)?, rustix::io::ioctl_fionread(fd)?, info(fd)?);
        // The receive buffer fills up in the end.
        if (info.tcpi_bytes_received, info.tcpi_state) == (before.tcpi_bytes_received, before.tcpi_state) {
            let position = info.tcpi_bytes_received.saturating_sub(unread);
            let has_fin =
                AFTER_PEERS_FIN.contains(&info.tcpi_state) || (info.tcpi_state == CLOSED && position == counted + 1);
            return Ok(position.saturating_sub(has_fin.into()));
        }
    }
}
