//! The functions that our hooks replace: libc's, or those of the next preloaded library. Calling these does not
//! re-enter a hook.
//!
//! They are `C-unwind` because `pthread_cancel` unwinds out of the blocking ones.
#![allow(unsafe_code)]
#![allow(non_snake_case, clippy::too_many_arguments)]

use crate::{elf, errno};
use libc::{
    FILE, c_char, c_int, c_long, c_uint, c_void, epoll_event, fd_set, iovec, mmsghdr, msghdr, nfds_t, off_t, pid_t,
    pollfd, posix_spawn_file_actions_t, sighandler_t, sigset_t, sockaddr, socklen_t, timespec, timeval,
};
use std::ffi::CStr;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};

pub type Strings = *const *const c_char;
pub type ForkHandler = Option<unsafe extern "C" fn()>;

/// The address that `dlsym(RTLD_NEXT)` gives for a name. It is looked up on first use, because another library's
/// constructor can call a hook before our start-up has run.
pub struct Symbol {
    name: &'static str,
    /// Set if libc has several, which differ. Before glibc 2.36, `RTLD_NEXT` alone finds the oldest.
    version: Option<&'static str>,
    /// Whether a new program would get another version.
    is_outdated: bool,
    address: AtomicPtr<c_void>,
}

impl Symbol {
    /// The name must end with a NUL.
    pub const fn new(name: &'static str) -> Self {
        Self { name, version: None, is_outdated: false, address: AtomicPtr::new(ptr::null_mut()) }
    }

    /// Both must end with a NUL.
    pub const fn versioned(name: &'static str, version: &'static str, is_outdated: bool) -> Self {
        Self { version: Some(version), is_outdated, ..Self::new(name) }
    }

    #[inline(always)]
    pub fn address(&self) -> *mut c_void {
        let address = self.address.load(Relaxed);
        if address.is_null() { self.resolve() } else { address }
    }

    /// Whether the function can be called.
    pub fn exists(&self) -> bool {
        self.address() != missing as *mut c_void
    }

    /// Calls a function that takes at most seven integers or pointers, and returns one.
    ///
    /// # Safety
    /// As for the C function. The arguments that it does not have may be anything.
    pub unsafe fn call(&self, [a, b, c, d, e, f, g]: [usize; 7]) -> usize {
        type Function = unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize, usize, usize) -> usize;
        // SAFETY: on both supported architectures the caller removes the arguments, and the callee ignores extra ones.
        unsafe { std::mem::transmute::<*mut c_void, Function>(self.address())(a, b, c, d, e, f, g) }
    }

    /// The definition that `dlsym` finds through `handle`, in our version if it is glibc's and has that.
    fn find(&self, handle: *mut c_void) -> Option<NonNull<c_void>> {
        let name = self.name.as_ptr().cast();
        let checked = |address: *mut c_void| {
            // SAFETY: has no preconditions. It drops a message that is not for the program.
            NonNull::new(address).or_else(|| (unsafe { libc::dlerror() }, None).1)
        };
        // SAFETY: the name ends with a NUL, and the handle is valid.
        let default = checked(unsafe { libc::dlsym(handle, name) })?;
        let is_glibcs = |module: elf::Module| module.is_named(b"libc.so") || module.is_named(b"librt.so");
        let exact = self.version.filter(|_| {
            let address = default.addr().get();
            elf::c_library().contains(address)
                || elf::find_in_modules(|module| module.contains(address).then(|| is_glibcs(module))) == Some(true)
        });
        // SAFETY: likewise, and the version ends with a NUL.
        exact
            .and_then(|version| checked(unsafe { libc::dlvsym(handle, name, version.as_ptr().cast()) }))
            .or(Some(default))
    }

    /// Before glibc 2.34 some functions have a library of their own. A plug-in may have loaded it where `RTLD_NEXT` does
    /// not look.
    fn find_in_own_library(&self) -> Option<NonNull<c_void>> {
        let library = match self.name.trim_end_matches('\0') {
            "aio_read" | "aio_write" | "lio_listio" | "lio_listio64" | "mq_open" | "shm_open" => c"librt.so.1",
            "openpty" => c"libutil.so.1",
            _ => return None,
        };
        // SAFETY: the arguments are those of `dlopen`. The library stays loaded.
        let handle = unsafe { symbols::dlopen.call([library.as_ptr() as _, libc::RTLD_LAZY as _, 0, 0, 0, 0, 0]) };
        self.find(NonNull::new(handle as *mut c_void)?.as_ptr())
    }

    /// Reads the modules' tables itself where `dlsym` would do harm.
    fn find_next(&self) -> Option<NonNull<c_void>> {
        let name = CStr::from_bytes_with_nul(self.name.as_bytes()).ok()?;
        let is_start_up = !IS_PAST_START.load(Relaxed);
        let reads_tables = if is_start_up {
            // An allocator's set-up calls hooks before our start-up, with its lock held. Before glibc 2.35, `dlsym` would
            // then call that allocator: for its record of errors, or to report a function that is missing.
            self.version.is_none() && is_glibc_before(35)
        } else {
            // `dlsym` would drop the message that the program's `dlerror` is about to read. It would also wait for
            // another thread's `dlopen`, whose constructors may be waiting for this thread.
            !self.is_outdated
        };
        match reads_tables.then(|| elf::next_definition(name, is_start_up)).flatten() {
            Some(address) => NonNull::new(address? as *mut c_void),
            None => self.find(libc::RTLD_NEXT),
        }
    }

    #[cold]
    fn resolve(&self) -> *mut c_void {
        let found = self.find_next().or_else(|| self.find_in_own_library());
        let address = found.map_or_else(|| stand_in(self.name), NonNull::as_ptr);
        self.address.store(address, Relaxed);
        address
    }
}

static IS_PAST_START: AtomicBool = AtomicBool::new(false);

fn is_glibc_before(minor: u32) -> bool {
    // SAFETY: it returns a constant string, such as "2.31".
    let version = unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) }.to_str().unwrap_or_default();
    version.strip_prefix("2.").and_then(|rest| rest.split('.').next()?.parse().ok()).is_some_and(|own: u32| own < minor)
}

/// What to call for a function that an older C library lacks. Its hook must work wherever the kernel has the call: the
/// hook of `syscall` leads to some, and a library's constructor may have found any of them.
fn stand_in(name: &str) -> *mut c_void {
    unsafe extern "C-unwind" fn direct<const NUMBER: c_long>(
        a: usize,
        b: usize,
        c: usize,
        d: usize,
        e: usize,
    ) -> c_long {
        // The size of the kernel's signal set is for `epoll_pwait2`. The vectored calls have an unused word before their flags.
        let [e, f] = if matches!(NUMBER, libc::SYS_preadv2 | libc::SYS_pwritev2) { [0, e] } else { [e, 8] };
        // SAFETY: the caller keeps the function's contract.
        unsafe { syscall(NUMBER, a, b, c, d, e, f) }
    }
    unsafe extern "C-unwind" fn close_from(first: c_int) {
        // SAFETY: the caller gives up these descriptors.
        unsafe {
            if close_range(first as c_uint, c_uint::MAX, 0) < 0 {
                (first..libc::getdtablesize()).for_each(|fd| _ = close(fd));
            }
        }
    }
    match name {
        "close_range\0" => direct::<{ libc::SYS_close_range }> as _,
        "closefrom\0" => close_from as _,
        "epoll_pwait2\0" => direct::<{ libc::SYS_epoll_pwait2 }> as _,
        "execveat\0" => direct::<{ libc::SYS_execveat }> as _,
        "memfd_create\0" => direct::<{ libc::SYS_memfd_create }> as _,
        "pidfd_getfd\0" => direct::<{ libc::SYS_pidfd_getfd }> as _,
        "pidfd_open\0" => direct::<{ libc::SYS_pidfd_open }> as _,
        "preadv2\0" => direct::<{ libc::SYS_preadv2 }> as _,
        "pwritev2\0" => direct::<{ libc::SYS_pwritev2 }> as _,
        _ => missing as _,
    }
}

extern "C" fn missing() -> isize {
    errno::set(libc::ENOSYS);
    -1
}

/// The names after `rarely` and the functions in brackets are looked up at their first use, to keep start-up short.
macro_rules! next_definitions {
    (
        variadic: $($bare:ident)*;
        rarely: $($rare:ident)*;
        [$(fn $late:ident $late_arguments:tt -> $late_result:ty;)*]
        $(fn $name:ident $arguments:tt -> $result:ty;)*
    ) => {
        #[allow(non_upper_case_globals)]
        pub mod symbols {
            use super::*;
            next_definitions!(@symbols $($bare)* $($rare)* $($late)* $($name)*);
        }

        /// Called at start-up. A first use might come in a signal handler or a `vfork` child, where `dlsym` is not safe.
        pub fn resolve_all() {
            [$(&symbols::$bare,)* $(&symbols::$name),*].iter().for_each(|symbol| _ = symbol.address());
            IS_PAST_START.store(true, Relaxed);
        }

        /// Called before a `clone`, whose child may find the loader's lock held for ever.
        pub fn resolve_rare() {
            [$(&symbols::$rare,)* $(&symbols::$late),*].iter().for_each(|symbol| _ = symbol.address());
        }

        next_definitions!(@functions $(fn $late $late_arguments -> $late_result;)* $(fn $name $arguments -> $result;)*);
    };
    (@functions $(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        $(
            /// # Safety
            /// As for the C function.
            #[inline(always)]
            pub unsafe fn $name($($argument: $type),*) -> $result {
                type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
                // SAFETY: the symbol has this signature, or is variadic and takes only integers,
                // which both supported architectures pass the same way.
                unsafe { std::mem::transmute::<*mut c_void, Function>(symbols::$name.address())($($argument),*) }
            }
        )*
    };
    (@symbols $($name:ident)*) => {
        $(pub static $name: Symbol = Symbol::new(concat!(stringify!($name), "\0"));)*
    };
}

next_definitions! {
    variadic: dprintf __dprintf_chk vfork dl_iterate_phdr setjmp _setjmp __sigsetjmp getcontext swapcontext sigprocmask
        pthread_sigmask pthread_create pthread_exit lockf;
    rarely: dlopen dlmopen aio_read aio_write mkstemp mkostemp mkstemps mkostemps tmpfile freopen shm_open
        mq_open posix_openpt openpty memfd_create timerfd_create signalfd inotify_init inotify_init1 pidfd_open
        pidfd_getfd open_by_handle_at fanotify_init unshare setns capset setuid setgid seteuid setegid setreuid setregid
        setresuid setresgid setgroups setrlimit setrlimit64 clone mlockall wordexp;
    [
        fn daemon(keep_folder: c_int, keep_stdio: c_int) -> c_int;
        fn posix_spawn_file_actions_adddup2(actions: *mut posix_spawn_file_actions_t, fd: c_int, target: c_int) -> c_int;
        fn system(command: *const c_char) -> c_int;
        fn popen(command: *const c_char, mode: *const c_char) -> *mut FILE;
        fn opendir(path: *const c_char) -> *mut libc::DIR;
    ]

    fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int;
    fn bind(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int;
    fn listen(fd: c_int, backlog: c_int) -> c_int;
    fn accept(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int;
    fn accept4(fd: c_int, address: *mut sockaddr, len: *mut socklen_t, flags: c_int) -> c_int;
    fn connect(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int;
    fn shutdown(fd: c_int, how: c_int) -> c_int;
    fn getsockname(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int;
    fn getpeername(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int;
    fn getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, len: *mut socklen_t) -> c_int;
    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, len: socklen_t) -> c_int;
    fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int;
    fn ioctl(fd: c_int, request: usize, argument: usize) -> c_int;
    fn sockatmark(fd: c_int) -> c_int;

    fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize;
    fn readv(fd: c_int, parts: *const iovec, count: c_int) -> isize;
    fn preadv2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize;
    fn recv(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize;
    fn recvfrom(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int, from: *mut sockaddr, from_len: *mut socklen_t) -> isize;
    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize;
    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int;
    fn write(fd: c_int, buffer: *const c_void, len: usize) -> isize;
    fn writev(fd: c_int, parts: *const iovec, count: c_int) -> isize;
    fn pwritev2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize;
    fn send(fd: c_int, buffer: *const c_void, len: usize, flags: c_int) -> isize;
    fn sendto(fd: c_int, buffer: *const c_void, len: usize, flags: c_int, to: *const sockaddr, to_len: socklen_t) -> isize;
    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize;
    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int;
    fn sendfile(to: c_int, from: c_int, offset: *mut off_t, len: usize) -> isize;
    fn splice(from: c_int, from_offset: *mut off_t, to: c_int, to_offset: *mut off_t, len: usize, flags: c_uint) -> isize;

    fn poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int;
    fn ppoll(fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int;
    fn select(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) -> c_int;
    fn pselect(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *const timespec, mask: *const sigset_t) -> c_int;
    fn epoll_create(size: c_int) -> c_int;
    fn epoll_create1(flags: c_int) -> c_int;
    fn epoll_ctl(set: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int;
    fn epoll_wait(set: c_int, events: *mut epoll_event, most: c_int, timeout: c_int) -> c_int;
    fn epoll_pwait(set: c_int, events: *mut epoll_event, most: c_int, timeout: c_int, mask: *const sigset_t) -> c_int;
    fn epoll_pwait2(set: c_int, events: *mut epoll_event, most: c_int, timeout: *const timespec, mask: *const sigset_t) -> c_int;

    fn open(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int;
    fn __open_2(path: *const c_char, flags: c_int) -> c_int;
    fn openat(folder: c_int, path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int;
    fn __openat_2(folder: c_int, path: *const c_char, flags: c_int) -> c_int;
    fn creat(path: *const c_char, mode: libc::mode_t) -> c_int;
    fn fopen(path: *const c_char, mode: *const c_char) -> *mut FILE;
    fn pipe(fds: *mut c_int) -> c_int;
    fn pipe2(fds: *mut c_int, flags: c_int) -> c_int;
    fn socketpair(domain: c_int, kind: c_int, protocol: c_int, fds: *mut c_int) -> c_int;
    fn eventfd(count: c_uint, flags: c_int) -> c_int;
    fn close(fd: c_int) -> c_int;
    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int;
    fn closefrom(first: c_int) -> ();
    fn dup(fd: c_int) -> c_int;
    fn dup2(fd: c_int, target: c_int) -> c_int;
    fn dup3(fd: c_int, target: c_int, flags: c_int) -> c_int;
    fn fdopen(fd: c_int, mode: *const c_char) -> *mut FILE;
    fn fclose(stream: *mut FILE) -> c_int;
    fn vdprintf(fd: c_int, format: *const c_char, arguments: *mut c_void) -> c_int;
    fn __vdprintf_chk(fd: c_int, flag: c_int, format: *const c_char, arguments: *mut c_void) -> c_int;

    fn __register_atfork(prepare: ForkHandler, parent: ForkHandler, child: ForkHandler, library: *mut c_void) -> c_int;
    fn _Fork() -> pid_t;
    fn _exit(status: c_int) -> ();
    fn execv(path: *const c_char, arguments: Strings) -> c_int;
    fn execve(path: *const c_char, arguments: Strings, environment: Strings) -> c_int;
    fn execvp(file: *const c_char, arguments: Strings) -> c_int;
    fn execvpe(file: *const c_char, arguments: Strings, environment: Strings) -> c_int;
    fn fexecve(fd: c_int, arguments: Strings, environment: Strings) -> c_int;
    fn execveat(folder: c_int, path: *const c_char, arguments: Strings, environment: Strings, flags: c_int) -> c_int;

    fn sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int;
    fn signal(signal: c_int, handler: sighandler_t) -> sighandler_t;
    fn sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t;
    fn sigset(signal: c_int, handler: sighandler_t) -> sighandler_t;
    fn siginterrupt(signal: c_int, interrupt: c_int) -> c_int;
    fn prctl(option: c_int, a: usize, b: usize, c: usize, d: usize) -> c_int;
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long;
}
