//! What each event means for a lane.

use super::ShmPath;
use crate::common::Context;
use crate::interface::Event;
use libc::{IPPROTO_TCP, SO_SNDBUF, SO_SNDBUFFORCE, SOL_SOCKET, TCP_NODELAY, c_int};
use shared::reason::Reason;
use std::net::Shutdown;
use sys::{Fd, kernel, tcp};

impl ShmPath {
    pub fn on(&mut self, cx: &mut Context, event: Event) {
        match event {
            Event::Shutdown(how) => self.shut_down(cx, how),
            Event::Disconnect => {
                // The socket keeps its cookie, and the next peer must not get what this one has left unread.
                self.recaller.renumber(Fd(-1));
                (self.was_recall_refused, self.is_overtaken) = (true, false);
                self.lane.discard_unread();
            }
            Event::OptionSet { level: SOL_SOCKET, name: libc::SO_RCVLOWAT, .. } => self.read_low_water_mark(cx),
            Event::OptionSet { level: libc::SOL_SOCKET, .. } => {
                self.read_timeout(cx.fd());
                self.read_capacity(cx);
            }
            Event::UnseenWait => {
                self.end_passivity(cx);
                self.lane.close();
                self.ask_for_recall();
            }
            // An exec closes the other sockets, and may fail.
            Event::PrepareHandOver(Reason::Exec) if !kernel::is_inheritable(cx.fd()) => {}
            // The change of route asks the peer for a recall.
            Event::PrepareHandOver(reason) => cx.demote(reason),
            Event::HandOver(reason) => {
                self.settle(cx);
                self.forget_in_flight();
                self.peer = None;
                self.is_sandboxed |= reason == Reason::Seccomp;
            }
            // The owner goes on undisturbed.
            Event::Close { is_last: false } | Event::Exec { is_last: false } if self.is_passive() => {}
            Event::Close { is_last: true } | Event::Exec { is_last: true } if cx.holders.has_outsiders() => {
                self.leave_to_successor(cx)
            }
            Event::Close { is_last: true } => self.close(cx),
            Event::Close { is_last } | Event::Exec { is_last } => {
                self.pause(cx);
                self.recall_for_good(cx);
                if !is_last {
                    self.ask_for_recall();
                }
            }
            Event::Renumber if self.recaller.is_at(cx.fd()) => self.recaller.renumber(cx.fd()),
            // The number that stays has been closed past our hooks, so the one that closes now may be the last.
            Event::Renumber => self.recall_for_good(cx),
            // The change of route that comes with it has detached the lane.
            Event::Demote(_) => {}
            // An exposed set keeps the ring closed by itself, through `Watcher::admit`.
            Event::SetExposed => {}
            // The parent stays the owner, and the child finds out by itself that it is passive.
            Event::PrepareFork | Event::Fork => {}
            Event::Forked => self.peer = None,
            Event::OptionSet { .. } | Event::PrepareExit | Event::CloseDuringCall => {}
        }
        // The service thread must be done with the number before another file can take it.
        if matches!(event, Event::Close { .. }) && cx.fd() != Fd(-1) {
            self.recaller.renumber(Fd(-1));
        }
    }

    /// Comes before a `setsockopt`. Returns whether the kernel must not get it.
    pub fn intercept_option(&mut self, cx: &mut Context, level: c_int, name: c_int, value: c_int) -> bool {
        // A smaller buffer might not take what the ring holds now.
        if level == SOL_SOCKET && [SO_SNDBUF, SO_SNDBUFFORCE].contains(&name) {
            self.recall(cx);
        }
        (level, name) == (IPPROTO_TCP, TCP_NODELAY) && self.nagle.intercept(value != 0, self.lane.segment())
    }

    fn shut_down(&mut self, cx: &mut Context, how: Shutdown) {
        if how != Shutdown::Write {
            cx.watchers.keep_input_in_kernel();
            self.lane.close();
            // Linux answers bytes that arrive after a shutdown of both directions with a reset.
            self.ask_for_recall();
            self.await_recall(cx);
            if how == Shutdown::Both && self.has_unread() {
                self.lane.keep_unread();
            }
        }
        if how != Shutdown::Read {
            self.recall_for_good(cx);
        }
        if !self.lane.is_attached() {
            // The holder that attaches the lane later could not know of the shutdown.
            cx.demote(Reason::Closing);
        } else if how != Shutdown::Read {
            self.lane.finish();
        }
    }

    fn close(&mut self, cx: &mut Context) {
        if self.is_passive() {
            self.lane.pause();
        }
        self.lane.close();
        self.recall_for_good(cx);
        // The kernel resets a connection that is closed with bytes unread, but it does not know of these.
        let has_unread = self.has_unread();
        let resets = has_unread && cx.holders.are_all_counted() && self.recaller.is_at(cx.fd());
        if resets {
            tcp::reset_on_close(cx.fd());
        }
        // If the socket is closed already, or another program may still have it, the peer takes the FIN for our death.
        // Its recall then brings about the reset.
        if resets || !has_unread {
            self.lane.finish();
        }
    }
}
