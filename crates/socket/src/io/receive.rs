//! Receiving: the ring first, then the kernel.

use super::{Transfer, after_close, conclude, through_kernel};
use crate::state::State;
use crate::statistics::Flow;
use crate::{Original, Socket, promoted};
use libc::{MSG_ERRQUEUE, MSG_OOB, MSG_PEEK, MSG_TRUNC, MSG_WAITALL, POLLIN, c_int, pollfd};
use runtime::critical;
use runtime::lock::Guard;
use runtime::signal::Interruptions;
use runtime::spin::Spin;
use shared::reason::Reason;
use shm::KernelStatus;
use sys::buffer::Sink;
use sys::kernel::{self, Rest};
use sys::{Errno, Fd, Result, tcp};

/// How a look at the ring and the kernel ended.
enum Look {
    /// The sink has all that there is. More may come through the ring.
    Drained,
    /// Whatever comes next comes through the kernel.
    KernelIsNext,
    /// The kernel reported the end of the stream or an error.
    Ended(Result<usize>),
}

/// Serves any receiving call. `sink` is an error if the program's buffers are bad.
#[inline(always)]
pub fn receive(socket: &Socket, fd: Fd, sink: Result<Sink>, flags: c_int, original: Original) -> Result<usize> {
    if flags & (MSG_OOB | MSG_ERRQUEUE) != 0 {
        // Neither is part of the stream.
        return runtime::sleep((), |()| original());
    }
    if let Some(direct) = socket.connected_direct(fd, flags)? {
        let result = match sink {
            // A bad buffer is noticed only once there is something to put into it.
            Err(Errno::FAULT) => match direct.receive(socket, fd, &mut Sink::discarding(1), flags | MSG_PEEK) {
                Ok(1..) => Err(Errno::FAULT),
                other => other,
            },
            sink => direct.receive(socket, fd, &mut sink?, flags),
        };
        return super::restart_if_closed(socket, fd, result, Some(original));
    }
    let mut state = socket.state.lock();
    if !state.is_named_by(fd) {
        return after_close(state, original);
    }
    state.waits_seen |= state.blocks(flags);
    if state.express.is_none() {
        if let Some(error) = state.deferred_error.take() {
            return Err(error);
        }
        if state.engaged().is_some() {
            let result = promoted::receive(socket, state, fd, sink, flags);
            return super::restart_if_closed(socket, fd, result, Some(original));
        }
        return through_kernel(socket, state, fd, transfer(flags), original);
    }
    match sink {
        Ok(mut sink) if sink.remaining() != 0 => {
            let result = receive_with_lane(socket, state, fd, &mut sink, flags, original);
            super::restart_if_closed(socket, fd, result, Some(original))
        }
        // Without room to fill, a call reports only whether there is something to read.
        unusable => {
            state.tend(fd);
            state.close_lane();
            if state.has_unread_in_ring() {
                state.open_lane(fd);
                return unusable.map(|_| 0);
            }
            through_kernel(socket, state, fd, transfer(flags), original)
        }
    }
}

fn transfer(flags: c_int) -> Transfer {
    if flags & MSG_PEEK != 0 { Transfer::Peek } else { Transfer::Receive }
}

#[inline(always)]
fn receive_with_lane<'a>(
    socket: &'a Socket,
    mut state: Guard<'a, State>,
    fd: Fd,
    sink: &mut Sink,
    flags: c_int,
    original: Original,
) -> Result<usize> {
    if state.share.is_some() {
        // Another holder may have changed the mode.
        state.read_status_flags(fd);
    }
    let blocks = state.blocks(flags);
    let wants_all = blocks && flags & MSG_WAITALL != 0;
    let is_satisfied = |sink: &Sink| sink.remaining() == 0 || (sink.done() != 0 && !wants_all);
    if let Some(express) = state.express.as_mut().filter(|it| blocks && it.lane.has_caught_up_with_stream()) {
        express.caught_up = runtime::spin::fall_behind(express.caught_up);
    }
    let mut waiting: Option<(Spin, Interruptions)> = None;
    loop {
        // A peek cannot pick up in the middle of the kernel's bytes, so it asks for them only once.
        if wants_all && flags & MSG_PEEK != 0 {
            break;
        }
        let (live, done_before) = (state.live(fd), sink.done());
        // A short spin ends in the kernel anyway, and needs no confirmation before.
        let confirms = !blocks || waiting.as_ref().is_some_and(|(spin, _)| spin.is_long());
        let look = state.look(live, sink, flags, confirms);
        let Some(express) = &mut state.express else { break };
        match look {
            Look::Ended(last) => return conclude_read(socket, state, live, sink.done(), last),
            _ if is_satisfied(sink) => {
                match &waiting {
                    Some((spin, _)) => express.receive_habit.spin_succeeded(spin, 1),
                    None if express.lane.is_open() => express.receive_habit.served_at_once(1),
                    None => {}
                }
                return Ok(sink.done());
            }
            Look::KernelIsNext => break,
            Look::Drained if !blocks => return Err(Errno::AGAIN),
            Look::Drained => {}
        }
        let timeout = express.receive_timeout;
        // The kernel's timer starts after the spin, which must therefore be a small part of it.
        let mut new_spin = || {
            let runs_apart = express.runs_apart();
            let budget = express.receive_habit.budget(runs_apart);
            Spin::new(timeout.map_or(budget, |timeout| budget.min(timeout / 16)))
        };
        let (spin, interruptions) =
            waiting.get_or_insert_with(|| (new_spin(), Interruptions::watch(timeout.is_none(), None)));
        if sink.done() != done_before {
            // With a timeout the spins must end, so that the kernel's timer starts.
            if timeout.is_none() {
                *spin = new_spin();
            }
            interruptions.forbid_restart();
        }
        if spin.is_over() {
            if spin.has_begun() {
                express.receive_habit.spin_failed();
            }
            break;
        }
        let expectation = express.lane.snapshot();
        drop(state);
        let changed = spin.until(*interruptions, || socket.has_changed(expectation));
        if !changed && interruptions.occurred() {
            socket.state.lock().express.iter_mut().for_each(|express| express.receive_habit.pay_for(spin));
            return conclude(socket, sink.done(), Err(Errno::INTR));
        }
        state = socket.state.lock();
    }

    let live = state.live(fd);
    state.tend(live);
    state.close_lane();
    let taken = state.take_from_ring(live, sink, flags);
    if is_satisfied(sink) || taken.is_err() || state.deferred_error.is_some() {
        state.open_lane(live);
        return if sink.done() != 0 {
            Ok(sink.done())
        } else {
            taken.and(state.deferred_error.take().map_or(Ok(0), Err))
        };
    }
    let (done, timeout) = (sink.done(), state.express.as_ref().and_then(|express| express.receive_timeout));
    let interruptions = waiting.filter(|(spin, _)| spin.has_begun()).map(|(_, interruptions)| interruptions);
    let last = critical::guarded((done != 0 || live != fd).then(|| Rest::of_sink(sink)), |rest| {
        through_kernel(socket, state, live, transfer(flags), || match rest {
            _ if interruptions.is_some_and(|it| it.occurred() || (live != fd && it.has_any_run())) => Err(Errno::INTR),
            // The kernel would restart a recv, although we have bytes in hand or the program's descriptor is gone.
            Some(rest) if blocks => {
                match kernel::poll(&mut [pollfd { fd: live.0, events: POLLIN, revents: 0 }], timeout, None)? {
                    0 => Err(Errno::AGAIN),
                    _ => rest.receive(live, flags),
                }
            }
            Some(rest) => rest.receive(live, flags),
            None => original(),
        })
    });
    match last {
        Ok(1..) | Err(Errno::AGAIN | Errno::INTR) => conclude(socket, done, last),
        _ => conclude_read(socket, socket.state.lock(), live, done, last),
    }
}

/// Ends a read that met the end of the stream or an error.
#[cold]
fn conclude_read(
    socket: &Socket,
    mut state: Guard<State>,
    fd: Fd,
    done: usize,
    mut last: Result<usize>,
) -> Result<usize> {
    let is_own_doing = state.receives_on_tcp || last == Err(Errno::FAULT);
    if let Some(express) = state.express.as_mut().filter(|_| !is_own_doing) {
        // A peer that dies with bytes unread resets its connection, but its kernel saw none.
        if last == Ok(0) && express.lane.was_abandoned() {
            last = Err(Errno::CONNRESET);
        }
        if !express.lane.has_peer_finished() {
            state.pin(fd, Reason::Closing);
        }
    }
    drop(state);
    conclude(socket, done, last)
}

impl State {
    /// Takes what can be had without blocking.
    #[inline(always)]
    fn look(&mut self, fd: Fd, sink: &mut Sink, flags: c_int, confirms: bool) -> Look {
        self.tend(fd);
        self.open_lane(fd);
        if let Err(error) = self.take_from_ring(fd, sink, flags) {
            return Look::Ended(Err(error));
        }
        let Some(express) = self.express.as_mut().filter(|_| sink.remaining() != 0) else { return Look::Drained };
        let is_empty_handed = sink.done() == 0;
        let is_readable = || kernel::events_now(fd, POLLIN as u32) != 0;
        // With bytes in hand only bytes count: an error must stay in the kernel for the next call.
        // A short read tells an edge-triggered reader that nothing is left, so they do count.
        let (ask_kernel, otherwise) = match express.lane.kernel_status(self.received.bytes) {
            _ if self.deferred_error.is_some() => (false, Look::KernelIsNext),
            _ if !express.lane.is_open() => {
                (!is_empty_handed && tcp::unread(fd) != 0 && !tcp::is_at_mark(fd), Look::KernelIsNext)
            }
            KernelStatus::Nothing => {
                (is_empty_handed && confirms && express.must_confirm_read() && is_readable(), Look::Drained)
            }
            // We have preempted the writer in its call. No spin will follow, so asking first gains nothing.
            KernelStatus::Perhaps
                if is_empty_handed && express.receive_habit.budget(express.runs_apart()).is_zero() =>
            {
                (false, Look::KernelIsNext)
            }
            KernelStatus::Perhaps => {
                (if is_empty_handed { is_readable() } else { tcp::unread(fd) != 0 }, Look::Drained)
            }
            KernelStatus::Bytes => (true, Look::KernelIsNext),
            KernelStatus::Finished => (is_empty_handed, Look::KernelIsNext),
        };
        if ask_kernel { self.take_from_kernel(fd, sink, flags, otherwise) } else { otherwise }
    }

    fn take_from_kernel(&mut self, fd: Fd, sink: &mut Sink, flags: c_int, if_empty: Look) -> Look {
        // The ring no longer grows, but it may have until the kernel's bytes were written.
        if let Err(error) = self.take_from_ring(fd, sink, flags) {
            return Look::Ended(Err(error));
        }
        if sink.remaining() == 0 {
            return Look::Drained;
        }
        match kernel::receive_now(fd, sink, flags & (MSG_PEEK | MSG_TRUNC)) {
            Err(Errno::AGAIN) => if_empty,
            last @ (Ok(0) | Err(_)) => Look::Ended(last),
            Ok(_) if flags & MSG_PEEK != 0 => Look::Drained,
            Ok(count) => {
                self.received.bytes += count as u64;
                self.publish_counts();
                if self.express.as_ref().is_some_and(|express| express.lane.is_open()) {
                    self.acknowledge_kernel_reads(fd);
                    return Look::Drained;
                }
                Look::KernelIsNext
            }
        }
    }

    /// Fills `sink` from the ring. A peek goes on after the bytes that the sink already has.
    #[inline(always)]
    pub fn take_from_ring(&mut self, fd: Fd, sink: &mut Sink, flags: c_int) -> Result<()> {
        let Some(express) = &mut self.express else { return Ok(()) };
        let (lane, before) = (&mut express.lane, sink.done());
        let outcome = match &mut self.share {
            _ if flags & MSG_PEEK != 0 => return lane.peek(before, sink).map_err(|_| self.abort(fd)),
            None => lane.read(sink),
            Some(share) => loop {
                share.catch_up(lane);
                let (outcome, len) = sink.tentatively(|sink| (lane.peek(0, sink), sink.done() - before));
                if share.claim(len) {
                    sink.skip(len);
                    share.catch_up(lane);
                    break outcome;
                }
            },
        };
        express.received += (sink.done() - before) as u64;
        self.entry.set_shm(Flow::Received, express.received);
        outcome.map_err(|_| self.abort(fd))
    }

    /// Resets a connection whose ring makes no sense, so that its stream never looks complete.
    #[cold]
    fn abort(&mut self, fd: Fd) -> Errno {
        self.pin(fd, Reason::CorruptRing);
        if let Some(express) = &mut self.express {
            express.lane.discard_unread();
        }
        let _ = rustix::net::connect_unspec(fd);
        Errno::CONNRESET
    }

    pub fn unread_in_ring(&mut self, fd: Fd) -> usize {
        self.tend(fd);
        let mut counter = Sink::discarding(usize::MAX);
        let _ = self.take_from_ring(fd, &mut counter, MSG_PEEK);
        counter.done()
    }
}

/// What `FIONREAD` reports, given the kernel's answer.
pub fn unread(socket: &Socket, fd: Fd, in_kernel: usize) -> usize {
    if let Some(promoted) = socket.engaged() {
        return promoted.unread();
    }
    in_kernel + socket.direct(fd).map_or_else(|| socket.state.lock().unread_in_ring(fd), |direct| direct.unread())
}

/// Whether a fast path has bytes that come before the kernel's next.
pub fn has_bytes_first(socket: &Socket, fd: Fd) -> bool {
    socket.engaged().map_or_else(|| unread(socket, fd, 0) != 0, |promoted| promoted.has_bytes_first())
}
