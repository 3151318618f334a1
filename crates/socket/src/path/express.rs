//! What a connection has only once it has a lane.

use super::nagle::Nagle;
use runtime::spin::SpinPolicy;
use runtime::thread;
use rustix::net::sockopt::{self, Timeout};
use shm::{Lane, Segment};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use sys::Fd;
use sys::clock::{MILLISECOND, Ticks};

/// Moves whenever the kernel has reported events to a wait that included a lane. The program then
/// expects its next read to find what the kernel had, even if the peer announced nothing.
static KERNEL_EVENTS: AtomicU32 = AtomicU32::new(0);

pub fn note_kernel_events() {
    KERNEL_EVENTS.fetch_add(1, Relaxed);
}

pub struct Express {
    pub lane: Lane,
    /// Both ends were using the lane at the last look.
    pub in_force: bool,
    pub nagle: Nagle,
    pub receive_timeout: Option<Duration>,
    pub receive_habit: SpinPolicy,
    pub send_habit: SpinPolicy,
    pub sent: u64,
    pub received: u64,
    /// When a blocking read last looked for more of a stream.
    pub caught_up: Ticks,
    read_confirmed: (Ticks, u32),
    poll_confirmed: Ticks,
}

impl Express {
    pub fn new(segment: Arc<Segment>) -> Self {
        Self {
            lane: Lane::new(segment),
            in_force: false,
            nagle: Nagle::default(),
            receive_timeout: None,
            receive_habit: SpinPolicy::NEW,
            send_habit: SpinPolicy::NEW,
            sent: 0,
            received: 0,
            caught_up: Ticks::ZERO,
            read_confirmed: Default::default(),
            poll_confirmed: Ticks::default(),
        }
    }

    pub(super) fn arrive(&mut self, fd: Fd, kernel_sent: u64, writing: bool) {
        self.nagle.take_over(fd);
        self.read_timeout(fd);
        self.runs_apart();
        self.lane.attach(kernel_sent, writing);
        self.lane.refresh();
    }

    pub fn read_timeout(&mut self, fd: Fd) {
        self.receive_timeout = sockopt::socket_timeout(fd, Timeout::Recv).ok().flatten();
    }

    #[inline]
    pub fn runs_apart(&mut self) -> bool {
        self.lane.runs_apart(thread::current_cpu())
    }

    /// Whether a read that finds nothing must ask the kernel, which alone knows of a peer's death.
    pub fn must_confirm_read(&mut self) -> bool {
        let (now, events) = (Ticks::now(), KERNEL_EVENTS.load(Relaxed));
        let is_due = events != self.read_confirmed.1 || now.since(self.read_confirmed.0) >= MILLISECOND;
        if is_due {
            self.read_confirmed = (now, events);
        }
        is_due
    }

    /// The same for a poll.
    pub fn must_confirm_poll(&mut self, now: Ticks) -> bool {
        let is_due = now.since(self.poll_confirmed) >= MILLISECOND;
        if is_due {
            self.poll_confirmed = now;
        }
        is_due
    }
}
