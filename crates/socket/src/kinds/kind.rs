//! The kinds of socket, and their answers to the calls that all share. `routes::route` describes those calls.

use super::datagram::Datagram;
use super::direct::Direct;
use super::listener::ListeningSocket;
use crate::common::{Common, Context, urings};
use crate::interface::{
    ALWAYS, Copying, Direction, Event, Hearing, KernelCall, KernelOp, Purpose, Read, Readiness, RouteReport, Step,
    WakeFd, Write,
};
use crate::routes::Connection;
use libc::c_int;
use rdma::Observer;
use runtime::critical::shielded;
use runtime::log::info;
use rustix::fs::{self, OFlags};
use shared::reason::Reason;
use shm::Nap;
use std::net::SocketAddr;
use std::time::Duration;
use sys::buffer::{Sink, Source};
use sys::{Errno, Fd, Result, tcp};

// With a tag of its own, each `match` is one comparison or jump.
#[repr(u8)]
pub enum Kind {
    /// A TCP socket that is not listening. Its route says where its bytes travel.
    Tcp(Connection),
    Listener(ListeningSocket),
    Direct(Box<Direct>),
    Datagram(Box<Datagram>),
}

impl Kind {
    pub fn tcp(pinned: Option<Reason>) -> Self {
        Self::Tcp(Connection::new(pinned))
    }

    pub fn datagram() -> Self {
        Self::Datagram(Box::new(Datagram::NEW))
    }

    /// The only function that changes the kind. It publishes the change, wakes the waiters, and returns the old kind.
    pub(super) fn change_kind(&mut self, cx: &mut Context, new: Self) -> Self {
        let old = std::mem::replace(self, new);
        cx.publish(self.report(cx));
        cx.attachments().notifier().inspect(|notifier| notifier.changed());
        old
    }

    /// Makes the socket a direct rsocket, whose connect may still be under way. Returns whether that has worked.
    pub fn become_direct(&mut self, cx: &mut Context, stream: rdma::Stream, destination: SocketAddr) -> bool {
        shielded(|| {
            let Some(direct) = Direct::new(cx, stream, destination, self.pinned()) else { return false };
            self.change_kind(cx, Self::Direct(Box::new(direct)));
            self.follow_connect(cx);
            true
        })
    }

    /// Checks on a direct connect that is under way. If that has failed, the TCP connect begins here.
    #[inline(always)]
    pub fn follow_connect(&mut self, cx: &mut Context) {
        if let Self::Direct(direct) = self
            && direct.is_connecting()
            && let Err(error) = direct.follow_connect(cx)
        {
            let destination = direct.destination();
            self.fall_back_to_tcp(cx, destination, error);
        }
    }

    #[cold]
    pub(super) fn fall_back_to_tcp(&mut self, cx: &mut Context, destination: SocketAddr, error: Errno) {
        if cx.preferences.native_address().is_some() {
            cx.kernel.defer_error(error);
        } else {
            info!("no direct rsocket at {destination} ({error}): connecting over TCP");
            start_tcp_connect(cx.fd(), destination);
        }
        cx.preferences.note_direct_connect_failed();
        let pinned = self.pinned().inspect(|&reason| cx.holders.pin(reason));
        let failed = self.change_kind(cx, Self::tcp(pinned));
        // Its descriptors stay open, since another thread may be asleep on them, and we may be in a vfork child.
        cx.descriptors.retire(failed);
    }

    /// Why the socket must stay on TCP.
    pub(super) fn pinned(&self) -> Option<Reason> {
        match self {
            Self::Tcp(connection) => connection.route().pinned(),
            Self::Listener(listener) => listener.pinned(),
            Self::Direct(direct) => direct.pinned(),
            Self::Datagram(_) => Some(Reason::Udp),
        }
    }

    /// The short way of a send. `None` means that nothing has moved, and that the call must take the general way.
    #[inline(always)]
    pub fn send_at_once(&mut self, common: &Common, source: Source) -> Option<usize> {
        let Self::Tcp(connection) = self else { return None };
        connection.route_as_it_is().send_at_once(common, source)
    }

    /// Like `send_at_once`.
    #[inline(always)]
    pub fn receive_at_once(&mut self, common: &Common, sink: Sink, flags: c_int) -> Option<usize> {
        let Self::Tcp(connection) = self else { return None };
        connection.route_as_it_is().receive_at_once(common, sink, flags)
    }

    /// Whether the kernel serves every transfer, and no other process needs to know of it.
    #[inline(always)]
    pub fn is_plain_tcp(&self, common: &Common) -> bool {
        matches!(self, Self::Tcp(connection) if connection.route().is_plain_tcp())
            && !common.holders.is_shared()
            && !common.holders.has_outsiders()
    }

    /// Whether a call with these `MSG_*` flags may block.
    #[inline(always)]
    pub fn blocks(&self, cx: &mut Context, flags: c_int) -> bool {
        // Another holder may have changed the mode. That matters only if we, and not the kernel, would wait.
        if cx.holders.has_company()
            && (cx.holders.is_shared() || cx.holders.has_outsiders())
            && matches!(self, Self::Tcp(_))
            && cx.attachments().may_have_own_events()
        {
            cx.read_status_flags();
        }
        cx.preferences.blocks(flags)
    }

    #[inline(always)]
    pub fn try_send(&mut self, cx: &mut Context, write: &mut Write) -> Step {
        self.follow_connect(cx);
        if urings::has_unseen_submissions() && self.pinned().is_none() && matches!(self, Self::Tcp(_)) {
            self.on(cx, Event::Demote(Reason::IoUring));
        }
        if cx.kernel.has_deferred_error() {
            return cx.kernel.take_deferred_error().map_or(Step::Ended, Step::Failed);
        }
        match self {
            Self::Tcp(connection) => match connection.try_send(cx, write) {
                // A recall has met a reset.
                Step::UseKernel if cx.kernel.has_deferred_error() => {
                    cx.kernel.take_deferred_error().map_or(Step::UseKernel, Step::Failed)
                }
                step => step,
            },
            Self::Listener(_) => Step::UseKernel,
            Self::Direct(direct) => direct.try_send(cx, write),
            // Only `sendfile` and `splice` come here, and the kernel would send their bytes without a header.
            Self::Datagram(_) => Step::Failed(Errno::INVAL),
        }
    }

    #[inline(always)]
    pub fn try_recv(&mut self, cx: &mut Context, read: &mut Read) -> Step {
        self.follow_connect(cx);
        let step = match self {
            Self::Tcp(connection) => connection.try_recv(cx, read),
            Self::Listener(_) => Step::UseKernel,
            Self::Direct(direct) => direct.try_recv(cx, read),
            // Only `splice` comes here, and the kernel would give it the header too.
            Self::Datagram(_) => Step::Failed(Errno::INVAL),
        };
        // As in the kernel, the bytes that have arrived come before an error.
        match step {
            _ if !cx.kernel.has_deferred_error() => step,
            Step::Moved if read.is_complete() => step,
            Step::UseKernel if tcp::unread(cx.fd()) != 0 => step,
            _ if read.done() != 0 => Step::Ended,
            // The route has found bytes only just now.
            Step::Moved => step,
            _ => cx.kernel.take_deferred_error().map_or(step, Step::Failed),
        }
    }

    /// Comes just before a transfer on the kernel socket. The lock is released afterwards.
    #[inline(always)]
    pub fn begin_kernel_call(&mut self, cx: &mut Context, op: KernelOp) -> KernelCall {
        let mut call = KernelCall { op, began: None, moved: None };
        cx.kernel.count(if op == KernelOp::Send { Direction::Send } else { Direction::Receive }).begin_call();
        if let Self::Tcp(connection) = self {
            connection.route_as_it_is().begin_kernel_call(cx, &mut call);
        }
        cx.publish_call(|| self.report(cx));
        call
    }

    #[inline(always)]
    pub fn end_kernel_call(&mut self, cx: &mut Context, call: &KernelCall) {
        match call.op {
            KernelOp::Send => cx.kernel.count(Direction::Send).end_call(call.moved),
            KernelOp::Receive => cx.kernel.count(Direction::Receive).end_call(call.moved),
            KernelOp::Peek => cx.kernel.count(Direction::Receive).end_call(Some(0)),
        }
        if let Self::Tcp(connection) = self {
            connection.end_kernel_call(cx, call);
        }
    }

    /// Corrects `last`, the end of the stream or the error that a kernel read has returned. `None` means that there are
    /// bytes to read first.
    pub fn judge_end_of_input(&mut self, cx: &mut Context, last: Result<usize>) -> Option<Result<usize>> {
        let Self::Tcp(connection) = self else { return Some(last) };
        let last = connection.call(cx, |route, cx| route.judge_end_of_input(cx, last))?;
        Some(last.and_then(|count| cx.kernel.take_deferred_error().map_or(Ok(count), Err)))
    }

    /// Catches up with the peer, so that `readiness` is up to date for these events.
    #[inline(always)]
    pub fn advance(&mut self, cx: &mut Context, interest: u32, purpose: Purpose) {
        self.follow_connect(cx);
        match self {
            Self::Tcp(connection) => connection.advance(cx, interest, purpose),
            Self::Listener(listener) => listener.advance(cx),
            Self::Direct(direct) => direct.advance(),
            Self::Datagram(datagram) => datagram.advance(cx),
        }
    }

    /// What the last `advance` has found, limited to the events of `interest`.
    #[inline(always)]
    pub fn readiness(&self, common: &Common, interest: u32) -> Readiness {
        let mut readiness = match self {
            Self::Tcp(connection) => connection.route().readiness(common, interest),
            Self::Listener(listener) => listener.readiness(),
            Self::Direct(direct) => direct.readiness(),
            Self::Datagram(datagram) => datagram.readiness(),
        };
        readiness.events &= interest | ALWAYS;
        readiness.events |= if common.kernel.has_deferred_error() { ALWAYS } else { 0 };
        readiness
    }

    /// Like `prepare_sleep`, for a thread that waits for this socket's input alone. See `Step::Nap`.
    pub fn prepare_nap(&mut self, cx: &mut Context) -> Option<(Nap, Duration)> {
        match self {
            Self::Tcp(connection) => connection.route_as_it_is().prepare_nap(cx),
            Self::Listener(_) | Self::Direct(_) | Self::Datagram(_) => None,
        }
    }

    /// Makes the next event reach the kernel socket, `wake_fd` or the doorbell. The caller checks once more, and then sleeps.
    pub fn prepare_sleep(&mut self, cx: &mut Context, interest: u32, hearing: Hearing) {
        self.follow_connect(cx);
        match self {
            Self::Tcp(connection) => connection.route_as_it_is().prepare_sleep(cx, interest, hearing),
            // The connection manager's thread wakes the sleepers, through the gate.
            Self::Listener(_) => {}
            Self::Direct(direct) => direct.prepare_sleep(),
            Self::Datagram(datagram) => datagram.prepare_sleep(cx),
        }
    }

    pub fn wake_fd(&self, cx: &Context) -> Option<WakeFd> {
        match self {
            Self::Tcp(connection) => connection.route().wake_fd(cx),
            Self::Listener(_) => None,
            Self::Direct(direct) => direct.wake_fd().map(WakeFd::first),
            Self::Datagram(datagram) => datagram.wake_fd().map(WakeFd::first),
        }
    }

    pub fn on(&mut self, cx: &mut Context, event: Event) {
        match event {
            Event::UnseenWait => cx.watchers.keep_input_in_kernel(),
            Event::OptionSet { level, name, value } => {
                let fd = cx.fd();
                cx.preferences.follow_option(fd, level, name, value);
            }
            Event::Forked => cx.kernel.forget_calls(),
            Event::HandOver(_) => self.follow_connect(cx),
            _ => {}
        }
        // Each connection has these events, and one that has only ever used TCP has nothing to do for them.
        let is_searching = matches!(self, Self::Tcp(connection) if connection.route().is_searching());
        if matches!(event, Event::OptionSet { .. } | Event::Close { .. }) && self.is_plain_tcp(cx) && !is_searching {
            return;
        }
        match self {
            Self::Tcp(connection) => connection.on(cx, event),
            Self::Listener(listener) => listener.on(cx, event),
            Self::Direct(direct) => direct.on(cx, event),
            Self::Datagram(datagram) => datagram.on(cx, event),
        }
        if event == Event::Disconnect {
            cx.kernel.forget_peer();
            cx.publish(self.report(cx));
        }
    }

    /// Catches up with the peer and the other holders, for a caller that wants a fresh `report`. That is no use of the socket.
    pub fn refresh(&mut self, cx: &mut Context) {
        self.follow_connect(cx);
        if let Self::Tcp(connection) = self {
            connection.refresh_unless_passive(cx);
        }
    }

    pub fn report(&self, common: &Common) -> RouteReport {
        match self {
            Self::Tcp(connection) => connection.route().report(common),
            Self::Listener(listener) => listener.report(common),
            Self::Direct(direct) => direct.report(common),
            Self::Datagram(datagram) => datagram.report(),
        }
    }

    /// See `Route::allows_late_epoll_ctl`.
    pub fn allows_late_epoll_ctl(&self) -> bool {
        matches!(self, Self::Tcp(connection) if connection.route().allows_late_epoll_ctl())
    }

    /// Whether a kernel socket that is replaced now holds a connection all the same, and can serve it again later.
    pub fn can_return_to_kernel(&self) -> bool {
        matches!(self, Self::Tcp(_))
    }

    pub fn copying(&mut self, cx: &mut Context) -> Copying {
        self.follow_connect(cx);
        match self {
            Self::Tcp(connection) => connection.call(cx, |route, _| route.copying()),
            Self::Listener(_) => Copying::Needless,
            Self::Direct(_) | Self::Datagram(_) => Copying::Required,
        }
    }

    /// What `FIONREAD` reports, given the kernel's answer.
    pub fn unread(&mut self, cx: &mut Context, in_kernel: usize) -> Result<usize> {
        self.follow_connect(cx);
        match self {
            Self::Tcp(connection) => Ok(connection.call(cx, |route, cx| route.unread(cx, in_kernel))),
            Self::Listener(_) => Ok(in_kernel),
            Self::Direct(direct) => Ok(direct.unread()),
            Self::Datagram(datagram) => datagram.next_length(cx),
        }
    }

    /// Whether the next unread byte is not the kernel's.
    pub fn has_bytes_first(&mut self, cx: &mut Context) -> bool {
        match self {
            Self::Tcp(connection) => connection.call(cx, |route, cx| route.has_bytes_first(cx)),
            Self::Direct(direct) => direct.unread() != 0,
            Self::Listener(_) | Self::Datagram(_) => false,
        }
    }

    /// The bytes that `SIOCOUTQ` must add to the kernel's. Those in a ring count as delivered.
    pub fn unsent(&self) -> usize {
        match self {
            Self::Direct(direct) => direct.unsent(),
            Self::Tcp(_) | Self::Listener(_) | Self::Datagram(_) => 0,
        }
    }
}

/// Never blocks, whatever the socket's mode. The outcome reaches the program through the kernel.
fn start_tcp_connect(fd: Fd, destination: SocketAddr) {
    let Ok(flags) = fs::fcntl_getfl(fd) else { return };
    let _ = fs::fcntl_setfl(fd, flags | OFlags::NONBLOCK);
    let _ = rustix::net::connect(fd, &destination);
    let _ = fs::fcntl_setfl(fd, flags);
}
