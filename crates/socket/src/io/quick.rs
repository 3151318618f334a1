//! The common case on a busy lane: a call that the ring serves at once. It never waits, so it needs
//! no clean-up handler. A call that it declines has moved nothing, and takes the general way.

use crate::SOCKETS;
use crate::path::Express;
use crate::state::State;
use crate::statistics::Flow;
use libc::{MSG_DONTWAIT, MSG_MORE, MSG_NOSIGNAL, c_int};
use runtime::critical;
use shm::{KernelStatus, RECORD_BYTES};
use sys::Fd;
use sys::buffer::{Sink, Source};
use sys::clock::Ticks;

/// Runs `body` with the state of a socket that may have a lane, and has nothing else to tell.
#[inline(always)]
fn with_state<R>(fd: Fd, body: impl FnOnce(&mut State) -> Option<R>) -> Option<R> {
    critical::cancellation_point();
    critical::section(|| {
        let socket = SOCKETS.get(fd.0).filter(|socket| socket.segment.get().is_some())?;
        let mut state = socket.state.lock();
        if state.is_named_by(fd) && state.deferred_error.is_none() { body(&mut state) } else { None }
    })
}

#[inline(always)]
fn in_force(express: &mut Option<Box<Express>>) -> Option<&mut Express> {
    let express = express.as_deref_mut()?;
    (express.lane.refresh() && express.in_force).then_some(express)
}

#[inline(always)]
pub fn send(fd: Fd, mut source: Source, flags: c_int) -> Option<usize> {
    // One record goes whole or not at all.
    if flags & !(MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE) != 0 || !(1..=RECORD_BYTES).contains(&source.remaining()) {
        return None;
    }
    with_state(fd, |state| {
        let (express, now) = (in_force(&mut state.express)?, Ticks::now());
        if express.lane.must_check_reader(now) || express.lane.write(&mut source, now).is_err() {
            return None;
        }
        express.send_habit.served_at_once(1);
        express.sent += source.done() as u64;
        state.entry.set_shm(Flow::Sent, express.sent);
        Some(source.done())
    })
}

#[inline(always)]
pub fn receive(fd: Fd, mut sink: Sink, flags: c_int) -> Option<usize> {
    if flags & !(MSG_DONTWAIT | MSG_NOSIGNAL) != 0 {
        return None;
    }
    with_state(fd, |state| {
        let blocks = state.blocks(flags);
        let express = in_force(&mut state.express).filter(|_| state.share.is_none())?;
        let lane = &mut express.lane;
        let is_plain = lane.is_open() && lane.kernel_status(state.received.bytes) == KernelStatus::Nothing;
        if !is_plain || (blocks && lane.has_caught_up_with_stream()) {
            return None;
        }
        // The next call meets a corrupt record again.
        let _ = lane.read(&mut sink);
        let done = Some(sink.done()).filter(|&done| done != 0)?;
        express.received += done as u64;
        express.receive_habit.served_at_once(1);
        state.entry.set_shm(Flow::Received, express.received);
        Some(done)
    })
}
