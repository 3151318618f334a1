//! The blocking driver. It turns attempts that never block into POSIX calls, so that no route need know about
//! timeouts, signals, `MSG_WAITALL`, SIGPIPE and partial results.

use super::kernel_call::{Original, pass_through};
use super::kernel_turn::finish_in_kernel;
use super::transfer::Transfer;
use super::wait::CallWait;
use crate::common::Context;
use crate::exit;
use crate::interface::{Direction, Step};
use crate::kinds::Kind;
use crate::socket::Socket;
use libc::{MSG_NOSIGNAL, c_int};
use runtime::signal;
use sys::{Errno, Fd, Result};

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
                if T::DIRECTION == Direction::Receive && blocks && transfer.taken() != 0 {
                    let timeout = || locked.call(fd, |_, cx| cx.timeout(Direction::Receive));
                    wait.get_or_insert_with(new_wait).start_clock(timeout);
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
