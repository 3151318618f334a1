//! Reads a stream that may have headers left in it, for a process of our own.

use super::shared::Shared;
use super::stream::Stream;
use rdma::promotion::{Inbound, Leftover, NextInput};
use sys::buffer::Sink;
use sys::{Fd, Result, tcp};

pub struct Unframer {
    pub(super) shared: Shared,
    pub(super) stock: Leftover,
}

impl Unframer {
    pub(super) fn step<R>(&mut self, fd: Fd, step: impl FnOnce(&mut Inbound, &mut Stream, &mut Leftover) -> R) -> R {
        let mut inbound = Inbound::default();
        let turn = self.shared.load(&mut inbound);
        let result = step(&mut inbound, &mut Stream::new(fd, false), &mut self.stock);
        turn.store(&inbound);
        result
    }

    /// Like a non-blocking `recv`.
    pub fn receive(&mut self, fd: Fd, buffer: &mut [u8]) -> Result<usize> {
        let counts =
            self.step(fd, |inbound, stream, stock| inbound.receive(stream, stock, &mut Sink::from_slice(buffer)));
        counts.map(|[slow, fast]| slow + fast)
    }

    /// Whether a poll of the socket would show bytes that are only the start of a header.
    pub fn awaits_rest(&mut self, fd: Fd) -> bool {
        self.step(fd, Inbound::advance) == NextInput::Wait && tcp::unread(fd) != 0
    }

    /// Whether `receive` has something that a poll of the socket would not show.
    pub fn has_ready(&mut self, fd: Fd) -> bool {
        matches!(self.step(fd, Inbound::advance), NextInput::Fast(_) | NextInput::Reset)
    }
}
