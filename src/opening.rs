//! Calls that make descriptors which we do not follow. They must not fail because of one of ours. And
//! if one returns the number of a socket of ours, that socket has been closed past our hooks.

use libc::{DIR, FILE, c_char, c_int, c_long, c_uint, mode_t};
use runtime::private;
use socket::descriptors::{make_room, opened};
use sys::real::{self, symbols};
use sys::{Fd, errno};

/// Repeats a call that has failed with `EMFILE`, if we had descriptors of our own that we could close.
#[inline(always)]
fn repeating<R: Copy>(call: impl Fn() -> R, has_failed: impl Fn(R) -> bool) -> R {
    let (saved, result) = (errno::get(), call());
    if !(has_failed(result) && errno::get() == libc::EMFILE && make_room()) {
        return result;
    }
    errno::set(saved);
    call()
}

/// For a call that tracks its new descriptor itself.
#[inline(always)]
pub fn with_room_for_socket(call: impl Fn() -> c_int) -> c_int {
    let fd = repeating(call, c_int::is_negative);
    private::make_way(fd);
    fd
}

#[inline(always)]
pub fn with_room(call: impl Fn() -> c_int) -> c_int {
    note_new(repeating(call, c_int::is_negative))
}

#[inline(always)]
pub fn note_new(fd: c_int) -> c_int {
    opened(Fd(fd));
    private::make_way(fd);
    fd
}

/// # Safety
/// `stream` must be null or open.
pub unsafe fn note_stream(stream: *mut FILE) -> *mut FILE {
    if !stream.is_null() {
        // SAFETY: the same contract as this function's.
        note_new(unsafe { libc::fileno(stream) });
    }
    stream
}

/// # Safety
/// If `call` returns zero, it must have put two descriptors at `fds`.
unsafe fn making_pair(fds: *const c_int, call: impl Fn() -> c_int) -> c_int {
    let result = repeating(call, c_int::is_negative);
    if result == 0 {
        // SAFETY: the same contract as this function's.
        unsafe { fds.cast::<[c_int; 2]>().read_unaligned() }.into_iter().for_each(|fd| _ = note_new(fd));
    }
    result
}

/// Whether this system call returns a new descriptor.
pub fn returns_descriptor(number: c_long) -> bool {
    use libc::*;
    #[cfg(target_arch = "x86_64")]
    if [SYS_open, SYS_creat, SYS_eventfd, SYS_signalfd, SYS_inotify_init, SYS_epoll_create].contains(&number) {
        return true;
    }
    [SYS_openat, SYS_openat2, SYS_open_by_handle_at, SYS_socket, SYS_accept, SYS_accept4, SYS_dup].contains(&number)
        || [SYS_memfd_create, SYS_eventfd2, SYS_timerfd_create, SYS_signalfd4, SYS_inotify_init1].contains(&number)
        || [SYS_pidfd_open, SYS_pidfd_getfd, SYS_userfaultfd, SYS_perf_event_open, SYS_io_uring_setup].contains(&number)
}

/// Exports functions that take at most four integers or pointers, and return a new descriptor.
macro_rules! returning_descriptor {
    ($($name:ident $(| $alias:ident)?),*) => {
        export! {
            $(fn $name $(| $alias)?(a: usize, b: usize, c: usize, d: usize) -> c_int {
                note_new(symbols::$name.call([a, b, c, d, 0, 0, 0]) as c_int)
            })*
        }
    };
}

returning_descriptor!(
    mkstemp | mkstemp64,
    mkostemp | mkostemp64,
    mkstemps | mkstemps64,
    mkostemps | mkostemps64,
    shm_open,
    mq_open,
    posix_openpt,
    memfd_create,
    timerfd_create,
    signalfd,
    inotify_init,
    inotify_init1,
    pidfd_open,
    pidfd_getfd,
    open_by_handle_at,
    fanotify_init
);

export! {
    fn open | open64(path: *const c_char, flags: c_int, mode: mode_t) -> c_int {
        with_room(|| real::open(path, flags, mode))
    }

    fn __open_2 | __open64_2(path: *const c_char, flags: c_int) -> c_int {
        with_room(|| real::__open_2(path, flags))
    }

    fn openat | openat64(folder: c_int, path: *const c_char, flags: c_int, mode: mode_t) -> c_int {
        with_room(|| real::openat(folder, path, flags, mode))
    }

    fn __openat_2 | __openat64_2(folder: c_int, path: *const c_char, flags: c_int) -> c_int {
        with_room(|| real::__openat_2(folder, path, flags))
    }

    fn creat | creat64(path: *const c_char, mode: mode_t) -> c_int {
        with_room(|| real::creat(path, mode))
    }

    fn fopen | fopen64(path: *const c_char, mode: *const c_char) -> *mut FILE {
        note_stream(repeating(|| real::fopen(path, mode), <*mut _>::is_null))
    }

    fn freopen | freopen64(path: usize, mode: usize, stream: usize) -> *mut FILE {
        note_stream(symbols::freopen.call([path, mode, stream, 0, 0, 0, 0]) as *mut FILE)
    }

    fn tmpfile | tmpfile64() -> *mut FILE {
        note_stream(symbols::tmpfile.call([0; 7]) as *mut FILE)
    }

    fn openpty(master: *mut c_int, slave: *mut c_int, name: usize, modes: usize, size: usize) -> c_int {
        let result = symbols::openpty.call([master as usize, slave as usize, name, modes, size, 0, 0]) as c_int;
        if result == 0 {
            [*master, *slave].into_iter().for_each(|fd| _ = note_new(fd));
        }
        result
    }

    fn opendir(path: *const c_char) -> *mut DIR {
        let folder = repeating(|| real::opendir(path), <*mut _>::is_null);
        if !folder.is_null() {
            note_new(libc::dirfd(folder));
        }
        folder
    }

    fn pipe(fds: *mut c_int) -> c_int {
        making_pair(fds, || real::pipe(fds))
    }

    fn pipe2(fds: *mut c_int, flags: c_int) -> c_int {
        making_pair(fds, || real::pipe2(fds, flags))
    }

    fn socketpair(domain: c_int, kind: c_int, protocol: c_int, fds: *mut c_int) -> c_int {
        making_pair(fds, || real::socketpair(domain, kind, protocol, fds))
    }

    fn eventfd(count: c_uint, flags: c_int) -> c_int {
        with_room(|| real::eventfd(count, flags))
    }
}
