//! Hooks that stable Rust can write only in assembly: those with variable arguments, and those that must leave no frame.

use super::bypasses::{prepare_dlmopen, prepare_dlopen};
use super::{processes, stdio};
use libc::{c_char, c_int, c_void};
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

/// Exports `$name`, which shows `$prepare` its first arguments and then jumps, with all arguments
/// as they were, to the address that `$prepare` returns.
macro_rules! forwarding {
    ($name:ident => $prepare:ident) => {
        #[cfg_attr(not(test), unsafe(no_mangle))]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            naked_asm!(
                "push rdi; push rsi; push rdx; push rcx; push r8; push r9; push rax",
                "sub rsp, 128",
                ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "movaps [rsp + 16 * \\n], xmm\\n", ".endr",
                "call {}",
                "mov r11, rax",
                ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "movaps xmm\\n, [rsp + 16 * \\n]", ".endr",
                "add rsp, 128",
                "pop rax; pop r9; pop r8; pop rcx; pop rdx; pop rsi; pop rdi",
                "jmp r11",
                sym $prepare,
            );
            #[cfg(target_arch = "aarch64")]
            naked_asm!(
                "sub sp, sp, 208",
                ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "str q\\n, [sp, 16 * \\n]", "str x\\n, [sp, 128 + 8 * \\n]", ".endr",
                "str x30, [sp, 192]",
                "bl {}",
                "mov x16, x0",
                ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "ldr q\\n, [sp, 16 * \\n]", "ldr x\\n, [sp, 128 + 8 * \\n]", ".endr",
                "ldr x30, [sp, 192]",
                "add sp, sp, 208",
                "br x16",
                sym $prepare,
            );
        }
    };
}

gathering!(execl => execl_gathered);
gathering!(execlp => execlp_gathered);
gathering!(execle => execle_gathered);
forwarding!(vfork => prepare_vfork);
// These two look at their return address to find the module that has called them.
forwarding!(dlopen => prepare_dlopen);
forwarding!(dlmopen => prepare_dlmopen);
forwarding!(dprintf => prepare_dprintf);
forwarding!(__dprintf_chk => prepare_dprintf_chk);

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
    socket::process::replace_sockets_of_dead_peers();
    symbols::vfork.address()
}
