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

#[macro_use]
mod exports;

mod address;
mod admission;
mod adoption;
mod bypasses;
mod connections;
mod datagrams;
mod descriptors;
mod inheritance;
mod locked_memory;
mod namesakes;
mod neighbours;
mod newer_calls;
mod opening;
mod options;
mod privileged_programs;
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
mod threads;
#[cfg(not(test))]
mod unwinder;
mod uring;
mod variadic;
mod versions;
mod waits;

use libc::c_int;
use sys::{Result, errno};

#[global_allocator]
static ALLOCATOR: runtime::heap::Heap = runtime::heap::Heap;

// The standard library's `Instant` calls this, and must not get libfaketime's. A hidden definition is ours alone.
#[cfg(not(test))]
std::arch::global_asm!(
    ".pushsection .text.clock_gettime,\"ax\",@progbits",
    ".globl clock_gettime",
    ".hidden clock_gettime",
    ".type clock_gettime,@function",
    ".balign 4",
    "clock_gettime:",
    #[cfg(target_arch = "x86_64")]
    "jmp {}",
    #[cfg(target_arch = "aarch64")]
    "b {}",
    ".popsection",
    sym sys::clock::read_clock,
);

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
