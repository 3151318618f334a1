//! Receiving beside a lane: from the ring while it has bytes, and from the kernel otherwise.

use super::ShmPath;
use crate::common::{Common, Context};
use crate::interface::{Direction, Probe, Read, Step};
use crate::routes::recall::is_every_call_checked;
use libc::{MSG_PEEK, MSG_TRUNC, POLLIN, c_int};
use runtime::spin::{Spin, fall_behind};
use shared::reason::Reason;
use shm::{Corrupt, KernelStatus};
use sys::buffer::Sink;
use sys::{Errno, Result, kernel, tcp};

/// A reader of a one-way stream that finds fewer bytes lets the writer get ahead first.
const STREAM_BATCH: usize = 4096;

/// How one pass over the ring and the kernel socket has ended.
enum Pass {
    /// The sink has all that there is. More may come through the ring.
    Drained,
    /// Whatever comes next comes through the kernel.
    KernelIsNext,
    /// The kernel has reported the end of the stream or an error, or the ring is corrupt.
    Ended(Result<usize>),
}

impl ShmPath {
    /// Serves a plain read that finds bytes in the ring. `None` means that nothing has moved.
    #[inline(always)]
    pub fn receive_at_once(&mut self, common: &Common, mut sink: Sink, flags: c_int) -> Option<usize> {
        if self.is_passive() || is_every_call_checked() || sink.remaining() == 0 {
            return None;
        }
        let lane = &mut self.lane;
        let mut unread = lane.known_unread();
        if unread.len() < sink.remaining() {
            let must_fall_behind = unread.len() == 0 && lane.is_reading_a_stream() && common.preferences.blocks(flags);
            if must_fall_behind
                || self.low_water_mark != 1
                || !(lane.refresh() && lane.is_open())
                || lane.kernel_status(common.kernel.received().bytes()) != KernelStatus::Nothing
            {
                return None;
            }
            unread = lane.known_unread();
        }
        let done = lane.read_piece(unread, &mut sink).then(|| sink.done())?;
        (self.received, self.calls) = (self.received + done as u64, self.calls + 1);
        self.receive_policy.served_by_lane();
        self.receive_policy.count_events(1);
        common.record.set_shm(Direction::Receive, self.received);
        Some(done)
    }

    #[inline(always)]
    pub fn try_recv(&mut self, cx: &mut Context, read: &mut Read) -> Step {
        if (is_every_call_checked() || !self.lane.is_active()) && self.is_other_file(cx) {
            return Step::UseKernel;
        }
        if read.is_peek() && read.wants_all() {
            return self.peek_all(cx, read);
        }
        if self.low_water_mark != 1
            && read.call.blocks()
            && let Some(step) = self.await_low_water_mark(cx, read)
        {
            return step;
        }
        if !read.call.may_spin() {
            read.call.spin().inspect(|spin| self.receive_policy.deduct_spin_time(spin));
            return self.leave_to_kernel(cx, read);
        }
        let before = read.done();
        match self.take_what_is_there(cx, read) {
            Pass::Ended(last) => match self.judge_end_of_input(cx, last) {
                Some(last) => last.map_or_else(Step::Failed, |_| Step::Ended),
                None => Step::Moved,
            },
            _ if read.is_complete() => {
                self.calls += 1;
                self.receive_policy.count_events(1);
                match read.call.spin() {
                    _ if read.call.has_napped() => self.receive_policy.slept(self.naps.began()),
                    Some(spin) => self.receive_policy.spin_succeeded(spin, 1),
                    None if self.lane.is_open() => self.receive_policy.served_by_lane(),
                    None => {}
                }
                Step::Moved
            }
            // A spin would not notice bytes that are in its snapshot already.
            Pass::Drained if read.call.blocks() && self.lane.known_unread().len() != 0 => Step::Moved,
            Pass::Drained if !read.call.blocks() => Step::WouldBlock,
            Pass::Drained if self.keeps_spinning(read, before) => Step::Spin(Probe::Input(self.lane.snapshot())),
            Pass::Drained if self.expects_ring(cx) && self.may_nap(cx) => {
                self.prepare_nap(cx).map_or(Step::Moved, |(nap, limit)| Step::Nap(nap, limit))
            }
            Pass::Drained | Pass::KernelIsNext => self.leave_to_kernel(cx, read),
        }
    }

    fn expects_ring(&self, cx: &Context) -> bool {
        self.lane.kernel_status(cx.kernel.received().bytes()) == KernelStatus::Nothing
    }

    /// Whether the ring has bytes that must not be read, because the socket was closed behind our back and another file
    /// has its number.
    #[cold]
    fn is_other_file(&mut self, cx: &mut Context) -> bool {
        let is_other = !self.is_sandboxed && self.has_unread() && !self.recaller.is_at(cx.fd());
        if is_other {
            cx.demote(Reason::UnseenIo);
        }
        is_other
    }

    /// A peek that waits for all cannot take a part from the ring and wait in the kernel for the rest. So unless the ring
    /// has it all, the peer is asked to move everything into the kernel.
    #[cold]
    fn peek_all(&mut self, cx: &mut Context, read: &mut Read) -> Step {
        self.lane.close();
        let (flags, is_stranded, mut outcome) = (read.call.flags(), self.has_stranded_bytes(cx), Ok(()));
        let is_served = read.sink().keep_if(|sink| {
            outcome = self.take_from_ring(cx, sink, flags);
            sink.remaining() == 0 || (is_stranded && sink.done() != 0)
        });
        match outcome {
            Err(error) => Step::Failed(error),
            Ok(()) if is_served => Step::Ended,
            Ok(()) => {
                self.ask_for_recall();
                Step::UseKernel
            }
        }
    }

    /// Holds a blocking read back until the ring has as much as it waits for. `None` lets it go on.
    ///
    /// Linux wakes a reader only when the bytes that it has not taken yet reach the mark. So this takes none, and it never
    /// naps: bytes that came during a nap would be there for the kernel's call to take as it begins.
    #[cold]
    fn await_low_water_mark(&mut self, cx: &mut Context, read: &mut Read) -> Option<Step> {
        let room = read.sink().remaining();
        let wanted = if read.wants_all() { room } else { room.min(self.low_water_mark) };
        self.open(cx);
        self.lane.refresh();
        if read.done() != 0 || self.lane.show_unread().len() >= wanted {
            return None;
        }
        if self.lane.is_open() && self.expects_ring(cx) && read.call.may_spin() && self.keeps_spinning(read, 0) {
            return Some(Step::Spin(Probe::Input(self.lane.snapshot())));
        }
        self.lane.close();
        if self.lane.show_unread().len() >= wanted {
            return None;
        }
        self.ask_for_recall();
        self.await_recall(cx);
        if !self.has_unread() {
            return Some(Step::UseKernel);
        }
        // The peer has not answered, and the kernel's bytes will follow the ring's. Linux too takes what is there before it
        // waits. A peek takes nothing, so it must count on the answer, unless a timeout could end it empty-handed.
        if !tcp::is_receiving(cx.fd()) {
            return None;
        }
        if read.is_peek() {
            return (self.receive_timeout.is_none() && !self.has_stranded_bytes(cx)).then_some(Step::UseKernel);
        }
        let flags = read.call.flags();
        Some(match self.take_from_kernel(cx, read.sink(), flags) {
            Some(Pass::Ended(Err(error))) => Step::Failed(error),
            _ if read.done() >= wanted => Step::Moved,
            _ => Step::UseKernel,
        })
    }

    /// Starts or renews the call's spin, and returns whether it has time left.
    #[inline(always)]
    fn keeps_spinning(&mut self, read: &mut Read, done_before: usize) -> bool {
        // The kernel's timer starts only after the spin. So with a timeout there is one spin, and it is short.
        if read.call.spin().is_none() || (read.done() != done_before && self.receive_timeout.is_none()) {
            let budget = self.receive_policy.budget();
            let budget = self.receive_timeout.map_or(budget, |timeout| budget.min(timeout / 16));
            read.call.start_spin(Spin::on_idle_core(budget, self.runs_apart()));
        }
        let used_up = read.call.spin().filter(|spin| spin.is_over());
        if let Some(spin) = used_up.filter(|spin| spin.has_begun() && !read.call.has_napped()) {
            self.receive_policy.spin_failed(spin);
        }
        used_up.is_none()
    }

    /// Closes the ring, so that the peer's next write wakes a reader in the kernel, and takes what came just before.
    fn leave_to_kernel(&mut self, cx: &mut Context, read: &mut Read) -> Step {
        self.lane.close();
        let flags = read.call.flags();
        match self.take_from_ring(cx, read.sink(), flags) {
            Err(error) => Step::Failed(error),
            Ok(()) if read.is_complete() => {
                self.open(cx);
                Step::Moved
            }
            Ok(()) => Step::UseKernel,
        }
    }

    #[inline(always)]
    fn take_what_is_there(&mut self, cx: &mut Context, read: &mut Read) -> Pass {
        // A short spin ends in a kernel call anyway, which will notice a dead peer.
        let may_confirm = !read.call.blocks() || read.call.spin().is_some_and(Spin::is_long);
        let is_new_wait = read.call.blocks() && read.call.spin().is_none();
        if is_new_wait && self.is_chasing_a_stream() && self.lane.known_unread().len() < STREAM_BATCH {
            self.caught_up_at = fall_behind(self.caught_up_at);
            self.lane.refresh();
        }
        let (fd, flags, sink) = (cx.fd(), read.call.flags(), read.sink());
        self.open(cx);
        if let Err(error) = self.take_from_ring(cx, sink, flags) {
            return Pass::Ended(Err(error));
        }
        if has_enough(sink, flags) {
            return Pass::Drained;
        }
        // A call that has bytes already must leave an error in the kernel for the next call. But it must take the
        // kernel's bytes, because a short read tells an edge-triggered reader that nothing is left.
        let has_nothing = sink.done() == 0;
        let is_readable = || kernel::events_now(fd, POLLIN as u32) != 0;
        let has_more_before_mark = || tcp::unread(fd) != 0 && !tcp::is_at_mark(fd);
        let (asks_kernel, otherwise) = match self.lane.kernel_status(cx.kernel.received().bytes()) {
            _ if cx.kernel.has_deferred_error() => (tcp::unread(fd) != 0, Pass::KernelIsNext),
            _ if !self.lane.is_open() => (!has_nothing && has_more_before_mark(), Pass::KernelIsNext),
            KernelStatus::Nothing => {
                (has_nothing && may_confirm && self.must_confirm_read() && is_readable(), Pass::Drained)
            }
            // The peer is inside a kernel write and we will not spin, so the next step is a kernel read in any case.
            KernelStatus::WriteInProgress if has_nothing && self.would_not_spin() => (false, Pass::KernelIsNext),
            KernelStatus::WriteInProgress => {
                (if has_nothing { is_readable() } else { has_more_before_mark() }, Pass::Drained)
            }
            KernelStatus::Bytes => (has_nothing || !tcp::is_at_mark(fd), Pass::KernelIsNext),
            KernelStatus::Finished => (has_nothing, Pass::KernelIsNext),
        };
        if asks_kernel { self.take_from_kernel(cx, sink, flags).unwrap_or(otherwise) } else { otherwise }
    }

    /// Whether the writer is filling the ring on another core right now.
    #[inline(always)]
    fn is_chasing_a_stream(&mut self) -> bool {
        self.lane.is_reading_a_stream() && !self.would_not_spin()
    }

    fn would_not_spin(&mut self) -> bool {
        !self.runs_apart() || self.receive_policy.budget().is_zero()
    }

    /// `None` if the kernel has nothing after all.
    fn take_from_kernel(&mut self, cx: &mut Context, sink: &mut Sink, flags: c_int) -> Option<Pass> {
        // The ring may have grown just before a write that bypassed the peer's hooks, or before the peer's death.
        self.lane.refresh();
        if let Err(error) = self.take_from_ring(cx, sink, flags) {
            return Some(Pass::Ended(Err(error)));
        }
        if has_enough(sink, flags) {
            return Some(Pass::Drained);
        }
        Some(match kernel::receive_now(cx.fd(), sink, flags & (MSG_PEEK | MSG_TRUNC)) {
            Err(Errno::AGAIN) => return None,
            last @ (Ok(0) | Err(_)) => Pass::Ended(last),
            Ok(_) if flags & MSG_PEEK != 0 => Pass::Drained,
            Ok(count) => {
                cx.kernel.count(Direction::Receive).add(count);
                cx.publish_counts();
                if !self.lane.is_open() {
                    return Some(Pass::KernelIsNext);
                }
                self.acknowledge_kernel_reads(cx);
                Pass::Drained
            }
        })
    }

    /// Fills `sink` with the bytes that the kernel socket does not have: those in the ring, or on their way after a recall.
    #[inline(always)]
    fn take_from_ring(&mut self, cx: &mut Context, sink: &mut Sink, flags: c_int) -> Result<()> {
        if flags & MSG_PEEK != 0 {
            self.peek(cx, sink, flags).map_err(|Corrupt| self.reset(cx))?;
            return if sink.has_faulted() { Err(Errno::FAULT) } else { Ok(()) };
        }
        let before = sink.done();
        let outcome = self.lane.read(sink);
        self.received += (sink.done() - before) as u64;
        cx.record.set_shm(Direction::Receive, self.received);
        outcome.map_err(|Corrupt| self.reset(cx))?;
        match self.lane.unread() {
            _ if sink.has_faulted() => Err(Errno::FAULT),
            unread if self.lane.shown_and_recalled(unread).is_some() => self.take_in_flight(cx, unread, sink, flags),
            _ => Ok(()),
        }
    }

    /// The sink must be empty. If this fills any of it, the kernel must not add to it: a recall could have put the same
    /// bytes there meanwhile.
    #[inline(never)]
    fn peek(&mut self, cx: &mut Context, sink: &mut Sink, flags: c_int) -> std::result::Result<(), Corrupt> {
        // Only a peer that writes to the head can disturb every try.
        for _ in 0..64 {
            let (unread, mut outcome) = (self.lane.show_unread(), Ok(()));
            if unread.len() == 0 {
                let in_flight = self.unread_in_flight(cx, unread);
                return in_flight.map_or(Ok(()), |(recalled, from)| self.lane.peek_recalled(recalled, from, sink));
            }
            let is_sound = sink.keep_if(|sink| {
                outcome = self.lane.peek(unread, sink);
                if sink.remaining() != 0 && !sink.has_faulted() && tcp::unread(cx.fd()) != 0 {
                    let _ = kernel::receive_now(cx.fd(), sink, flags & (MSG_PEEK | MSG_TRUNC));
                }
                self.lane.is_untouched(unread)
            });
            if is_sound {
                return outcome;
            }
            self.lane.refresh();
        }
        Ok(())
    }

    /// Turns the end of the stream, or the error, that the kernel has reported into what TCP alone would have. `None` means
    /// that the ring has bytes which come first.
    #[cold]
    pub fn judge_end_of_input(&mut self, cx: &mut Context, last: Result<usize>) -> Option<Result<usize>> {
        if last == Err(Errno::FAULT) || self.is_other_file(cx) {
            return Some(last);
        }
        let last = last.and_then(|count| self.reclaim_rest(cx).map(|()| count));
        if self.has_unread() && !cx.is_demoting() {
            last.err().into_iter().for_each(|error| cx.kernel.defer_error(error));
            return None;
        }
        // The program's own shutdown says nothing about the peer.
        if !cx.watchers.must_input_pass_kernel() && !self.lane.has_peer_finished() {
            self.notice_dead_peer(cx);
            cx.demote(Reason::Closing);
        }
        Some(last)
    }

    /// What `FIONREAD` reports. The kernel had `in_kernel` bytes a moment ago.
    pub fn unread(&mut self, cx: &mut Context, in_kernel: usize) -> usize {
        if in_kernel != 0 {
            self.notice_unseen_write(cx);
        }
        let unread = self.lane.show_unread();
        if !unread.is_recalled() {
            return unread.len().min(shm::RING_BYTES as usize) + in_kernel;
        }
        let shown =
            self.unread_in_flight(cx, unread).map_or(0, |(recalled, from)| recalled.shown_end.saturating_sub(from));
        tcp::unread(cx.fd()).max(shown.min(shm::RING_BYTES.into()) as usize)
    }
}

/// Whether the call must not go on to the kernel after what the ring has given it.
#[inline(always)]
fn has_enough(sink: &Sink, flags: c_int) -> bool {
    sink.remaining() == 0 || (flags & MSG_PEEK != 0 && sink.done() != 0)
}
