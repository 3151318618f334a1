//! What `listen` and `accept` do to each kind.

use super::connect::bind_native;
use super::kind::Kind;
use super::listener::{AcceptStep, ListeningSocket, RdmaSide};
use crate::common::{Common, Context};
use crate::interface::Event;
use crate::routes::{exclusion, may_have_links};
use rdma::Options;
use runtime::critical::shielded;
use rustix::net::sockopt;
use shared::reason::Reason;
use sys::{Errno, Result, frame, tcp};

/// What a new socket gets from its listener, or from the settings.
#[derive(Default)]
pub struct Inherited {
    /// See `Preferences::rdma`.
    pub rdma: Option<Options>,
    pub pinned: Option<Reason>,
    pub saves_syn_for_us: bool,
}

impl Kind {
    /// `kernel_listen` is the program's own call.
    pub fn listen(
        &mut self,
        cx: &mut Context,
        backlog: u32,
        kernel_listen: impl FnOnce() -> Result<usize>,
    ) -> Result<()> {
        self.follow_connect(cx);
        match self {
            Self::Direct(_) => return Err(Errno::INVAL),
            Self::Listener(listener) if listener.replaces_kernel() => return Ok(()),
            Self::Listener(listener) if listener.has_rdma_side() => return kernel_listen().map(drop),
            Self::Datagram(_) => return kernel_listen().map(drop),
            Self::Tcp(_) | Self::Listener(_) => {}
        }
        let rdma = match cx.preferences.native_address() {
            Some(address) => {
                if address.port() == 0 {
                    bind_native(cx, address)?;
                }
                Some(RdmaSide::open(cx, backlog, true).ok_or(Errno::ADDRNOTAVAIL)?)
            }
            None => self.listen_on_ip(cx, backlog, kernel_listen)?,
        };
        if self.pinned().is_none() && may_have_links(cx.fd()) && frame::save_syns(cx.fd()) {
            cx.preferences.set_saves_syn_for_us(true);
        }
        // A fork gives a listener no share, which keeps forking cheap for servers.
        cx.holders.stop_tracking();
        self.change_kind(cx, Self::Listener(ListeningSocket::new(self.pinned(), rdma)));
        Ok(())
    }

    fn listen_on_ip(
        &self,
        cx: &mut Context,
        backlog: u32,
        kernel_listen: impl FnOnce() -> Result<usize>,
    ) -> Result<Option<Box<RdmaSide>>> {
        let Some(options) = self.direct_options(cx) else { return kernel_listen().map(|_| None) };
        cx.preferences.rdma_mut().into_iter().for_each(|own| *own = options.clone());
        let address = tcp::local_address(cx.fd()).ok();
        let Some(address) =
            address.filter(|it| !it.ip().to_canonical().is_loopback() && exclusion::allows_every_client(it.port()))
        else {
            return kernel_listen().map(|_| None);
        };
        if address.port() != 0 && shielded(|| rdma::is_iwarp(address.ip())) {
            // An iWARP device listens with a TCP socket of its own, which must be able to bind beside ours.
            let _ = sockopt::set_socket_reuseaddr(cx.fd(), true);
            let Some(mut rdma) = RdmaSide::open(cx, backlog, true) else { return kernel_listen().map(|_| None) };
            // An adapter's port mapper gives it another TCP port, so the kernel can serve everybody else at this one. A
            // software device takes the port itself.
            if kernel_listen().is_ok() {
                rdma.share_with_kernel();
            }
            return Ok(Some(rdma));
        }
        kernel_listen().map(|_| RdmaSide::open(cx, backlog, false))
    }

    pub fn try_accept(&mut self, cx: &Context, blocks: bool) -> AcceptStep {
        match self {
            Self::Listener(listener) => listener.try_accept(cx, blocks),
            Self::Tcp(_) | Self::Direct(_) | Self::Datagram(_) => AcceptStep::UseKernel,
        }
    }

    /// What a connection gets that this socket has accepted.
    pub fn inheritance(&self, common: &Common) -> Inherited {
        // The kernel passes options on to accepted sockets, and the rules apply to them too. Other reasons are about
        // the listener's own descriptor.
        let passed_on = [Reason::SocketOption, Reason::PreloadConfig, Reason::UpstreamFork, Reason::Excluded];
        Inherited {
            rdma: common.preferences.rdma().cloned(),
            pinned: self.pinned().filter(|reason| passed_on.contains(reason)),
            saves_syn_for_us: common.preferences.saves_syn_for_us(),
        }
    }

    /// For a TCP connection that has just been accepted.
    pub fn note_accepted(&mut self, cx: &mut Context) {
        if exclusion::excludes_connection(cx) {
            self.on(cx, Event::Demote(Reason::Excluded));
        }
        self.note_connected(cx);
    }
}
