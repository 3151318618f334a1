//! A listening socket, which may take connections over RDMA as well as over TCP.

use crate::common::{Common, Context, Notifier};
use crate::interface::{Event, INPUT, KernelRole, Readiness, RouteReport};
use crate::routes::Backoff;
use rdma::{Observer, Options};
use runtime::critical::shielded;
use runtime::log::info;
use shared::reason::Reason;
use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use sys::memory::Mapping;
use sys::{Errno, Result, kernel, tcp};

/// Dropping it calls the RDMA libraries, so that must happen inside `shielded`.
pub struct ListeningSocket {
    /// A reason for TCP. Some reasons pass on to the connections that it accepts.
    pinned: Option<Reason>,
    rdma: Option<Box<RdmaSide>>,
}

pub struct RdmaSide {
    /// `None` in a forked child that could not take the RDMA port over.
    listener: Option<rdma::Listener>,
    acceptors: Arc<Acceptors>,
    backlog: u32,
    /// The kernel socket does not listen: on Soft-iWARP the RDMA listener has the TCP port, and `AF_IB` has no TCP.
    replaces_kernel: bool,
    /// What the last `advance` has found.
    readiness: Readiness,
}

/// Which process accepts. An RDMA connection cannot cross a fork. So if a server leaves accepting to its children,
/// clients must be refused on RDMA, and they then come again over TCP.
struct Acceptors {
    notifier: Arc<Notifier>,
    is_served_here: AtomicBool,
    /// One word of shared memory, set by a child that uses the listener.
    served_by_child: Mapping,
    /// A thread has an [`AcceptTurn`].
    is_accepting: AtomicBool,
}

impl Observer for Acceptors {
    fn changed(&self) {
        self.notifier.changed();
    }

    fn accepts_requests(&self) -> bool {
        self.is_served_here.load(Acquire) || self.served_by_child.words()[0].load(Acquire) == 0
    }
}

/// The right to accept from the kernel's queue. A blocking socket has no non-blocking `accept`. If two threads tried
/// for one connection, the loser would block in the kernel and miss the RDMA side.
pub struct AcceptTurn(Arc<Acceptors>);

impl Drop for AcceptTurn {
    fn drop(&mut self) {
        self.0.is_accepting.store(false, Release);
    }
}

/// Where the next connection is.
pub enum AcceptStep {
    /// The kernel serves the whole call.
    UseKernel,
    /// The kernel had one a moment ago.
    KernelIsReady(AcceptTurn),
    /// Like `KernelIsReady`, but another thread has the turn.
    Contended,
    Direct(rdma::Stream),
    WouldBlock,
}

impl RdmaSide {
    /// Listens on RDMA at the socket's address. `None` means TCP alone, and the log says why.
    pub fn open(cx: &Context, backlog: u32, replaces_kernel: bool) -> Option<Box<Self>> {
        let options = cx.preferences.rdma()?;
        let address = cx.preferences.native_address().or_else(|| tcp::local_address(cx.fd()).ok())?;
        let v6_only = address.is_ipv6() && tcp::integer_option(cx.fd(), libc::IPPROTO_IPV6, libc::IPV6_V6ONLY) == Ok(1);
        let open = || -> Result<Self> {
            if !rdma::has_device() {
                return Err(Errno::NODEV);
            }
            let acceptors = Arc::new(Acceptors {
                notifier: cx.make_notifier().ok_or(Errno::MFILE)?.clone(),
                is_served_here: false.into(),
                served_by_child: Mapping::shared(size_of::<u32>())?,
                is_accepting: false.into(),
            });
            let listener = rdma::Listener::bind(address, backlog, &Options { v6_only, ..*options }, acceptors.clone())?;
            // Threads and epoll sets that wait for the socket already must start to watch the RDMA side.
            acceptors.changed();
            Ok(Self {
                listener: Some(listener),
                acceptors,
                backlog,
                replaces_kernel,
                readiness: Readiness::KERNEL_ONLY,
            })
        };
        let opened = shielded(open)
            .inspect_err(|error| info!("listening on {address} over TCP alone: no RDMA listener: {error}"));
        opened.ok().map(Box::new)
    }

    pub fn share_with_kernel(&mut self) {
        self.replaces_kernel = false;
    }

    /// The RDMA listener, for a process that is about to accept or wait.
    fn serve(&mut self, cx: &Context) -> Option<&rdma::Listener> {
        if self.listener.take_if(|listener| listener.inherited()).is_some() {
            self.acceptors.served_by_child.words()[0].store(1, Release);
            // The port is free if the parent has gone, as when a server puts itself in the background.
            *self = *Self::open(cx, self.backlog, self.replaces_kernel)?;
        }
        self.listener.as_ref().inspect(|_| self.acceptors.is_served_here.store(true, Release))
    }
}

impl ListeningSocket {
    pub fn new(pinned: Option<Reason>, rdma: Option<Box<RdmaSide>>) -> Self {
        Self { pinned, rdma }
    }

    pub fn pinned(&self) -> Option<Reason> {
        self.pinned
    }

    pub fn has_rdma_side(&self) -> bool {
        self.rdma.is_some()
    }

    /// Whether only RDMA listens, so that the kernel socket does not know that it is a listener.
    pub fn replaces_kernel(&self) -> bool {
        self.rdma.as_ref().is_some_and(|rdma| rdma.replaces_kernel)
    }

    pub fn try_accept(&mut self, cx: &Context, blocks: bool) -> AcceptStep {
        let Some(rdma) = &mut self.rdma else { return AcceptStep::UseKernel };
        let Some(has_direct) = rdma.serve(cx).map(|listener| listener.pending() != 0) else {
            return AcceptStep::UseKernel;
        };
        let mut otherwise = AcceptStep::WouldBlock;
        if !rdma.replaces_kernel {
            if !blocks && !has_direct {
                return AcceptStep::UseKernel;
            }
            if kernel::events_now(cx.fd(), INPUT) != 0 {
                if !rdma.acceptors.is_accepting.swap(true, Acquire) {
                    return AcceptStep::KernelIsReady(AcceptTurn(rdma.acceptors.clone()));
                }
                otherwise = AcceptStep::Contended;
            }
        }
        shielded(|| rdma.listener.as_ref()?.accept()).map_or(otherwise, AcceptStep::Direct)
    }

    pub fn advance(&mut self, cx: &Context) {
        let Some(rdma) = &mut self.rdma else { return };
        let kernel = if rdma.replaces_kernel { KernelRole::Replaced } else { KernelRole::Unknown };
        rdma.readiness = rdma.serve(cx).map_or(Readiness::KERNEL_ONLY, |listener| Readiness {
            // Read first, so that an arrival in between is an edge the next time too.
            edges: [listener.arrivals(), 0],
            events: if listener.pending() != 0 { INPUT } else { 0 },
            kernel,
            ..Readiness::REPLACED
        });
    }

    pub fn readiness(&self) -> Readiness {
        self.rdma.as_ref().map_or(Readiness::KERNEL_ONLY, |rdma| rdma.readiness)
    }

    pub fn on(&mut self, cx: &mut Context, event: Event) {
        match event {
            // Both make the kernel stop listening.
            Event::Shutdown(Shutdown::Read | Shutdown::Both) | Event::Disconnect => {
                if let Some(rdma) = self.rdma.take() {
                    shielded(|| drop(rdma));
                    cx.attachments().notifier().inspect(|notifier| notifier.changed());
                }
            }
            // Programs such as rstream size their buffers after `listen`.
            Event::OptionSet { .. } => {
                let listener = self.rdma.as_ref().and_then(|rdma| rdma.listener.as_ref());
                listener.zip(cx.preferences.rdma()).inspect(|(listener, options)| listener.set_options(options));
            }
            Event::Demote(reason) | Event::HandOver(reason) => {
                self.pinned.get_or_insert(reason);
                cx.publish(self.report(cx));
            }
            // A listener holds no bytes. A forked child takes the RDMA port over, if it can, when it first needs it.
            Event::Shutdown(Shutdown::Write)
            | Event::PrepareHandOver(_)
            | Event::PrepareFork
            | Event::PrepareExit
            | Event::UnseenWait
            | Event::SetExposed
            | Event::Fork
            | Event::Forked
            | Event::Renumber
            | Event::CloseDuringCall
            | Event::Close { .. }
            | Event::Exec { .. } => {}
        }
    }

    pub fn report(&self, common: &Common) -> RouteReport {
        self.pinned.map_or_else(|| common.report_waiting(Backoff::new().reason()), RouteReport::on_tcp)
    }
}
