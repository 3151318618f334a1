//! System calls without libc.
#![allow(unsafe_code)]

use crate::{Result, errno};
use libc::{c_int, c_long};
use std::arch::asm;

/// A system call that is made inline, so that no other preloaded library can replace it.
///
/// # Safety
/// The arguments must be valid for system call `number`.
#[inline]
pub unsafe fn raw(number: c_long, [a, b, c, d, e]: [usize; 5]) -> Result<usize> {
    let returned: isize;
    // SAFETY: this is the platform's convention for a system call, and the caller vouches for the arguments.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("syscall", inlateout("rax") number as isize => returned, in("rdi") a, in("rsi") b, in("rdx") c,
            in("r10") d, in("r8") e, in("r9") 0usize, lateout("rcx") _, lateout("r11") _, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("svc 0", in("x8") number, inlateout("x0") a => returned, in("x1") b, in("x2") c, in("x3") d, in("x4") e,
            in("x5") 0usize, options(nostack));
    }
    decode(returned)
}

/// Reads what a system call has left in its register.
#[inline]
pub(super) fn decode(returned: isize) -> Result<usize> {
    if (-4095..0).contains(&returned) { Err(errno::from_code(-returned as c_int)) } else { Ok(returned as usize) }
}
