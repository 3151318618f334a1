//! The short way of a transfer on a connection that has only ever used TCP: count it, and make the program's own call.
//!
//! The kernel's TCP code pushes ours out of the processor's caches and branch predictor, so each taken branch and each
//! frame costs far more than its instructions. This way is therefore one straight line, and declines all that is unusual.

use super::kernel_turn::judge_kernel_read;
use crate::common::urings;
use crate::exit;
use crate::interface::{KernelCall, KernelOp};
use crate::socket::{Locked, SOCKETS, Socket};
use libc::{MSG_DONTWAIT, MSG_MORE, MSG_NOSIGNAL, MSG_WAITALL, c_int};
use runtime::table::Handle;
use runtime::{critical, thread};
use std::hint::cold_path;
use sys::{Fd, Result};

/// Keeps the socket alive, and ends the count of a call that is cancelled or that a signal handler jumps out of.
struct CountedCall {
    socket: Handle<Socket>,
    fd: Fd,
    call: KernelCall,
}

impl Drop for CountedCall {
    #[inline(always)]
    fn drop(&mut self) {
        if self.call.moved.is_none() {
            end_generally(self.socket.lock(), self.fd, &self.call);
        }
    }
}

#[cold]
#[inline(never)]
fn end_generally(mut locked: Locked, fd: Fd, call: &KernelCall) {
    locked.call(fd, |kind, cx| kind.end_kernel_call(cx, call));
}

/// `None` means that nothing has moved, and that the call must take the general way.
#[inline(always)]
pub fn send(fd: Fd, flags: c_int, original: impl FnOnce() -> Result<usize>) -> Option<Result<usize>> {
    if flags & !(MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE) != 0 || urings::has_unseen_submissions() {
        cold_path();
        return None;
    }
    transfer(fd, KernelOp::Send, flags, original)
}

/// Like `send`. The call must have room for at least one byte.
#[inline(always)]
pub fn receive(fd: Fd, flags: c_int, original: impl FnOnce() -> Result<usize>) -> Option<Result<usize>> {
    if flags & !(MSG_DONTWAIT | MSG_NOSIGNAL | MSG_WAITALL) != 0 {
        cold_path();
        return None;
    }
    transfer(fd, KernelOp::Receive, flags, original)
}

#[inline(always)]
fn transfer(fd: Fd, op: KernelOp, flags: c_int, original: impl FnOnce() -> Result<usize>) -> Option<Result<usize>> {
    critical::section(
        #[inline(always)]
        || {
            let socket = SOCKETS.get(fd.0)?;
            let Some(call) = begin(&socket, fd, op, flags) else {
                cold_path();
                return None;
            };
            thread::note_kernel_call();
            critical::guarded(
                CountedCall { socket, fd, call },
                #[inline(always)]
                |CountedCall { socket, call, .. }| {
                    let result = critical::interruptible(original);
                    call.moved = Some(result.unwrap_or(0));
                    end(socket, fd, KernelCall { op, began: None, moved: call.moved });
                    // Another thread may have promoted the connection while this one was blocked.
                    let result =
                        if op == KernelOp::Receive { judge_kernel_read((socket, fd), result) } else { Some(result) };
                    exit::stop_if_exiting();
                    result
                },
            )
        },
    )
}

#[inline(always)]
fn begin(socket: &Socket, fd: Fd, op: KernelOp, flags: c_int) -> Option<KernelCall> {
    if socket.may_have_own_events() || !socket.fork_switch().is_settled() {
        return None;
    }
    let mut locked = socket.lock();
    let (kind, common) = locked.parts();
    let owes_probe = op == KernelOp::Send && common.kernel.probes().is_due();
    if !kind.is_plain_tcp(common)
        || owes_probe
        || common.kernel.has_deferred_error()
        || !common.descriptors.contains(fd)
    {
        return None;
    }
    common.watchers.note_wait(op == KernelOp::Receive && common.preferences.blocks(flags));
    Some(locked.call_exactly(
        fd,
        #[inline(always)]
        |kind, cx| kind.begin_kernel_call(cx, op),
    ))
}

#[inline(always)]
fn end(socket: &Socket, fd: Fd, call: KernelCall) {
    let mut locked = socket.lock();
    let (kind, mut cx) = locked.enter(fd);
    // Both branches do the same. In the first, the compiler leaves out the code of all other routes.
    if kind.is_plain_tcp(&cx) { kind.end_kernel_call(&mut cx, &call) } else { end_generally(locked, fd, &call) }
}
