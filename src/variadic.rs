//! Hooks that stable Rust can write only in assembly: those with variable arguments, and those that must leave no frame.

use super::bypasses::{prepare_dlmopen, prepare_dlopen};
use super::{processes, startup, stdio};
use libc::{c_char, c_int, c_void};
use runtime::signal;
use std::arch::naked_asm;
use sys::real::{Strings, symbols};

/// Exports `$name`, which calls `$target` with its first argument and an array of all the others.
/// The register arguments are pushed so that they join those on the stack.
macro_rules! gathering {
    ($name:ident => $target:ident) => {
        #[cfg_attr(not(test), unsafe(no_mangle))]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            naked_asm!(
                "pop rax",
                "push r9; push r8; push rcx; push rdx; push rsi",
                "mov rsi, rsp",
                "push rax",
                "call {}",
                "pop rcx",
                "add rsp, 40",
                "push rcx",
                "ret",
                sym $target,
            );
            #[cfg(target_arch = "aarch64")]
            naked_asm!(
                "stp x6, x7, [sp, -16]!; stp x4, x5, [sp, -16]!; stp x2, x3, [sp, -16]!; stp x30, x1, [sp, -16]!",
                "add x1, sp, 8",
                "bl {}",
                "ldr x30, [sp], 64",
                "ret",
                sym $target,
            );
        }
    };
}

gathering!(execl => execl_gathered);
gathering!(execlp => execlp_gathered);
gathering!(execle => execle_gathered);
forwarding!(vfork => prepare_vfork);
forwarding!(__vfork => prepare_vfork);
// These look at their return address to find the module that has called them.
forwarding!(dlopen => prepare_dlopen);
forwarding!(dlmopen => prepare_dlmopen);
forwarding!(dl_iterate_phdr => startup::prepare_listing);
forwarding!(dprintf => prepare_dprintf);
forwarding!(__dprintf_chk => prepare_dprintf_chk);
saving_context!(before_saving: setjmp _setjmp __sigsetjmp getcontext swapcontext);

#[inline(always)]
fn before_saving() {
    if signal::is_wrapping() {
        signal::before_context_is_saved();
    }
}

unsafe extern "C" fn execl_gathered(path: *const c_char, arguments: Strings) -> c_int {
    // SAFETY: the caller of `execl` ends its arguments with a null pointer.
    unsafe { processes::execv(path, arguments) }
}

unsafe extern "C" fn execlp_gathered(file: *const c_char, arguments: Strings) -> c_int {
    // SAFETY: as above.
    unsafe { processes::execvp(file, arguments) }
}

unsafe extern "C" fn execle_gathered(path: *const c_char, arguments: Strings) -> c_int {
    // SAFETY: the caller of `execle` puts the environment after the null pointer.
    unsafe {
        let mut end = arguments;
        while !end.read().is_null() {
            end = end.add(1);
        }
        processes::execve(path, arguments, end.add(1).cast::<Strings>().read())
    }
}

extern "C" fn prepare_dprintf(fd: c_int) -> *mut c_void {
    stdio::before_printing(fd);
    symbols::dprintf.address()
}

extern "C" fn prepare_dprintf_chk(fd: c_int) -> *mut c_void {
    stdio::before_printing(fd);
    symbols::__dprintf_chk.address()
}

extern "C" fn prepare_vfork() -> *mut c_void {
    processes::before_sharing_memory();
    symbols::vfork.address()
}
