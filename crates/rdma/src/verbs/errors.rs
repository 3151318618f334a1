//! Turns the error conventions of libibverbs into `Result`s.

use std::ffi::c_int;
use std::ptr::NonNull;

use sys::{Errno, errno};

fn last_errno() -> Errno {
    errno::from_code(errno::get())
}

/// Most verbs return the error number, and some return -1 and set errno.
pub fn check(result: c_int) -> Result<(), Errno> {
    match result {
        0 => Ok(()),
        -1 => Err(last_errno()),
        number => Err(errno::from_code(number.saturating_abs())),
    }
}

pub fn created<T>(object: *mut T) -> Result<NonNull<T>, Errno> {
    NonNull::new(object).ok_or_else(last_errno)
}
