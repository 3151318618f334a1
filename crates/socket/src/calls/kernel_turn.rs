//! The rest of a call that its route has left to the kernel, which knows nothing of its bytes, signals and time so far.

use super::kernel_call::kernel_call;
use super::transfer::Transfer;
use super::wait::CallWait;
use crate::interface::{Direction, KernelOp};
use crate::socket::{Locked, Socket};
use libc::{MSG_DONTWAIT, MSG_WAITALL, POLLERR, POLLPRI, pollfd};
use runtime::poll_unless;
use sys::clock::Deadline;
use sys::{Errno, Fd, Result, tcp};

/// Lets the kernel serve what is left of a transfer, and returns how many bytes it has moved. `None` asks for another
/// attempt: the call has time left for more, or the route has bytes which come before the end that the kernel has reported.
#[inline(always)]
pub fn finish_in_kernel<T: Transfer>(
    (socket, fd): (&Socket, Fd),
    mut locked: Locked,
    transfer: &mut T,
    wait: Option<&mut CallWait>,
    original: Option<&mut (dyn FnMut() -> Result<usize> + '_)>,
) -> Option<Result<usize>> {
    let live = locked.common().descriptors.live(fd);
    let last = match original.filter(|_| transfer.taken() == 0 && live == fd) {
        Some(original) if wait.is_none() => kernel_call(socket, locked, fd, transfer.kernel_op(), original),
        original => match wait {
            Some(wait) if wait.deadline().is_some() && can_go_in_steps(transfer) => {
                step_in_kernel((socket, fd), locked, transfer, wait)?
            }
            wait => resume_in_kernel((socket, fd), locked, transfer, wait, original),
        },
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

/// Returns the socket's events, which are none after the timeout. Fails with `EAGAIN` if a read that has bytes stands at the
/// urgent mark, where Linux ends it.
fn await_kernel<T: Transfer>(
    fd: Fd,
    transfer: &mut T,
    mut is_interrupted: impl FnMut() -> bool,
    deadline: Deadline,
) -> Result<i16> {
    let stops_at_mark = T::DIRECTION == Direction::Receive && transfer.taken() != 0;
    let check_mark = || if stops_at_mark && tcp::is_at_mark(fd) { Err(Errno::AGAIN) } else { Ok(()) };
    let mut poll = |more_events| {
        let mut fds = [pollfd { fd: fd.0, events: T::DIRECTION.interest() as i16 | more_events, revents: 0 }];
        let polled = poll_unless(&mut is_interrupted, &mut fds, deadline.remaining(), None);
        check_mark()?;
        polled.map(|_| fds[0].revents)
    };
    check_mark()?;
    match poll(if stops_at_mark { POLLPRI } else { 0 }) {
        // The urgent byte has overtaken others, which must come first.
        Ok(POLLPRI) => poll(0),
        polled => polled,
    }
}

/// `poll` cannot wait for bytes beyond those that a peek has seen.
fn can_go_in_steps<T: Transfer>(transfer: &mut T) -> bool {
    let peeks_at_all = transfer.kernel_op() == KernelOp::Peek && transfer.call().flags() & MSG_WAITALL != 0;
    !peeks_at_all && !transfer.needs_original()
}

/// For a call whose timeout has begun to run. A transfer that blocks would get the whole timeout again, so this one waits
/// in `poll`, and then moves what it can. `None` means that the call wants more, and has time left.
#[cold]
fn step_in_kernel<T: Transfer>(
    (socket, fd): (&Socket, Fd),
    mut locked: Locked,
    transfer: &mut T,
    wait: &mut CallWait,
) -> Option<Result<usize>> {
    let (live, has_moved) = (locked.common().descriptors.live(fd), transfer.has_moved());
    let (flags, deadline, mut may_go_on) = (transfer.call().flags(), wait.deadline()?, false);
    let result = kernel_call(socket, locked, fd, transfer.kernel_op(), || {
        let polled = await_kernel(live, transfer, || wait.is_interrupted(has_moved), deadline);
        if polled == Err(Errno::AGAIN) || (polled == Ok(0) && T::DIRECTION == Direction::Send) {
            return Err(Errno::AGAIN);
        }
        // A handler may have closed the descriptor.
        let live = socket.call(fd, |_, cx| cx.fd());
        match (transfer.resume(live, flags | MSG_DONTWAIT, &mut || false), polled) {
            // A signal ends only a call that would block.
            (Err(Errno::AGAIN | Errno::BADF), Err(error)) => Err(error),
            // A message in the error queue ends every `poll` at once.
            (Err(Errno::AGAIN), Ok(POLLERR)) => transfer.resume(live, flags, &mut || wait.is_interrupted(has_moved)),
            (result, _) => {
                may_go_on = polled.is_ok() && !deadline.has_passed();
                result
            }
        }
    });
    transfer.call().forbid_spin();
    match result {
        Ok(count @ 1..) if may_go_on && transfer.go_on_after(count) => None,
        Err(Errno::AGAIN) if may_go_on => None,
        result => Some(result),
    }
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
    // restart a read that has bytes to return or whose descriptor is gone. None restarts a read that has a timeout.
    let first_poll = match wait.as_deref().and_then(CallWait::deadline) {
        Some(deadline) => Some(deadline),
        None if T::DIRECTION == Direction::Receive && blocks && (transfer.taken() != 0 || live != fd) => {
            locked.call(fd, |_, cx| cx.timeout(Direction::Receive)).is_none().then(|| Deadline::after(None))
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
        let polled = first_poll.map_or(Ok(1), |deadline| await_kernel(live, transfer, &mut is_interrupted, deadline));
        let result = match (polled, original) {
            (Ok(0) | Err(Errno::AGAIN), _) => return Err(Errno::AGAIN),
            (Ok(_), Some(_)) if is_interrupted() => Err(Errno::INTR),
            (Ok(_), Some(original)) => original(),
            (Ok(_), None) => transfer.resume(live, flags, &mut is_interrupted),
            (Err(error), _) => Err(error),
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
