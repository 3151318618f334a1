//! The options of a socket that is, or may become, a direct rsocket.

use crate::Socket;
use libc::{
    IPPROTO_TCP, SO_KEEPALIVE, SO_RCVBUF, SO_REUSEADDR, SO_SNDBUF, SOL_SOCKET, TCP_KEEPCNT, TCP_KEEPIDLE,
    TCP_KEEPINTVL, c_int,
};
use rdma::verbs::Path;
use rdma::{Options, Probing};
use std::time::Duration;
use sys::{Errno, Fd, Result, tcp};

/// What upstream reports for `TCP_MAXSEG` without a path.
const DEFAULT_MTU: usize = 2048;

fn size(options: &mut Options, name: c_int) -> Result<&mut Option<u32>> {
    match name {
        0 => Ok(&mut options.send_queue),
        1 => Ok(&mut options.receive_queue),
        2 => Ok(&mut options.inline),
        3 => Ok(&mut options.iomap_entries),
        _ => Err(Errno::NOTSUP),
    }
}

/// The kernel socket has checked the values, and knows the system's default.
fn keepalive(fd: Fd) -> Option<Probing> {
    tcp::integer_option(fd, SOL_SOCKET, SO_KEEPALIVE).ok().filter(|&on| on != 0)?;
    let value = |name| tcp::integer_option(fd, IPPROTO_TCP, name).ok().map(|value| value.max(1) as u64);
    let patience = Duration::from_secs(value(TCP_KEEPCNT)? * value(TCP_KEEPINTVL)?);
    Some(Probing { period: Duration::from_secs(value(TCP_KEEPIDLE)?), patience })
}

impl Socket {
    /// Whether the options of `SOL_RDMA` can still have an effect.
    fn is_unconnected(&self, fd: Fd) -> bool {
        if let Some(datagram) = self.datagram() {
            return !datagram.has_started();
        }
        self.direct(fd).is_none() && (self.state.lock().is_listener || tcp::is_unused(fd))
    }

    fn change_options(&self, fd: Fd, change: impl FnOnce(&mut Options) -> Result<()>) -> Result<usize> {
        let is_unconnected = self.is_unconnected(fd);
        let mut state = self.state.lock();
        let options = state.rdma_first.as_mut().ok_or(Errno::NOPROTOOPT)?;
        if is_unconnected { change(options).map(|()| 0) } else { Err(Errno::INVAL) }
    }

    /// The values in effect once connected, and before that the ones that will be asked for.
    fn effective_options(&self, fd: Fd) -> Result<Options> {
        let own = self.state.lock().rdma_first.as_deref().cloned().ok_or(Errno::NOPROTOOPT)?;
        Ok(self.direct(fd).and_then(|direct| direct.options()).unwrap_or(own).or_defaults())
    }

    pub fn set_rdma_size(&self, fd: Fd, name: c_int, value: Result<c_int>) -> Result<usize> {
        self.change_options(fd, |options| {
            let field = size(options, name)?;
            value.map(|value| *field = Some(value as u32))
        })
    }

    pub fn rdma_size(&self, fd: Fd, name: c_int) -> Result<c_int> {
        Ok(size(&mut self.effective_options(fd)?, name)?.unwrap_or(0) as c_int)
    }

    /// An empty array brings route resolution back.
    pub fn set_route(&self, fd: Fd, array: &[u8]) -> Result<usize> {
        let route = if array.is_empty() { None } else { Some(Path::choose(array).ok_or(Errno::INVAL)?) };
        self.change_options(fd, |options| {
            options.route = route;
            Ok(())
        })
    }

    pub fn route(&self, fd: Fd) -> Result<Option<Path>> {
        self.effective_options(fd).map(|options| options.route)
    }

    /// Follows an option that the kernel socket has just accepted.
    pub(crate) fn follow_option(&self, fd: Fd, level: c_int, name: c_int, value: c_int) {
        let mut state = self.state.lock();
        let Some(options) = &mut state.rdma_first else { return };
        // Like the kernel, rsockets double a buffer size.
        let doubled = Some((value as u32).saturating_mul(2));
        match (level, name) {
            (SOL_SOCKET, SO_SNDBUF) => options.send_buffer = doubled,
            (SOL_SOCKET, SO_RCVBUF) => options.receive_buffer = doubled,
            (SOL_SOCKET, SO_REUSEADDR) => options.reuse_address = value != 0,
            (SOL_SOCKET, SO_KEEPALIVE) | (IPPROTO_TCP, TCP_KEEPIDLE | TCP_KEEPINTVL | TCP_KEEPCNT) => {
                let probing = keepalive(fd);
                options.keepalive = probing;
                drop(state);
                self.direct(fd).map(|direct| direct.try_call(|stream| stream.set_keepalive(probing)));
            }
            _ => {}
        }
    }

    /// The value of a kernel option that RDMA decides instead.
    pub(crate) fn rdma_value(&self, fd: Fd, level: c_int, name: c_int) -> Option<c_int> {
        let options = self.effective_options(fd).ok()?;
        let is_direct = self.direct(fd).is_some();
        let value = match (level, name) {
            _ if !is_direct && !self.is_unconnected(fd) => return None,
            (SOL_SOCKET, SO_SNDBUF) => options.send_buffer?,
            (SOL_SOCKET, SO_RCVBUF) => options.receive_buffer?,
            (IPPROTO_TCP, libc::TCP_MAXSEG) if is_direct => options.route.map_or(DEFAULT_MTU, |path| path.mtu()) as u32,
            _ => return None,
        };
        Some(value as c_int)
    }
}
