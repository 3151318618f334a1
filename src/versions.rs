//! Hooks of functions that libc has in several versions, which behave differently.
//!
//! A symbol without a version would take the calls of all of them. `versions.map` declares the versions for the linker.

use super::{bypasses, processes};
use libc::c_int;
use sys::real::Symbol;

/// Exports `$name` once for each version, of which the first is the default. `$hook` gets libc's function of that version.
macro_rules! versioned {
    ($($name:ident => $hook:path: $default:literal $(, $older:literal)*;)*) => {
        $(
            versioned!(@one $name $hook, "@@" $default,
                #[cfg_attr(not(any(test, symbol_versions)), unsafe(export_name = stringify!($name)))]);
            $(#[cfg(symbol_versions)]
            versioned!(@one $name $hook, "@" $older,);)*
        )*
    };
    (@one $name:ident $hook:path, $mark:literal $version:literal, $(#[$export:meta])?) => {
        const _: () = {
            $(#[$export])?
            unsafe extern "C-unwind" fn hook(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_int {
                static NEXT: Symbol =
                    Symbol::versioned(concat!(stringify!($name), "\0"), concat!($version, "\0"), matches!($mark.as_bytes(), b"@"));
                // SAFETY: the arguments are the program's own.
                unsafe { $hook(&NEXT, [a, b, c, d, e, f, 0]) }
            }
            #[cfg(all(symbol_versions, not(test)))]
            #[used]
            static KEPT: unsafe extern "C" fn() = {
                #[unsafe(naked)]
                unsafe extern "C" fn entry() {
                    std::arch::naked_asm!(
                        concat!(".globl \"", stringify!($name), $mark, $version, "\""),
                        concat!(".type \"", stringify!($name), $mark, $version, "\",@function"),
                        concat!("\"", stringify!($name), $mark, $version, "\":"),
                        "jmp {}",
                        sym hook,
                    );
                }
                entry
            };
        };
    };
}

// The versions are those of x86-64. On aarch64 all versions of a function are the same code.
versioned! {
    posix_spawn => processes::spawn: "GLIBC_2.15", "GLIBC_2.2.5";
    posix_spawnp => processes::spawn: "GLIBC_2.15", "GLIBC_2.2.5";
    lio_listio => bypasses::start_list: "GLIBC_2.34", "GLIBC_2.4", "GLIBC_2.2.5";
    lio_listio64 => bypasses::start_list: "GLIBC_2.34", "GLIBC_2.4", "GLIBC_2.2.5";
}
