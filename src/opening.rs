//! Calls that make descriptors which we do not follow. They must not fail because of one of ours.

use libc::{DIR, FILE, c_char, c_int, c_uint, mode_t};
use socket::descriptors::make_room;
use sys::{errno, real};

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

#[inline(always)]
pub fn with_room(call: impl Fn() -> c_int) -> c_int {
    repeating(call, c_int::is_negative)
}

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
        repeating(|| real::fopen(path, mode), <*mut _>::is_null)
    }

    fn opendir(path: *const c_char) -> *mut DIR {
        repeating(|| real::opendir(path), <*mut _>::is_null)
    }

    fn pipe(fds: *mut c_int) -> c_int {
        with_room(|| real::pipe(fds))
    }

    fn pipe2(fds: *mut c_int, flags: c_int) -> c_int {
        with_room(|| real::pipe2(fds, flags))
    }

    fn socketpair(domain: c_int, kind: c_int, protocol: c_int, fds: *mut c_int) -> c_int {
        with_room(|| real::socketpair(domain, kind, protocol, fds))
    }

    fn eventfd(count: c_uint, flags: c_int) -> c_int {
        with_room(|| real::eventfd(count, flags))
    }
}
