//! Calls by which a program forbids itself system calls, or the cycle counter.

use super::privileges;
use libc::{c_int, c_uint};
use shared::reason::Reason;
use socket::process::give_up;
use sys::{clock, real};

/// Called for a request that restricts system calls, and not for those that only probe.
pub fn before_seccomp(is_strict: bool, is_filter: bool, program: usize) {
    if is_strict || (is_filter && program != 0) {
        give_up(Reason::Seccomp);
    }
}

export! {
    fn prctl(option: c_int, a: usize, b: usize, c: usize, d: usize) -> c_int {
        if option == libc::PR_SET_SECCOMP {
            before_seccomp(a as c_uint == libc::SECCOMP_MODE_STRICT, a as c_uint == libc::SECCOMP_MODE_FILTER, b);
        }
        if option == libc::PR_SET_TSC && a as c_int == libc::PR_TSC_SIGSEGV {
            clock::avoid_cycle_counter();
        }
        privileges::before_prctl(option, a);
        real::prctl(option, a, b, c, d)
    }
}
