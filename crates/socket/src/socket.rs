//! The library's record of one socket, and the table that finds it by descriptor.

use crate::common::{Attachments, Common, Context, ForkSwitch, SocketId};
use crate::exit;
use crate::kinds::Kind;
use runtime::critical::{self, shielded};
use runtime::lock::{Guard, Lock};
use runtime::table::{Handle, Table};
use runtime::thread;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use sys::Fd;

pub static SOCKETS: Table<Socket> = Table::new();

/// Held by the thread that keeps all others out of the sockets. See `standstill.rs`.
pub(crate) static STANDSTILL: Lock<()> = Lock::new(());
/// That thread's `thread::identity`, or zero.
pub(crate) static STANDSTILL_OWNER: AtomicUsize = AtomicUsize::new(0);

/// One socket of this process, however many descriptors it has.
pub struct Socket {
    state: Lock<SocketState>,
    attachments: Attachments,
    fork_switch: ForkSwitch,
    is_datagram: bool,
}

/// The kind is dropped first, because it may still use the record of statistics.
pub(crate) struct SocketState {
    pub(crate) kind: Kind,
    pub(crate) common: Common,
}

/// A socket whose lock the caller holds.
pub struct Locked<'a> {
    state: Guard<'a, SocketState>,
    attachments: &'a Attachments,
}

impl Socket {
    pub(crate) fn new(kind: Kind, common: Common, is_datagram: bool) -> Self {
        common.publish(kind.report(&common));
        let (attachments, fork_switch) = Default::default();
        Self { state: Lock::new(SocketState { kind, common }), attachments, fork_switch, is_datagram }
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Locked<'_> {
        let mut state = self.state.lock();
        if STANDSTILL_OWNER.load(SeqCst) != 0 {
            state = self.sit_out_standstill(state);
        }
        Locked { state, attachments: &self.attachments }
    }

    #[cold]
    #[inline(never)]
    fn sit_out_standstill<'a>(&'a self, mut state: Guard<'a, SocketState>) -> Guard<'a, SocketState> {
        while ![0, thread::identity()].contains(&STANDSTILL_OWNER.load(SeqCst)) {
            drop(state);
            drop(STANDSTILL.lock());
            state = self.state.lock();
        }
        state
    }

    /// Takes the lock for one call. See [`Locked::call`].
    #[inline(always)]
    pub(crate) fn call<R>(&self, fd: Fd, call: impl FnOnce(&mut Kind, &mut Context) -> R) -> R {
        self.lock().call(fd, call)
    }

    /// Only for a standstill. All others go through `lock`.
    pub(crate) fn state(&self) -> &Lock<SocketState> {
        &self.state
    }

    #[inline(always)]
    pub(crate) fn attachments(&self) -> &Attachments {
        &self.attachments
    }

    #[inline(always)]
    pub(crate) fn fork_switch(&self) -> &ForkSwitch {
        &self.fork_switch
    }

    pub(crate) fn id(&self) -> SocketId {
        SocketId(std::ptr::from_ref(self).addr())
    }

    /// Whether the socket's type is `SOCK_DGRAM`, so that addresses and message boundaries matter to its transfers.
    #[inline(always)]
    pub fn is_datagram(&self) -> bool {
        self.is_datagram
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let mut locked = self.lock();
        if locked.common().descriptors.is_kept_open() {
            locked.call_on_any(Kind::depart);
        }
        // RDMA objects are freed through C libraries that have cancellation points.
        if self.attachments.notifier().is_some() {
            let kind = std::mem::replace(&mut locked.state.kind, Kind::tcp(None));
            let retired = locked.common().descriptors.take_retired();
            drop(locked);
            shielded(|| drop((kind, retired)));
        }
    }
}

impl Locked<'_> {
    /// The socket's kind, and the context for a call on it. The context has `fd`, unless another thread has closed that
    /// and a different file may have the number. It then has another of the socket's descriptors.
    #[inline(always)]
    pub fn enter(&mut self, fd: Fd) -> (&mut Kind, Context<'_>) {
        let SocketState { kind, common } = &mut *self.state;
        (kind, Context::new(common.descriptors.live(fd), common, self.attachments))
    }

    /// Makes one call with the result of `enter`.
    #[inline(always)]
    pub fn call<R>(&mut self, fd: Fd, call: impl FnOnce(&mut Kind, &mut Context) -> R) -> R {
        let (kind, mut cx) = self.enter(fd);
        call(kind, &mut cx)
    }

    /// For a caller that has no descriptor in mind.
    pub fn call_on_any<R>(&mut self, call: impl FnOnce(&mut Kind, &mut Context) -> R) -> R {
        self.call_exactly(self.state.common.descriptors.any(), call)
    }

    /// For a number that the caller knows to be the socket's, although our list may not have it: one that is just
    /// being closed, or that a vfork child has made.
    #[inline(always)]
    pub fn call_exactly<R>(&mut self, fd: Fd, call: impl FnOnce(&mut Kind, &mut Context) -> R) -> R {
        let SocketState { kind, common } = &mut *self.state;
        call(kind, &mut Context::new(fd, common, self.attachments))
    }

    /// For calls that need no descriptor.
    #[inline(always)]
    pub fn parts(&mut self) -> (&mut Kind, &mut Common) {
        let SocketState { kind, common } = &mut *self.state;
        (kind, common)
    }

    #[inline(always)]
    pub fn kind(&self) -> &Kind {
        &self.state.kind
    }

    #[inline(always)]
    pub fn common(&mut self) -> &mut Common {
        &mut self.state.common
    }
}

/// Runs `body` as a critical section if `fd` is a socket of ours.
#[inline(always)]
pub fn with<R>(fd: Fd, body: impl FnOnce(&Handle<Socket>) -> R) -> Option<R> {
    if !SOCKETS.contains(fd.0) {
        return None;
    }
    critical::section(|| {
        let result = SOCKETS.get(fd.0).map(|socket| critical::guarded(socket, |socket| body(socket)));
        exit::stop_if_exiting();
        result
    })
}
