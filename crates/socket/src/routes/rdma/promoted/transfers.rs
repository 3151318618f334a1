//! Sending and receiving on an engaged connection. No call waits for longer than a stated bound.

use super::{Promoted, PromotedState};
use crate::routes::rdma::delivery::Delivery;
use crate::routes::rdma::pacing::{MISSES_BEFORE_A_WAIT, Pacing};
use crate::routes::rdma::tcp_channel::TcpChannel;
use crate::routes::recall::{LONGEST_WAIT_FOR_READER, Patience, SPARSE_SENDS, in_ticks};
use libc::MSG_PEEK;
use rdma::promotion::{MOST_DOUBLINGS, NextInput, Sending, TcpInput, send_ring_size};
use runtime::thread;
use sys::buffer::{Sink, Source};
use sys::clock::{Deadline, Ticks};
use sys::{Errno, Fd, Result, kernel};

/// A peek may have to pass a header, and bytes that TCP repeats after the program has had them.
const MOST_REPEATED_BYTES: usize = 2 * send_ring_size(MOST_DOUBLINGS);

impl Promoted {
    /// Takes all that it can, and also returns how much of that went to TCP. `EAGAIN` means that some is left.
    pub fn send(&self, fd: Fd, source: &mut Source) -> (Result<()>, usize) {
        let at_once = self.with(fd, |state, tcp| {
            let is_outrunning = state.session.missed_offers() >= Some(state.pacing.misses_before_a_wait);
            (!is_outrunning && !state.session.is_leaving()).then(|| state.send(tcp, source))
        });
        at_once.unwrap_or_else(|| {
            self.await_peer_before_send(fd);
            self.with(fd, |state, tcp| state.send(tcp, source))
        })
    }

    #[cold]
    fn await_peer_before_send(&self, fd: Fd) {
        if self.state.lock().session.is_leaving() {
            self.finish_leaving(fd);
            return;
        }
        let deadline = Deadline::after(Some(LONGEST_WAIT_FOR_READER));
        self.poll_until(fd, |state, _| {
            let (misses, is_over) = (state.session.missed_offers(), deadline.has_passed());
            state.pacing.misses_before_a_wait = misses.map_or(MISSES_BEFORE_A_WAIT, |misses| misses.saturating_mul(2));
            misses.is_none() || is_over
        });
    }

    /// Returns how many bytes came from TCP and from the link. None at all is the end of the stream. Bytes that the program
    /// may know of, and that the peer has recalled since, are waited for.
    pub fn receive(&self, fd: Fd, sink: &mut Sink, patience: &mut Patience) -> Result<[usize; 2]> {
        let mut counts = [0; 2];
        loop {
            let (outcome, rest) = self.with(fd, |state, tcp| {
                // With bytes to return, the call must not take an error.
                if counts != [0; 2] && state.unread(tcp) == 0 {
                    return (Err(Errno::AGAIN), None);
                }
                let outcome = state.receive(tcp, sink);
                let wants_more = sink.remaining() != 0 && matches!(outcome, Ok(_) | Err(Errno::AGAIN));
                (outcome, (wants_more && !sink.has_faulted()).then(|| state.rest_of_recall(tcp)).flatten())
            });
            outcome.iter().for_each(|more| counts = [counts[0] + more[0], counts[1] + more[1]]);
            let Some(rest) = rest else { return if counts == [0; 2] { outcome } else { Ok(counts) } };
            if matches!(rest, NextInput::Recalled(_)) && !patience.await_input(fd) {
                self.with(fd, |state, _| state.session.inbound.stop_waiting_for_replay());
            }
        }
    }

    /// Fails like `receive` if there is nothing to read. The sink does not move on.
    pub fn peek(&self, fd: Fd, sink: &mut Sink) -> Result<usize> {
        self.with(fd, |state, tcp| {
            state.session.note_call(tcp, true);
            let outcome = match state.session.next(tcp) {
                NextInput::Wait => Err(Errno::AGAIN),
                NextInput::Reset => Err(state.session.inbound.take_reset(tcp)),
                NextInput::Tcp if state.session.inbound.is_plain() => {
                    sink.tentatively(|sink| kernel::receive_now(fd, sink, MSG_PEEK | TcpChannel::flags_for(sink)))
                }
                NextInput::Tcp | NextInput::Link(_) | NextInput::Recalled(_) => {
                    Ok(sink.tentatively(|sink| state.peek(tcp, sink)))
                }
            };
            state.judge_input(tcp, outcome)
        })
    }

    pub fn has_input_ended(&self, fd: Fd) -> bool {
        self.with(fd, |state, tcp| {
            state.socket.is_read_shut || (!state.session.inbound.needs_link() && tcp.has_ended())
        })
    }

    /// An error that the kernel does not know of, or calls by another name.
    pub fn take_error(&self, fd: Fd) -> Option<Errno> {
        self.with(fd, |state, tcp| match state.session.next(tcp) {
            NextInput::Reset => Some(state.delivery.judge(state.session.inbound.take_reset(tcp))),
            _ => state.delivery.take_error(tcp),
        })
    }

    pub fn has_bytes_first(&self, fd: Fd) -> bool {
        self.with(fd, |state, tcp| matches!(state.session.next(tcp), NextInput::Link(_) | NextInput::Recalled(_)))
    }

    pub fn unread(&self, fd: Fd) -> usize {
        self.with(fd, PromotedState::unread)
    }
}

impl PromotedState {
    fn send(&mut self, tcp: &mut TcpChannel, source: &mut Source) -> (Result<()>, usize) {
        let (now, mut on_tcp) = (Ticks::now(), 0);
        let Pacing { checks, pause, sizing, .. } = &mut self.pacing;
        let is_on_link = matches!(self.session.sending(), Sending::OnLink | Sending::Recalling);
        if is_on_link && checks.is_due(now) {
            checks.note_check(now);
            self.session.check_tcp(tcp);
        }
        let wants_run = (checks.note_send(now) < in_ticks(SPARSE_SENDS)) & !pause.lasts(now) & !sizing.prefers_tcp();
        while source.remaining() != 0 {
            let before = source.done();
            let outcome = self.session.send(tcp, source, wants_run);
            let count = source.done() - before;
            self.pacing.sent += count as u64;
            match outcome {
                Ok(true) => self.carried[0] += count as u64,
                Ok(false) => {
                    on_tcp += count;
                    thread::note_kernel_call();
                }
                Err(Errno::AGAIN) if self.has_sending_changed(tcp) => {}
                Err(error) => {
                    self.waker.note_short_write();
                    self.timers.is_writer_blocked = true;
                    return (Err(self.delivery.judge(error)), on_tcp);
                }
            }
        }
        self.timers.is_writer_blocked = false;
        (Ok(()), on_tcp)
    }

    /// Whether a send has failed only because the link, or its run, has just ended.
    fn has_sending_changed(&mut self, tcp: &mut TcpChannel) -> bool {
        let before = self.session.sending();
        self.refresh(tcp);
        before != self.session.sending()
    }

    fn receive(&mut self, tcp: &mut TcpChannel, sink: &mut Sink) -> Result<[usize; 2]> {
        let counts = self.session.receive(tcp, sink);
        counts.iter().for_each(|[_, on_link]| self.carried[1] += *on_link as u64);
        self.judge_input(tcp, counts.map(|[on_tcp, on_link]| on_tcp + on_link)).map(|_| counts.unwrap_or_default())
    }

    /// Where the bytes are that a read has missed because of a recall. They may have arrived since that read has looked.
    #[inline]
    fn rest_of_recall(&mut self, tcp: &mut TcpChannel) -> Option<NextInput> {
        if self.session.inbound.is_open() || self.session.inbound.is_plain() {
            return None;
        }
        Some(self.session.next(tcp)).filter(|next| match next {
            NextInput::Recalled(_) | NextInput::Link(_) => true,
            NextInput::Tcp => tcp.has_more(),
            NextInput::Wait | NextInput::Reset => false,
        })
    }

    /// Corrects the result of a read for a shutdown, and for a peer that has gone with bytes unread.
    #[inline]
    fn judge_input(&mut self, tcp: &mut TcpChannel, outcome: Result<usize>) -> Result<usize> {
        let outcome = match outcome {
            Err(Errno::AGAIN) if self.socket.is_read_shut => Ok(0),
            Ok(0) => match self.delivery.take_error(tcp) {
                None if self.delivery == Delivery::Settled => {
                    self.has_shown_end |= !self.socket.is_read_shut;
                    Ok(0)
                }
                error => Err(error.unwrap_or(Errno::AGAIN)),
            },
            outcome => outcome.map_err(|error| self.delivery.judge(error)),
        };
        if outcome == Err(Errno::AGAIN) {
            self.waker.note_no_input();
        }
        outcome
    }

    fn peek(&mut self, tcp: &mut TcpChannel, sink: &mut Sink) -> usize {
        if self.session.inbound.needs_link() {
            return self.session.peek(sink, &mut [], false);
        }
        let has_ended = tcp.has_ended();
        self.session.peek(sink, &mut tcp.copy_unread(sink.remaining().saturating_add(MOST_REPEATED_BYTES)), has_ended)
    }

    /// The program's unread bytes, on both channels.
    pub(super) fn unread(&mut self, tcp: &mut TcpChannel) -> usize {
        match self.session.next(tcp) {
            NextInput::Wait | NextInput::Reset => 0,
            NextInput::Link(count) if self.session.inbound.is_open() => count as usize,
            NextInput::Tcp if self.session.inbound.is_plain() => sys::tcp::unread(tcp.fd()),
            _ => self.peek(tcp, &mut Sink::discarding(usize::MAX)),
        }
    }
}
