//! What the waits need from a socket: its events beyond the kernel's, and a safe way to sleep.

pub use super::path::note_kernel_events;
pub use shm::Snapshot;

use super::Socket;
use super::direct::Direct;
use runtime::gate;
use runtime::spin::time_arming;
use shared::reason::Reason;
use shm::KernelStatus;
use std::os::fd::RawFd;
use std::sync::Arc;
use sys::Fd;
use sys::clock::Ticks;

// poll and epoll give these bits the same values.
pub const INPUT: u32 = (libc::POLLIN | libc::POLLRDNORM) as u32;
pub const OUTPUT: u32 = (libc::POLLOUT | libc::POLLWRNORM) as u32;
pub const ALWAYS: u32 = (libc::POLLERR | libc::POLLHUP) as u32;

/// The kernel's part in a socket's readiness.
#[derive(Clone, Copy, PartialEq)]
pub enum Kernel {
    /// It has nothing to add, unless the peer has died.
    Quiet,
    Ask,
    /// The socket is like any descriptor that is not ours: only the kernel can tell when to ask.
    Unknown,
    /// The kernel socket is a placeholder, whose events mean nothing.
    Replaced,
}

/// What a spin for the socket can watch.
#[derive(Clone, Copy)]
pub enum Spinning {
    Useless,
    OnLane {
        expectation: Snapshot,
        runs_apart: bool,
    },
    /// Only another look at the socket shows a change.
    OnQueue,
}

#[derive(Clone, Copy)]
pub struct Outlook {
    /// Events that the kernel may not know of, limited to those asked for.
    pub events: u32,
    pub kernel: Kernel,
    /// Counters that move with each new input and output event, for edge triggering.
    pub edges: [u64; 2],
    pub spinning: Spinning,
    /// A sleeper must pass the gate.
    pub on_rdma: bool,
}

impl Outlook {
    pub const KERNEL_ONLY: Self =
        Self { events: 0, kernel: Kernel::Unknown, edges: [0; 2], spinning: Spinning::Useless, on_rdma: false };
}

/// How a look at a socket is meant.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// Changes nothing.
    Glance,
    /// The caller is about to spin, so the lane may open.
    Watch,
    /// Like `Watch`, for a caller that leaves it to the socket when to confirm with the kernel.
    Poll(Ticks),
}

pub struct Admission {
    pub is_waited_on: bool,
}

/// An epoll set, as its sockets see it. `entry` is the set's name for the registration.
pub trait Watcher: Send + Sync {
    /// The lane is about to open, and the set must close it before it sleeps. `None` forbids it.
    /// Called with the socket's lock held.
    fn admit(&self, entry: u32) -> Option<Admission>;
    /// Whether the set is itself watched.
    fn is_exposed(&self) -> bool;
    /// The socket has changed without the kernel's knowledge. Called with any lock held.
    fn stir(&self, entry: u32);
    /// A descriptor of the socket is about to close. After the last, the registration is gone.
    fn closing(&self, entry: u32, socket: &Socket, is_last: bool);
    /// Takes the registration out of the kernel, or puts it back for the file now at its number.
    fn set_suspended(&self, entry: u32, socket: &Socket, suspended: bool);
}

#[derive(Clone)]
pub struct Registration {
    pub watcher: Arc<dyn Watcher>,
    pub entry: u32,
    pub fd: Fd,
    pub wants_input: bool,
}

impl Registration {
    fn belongs_to(&self, watcher: &dyn Watcher) -> bool {
        std::ptr::addr_eq(Arc::as_ptr(&self.watcher), watcher)
    }
}

/// What `begin_sleep` did, for `end_sleep` to undo.
#[derive(Clone, Copy)]
pub struct Asleep {
    holds_lane_closed: bool,
    joined_audience: bool,
}

impl Socket {
    #[inline]
    pub fn examine(&self, fd: Fd, interest: u32, purpose: Purpose) -> Outlook {
        if self.notifier.get().is_some()
            && let Some(outlook) = self.examine_rdma(fd, interest)
        {
            return Outlook { events: outlook.events & (interest | ALWAYS), ..outlook };
        }
        if self.segment.get().is_none() {
            return Outlook::KERNEL_ONLY;
        }
        let mut state = self.state.lock();
        let (fd, wants_input) = (state.live(fd), interest & INPUT != 0);
        state.tend(fd);
        if wants_input && !matches!(purpose, Purpose::Glance) {
            state.waits_seen = true;
            state.open_lane(fd);
        }
        let (received, is_troubled) = (state.received.bytes, state.receives_on_tcp || state.deferred_error.is_some());
        let mut events = if state.deferred_error.is_some() { libc::POLLERR as u32 } else { 0 };
        let Some(express) = &mut state.express else { return Outlook::KERNEL_ONLY };
        let lane = &mut express.lane;
        let mut is_quiet = express.in_force && !is_troubled && !lane.has_peer_finished();
        if wants_input {
            is_quiet &= lane.is_open() && lane.kernel_status(received) == KernelStatus::Nothing;
            events |= if lane.has_unread() { INPUT } else { 0 };
        }
        if interest & OUTPUT != 0 {
            let is_writable = express.in_force && lane.is_kernel_drained();
            is_quiet &= is_writable;
            events |= if is_writable { OUTPUT } else { 0 };
        }
        if events != 0 {
            lane.prefetch_for_reply();
        }
        let (edges, expectation) = ([lane.arrivals().into(), 0], lane.snapshot());
        let spinning = match wants_input && events == 0 && lane.is_open() && !lane.has_peer_finished() {
            true => Spinning::OnLane { expectation, runs_apart: express.runs_apart() },
            false => Spinning::Useless,
        };
        if let Purpose::Poll(now) = purpose {
            is_quiet &= !express.must_confirm_poll(now);
        }
        let kernel = if is_quiet { Kernel::Quiet } else { Kernel::Ask };
        Outlook { events: events & (interest | ALWAYS), kernel, edges, spinning, on_rdma: false }
    }

    /// `None` for a socket that has turned out to be the kernel's alone.
    fn examine_rdma(&self, fd: Fd, interest: u32) -> Option<Outlook> {
        if let Some(datagram) = self.datagram() {
            return Some(datagram.outlook(self, fd));
        }
        self.direct(fd)
            .map(Direct::outlook)
            .or_else(|| self.examine_promoted(fd, interest))
            .or_else(|| self.examine_listener(fd))
    }

    #[inline(always)]
    pub fn has_changed(&self, expectation: Snapshot) -> bool {
        self.segment.get().is_none_or(|segment| expectation.is_outdated(segment))
    }

    /// Makes the next look at the socket quicker. `outlook` is from the last.
    #[inline(always)]
    pub fn prefetch(&self, outlook: &Outlook) {
        self.segment.get().inspect(|segment| segment.prefetch(outlook.edges[0] as u32));
    }

    /// Announces a sleeper. Afterwards `arm_and_examine` tells whether it may sleep.
    pub fn begin_sleep(&self, interest: u32) -> Asleep {
        let holds_lane_closed = interest & INPUT != 0;
        let mut state = self.state.lock();
        state.sleeps += 1;
        state.publish_call();
        if holds_lane_closed {
            state.waits_seen = true;
            state.received.calls += 1;
            state.close_lane();
        }
        let joined_audience = self.notifier.get().inspect(|notifier| notifier.audience.join()).is_some();
        Asleep { holds_lane_closed, joined_audience }
    }

    pub fn arm_and_examine(&self, fd: Fd, interest: u32, asleep: Asleep) -> Outlook {
        let look = || {
            self.arm(fd);
            self.examine(fd, interest, Purpose::Glance)
        };
        match self.notifier.get().filter(|_| asleep.joined_audience) {
            Some(notifier) => gate::as_member_of(&notifier.audience, look),
            None => look(),
        }
    }

    pub fn end_sleep(&self, asleep: Asleep, woken_by_gate: bool) {
        if let Some(notifier) = self.notifier.get().filter(|_| asleep.joined_audience) {
            notifier.audience.part();
        }
        let mut state = self.state.lock();
        state.gate_wakeups += u64::from(woken_by_gate && asleep.joined_audience);
        state.publish_counts();
        if asleep.holds_lane_closed {
            state.received.end_call(Some(0));
        }
    }

    /// Makes the next event reach the kernel, or `wake_fd`. For an epoll set, which keeps the lane
    /// from opening again through `Watcher::admit`.
    pub fn park_and_examine(&self, fd: Fd, interest: u32) -> Outlook {
        if interest & INPUT != 0 {
            self.state.lock().close_lane();
        }
        self.arm(fd);
        self.examine(fd, interest, Purpose::Glance)
    }

    /// For a socket in a set that is itself watched. A link's completions, and headers, would make the
    /// set readable with nothing to report.
    pub fn keep_off_rdma(&self, fd: Fd) {
        let Some(promoted) = self.engaged() else { return };
        let mut state = self.state.lock();
        let fd = state.live(fd);
        state.pin(fd, Reason::UnseenWait);
        promoted.await_silence(fd);
    }

    /// The kernel socket's events. Another file may have taken `fd`, which is then not asked.
    pub fn kernel_events(&self, fd: Fd, interest: u32) -> u32 {
        let state = self.state.lock();
        sys::kernel::events_now(state.live(fd), interest & 0xffff) & !(libc::POLLNVAL as u32)
    }

    pub fn has_descriptor(&self, fd: Fd) -> bool {
        self.state.lock().fds.contains(&fd)
    }

    /// Counts a sleep of an epoll set that was watching the socket.
    pub fn count_sleep(&self) {
        let mut state = self.state.lock();
        state.sleeps += 1;
        state.publish_call();
    }

    fn arm(&self, fd: Fd) {
        if let Some(direct) = self.direct(fd) {
            time_arming(|| direct.arm());
        } else if let Some(datagram) = self.datagram() {
            time_arming(|| datagram.arm(self, fd));
        } else if let Some(promoted) = self.engaged() {
            time_arming(|| promoted.arm());
        }
    }

    /// What to sleep on when the kernel socket is replaced.
    pub fn wake_fd(&self) -> Option<RawFd> {
        if let Some(datagram) = self.datagram() {
            return datagram.wake_fd();
        }
        self.promoted.get().map_or_else(|| self.direct.get()?.wake_fd(), |promoted| promoted.wake_fd())
    }

    /// Whether the socket is on the lane, with no other process to see its epoll registrations.
    pub fn is_on_lane(&self) -> bool {
        self.segment.get().is_some() && self.state.lock().express.as_ref().is_some_and(|express| express.in_force)
    }

    /// Warns the other holders that a set which they have too is about to change.
    pub fn note_shared_set_edit(&self) {
        self.state.lock().share.iter().for_each(|share| share.note_epoll_edit());
    }

    pub fn has_other_holders(&self) -> bool {
        self.state.lock().share.as_ref().is_some_and(|share| share.has_other_holders())
    }

    pub fn is_relayed(&self) -> bool {
        self.state.lock().relayed
    }

    pub fn has_sought_rdma(&self) -> bool {
        self.promoted.get().is_some()
    }

    /// Whether another process has changed a registration of the socket in a set that was forked.
    pub fn has_foreign_epoll_edit(&self) -> bool {
        let state = self.state.lock();
        state.had_foreign_epoll_edit || state.share.as_ref().is_some_and(|share| share.has_foreign_epoll_edit())
    }

    /// Whether its TCP stream may hold headers of a promotion.
    pub fn is_engaged(&self) -> bool {
        self.engaged().is_some()
    }

    pub fn entry_in(&self, watcher: &dyn Watcher, fd: Fd) -> Option<u32> {
        let state = self.state.lock();
        state.registrations.iter().find(|known| known.fd == fd && known.belongs_to(watcher)).map(|known| known.entry)
    }

    pub fn register(&self, registration: Registration) {
        self.change_registrations(|registrations| registrations.push(registration));
    }

    pub fn unregister(&self, watcher: &dyn Watcher, entry: u32) {
        self.change_registrations(|all| all.retain(|known| !(known.entry == entry && known.belongs_to(watcher))));
    }

    pub fn set_wants_input(&self, watcher: &dyn Watcher, entry: u32, wants_input: bool) {
        for known in &mut self.state.lock().registrations {
            if known.entry == entry && known.belongs_to(watcher) {
                known.wants_input = wants_input;
            }
        }
    }

    fn change_registrations(&self, change: impl FnOnce(&mut smallvec::SmallVec<[Registration; 1]>)) {
        let mut state = self.state.lock();
        change(&mut state.registrations);
        if let Some(notifier) = self.notifier.get() {
            notifier.follow(&state.registrations);
        }
    }
}
