//! Sending beside a lane: through the ring while the reader is awake, and through the kernel otherwise.

use super::ShmPath;
use crate::common::{Common, Context};
use crate::interface::{Direction, Payload, Probe, Step, Write};
use libc::MSG_FASTOPEN;
use runtime::spin::Spin;
use shm::WriteError;
use std::time::Duration;
use sys::buffer::Source;
use sys::clock::{MILLISECOND, Ticks};

/// How long a writer waits in all for a reader that is behind, before it turns to the kernel. The ring may be used only
/// while the kernel's queue is empty, so without any wait a bulk flow that had once spilled would never return to it.
const LONGEST_WAIT: u64 = 3 * MILLISECOND;
/// How long it waits for a reader that does not advance at all.
const LONGEST_STANDSTILL: Duration = Duration::from_millis(1);

impl ShmPath {
    /// Serves a write of one piece that the ring takes whole. `None` means that nothing has moved.
    #[inline(always)]
    pub fn send_at_once(&mut self, common: &Common, source: Source) -> Option<usize> {
        let now = Ticks::now();
        let needs_check = common.holders.is_shared() || self.checks.is_due(now);
        if self.is_passive() || needs_check || !self.lane.write_piece(&source) {
            return None;
        }
        self.checks.note_send(now);
        self.send_policy.served_at_once(1);
        self.sent += source.remaining() as u64;
        common.record.set_shm(Direction::Send, self.sent);
        Some(source.remaining())
    }

    #[inline(always)]
    pub fn try_send(&mut self, cx: &mut Context, write: &mut Write) -> Step {
        let is_for_ring = self.may_use_ring(cx) && write.remaining() != 0 && write.call.flags() & MSG_FASTOPEN == 0;
        while let (Payload::Bytes(source), true) = (write.payload(), is_for_ring) {
            let before = source.done();
            let outcome = self.lane.write(source);
            let (count, now) = (source.done() - before, Ticks::now());
            self.sent += count as u64;
            cx.record.set_shm(Direction::Send, self.sent);
            match outcome {
                Ok(()) => {
                    self.checks.note_send(now);
                    write.call.spin().inspect(|spin| self.send_policy.spin_succeeded(spin, 1));
                    return Step::Moved;
                }
                Err(WriteError::Behind) if self.keeps_waiting(cx, write, now, count != 0) => {}
                Err(WriteError::NoReader | WriteError::Behind) => break,
            }
            self.nagle.suspend(cx.fd());
            // Read before the last check, so that the spin notices any progress that comes after the check.
            let progress = self.lane.segment().reader_progress();
            if self.lane.is_behind(write.remaining()) {
                return Step::Spin(Probe::Room(progress, now));
            }
        }
        self.send_by_kernel(cx, write)
    }

    #[inline(always)]
    fn may_use_ring(&mut self, cx: &mut Context) -> bool {
        let now = Ticks::now();
        // Another holder may write where we cannot see it, and tell this process to go on.
        let needs_check = cx.holders.is_shared() || self.checks.is_due(now);
        let gap = self.checks.note_send(now);
        (!self.lane.is_recalling() || self.recall(cx))
            && self.lane.has_reader()
            && (self.lane.is_watched() || self.watch(cx, now, gap))
            && (!needs_check || self.check_with_kernel(cx, now))
    }

    /// Decides whether the call waits on for the reader, and gives it a spin for that.
    fn keeps_waiting(&mut self, cx: &mut Context, write: &mut Write, now: Ticks, has_moved: bool) -> bool {
        // Only a call that may wait for ever gets new time for each advance. A slow reader could hold any other
        // far beyond the moment at which the kernel would have returned.
        let is_new_wait = has_moved || write.call.spin().is_none();
        let restarts = is_new_wait && write.call.blocks() && cx.timeout(Direction::Send).is_none();
        let has_stood_still = !write.call.has_spin_seen_change() && write.call.spin().is_some_and(Spin::is_over);
        if write.waited(now, restarts) > LONGEST_WAIT || has_stood_still || !write.call.may_spin() {
            write.call.spin().inspect(|_| self.send_policy.spin_failed());
            return false;
        }
        if write.call.spin().is_none() || write.call.has_spin_seen_change() {
            let runs_apart = self.runs_apart();
            let spin = Spin::new((4 * self.send_policy.budget(runs_apart)).min(LONGEST_STANDSTILL));
            if spin.is_over() {
                self.send_policy.spin_skipped();
                return false;
            }
            write.call.start_spin(spin);
        }
        true
    }

    /// Whether a send would go through the ring now.
    pub fn has_reader(&self) -> bool {
        self.lane.has_reader()
    }
}
