//! What a socket's lock protects.

use super::direct::Listening;
use super::path::{Express, Promotion, Share, Tally};
use super::promoted::Promoted;
use super::readiness::Registration;
use super::statistics::Entry;
use rdma::verbs::Uninherited;
use runtime::thread;
use shared::reason::Reason;
use smallvec::SmallVec;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use sys::tcp::Addresses;
use sys::{Errno, Fd, process};

pub struct State {
    /// This process's descriptors for the socket.
    pub fds: SmallVec<[Fd; 2]>,
    /// Keeps the socket open for calls that were under way at its last close, as Linux does.
    /// A forked child has none of those calls, so it must not hold the socket.
    pub keeper: Option<Box<Uninherited>>,
    /// Handles that belonged to threads which a fork has left behind.
    pub orphaned_handles: usize,
    /// The thread whose vfork child has closed one of `fds`, which the table does not show.
    pub closed_in_vfork_of: usize,
    pub registrations: SmallVec<[Registration; 1]>,

    pub nonblocking: bool,
    /// `SO_RCVTIMEO` and `SO_SNDTIMEO` are known to be unset.
    pub lacks_timeout: [bool; 2],
    /// Connect and listen try RDMA before TCP, with these options.
    pub rdma_first: Option<Box<rdma::Options>>,
    pub is_listener: bool,
    pub is_connector: bool,
    pub listening: Option<Box<Listening>>,
    /// Known once the connection has needed them.
    pub addresses: Option<Box<Addresses>>,
    /// The kernel socket is a relay's, so its addresses are not the connection's.
    pub relayed: bool,
    /// An error that a read took from the kernel when it already had bytes to return.
    pub deferred_error: Option<Errno>,

    /// Kernel writes.
    pub sent: Tally,
    /// Kernel reads. Its calls include waits: the lane stays closed while any is under way.
    pub received: Tally,
    /// We have seen the program wait for this socket, so it is unlikely to wait where we cannot see.
    pub waits_seen: bool,
    /// Something other than our hooks watches for input, so all of it must pass through the kernel.
    pub receives_on_tcp: bool,
    /// Outlasts the share that told of it.
    pub had_foreign_epoll_edit: bool,
    /// The process is closing the socket, by close, exec or exit.
    pub departing: bool,

    /// Why the socket is on TCP for good.
    pub pinned: Option<Reason>,
    pub promotion: Promotion,
    pub share: Option<Box<Share>>,
    pub express: Option<Box<Express>>,
    pub promoted: Option<Arc<Promoted>>,
    /// Calls under way that keep it engaged.
    pub promoted_calls: u32,

    pub sleeps: u64,
    pub gate_wakeups: u64,
    pub entry: Entry,
}

impl State {
    pub fn new(fd: Fd, nonblocking: bool, rdma_first: Option<Box<rdma::Options>>, pinned: Option<Reason>) -> Self {
        Self {
            fds: SmallVec::from_elem(fd, 1),
            keeper: None,
            orphaned_handles: 0,
            closed_in_vfork_of: 0,
            registrations: SmallVec::new(),
            nonblocking,
            lacks_timeout: [false; 2],
            rdma_first,
            is_listener: false,
            is_connector: false,
            listening: None,
            addresses: None,
            relayed: false,
            deferred_error: None,
            sent: Tally::ZERO,
            received: Tally::ZERO,
            waits_seen: false,
            receives_on_tcp: false,
            had_foreign_epoll_edit: false,
            departing: false,
            pinned,
            promotion: Promotion::new(),
            share: None,
            express: None,
            promoted: None,
            promoted_calls: 0,
            sleeps: 0,
            gate_wakeups: 0,
            entry: Entry::new(),
        }
    }

    /// Whether `fd` still refers to this socket for the caller.
    #[inline]
    pub fn is_named_by(&mut self, fd: Fd) -> bool {
        if self.closed_in_vfork_of == thread::identity() {
            if !process::owns_memory() {
                return false;
            }
            self.closed_in_vfork_of = 0;
        }
        self.fds.contains(&fd)
    }

    /// A number that still refers to this socket: `fd`, unless another thread has closed that.
    #[inline]
    pub fn live(&self, fd: Fd) -> Fd {
        if self.fds.contains(&fd) {
            return fd;
        }
        self.fds.first().copied().or(self.keeper.as_ref().map(|keeper| Fd(keeper.as_fd().as_raw_fd()))).unwrap_or(fd)
    }

    #[inline]
    pub fn blocks(&self, flags: libc::c_int) -> bool {
        !self.nonblocking && flags & libc::MSG_DONTWAIT == 0
    }

    /// Looks the addresses up on first need. A connection that was reset no longer has any.
    pub fn addresses(&mut self, fd: Fd) -> Option<Addresses> {
        if self.addresses.is_none() {
            self.addresses = Addresses::of(fd).ok().map(Box::new);
        }
        self.addresses.as_deref().copied()
    }
}
