//! Descriptors that travel in `SCM_RIGHTS` messages.

use libc::{c_int, msghdr};
use shared::reason::Reason;
use socket::descriptors::{handing_over, opened, prepare_hand_over};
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
        for_each_descriptor(message, |fd| prepare_hand_over(fd, Reason::HandedOver));
        for_each_descriptor(message, |fd| handing_over(fd, Reason::HandedOver));
    }
}

/// Comes after `message` has been received.
///
/// # Safety
/// As for `for_each_descriptor`.
pub unsafe fn note_received(message: *const msghdr) {
    // SAFETY: the same contract as this function's.
    unsafe { for_each_descriptor(message, opened) }
}
