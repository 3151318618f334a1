//! System calls on the program's descriptors and buffers.
//!
//! The `_now` functions never block and are not cancellation points. Those that can block call libc, so that
//! `pthread_cancel` works in them, and may be called only inside `runtime::sleep`. No function changes `errno`.
#![allow(unsafe_code)]

use crate::buffer::{Buffers, Parts, Sink, Source};
use crate::clock::Deadline;
use crate::memory::Span;
use crate::{Errno, Fd, Result, errno, real};
use libc::{c_int, c_long, epoll_event, msghdr, pollfd, sigset_t, timespec};
use rustix::event::{PollFd, PollFlags};
use rustix::fd::OwnedFd;
use rustix::fs::{CWD, Mode, OFlags};
use std::cell::Cell;
use std::ptr;
use std::time::Duration;

pub use crate::inline::raw;

/// The signal mask that applies during a wait, if the program passed one to `ppoll`, `pselect` or `epoll_pwait`.
pub type Mask<'a> = Option<&'a sigset_t>;

/// Makes a libc call that returns -1 on failure, and leaves `errno` as it was.
pub fn checked<T: TryInto<usize>>(call: impl FnOnce() -> T) -> Result<usize> {
    let saved = errno::get();
    let result = errno::check(call());
    errno::set(saved);
    result
}

fn optional<T>(value: Option<&T>) -> *const T {
    value.map_or(ptr::null(), ptr::from_ref)
}

pub fn to_timespec(duration: Duration) -> timespec {
    timespec { tv_sec: duration.as_secs().min(i64::MAX as u64) as _, tv_nsec: duration.subsec_nanos().into() }
}

/// `CLOCK_MONOTONIC` after `pause`, for calls that take an absolute time. It asks the kernel, because another preloaded
/// library may have replaced libc's clock.
pub fn monotonic_time_after(pause: Duration) -> Result<Duration> {
    let mut now = to_timespec(Duration::ZERO);
    // SAFETY: the pointer is to a live record.
    unsafe { raw(libc::SYS_clock_gettime, [libc::CLOCK_MONOTONIC as usize, &raw mut now as usize, 0, 0, 0]) }?;
    Ok(Duration::new(now.tv_sec as u64, now.tv_nsec as u32) + pause)
}

pub(crate) fn message(parts: &Parts) -> msghdr {
    // SAFETY: all-zero bytes are a valid, empty message.
    let mut message: msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = parts.as_slice().as_ptr().cast_mut();
    message.msg_iovlen = parts.as_slice().len();
    message
}

/// A non-blocking `recvmsg` into the unfilled part of `sink`, which it advances.
pub fn receive_now(fd: Fd, sink: &mut Sink, flags: c_int) -> Result<usize> {
    let parts = sink.remainder();
    let mut message = message(&parts);
    let flags = (flags | libc::MSG_DONTWAIT) as usize;
    // SAFETY: the message describes the sink's writable buffers.
    let count = unsafe { raw(libc::SYS_recvmsg, [fd.0 as usize, &raw mut message as usize, flags, 0, 0]) }?;
    sink.skip(count);
    Ok(count)
}

/// A non-blocking `sendmsg` of the unsent part of `source`, which it advances. It never raises `SIGPIPE`.
pub fn send_now(fd: Fd, source: &mut Source, flags: c_int) -> Result<usize> {
    let parts = source.remainder();
    let message = message(&parts);
    let flags = (flags | libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) as usize;
    // SAFETY: the message describes the source's readable buffers.
    let count = unsafe { raw(libc::SYS_sendmsg, [fd.0 as usize, &raw const message as usize, flags, 0, 0]) }?;
    source.skip(count);
    Ok(count)
}

/// Like `send_now`, for memory that others may be writing.
pub fn send_spans_now(fd: Fd, spans: [Span; 2], flags: c_int) -> Result<usize> {
    let parts = spans.map(|span| libc::iovec { iov_base: span.as_ptr().cast(), iov_len: span.len() });
    // SAFETY: a span is readable, and only the kernel reads these.
    send_now(fd, &mut unsafe { Source::new(Buffers::Many(parts.as_ptr(), parts.len())) }?, flags)
}

/// Waits until a read of `fd` would not block, and returns false if the deadline comes first. It is no cancellation
/// point, and no signal ends it.
pub fn await_input(fd: Fd, deadline: Deadline) -> bool {
    let poll = || {
        let timeout = deadline.remaining().and_then(|left| left.try_into().ok());
        rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::IN)], timeout.as_ref())
    };
    rustix::io::retry_on_intr(poll) == Ok(1)
}

/// Takes or releases a POSIX record lock on a byte of the file that no program would lock. Fails with `EAGAIN` if another
/// process has it.
pub fn set_process_lock(fd: Fd, is_locked: bool) -> Result<()> {
    let kind = if is_locked { libc::F_WRLCK } else { libc::F_UNLCK };
    let lock =
        libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start: i64::MAX - 1, l_len: 1, l_pid: 0 };
    // SAFETY: the pointer is to a live record.
    unsafe { raw(libc::SYS_fcntl, [fd.0 as usize, libc::F_SETLK as usize, &raw const lock as usize, 0, 0]) }.map(drop)
}

/// The unused rest of a buffer, ready for a call that may block.
pub struct Rest<'a>(c_long, Parts, std::marker::PhantomData<&'a ()>);

impl<'a> Rest<'a> {
    pub fn of_sink(sink: &'a mut Sink) -> Self {
        Self(libc::SYS_recvmsg, sink.remainder(), std::marker::PhantomData)
    }

    pub fn of_source(source: &'a Source) -> Self {
        Self(libc::SYS_sendmsg, source.remainder(), std::marker::PhantomData)
    }

    /// The system call that transfers it, and that call's message.
    pub fn call(&self) -> (c_long, msghdr) {
        (self.0, message(&self.1))
    }
}

pub fn poll_now(fds: &mut [pollfd]) -> Result<usize> {
    let mut zero = to_timespec(Duration::ZERO);
    // SAFETY: the pointers are to the slice and to a live timeout.
    let poll = || unsafe { raw(libc::SYS_ppoll, [fds.as_mut_ptr() as usize, fds.len(), &raw mut zero as usize, 0, 0]) };
    rustix::io::retry_on_intr(poll)
}

/// `ppoll` without a timeout, as a raw system call. For helper processes, in which libc's thread state is not
/// valid.
pub fn poll_without_libc(fds: &mut [pollfd]) -> Result<usize> {
    // SAFETY: the pointer is to the slice.
    unsafe { raw(libc::SYS_ppoll, [fds.as_mut_ptr() as usize, fds.len(), 0, 0, 0]) }
}

pub fn connect(fd: Fd, destination: std::net::SocketAddr) -> Result<usize> {
    let address = rustix::net::SocketAddrAny::from(destination);
    // SAFETY: the pointer and the length describe the live address.
    checked(|| unsafe { real::connect(fd.0, address.as_ptr().cast(), address.addr_len()) })
}

/// The `revents` that a non-blocking `poll` reports for `fd`.
pub fn events_now(fd: Fd, interest: u32) -> u32 {
    let mut fds = [pollfd { fd: fd.0, events: interest as i16, revents: 0 }];
    poll_now(&mut fds).map_or(0, |_| u32::from(fds[0].revents as u16))
}

pub fn poll(fds: &mut [pollfd], timeout: Option<Duration>, mask: Mask) -> Result<usize> {
    let timeout = timeout.map(to_timespec);
    // SAFETY: the pointers are to the slice, to live values, or null.
    checked(|| unsafe { real::ppoll(fds.as_mut_ptr(), fds.len() as _, optional(timeout.as_ref()), optional(mask)) })
}

pub fn epoll_control(set: Fd, operation: c_int, fd: Fd, events: u32, data: u64) -> Result<()> {
    let event = epoll_event { events, u64: data };
    let arguments = [set.0 as usize, operation as usize, fd.0 as usize, &raw const event as usize, 0];
    // SAFETY: the pointer is to a live event.
    unsafe { raw(libc::SYS_epoll_ctl, arguments) }.map(drop)
}

pub fn epoll_now(set: Fd, events: &[Cell<epoll_event>]) -> Result<usize> {
    // SAFETY: the kernel writes at most the slice's length.
    unsafe { raw(libc::SYS_epoll_pwait, [set.0 as usize, events.as_ptr() as usize, events.len(), 0, 0]) }
}

/// `dup3`.
pub fn duplicate_onto(fd: Fd, target: Fd, close_on_exec: bool) -> Result<()> {
    let flags = if close_on_exec { libc::O_CLOEXEC } else { 0 };
    // SAFETY: takes no pointers, and the caller acts for the owner of `target`.
    unsafe { raw(libc::SYS_dup3, [fd.0 as usize, target.0 as usize, flags as usize, 0, 0]) }.map(drop)
}

/// Whether the descriptor is open and survives an exec.
pub fn is_inheritable(fd: Fd) -> bool {
    rustix::io::fcntl_getfd(fd).is_ok_and(|flags| !flags.contains(rustix::io::FdFlags::CLOEXEC))
}

/// Whether the kernel's descriptor table is large enough to hold `number`. `select` fails with `EBADF` for a closed
/// number inside the table and ignores one beyond it, and our `select` must do the same.
pub fn is_within_table(number: usize) -> bool {
    let (mut set, mut zero) = (vec![0u64; number / 64 + 1], to_timespec(Duration::ZERO));
    set[number / 64] = 1 << (number % 64);
    let (set, zero) = (set.as_mut_ptr() as usize, &raw mut zero as usize);
    // SAFETY: the set has as many bits as the call is told of, and the timeout is alive.
    let select = || unsafe { raw(libc::SYS_pselect6, [number + 1, set, 0, 0, zero]) };
    rustix::io::retry_on_intr(select) == Err(Errno::BADF) || rustix::io::fcntl_getfd(Fd(number as c_int)).is_ok()
}

/// The device and inode of the file, by which a caller can tell that `fd` still refers to the same one.
pub fn identity(fd: Fd) -> Result<(u64, u64)> {
    rustix::fs::fstat(fd).map(|status| (status.st_dev, status.st_ino))
}

/// Uses `openat`, as the loader does, which a seccomp filter must therefore allow.
pub fn open_to_read(path: &str) -> Result<OwnedFd> {
    rustix::fs::openat(CWD, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
}

/// Reads the first 4 KiB of a file, such as one in `/proc`, without passing through our hooks.
pub fn read_file(path: &str) -> Result<Vec<u8>> {
    let (file, mut bytes) = (open_to_read(path)?, vec![0; 4096]);
    let len = rustix::io::read(&file, &mut bytes)?;
    bytes.truncate(len);
    Ok(bytes)
}

pub fn read_all(file: &OwnedFd) -> Result<Vec<u8>> {
    let (mut bytes, mut piece) = (Vec::new(), [0; 1024]);
    while let len @ 1.. = rustix::io::read(file, &mut piece)? {
        bytes.extend(&piece[..len]);
    }
    Ok(bytes)
}

pub(super) const TFD_IOC_SET_TICKS: usize = 0x4008_5400;

/// Makes a timerfd readable, and wakes its edge-triggered waiters even if it was.
pub fn expire_timerfd(fd: Fd) -> Result<()> {
    let ticks = 1u64;
    // SAFETY: the kernel reads the 8 bytes of `ticks`.
    unsafe { raw(libc::SYS_ioctl, [fd.0 as usize, TFD_IOC_SET_TICKS, &raw const ticks as usize, 0, 0]) }.map(drop)
}

/// It makes only a system call of the loader's, which no inherited seccomp filter forbids.
pub fn is_socket(fd: Fd) -> bool {
    use rustix::fs::{AtFlags, FileType, statat};
    fd.0 >= 0
        && statat(fd, "", AtFlags::EMPTY_PATH).is_ok_and(|it| FileType::from_raw_mode(it.st_mode) == FileType::Socket)
}

/// `SO_PEERPIDFD` of a Unix socket.
pub fn peer_pidfd(socket: Fd) -> Result<std::os::fd::OwnedFd> {
    let (name, mut number, mut len) = (linux_raw_sys::net::SO_PEERPIDFD as usize, 0i32, 4u32);
    let arguments =
        [socket.0 as usize, libc::SOL_SOCKET as usize, name, &raw mut number as usize, &raw mut len as usize];
    // SAFETY: the kernel writes an integer and its length, and the descriptor is new.
    unsafe { raw(libc::SYS_getsockopt, arguments).map(|_| std::os::fd::FromRawFd::from_raw_fd(number)) }
}
