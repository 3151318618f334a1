//! Descriptors that travel in `SCM_RIGHTS` messages.

use super::adoption;
use libc::{c_int, msghdr};
use shared::reason::Reason;
use socket::calls::origin::Passage;
use socket::descriptors::{handing_over, opened, sending};
use sys::Fd;
use sys::buffer::is_plausible;

/// # Safety
/// A plausible `message` must be readable, with its control data.
unsafe fn for_each_descriptor(message: *const msghdr, visit: impl Fn(Fd)) {
    // SAFETY: the caller vouches for the message, and every read stays inside its control data.
    unsafe {
        if !is_plausible(message) || !is_plausible((*message).msg_control) {
            return;
        }
        let end = (*message).msg_control.addr().saturating_add((*message).msg_controllen);
        let mut header = libc::CMSG_FIRSTHDR(message);
        while !header.is_null() {
            let libc::cmsghdr { cmsg_len, cmsg_level, cmsg_type } = header.read_unaligned();
            if (cmsg_level, cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) && cmsg_len <= end - header.addr() {
                let count = cmsg_len.saturating_sub(libc::CMSG_LEN(0) as usize) / size_of::<c_int>();
                let fds = libc::CMSG_DATA(header).cast::<c_int>();
                (0..count).for_each(|index| visit(Fd(fds.add(index).read_unaligned())));
            }
            header = libc::CMSG_NXTHDR(message, header);
        }
    }
}

/// Comes before `message` is sent.
///
/// # Safety
/// As for `for_each_descriptor`.
pub unsafe fn hand_over(message: *const msghdr) {
    // SAFETY: the same contract as this function's.
    unsafe {
        for_each_descriptor(message, |fd| {
            if !sending(fd) {
                adoption::note_escape(fd)
            }
        });
        for_each_descriptor(message, |fd| handing_over(fd, Reason::HandedOver));
    }
}

/// Comes after `message` has been received with these `MSG_*` flags.
///
/// # Safety
/// As for `for_each_descriptor`.
pub unsafe fn note_received(message: *const msghdr, flags: c_int) {
    let visit = |fd| {
        opened(fd);
        // After a peek the same socket arrives again, under another number.
        if flags & libc::MSG_PEEK != 0 { adoption::note_escape(fd) } else { adoption::adopt(fd, Passage::Message) }
    };
    // SAFETY: the same contract as this function's.
    unsafe { for_each_descriptor(message, visit) }
}
