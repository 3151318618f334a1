//! Stands in for libgcc's unwinder, so that the library needs nothing but glibc. Small containers lack `libgcc_s`, and a
//! preloaded library with a missing dependency keeps every program from starting.
//!
//! The library never starts an unwind, since a panic aborts. When `pthread_cancel` or a C++ exception passes through its
//! frames, the standard library asks these functions for each frame's table of destructors, and is told that there is none.
//! So a thread leaves our frames as by `siglongjmp`, and `critical::guarded` cleans up after both.

/// A hidden definition is ours alone. Each returns zero.
macro_rules! stand_in_for {
    ($($name:ident)*) => {
        std::arch::global_asm!(
            ".pushsection .text.rsrs_no_unwinder,\"ax\",@progbits",
            ".balign 4",
            $(
                concat!(".globl ", stringify!($name)),
                concat!(".hidden ", stringify!($name)),
                concat!(".type ", stringify!($name), ",@function"),
                concat!(stringify!($name), ":"),
            )*
            #[cfg(target_arch = "x86_64")]
            "xor eax, eax",
            #[cfg(target_arch = "aarch64")]
            "mov x0, xzr",
            "ret",
            ".popsection",
        );
    };
}

stand_in_for!(
    _Unwind_Backtrace _Unwind_DeleteException _Unwind_FindEnclosingFunction _Unwind_GetCFA _Unwind_GetDataRelBase
    _Unwind_GetIP _Unwind_GetIPInfo _Unwind_GetLanguageSpecificData _Unwind_GetRegionStart _Unwind_GetTextRelBase
    _Unwind_RaiseException _Unwind_Resume _Unwind_SetGR _Unwind_SetIP
);
