//! The ways in which a hook becomes a symbol of the library.

/// Exports each function under all its names. Unit tests export nothing, or they would be hooked.
macro_rules! export {
    ($(fn $($name:ident)|+ ($($argument:ident: $type:ty),* $(,)?) -> $result:ty $body:block)*) => {
        $(export!(@each [$($name)+] ($($argument: $type),*) -> $result $body);)*
    };
    (@each [$first:ident $($alias:ident)*] $signature:tt -> $result:ty $body:block) => {
        export!(@body $first $signature -> $result $body);
        export!(@name $first $first $signature -> $result);
        $(export!(@name $alias $first $signature -> $result);)*
    };
    (@body $first:ident ($($argument:ident: $type:ty),*) -> $result:ty $body:block) => {
        #[inline]
        #[allow(unused_unsafe, non_snake_case, clippy::unused_unit)]
        pub(super) unsafe fn $first($($argument: $type),*) -> $result {
            // SAFETY: the C caller keeps the contract of the function that this one stands for, and
            // the body uses its pointers only as that function would.
            unsafe { $body }
        }
    };
    (@name $name:ident $first:ident $signature:tt -> $result:ty) => {
        const _: () = {
            if_rsocket_call!($name {
                export!(@function ours $first $signature -> $result,);
                dispatching!($name => ours);
            } else {
                export!(@function exported $first $signature -> $result,
                    #[cfg_attr(not(test), unsafe(export_name = stringify!($name)))]);
            });
        };
    };
    (@function $function:ident $first:ident ($($argument:ident: $type:ty),*) -> $result:ty, $(#[$export:meta])?) => {
        $(#[$export])?
        #[allow(clippy::unused_unit)]
        unsafe extern "C-unwind" fn $function($($argument: $type),*) -> $result {
            // SAFETY: the same contract as this function's.
            unsafe { $first($($argument),*) }
        }
    };
}

/// Defines `if_rsocket_call`. The first token is a dollar sign, which a macro cannot write into another.
macro_rules! rsocket_calls {
    ($d:tt $($call:ident)*) => {
        macro_rules! if_rsocket_call {
            $(($call { $d($d yes:tt)* } else $d no:tt) => { $d($d yes)* };)*
            ($d other:ident $d yes:tt else { $d($d no:tt)* }) => { $d($d no)* };
        }
    };
}

rsocket_calls!($ raccept rbind rclose rconnect repoll_create repoll_ctl repoll_wait rfcntl rgetpeername rgetsockname
    rgetsockopt riomap riounmap riowrite rlisten rpoll rread rreadv rrecv rrecvfrom rrecvmsg rselect rsend rsendmsg rsendto
    rsetsockopt rshutdown rsocket rwrite rwritev);

/// Exports `$name`, which leads to `$ours` unless another library has a better claim. See `namesakes.rs`.
macro_rules! dispatching {
    ($name:ident => $ours:ident) => {
        static DISPATCH: crate::namesakes::Dispatch =
            crate::namesakes::Dispatch::new(concat!(stringify!($name), "\0"), $ours as *const ());

        #[cfg_attr(not(test), unsafe(export_name = stringify!($name)))]
        #[unsafe(naked)]
        unsafe extern "C" fn exported() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!("lea r11, [rip + {}]", "jmp [r11]", sym DISPATCH);
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!("adrp x16, {0}", "add x16, x16, :lo12:{0}", "ldr x17, [x16]", "br x17", sym DISPATCH);
        }
    };
}

/// Exports `$name`, which shows `$prepare` its first arguments and then jumps, with all arguments
/// as they were, to the address that `$prepare` returns.
macro_rules! forwarding {
    ($name:ident => $prepare:path) => {
        forwarding!(@as #[cfg_attr(not(test), unsafe(no_mangle))] $name => $prepare, "", "");
    };
    // The instructions put other arguments in place for `$prepare`.
    (@as $(#[$export:meta])? $name:ident => $prepare:path, $x86_64:literal, $aarch64:literal) => {
        $(#[$export])?
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!(
                "push rdi; push rsi; push rdx; push rcx; push r8; push r9; push rax",
                "sub rsp, 128",
                ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "movaps [rsp + 16 * \\n], xmm\\n", ".endr",
                $x86_64,
                "call {}",
                "mov r11, rax",
                ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "movaps xmm\\n, [rsp + 16 * \\n]", ".endr",
                "add rsp, 128",
                "pop rax; pop r9; pop r8; pop rcx; pop rdx; pop rsi; pop rdi",
                "jmp r11",
                sym $prepare,
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(
                "sub sp, sp, 208",
                ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "str q\\n, [sp, 16 * \\n]", "str x\\n, [sp, 128 + 8 * \\n]", ".endr",
                "stp x30, x8, [sp, 192]",
                $aarch64,
                "bl {}",
                "mov x16, x0",
                ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "ldr q\\n, [sp, 16 * \\n]", "ldr x\\n, [sp, 128 + 8 * \\n]", ".endr",
                "ldp x30, x8, [sp, 192]",
                "add sp, sp, 208",
                "br x16",
                sym $prepare,
            );
        }
    };
}

/// Exports functions that save the caller's context, and so must see its frame and registers. They take at most two
/// integers or pointers, and some programs call them very often.
macro_rules! saving_context {
    ($before:path: $($name:ident)*) => {
        $(#[cfg_attr(not(test), unsafe(no_mangle))]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            extern "C" fn prepare() -> *mut std::ffi::c_void {
                $before();
                sys::real::symbols::$name.address()
            }
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!("push rdi; push rsi; push rax", "call {}", "pop rsi; pop rsi; pop rdi", "jmp rax", sym prepare);
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(
                "stp x0, x1, [sp, -32]!; str x30, [sp, 16]",
                "bl {}",
                "mov x16, x0",
                "ldr x30, [sp, 16]; ldp x0, x1, [sp], 32",
                "br x16",
                sym prepare,
            );
        })*
    };
}
