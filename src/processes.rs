//! Calls that start, replace and end processes.

use super::{opening, startup};
use libc::{FILE, c_char, c_int, c_void, pid_t, posix_spawn_file_actions_t, posix_spawnattr_t};
use runtime::critical;
use shared::reason::Reason;
use socket::descriptors::handing_over;
use socket::lifetime;
use socket::process::{self, around_exec, before_spawn};
use sys::Fd;
use sys::real::{self, ForkHandler, Strings, symbols};

/// For the ways to fork that return twice, and run no `pthread_atfork` handlers.
pub fn around_bare_fork(fork: impl FnOnce() -> i64) -> i64 {
    let fork = |start_child: &dyn Fn()| {
        let pid = fork();
        if pid == 0 {
            start_child();
        }
        pid
    };
    process::around_bare_fork(fork, |&pid| pid == 0)
}

/// Prepares for a `clone` with these flags. Returns whether it is a fork, whose child gets a copy of everything.
pub fn before_clone(flags: c_int) -> bool {
    real::resolve_rare();
    match (flags & libc::CLONE_VM != 0, flags & libc::CLONE_FILES != 0) {
        (false, true) => process::give_up(Reason::OwnDescriptors),
        (true, false) => process::replace_sockets_of_dead_peers(),
        _ => {}
    }
    flags & (libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_SETTLS) == 0
}

type CloneBody = unsafe extern "C-unwind" fn(usize) -> c_int;

struct CloneStart<'a> {
    start_child: &'a dyn Fn(),
    body: CloneBody,
    argument: usize,
}

/// Runs in the child of `clone`, which ends without passing a hook when this returns.
unsafe extern "C-unwind" fn run_clone(start: &CloneStart) -> c_int {
    (start.start_child)();
    // SAFETY: the program has passed this function and its argument to `clone`.
    let status = unsafe { (start.body)(start.argument) };
    process::before_exit();
    status
}

export! {
    fn __register_atfork(prepare: ForkHandler, parent: ForkHandler, child: ForkHandler, library: *mut c_void) -> c_int {
        startup::before_registering(prepare);
        real::__register_atfork(prepare, parent, child, library)
    }

    fn _Fork() -> pid_t {
        around_bare_fork(|| real::_Fork().into()) as pid_t
    }

    // The last three arguments are variadic, but passed like fixed ones.
    fn clone(body: Option<CloneBody>, stack: usize, flags: c_int, argument: usize, a: usize, b: usize, c: usize) -> c_int {
        let call = |body: usize, argument| symbols::clone.call([body, stack, flags as usize, argument, a, b, c]) as c_int;
        match body {
            Some(body) if before_clone(flags) => {
                let fork = |start_child: &dyn Fn()| {
                    call(run_clone as *const () as usize, std::ptr::from_ref(&CloneStart { start_child, body, argument }) as usize)
                };
                process::around_bare_fork(fork, |_| false)
            }
            _ => call(body.map_or(0, |body| body as usize), argument),
        }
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
        opening::note_stream(real::popen(command, mode))
    }
}
