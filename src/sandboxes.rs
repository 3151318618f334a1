//! seccomp, after which we cannot follow the program.

use super::privileges;
use libc::{c_int, c_uint};
use shared::reason::Reason;
use socket::process::give_up;
use sys::real;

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
        privileges::before_prctl(option, a);
        real::prctl(option, a, b, c, d)
    }
}
