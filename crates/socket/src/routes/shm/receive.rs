//! Receiving beside a lane: the ring's bytes first, and then the kernel's.

use super::ShmPath;
use crate::common::{Common, Context};
use crate::interface::{Direction, Probe, Read, Step};
use crate::routes::relay;
use libc::{MSG_PEEK, MSG_TRUNC, POLLIN, c_int};
use runtime::spin::{Spin, fall_behind};
use shared::reason::Reason;
use shm::KernelStatus;
use sys::buffer::Sink;
use sys::{Errno, Result, kernel, tcp};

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
        let lane = &mut self.lane;
        let is_plain = lane.is_open() && lane.kernel_status(common.kernel.received().bytes()) == KernelStatus::Nothing;
        if !is_plain || (common.preferences.blocks(flags) && lane.has_caught_up_with_stream()) {
            return None;
        }
        // `try_recv` meets a corrupt record again, and reports it.
        let _ = lane.read(&mut sink);
        let done = Some(sink.done()).filter(|&done| done != 0)?;
        self.received += done as u64;
        self.receive_policy.served_at_once(1);
        common.record.set_shm(Direction::Receive, self.received);
        Some(done)
    }

    #[inline(always)]
    pub fn try_recv(&mut self, cx: &mut Context, read: &mut Read) -> Step {
        // A peek cannot go on in the middle of the kernel's bytes. One that waits for all must ask for them only once.
        if !read.call.may_spin() || (read.is_peek() && read.wants_all()) {
            read.call.spin().inspect(|spin| self.receive_policy.deduct_spin_time(spin));
            return self.leave_to_kernel(cx, read);
        }
        if read.call.blocks() && read.call.spin().is_none() && self.lane.has_caught_up_with_stream() {
            self.caught_up_at = fall_behind(self.caught_up_at);
        }
        let before = read.done();
        match self.take_what_is_there(cx, read) {
            Pass::Ended(last) => self.judge_end_of_input(cx, last).map_or_else(Step::Failed, |_| Step::Ended),
            _ if read.is_complete() => {
                match read.call.spin() {
                    Some(spin) => self.receive_policy.spin_succeeded(spin, 1),
                    None if self.lane.is_open() => self.receive_policy.served_at_once(1),
                    None => {}
                }
                Step::Moved
            }
            Pass::Drained if !read.call.blocks() => Step::WouldBlock,
            Pass::Drained if self.keeps_spinning(read, before) => Step::Spin(Probe::Input(self.lane.snapshot())),
            Pass::Drained | Pass::KernelIsNext => self.leave_to_kernel(cx, read),
        }
    }

    /// Starts or renews the call's spin, and returns whether it has time left.
    #[inline(always)]
    fn keeps_spinning(&mut self, read: &mut Read, done_before: usize) -> bool {
        // The kernel's timer starts only after the spin. So with a timeout there is one spin, and it is short.
        if read.call.spin().is_none() || (read.done() != done_before && self.receive_timeout.is_none()) {
            let runs_apart = self.runs_apart();
            let budget = self.receive_policy.budget(runs_apart);
            read.call.start_spin(Spin::new(self.receive_timeout.map_or(budget, |timeout| budget.min(timeout / 16))));
        }
        let used_up = read.call.spin().filter(|spin| spin.is_over());
        if used_up.is_some_and(Spin::has_begun) {
            self.receive_policy.spin_failed();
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
        let (fd, flags, sink) = (cx.fd(), read.call.flags(), read.sink());
        self.open(cx);
        if let Err(error) = self.take_from_ring(cx, sink, flags) {
            return Pass::Ended(Err(error));
        }
        if sink.remaining() == 0 {
            return Pass::Drained;
        }
        // A call that has bytes already must leave an error in the kernel for the next call. But it must take the
        // kernel's bytes, because a short read tells an edge-triggered reader that nothing is left.
        let has_nothing = sink.done() == 0;
        let is_readable = || kernel::events_now(fd, POLLIN as u32) != 0;
        let (asks_kernel, otherwise) = match self.lane.kernel_status(cx.kernel.received().bytes()) {
            _ if cx.kernel.has_deferred_error() => (false, Pass::KernelIsNext),
            _ if !self.lane.is_open() => {
                (!has_nothing && tcp::unread(fd) != 0 && !tcp::is_at_mark(fd), Pass::KernelIsNext)
            }
            KernelStatus::Nothing => {
                (has_nothing && may_confirm && self.must_confirm_read() && is_readable(), Pass::Drained)
            }
            // The peer is inside a kernel write and we will not spin, so the next step is a kernel read in any case.
            KernelStatus::WriteInProgress if has_nothing && self.would_not_spin() => (false, Pass::KernelIsNext),
            KernelStatus::WriteInProgress => {
                (if has_nothing { is_readable() } else { tcp::unread(fd) != 0 }, Pass::Drained)
            }
            KernelStatus::Bytes => (true, Pass::KernelIsNext),
            KernelStatus::Finished => (has_nothing, Pass::KernelIsNext),
        };
        if asks_kernel { self.take_from_kernel(cx, sink, flags).unwrap_or(otherwise) } else { otherwise }
    }

    fn would_not_spin(&mut self) -> bool {
        let runs_apart = self.runs_apart();
        self.receive_policy.budget(runs_apart).is_zero()
    }

    /// `None` if the kernel has nothing after all.
    fn take_from_kernel(&mut self, cx: &mut Context, sink: &mut Sink, flags: c_int) -> Option<Pass> {
        // The ring cannot grow while the kernel has bytes, but it may have grown just before they were written.
        if let Err(error) = self.take_from_ring(cx, sink, flags) {
            return Some(Pass::Ended(Err(error)));
        }
        if sink.remaining() == 0 {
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

    /// Fills `sink` from the ring. A peek goes on after the bytes that the sink has already.
    #[inline(always)]
    fn take_from_ring(&mut self, cx: &mut Context, sink: &mut Sink, flags: c_int) -> Result<()> {
        let before = sink.done();
        let is_sound = if flags & MSG_PEEK != 0 {
            self.lane.peek(before, sink).is_ok()
        } else {
            let is_sound =
                if cx.holders.is_shared() { self.read_shared(cx, sink) } else { self.lane.read(sink).is_ok() };
            self.received += (sink.done() - before) as u64;
            cx.record.set_shm(Direction::Receive, self.received);
            is_sound
        };
        if is_sound { Ok(()) } else { Err(self.reset(cx)) }
    }

    /// Reads while other processes hold the socket: copies first, and keeps the copy only if no other holder has
    /// taken the same bytes meanwhile. Returns false if the ring is corrupt.
    #[cold]
    fn read_shared(&mut self, common: &mut Common, sink: &mut Sink) -> bool {
        let before = sink.done();
        loop {
            self.catch_up_with_holders(common);
            let (is_sound, len) = sink.tentatively(|sink| (self.lane.peek(0, sink).is_ok(), sink.done() - before));
            if common.holders.share().is_none_or(|share| share.claim(len)) {
                sink.skip(len);
                self.catch_up_with_holders(common);
                return is_sound;
            }
        }
    }

    /// Drops the ring's unread bytes, for every holder.
    pub(super) fn discard_unread(&mut self, common: &mut Common) {
        if common.holders.is_shared() {
            self.read_shared(common, &mut Sink::discarding(usize::MAX));
        }
        self.lane.discard_unread();
    }

    /// Resets a connection whose ring makes no sense, so that its stream never looks complete.
    #[cold]
    fn reset(&mut self, cx: &mut Context) -> Errno {
        cx.demote(Reason::CorruptRing);
        self.detach(cx.fd());
        self.lane.discard_unread();
        let _ = rustix::net::connect_unspec(cx.fd());
        Errno::CONNRESET
    }

    /// Turns the end of the stream, or the error, that the kernel has reported into what TCP alone would have.
    #[cold]
    pub fn judge_end_of_input(&mut self, cx: &mut Context, mut last: Result<usize>) -> Result<usize> {
        // The program's own shutdown or bad buffer says nothing about the peer.
        if cx.watchers.must_input_pass_kernel() || last == Err(Errno::FAULT) {
            return last;
        }
        // A peer that dies with bytes unread resets the connection. Its kernel saw none, and has sent a FIN.
        if last == Ok(0) && self.lane.was_abandoned() {
            last = Err(Errno::CONNRESET);
        }
        if !self.lane.has_peer_finished() {
            cx.demote(Reason::Closing);
        }
        last
    }

    pub fn unread(&mut self, cx: &mut Context) -> usize {
        let mut counter = Sink::discarding(usize::MAX);
        let _ = self.take_from_ring(cx, &mut counter, MSG_PEEK);
        counter.done()
    }

    /// Gives the ring's unread bytes to a relay.
    pub fn start_relay(&mut self, cx: &mut Context) -> Result<()> {
        let (mut unread, len) = (Vec::new(), self.unread(cx));
        unread.try_reserve_exact(len).map_err(|_| Errno::NOMEM)?;
        unread.resize(len, 0);
        self.take_from_ring(cx, &mut Sink::from_slice(&mut unread), MSG_PEEK)?;
        relay::take_over(cx, unread, None)?;
        // The ring was sound a moment ago, and the bytes are the relay's now in any case.
        let _ = self.take_from_ring(cx, &mut Sink::discarding(len), 0);
        Ok(())
    }
}
