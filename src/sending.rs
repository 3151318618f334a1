//! Calls that send, and those that move bytes between descriptors.

use super::datagrams::{self, CONNECTED_PEER, Recipient};
use super::{rights, to_size};
use libc::{c_int, c_uint, c_void, iovec, mmsghdr, msghdr, off_t, sockaddr, socklen_t};
use runtime::{critical, thread};
use shared::reason::Reason;
use socket::{Payload, SOCKETS, calls};
use std::cell::Cell;
use sys::buffer::{Buffers, Source, is_plausible};
use sys::errno::{self, check};
use sys::{Errno, Fd, Result, real};

const MOST_PARTS: usize = libc::UIO_MAXIOV as usize;
/// Passed as `Err` instead of the buffers when a message has control data. A direct rsocket returns this error to the
/// program.
const HAS_CONTROL_DATA: Errno = Errno::NOTSUP;

/// Serves a call on any descriptor. An error in place of the buffers says why we cannot send them ourselves.
///
/// # Safety
/// The buffers and the address must be the caller's to read.
#[inline(always)]
unsafe fn transmit(
    fd: c_int,
    buffers: Result<Buffers>,
    to: Recipient,
    flags: c_int,
    original: impl Fn() -> isize,
) -> isize {
    // This compiles to a tail call. After a system call the processor mispredicts the return of each frame that we add.
    if !SOCKETS.contains(fd) {
        return pass_on(original);
    }
    // SAFETY: the same contract as this function's.
    unsafe {
        if calls::quick::may_serve()
            && let Some(count) = buffers.ok().and_then(|buffers| send_quickly(fd, buffers, flags))
        {
            return count as isize;
        }
        send_without_lane(fd, buffers, to, flags, original)
    }
}

/// A function of its own, so that `transmit` needs no frame for a file.
///
/// # Safety
/// As for `transmit`.
#[inline(never)]
unsafe fn send_without_lane(
    fd: c_int,
    buffers: Result<Buffers>,
    to: Recipient,
    flags: c_int,
    original: impl Fn() -> isize,
) -> isize {
    match buffers.ok().and_then(|_| calls::tcp_only::send(Fd(fd), flags, || check(original()))) {
        Some(result) => to_size(result),
        // SAFETY: the same contract as this function's.
        None => unsafe { send_generally(fd, buffers, to, flags, None, &original) },
    }
}

/// # Safety
/// As for `transmit`.
#[inline(always)]
unsafe fn send_quickly(fd: c_int, buffers: Buffers, flags: c_int) -> Option<usize> {
    // One copy of the code for each form of buffers, so that the usual form carries no loop over parts.
    #[inline(never)]
    unsafe fn send_one(fd: c_int, start: *mut u8, len: usize, flags: c_int) -> Option<usize> {
        // SAFETY: the caller vouches for the buffer.
        calls::quick::send(Fd(fd), unsafe { Source::new(Buffers::One(start, len)) }.ok()?, flags)
    }
    #[inline(never)]
    unsafe fn send_many(fd: c_int, parts: *const iovec, count: usize, flags: c_int) -> Option<usize> {
        // SAFETY: the caller vouches for the buffers.
        calls::quick::send(Fd(fd), unsafe { Source::new(Buffers::Many(parts, count)) }.ok()?, flags)
    }
    // SAFETY: the same contract as this function's.
    unsafe {
        match buffers {
            Buffers::One(start, len) => send_one(fd, start, len, flags),
            Buffers::Many(parts, count) => send_many(fd, parts, count, flags),
        }
    }
}

/// All that leads to the kernel is inlined here, so that as few frames as possible return after the system call.
///
/// # Safety
/// As for `transmit`.
#[inline(never)]
unsafe fn send_generally(
    fd: c_int,
    buffers: Result<Buffers>,
    to: Recipient,
    flags: c_int,
    parts: Option<calls::SplitCall>,
    original: &dyn Fn() -> isize,
) -> isize {
    let ours = socket::with(Fd(fd), |socket| {
        critical::interruption_point();
        // SAFETY: the caller vouches for the buffers.
        let payload = match buffers.and_then(|buffers| unsafe { Source::new(buffers) }) {
            Ok(source) => Payload::Bytes(source),
            Err(HAS_CONTROL_DATA) => Payload::KernelOnly { reason: Reason::ControlData, error: HAS_CONTROL_DATA },
            Err(error) => Payload::Invalid(error),
        };
        if socket.is_datagram() {
            // SAFETY: the caller vouches for the address.
            return unsafe { datagrams::send((socket, Fd(fd)), payload, to, flags) };
        }
        calls::send(socket, Fd(fd), payload, flags, parts, Some(&mut || check(original())))
    });
    ours.map_or_else(|| pass_on(original), to_size)
}

#[inline(always)]
fn pass_on<R>(original: impl FnOnce() -> R) -> R {
    thread::note_kernel_call();
    original()
}

/// The message flags for those of `preadv2` and `pwritev2`, or `None` if the kernel refuses them.
pub fn stream_flags(offset: off_t, flags: c_int) -> Option<c_int> {
    const RWF_NOSIGNAL: c_int = 0x100;
    let harmless = libc::RWF_HIPRI | libc::RWF_DSYNC | libc::RWF_SYNC | libc::RWF_APPEND | libc::RWF_NOAPPEND;
    let carry = |flag, meaning| if flags & flag != 0 { meaning } else { 0 };
    (offset == -1 && flags & !(harmless | libc::RWF_NOWAIT | RWF_NOSIGNAL) == 0)
        .then(|| carry(libc::RWF_NOWAIT, libc::MSG_DONTWAIT) | carry(RWF_NOSIGNAL, libc::MSG_NOSIGNAL))
}

/// `None` for a message that the kernel refuses before it looks at the socket.
///
/// # Safety
/// A plausible `message` must be readable.
pub unsafe fn buffers_of(message: *const msghdr) -> Option<Buffers> {
    // SAFETY: the caller vouches for the message.
    let message = is_plausible(message).then(|| unsafe { &*message })?;
    (message.msg_iovlen <= MOST_PARTS).then_some(Buffers::Many(message.msg_iov, message.msg_iovlen))
}

/// Ends a batch of messages after an error. Returns -1 if none was transferred. Otherwise it returns their count, and
/// keeps a connection's error for the next call.
pub fn cut_short(fd: c_int, done: c_uint, error: Errno) -> c_int {
    if done == 0 {
        return -1;
    }
    socket::with(Fd(fd), |socket| calls::defer_error(socket, error));
    done as c_int
}

/// `parts` is given for a message of a batch.
///
/// # Safety
/// As for `sendmsg`.
unsafe fn send_message(fd: c_int, message: *const msghdr, flags: c_int, parts: Option<calls::SplitCall>) -> isize {
    // SAFETY: the same contract as this function's.
    unsafe {
        let original = || real::sendmsg(fd, message, flags);
        let Some(buffers) = buffers_of(message) else { return original() };
        let to = ((*message).msg_name.cast_const().cast(), (*message).msg_namelen);
        let buffers = if (*message).msg_controllen == 0 { Ok(buffers) } else { Err(HAS_CONTROL_DATA) };
        match parts {
            None => send_without_lane(fd, buffers, to, flags, original),
            Some(_) => send_generally(fd, buffers, to, flags, parts, &original),
        }
    }
}

export! {
    fn write | rwrite(fd: c_int, buffer: *const c_void, len: usize) -> isize {
        transmit(fd, Ok(Buffers::One(buffer.cast_mut().cast(), len)), CONNECTED_PEER, 0, move || real::write(fd, buffer, len))
    }

    fn writev | rwritev(fd: c_int, parts: *const iovec, count: c_int) -> isize {
        transmit(fd, Ok(Buffers::Many(parts, count as usize)), CONNECTED_PEER, 0, move || real::writev(fd, parts, count))
    }

    fn pwritev2 | pwritev64v2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize {
        let original = || real::pwritev2(fd, parts, count, offset, flags);
        match stream_flags(offset, flags) {
            Some(flags) => transmit(fd, Ok(Buffers::Many(parts, count as usize)), CONNECTED_PEER, flags, original),
            None => original(),
        }
    }

    fn send | rsend(fd: c_int, buffer: *const c_void, len: usize, flags: c_int) -> isize {
        transmit(fd, Ok(Buffers::clamped(buffer, len)), CONNECTED_PEER, flags, move || real::send(fd, buffer, len, flags))
    }

    fn sendto | rsendto(fd: c_int, buffer: *const c_void, len: usize, flags: c_int, to: *const sockaddr, to_len: socklen_t) -> isize {
        // A connected socket ignores the address, once the kernel has copied it.
        let buffers = match to.is_null() || to_len as usize <= size_of::<libc::sockaddr_storage>() {
            true => Ok(Buffers::clamped(buffer, len)),
            false => Err(Errno::INVAL),
        };
        transmit(fd, buffers, (to, to_len), flags, move || real::sendto(fd, buffer, len, flags, to, to_len))
    }

    fn sendmsg | rsendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize {
        if !SOCKETS.contains(fd) {
            rights::hand_over(message);
            return pass_on(|| real::sendmsg(fd, message, flags));
        }
        send_message(fd, message, flags, None)
    }

    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int {
        let usable = if is_plausible(messages) { count.min(MOST_PARTS as c_uint) } else { 0 };
        if usable == 0 || !SOCKETS.contains(fd) {
            (0..usable as usize).for_each(|index| rights::hand_over(&raw const (*messages.add(index)).msg_hdr));
            return pass_on(|| real::sendmmsg(fd, messages, count, flags));
        }
        let mut parts = calls::SplitCall::begin();
        for index in 0..usable {
            let message = &mut *messages.add(index as usize);
            let Ok(len) = check(send_message(fd, &raw const message.msg_hdr, flags, Some(parts))) else {
                return cut_short(fd, index, errno::from_code(errno::get()));
            };
            (message.msg_len, parts.has_moved) = (len as c_uint, true);
            // Going on after a short message would leave a gap in the stream.
            if buffers_of(&raw const message.msg_hdr).and_then(|buffers| Source::new(buffers).ok()).is_some_and(|all| len < all.remaining()) {
                return index as c_int + 1;
            }
        }
        usable as c_int
    }

    fn sendfile | sendfile64(to: c_int, from: c_int, offset: *mut off_t, len: usize) -> isize {
        let original = || real::sendfile(to, from, offset, len);
        let mut checked = || check(original());
        let ours = match offset.is_null() {
            false if !is_plausible(offset) => None,
            // Linux allows `sendfile` from a socket into a pipe, which is a splice.
            true if SOCKETS.contains(from) && !SOCKETS.contains(to) => {
                socket::with(Fd(from), |socket| calls::splice_out(socket, Fd(from), Fd(to), len, true, &mut checked))
            }
            _ => socket::with(Fd(to), |socket| calls::send_file(socket, Fd(to), Fd(from), offset.cast::<Cell<off_t>>().as_ref(), len, &mut checked)),
        };
        ours.map_or_else(|| pass_on(original), to_size)
    }

    fn splice(from: c_int, from_offset: *mut off_t, to: c_int, to_offset: *mut off_t, len: usize, flags: c_uint) -> isize {
        let original = || real::splice(from, from_offset, to, to_offset, len, flags);
        let mut checked = || check(original());
        // Neither a pipe nor a socket has an offset.
        let ours = (from_offset.is_null() && to_offset.is_null()).then(|| {
            let blocks = flags & libc::SPLICE_F_NONBLOCK == 0;
            socket::with(Fd(from), |socket| calls::splice_out(socket, Fd(from), Fd(to), len, blocks, &mut checked))
                .or_else(|| socket::with(Fd(to), |socket| calls::splice_in(socket, Fd(to), Fd(from), len, blocks, &mut checked)))
        });
        ours.flatten().map_or_else(|| pass_on(original), to_size)
    }
}
