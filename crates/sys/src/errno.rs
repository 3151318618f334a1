//! The C convention for errors.
#![allow(unsafe_code)]

use crate::{Errno, Result};
use libc::c_int;

pub fn get() -> c_int {
    // SAFETY: libc returns the address of the calling thread's `errno`.
    unsafe { *libc::__errno_location() }
}

pub fn set(value: c_int) {
    // SAFETY: as in `get`.
    unsafe { *libc::__errno_location() = value }
}

pub fn from_code(code: c_int) -> Errno {
    // `Errno::from_raw_os_error` panics for a number outside the kernel's range.
    if (1..4096).contains(&code) { Errno::from_raw_os_error(code) } else { Errno::IO }
}

/// Reads the result of a libc call that returns a count, or -1 with `errno`.
pub fn check<T: TryInto<usize>>(returned: T) -> Result<usize> {
    returned.try_into().map_err(|_| from_code(get()))
}
