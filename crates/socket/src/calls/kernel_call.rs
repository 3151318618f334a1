//! A transfer that the kernel socket serves, and that may block.

use crate::exit;
use crate::interface::{KernelCall, KernelOp};
use crate::socket::{Locked, Socket};
use sys::{Fd, Result};

/// The call that the program has made, ready to go to libc unchanged.
pub type Original<'a> = &'a mut dyn FnMut() -> Result<usize>;

/// Counts the call's bytes however it ends: by returning, by cancellation, or by a jump out of a signal handler.
struct CallUnderWay<'a> {
    socket: &'a Socket,
    fd: Fd,
    call: KernelCall,
}

impl Drop for CallUnderWay<'_> {
    fn drop(&mut self) {
        let mut locked = self.socket.lock();
        let (kind, mut cx) = locked.enter(self.fd);
        kind.end_kernel_call(&mut cx, &self.call);
    }
}

/// `locked` has been held since the socket answered `Step::UseKernel`, so that the answer still stands.
#[inline(always)]
pub fn kernel_call(
    socket: &Socket,
    mut locked: Locked,
    fd: Fd,
    op: KernelOp,
    transfer: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    let (kind, mut cx) = locked.enter(fd);
    let call = kind.begin_kernel_call(&mut cx, op);
    drop(locked);
    exit::stop_if_exiting();
    runtime::sleep(CallUnderWay { socket, fd, call }, |under_way| {
        let result = transfer();
        under_way.call.moved = Some(result.unwrap_or(0));
        result
    })
}

/// For a call that moves none of the stream's bytes, or that is no longer on this socket.
#[inline]
pub fn pass_through(original: Original) -> Result<usize> {
    runtime::sleep((), |()| original())
}
