//! The calls that move bytes.

mod files;
pub mod quick;
mod receive;
mod send;

pub use files::{send_file, splice_in, splice_out};
pub use receive::{has_bytes_first, receive, unread};
pub use send::send;

use super::Socket;
use super::partial::conclude;
use super::state::State;
use runtime::lock::Guard;
use runtime::signal;
use shared::reason::Reason;
use sys::clock::Ticks;
use sys::{Errno, Fd, Result};

#[derive(Clone, Copy, PartialEq)]
enum Transfer {
    Send,
    Receive,
    Peek,
}

/// A read or write on the kernel socket, from before it starts until it is counted.
struct KernelCall<'a> {
    socket: &'a Socket,
    fd: Fd,
    transfer: Transfer,
    /// When a blocking read on a connection with a lane began.
    asleep_since: Option<Ticks>,
    /// Stays `None` if the call never returns.
    moved: Option<usize>,
}

/// Makes a call that the kernel serves and that may block. For a read, the caller has closed the
/// lane and emptied the ring.
#[inline(always)]
fn through_kernel(
    socket: &Socket,
    mut state: Guard<State>,
    fd: Fd,
    transfer: Transfer,
    call: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    let mut asleep_since = None;
    if state.engaged().is_some() {
        // The session cannot frame this call's bytes.
        state.pin(fd, Reason::SpecialFile);
    }
    if transfer == Transfer::Send {
        state.sent.calls += 1;
        state.announce_kernel_writes();
    } else {
        state.received.calls += 1;
        if state.express.is_some() && !state.nonblocking {
            state.sleeps += 1;
            asleep_since = Some(Ticks::now());
        }
    }
    state.publish_call();
    drop(state);
    super::exit::stop_if_exiting();
    runtime::sleep(KernelCall { socket, fd, transfer, asleep_since, moved: None }, |registration| {
        let result = call();
        registration.moved = Some(result.unwrap_or(0));
        result
    })
}

impl Drop for KernelCall<'_> {
    fn drop(&mut self) {
        let mut state = self.socket.state.lock();
        let fd = state.live(self.fd);
        match self.transfer {
            Transfer::Send => state.sent.end_call(self.moved),
            Transfer::Receive => state.received.end_call(self.moved),
            Transfer::Peek => state.received.end_call(Some(0)),
        }
        let Some(express) = &mut state.express else {
            return state.count_call(self.socket, fd, self.moved.unwrap_or(0));
        };
        express.runs_apart();
        if let Some(start) = self.asleep_since {
            express.receive_habit.slept(start);
        }
        if self.transfer == Transfer::Send {
            if express.lane.is_attached() {
                state.recount_sent(fd);
            }
            state.announce_kernel_writes();
            state.count_kernel_write(fd);
        }
        state.tend(fd);
        state.open_lane(fd);
        state.publish_counts();
    }
}

impl State {
    fn announce_kernel_writes(&mut self) {
        if let Some(express) = &mut self.express {
            express.lane.announce_kernel(self.sent.bytes, self.sent.calls != 0 || !self.sent.exact);
        }
    }
}

/// Another thread closed the descriptor before this call got going, so the call comes second. The
/// JVM relies on that: it replaces the descriptor and sends one signal, which may be spent by now.
#[cold]
fn after_close(state: Guard<State>, original: super::Original) -> Result<usize> {
    drop(state);
    runtime::sleep((), |()| original())
}

/// A wait of ours that a handler with `SA_RESTART` ended starts again on whatever has the number now.
#[inline(always)]
fn restart_if_closed(
    socket: &Socket,
    fd: Fd,
    result: Result<usize>,
    original: Option<super::Original>,
) -> Result<usize> {
    let Some(original) = original.filter(|_| result == Err(Errno::INTR) && signal::all_restart()) else {
        return result;
    };
    let mut state = socket.state.lock();
    if state.is_named_by(fd) { result } else { after_close(state, original) }
}
