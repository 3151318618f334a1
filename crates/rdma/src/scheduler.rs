//! Lets any thread ask the service thread to look at a connection.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::event::{EventfdFlags, eventfd};

use crate::verbs::Uninherited;
use runtime::lock::Lock;
use sys::Result;

/// Identifies a connection or a listener in events. Tokens are never reused, so a late event cannot reach the wrong
/// one.
pub type Token = usize;

/// The token of the scheduler's eventfd.
pub const WAKE: Token = 0;
/// The token of the connection manager's event channel.
pub const MANAGER: Token = 1;

pub struct Scheduler {
    eventfd: Uninherited,
    next_token: AtomicUsize,
    requests: Lock<Vec<Token>>,
}

impl Scheduler {
    pub fn new() -> Result<Self> {
        Ok(Self {
            eventfd: Uninherited::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)?,
            next_token: AtomicUsize::new(MANAGER + 1),
            requests: Lock::default(),
        })
    }

    pub fn new_token(&self) -> Token {
        self.next_token.fetch_add(1, Ordering::Relaxed)
    }

    pub fn request_service(&self, token: Token) {
        let mut requests = self.requests.lock();
        requests.push(token);
        // Only the first request writes the eventfd. The service thread takes the whole list when it wakes.
        if requests.len() == 1 {
            drop(requests);
            self.wake();
        }
    }

    /// Moves the tokens that were passed to `request_service` into `due`.
    pub fn take_requests(&self, due: &mut Vec<Token>) {
        due.append(&mut self.requests.lock());
    }

    #[cfg(any(test, feature = "sim"))]
    pub fn has_requests(&self) -> bool {
        !self.requests.lock().is_empty()
    }

    /// Readable from a `wake` until the next `clear_wake`.
    pub fn wake_fd(&self) -> BorrowedFd<'_> {
        self.eventfd.as_fd()
    }

    pub fn wake(&self) {
        let _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
    }

    pub fn clear_wake(&self) {
        let _ = rustix::io::read(&self.eventfd, &mut [0; 8]);
    }
}
