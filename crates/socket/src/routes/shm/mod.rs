//! A connection that has a lane: two rings in shared memory beside its TCP stream.
//!
//! Three routes hold a [`ShmPath`]: `Shm` while both ends follow the lane's protocol, `Paused` while one does not,
//! and `DrainingRing` once this end has left for good with bytes unread.

mod events;
mod nagle;
mod readiness;
mod receive;
mod send;

pub use readiness::note_kernel_events;

use crate::common::{Common, Context};
use crate::interface::{Direction, KernelCall, KernelOp, Path, RouteReport};
use nagle::Nagle;
use runtime::spin::SpinPolicy;
use runtime::thread;
use rustix::net::sockopt::{self, Timeout};
use shared::reason::Reason;
use shm::{Lane, Segment};
use std::sync::Arc;
use std::time::Duration;
use sys::Fd;
use sys::buffer::Sink;
use sys::clock::Ticks;

pub struct ShmPath {
    lane: Lane,
    nagle: Nagle,
    /// `SO_RCVTIMEO`, which every blocking read needs.
    receive_timeout: Option<Duration>,
    receive_policy: SpinPolicy,
    send_policy: SpinPolicy,
    /// Bytes that the rings have carried.
    sent: u64,
    received: u64,
    /// When a blocking read of a one-way stream last checked for more.
    caught_up_at: Ticks,
    /// When a read last asked the kernel whether the peer has died, and the count of kernel events at that time.
    read_confirmed: (Ticks, u32),
    /// The same time for a `poll`.
    poll_confirmed: Ticks,
    must_confirm_poll: bool,
}

impl ShmPath {
    pub fn new(segment: Arc<Segment>) -> Self {
        Self {
            lane: Lane::new(segment),
            nagle: Nagle::default(),
            receive_timeout: None,
            receive_policy: SpinPolicy::NEW,
            send_policy: SpinPolicy::NEW,
            sent: 0,
            received: 0,
            caught_up_at: Ticks::ZERO,
            read_confirmed: Default::default(),
            poll_confirmed: Ticks::ZERO,
            must_confirm_poll: false,
        }
    }

    /// Reads the peer's status, which must come before every check of the ring. Returns whether both ends follow
    /// the protocol.
    #[inline(always)]
    pub fn refresh(&mut self) -> bool {
        self.lane.refresh()
    }

    /// For a lane that is not in use: starts to follow the protocol if this end may. Returns whether both now do.
    pub fn try_resume(&mut self, cx: &mut Context) -> bool {
        if self.lane.has_peer_detached() {
            cx.demote(Reason::PeerOnTcp);
        } else if !self.lane.is_attached() && cx.holders.allow_fast_path() && cx.recount(Direction::Send) {
            self.nagle.take_over(cx.fd());
            self.read_timeout(cx.fd());
            self.runs_apart();
            self.lane.attach(cx.kernel.sent().bytes(), cx.kernel.sent().has_call_under_way());
            self.lane.refresh();
        }
        if !self.lane.is_active() {
            self.lane.close();
        }
        self.lane.is_active()
    }

    /// Leaves the lane for good. What is in the ring stays readable.
    pub fn detach(&mut self, fd: Fd) {
        self.lane.detach();
        self.nagle.hand_back(fd);
    }

    fn read_timeout(&mut self, fd: Fd) {
        self.receive_timeout = sockopt::socket_timeout(fd, Timeout::Recv).ok().flatten();
    }

    /// Publishes our processor, and returns whether the peer was last seen on another.
    #[inline]
    fn runs_apart(&mut self) -> bool {
        self.lane.runs_apart(thread::current_cpu())
    }

    /// Moves the reader past the bytes that any holder has read since a fork.
    pub fn catch_up_with_holders(&mut self, common: &mut Common) {
        if let Some(share) = common.holders.share() {
            // A corrupt record stops the reader here, and the next real read reports it.
            let _ = self.lane.read(&mut Sink::discarding(share.take_news_of_reads()));
        }
    }

    pub fn has_unread(&mut self) -> bool {
        self.lane.has_unread()
    }

    /// Lets the peer write to the ring, if every reader is sure to check it before sleeping.
    #[inline(always)]
    pub fn open(&mut self, cx: &mut Context) {
        if !self.lane.is_open() && self.lane.is_active() {
            self.open_if_safe(cx);
        }
    }

    fn open_if_safe(&mut self, cx: &mut Context) {
        // A thread that is asleep in the kernel would not notice bytes in the ring.
        let may_miss_bytes = cx.kernel.received().has_call_under_way() || cx.watchers.must_input_pass_kernel();
        if may_miss_bytes || cx.holders.is_departing() || !cx.recount(Direction::Receive) {
            return;
        }
        if self.nagle.admits_ring_replies(cx.fd(), cx.kernel.received().bytes() + self.received)
            && cx.watchers.admit_silent_input()
            && self.acknowledge_kernel_reads(cx)
        {
            self.lane.open();
        }
    }

    /// Tells the peer how much we have read from the kernel. Fails if that is more than it says it has written.
    fn acknowledge_kernel_reads(&mut self, cx: &mut Context) -> bool {
        let adds_up = self.lane.acknowledge_kernel(cx.kernel.received().bytes());
        if !adds_up {
            cx.demote(Reason::UnseenIo);
        }
        adds_up
    }

    fn announce_kernel_writes(&mut self, common: &Common) {
        self.lane.announce_kernel(common.kernel.sent().bytes(), !common.kernel.sent().is_final());
    }

    pub fn begin_kernel_call(&mut self, cx: &mut Context, call: &mut KernelCall) {
        if call.op == KernelOp::Send {
            self.announce_kernel_writes(cx);
        } else if cx.preferences.blocks(0) {
            cx.watchers.count_sleep();
            call.began = Some(Ticks::now());
        }
    }

    pub fn end_kernel_call(&mut self, cx: &mut Context, call: &KernelCall) {
        self.runs_apart();
        if let Some(began) = call.began {
            self.receive_policy.slept(began);
        }
        if call.op == KernelOp::Send {
            if self.lane.is_attached() {
                cx.recount(Direction::Send);
            }
            self.announce_kernel_writes(cx);
            if self.nagle.count_write(cx.kernel.received().bytes() + self.received, self.sent) {
                self.lane.close();
                if !self.lane.has_unread() {
                    self.nagle.resume(cx.fd());
                }
            }
        }
    }

    /// See [`Nagle::intercept`].
    pub fn intercept_nodelay(&mut self, is_on: bool) -> bool {
        self.nagle.intercept(is_on)
    }

    /// The program's `TCP_NODELAY`, while the kernel has ours.
    pub fn own_nodelay(&self) -> Option<bool> {
        self.nagle.own_nodelay()
    }

    pub fn report(&self, path: Path) -> RouteReport {
        RouteReport { path, shm: [self.sent, self.received], rdma: [0; 2], publishes_own_path: false }
    }
}
