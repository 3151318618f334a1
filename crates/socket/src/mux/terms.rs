//! What a program asks of one wait, and who has answered it.

use std::time::Duration;
use sys::clock::Deadline;
use sys::kernel::Mask;

/// The timeout and the signal mask of one wait.
pub struct Terms<'a> {
    timeout: Option<Duration>,
    mask: Mask<'a>,
    /// Set on first need, so that a wait which is over at once reads no clock.
    deadline: Option<Deadline>,
    /// The wait must fail with `EBADF`, rather than sleep, if one of its descriptors is closed already.
    must_check_numbers: bool,
}

impl<'a> Terms<'a> {
    #[inline]
    pub fn new(timeout: Option<Duration>, mask: Mask<'a>) -> Self {
        Self { timeout, mask, deadline: None, must_check_numbers: false }
    }

    #[inline]
    pub(super) fn mask(&self) -> Mask<'a> {
        self.mask
    }

    #[inline]
    pub(super) fn start_clock(&mut self) {
        if self.deadline.is_none() {
            self.deadline = Some(Deadline::after(self.timeout));
        }
    }

    pub(super) fn demand_open_numbers(&mut self) {
        self.must_check_numbers = true;
    }

    #[inline]
    pub(super) fn must_check_numbers(&self) -> bool {
        self.must_check_numbers
    }

    /// The kernel has found all descriptors open.
    #[inline]
    pub(super) fn note_numbers_open(&mut self) {
        self.must_check_numbers = false;
    }

    /// `None` is for ever.
    #[inline]
    pub fn remaining(&self) -> Option<Duration> {
        self.deadline.map_or(self.timeout, Deadline::remaining)
    }

    #[inline]
    pub(super) fn timeout(&self) -> Option<Duration> {
        self.timeout
    }

    #[inline]
    pub(super) fn has_expired(&self) -> bool {
        self.remaining() == Some(Duration::ZERO)
    }
}

/// The number of ready descriptors, and who has found it.
pub enum Answer {
    /// libc's call has produced this count, and has written its results into the program's buffers.
    Original(usize),
    Ours(usize),
}

impl Answer {
    #[inline]
    pub fn count(self) -> usize {
        let (Self::Original(count) | Self::Ours(count)) = self;
        count
    }
}
