//! What each event means for a lane.

use super::ShmPath;
use crate::common::Context;
use crate::interface::Event;
use shared::reason::Reason;
use std::net::Shutdown;
use sys::tcp;

impl ShmPath {
    pub fn on(&mut self, cx: &mut Context, event: Event) {
        match event {
            Event::Shutdown(how) => self.shut_down(cx, how),
            Event::Disconnect => self.discard_unread(cx),
            Event::OptionSet { level: libc::SOL_SOCKET, .. } => self.read_timeout(cx.fd()),
            Event::UnseenWait => self.lane.close(),
            Event::Fork | Event::Exec { .. } => {
                self.catch_up_with_holders(cx);
                self.lane.pause();
                self.nagle.hand_back(cx.fd());
            }
            Event::Close { is_last } => {
                self.catch_up_with_holders(cx);
                self.lane.close();
                self.lane.finish();
                // The kernel resets a connection that is closed with bytes unread, but it does not know of these.
                if is_last && self.lane.has_unread() {
                    tcp::reset_on_close(cx.fd());
                }
            }
            // The change of route that comes with these has detached the lane.
            Event::Demote(_) | Event::HandOver(_) => {}
            // An exposed set keeps the ring closed by itself, through `Watcher::admit`.
            Event::SetExposed => {}
            // The lane has no descriptor, and leaving it needs no answer from the peer.
            Event::OptionSet { .. }
            | Event::PrepareHandOver(_)
            | Event::Forked
            | Event::Renumber
            | Event::CloseDuringCall => {}
        }
    }

    fn shut_down(&mut self, cx: &mut Context, how: Shutdown) {
        if how != Shutdown::Write {
            cx.watchers.keep_input_in_kernel();
            self.lane.close();
        }
        if !self.lane.is_attached() {
            // The holder that attaches the lane later could not know of the shutdown.
            cx.demote(Reason::Closing);
        } else if how != Shutdown::Read {
            self.lane.finish();
        }
    }
}
