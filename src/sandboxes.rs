//! seccomp and io_uring: set-ups after which we cannot follow the program.

use super::privileges;
use libc::{c_int, c_uint, c_void};
use shared::reason::Reason;
use socket::process::give_up;
use std::ffi::CStr;
use sys::real;

/// Called for a request that restricts system calls, and not for those that only probe.
pub fn before_seccomp(is_strict: bool, is_filter: bool, program: usize) {
    if is_strict || (is_filter && program != 0) {
        give_up(Reason::Seccomp);
    }
}

/// liburing makes its system calls inline, so its set-up functions are all that we can see.
///
/// # Safety
/// The arguments must suit liburing's function `name`.
unsafe fn set_up_ring(name: &CStr, [a, b, c, d, e]: [usize; 5]) -> c_int {
    give_up(Reason::IoUring);
    // SAFETY: the names end with a NUL, and all these functions take at most five integers.
    unsafe {
        let mut function = libc::dlsym(libc::RTLD_NEXT, name.as_ptr());
        // A plug-in's liburing is not in the global scope.
        let library = libc::dlopen(c"liburing.so.2".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        if function.is_null() && !library.is_null() {
            function = libc::dlsym(library, name.as_ptr());
        }
        type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize) -> c_int;
        match std::mem::transmute::<*mut c_void, Option<Function>>(function) {
            Some(function) => function(a, b, c, d, e),
            None => -libc::ENOSYS,
        }
    }
}

export! {
    fn prctl(option: c_int, a: usize, b: usize, c: usize, d: usize) -> c_int {
        if option == libc::PR_SET_SECCOMP {
            before_seccomp(a as c_uint == libc::SECCOMP_MODE_STRICT, a as c_uint == libc::SECCOMP_MODE_FILTER, b);
        }
        privileges::before_prctl(option, a);
        real::prctl(option, a, b, c, d)
    }

    fn io_uring_setup(entries: usize, parameters: usize) -> c_int {
        set_up_ring(c"io_uring_setup", [entries, parameters, 0, 0, 0])
    }

    fn io_uring_queue_init(entries: usize, ring: usize, flags: usize) -> c_int {
        set_up_ring(c"io_uring_queue_init", [entries, ring, flags, 0, 0])
    }

    fn io_uring_queue_init_params(entries: usize, ring: usize, parameters: usize) -> c_int {
        set_up_ring(c"io_uring_queue_init_params", [entries, ring, parameters, 0, 0])
    }

    fn io_uring_queue_init_mem(entries: usize, ring: usize, parameters: usize, memory: usize, len: usize) -> c_int {
        set_up_ring(c"io_uring_queue_init_mem", [entries, ring, parameters, memory, len])
    }
}
