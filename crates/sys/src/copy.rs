//! A `memcpy` that fails, as the kernel's copy does, where the program's buffer has no page.
//!
//! It costs no more than the call. libc's `memcpy` keeps no frame, so the handler of a fault can tell from the return
//! address that this copy was under way, and return from it.
#![allow(unsafe_code)]

use crate::context::Interrupted;
use std::arch::global_asm;

macro_rules! define {
    ([$($call:literal),*] [$($finish:literal),*]) => {
        global_asm!(
            ".pushsection .text.rsrs_copy,\"ax\",@progbits",
            ".globl rsrs_copy, rsrs_copy_returned",
            ".hidden rsrs_copy, rsrs_copy_returned",
            ".balign 16",
            ".type rsrs_copy,@function",
            "rsrs_copy:",
            ".cfi_startproc",
            $($call,)*
            "rsrs_copy_returned:",
            $($finish,)*
            "ret",
            ".cfi_endproc",
            ".size rsrs_copy, . - rsrs_copy",
            ".popsection",
        );
    };
}

#[cfg(target_arch = "x86_64")]
define!(["push rax", ".cfi_adjust_cfa_offset 8", "call [rip + memcpy@GOTPCREL]"] ["pop rcx", ".cfi_adjust_cfa_offset -8"]);
#[cfg(target_arch = "aarch64")]
define!(
    ["str x30, [sp, -16]!", ".cfi_def_cfa_offset 16", ".cfi_offset x30, -16", "bl memcpy"]
    ["ldr x30, [sp], 16", ".cfi_def_cfa_offset 0", ".cfi_restore x30"]
);

unsafe extern "C" {
    /// Returns `to`, or null after a fault.
    fn rsrs_copy(to: *mut u8, from: *const u8, len: usize) -> *mut u8;
    fn rsrs_copy_returned();
}

/// Returns false if a handler has called [`abandon`]. Any part of the target may have been written then.
///
/// # Safety
/// As for `memcpy`, except that pages may be missing.
#[inline(always)]
pub(super) unsafe fn try_copy(to: *mut u8, from: *const u8, len: usize) -> bool {
    // SAFETY: the same contract as this function's.
    !unsafe { rsrs_copy(to, from, len) }.is_null()
}

/// For the handler of a fault in the library's own code. Makes the copy fail if it has caused the fault, and returns
/// whether it has.
pub fn abandon(interrupted: Interrupted) -> bool {
    // SAFETY: our code has a sound stack, and only `memcpy` is ever called from that address.
    unsafe { interrupted.return_zero_to(rsrs_copy_returned as *const () as usize) }
}
