//! Options and flags that the fast paths must know of, or must hide.

use super::lifetime::hand_over;
use super::{Original, Socket};
use libc::{IPPROTO_TCP, SOL_SOCKET, c_int};
use rdma::Datagrams;
use shared::reason::Reason;
use sys::{AF_IB, Errno, Fd, Result};

pub const SOL_RDMA: c_int = 0x10000;
pub const RDMA_ROUTE: c_int = 4;

const SO_TIMESTAMP_NEW: c_int = 63;
const SO_TIMESTAMPNS_NEW: c_int = 64;
const SO_TIMESTAMPING_NEW: c_int = 65;
const SO_RCVTIMEO_NEW: c_int = 66;
const SO_PEEK_OFF: c_int = 42;
const SO_ZEROCOPY: c_int = 60;
const TCP_INQ: c_int = 36;

/// `value` is the option's first integer, if the program gave one.
pub fn set(
    socket: &Socket,
    fd: Fd,
    level: c_int,
    name: c_int,
    value: Result<c_int>,
    original: Original,
) -> Result<usize> {
    match (level, name, value) {
        (SOL_RDMA, ..) => return socket.set_rdma_size(fd, name, value),
        // These change how unread bytes are read, so the kernel must have all of them.
        (SOL_SOCKET, libc::SO_RCVLOWAT, Ok(..0 | 2..))
        | (SOL_SOCKET, SO_PEEK_OFF, Ok(0..))
        | (IPPROTO_TCP, libc::TCP_ULP, _) => {
            hand_over(socket, fd, Reason::SocketOption);
        }
        (
            SOL_SOCKET,
            libc::SO_TIMESTAMP
            | libc::SO_TIMESTAMPNS
            | libc::SO_TIMESTAMPING
            | SO_TIMESTAMP_NEW
            | SO_TIMESTAMPNS_NEW
            | SO_TIMESTAMPING_NEW
            | SO_ZEROCOPY,
            Ok(..=-1 | 1..),
        )
        | (IPPROTO_TCP, TCP_INQ | libc::TCP_REPAIR, Ok(..=-1 | 1..)) => {
            socket.state.lock().pin(fd, Reason::SocketOption)
        }
        _ => {}
    }
    let mut state = socket.state.lock();
    let forced_nodelay = state.express.as_mut().and_then(|express| express.nagle.own_nodelay.as_mut());
    if let (IPPROTO_TCP, libc::TCP_NODELAY, Ok(value), Some(own)) = (level, name, value, forced_nodelay) {
        *own = value != 0;
        if value == 0 {
            return Ok(0);
        }
    }
    // Under the lock, so that a promotion sees the option either before or after.
    original()?;
    state.lacks_timeout = [false; 2];
    if let (SOL_SOCKET, libc::SO_RCVTIMEO | SO_RCVTIMEO_NEW, Some(express)) = (level, name, &mut state.express) {
        express.read_timeout(fd);
    }
    if let (Some(_), Ok(value)) = (&state.rdma_first, value) {
        drop(state);
        socket.follow_option(fd, level, name, value);
    }
    Ok(0)
}

/// The value that replaces the one that the kernel has just given.
pub fn correction(socket: &Socket, fd: Fd, level: c_int, name: c_int) -> Option<c_int> {
    match (level, name) {
        (IPPROTO_TCP, libc::TCP_NODELAY) => socket.state.lock().express.as_ref()?.nagle.own_nodelay.map(c_int::from),
        (SOL_SOCKET, libc::SO_ACCEPTCONN) => socket.state.lock().listening.as_ref().map(|_| 1),
        (SOL_SOCKET, libc::SO_ERROR) => {
            let deferred = socket.state.lock().deferred_error.take();
            let direct = || socket.direct(fd).map(|direct| direct.take_error().map_or(0, Errno::raw_os_error));
            let deferred = deferred.or_else(|| socket.datagram()?.if_started(Datagrams::take_error)?);
            let deferred = deferred.or_else(|| socket.engaged()?.take_reset());
            deferred.map(Errno::raw_os_error).or_else(direct)
        }
        (SOL_SOCKET, libc::SO_SNDBUF | libc::SO_RCVBUF) | (IPPROTO_TCP, libc::TCP_MAXSEG) => {
            socket.rdma_value(fd, level, name)
        }
        (SOL_SOCKET, libc::SO_DOMAIN) => socket.native_address().map(|_| AF_IB),
        _ => None,
    }
}

/// Lets a direct connect that has failed start its TCP connect, whose state the caller asks for.
pub fn settle(socket: &Socket, fd: Fd) {
    socket.direct(fd);
}

/// Wraps a call that may change `O_NONBLOCK` or `O_ASYNC`.
pub fn set_status(
    socket: &Socket,
    nonblocking: Option<bool>,
    signals_input: bool,
    original: Original,
) -> Result<usize> {
    let mut state = socket.state.lock();
    if signals_input {
        state.keep_receiving_on_tcp();
    }
    original().inspect(|_| state.nonblocking = nonblocking.unwrap_or(state.nonblocking))
}

/// The bytes that `SIOCOUTQ` must add to the kernel's. Those in a ring count as delivered.
pub fn unsent(socket: &Socket, fd: Fd) -> usize {
    socket.direct(fd).map_or(0, |direct| direct.unsent())
}
