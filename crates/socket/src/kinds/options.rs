//! The socket options whose value is not the kernel's.

use super::kind::Kind;
use crate::common::Context;
use crate::interface::{INPUT, KernelRole, Purpose, Readiness};
use libc::{
    IPPROTO_TCP, POLLRDHUP, SO_ACCEPTCONN, SO_DOMAIN, SO_ERROR, SO_RCVBUF, SO_SNDBUF, SOL_SOCKET, TCP_MAXSEG, c_int,
};
use rdma::Options;
use sys::{AF_IB, Errno, Result, tcp};

/// What upstream reports for `TCP_MAXSEG` without a path.
const DEFAULT_MTU: usize = 2048;

impl Kind {
    /// Returns whether the socket has taken a `setsockopt` for itself, so that the kernel must not get it.
    pub fn intercept_option(&mut self, cx: &mut Context, level: c_int, name: c_int, value: c_int) -> bool {
        match self {
            Self::Tcp(connection) => connection.call(cx, |route, cx| route.intercept_option(cx, level, name, value)),
            Self::Listener(_) | Self::Direct(_) | Self::Datagram(_) => false,
        }
    }

    /// Whether the socket can follow an option on its fast path, or can leave that for as long as the option is on.
    pub fn can_suspend(&mut self, cx: &Context) -> bool {
        match self {
            Self::Tcp(connection) => connection.can_suspend(cx),
            // Each connection asks the kernel what it has inherited.
            Self::Listener(_) => cx.preferences.rdma().is_none(),
            Self::Direct(_) | Self::Datagram(_) => false,
        }
    }

    /// Returns to TCP before one of `kernel_options` is switched on. Returns false if that must be for good.
    pub fn suspend_for_option(&mut self, cx: &mut Context) -> bool {
        let Self::Tcp(connection) = self else { return true };
        connection.refresh(cx);
        cx.preferences.expect_kernel_option();
        connection.begin_suspension(cx);
        let is_settled = connection.finish_suspension(cx);
        connection.leave_reads_to_kernel();
        is_settled
    }

    /// What `TCP_INQ` reports after a read: the unread bytes, and one more for the end of the stream. An edge-triggered
    /// reader waits after a zero, so the count must cover all that has caused an event already.
    pub fn unread_hint(&mut self, cx: &mut Context) -> usize {
        let (fd, interest) = (cx.fd(), INPUT | POLLRDHUP as u32);
        self.advance(cx, interest, Purpose::Check);
        let Readiness { events, kernel, .. } = self.readiness(cx, interest);
        let (in_kernel, has_ended) = match kernel {
            KernelRole::Quiet => (0, false),
            KernelRole::Replaced => (0, events & POLLRDHUP as u32 != 0),
            KernelRole::Ask | KernelRole::Unknown => (tcp::unread(fd), !tcp::is_receiving(fd)),
        };
        self.unread(cx, in_kernel).unwrap_or(0) + usize::from(has_ended)
    }

    /// The value that replaces the one which the kernel has just given to `getsockopt`.
    pub fn option(&mut self, cx: &mut Context, level: c_int, name: c_int) -> Option<c_int> {
        match (level, name) {
            (SOL_SOCKET, SO_ERROR) if cx.kernel.has_deferred_error() => {
                return cx.kernel.take_deferred_error().map(Errno::raw_os_error);
            }
            (IPPROTO_TCP, libc::TCP_SAVE_SYN) => return cx.preferences.saves_syn_for_us().then_some(0),
            (SOL_SOCKET, SO_DOMAIN) => return cx.preferences.native_address().map(|_| AF_IB),
            (SOL_SOCKET, SO_SNDBUF | SO_RCVBUF) => return self.rdma_buffer_size(cx, name),
            _ => {}
        }
        match (self, level, name) {
            (Self::Tcp(connection), ..) => connection.route_as_it_is().option(cx, level, name),
            (Self::Listener(listener), SOL_SOCKET, SO_ACCEPTCONN) => listener.has_rdma_side().then_some(1),
            (Self::Direct(direct), SOL_SOCKET, SO_ERROR) => Some(direct.take_error().map_or(0, Errno::raw_os_error)),
            (Self::Direct(direct), IPPROTO_TCP, TCP_MAXSEG) => {
                Some(direct.options().route.map_or(DEFAULT_MTU, |path| path.mtu()) as c_int)
            }
            (Self::Datagram(datagram), SOL_SOCKET, SO_ERROR) => datagram.take_error().map(Errno::raw_os_error),
            (Self::Listener(_) | Self::Direct(_) | Self::Datagram(_), ..) => None,
        }
    }

    /// RDMA decides the size for a socket that is a direct rsocket, or may still become one.
    fn rdma_buffer_size(&self, cx: &Context, name: c_int) -> Option<c_int> {
        let options =
            self.rdma_options(cx).ok().filter(|_| matches!(self, Self::Direct(_)) || self.is_unconnected(cx))?;
        Some(if name == SO_SNDBUF { options.send_buffer } else { options.receive_buffer }? as c_int)
    }

    /// Whether the options of `SOL_RDMA` can still have an effect.
    fn is_unconnected(&self, cx: &Context) -> bool {
        match self {
            Self::Tcp(_) => tcp::is_unused(cx.fd()),
            Self::Listener(_) => true,
            Self::Direct(_) => false,
            Self::Datagram(datagram) => !datagram.has_started(),
        }
    }

    /// The values in effect once connected, and before that the ones that will be asked for.
    pub fn rdma_options(&self, cx: &Context) -> Result<Options> {
        let own = cx.preferences.rdma().ok_or(Errno::NOPROTOOPT)?;
        Ok(if let Self::Direct(direct) = self { direct.options() } else { own.clone() }.or_defaults())
    }

    pub fn change_rdma_options(&self, cx: &mut Context, change: impl FnOnce(&mut Options) -> Result<()>) -> Result<()> {
        let is_unconnected = self.is_unconnected(cx);
        let options = cx.preferences.rdma_mut().ok_or(Errno::NOPROTOOPT)?;
        if is_unconnected { change(options) } else { Err(Errno::INVAL) }
    }
}
