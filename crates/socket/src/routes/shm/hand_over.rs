//! Getting unread bytes into the kernel for a hand-over, also if the peer has died or has written past its hooks.

use super::ShmPath;
use crate::common::Context;
use crate::interface::Direction;
use crate::routes::recall::LONGEST_WAIT_FOR_OTHERS;
use crate::routes::stand_in::{self, Remainder};
use shared::reason::Reason;
use shm::Lane;
use std::time::Duration;
use sys::buffer::Sink;
use sys::clock::Deadline;
use sys::{Errno, Result, diag, kernel, tcp};

/// How long a hand-over waits for the peer if it must otherwise reset the connection.
const LONGEST_WAIT_BEFORE_RESET: Duration = Duration::from_secs(1);

impl ShmPath {
    /// Has both directions recalled, and returns whether that has worked.
    pub fn settle(&mut self, cx: &mut Context) -> bool {
        self.recall_for_good(cx);
        self.await_recall(cx);
        // Another holder could read from the kernel while we move the bytes.
        if !cx.holders.has_others() {
            self.untangle(cx, LONGEST_WAIT_FOR_OTHERS);
        }
        !self.has_unread() && !self.lane.is_peer_recalling() && !self.lane.segment().has_unsent()
    }

    /// Whether the inbound ring has bytes that will never come through the kernel. Those of a peer that is merely
    /// stopped will, unless it is known to write past its hooks.
    pub fn has_stranded_bytes(&mut self, cx: &Context) -> bool {
        let fd = cx.fd();
        if !(self.has_unread() || self.lane.is_peer_recalling()) || !self.recaller.is_at(fd) {
            return false;
        }
        // The kernel is asked first: a recall that puts bytes there has claimed the ring's before.
        let (has_ended, has_later_bytes) = (!tcp::is_receiving(fd), tcp::unread(fd) != 0 || self.lane.has_put_back());
        if self.has_unread() { has_ended || has_later_bytes } else { has_ended && self.lane.is_peer_recalling() }
    }

    /// Whether it has such bytes, and no process holds the peer's socket any more.
    pub fn has_bytes_of_dead_peer(&mut self, cx: &mut Context) -> bool {
        self.has_stranded_bytes(cx)
            && !tcp::is_receiving(cx.fd())
            && !cx.addresses().is_some_and(|addresses| matches!(diag::far_owner(addresses), Ok(Some(_))))
    }

    /// If the peer has written past its hooks behind unread bytes in the ring, this has it send both through the kernel
    /// again, in their order. Our own reads find them in the ring for as long as that has not happened.
    fn untangle(&mut self, cx: &mut Context, patience: Duration) {
        if self.is_sandboxed || !self.has_stranded_bytes(cx) {
            return;
        }
        let (fd, deadline) = (cx.fd(), Deadline::after(Some(patience)));
        let mut goes_on = tcp::is_receiving(fd);
        // Each further write of the peer's foils its recall, and takes another round.
        while goes_on {
            let has_progress = self.put_back_later_bytes(cx);
            self.ask_for_recall();
            self.answer_due = deadline;
            self.await_recall(cx);
            goes_on = has_progress && !deadline.has_passed() && self.has_stranded_bytes(cx) && tcp::is_receiving(fd);
        }
        // Such a write may have got in ahead of the recalled bytes, so none may be read before the peer has ruled that out.
        let (deadline, is_in_doubt) = (Deadline::after(Some(LONGEST_WAIT_BEFORE_RESET)), Lane::is_put_back_in_doubt);
        while is_in_doubt(&mut self.lane) && !deadline.has_passed() && !tcp::is_unused(fd) {
            rustix::thread::sched_yield();
        }
        if is_in_doubt(&mut self.lane) {
            self.reset(cx);
        }
    }

    /// Moves the kernel's unread bytes behind the ring's, and returns whether none of them is left.
    fn put_back_later_bytes(&mut self, cx: &mut Context) -> bool {
        cx.demote(Reason::UnseenIo);
        self.detach(cx);
        // The kernel is asked first, as in `has_stranded_bytes`.
        let (fd, later) = (cx.fd(), tcp::unread(cx.fd()));
        let unread = self.lane.unread();
        if later == 0 || unread.len() == 0 {
            return later == 0;
        }
        // Urgent data would lose its mark.
        let fits = unread.len() + later <= self.lane.room_to_put_back(unread)
            && kernel::events_now(fd, libc::POLLPRI as u32) == 0;
        let Some(mut bytes) = fits.then(|| Remainder::zeroed(unread.len() + later).ok()).flatten() else {
            return false;
        };
        let mut sink = Sink::from_slice(&mut bytes);
        if self.lane.peek(unread, &mut sink).is_err() {
            return false;
        }
        let Ok(count @ 1..) = kernel::receive_now(fd, &mut sink, 0) else { return false };
        cx.kernel.count(Direction::Receive).add(count);
        let is_put_back = self.lane.put_back(unread, &bytes[..unread.len() + count]);
        if !is_put_back {
            self.reset(cx);
        }
        is_put_back
    }

    /// Gives a reader of the kernel socket the stranded bytes in their order. If the peer cannot send them again, another
    /// socket takes the real one's place.
    pub fn replace_socket(&mut self, cx: &mut Context) -> Result<()> {
        self.untangle(cx, LONGEST_WAIT_BEFORE_RESET);
        self.forget_in_flight();
        if !self.has_stranded_bytes(cx) {
            return Ok(());
        }
        stand_in::fill(cx, |cx| self.take_rest_of_stream(cx))
    }

    /// For a stream that has ended.
    fn take_rest_of_stream(&mut self, cx: &mut Context) -> Result<Remainder> {
        let mut bytes = Remainder::zeroed(shm::RING_BYTES as usize + tcp::unread(cx.fd()))?;
        let mut sink = Sink::from_slice(&mut bytes);
        self.lane.read(&mut sink).map_err(|_| Errno::PROTO)?;
        while tcp::unread(cx.fd()) != 0 && kernel::receive_now(cx.fd(), &mut sink, 0)? != 0 {}
        self.reclaim_rest(cx)?;
        self.lane.read(&mut sink).map_err(|_| Errno::PROTO)?;
        let len = sink.done();
        bytes.truncate(len);
        Ok(Remainder { bytes, is_cut: false })
    }
}
