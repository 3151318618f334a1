//! Finds the descriptors in an `SCM_RIGHTS` message.
#![allow(unsafe_code)]

use crate::Fd;
use crate::buffer::is_plausible;
use libc::{c_int, msghdr};

/// # Safety
/// A plausible `message` must be readable, with its control data.
pub unsafe fn for_each_descriptor(message: *const msghdr, mut visit: impl FnMut(Fd)) {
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
