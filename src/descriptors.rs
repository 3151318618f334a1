//! Calls that close and duplicate descriptors.

use super::opening::with_room;
use super::to_int;
use libc::{c_int, c_uint};
use runtime::{critical, gate, private, thread};
use socket::descriptors::{closing, closing_all, duplicated, is_followed, make_room};
use socket::process::before_unsharing_descriptors;
use std::ops::RangeInclusive;
use sys::{Errno, Fd, process, real};

/// Passes on the result of a call that duplicates `fd`.
pub fn note_duplicate(fd: c_int, new: c_int) -> c_int {
    if new >= 0 {
        duplicated(Fd(fd), Fd(new));
    }
    new
}

fn duplicate_onto(fd: c_int, target: c_int, original: impl FnOnce() -> c_int) -> c_int {
    thread::note_kernel_call();
    if private::is_private(target) && private::is_crowded() {
        make_room();
    }
    let is_open = || rustix::io::fcntl_getfd(Fd(fd)).is_ok();
    if fd != target && private::is_private(target) && process::owns_memory() {
        let Ok(old) = private::vacate(target) else { return to_int(Err(Errno::BUSY)) };
        // `poll` looks its descriptors up again at each wake-up. So the gate's sleepers must leave `poll` before
        // `target` becomes the program's file.
        gate::clear();
        let result = original();
        if result >= 0 {
            std::mem::forget(old);
        }
        return note_duplicate(fd, result);
    }
    if fd != target && is_followed(Fd(target)) && is_open() {
        closing(Fd(target));
    }
    note_duplicate(fd, original())
}

/// Closes the program's descriptors in a range, and spares ours.
fn close_around_ours(first: c_uint, last: c_uint, close: impl Fn(c_uint, c_uint) -> c_int) -> c_int {
    closing_all(to_range(first, last));
    close_all_but_ours(first, last, close)
}

fn to_range(first: c_uint, last: c_uint) -> RangeInclusive<c_int> {
    first.min(c_int::MAX as c_uint) as c_int..=last.min(c_int::MAX as c_uint) as c_int
}

fn close_all_but_ours(first: c_uint, last: c_uint, close: impl Fn(c_uint, c_uint) -> c_int) -> c_int {
    thread::note_kernel_call();
    let mut next = first;
    for spared in private::within(to_range(first, last)).map(|fd| fd as c_uint) {
        if next < spared && close(next, spared - 1) < 0 {
            return -1;
        }
        next = spared + 1;
    }
    if next <= last { close(next, last) } else { 0 }
}

export! {
    fn close | rclose(fd: c_int) -> c_int {
        if private::is_private(fd) {
            return to_int(Err(Errno::BADF));
        }
        thread::note_kernel_call();
        closing(Fd(fd));
        // Dropping an `OwnedFd` comes here too, perhaps under a lock, and libc's `close` is a cancellation point.
        if critical::is_inside() { real::syscall(libc::SYS_close, fd as usize, 0, 0, 0, 0, 0) as c_int } else { real::close(fd) }
    }

    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int {
        let closes = first <= last && flags & !(libc::CLOSE_RANGE_UNSHARE as c_int) == 0;
        // A range that closes nothing shows whether the kernel supports `close_range`.
        if !closes || real::close_range(c_uint::MAX, c_uint::MAX, 0) < 0 {
            return real::close_range(first, last, flags);
        }
        // The other threads keep their sockets, so we go on tracking those.
        if flags != 0 && !before_unsharing_descriptors() {
            return close_all_but_ours(first, last, |first, last| real::close_range(first, last, flags));
        }
        close_around_ours(first, last, |first, last| real::close_range(first, last, flags))
    }

    fn closefrom(first: c_int) -> () {
        close_around_ours(first.max(0) as c_uint, c_uint::MAX, |first, last| {
            if last == c_uint::MAX {
                real::closefrom(first as c_int);
            } else if real::close_range(first, last, 0) < 0 {
                (first..=last).for_each(|fd| rustix::io::close(fd as c_int));
            }
            0
        });
    }

    fn dup(fd: c_int) -> c_int {
        note_duplicate(fd, with_room(|| real::dup(fd)))
    }

    fn dup2(fd: c_int, target: c_int) -> c_int {
        duplicate_onto(fd, target, || real::dup2(fd, target))
    }

    fn dup3(fd: c_int, target: c_int, flags: c_int) -> c_int {
        let original = || real::dup3(fd, target, flags);
        if flags & !libc::O_CLOEXEC != 0 { original() } else { duplicate_onto(fd, target, original) }
    }
}
