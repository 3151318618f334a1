//! Calls that receive.

use super::datagrams::{self, SenderSlot};
use super::{check_room, rights, sending, to_size, waits};
use libc::{
    MSG_DONTWAIT, MSG_TRUNC, c_int, c_uint, c_void, iovec, mmsghdr, msghdr, off_t, sockaddr, socklen_t, timespec,
};
use runtime::critical;
use socket::{SOCKETS, calls};
use sys::buffer::{Buffers, Sink, is_plausible};
use sys::clock::Deadline;
use sys::errno::{self, check};
use sys::{Fd, kernel, real};

/// Serves a call on any descriptor.
///
/// # Safety
/// The buffers, and what `sender` points to, must be the caller's to write.
#[inline(always)]
unsafe fn receive(
    fd: c_int,
    buffers: Buffers,
    flags: c_int,
    original: impl Fn() -> isize,
    sender: SenderSlot,
) -> isize {
    // Keep this a tail call: each extra frame costs a mispredicted return after the system call.
    if !SOCKETS.contains(fd) {
        return original();
    }
    // SAFETY: the same contract as this function's.
    unsafe {
        if calls::quick::may_serve()
            && let Some(count) = receive_quickly(fd, buffers, flags)
        {
            report_like_kernel(fd, sender, flags);
            return count as isize;
        }
        receive_without_lane(fd, buffers, flags, original, sender)
    }
}

/// A function of its own, so that `receive` needs no frame for a file.
///
/// # Safety
/// As for `receive`.
#[inline(never)]
unsafe fn receive_without_lane(
    fd: c_int,
    buffers: Buffers,
    flags: c_int,
    original: impl Fn() -> isize,
    sender: SenderSlot,
) -> isize {
    // SAFETY: the caller vouches for the buffers.
    let has_room = unsafe { Sink::new(buffers) }.is_ok_and(|sink| sink.remaining() != 0);
    if has_room && let Some(result) = calls::tcp_only::receive(Fd(fd), flags, || check(original())) {
        return to_size(result);
    }
    // SAFETY: the same contract as this function's.
    unsafe { receive_generally(fd, buffers, flags, &original, sender) }
}

/// # Safety
/// As for `receive`.
#[inline(always)]
unsafe fn receive_quickly(fd: c_int, buffers: Buffers, flags: c_int) -> Option<usize> {
    // One copy of the code for each form of buffers, so that the usual form carries no loop over parts.
    #[inline(never)]
    unsafe fn receive_one(fd: c_int, start: *mut u8, len: usize, flags: c_int) -> Option<usize> {
        // SAFETY: the caller vouches for the buffer.
        calls::quick::receive(Fd(fd), unsafe { Sink::new(Buffers::One(start, len)) }.ok()?, flags)
    }
    #[inline(never)]
    unsafe fn receive_many(fd: c_int, parts: *const iovec, count: usize, flags: c_int) -> Option<usize> {
        // SAFETY: the caller vouches for the buffers.
        calls::quick::receive(Fd(fd), unsafe { Sink::new(Buffers::Many(parts, count)) }.ok()?, flags)
    }
    // SAFETY: the same contract as this function's.
    unsafe {
        match buffers {
            Buffers::One(start, len) => receive_one(fd, start, len, flags),
            Buffers::Many(parts, count) => receive_many(fd, parts, count, flags),
        }
    }
}

/// # Safety
/// As for `receive`.
#[inline(never)]
unsafe fn receive_generally(
    fd: c_int,
    buffers: Buffers,
    flags: c_int,
    original: &dyn Fn() -> isize,
    sender: SenderSlot,
) -> isize {
    let mut has_sender = false;
    let ours = socket::with(Fd(fd), |socket| {
        critical::interruption_point();
        if socket.is_datagram() {
            has_sender = true;
            // SAFETY: the same contract as this function's.
            return unsafe { datagrams::receive((socket, Fd(fd)), buffers, sender, flags) };
        }
        let sink = match buffers {
            Buffers::One(_, len) if flags & MSG_TRUNC != 0 => Ok(Sink::discarding(len)),
            // SAFETY: the caller vouches for the buffers.
            _ => unsafe { Sink::new(buffers) },
        };
        let sink = sink.map(|sink| if flags & MSG_TRUNC != 0 { Sink::discarding(sink.remaining()) } else { sink });
        calls::receive(socket, Fd(fd), sink, flags, &mut || {
            has_sender = true;
            check(original())
        })
    });
    let Some(result) = ours else { return original() };
    if result.is_ok() && !has_sender {
        // SAFETY: the same contract as this function's.
        unsafe { report_like_kernel(fd, sender, flags) };
    }
    to_size(result)
}

/// Fills in what the kernel would have: TCP names no sender, and has control data only for `TCP_INQ`.
///
/// # Safety
/// What `sender` points to must be the caller's to write.
#[inline(always)]
unsafe fn report_like_kernel(fd: c_int, sender: SenderSlot, flags: c_int) {
    // SAFETY: the same contract as this function's.
    unsafe {
        match sender {
            SenderSlot::Address(name, len) if !name.is_null() && is_plausible(len) => len.write_unaligned(0),
            SenderSlot::Message(message) => {
                if !(*message).msg_name.is_null() {
                    (*message).msg_namelen = 0;
                }
                (*message).msg_flags = flags & libc::MSG_CMSG_CLOEXEC;
                (*message).msg_controllen =
                    calls::unread_hint(Fd(fd)).map_or(0, |count| put_unread_hint(message, count));
            }
            _ => {}
        }
    }
}

/// Writes as much of the control message as fits, and returns the room that it takes.
///
/// # Safety
/// `message` and its control buffer must be the caller's to write.
#[inline(never)]
unsafe fn put_unread_hint(message: *mut msghdr, count: usize) -> usize {
    #[repr(C)]
    struct UnreadHint(libc::cmsghdr, c_int);
    const LEN: usize = size_of::<libc::cmsghdr>() + size_of::<c_int>();
    // SAFETY: the same contract as this function's, and no more is copied than the buffer has room for.
    unsafe {
        let (control, room) = ((*message).msg_control, (*message).msg_controllen);
        let room = if is_plausible(control) && room >= size_of::<libc::cmsghdr>() { room } else { 0 };
        if room < LEN {
            (*message).msg_flags |= libc::MSG_CTRUNC;
        }
        let (cmsg_len, cmsg_type) = (LEN.min(room), linux_raw_sys::net::TCP_CM_INQ as c_int);
        let hint = UnreadHint(libc::cmsghdr { cmsg_len, cmsg_level: libc::SOL_TCP, cmsg_type }, count as c_int);
        if room != 0 {
            control.cast::<u8>().copy_from((&raw const hint).cast(), cmsg_len);
        }
        room.min(size_of::<UnreadHint>())
    }
}

/// # Safety
/// As for `receive`.
#[inline(always)]
unsafe fn read_into(fd: c_int, buffers: Buffers, flags: c_int, original: impl Fn() -> isize) -> isize {
    // SAFETY: the caller vouches for the buffers.
    unsafe {
        let is_empty = match buffers {
            Buffers::One(_, len) => len == 0,
            // The list of a call on a file is left to the kernel, which can tell if it is not readable.
            Buffers::Many(..) => SOCKETS.contains(fd) && Sink::new(buffers).is_ok_and(|sink| sink.remaining() == 0),
        };
        // Unlike recv, a read of nothing returns at once, and never reaches the socket.
        if is_empty {
            return original();
        }
        receive(fd, buffers, flags, original, SenderSlot::Unwanted)
    }
}

export! {
    fn read | rread(fd: c_int, buffer: *mut c_void, len: usize) -> isize {
        read_into(fd, Buffers::One(buffer.cast(), len), 0, move || real::read(fd, buffer, len))
    }

    fn __read_chk(fd: c_int, buffer: *mut c_void, len: usize, room: usize) -> isize {
        check_room(len, room);
        read(fd, buffer, len)
    }

    fn readv | rreadv(fd: c_int, parts: *const iovec, count: c_int) -> isize {
        read_into(fd, Buffers::Many(parts, count as usize), 0, move || real::readv(fd, parts, count))
    }

    fn preadv2 | preadv64v2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize {
        let original = || real::preadv2(fd, parts, count, offset, flags);
        match sending::stream_flags(offset, flags) {
            Some(flags) => read_into(fd, Buffers::Many(parts, count as usize), flags, original),
            None => original(),
        }
    }

    fn recv | rrecv(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize {
        receive(fd, Buffers::clamped(buffer, len), flags, move || real::recv(fd, buffer, len, flags), SenderSlot::Unwanted)
    }

    fn __recv_chk(fd: c_int, buffer: *mut c_void, len: usize, room: usize, flags: c_int) -> isize {
        check_room(len, room);
        recv(fd, buffer, len, flags)
    }

    fn recvfrom | rrecvfrom(
        fd: c_int, buffer: *mut c_void, len: usize, flags: c_int, from: *mut sockaddr, from_len: *mut socklen_t,
    ) -> isize {
        let original = move || real::recvfrom(fd, buffer, len, flags, from, from_len);
        receive(fd, Buffers::clamped(buffer, len), flags, original, SenderSlot::Address(from, from_len))
    }

    fn __recvfrom_chk(
        fd: c_int, buffer: *mut c_void, len: usize, room: usize, flags: c_int, from: *mut sockaddr, from_len: *mut socklen_t,
    ) -> isize {
        check_room(len, room);
        recvfrom(fd, buffer, len, flags, from, from_len)
    }

    fn recvmsg | rrecvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
        let original = || real::recvmsg(fd, message, flags);
        let Some(buffers) = SOCKETS.contains(fd).then(|| sending::buffers_of(message)).flatten() else {
            let result = original();
            if result >= 0 {
                rights::note_received(message, flags);
            }
            return result;
        };
        receive(fd, buffers, flags, original, SenderSlot::Message(message))
    }

    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int {
        let limit = SOCKETS.contains(fd).then(|| waits::read_timespec(timeout).ok()).flatten();
        let Some(limit) = limit.filter(|_| is_plausible(messages)) else {
            let received = real::recvmmsg(fd, messages, count, flags, timeout);
            (0..received as isize).for_each(|index| rights::note_received(&raw const (*messages.offset(index)).msg_hdr, flags));
            return received;
        };
        let (deadline, mut parts) = (Deadline::after(limit), calls::SplitCall::begin());
        for index in 0..count.min(c_int::MAX as c_uint) {
            let message = messages.add(index as usize);
            let is_optional = index != 0 && flags & libc::MSG_WAITFORONE != 0;
            let flags = flags & !libc::MSG_WAITFORONE | if is_optional { MSG_DONTWAIT } else { 0 };
            let await_input = || socket::with(Fd(fd), |socket| calls::await_next_message(socket, Fd(fd), flags, parts));
            if let Some(Err(error)) = parts.has_moved.then(await_input).flatten() {
                return sending::cut_short(fd, index, error);
            }
            let Ok(len) = check(recvmsg(fd, &raw mut (*message).msg_hdr, flags)) else {
                return sending::cut_short(fd, index, errno::from_code(errno::get()));
            };
            ((*message).msg_len, parts.has_moved) = (len as c_uint, true);
            // As on Linux, the timeout is looked at only between messages.
            if let Some(remaining) = deadline.remaining() {
                *timeout = kernel::to_timespec(remaining);
                if remaining.is_zero() {
                    return index as c_int + 1;
                }
            }
        }
        count as c_int
    }
}
