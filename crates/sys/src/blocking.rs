//! A blocking system call that does not begin if a signal handler has run since its caller last checked.
//!
//! A handler could run between any check and the call, and the thread would then sleep although its call should end.
//! Blocking signals would prevent that, for two more system calls. Instead the last check and the call are a few known
//! instructions, and a handler that has interrupted those makes the thread leave them.
#![allow(unsafe_code)]

use crate::context::Interrupted;
use crate::{Result, inline};
use libc::{c_int, c_long};
use std::arch::global_asm;
use std::sync::atomic::AtomicU32;

/// The kernel's own `ERESTARTSYS`, which no system call returns.
const NOT_BEGUN: isize = -512;

macro_rules! define {
    ([$($check:literal,)*] $call:literal, $give_up:literal) => {
        global_asm!(
            ".pushsection .text.rsrs_blocking_call,\"ax\",@progbits",
            ".irp name, rsrs_blocking_call, rsrs_blocking_call_made, rsrs_blocking_call_given_up",
            ".globl \\name",
            ".hidden \\name",
            ".endr",
            ".balign 16",
            ".type rsrs_blocking_call,@function",
            "rsrs_blocking_call:",
            ".cfi_startproc",
            $($check,)*
            $call,
            "rsrs_blocking_call_made:",
            "ret",
            "rsrs_blocking_call_given_up:",
            $give_up,
            "ret",
            ".cfi_endproc",
            ".size rsrs_blocking_call, . - rsrs_blocking_call",
            ".popsection",
            not_begun = const NOT_BEGUN,
        );
    };
}

#[cfg(target_arch = "x86_64")]
define!(
    [
        "cmp [rsi], edx",
        "jne rsrs_blocking_call_given_up",
        "mov rax, rcx",
        "mov r9, [rdi + 40]; mov r8, [rdi + 32]; mov r10, [rdi + 24]",
        "mov rdx, [rdi + 16]; mov rsi, [rdi + 8]; mov rdi, [rdi]",
    ]
    "syscall",
    "mov rax, {not_begun}"
);
#[cfg(target_arch = "aarch64")]
define!(
    [
        "ldr w9, [x1]",
        "cmp w9, w2",
        "b.ne rsrs_blocking_call_given_up",
        "mov x8, x3",
        "ldp x4, x5, [x0, 32]; ldp x2, x3, [x0, 16]; ldp x0, x1, [x0]",
    ]
    "svc 0",
    "mov x0, {not_begun}"
);

unsafe extern "C-unwind" {
    fn rsrs_blocking_call(arguments: &[usize; 6], handlers_run: &AtomicU32, seen: u32, number: c_long) -> isize;
    fn rsrs_blocking_call_made();
    fn rsrs_blocking_call_given_up();
    fn pthread_setcanceltype(kind: c_int, old: *mut c_int) -> c_int;
}

/// Makes the system call, as a cancellation point. `None` means that it has had no effect: `handlers_run` differs from
/// `seen`, or a handler has called [`give_up_unless_made`].
///
/// # Safety
/// The arguments must be valid for system call `number`.
// A cancellation can unwind from any instruction in here, so this frame must have nothing to drop.
#[inline(never)]
pub unsafe fn call(
    number: c_long,
    arguments: &[usize; 6],
    handlers_run: &AtomicU32,
    seen: u32,
) -> Option<Result<usize>> {
    const PTHREAD_CANCEL_ASYNCHRONOUS: c_int = 1;
    let mut old = 0;
    // SAFETY: the pointers are to a live integer, or vouched for by the caller.
    let returned = unsafe {
        pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, &raw mut old);
        let returned = rsrs_blocking_call(arguments, handlers_run, seen, number);
        pthread_setcanceltype(old, &raw mut old);
        returned
    };
    if returned == NOT_BEGUN { None } else { Some(inline::decode(returned)) }
}

/// For a signal handler. It also catches a call that the kernel is about to restart.
pub fn give_up_unless_made(interrupted: Interrupted) {
    let (start, end) = (rsrs_blocking_call as *const () as usize, rsrs_blocking_call_made as *const () as usize);
    if (start..end).contains(&interrupted.position()) {
        // SAFETY: the function leaves the stack alone, so it can return from anywhere.
        unsafe { interrupted.continue_at(rsrs_blocking_call_given_up as *const () as usize) };
    }
}
