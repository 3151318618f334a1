//! Calls that change a thread's user, capabilities or namespaces, and the limit on tasks.
//!
//! Our service thread is stopped before the first three. Some of them fail beside a second thread. After others that thread would
//! keep what the program means to give up, and glibc aborts if a change of user fails in one thread only.

use super::locked_memory;
use libc::{c_int, c_long};
use socket::process::{
    around_task_limit, before_no_new_privileges, before_unsharing_descriptors, replace_sockets_of_dead_peers,
    stop_service_thread,
};
use sys::real::{Symbol, symbols};

/// Whether this system call is one of them, whatever its arguments.
pub fn changes_thread(number: c_long) -> bool {
    use libc::*;
    [SYS_setuid, SYS_setgid, SYS_setreuid, SYS_setregid, SYS_setresuid, SYS_setresgid, SYS_setgroups].contains(&number)
        || [SYS_capset, SYS_landlock_restrict_self].contains(&number)
}

pub fn before_prctl(option: c_int, first: usize) {
    let changes = [libc::PR_CAPBSET_DROP, libc::PR_SET_KEEPCAPS, libc::PR_SET_SECUREBITS];
    if option == libc::PR_SET_NO_NEW_PRIVS {
        before_no_new_privileges();
    } else if changes.contains(&option)
        || (option == libc::PR_CAP_AMBIENT && first as c_int != libc::PR_CAP_AMBIENT_IS_SET)
    {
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
                let result = symbols::$name.call([a, b, c, 0, 0, 0, 0]) as c_int;
                locked_memory::review();
                result
            })*
        }
    };
}

without_service_thread!(setuid setgid seteuid setegid setreuid setregid setresuid setresgid setgroups capset);

fn set_limit(symbol: &Symbol, resource: c_int, limit: usize) -> c_int {
    // SAFETY: the arguments are the program's own.
    let set = || unsafe { symbol.call([resource as usize, limit, 0, 0, 0, 0, 0]) } as c_int;
    let result = if resource == libc::RLIMIT_NPROC as c_int { around_task_limit(set) } else { set() };
    locked_memory::review();
    result
}

export! {
    fn setrlimit(resource: c_int, limit: usize) -> c_int {
        set_limit(&symbols::setrlimit, resource, limit)
    }

    fn setrlimit64(resource: c_int, limit: usize) -> c_int {
        set_limit(&symbols::setrlimit64, resource, limit)
    }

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
