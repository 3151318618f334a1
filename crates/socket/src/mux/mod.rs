//! poll, select and epoll over any mix of fast sockets and other descriptors.

pub mod descriptors;
pub mod epoll;
mod pace;
pub mod poll;
pub mod process;
pub mod select;
#[cfg(test)]
#[cfg(not(loom))]
mod stress;
mod survey;

use std::time::Duration;
use sys::clock::Deadline;
use sys::kernel::Mask;

/// The terms of one wait.
pub struct Terms<'a> {
    timeout: Option<Duration>,
    mask: Mask<'a>,
    /// Set on first need: a wait that is over at once reads no clock.
    deadline: Option<Deadline>,
}

impl<'a> Terms<'a> {
    pub fn new(timeout: Option<Duration>, mask: Mask<'a>) -> Self {
        Self { timeout, mask, deadline: None }
    }

    fn start_clock(&mut self) {
        if self.deadline.is_none() {
            self.deadline = Some(Deadline::after(self.timeout));
        }
    }

    /// `None` is for ever.
    pub fn remaining(&self) -> Option<Duration> {
        self.deadline.map_or(self.timeout, Deadline::remaining)
    }

    fn has_expired(&self) -> bool {
        self.remaining() == Some(Duration::ZERO)
    }
}

/// Who answered a wait.
pub enum Answer {
    /// The program's own call, which has filled in its arguments.
    Original(usize),
    Ours(usize),
}

impl Answer {
    pub fn count(self) -> usize {
        let (Self::Original(count) | Self::Ours(count)) = self;
        count
    }
}
