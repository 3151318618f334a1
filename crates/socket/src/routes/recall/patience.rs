//! How long reads may wait for recalled bytes.

use super::LONGEST_WAIT_FOR_OTHERS;
use std::time::Duration;
use sys::clock::{self, Deadline};
use sys::{Fd, kernel};

/// Limits how long reads wait for recalled bytes in all, so that a peer cannot hold up an event loop again and again.
#[derive(Default)]
pub struct Patience {
    used: Duration,
    renewal: Option<Deadline>,
}

impl Patience {
    const RENEWED_AFTER: Duration = Duration::from_secs(10);

    /// Returns whether the socket has turned readable.
    pub fn await_input(&mut self, fd: Fd) -> bool {
        if self.renewal.is_none_or(Deadline::has_passed) {
            *self = Self { used: Duration::ZERO, renewal: Some(Deadline::after(Some(Self::RENEWED_AFTER))) };
        }
        let (start, left) = (clock::now(), LONGEST_WAIT_FOR_OTHERS.saturating_sub(self.used));
        let is_readable = !left.is_zero() && kernel::await_input(fd, Deadline::after(Some(left)));
        self.used += clock::now() - start;
        is_readable
    }
}
