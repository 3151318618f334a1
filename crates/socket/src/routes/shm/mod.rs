//! A connection that has a lane: two rings in shared memory beside its TCP stream.
//!
//! Three routes hold a [`ShmPath`]: `Shm` while both ends follow the lane's protocol, `Paused` while one does not,
//! and `DrainingRing` once this end has left for good, until both rings are empty.
//!
//! One process *owns* an end. After a fork that is still the parent, and the child is *passive*: it costs the owner
//! nothing until it uses the socket. It then pauses the lane and has both directions recalled. When only one user is left, that
//! attaches the lane again, and is its owner from then on.

mod attachment;
mod checks;
mod events;
mod hand_over;
mod nagle;
mod naps;
mod readiness;
mod recall;
mod recalled;
mod recaller;
mod receive;
mod room_waits;
mod send;
mod waking;

pub use readiness::note_kernel_events;

use super::recall::{Patience, RecallPause, SendChecks};
use super::service_thread;
use super::services::Bet;
use crate::common::{Common, Context};
use crate::interface::{Direction, KernelCall, KernelOp, Path, RouteReport};
use libc::{IPPROTO_TCP, TCP_NODELAY, c_int};
use nagle::Nagle;
use naps::Naps;
use recaller::Recaller;
use room_waits::RoomWaits;
use runtime::process_mark::ProcessMark;
use runtime::published;
use runtime::spin::{self, SpinPolicy};
use runtime::thread;
use rustix::net::sockopt::{self, Timeout};
use shared::reason::Reason;
use shm::peer::PeerProcess;
use shm::{KernelStatus, Lane, ReaderProgress, Segment};
use std::sync::Arc;
use std::time::Duration;
use sys::clock::{Deadline, MILLISECOND, Ticks};
use sys::{Fd, process, tcp};

pub struct ShmPath {
    lane: Lane,
    recaller: Arc<Recaller>,
    /// The last process that has used the socket, as far as this one knows.
    user: ProcessMark,
    /// The process at the other end, while the lane has the use of our bells and of its.
    peer: Option<Arc<PeerProcess>>,
    /// The last waiter had no bell to offer, so another thread's sleep is a reason to keep the ring closed.
    was_bell_refused: bool,
    naps: Naps,
    room_waits: RoomWaits,
    /// Where the reader stood when we last gave up waiting for it.
    stalled_at: Option<ReaderProgress>,
    /// What the reader had yet to take from the kernel when a waiting writer last saw it advance.
    last_backlog: u64,
    bet: Option<Bet>,
    /// The calls that the rings have served.
    calls: u64,
    /// Sets this lane's count of input edges apart from those of the socket's earlier lanes, which an epoll entry remembers.
    first_edge: u64,
    checks: SendChecks,
    recall_pause: RecallPause,
    /// The outbound ring's unread bytes stay there, for a reader in our hooks.
    was_recall_refused: bool,
    /// That is for later bytes in the kernel, which the reader may yet put back.
    is_overtaken: bool,
    /// Until when we wait for the recall that we last asked the peer for.
    answer_due: Deadline,
    patience: Patience,
    /// Every descriptor of the socket has been closed behind our back.
    is_closed: bool,
    /// A seccomp filter may forbid the calls by which we would check that.
    is_sandboxed: bool,
    /// When we last took the count of read bytes from the kernel.
    recounted_at: Ticks,
    /// Whether the last `advance` has found input that the kernel does not have.
    has_input: bool,
    nagle: Nagle,
    /// `SO_RCVTIMEO`, which every blocking read needs.
    receive_timeout: Option<Duration>,
    /// `SO_RCVLOWAT`. A writer recalls before it writes to the kernel, so the unread bytes are either all in the ring or
    /// all in the kernel. Whichever has them compares them with the mark.
    low_water_mark: usize,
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
    pub fn new(cx: &Context, segment: Arc<Segment>, peer: Option<Arc<PeerProcess>>, bet: Option<Bet>) -> Self {
        let [sent, received] = cx.kernel.on_earlier_lanes();
        Self {
            lane: Lane::new(segment.clone()),
            recaller: Arc::new(Recaller::new(segment, cx.fd(), cx.kernel.is_connector())),
            user: ProcessMark::current().unwrap_or(ProcessMark::never()),
            peer,
            was_bell_refused: false,
            naps: Naps::default(),
            room_waits: RoomWaits::default(),
            stalled_at: None,
            last_backlog: 0,
            bet,
            calls: 0,
            first_edge: (sent + received) << u32::BITS,
            checks: SendChecks::new(Ticks::now()),
            recall_pause: RecallPause::default(),
            was_recall_refused: false,
            is_overtaken: false,
            answer_due: Deadline::after(Some(Duration::ZERO)),
            patience: Patience::default(),
            is_closed: false,
            is_sandboxed: false,
            recounted_at: Ticks::ZERO,
            has_input: false,
            nagle: Nagle::default(),
            receive_timeout: None,
            low_water_mark: 1,
            receive_policy: SpinPolicy::NEW,
            send_policy: SpinPolicy::NEW,
            sent,
            received,
            caught_up_at: Ticks::ZERO,
            read_confirmed: Default::default(),
            poll_confirmed: Ticks::ZERO,
            must_confirm_poll: false,
        }
    }

    /// Whether this process has got the socket by a fork, and has not used it since.
    #[inline(always)]
    pub fn is_passive(&self) -> bool {
        !self.user.is_current()
    }

    /// Reads the peer's status, which must come before every check of the ring. Returns whether both ends follow
    /// the protocol, and this process owns its end and is not switched off.
    #[inline(always)]
    pub fn refresh(&mut self) -> bool {
        self.lane.refresh() && !self.is_passive() && !published::is_switched_off()
    }

    fn read_timeout(&mut self, fd: Fd) {
        self.receive_timeout = sockopt::socket_timeout(fd, Timeout::Recv).ok().flatten();
    }

    /// Publishes our processor, and returns whether the peer was last seen on another.
    #[inline]
    fn runs_apart(&mut self) -> bool {
        self.lane.runs_apart(thread::current_cpu())
    }

    /// Called while other processes hold the socket, and once more when the last has gone.
    pub fn catch_up_with_holders(&mut self) {
        // One of them may have written where we cannot see it.
        self.checks.check_next_send();
    }

    /// A vfork child may have put another file at the number.
    pub fn is_at(&self, fd: Fd) -> bool {
        self.is_sandboxed || process::owns_memory() || self.recaller.is_at(fd)
    }

    pub fn has_unread(&mut self) -> bool {
        self.lane.refresh();
        self.lane.unread().len() != 0
    }

    /// Lets the peer write to the ring, if every reader is sure to check it before sleeping.
    #[inline(always)]
    pub fn open(&mut self, cx: &mut Context) {
        if !self.lane.is_open() && self.lane.is_active() {
            self.open_if_safe(cx);
        }
    }

    #[inline]
    fn has_bell(&self) -> bool {
        self.peer.is_some() && !self.was_bell_refused && self.lane.can_peer_ring()
    }

    /// Whether the ring must stay closed, because it might fill before the reader hears of it.
    fn is_mark_too_high(&self) -> bool {
        self.low_water_mark > shm::RING_BYTES as usize / 4
    }

    fn open_if_safe(&mut self, cx: &mut Context) {
        // A thread that is asleep in the kernel would not notice bytes in the ring.
        let may_miss_bytes = cx.kernel.received().has_call_under_way() || cx.watchers.must_input_pass_kernel();
        if may_miss_bytes || self.is_mark_too_high() || cx.holders.is_departing() || !cx.recount(Direction::Receive) {
            return;
        }
        if self.nagle.admits_ring_replies(cx.fd(), cx.kernel.received().bytes() + self.received)
            && cx.watchers.admit_silent_input(self.has_bell())
            && self.acknowledge_kernel_reads(cx)
        {
            self.lane.open();
            self.naps.note_opening();
        }
    }

    /// Tells the peer how much we have read from the kernel. Fails if that is more than it says it has written.
    fn acknowledge_kernel_reads(&mut self, cx: &mut Context) -> bool {
        if self.lane.kernel_status(cx.kernel.received().bytes()) == KernelStatus::Bytes {
            self.recount_reads(cx);
        }
        let adds_up = self.lane.acknowledge_kernel(cx.kernel.received().bytes());
        if !adds_up {
            cx.demote(Reason::UnseenIo);
        }
        adds_up
    }

    /// The peer has written more than we have read. Code outside our hooks may have read the difference, and the peer
    /// would then wait for ever to use the ring again.
    fn recount_reads(&mut self, cx: &mut Context) {
        let now = Ticks::now();
        if now.since(self.recounted_at) >= MILLISECOND {
            let fd = cx.fd();
            self.recounted_at = now;
            cx.kernel.count(Direction::Receive).correct(|| tcp::bytes_read(fd));
        }
    }

    fn announce_kernel_writes(&mut self, common: &Common) {
        self.lane.announce_kernel(common.kernel.sent().bytes(), common.may_be_writing());
    }

    pub fn begin_kernel_call(&mut self, cx: &mut Context, call: &mut KernelCall) {
        if call.op == KernelOp::Send {
            self.checks.note_kernel_write();
            self.announce_kernel_writes(cx);
        } else if cx.preferences.blocks(0) {
            cx.watchers.count_sleep();
            call.began = Some(Ticks::now());
        }
    }

    pub fn end_kernel_call(&mut self, cx: &mut Context, call: &KernelCall) {
        self.runs_apart();
        if let Some(began) = call.began {
            self.receive_policy.count_events(1);
            self.receive_policy.slept(began);
        }
        if call.op == KernelOp::Send {
            if self.lane.is_attached() {
                cx.recount(Direction::Send);
            }
            self.announce_kernel_writes(cx);
            self.post_kernel_write();
            spin::note_peer_woken();
            if self.nagle.count_write(cx.kernel.received().bytes() + self.received, self.sent) {
                self.lane.close();
                if !self.has_unread() {
                    self.nagle.resume(cx.fd());
                }
            }
        }
    }

    /// The kernel wakes a waiter that is asleep. One that is busy with other lanes would ask it only later.
    fn post_kernel_write(&self) {
        if let (Some(peer), Some(address)) = (self.peer.as_ref().filter(|peer| peer.is_ours()), self.lane.armed_bell())
        {
            peer.post(address);
        }
    }

    /// The value for a `getsockopt`, where the kernel's is not the program's.
    pub fn option(&self, level: c_int, name: c_int) -> Option<c_int> {
        ((level, name) == (IPPROTO_TCP, TCP_NODELAY) && self.lane.segment().is_nodelay_forced()).then_some(0)
    }

    #[cfg(all(test, not(loom)))]
    pub fn leave_unwatched(&self) {
        service_thread::unwatch_lane(&*self.recaller);
        self.lane.segment().set_watched(false);
    }

    pub fn report(&self, path: Path) -> RouteReport {
        RouteReport { path, shm: [self.sent, self.received], rdma: [0; 2], publishes_own_path: false }
    }
}

impl Drop for ShmPath {
    fn drop(&mut self) {
        self.bet.take().into_iter().for_each(|bet| bet.settle(self.calls));
        // If the socket was closed in a thread that has descriptors of its own, the service thread can still recall.
        if !(self.lane.segment().has_unsent() && self.recaller.abandon_if_out_of_reach()) {
            service_thread::unwatch_lane(&*self.recaller);
        }
    }
}
