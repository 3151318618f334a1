//! The blocking driver. It turns attempts that never block into POSIX calls, and is the only place that knows about
//! timeouts, signals, `MSG_WAITALL`, SIGPIPE and partial results.

use super::kernel_call::{Original, kernel_call, pass_through};
use super::wait::CallWait;
use crate::common::Context;
use crate::exit;
use crate::interface::{CallState, Direction, KernelOp, Payload, Read, SplitCall, Step, Write};
use crate::kinds::Kind;
use crate::socket::{Locked, Socket};
use libc::{MSG_DONTWAIT, MSG_NOSIGNAL, c_int, pollfd};
use runtime::{poll_unless, signal, transfer_unless};
use sys::kernel::Rest;
use sys::{Errno, Fd, Result};

/// What the driver needs to know of a send or a receive.
pub trait Transfer {
    const DIRECTION: Direction;
    fn call(&mut self) -> &mut CallState;
    /// The bytes that the call would return now.
    fn done(&self) -> usize;
    /// The part of those that the kernel must not move again.
    fn taken(&mut self) -> usize;
    /// Whether the call has all that it waits for.
    fn is_complete(&self) -> bool;
    fn kernel_op(&self) -> KernelOp;
    /// Lets the kernel go on after the bytes that are `taken`. It may block, unless `is_interrupted`.
    fn resume(&mut self, fd: Fd, flags: c_int, is_interrupted: &mut dyn FnMut() -> bool) -> Result<usize>;
    /// Whether only the program's own call can transfer it.
    fn needs_original(&mut self) -> bool;
    fn parts(&self) -> Option<SplitCall>;
    /// Whether the program's call has something to return, so that no signal restarts it.
    fn has_moved(&self) -> bool {
        self.done() != 0 || self.parts().is_some_and(|parts| parts.has_moved)
    }
}

impl Transfer for Read<'_> {
    const DIRECTION: Direction = Direction::Receive;

    #[inline(always)]
    fn call(&mut self) -> &mut CallState {
        &mut self.call
    }

    #[inline(always)]
    fn done(&self) -> usize {
        self.done()
    }

    #[inline(always)]
    fn taken(&mut self) -> usize {
        self.sink().done()
    }

    #[inline(always)]
    fn is_complete(&self) -> bool {
        self.is_complete()
    }

    #[inline(always)]
    fn kernel_op(&self) -> KernelOp {
        if self.is_peek() { KernelOp::Peek } else { KernelOp::Receive }
    }

    fn resume(&mut self, fd: Fd, flags: c_int, is_interrupted: &mut dyn FnMut() -> bool) -> Result<usize> {
        transfer_unless(is_interrupted, fd, Rest::of_sink(self.sink()), flags)
    }

    fn needs_original(&mut self) -> bool {
        false
    }

    #[inline(always)]
    fn parts(&self) -> Option<SplitCall> {
        self.parts
    }
}

impl Transfer for Write<'_> {
    const DIRECTION: Direction = Direction::Send;

    #[inline(always)]
    fn call(&mut self) -> &mut CallState {
        &mut self.call
    }

    #[inline(always)]
    fn done(&self) -> usize {
        self.done()
    }

    #[inline(always)]
    fn taken(&mut self) -> usize {
        self.done()
    }

    #[inline(always)]
    fn is_complete(&self) -> bool {
        self.remaining() == 0
    }

    #[inline(always)]
    fn kernel_op(&self) -> KernelOp {
        KernelOp::Send
    }

    fn resume(&mut self, fd: Fd, flags: c_int, is_interrupted: &mut dyn FnMut() -> bool) -> Result<usize> {
        // A call that has sent bytes returns those, and raises no SIGPIPE.
        let flags = flags | if self.done() != 0 { MSG_NOSIGNAL } else { 0 };
        match self.payload() {
            Payload::Bytes(source) => transfer_unless(is_interrupted, fd, Rest::of_source(source), flags),
            Payload::Invalid(error) | Payload::KernelOnly { error, .. } => Err(*error),
        }
    }

    fn needs_original(&mut self) -> bool {
        !matches!(self.payload(), Payload::Bytes(_))
    }

    #[inline(always)]
    fn parts(&self) -> Option<SplitCall> {
        self.parts
    }
}

/// Serves a transfer by repeating `attempt`, and waits for `interest` in between. Without an `original`, the kernel gets
/// a plain `sendmsg` or `recvmsg` when it is its turn.
#[inline(always)]
pub fn drive<T: Transfer>(
    (socket, fd): (&Socket, Fd),
    transfer: &mut T,
    interest: u32,
    original: Option<Original>,
    mut attempt: impl FnMut(&mut Kind, &mut Context, &mut T) -> Step,
) -> Result<usize> {
    let mut locked = socket.lock();
    let mut original = match original {
        // Another thread has closed the descriptor before this call got going, so the call counts as the later one.
        // The JVM relies on that: it replaces the descriptor and sends one signal, which may be spent by now.
        Some(original) if !locked.common().descriptors.contains(fd) => {
            drop(locked);
            return pass_through(original);
        }
        original => original,
    };
    let blocks = locked.call(fd, |kind, cx| kind.blocks(cx, transfer.call().flags()));
    transfer.call().set_blocks(blocks);
    let new_wait = || CallWait::new(socket, fd, T::DIRECTION, interest);
    let mut wait =
        transfer.parts().filter(|parts| parts.has_moved && blocks).map(|parts| new_wait().since(parts.handlers_seen));
    let last = loop {
        if socket.may_have_own_events() {
            signal::bus::prepare_copy();
        }
        let (kind, mut cx) = locked.enter(fd);
        let step = attempt(kind, &mut cx, transfer);
        match step {
            Step::Moved if transfer.is_complete() => {
                wait.as_ref().inspect(|wait| wait.finish());
                return Ok(transfer.done());
            }
            // A peek that wants more finds the same bytes again at once, so it has to wait for a change.
            Step::Moved if transfer.done() == transfer.taken() => continue,
            Step::Moved | Step::WouldBlock => {
                drop(locked);
                let has_moved = transfer.has_moved();
                let waited =
                    if blocks { wait.get_or_insert_with(new_wait).on_gate(has_moved) } else { Err(Errno::AGAIN) };
                if let Err(error) = waited {
                    break Err(error);
                }
            }
            Step::KernelFull => {
                drop(locked);
                let has_moved = transfer.has_moved();
                let waited =
                    if blocks { wait.get_or_insert_with(new_wait).on_kernel(has_moved) } else { Err(Errno::AGAIN) };
                if let Err(error) = waited {
                    break Err(error);
                }
            }
            Step::Spin(probe) => {
                drop(locked);
                let has_moved = transfer.has_moved();
                wait.get_or_insert_with(new_wait).on_memory(transfer.call(), probe, has_moved);
            }
            Step::Nap(nap, limit) => {
                let has_moved = transfer.has_moved();
                let wait = wait.get_or_insert_with(new_wait);
                // A send naps only briefly, and may not be one that blocks.
                if T::DIRECTION == Direction::Receive {
                    wait.start_clock(|| locked.call(fd, |_, cx| cx.timeout(Direction::Receive)));
                }
                drop(locked);
                wait.on_futex(transfer.call(), nap, limit, has_moved);
            }
            Step::Ended => {
                wait.as_ref().inspect(|wait| wait.finish());
                return Ok(transfer.done());
            }
            Step::Failed(error) => {
                drop(locked);
                if error == Errno::PIPE && T::DIRECTION == Direction::Send {
                    raise_broken_pipe(transfer.done(), transfer.call().flags());
                }
                break Err(error);
            }
            Step::UseKernel => {
                // The attempt may have taken long, and a signal during it must end the call as one during a spin does.
                if signal::is_any_deferred() && socket.may_have_own_events() {
                    wait.get_or_insert_with(new_wait);
                }
                match finish_in_kernel((socket, fd), locked, transfer, wait.as_mut(), original.as_deref_mut()) {
                    Some(Ok(count)) => return Ok(transfer.taken() + count),
                    Some(failure) => break failure,
                    None => {}
                }
            }
        }
        locked = socket.lock();
    };
    match (last, original) {
        // Our wait was ended by a handler with `SA_RESTART`, so the call starts again on whatever has the number now.
        (Err(Errno::INTR), Some(original)) if !transfer.has_moved() && wait.is_some() && must_restart(socket, fd) => {
            pass_through(original)
        }
        _ => conclude(socket, transfer.done(), last),
    }
}

#[cold]
fn raise_broken_pipe(done: usize, flags: c_int) {
    if done == 0 && flags & MSG_NOSIGNAL == 0 {
        exit::stop_if_exiting();
        signal::raise_broken_pipe();
    }
}

#[cold]
fn must_restart(socket: &Socket, fd: Fd) -> bool {
    signal::all_restart() && !socket.lock().common().descriptors.contains(fd)
}

/// Lets the kernel serve what is left of a transfer, and returns how many bytes it has moved. `None` means that
/// it has reported the end of the stream, and that the route has bytes which come before that.
#[inline(always)]
fn finish_in_kernel<T: Transfer>(
    (socket, fd): (&Socket, Fd),
    mut locked: Locked,
    transfer: &mut T,
    wait: Option<&mut CallWait>,
    original: Option<&mut (dyn FnMut() -> Result<usize> + '_)>,
) -> Option<Result<usize>> {
    let live = locked.common().descriptors.live(fd);
    let last = match original.filter(|_| transfer.taken() == 0 && live == fd) {
        Some(original) if wait.is_none() => kernel_call(socket, locked, fd, transfer.kernel_op(), original),
        original => resume_in_kernel((socket, fd), locked, transfer, wait, original),
    };
    if T::DIRECTION == Direction::Receive { judge_kernel_read((socket, fd), last) } else { Some(last) }
}

/// Lets the route correct the result of a kernel read. See `Kind::judge_end_of_input`.
#[inline(always)]
pub fn judge_kernel_read((socket, fd): (&Socket, Fd), last: Result<usize>) -> Option<Result<usize>> {
    if !matches!(last, Ok(1..) | Err(Errno::AGAIN | Errno::INTR)) && socket.may_have_own_events() {
        return socket.call(fd, |kind, cx| kind.judge_end_of_input(cx, last));
    }
    Some(last)
}

/// For a call that has waited or moved bytes already, neither of which the kernel knows.
#[inline(never)]
fn resume_in_kernel<T: Transfer>(
    (socket, fd): (&Socket, Fd),
    mut locked: Locked,
    transfer: &mut T,
    wait: Option<&mut CallWait>,
    original: Option<&mut (dyn FnMut() -> Result<usize> + '_)>,
) -> Result<usize> {
    let (live, has_moved) = (locked.common().descriptors.live(fd), transfer.has_moved());
    let (flags, blocks) = (transfer.call().flags(), transfer.call().blocks());
    // A `poll` comes first where the kernel's own wait would be wrong: its timer would start afresh, or a handler would
    // restart a read that has bytes to return or whose descriptor is gone.
    let first_poll = match wait.as_deref().and_then(CallWait::deadline) {
        Some(deadline) => Some(deadline.remaining()),
        None if T::DIRECTION == Direction::Receive && blocks && (transfer.taken() != 0 || live != fd) => {
            Some(locked.call(fd, |_, cx| cx.timeout(Direction::Receive)))
        }
        None => None,
    };
    let mut wait = wait.filter(|_| blocks);
    // A handler could run unnoticed between our last check and the system call of the program's own function.
    let original = original.filter(|_| wait.is_none() || transfer.needs_original());
    kernel_call(socket, locked, fd, transfer.kernel_op(), || {
        let mut was_interrupted = false;
        let mut is_interrupted = || {
            was_interrupted = wait.as_mut().is_some_and(|wait| wait.is_interrupted(has_moved));
            was_interrupted
        };
        let entry = pollfd { fd: live.0, events: T::DIRECTION.interest() as i16, revents: 0 };
        let polled = first_poll.map_or(Ok(1), |timeout| poll_unless(&mut is_interrupted, &mut [entry], timeout, None));
        let result = match (polled, original) {
            (Ok(0), _) => Err(Errno::AGAIN),
            (Ok(_), Some(_)) if is_interrupted() => Err(Errno::INTR),
            (Ok(_), Some(original)) => original(),
            (Ok(_), None) => transfer.resume(live, flags, &mut is_interrupted),
            (failure, _) => failure,
        };
        if !was_interrupted || transfer.needs_original() {
            return result;
        }
        // A signal ends only a call that would block. The handler may have closed the descriptor.
        match transfer.resume(socket.call(fd, |_, cx| cx.fd()), flags | MSG_DONTWAIT, &mut || false) {
            Err(Errno::AGAIN | Errno::BADF) => Err(Errno::INTR),
            result => result,
        }
    })
}

/// What a call returns that has moved `done` bytes before its last step.
pub fn conclude(socket: &Socket, done: usize, last: Result<usize>) -> Result<usize> {
    match last {
        Ok(more) => Ok(done + more),
        Err(error) if done == 0 => Err(error),
        Err(error) => {
            defer_error(socket, error);
            Ok(done)
        }
    }
}

/// Keeps a connection's error for the next call, since the kernel reports it only once. A datagram socket's error
/// concerns one message only.
pub fn defer_error(socket: &Socket, error: Errno) {
    if !socket.is_datagram()
        && [Errno::CONNRESET, Errno::TIMEDOUT, Errno::HOSTUNREACH, Errno::NETUNREACH].contains(&error)
    {
        socket.lock().common().kernel.defer_error(error);
    }
}

/// For a call that is all or nothing, such as `accept`. It repeats `attempt` for as long as that fails with `EAGAIN`
/// and the call `blocks`. `attempt` is called with no lock held.
pub fn retry<R>(
    (socket, fd): (&Socket, Fd),
    direction: Direction,
    blocks: bool,
    mut attempt: impl FnMut() -> Result<R>,
) -> Result<R> {
    let mut wait = None::<CallWait>;
    loop {
        match attempt() {
            Err(Errno::AGAIN) if blocks => {
                wait.get_or_insert_with(|| CallWait::new(socket, fd, direction, direction.interest())).on_gate(false)?
            }
            result => {
                wait.as_ref().inspect(|wait| wait.finish());
                return result;
            }
        }
    }
}
