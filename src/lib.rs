//! Moves the busy TCP connections of unmodified programs to RDMA or shared memory.
//!
//! This crate is the C surface: the r* calls, the libc hooks and `errno`. It only translates.
//!
//! An r* call is another name for its libc hook, so both work on any descriptor. For one that is
//! not ours, a hook takes no lock and allocates nothing.
//!
//! A pointer is *plausible* if it passes `sys::buffer::is_plausible`. The hooks answer `EFAULT` for any other.
#![allow(unsafe_code)]
// A test build exports no hooks, so most of the code is out of its reach.
#![cfg_attr(test, allow(dead_code))]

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
    (@name $name:ident $first:ident ($($argument:ident: $type:ty),*) -> $result:ty) => {
        const _: () = {
            #[cfg_attr(not(test), unsafe(export_name = stringify!($name)))]
            #[allow(clippy::unused_unit)]
            unsafe extern "C-unwind" fn exported($($argument: $type),*) -> $result {
                // SAFETY: the same contract as this function's.
                unsafe { $first($($argument),*) }
            }
        };
    };
}

mod address;
mod bypasses;
mod connections;
mod datagrams;
mod descriptors;
mod opening;
mod options;
mod privileges;
mod processes;
mod receiving;
mod rights;
mod rsocket;
mod sandboxes;
mod sending;
mod signals;
mod startup;
mod stdio;
mod syscall;
mod uring;
mod variadic;
mod waits;

use libc::c_int;
use sys::{Result, errno};

#[global_allocator]
static ALLOCATOR: runtime::heap::Heap = runtime::heap::Heap;

#[inline(always)]
fn to_size(result: Result<usize>) -> isize {
    result.map_or_else(
        |error| {
            errno::set(error.raw_os_error());
            -1
        },
        |count| count as isize,
    )
}

#[inline(always)]
fn to_int(result: Result<usize>) -> c_int {
    to_size(result) as c_int
}

/// What a fortified call does about a buffer that is too small.
fn check_room(len: usize, room: usize) {
    unsafe extern "C" {
        safe fn __chk_fail() -> !;
    }
    if len > room {
        __chk_fail();
    }
}
