//! The reader's side of a recall: asking for one, and keeping the program's view steady while its bytes are on their way.
//!
//! A wait, a peek or `FIONREAD` may have shown the program bytes that the peer recalls a moment later. On TCP, bytes that
//! have arrived stay there. So these go on counting as readable, and a read waits for them.

use super::ShmPath;
use crate::common::Context;
use crate::interface::Direction;
use crate::routes::recall::LONGEST_WAIT_FOR_OTHERS;
use libc::{MSG_TRUNC, c_int};
use rustix::thread::{Timespec, futex, nanosleep};
use shm::{Recalled, Unread};
use std::sync::atomic::Ordering::Release;
use sys::buffer::Sink;
use sys::clock::Deadline;
use sys::{Errno, Fd, Result, kernel, tcp};

impl ShmPath {
    /// Asks the peer to recall what is unread in the inbound ring, which must be closed.
    pub(super) fn ask_for_recall(&mut self) {
        self.lane.refresh();
        if self.lane.unread().len() != 0 {
            let request = self.lane.segment().outgoing_request();
            request.store(1, Release);
            let _ = futex::wake(request, futex::Flags::empty(), 1);
        }
        self.answer_due = Deadline::after(Some(LONGEST_WAIT_FOR_OTHERS));
    }

    /// Waits until the kernel socket has what `ask_for_recall` asked for, or the peer has failed to answer in time.
    pub(super) fn await_recall(&mut self, cx: &Context) {
        let mut is_readable = false;
        // A socket that is readable although no recall has begun has a FIN, or bytes that bypassed the peer's hooks.
        while !self.answer_due.has_passed()
            && (self.lane.is_peer_recalling() || !is_readable && self.lane.unread().len() != 0)
        {
            if is_readable {
                if !tcp::is_receiving(cx.fd()) {
                    break;
                }
                rustix::thread::sched_yield();
            }
            is_readable = await_any_input(cx.fd(), self.low_water_mark, self.answer_due);
        }
    }

    /// The recalled bytes that the program knows of, if some of them have not reached the kernel socket yet.
    #[inline(always)]
    pub(super) fn in_flight(&mut self, cx: &Context, unread: Unread) -> Option<Recalled> {
        self.lane.shown_and_recalled(unread).filter(|&recalled| !self.has_arrived(cx, recalled))
    }

    /// For a user that knows only the kernel, and so sees only the recalled bytes that have arrived.
    pub fn forget_in_flight(&mut self) {
        let unread = self.lane.unread();
        self.lane.shown_and_recalled(unread).into_iter().for_each(|recalled| self.lane.forget_shown(recalled));
    }

    #[cold]
    fn has_arrived(&mut self, cx: &Context, recalled: Recalled) -> bool {
        let arrived = tcp::bytes_arrived(cx.fd()).ok().or_else(|| self.arrived_before_reset(cx));
        let has_arrived = arrived.is_none_or(|arrived| arrived >= recalled.shown_end);
        if has_arrived {
            self.lane.forget_shown(recalled);
        }
        has_arrived
    }

    /// A reset drops the recalled bytes that were still in the peer's kernel. If any of a whole recall are missing, no FIN
    /// has come, so the count is exact.
    fn arrived_before_reset(&mut self, cx: &Context) -> Option<u64> {
        tcp::bytes_before_reset(cx.fd()).filter(|_| !self.lane.is_peer_recalling())
    }

    /// Reads from the kernel socket for as long as the sink has room and shown bytes are on their way.
    #[cold]
    pub(super) fn take_in_flight(
        &mut self,
        cx: &mut Context,
        unread: Unread,
        sink: &mut Sink,
        flags: c_int,
    ) -> Result<()> {
        while let Some(recalled) = (sink.remaining() != 0).then(|| self.in_flight(cx, unread)).flatten() {
            match kernel::receive_now(cx.fd(), sink, flags & MSG_TRUNC) {
                Ok(count @ 1..) => cx.kernel.count(Direction::Receive).add(count),
                Err(Errno::AGAIN) if self.patience.await_input(cx.fd()) => {}
                last @ (Ok(0) | Err(Errno::CONNRESET | Errno::PIPE | Errno::TIMEDOUT))
                    if let Some(arrived) = self.arrived_before_reset(cx) =>
                {
                    last.err().into_iter().for_each(|error| cx.kernel.defer_error(error));
                    self.lane.reclaim_after(arrived);
                    return self.lane.read(sink).map_err(|_| Errno::CONNRESET);
                }
                // The peer is stopped, a firewall drops the bytes, or the program has shut the reading side down.
                Ok(0) | Err(Errno::AGAIN) => self.lane.forget_shown(recalled),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Like `in_flight`, with the offset in the kernel's stream up to which the program has read.
    pub(super) fn unread_in_flight(&mut self, cx: &Context, unread: Unread) -> Option<(Recalled, u64)> {
        let recalled = self.in_flight(cx, unread)?;
        let read = std::iter::repeat_with(|| tcp::bytes_read(cx.fd())).find(|count| *count != Err(Errno::AGAIN))?;
        let after_reset = || tcp::bytes_before_reset(cx.fd())?.checked_sub(tcp::unread(cx.fd()) as u64);
        Some((recalled, read.ok().or_else(after_reset)?))
    }

    /// Called when the kernel has reported the end of the stream. If the peer has died or closed in the middle of a recall,
    /// the rest becomes readable in the ring again. It fails if we cannot tell where the kernel's bytes have ended.
    pub(super) fn reclaim_rest(&mut self, cx: &Context) -> Result<()> {
        if self.lane.is_peer_recalling() {
            match tcp::length_of_input(cx.fd()) {
                Ok(length) if self.lane.reclaim_rest(length) => {}
                // The program has shut the reading side down, and the peer goes on.
                Err(Errno::AGAIN) => {}
                Ok(_) | Err(_) => {
                    self.lane.discard_unread();
                    return Err(Errno::CONNRESET);
                }
            }
        }
        Ok(())
    }
}

/// Like `kernel::await_input`, but any byte ends the wait.
fn await_any_input(fd: Fd, mark: usize, deadline: Deadline) -> bool {
    if mark == 1 {
        return kernel::await_input(fd, deadline);
    }
    // No call waits for fewer bytes than the mark.
    while tcp::unread(fd) == 0 && kernel::events_now(fd, libc::POLLIN as u32) == 0 {
        if deadline.has_passed() {
            return false;
        }
        let _ = nanosleep(&Timespec { tv_sec: 0, tv_nsec: 20_000 });
    }
    true
}
