//! Calls that start, replace and end processes.

use super::inheritance::{around_exec, own_environment};
use super::{opening, startup};
use libc::{FILE, c_char, c_int, c_void, pid_t, posix_spawn_file_actions_t};
use runtime::critical;
use runtime::signal::bus;
use shared::reason::Reason;
use socket::descriptors::handing_over;
use socket::lifetime;
use socket::process::{self, before_spawn};
use std::ffi::CStr;
use sys::Fd;
use sys::real::{self, ForkHandler, Strings, Symbol, symbols};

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

/// Comes before `vfork` or the like.
pub fn before_sharing_memory() {
    sys::process::claim_memory_if_unclaimed();
    bus::give_back();
    process::note_new_process();
    process::replace_sockets_of_dead_peers();
}

/// Calls a function that starts another program.
///
/// # Safety
/// As for that function.
pub unsafe fn spawn(function: &Symbol, arguments: [usize; 7]) -> c_int {
    let _under_way = before_spawn();
    // SAFETY: the same contract as this function's.
    unsafe { function.call(arguments) as c_int }
}

/// Like `spawn`, for a function whose first argument receives a pidfd. If libc lacks it, `with_pid` does its work.
///
/// # Safety
/// As for `pidfd_spawn`.
unsafe fn spawn_with_pidfd(function: &Symbol, with_pid: &Symbol, mut arguments: [usize; 7]) -> c_int {
    // SAFETY: the same contract as this function's. The two functions differ only in their first argument.
    unsafe {
        if function.exists() {
            return spawn(function, arguments);
        }
        let mut pid: pid_t = 0;
        let result = std::mem::replace(&mut arguments[0], &raw mut pid as usize) as *mut c_int;
        match spawn(with_pid, arguments) {
            0 => match opening::with_room(|| real::syscall(libc::SYS_pidfd_open, pid as usize, 0, 0, 0, 0, 0) as c_int)
            {
                ..0 => sys::errno::get(),
                pidfd => {
                    result.write(pidfd);
                    0
                }
            },
            error => error,
        }
    }
}

/// Like `spawn`, for a function that waits for the program. It can be cancelled meanwhile, or left by `siglongjmp`.
fn await_command(call: impl FnOnce() -> c_int) -> c_int {
    critical::guarded(before_spawn(), |_| call())
}

/// Prepares for a `clone` with these flags. Returns whether it is a fork, whose child gets a copy of everything.
pub fn before_clone(flags: c_int) -> bool {
    real::resolve_rare();
    match (flags & libc::CLONE_VM != 0, flags & libc::CLONE_FILES != 0) {
        (false, true) => process::give_up(Reason::OwnDescriptors),
        (true, false) => before_sharing_memory(),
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
        // `fork` is what the caller would have used, had it not found this hook.
        if symbols::_Fork.exists() { around_bare_fork(|| real::_Fork().into()) as pid_t } else { libc::fork() }
    }

    // The last three arguments are variadic, but passed like fixed ones.
    fn clone | __clone(body: Option<CloneBody>, stack: usize, flags: c_int, argument: usize, a: usize, b: usize, c: usize) -> c_int {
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
        let parent = socket::mux::may_concern_us().then(sys::process::owner);
        let result = real::daemon(keep_folder, keep_stdio);
        if parent.is_some_and(|parent| parent != sys::process::owner()) {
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
        let own = own_environment();
        around_exec(own, |new| if new == own { real::execv(path, arguments) } else { real::execve(path, arguments, new) })
    }

    fn execve(path: *const c_char, arguments: Strings, environment: Strings) -> c_int {
        around_exec(environment, |environment| real::execve(path, arguments, environment))
    }

    fn execvp(file: *const c_char, arguments: Strings) -> c_int {
        let own = own_environment();
        around_exec(own, |new| if new == own { real::execvp(file, arguments) } else { real::execvpe(file, arguments, new) })
    }

    fn execvpe(file: *const c_char, arguments: Strings, environment: Strings) -> c_int {
        around_exec(environment, |environment| real::execvpe(file, arguments, environment))
    }

    fn fexecve(fd: c_int, arguments: Strings, environment: Strings) -> c_int {
        around_exec(environment, |environment| real::fexecve(fd, arguments, environment))
    }

    fn execveat(folder: c_int, path: *const c_char, arguments: Strings, environment: Strings, flags: c_int) -> c_int {
        around_exec(environment, |environment| real::execveat(folder, path, arguments, environment, flags))
    }

    fn pidfd_spawn(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_int {
        static NEXT: Symbol = Symbol::new("pidfd_spawn\0");
        static WITH_PID: Symbol = Symbol::versioned("posix_spawn\0", "GLIBC_2.15\0", false);
        spawn_with_pidfd(&NEXT, &WITH_PID, [a, b, c, d, e, f, 0])
    }

    fn pidfd_spawnp(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_int {
        static NEXT: Symbol = Symbol::new("pidfd_spawnp\0");
        static WITH_PID: Symbol = Symbol::versioned("posix_spawnp\0", "GLIBC_2.15\0", false);
        spawn_with_pidfd(&NEXT, &WITH_PID, [a, b, c, d, e, f, 0])
    }

    // Only a command substitution starts a shell.
    fn wordexp(words: *const c_char, result: usize, flags: c_int) -> c_int {
        const WRDE_NOCMD: c_int = 4;
        let (text, arguments) = (CStr::from_ptr(words).to_bytes(), [words as usize, result, flags as usize, 0, 0, 0, 0]);
        match flags & WRDE_NOCMD == 0 && (text.contains(&b'`') || text.windows(2).any(|pair| pair == b"$(")) {
            true => await_command(|| symbols::wordexp.call(arguments) as c_int),
            false => symbols::wordexp.call(arguments) as c_int,
        }
    }

    // The new thread inherits the signal mask.
    fn pthread_create(thread: usize, attributes: usize, body: usize, argument: usize) -> c_int {
        if !critical::is_open() {
            bus::give_back();
        }
        symbols::pthread_create.call([thread, attributes, body, argument, 0, 0, 0]) as c_int
    }

    // `posix_spawn` cannot read the list of actions, so the socket is handed over now, when the action is added.
    fn posix_spawn_file_actions_adddup2(actions: *mut posix_spawn_file_actions_t, fd: c_int, target: c_int) -> c_int {
        handing_over(Fd(fd), Reason::Exec);
        real::posix_spawn_file_actions_adddup2(actions, fd, target)
    }

    fn system(command: *const c_char) -> c_int {
        await_command(|| real::system(command))
    }

    fn popen(command: *const c_char, mode: *const c_char) -> *mut FILE {
        let _under_way = before_spawn();
        opening::note_stream(real::popen(command, mode))
    }
}
