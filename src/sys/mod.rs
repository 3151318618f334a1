//! The operating system and the C libraries, behind safe types.

pub mod buffer;
pub mod clock;
pub mod critical;
pub mod detach;
pub mod diag;
pub mod errno;
#[cfg(any(fuzzing, all(test, not(loom))))]
pub mod fuzz;
pub mod heap;
pub mod kernel;
pub mod lock;
pub mod log;
pub mod memory;
pub mod private;
pub mod process;
pub mod real;
pub mod reserve;
pub mod scope;
pub mod semaphore;
pub mod settings;
pub mod signal;
pub mod slots;
pub mod sync;
pub mod sysv;
pub mod table;
pub mod tcp;
pub mod thread;
pub mod upstream;
pub mod verbs;

use rustix::fd::{AsFd, BorrowedFd, RawFd};
pub use rustix::io::{Errno, Result};

/// A descriptor number of the program's. It may be closed at any time, and then calls fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fd(pub RawFd);

impl AsFd for Fd {
    #[allow(unsafe_code)]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the number only ever reaches the kernel, which checks it. `BorrowedFd` cannot
        // hold a negative number, so one that is never open takes its place.
        unsafe { BorrowedFd::borrow_raw(if self.0 < 0 { RawFd::MAX } else { self.0 }) }
    }
}
