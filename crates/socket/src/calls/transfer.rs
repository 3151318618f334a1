//! Sends and receives behind one interface, so that the driver is the same for both.

use crate::interface::{CallState, Direction, KernelOp, Payload, Read, SplitCall, Write};
use libc::{MSG_NOSIGNAL, c_int};
use runtime::transfer_unless;
use sys::kernel::Rest;
use sys::{Fd, Result};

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
    /// Takes `count` bytes that the kernel has moved as done, if the call then waits for more.
    fn go_on_after(&mut self, count: usize) -> bool;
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

    fn go_on_after(&mut self, count: usize) -> bool {
        let wants_more = self.wants_all() && count < self.sink().remaining();
        if wants_more {
            self.sink().skip(count);
        }
        wants_more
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

    fn go_on_after(&mut self, count: usize) -> bool {
        let Payload::Bytes(source) = self.payload() else { return false };
        let wants_more = count < source.remaining();
        if wants_more {
            source.skip(count);
        }
        wants_more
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
