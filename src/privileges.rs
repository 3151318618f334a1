//! Calls that change a thread's user, capabilities or namespaces.
//!
//! Our service thread is stopped before each. Some of them fail beside a second thread. After others that thread would
//! keep what the program means to give up, and glibc aborts if a change of user fails in one thread only.

use libc::{c_int, c_long};
use socket::process::{before_unsharing_descriptors, replace_sockets_of_dead_peers, stop_service_thread};
use sys::real::symbols;

/// Whether this system call is one of them, whatever its arguments.
pub fn changes_thread(number: c_long) -> bool {
    use libc::*;
    [SYS_setuid, SYS_setgid, SYS_setreuid, SYS_setregid, SYS_setresuid, SYS_setresgid, SYS_setgroups].contains(&number)
        || [SYS_capset, SYS_landlock_restrict_self].contains(&number)
}

pub fn before_prctl(option: c_int, first: usize) {
    let changes = [libc::PR_SET_NO_NEW_PRIVS, libc::PR_CAPBSET_DROP, libc::PR_SET_KEEPCAPS, libc::PR_SET_SECUREBITS];
    if changes.contains(&option) || (option == libc::PR_CAP_AMBIENT && first as c_int != libc::PR_CAP_AMBIENT_IS_SET) {
        stop_service_thread();
    }
}

pub fn before_unshare(flags: c_int) {
    if flags & libc::CLONE_NEWNET != 0 {
        replace_sockets_of_dead_peers();
    }
    if flags & libc::CLONE_FILES != 0 {
        before_unsharing_descriptors();
    }
    stop_service_thread();
}

/// Exports functions that take at most three integers or pointers.
macro_rules! without_service_thread {
    ($($name:ident)*) => {
        export! {
            $(fn $name(a: usize, b: usize, c: usize) -> c_int {
                stop_service_thread();
                symbols::$name.call([a, b, c, 0, 0, 0, 0]) as c_int
            })*
        }
    };
}

without_service_thread!(setuid setgid seteuid setegid setreuid setregid setresuid setresgid setgroups capset);

export! {
    fn unshare(flags: c_int) -> c_int {
        before_unshare(flags);
        symbols::unshare.call([flags as usize, 0, 0, 0, 0, 0, 0]) as c_int
    }

    fn setns(fd: c_int, kinds: c_int) -> c_int {
        replace_sockets_of_dead_peers();
        stop_service_thread();
        symbols::setns.call([fd as usize, kinds as usize, 0, 0, 0, 0, 0]) as c_int
    }
}
