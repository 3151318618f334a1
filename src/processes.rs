//! Calls that start, replace and end processes.

use super::startup;
use libc::{FILE, c_char, c_int, c_void, pid_t, posix_spawn_file_actions_t, posix_spawnattr_t};
use runtime::critical;
use shared::reason::Reason;
use socket::descriptors::handing_over;
use socket::lifetime;
use socket::process::{self, around_exec, before_spawn};
use sys::real::{self, ForkHandler, Strings};
use sys::{Fd, errno};

/// For the ways to fork that run no `pthread_atfork` handlers.
pub fn around_bare_fork(fork: impl FnOnce() -> i64) -> i64 {
    process::before_fork();
    let (pid, saved_errno) = (fork(), errno::get());
    if pid == 0 {
        process::after_fork_in_child()
    } else {
        process::after_fork_in_parent()
    }
    errno::set(saved_errno);
    pid
}

export! {
    fn __register_atfork(prepare: ForkHandler, parent: ForkHandler, child: ForkHandler, library: *mut c_void) -> c_int {
        startup::before_registering(prepare);
        real::__register_atfork(prepare, parent, child, library)
    }

    fn _Fork() -> pid_t {
        around_bare_fork(|| real::_Fork().into()) as pid_t
    }

    fn daemon(keep_folder: c_int, keep_stdio: c_int) -> c_int {
        let parent = sys::process::owner();
        let result = real::daemon(keep_folder, keep_stdio);
        if sys::process::owner() != parent {
            critical::section(|| {
                process::release_parent();
                (0..=2).filter(|_| keep_stdio == 0 && result == 0).for_each(|fd| lifetime::forget(Fd(fd)));
            });
        }
        result
    }

    fn _exit | _Exit(status: c_int) -> () {
        process::before_exit();
        real::_exit(status);
    }

    fn execv(path: *const c_char, arguments: Strings) -> c_int {
        around_exec(|| real::execv(path, arguments))
    }

    fn execve(path: *const c_char, arguments: Strings, environment: Strings) -> c_int {
        around_exec(|| real::execve(path, arguments, environment))
    }

    fn execvp(file: *const c_char, arguments: Strings) -> c_int {
        around_exec(|| real::execvp(file, arguments))
    }

    fn execvpe(file: *const c_char, arguments: Strings, environment: Strings) -> c_int {
        around_exec(|| real::execvpe(file, arguments, environment))
    }

    fn fexecve(fd: c_int, arguments: Strings, environment: Strings) -> c_int {
        around_exec(|| real::fexecve(fd, arguments, environment))
    }

    fn execveat(folder: c_int, path: *const c_char, arguments: Strings, environment: Strings, flags: c_int) -> c_int {
        around_exec(|| real::execveat(folder, path, arguments, environment, flags))
    }

    fn posix_spawn(
        pid: *mut pid_t, path: *const c_char, actions: *const posix_spawn_file_actions_t,
        attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings,
    ) -> c_int {
        before_spawn();
        real::posix_spawn(pid, path, actions, attributes, arguments, environment)
    }

    fn posix_spawnp(
        pid: *mut pid_t, file: *const c_char, actions: *const posix_spawn_file_actions_t,
        attributes: *const posix_spawnattr_t, arguments: Strings, environment: Strings,
    ) -> c_int {
        before_spawn();
        real::posix_spawnp(pid, file, actions, attributes, arguments, environment)
    }

    // `posix_spawn` cannot read the list of actions, so the socket is handed over now, when the action is added.
    fn posix_spawn_file_actions_adddup2(actions: *mut posix_spawn_file_actions_t, fd: c_int, target: c_int) -> c_int {
        handing_over(Fd(fd), Reason::Exec);
        real::posix_spawn_file_actions_adddup2(actions, fd, target)
    }

    fn system(command: *const c_char) -> c_int {
        before_spawn();
        real::system(command)
    }

    fn popen(command: *const c_char, mode: *const c_char) -> *mut FILE {
        before_spawn();
        real::popen(command, mode)
    }
}
