//! The flags and options of a socket that the library must know.

use crate::interface::Direction;
use libc::{
    IPPROTO_TCP, MSG_DONTWAIT, SO_KEEPALIVE, SO_RCVBUF, SO_REUSEADDR, SO_SNDBUF, SOL_SOCKET, TCP_KEEPCNT, TCP_KEEPIDLE,
    TCP_KEEPINTVL, c_int,
};
use rdma::{KeepaliveTimes, Options};
use rustix::net::sockopt::{self, Timeout};
use std::net::SocketAddr;
use std::time::Duration;
use sys::{Fd, tcp};

pub struct Preferences {
    is_nonblocking: bool,
    /// By `Direction`: `SO_SNDTIMEO` and `SO_RCVTIMEO` are known to be unset, which saves asking the kernel.
    lacks_timeout: [bool; 2],
    /// Set for a socket that `rsocket` has made, or that a setting treats so. Its `connect` and `listen` try RDMA
    /// before TCP.
    rdma: Option<Box<Options>>,
    has_direct_connect_failed: bool,
}

impl Preferences {
    /// `flags` are those of `socket` or `accept4`.
    pub fn new(flags: c_int, rdma: Option<Options>) -> Self {
        Self {
            is_nonblocking: flags & libc::SOCK_NONBLOCK != 0,
            lacks_timeout: [false; 2],
            rdma: rdma.map(Box::new),
            has_direct_connect_failed: false,
        }
    }

    /// Whether a call with these `MSG_*` flags may block.
    #[inline(always)]
    pub fn blocks(&self, flags: c_int) -> bool {
        !self.is_nonblocking && flags & MSG_DONTWAIT == 0
    }

    pub fn set_nonblocking(&mut self, is_nonblocking: bool) {
        self.is_nonblocking = is_nonblocking;
    }

    /// `is_alone` if no other process can have changed the option since we last asked.
    pub(super) fn timeout(&mut self, fd: Fd, direction: Direction, is_alone: bool) -> Option<Duration> {
        let lacks_timeout = &mut self.lacks_timeout[direction as usize];
        if *lacks_timeout && is_alone {
            return None;
        }
        let timeout =
            sockopt::socket_timeout(fd, if direction == Direction::Send { Timeout::Send } else { Timeout::Recv });
        *lacks_timeout = timeout == Ok(None);
        timeout.ok().flatten()
    }

    pub(super) fn forget_timeouts(&mut self) {
        self.lacks_timeout = [false; 2];
    }

    pub fn rdma(&self) -> Option<&Options> {
        self.rdma.as_deref()
    }

    pub fn rdma_mut(&mut self) -> Option<&mut Options> {
        self.rdma.as_deref_mut()
    }

    /// The local address, if this is an `AF_IB` socket. Such a socket has no TCP to fall back on.
    pub fn native_address(&self) -> Option<SocketAddr> {
        self.rdma()?.native
    }

    /// A socket makes only one attempt at a direct connection.
    pub fn has_direct_connect_failed(&self) -> bool {
        self.has_direct_connect_failed
    }

    pub fn note_direct_connect_failed(&mut self) {
        self.has_direct_connect_failed = true;
    }

    /// Follows an option that the kernel socket has just accepted.
    pub fn follow_option(&mut self, fd: Fd, level: c_int, name: c_int, value: c_int) {
        self.forget_timeouts();
        let Some(options) = &mut self.rdma else { return };
        // Like the kernel, rsockets double a buffer size.
        let doubled = Some((value as u32).saturating_mul(2));
        match (level, name) {
            (SOL_SOCKET, SO_SNDBUF) => options.send_buffer = doubled,
            (SOL_SOCKET, SO_RCVBUF) => options.receive_buffer = doubled,
            (SOL_SOCKET, SO_REUSEADDR) => options.reuse_address = value != 0,
            _ if keepalive::is_option(level, name) => options.keepalive = keepalive::of(fd),
            _ => {}
        }
    }
}

/// TCP's keepalive options, which a direct rsocket follows.
pub mod keepalive {
    use super::*;

    pub fn is_option(level: c_int, name: c_int) -> bool {
        matches!((level, name), (SOL_SOCKET, SO_KEEPALIVE) | (IPPROTO_TCP, TCP_KEEPIDLE | TCP_KEEPINTVL | TCP_KEEPCNT))
    }

    /// Reads them from the kernel socket, which has checked the values and knows the system's defaults.
    pub(super) fn of(fd: Fd) -> Option<KeepaliveTimes> {
        tcp::integer_option(fd, SOL_SOCKET, SO_KEEPALIVE).ok().filter(|&on| on != 0)?;
        let value = |name| tcp::integer_option(fd, IPPROTO_TCP, name).ok().map(|value| value.max(1) as u64);
        let patience = Duration::from_secs(value(TCP_KEEPCNT)? * value(TCP_KEEPINTVL)?);
        Some(KeepaliveTimes { period: Duration::from_secs(value(TCP_KEEPIDLE)?), patience })
    }
}
