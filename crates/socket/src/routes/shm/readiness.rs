//! What the waits see of a lane.

use super::ShmPath;
use crate::common::{Common, Context};
use crate::interface::{INPUT, KernelRole, OUTPUT, Purpose, Readiness, SpinTarget};
use shared::reason::Reason;
use shm::{KernelStatus, Recalled};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use sys::clock::{MILLISECOND, Ticks};
use sys::tcp;

static KERNEL_EVENTS: AtomicU32 = AtomicU32::new(0);

/// Called when a wait has passed on events from the kernel. The program then expects its next read to find what the
/// kernel had, such as the FIN of a killed peer, so that read must ask the kernel even if the peer announced nothing.
pub fn note_kernel_events() {
    KERNEL_EVENTS.fetch_add(1, Relaxed);
}

impl ShmPath {
    /// Whether a read that finds nothing must ask the kernel, which alone knows of a peer's death.
    pub(super) fn must_confirm_read(&mut self) -> bool {
        let (now, events) = (Ticks::now(), KERNEL_EVENTS.load(Relaxed));
        let is_due = events != self.read_confirmed.1 || now.since(self.read_confirmed.0) >= MILLISECOND;
        if is_due {
            self.read_confirmed = (now, events);
        }
        is_due
    }

    /// The kernel has reported input, the end of it, or an error. If the peer has announced none of these, it has died or
    /// written past its hooks, and later waits must not take its silence for the kernel's.
    #[inline(never)]
    fn explain_kernel_input(&mut self, cx: &mut Context) {
        self.notice_dead_peer(cx);
        self.notice_unseen_write(cx);
        let is_silent = self.lane.kernel_status(cx.kernel.received().bytes()) == KernelStatus::Nothing;
        if self.lane.is_active() && is_silent && !cx.watchers.must_input_pass_kernel() && !tcp::is_receiving(cx.fd()) {
            cx.demote(Reason::Closing);
        }
    }

    /// Reads from shared memory all that `readiness` reports.
    #[inline(always)]
    pub fn advance(&mut self, cx: &mut Context, interest: u32, purpose: Purpose) {
        if matches!(purpose, Purpose::KernelEvent(events) if events & !OUTPUT != 0) {
            self.explain_kernel_input(cx);
        }
        if interest & OUTPUT != 0 {
            self.lane.is_kernel_drained();
        }
        if interest & INPUT != 0 {
            if matches!(purpose, Purpose::Spin | Purpose::Poll(_)) {
                cx.watchers.note_wait(true);
                self.open(cx);
            }
            let unread = self.lane.show_unread();
            let (mark, read) = (self.low_water_mark, cx.kernel.received().bytes());
            let is_enough = |recalled: Recalled| {
                mark == 1 || recalled.shown_end >= recalled.start.max(read).saturating_add(mark as u64)
            };
            self.has_input = unread.len() >= mark || self.in_flight(cx, unread).is_some_and(is_enough);
            if !self.has_input && self.lane.is_open() {
                self.runs_apart();
            }
        }
        self.must_confirm_poll = false;
        if let Purpose::Poll(now) = purpose
            && now.since(self.poll_confirmed) >= MILLISECOND
        {
            (self.poll_confirmed, self.must_confirm_poll) = (now, true);
        }
    }

    #[inline(always)]
    pub fn readiness(&self, common: &Common, interest: u32) -> Readiness {
        let (lane, has_error) = (&self.lane, common.kernel.has_deferred_error());
        let (mut events, mut spin_target) = (0, SpinTarget::Nothing);
        let mut is_quiet = lane.is_active()
            && !(has_error || self.must_confirm_poll || lane.has_peer_finished())
            && !common.watchers.must_input_pass_kernel();
        if interest & OUTPUT != 0 {
            // With bytes still in the kernel, only the kernel knows whether it has room for more.
            let is_writable = lane.is_active() && lane.was_kernel_drained();
            is_quiet &= is_writable;
            events |= if is_writable { OUTPUT } else { 0 };
        }
        if interest & INPUT != 0 {
            is_quiet &= lane.is_open() && lane.kernel_status(common.kernel.received().bytes()) == KernelStatus::Nothing;
            events |= if self.has_input { INPUT } else { 0 };
            if !self.has_input && !has_error && lane.is_open() && !lane.has_peer_finished() {
                let (snapshot, runs_apart) = (lane.snapshot(), lane.ran_apart());
                spin_target = SpinTarget::Memory { snapshot, runs_apart, has_bell: self.has_bell() };
            }
        }
        let kernel = if is_quiet { KernelRole::Quiet } else { KernelRole::Ask };
        Readiness {
            events,
            kernel,
            edges: [self.first_edge | u64::from(lane.arrivals()), 0],
            spin_target,
            needs_gate: false,
        }
    }
}
