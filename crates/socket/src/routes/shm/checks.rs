//! The questions to the kernel by which a lane notices what has bypassed our hooks. `schedule` says when a send asks.

use super::ShmPath;
use crate::common::Context;
use shared::reason::Reason;
use sys::clock::Ticks;
use sys::{Errno, tcp};

impl ShmPath {
    /// Called when the program hears of bytes in the kernel socket. If they lie behind some in the ring, the peer has not
    /// announced them, and a read that trusted it would stop short of them.
    pub(super) fn notice_unseen_write(&mut self, cx: &mut Context) {
        // In this order, because a recall claims the ring's bytes before the kernel has any.
        if self.has_unread() && tcp::unread(cx.fd()) != 0 && self.has_unread() {
            cx.demote(Reason::UnseenIo);
        }
    }

    /// Returns whether this send may use the ring.
    #[inline(never)]
    pub(super) fn check_with_kernel(&mut self, cx: &mut Context, now: Ticks) -> bool {
        if self.checks.is_kernel_write_due(now) {
            // The kernel may have enlarged its buffer since we last asked.
            self.read_capacity(cx);
            return false;
        }
        self.checks.note_check(now);
        self.lane.segment().note_sending();
        let (fd, expected) = (cx.fd(), self.lane.kernel_sent());
        let written = match tcp::sending_state(fd) {
            Ok(state) if state.has_fin && !self.lane.segment().has_peer_finished() => Err(Errno::NOTCONN),
            Ok(state) if state.offered == expected => return true,
            // That count takes one system call, but is too high once this host has dropped a segment.
            Ok(_) => tcp::bytes_written(fd, cx.kernel.is_connector()),
            Err(error) => Err(error),
        };
        match written {
            Ok(written) if written == expected => return true,
            // The service thread's recall, or an acknowledgement, has changed the count under our eyes.
            Err(Errno::AGAIN) => {}
            Ok(_) if self.lane.is_recalling() => {}
            Err(Errno::NOTCONN) => cx.demote(Reason::Closing),
            Ok(_) | Err(_) => cx.demote(Reason::UnseenIo),
        }
        self.checks.check_next_send();
        false
    }
}
