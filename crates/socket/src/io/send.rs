//! Sending: the ring while the reader is looking, and the kernel otherwise.

use super::{Transfer, after_close, conclude, through_kernel};
use crate::readiness::OUTPUT;
use crate::state::State;
use crate::statistics::Flow;
use crate::{Original, Socket, promoted};
use libc::{MSG_FASTOPEN, MSG_NOSIGNAL, MSG_OOB, c_int};
use runtime::critical;
use runtime::lock::Guard;
use runtime::signal::Interruptions;
use runtime::spin::{Spin, fall_behind};
use shared::reason::Reason;
use shm::WriteError;
use std::time::Duration;
use sys::buffer::Source;
use sys::clock::{MILLISECOND, Ticks};
use sys::kernel::Rest;
use sys::{Errno, Fd, Result};

/// How long a writer waits in all for a reader that keeps advancing, before it settles for the
/// kernel. Without any wait, a bulk flow that once spilled would never get back to the ring.
const PATIENCE: u64 = 3 * MILLISECOND;
const LONGEST_STANDSTILL: Duration = Duration::from_millis(1);

/// Serves any sending call. `source` is an error if only the kernel can make sense of the call.
/// Without an `original`, the kernel gets a plain `sendmsg`. `began` is the start of the program's
/// call, if this is only a part of it.
#[inline(always)]
pub fn send(
    socket: &Socket,
    fd: Fd,
    source: Result<Source>,
    flags: c_int,
    began: Option<Ticks>,
    original: Option<Original>,
) -> Result<usize> {
    if let Some(direct) = socket.connected_direct(fd, flags)? {
        return super::restart_if_closed(socket, fd, direct.send(socket, fd, &mut source?, flags), original);
    }
    let mut state = socket.state.lock();
    let original = match original {
        Some(original) if !state.is_named_by(fd) => return after_close(state, original),
        original => original,
    };
    if flags & MSG_OOB != 0 {
        state.pin(fd, Reason::UrgentData);
    }
    if matches!(source, Err(Errno::NOTSUP)) && state.engaged().is_some() {
        state.pin(fd, Reason::ControlData);
    }
    if let Some(error) = state.deferred_error.take() {
        return Err(error);
    }
    if state.engaged().is_some() && state.pinned.is_none() {
        return match (source, original) {
            (Ok(source), Some(original)) if source.remaining() == 0 => {
                drop(state);
                runtime::sleep((), |()| original())
            }
            (source, original) => {
                let result = promoted::send(socket, state, fd, &mut source?, flags);
                super::restart_if_closed(socket, fd, result, original)
            }
        };
    }
    let fits_ring = |source: &Source| state.express.is_some() && source.remaining() != 0 && flags & MSG_FASTOPEN == 0;
    match (source, original) {
        (Ok(mut source), original) if original.is_none() || fits_ring(&source) => {
            send_with_lane(socket, state, fd, &mut source, flags, began, original)
        }
        (_, Some(original)) => through_kernel(socket, state, fd, Transfer::Send, original),
        (source, None) => source.map(|_| 0),
    }
}

#[inline(always)]
fn send_with_lane<'a>(
    socket: &'a Socket,
    mut state: Guard<'a, State>,
    fd: Fd,
    source: &mut Source,
    flags: c_int,
    began: Option<Ticks>,
    original: Option<Original>,
) -> Result<usize> {
    let (mut waiting, mut last_spin) = (None::<(Ticks, Interruptions)>, None);
    loop {
        let live = state.live(fd);
        state.tend(live);
        let entry = state.entry;
        let Some(express) = state.express.as_mut().filter(|express| express.in_force) else { break };
        let (now, before) = (Ticks::now(), source.done());
        let outcome = express.lane.write(source, now);
        express.sent += (source.done() - before) as u64;
        entry.set_shm(Flow::Sent, express.sent);
        match outcome {
            Ok(()) => {
                if let Some(spin) = &last_spin {
                    express.send_habit.spin_succeeded(spin, 1);
                }
                return Ok(source.done());
            }
            Err(WriteError::NoReader) => break,
            Err(WriteError::Behind) => {}
        }
        let runs_apart = express.runs_apart();
        let mut spin = Spin::new((4 * express.send_habit.budget(runs_apart)).min(LONGEST_STANDSTILL));
        let (Some(segment), false) = (socket.segment.get(), spin.is_over()) else {
            express.send_habit.abstained();
            break;
        };
        express.nagle.suspend(live);
        // Read before the last try, so that no progress falls between the two.
        let progress = segment.reader_progress();
        if !express.lane.is_behind(source.remaining()) {
            continue;
        }
        // Progress renews the patience only of a call that may wait for ever.
        let is_unbounded = state.blocks(flags) && crate::blocking::timeout(&mut state, fd, OUTPUT).is_none();
        let start = began.filter(|_| !is_unbounded).unwrap_or(now);
        let (since, interruptions) = waiting.get_or_insert_with(|| (start, Interruptions::watch(true, None)));
        if source.done() != before && is_unbounded {
            *since = now;
        }
        let (since, interruptions) = (*since, *interruptions);
        drop(state);
        fall_behind(now);
        let mut advanced = false;
        while !advanced && !spin.is_over() {
            advanced = spin.round(|| segment.reader_progress() != progress);
        }
        (state, last_spin) = (socket.state.lock(), Some(spin));
        if !advanced || Ticks::now().since(since) > PATIENCE || interruptions.occurred() {
            state.express.iter_mut().for_each(|express| express.send_habit.spin_failed());
            break;
        }
    }

    let (live, done) = (state.live(fd), source.done());
    // A handler that ran during the wait must end the call if the kernel would have blocked it.
    let is_interrupted = state.blocks(flags)
        && waiting.is_some_and(|(_, mut interruptions)| {
            if done != 0 {
                interruptions.forbid_restart();
            }
            interruptions.occurred()
        });
    let flags = flags | if done != 0 { MSG_NOSIGNAL } else { 0 } | if is_interrupted { libc::MSG_DONTWAIT } else { 0 };
    let last = match original.filter(|_| done == 0 && live == fd && !is_interrupted) {
        Some(original) => through_kernel(socket, state, fd, Transfer::Send, original),
        None => critical::guarded(Rest::of_source(source), |rest| {
            through_kernel(socket, state, live, Transfer::Send, || rest.send(live, flags))
        }),
    };
    conclude(
        socket,
        done,
        last.map_err(|error| if is_interrupted && error == Errno::AGAIN { Errno::INTR } else { error }),
    )
}

/// Whether a send now would leave the kernel alone.
pub(super) fn has_fast_path(socket: &Socket, fd: Fd) -> bool {
    socket.direct(fd).is_some() || socket.engaged().is_some() || {
        let mut state = socket.state.lock();
        state.tend(fd);
        state.express.as_ref().is_some_and(|express| express.in_force && express.lane.has_reader())
    }
}
