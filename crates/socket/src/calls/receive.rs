//! `recv` and its relatives.

use super::driver::drive;
use super::fork_mode;
use super::kernel_call::{Original, kernel_call, pass_through};
use super::kernel_turn::judge_kernel_read;
use crate::interface::{INPUT, KernelOp, Read, SplitCall, Step};
use crate::kinds::Kind;
use crate::socket::Socket;
use libc::{MSG_DONTWAIT, MSG_ERRQUEUE, MSG_OOB, MSG_PEEK, MSG_TRUNC, MSG_WAITALL, c_int};
use sys::buffer::Sink;
use sys::{Errno, Fd, Result, tcp};

/// Serves any receiving call on a stream. `sink` is an error if the program's buffers are bad.
#[inline(always)]
pub fn receive(socket: &Socket, fd: Fd, sink: Result<Sink>, flags: c_int, original: Original) -> Result<usize> {
    // Neither is part of the stream.
    if flags & (MSG_OOB | MSG_ERRQUEUE) != 0 {
        if flags & MSG_ERRQUEUE != 0 {
            socket.call(fd, |_, cx| cx.attachments().error_queue().leave_to_program(cx.fd()));
        }
        return pass_through(original);
    }
    fork_mode::switch_if_due(socket, fd)?;
    let outcome = match sink {
        Ok(sink) if sink.remaining() != 0 => {
            return drive((socket, fd), &mut Read::new(sink, flags), INPUT, Some(original), Kind::try_recv);
        }
        Ok(_) => Ok(0),
        Err(Errno::FAULT) => Err(Errno::FAULT),
        Err(error) => return Err(error),
    };
    // The kernel waits for input as usual, and only then finds that it has nowhere to put it.
    let op = if flags & MSG_PEEK != 0 { KernelOp::Peek } else { KernelOp::Receive };
    await_input(socket, fd, flags, op, original).unwrap_or(outcome)
}

/// Waits for the input of a later message of `recvmmsg`. Unlike a new call, that wait is never restarted after a signal.
#[cold]
pub fn await_next_message(socket: &Socket, fd: Fd, flags: c_int, parts: SplitCall) -> Result<()> {
    if socket.is_datagram() || flags & (MSG_DONTWAIT | MSG_OOB | MSG_ERRQUEUE) != 0 {
        return Ok(());
    }
    let mut peek = Read::new(Sink::discarding(1), MSG_PEEK | MSG_TRUNC);
    peek.parts = Some(parts);
    drive((socket, fd), &mut peek, INPUT, None, Kind::try_recv).map(drop)
}

/// For a call whose bytes we cannot copy ourselves. The kernel serves it with `original` if its bytes are the next.
/// Otherwise this waits as the call would, and returns `None` once there is something to read.
#[cold]
pub fn await_input(socket: &Socket, fd: Fd, flags: c_int, op: KernelOp, original: Original) -> Option<Result<usize>> {
    let new_peek = || {
        let mut peek = Read::new(Sink::discarding(1), flags & !MSG_WAITALL | MSG_PEEK | MSG_TRUNC);
        peek.call.forbid_spin();
        peek
    };
    let (mut locked, mut peek) = (socket.lock(), new_peek());
    if !locked.common().descriptors.contains(fd) {
        drop(locked);
        return Some(pass_through(original));
    }
    let step = locked.call(fd, |kind, cx| {
        peek.call.set_blocks(kind.blocks(cx, flags));
        kind.try_recv(cx, &mut peek)
    });
    match step {
        Step::Moved => None,
        Step::Ended => Some(Ok(0)),
        Step::Failed(error) => Some(Err(error)),
        Step::UseKernel => match kernel_call(socket, locked, fd, op, original) {
            // A call without a buffer returns zero as soon as there is input.
            Ok(0) if !socket.may_have_own_events() || tcp::unread(fd) != 0 || tcp::is_receiving(fd) => Some(Ok(0)),
            last @ (Ok(_) | Err(Errno::CONNRESET)) => judge_kernel_read((socket, fd), last),
            // A splice can also fail for its pipe's sake.
            failure => Some(failure),
        },
        Step::WouldBlock | Step::KernelFull | Step::Spin(_) | Step::Nap(..) => {
            drop(locked);
            Some(drive((socket, fd), &mut new_peek(), INPUT, None, Kind::try_recv))
                .filter(|peeked| !matches!(peeked, Ok(1..)))
        }
    }
}
