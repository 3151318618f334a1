//! Sending beside a lane: through the ring while the reader has it open and keeps up, and through the kernel otherwise.

use super::ShmPath;
use crate::common::{Common, Context};
use crate::interface::{Direction, Payload, Probe, Step, Write};
use crate::routes::recall::{LONGEST_WAIT_FOR_READER, in_ticks};
use libc::MSG_FASTOPEN;
use runtime::spin::{self, Spin};
use shm::{KernelStatus, WriteError};
use std::time::Duration;
use sys::buffer::Source;
use sys::clock::Ticks;

/// A writer does not nap for fewer bytes in the kernel. Their reader catches up by itself, as the kernel slows the writer.
const LARGE_BACKLOG: u64 = 64 * 1024;

impl ShmPath {
    /// Serves a write of one piece that the ring takes whole. `None` means that nothing has moved.
    #[inline(always)]
    pub fn send_at_once(&mut self, common: &Common, source: Source) -> Option<usize> {
        let now = Ticks::now();
        let needs_check = common.holders.has_company() || self.checks.is_due(now);
        if self.is_passive() || needs_check || !self.lane.write_piece(&source) {
            return None;
        }
        self.checks.note_send(now);
        self.send_policy.served_by_lane();
        (self.sent, self.calls) = (self.sent + source.remaining() as u64, self.calls + 1);
        common.record.set_shm(Direction::Send, self.sent);
        if self.lane.owes_wake_up() {
            self.wake_reader(common);
        }
        Some(source.remaining())
    }

    #[inline(always)]
    pub fn try_send(&mut self, cx: &mut Context, write: &mut Write) -> Step {
        if write.call.has_napped() {
            self.room_waits.note_nap_ended(Ticks::now(), self.lane.has_reader_caught_up());
        }
        let is_for_ring = self.may_use_ring(cx) && write.remaining() != 0 && write.call.flags() & MSG_FASTOPEN == 0;
        while let (Payload::Bytes(source), true) = (write.payload(), is_for_ring) {
            let before = source.done();
            let outcome = self.lane.write(source);
            let (count, now) = (source.done() - before, Ticks::now());
            self.sent += count as u64;
            cx.record.set_shm(Direction::Send, self.sent);
            if self.lane.owes_wake_up() {
                self.wake_reader(cx);
            }
            match outcome {
                Ok(()) if write.remaining() != 0 => {}
                Ok(()) => {
                    self.calls += 1;
                    self.checks.note_send(now);
                    write.call.spin().inspect(|spin| self.send_policy.spin_succeeded(spin, 1));
                    return Step::Moved;
                }
                Err(WriteError::Behind) => match self.wait_for_reader(cx, write, now, count != 0) {
                    Some(Step::Moved) => {}
                    Some(step) => return step,
                    None => break,
                },
                Err(WriteError::NoReader) => break,
            }
        }
        self.send_by_kernel(cx, write)
    }

    #[inline(always)]
    fn may_use_ring(&mut self, cx: &mut Context) -> bool {
        let now = Ticks::now();
        // Another holder may write where we cannot see it, and tell this process to go on.
        let needs_check = cx.holders.has_company() || self.checks.is_due(now);
        let gap = self.checks.note_send(now);
        (!self.lane.is_recalling() || self.recall(cx))
            && self.lane.has_reader()
            && !cx.holders.has_outsiders()
            && (self.lane.is_watched() || self.watch(cx, now, gap))
            && (!needs_check || self.check_with_kernel(cx, now))
    }

    /// How the call waits for a reader that is behind. `Step::Moved` if that has just caught up, and `None` if the call
    /// must turn to the kernel.
    #[inline(never)]
    fn wait_for_reader(&mut self, cx: &mut Context, write: &mut Write, now: Ticks, has_moved: bool) -> Option<Step> {
        // Read before the last check, so that a spin notices any progress that comes after the check.
        let (progress, is_first) = (self.lane.segment().reader_progress(), write.call.spin().is_none());
        if is_first && (self.stalled_at == Some(progress) || !self.send_policy.is_willing()) {
            self.send_policy.spin_skipped();
            return None;
        }
        // The caller may be the one who is to read that. Holding it would stall a relay, or leave each end waiting for the other.
        if self.has_input_waiting(cx) {
            return None;
        }
        // Only a call that may wait for ever gets new time for each advance. A slow reader could hold any other
        // far beyond the moment at which the kernel would have returned.
        let backlog = self.lane.kernel_backlog();
        let has_advanced = has_moved || is_first || self.last_backlog.saturating_sub(backlog) >= LARGE_BACKLOG;
        if has_advanced {
            self.last_backlog = backlog;
        }
        let restarts = has_advanced && write.call.blocks() && cx.timeout(Direction::Send).is_none();
        let time_left = in_ticks(LONGEST_WAIT_FOR_READER).saturating_sub(write.waited(now, restarts));
        let can_nap = self.lane.was_kernel_drained() || backlog >= LARGE_BACKLOG;
        if is_first || write.call.has_spin_seen_change() || (has_moved && write.call.has_napped()) {
            let budget = match self.lane.was_kernel_drained() {
                true => spin::budget_for_room(self.room_waits.does_spin_pay(now)),
                false => self.send_policy.budget(),
            };
            write.call.start_spin(Spin::on_idle_core(budget, self.runs_apart()));
        }
        let can_spin = write.call.spin().is_some_and(|spin| !spin.is_over());
        if time_left == 0 || !write.call.may_spin() || !(can_spin || can_nap) {
            if let Some(spin) = write.call.spin().filter(|spin| can_nap || spin.has_begun()) {
                self.stalled_at = Some(progress);
                self.send_policy.spin_failed(spin);
            }
            return None;
        }
        self.nagle.suspend(cx.fd());
        self.room_waits.note_nap(!can_spin && self.lane.was_kernel_drained());
        let step = match can_spin {
            true => self.lane.is_behind(write.remaining()).then_some(Step::Spin(Probe::Room(progress, now))),
            false => self
                .lane
                .prepare_nap_for_room(write.remaining())
                .map(|nap| Step::Nap(nap, Duration::from_nanos(time_left))),
        };
        step.or(Some(Step::Moved))
    }

    fn has_input_waiting(&mut self, cx: &Context) -> bool {
        self.has_unread() || self.lane.kernel_status(cx.kernel.received().bytes()) == KernelStatus::Bytes
    }

    /// Whether a send would go through the ring now.
    pub fn has_reader(&self) -> bool {
        self.lane.has_reader()
    }
}
