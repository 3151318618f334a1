//! System calls and libc, behind safe types. Nothing here takes a lock or logs.

pub mod blocking;
pub mod buffer;
pub mod clock;
pub mod context;
pub mod copy;
pub mod diag;
pub mod elf;
pub mod errno;
pub mod frame;
mod inline;
pub mod kernel;
pub mod memlock;
pub mod memory;
pub mod process;
pub mod real;
pub mod rights;
pub mod routing;
pub mod seccomp;
pub mod socket_table;
pub mod sysv;
pub mod tasks;
pub mod tcp;
pub mod tunnel;

use rustix::fd::{AsFd, BorrowedFd, RawFd};
pub use rustix::io::{Errno, Result};

/// The address family of InfiniBand, which the `libc` crate lacks.
pub const AF_IB: libc::c_int = 27;

/// A descriptor number that the program owns. Another of its threads may close it at any time, and our calls on it
/// then fail with `EBADF` or reach whatever took the number.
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
