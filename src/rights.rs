//! Descriptors that travel in `SCM_RIGHTS` messages.

use super::adoption;
use libc::{c_int, msghdr};
use shared::reason::Reason;
use socket::calls::origin::Passage;
use socket::descriptors::{handing_over, opened, sending};
use sys::rights::for_each_descriptor;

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
