//! Leaving RDMA: for a fork, a hand-over, a shutdown or the close.

use super::{Promoted, PromotedState};
use crate::routes::rdma::delivery::Delivery;
use crate::routes::rdma::shared_inbound::SharedInbound;
use crate::routes::rdma::tcp_channel::TcpChannel;
use crate::routes::rdma::timers::LONGEST_SILENCE;
use crate::routes::stand_in::Remainder;
use rdma::promotion::{NextInput, QueueLink, Session};
use shared::reason::Reason;
use std::net::Shutdown;
use sys::buffer::Sink;
use sys::clock::Deadline;
use sys::{Errno, Fd, Result, process, tcp};

impl Promoted {
    /// Asks the peer for what `leave` waits for.
    pub fn begin_leaving(&self, fd: Fd, reason: Reason) {
        self.with(fd, |state, tcp| {
            state.discovery.stop(reason);
            state.begin_leaving(tcp);
        });
    }

    /// Has both directions recalled, and ends the link. It waits at most `LONGEST_SILENCE` for the peer.
    pub fn leave(&self, fd: Fd, reason: Reason) -> Option<QueueLink> {
        self.begin_leaving(fd, reason);
        self.finish_leaving(fd)
    }

    /// After `leave`: waits until the kernel has the recalled bytes, and until no header can come.
    pub fn settle(&self, fd: Fd) {
        self.poll_until(fd, |state, tcp| !state.is_replay_due(tcp) && !state.is_header_due(tcp));
    }

    /// Lets the child go on reading where this process stops, and the other way round.
    pub fn prepare_fork(&self, fd: Fd) {
        self.leave(fd, Reason::SharedAfterFork);
        self.poll_until(fd, |state, tcp| !state.is_replay_due(tcp));
        let state = &mut *self.state.lock();
        state.delivery.stop_waiting();
        if !state.session.is_plain() && state.shared.is_none() {
            state.shared = SharedInbound::new(&state.session.inbound).ok();
            // Without shared memory each could get bytes that the other has had. A reset is the lesser harm.
            if state.shared.is_none() {
                state.session.inbound.mark_broken();
            }
        }
    }

    /// Follows `leave`, before code outside our hooks uses the socket.
    pub fn hand_over(&self, fd: Fd) {
        self.settle(fd);
        self.with(fd, |state, _| {
            state.session.inbound.note_handed_over();
            state.delivery = Delivery::Settled;
            state.settle_read_shutdown(fd);
        });
    }

    /// After `hand_over`: whether a reader of the kernel socket would miss bytes or an error, or get foreign bytes.
    pub fn has_stranded_bytes(&self, fd: Fd) -> bool {
        self.with(fd, |state, tcp| {
            let has_ended = tcp.has_ended();
            match state.session.next(tcp) {
                NextInput::Reset => true,
                NextInput::Link(_) if has_ended => true,
                _ => state.session.inbound.is_sure_to_go_wrong(),
            }
        })
    }

    /// Whether the stream has ended with bytes that only we have. A run that is still open then has no writer any more.
    pub fn has_bytes_of_dead_peer(&self, fd: Fd) -> bool {
        if !self.with(fd, |state, tcp| !state.session.inbound.is_plain() && tcp.has_ended()) {
            return false;
        }
        if self.state.lock().session.inbound.needs_link() {
            self.leave(fd, Reason::Closing);
        }
        self.has_bytes_first(fd)
    }

    /// Reads a stream that has ended to its end.
    pub fn take_rest_of_stream(&self, fd: Fd) -> Result<Remainder> {
        let rest = self.with(fd, |state, tcp| {
            let mut bytes = Remainder::zeroed(state.unread(tcp))?;
            let mut sink = Sink::from_slice(&mut bytes);
            while sink.remaining() != 0 && state.session.receive(tcp, &mut sink).is_ok_and(|counts| counts != [0; 2]) {}
            let len = sink.done();
            bytes.truncate(len);
            Ok::<_, Errno>(Remainder { bytes, is_cut: state.session.next(tcp) == NextInput::Reset })
        })?;
        // The parent of a vfork child still has the real socket.
        if process::owns_memory() {
            self.forget_input(fd);
        }
        Ok(rest)
    }

    /// `fd` no longer has the stream that had the link, so no holder expects a header or the link's bytes any more.
    pub fn forget_input(&self, fd: Fd) {
        let state = &mut *self.state.lock();
        let guard = state.shared.take().map(|shared| shared.load(&mut state.session.inbound));
        (state.session, state.delivery) = (Session::new(), Delivery::Settled);
        guard.into_iter().for_each(|guard| guard.store(&state.session.inbound));
        state.settle_read_shutdown(fd);
        state.waker.unwatch(fd);
        self.notify();
    }

    /// Comes before the kernel's shutdown. Returns whether the link goes on for the other direction.
    pub fn shut_down(&self, fd: Fd, how: Shutdown) -> bool {
        let deadline = Deadline::after(Some(LONGEST_SILENCE));
        let (ends_input, ends_output) = (how != Shutdown::Write, how != Shutdown::Read);
        self.with(fd, |state, tcp| {
            state.discovery.stop(Reason::Closing);
            if ends_input {
                state.session.finish_receiving();
            }
            if ends_output {
                state.session.recall(tcp, true);
            }
        });
        self.poll_until(fd, |state, tcp| {
            state.session.answer_now();
            let awaits_input = ends_input
                && (state.session.inbound.needs_link() || matches!(state.session.next(tcp), NextInput::Recalled(_)));
            !(awaits_input || (ends_output && !state.session.is_output_safe())) || deadline.has_passed()
        });
        let goes_on = self.with(fd, |state, tcp| {
            let is_output_due = ends_output && !state.session.is_output_safe();
            let goes_on = state.session.is_promoted() && how != Shutdown::Both && !is_output_due;
            if !goes_on {
                state.begin_leaving(tcp);
            }
            goes_on
        });
        if !goes_on {
            self.finish_leaving(fd);
        }
        self.with(fd, |state, _| {
            state.socket.is_read_shut |= ends_input;
            state.delivery.stop_waiting();
        });
        self.notify();
        goes_on
    }

    /// Follows `shut_down` of both directions. Returns whether the kernel must be told of the reading side only later.
    pub fn withhold_read_shutdown(&self, fd: Fd) -> bool {
        self.with(fd, |state, tcp| {
            state.session.next(tcp);
            state.owes_read_shutdown = !state.session.is_plain() && tcp::is_receiving(fd);
            state.owes_read_shutdown
        })
    }

    /// From now on the end of the link is not reported as a change of path.
    pub fn note_closing(&self) {
        self.state.lock().is_closing = true;
    }

    /// Follows `leave`, when the last holder that we know of closes the socket. `can_reset` if there can be no other.
    pub fn close_stream(&self, fd: Fd, can_reset: bool) {
        // The kernel resets a connection that is closed with bytes unread, but it does not know of these.
        if can_reset && self.has_bytes_first(fd) {
            return tcp::reset_on_close(fd);
        }
        // It answers a header for a closed socket with a reset too, and drops what it has yet to deliver.
        self.poll_until(fd, |state, tcp| !state.is_header_due(tcp));
    }
}

impl PromotedState {
    pub(super) fn settle_read_shutdown(&mut self, fd: Fd) {
        if std::mem::take(&mut self.owes_read_shutdown) {
            let _ = rustix::net::shutdown(fd, rustix::net::Shutdown::Read);
        }
    }

    fn is_replay_due(&mut self, tcp: &mut TcpChannel) -> bool {
        matches!(self.session.next(tcp), NextInput::Recalled(_)) && !self.timers.is_leaving_overdue()
    }

    /// Only after a link has failed, or its peer has fallen silent.
    fn is_header_due(&mut self, tcp: &mut TcpChannel) -> bool {
        self.session.next(tcp);
        self.session.inbound.may_meet_foreign_bytes()
            && self.timers.is_header_due()
            && !tcp.has_ended()
            && !tcp.is_out_of_reach()
    }
}
