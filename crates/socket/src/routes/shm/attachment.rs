//! Taking a lane up, pausing it, and leaving it for good.

use super::{ShmPath, recall};
use crate::common::Context;
use crate::interface::Direction;
use runtime::process_mark::ProcessMark;
use runtime::published;
use shared::reason::Reason;
use sys::{Errno, Fd, process, tcp};

impl ShmPath {
    /// For a lane that is not in use: starts to follow the protocol if this end may. Returns whether both now do.
    pub fn try_resume(&mut self, cx: &mut Context) -> bool {
        self.end_passivity(cx);
        if self.lane.was_paused_for_us() {
            self.pause(cx);
            self.lane.show_all();
        }
        let is_switched_off = published::is_switched_off();
        if is_switched_off && self.lane.is_attached() {
            self.suspend(cx);
        }
        if self.lane.has_detached() && !self.lane.has_successor() {
            self.follow_recalls(cx);
            // Unless a recall has given a reason, the holder that has detached was one that no count knows of.
            cx.demote(Reason::SharedAfterFork);
        } else if self.lane.has_peer_detached() && !self.lane.has_peer_successor() {
            cx.demote(Reason::PeerOnTcp);
        } else if self.awaits_successor() {
            if self.lane.is_attached() {
                self.pause(cx);
            }
            if !cx.attachments().has_room_for_segment() {
                cx.demote(Reason::NoResources);
            }
        } else if !self.lane.is_attached()
            && !is_switched_off
            && cx.holders.allow_lane()
            && !cx.preferences.has_kernel_option()
            && cx.holders.begin_attach()
        {
            self.attach(cx);
            if !cx.holders.end_attach() {
                self.pause(cx);
            }
        }
        if !self.lane.is_active() {
            self.lane.close();
        }
        self.lane.is_active()
    }

    fn attach(&mut self, cx: &mut Context) {
        if cx.holders.may_explain_counts() {
            cx.kernel.distrust_counts();
            cx.reload_settings();
        }
        if cx.preferences.has_kernel_option() || !self.recall(cx) || !cx.recount(Direction::Send) {
            return;
        }
        self.nagle.take_over(cx.fd(), self.lane.segment());
        self.read_timeout(cx.fd());
        self.read_low_water_mark(cx);
        self.read_capacity(cx);
        self.runs_apart();
        self.recaller.renumber(cx.fd());
        // An earlier owner's service thread may have left the ring marked as watched.
        self.lane.segment().set_watched(false);
        self.peer.take_if(|peer| !peer.is_ours());
        self.lane.set_can_ring(self.peer.is_some());
        self.lane.attach(cx.kernel.sent().bytes(), cx.may_be_writing());
        self.lane.refresh();
    }

    fn awaits_successor(&self) -> bool {
        self.lane.has_successor() || self.lane.has_peer_successor()
    }

    /// Whether one end has passed to another program, and the connection is free to look for a new lane. A forked holder
    /// would still know only this one.
    pub fn is_superseded(&mut self, cx: &mut Context) -> bool {
        self.awaits_successor()
            && !cx.holders.is_shared()
            && self.is_drained(cx)
            && !self.is_closed
            && process::owns_memory()
    }

    /// Ends the lane for both ends, and lets them get a new one.
    pub(super) fn leave_to_successor(&mut self, cx: &mut Context) {
        self.lane.detach_for_successor();
        self.pause(cx);
        self.recall_for_good(cx);
        self.ask_for_recall();
    }

    /// Makes the next use of the socket begin like a passive holder's.
    pub fn forget_user(&mut self) {
        self.user = ProcessMark::never();
    }

    pub(super) fn read_low_water_mark(&mut self, cx: &mut Context) {
        let mark =
            tcp::integer_option(cx.fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT).map_or(1, |mark| mark.max(1) as usize);
        let is_lower = mark < std::mem::replace(&mut self.low_water_mark, mark);
        if self.is_mark_too_high() {
            self.lane.close();
        }
        // Bytes that were too few may now be enough. The kernel wakes every waiter for them, once it has them.
        if is_lower && self.has_unread() {
            self.lane.close();
            self.lane.show_unread();
            self.ask_for_recall();
            cx.watchers.registrations().iter().for_each(|registration| registration.notify());
        }
    }

    /// Called before any use of the socket. A passive holder takes the lane away from its owner.
    pub(super) fn end_passivity(&mut self, cx: &mut Context) {
        if self.is_passive() {
            self.user = ProcessMark::current().unwrap_or(self.user);
            // The owner has not seen this process being made, and so would take the lane back at once.
            if !process::owns_memory() {
                self.lane.detach();
            }
            self.pause(cx);
            self.lane.show_all();
            self.ask_for_recall();
            // Our record of the epoll set is outdated, so only the kernel can tell what to report.
            if cx.holders.has_foreign_epoll_edit() {
                self.await_recall(cx);
            }
        }
    }

    /// Stops both directions, and leaves the kernel socket as the program has set it up, with all that it has sent.
    pub fn pause(&mut self, cx: &mut Context) {
        self.lane.pause();
        self.recall(cx);
        self.follow_recalls(cx);
        let fd = recall::candidates(cx).find(|&fd| self.recaller.is_at(fd));
        self.nagle.hand_back(fd, self.lane.segment());
        // A vfork child's descriptors are not the ones that we know.
        self.is_closed = fd.is_none() && process::owns_memory();
        self.lane.refresh();
    }

    /// See `Connection::begin_suspension`.
    pub fn suspend(&mut self, cx: &mut Context) {
        self.pause(cx);
        self.lane.show_all();
        self.ask_for_recall();
    }

    /// Goes on without bells, and returns whether that has closed descriptors.
    pub fn give_up_bells(&mut self) -> bool {
        let Some(peer) = self.peer.take() else { return false };
        if peer.is_ours() && self.lane.is_attached() {
            self.lane.set_can_ring(false);
            self.lane.close();
            // The bell for these bytes may be on its way, and would no longer be heard.
            self.ask_for_recall();
        }
        std::sync::Arc::strong_count(&peer) == 1
    }

    /// Leaves the lane for good, and asks the peer to recall what is unread. That stays readable until it does.
    pub fn detach(&mut self, cx: &mut Context) {
        self.user = ProcessMark::current().unwrap_or(self.user);
        // If a vfork child dropped the peer, its descriptors would stay open in the parent for good.
        if !process::owns_memory() {
            cx.descriptors.retire(self.peer.clone());
        }
        if cx.holders.may_have_successor() {
            self.lane.detach_for_successor()
        } else {
            self.lane.detach()
        }
        self.pause(cx);
        self.ask_for_recall();
    }

    /// Resets a connection whose ring makes no sense, so that its stream never looks complete.
    #[cold]
    pub(super) fn reset(&mut self, cx: &mut Context) -> Errno {
        cx.demote(Reason::CorruptRing);
        (self.was_recall_refused, self.is_overtaken) = (true, false);
        self.recaller.renumber(Fd(-1));
        self.lane.detach();
        self.lane.discard_unread();
        let _ = rustix::net::connect_unspec(cx.fd());
        Errno::CONNRESET
    }

    /// For a lane that is detached: whether the kernel has all that is left of both directions.
    pub fn is_drained(&mut self, cx: &mut Context) -> bool {
        let owes_recall = self.has_bytes_to_recall() || (self.is_overtaken && self.lane.segment().has_unsent());
        let is_empty = !self.has_unread() && !self.lane.is_peer_recalling() && !owes_recall;
        let unread = self.lane.unread();
        self.is_closed || (is_empty && self.in_flight(cx, unread).is_none())
    }
}
