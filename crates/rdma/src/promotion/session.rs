//! One end of a connection: both directions, and the link while there is one.

use super::handshake::Handshake;
use super::inbound::{Inbound, NextInput};
use super::input::{CopiedTcp, Leftover, RunInput};
use super::outbound::{Outbound, RunNews, Sending};
use super::responder::Responder;
use super::wire::Note;
use super::{Failed, Health, Link, Tcp, TcpInput};
use sys::buffer::{Sink, Source};
use sys::{Errno, Result};

#[derive(Clone, Debug, Hash)]
struct Linked<L> {
    link: L,
    handshake: Handshake,
    responder: Responder,
}

#[derive(Clone, Debug, Hash)]
pub struct Session<L> {
    pub inbound: Inbound,
    outbound: Outbound,
    linked: Option<Linked<L>>,
    leftover: Leftover,
    is_leaving: bool,
    /// A ring of the link is larger than at first, or about to change.
    is_resized: bool,
    /// The link has ended because a request has failed.
    pub has_met_fault: bool,
    /// The link has ended because its far end does not hold the TCP connection.
    pub has_refuted_peer: bool,
    /// The traffic class that the peer has asked the next link to have.
    pub requested_class: Option<u8>,
}

/// The link's beginning and end.
impl<L: Link> Session<L> {
    pub fn new() -> Self {
        Self {
            inbound: Inbound::default(),
            outbound: Outbound::default(),
            linked: None,
            leftover: Leftover::default(),
            is_leaving: false,
            is_resized: false,
            has_met_fault: false,
            has_refuted_peer: false,
            requested_class: None,
        }
    }

    /// Starts a handshake. The counts are of all bytes written to and read from TCP so far, and the stream must be plain.
    pub fn linked(link: L, handshake: Handshake, [sent, received]: [u64; 2]) -> Self {
        Self {
            inbound: Inbound::new(handshake.secrets.key, received),
            outbound: Outbound::new(sent),
            linked: Some(Linked { link, handshake, responder: Responder::new(received) }),
            ..Self::new()
        }
    }

    pub fn link(&mut self) -> Option<&mut L> {
        self.linked.as_mut().map(|linked| &mut linked.link)
    }

    pub fn has_link(&self) -> bool {
        self.linked.is_some()
    }

    pub fn is_promoted(&self) -> bool {
        self.linked.as_ref().is_some_and(|linked| linked.handshake.is_complete())
    }

    pub fn is_resized(&self) -> bool {
        self.is_resized && self.has_link()
    }

    /// Whether the peer's greeting has come, behind its full-sized packet.
    pub fn has_heard_peer(&self) -> bool {
        self.linked.as_ref().is_some_and(|linked| linked.handshake.peer_key.is_some())
    }

    /// Whether the kernel alone can serve the connection.
    pub fn is_plain(&self) -> bool {
        self.linked.is_none() && self.inbound.is_plain()
    }

    /// Handles what the peer has said, and ends the link if it is down. Call it before any other method.
    pub fn refresh(&mut self, tcp: &mut impl Tcp) {
        let Some(linked) = &mut self.linked else { return };
        let health = linked.link.health();
        (self.is_resized, self.has_met_fault) = (health.is_resized, health.is_faulty);
        self.outbound.awaits_keep_delivery &= health.is_keep_in_doubt;
        let has_work = health.has_notes || linked.responder.is_asked || !linked.handshake.is_complete();
        if !health.is_up || (has_work && self.converse(tcp).is_err()) {
            self.unlink(tcp);
        }
    }

    fn take_notes(&mut self, tcp: &mut impl Tcp) -> std::result::Result<(), Failed> {
        let Linked { link, responder, handshake } = self.linked.as_mut().ok_or(Failed)?;
        while let Some(number) = link.take_note() {
            // A true peer sends none before it has our greeting. A stranger's offer would make reads wait for a header.
            let note = Note::decode(number).filter(|_| !handshake.is_challenging()).ok_or(Failed)?;
            responder.handle(note, &mut self.inbound);
            self.outbound.handle(tcp, link, note)?;
        }
        Ok(())
    }

    #[cold]
    fn converse(&mut self, tcp: &mut impl Tcp) -> std::result::Result<(), Failed> {
        self.take_notes(tcp)?;
        if self.inbound.expects_proof() {
            self.next(tcp);
        }
        let Linked { link, handshake, responder } = self.linked.as_mut().ok_or(Failed)?;
        if !handshake.is_complete() {
            // All notes have been taken, so a `Leave` that follows the `Accept` has prevented this.
            if let Some(proof) = handshake.due_proof().filter(|_| self.outbound.state == Sending::OnLink) {
                self.outbound.write_proof(tcp, link, &proof)?;
                handshake.note_proof_written();
            }
            handshake.advance(link, self.inbound.token())?;
            self.outbound.wants_offer = handshake.due_proof().is_some();
        }
        responder.answer(link, &mut self.inbound, false);
        self.outbound.offer(link, false);
        Ok(())
    }

    /// Asks the peer for all that `unlink` needs in order to leave nothing of ours in the TCP stream.
    pub fn begin_leaving(&mut self, tcp: &mut impl Tcp) {
        if let Some(Linked { link, responder, .. }) = &mut self.linked {
            self.is_leaving = true;
            responder.leave(link, &mut self.inbound);
            self.outbound.recall(tcp, link, true);
        }
    }

    pub fn is_leaving(&self) -> bool {
        self.is_leaving && self.has_link()
    }

    /// Whether this end has asked for the end of the link.
    pub fn was_left(&self) -> bool {
        self.is_leaving
    }

    /// Whether the peer has answered `begin_leaving`, and has all our notes.
    pub fn can_unlink(&mut self) -> bool {
        let is_quiet = !self.outbound.has_run() && !self.inbound.needs_link() && !self.inbound.expects_proof();
        self.link().is_none_or(|link| is_quiet && link.health().are_notes_delivered)
    }

    /// Ends the link, whatever is unanswered. Afterwards TCP has every byte that we have sent and the peer may lack.
    /// The link is returned, so that the caller decides when to free it.
    pub fn unlink(&mut self, tcp: &mut impl Tcp) -> Option<L> {
        // First, so that our device acknowledges no answer that we then miss. The peer relies on getting no header after one.
        let was_up = self.link()?.health().is_up;
        self.link()?.sever();
        let Health { are_notes_delivered, is_faulty, .. } = self.link()?.health();
        let _ = self.take_notes(tcp);
        let Linked { mut link, handshake, mut responder } = self.linked.take()?;
        (self.requested_class, self.has_refuted_peer) = (handshake.requested_class, handshake.has_refuted_peer);
        handshake.peer_key.iter().for_each(|key| self.outbound.fall_back(tcp, &mut link, key));
        if handshake.is_complete() && !self.inbound.is_plain() {
            self.leftover = RunInput::Link(&mut link, &mut responder.taken).copy();
        }
        // A link that has gone down by itself may have lost bytes together with their writer.
        let has_left = responder.has_left && are_notes_delivered && was_up;
        // The device of a peer that is only stopped still acknowledges.
        let is_cut = is_faulty || (was_up && !are_notes_delivered);
        let (inbound, mut run) = self.input();
        inbound.lose_link(run.available(inbound.consumed()), has_left, is_cut);
        Some(link)
    }
}

/// Receiving.
impl<L: Link> Session<L> {
    fn input(&mut self) -> (&mut Inbound, RunInput<'_, L>) {
        let run = match &mut self.linked {
            Some(Linked { link, responder, .. }) => RunInput::Link(link, &mut responder.taken),
            None => RunInput::Copy { leftover: &mut self.leftover, is_linked: false },
        };
        (&mut self.inbound, run)
    }

    pub fn next(&mut self, tcp: &mut impl TcpInput) -> NextInput {
        let (inbound, mut run) = self.input();
        inbound.advance(tcp, &mut run)
    }

    /// Returns how many bytes came from TCP and how many from RDMA.
    pub fn receive(&mut self, tcp: &mut impl Tcp, sink: &mut Sink) -> Result<[usize; 2]> {
        let (inbound, mut run) = self.input();
        let counts = inbound.receive(tcp, &mut run, sink, false);
        self.note_call(tcp, true);
        if sink.has_faulted() && counts == Ok([0; 2]) { Err(Errno::FAULT) } else { counts }
    }

    /// `MSG_PEEK`: fills `sink` and consumes nothing. `unread` is a copy of the bytes in the TCP socket.
    pub fn peek(&mut self, sink: &mut Sink, unread: &mut [u8], has_ended: bool) -> usize {
        let (inbound, mut run) = self.input();
        let (mut inbound, mut leftover, before) = (*inbound, run.copy(), sink.done());
        let mut run: RunInput<L> = RunInput::Copy { leftover: &mut leftover, is_linked: run.is_linked() };
        let _ = inbound.receive(&mut CopiedTcp { bytes: unread, has_ended }, &mut run, sink, true);
        sink.done() - before
    }

    /// Does what needs a call of the application's. `is_reading` includes a wait for input.
    #[inline]
    pub fn note_call(&mut self, tcp: &mut impl Tcp, is_reading: bool) {
        let Some(Linked { link, handshake, responder }) = &mut self.linked else { return };
        if responder.is_asked {
            responder.answer(link, &mut self.inbound, false);
        }
        if responder.is_awaited(&self.inbound) {
            responder.consider_offer(tcp, link, &mut self.inbound, is_reading, handshake.is_complete());
        }
        self.outbound.offer(link, is_reading);
    }

    /// Answers a recall although bytes are unread.
    pub fn answer_now(&mut self) {
        if let Some(Linked { link, responder, .. }) = self.linked.as_mut().filter(|linked| linked.responder.is_asked) {
            responder.answer(link, &mut self.inbound, true);
        }
    }

    /// Drops the link's copy of bytes that TCP has repeated. Until then their ring cannot be replaced.
    pub fn drop_recalled_bytes(&mut self) {
        if self.is_promoted() && self.inbound.is_plain() {
            let (inbound, mut run) = self.input();
            run.skip_to(inbound.consumed());
        }
    }

    /// Asks the peer to end its run.
    pub fn request_recall(&mut self) {
        self.linked.iter_mut().for_each(|linked| linked.responder.request_recall(&mut linked.link, &self.inbound));
    }

    /// Call it before `shutdown(SHUT_RD)`. Receiving returns to TCP for good.
    pub fn finish_receiving(&mut self) {
        self.linked.iter_mut().for_each(|linked| linked.responder.refuse_offers());
        self.request_recall();
    }
}

/// Sending.
impl<L: Link> Session<L> {
    pub fn sending(&self) -> Sending {
        self.outbound.state
    }

    /// Whether every byte that we have sent is in the TCP socket or has reached the peer.
    pub fn is_output_safe(&self) -> bool {
        self.outbound.state == Sending::OnTcp && !(self.outbound.awaits_keep_delivery && self.has_link())
    }

    /// Changes with each offer, and whenever the reader is heard to advance in the TCP stream.
    pub fn sending_progress(&self) -> (u64, u64) {
        self.outbound.progress()
    }

    /// How many offers in a row the application's next write has overtaken, if one is waiting now.
    pub fn missed_offers(&self) -> Option<u32> {
        (self.outbound.state == Sending::Offered && !self.outbound.is_held()).then_some(self.outbound.missed_offers)
    }

    pub fn take_news(&mut self) -> RunNews {
        std::mem::take(&mut self.outbound.news)
    }

    /// Sends at least one byte of `source`, which must not be empty, or fails. Returns true if the bytes went over
    /// RDMA. A write to TCP is followed by an offer only if `wants_run`.
    pub fn send(&mut self, tcp: &mut impl Tcp, source: &mut Source, wants_run: bool) -> Result<bool> {
        self.note_call(tcp, false);
        let Some(Linked { link, handshake, .. }) = &mut self.linked else { return tcp.write(source).map(|_| false) };
        let may_offer = if handshake.is_complete() { wants_run } else { handshake.due_proof().is_some() };
        self.outbound.send(tcp, link, source, may_offer)
    }

    pub fn is_writable(&mut self, tcp: &mut impl Tcp) -> bool {
        match &mut self.linked {
            Some(linked) => self.outbound.is_writable(tcp, &mut linked.link),
            None => tcp.is_writable(),
        }
    }

    /// Begins to end our run. Pass `is_last` before `shutdown(SHUT_WR)`.
    pub fn recall(&mut self, tcp: &mut impl Tcp, is_last: bool) {
        self.linked.iter_mut().for_each(|linked| self.outbound.recall(tcp, &mut linked.link, is_last));
    }

    /// For an offer that has gone unanswered.
    pub fn give_up_offer(&mut self) {
        self.linked.iter_mut().for_each(|linked| self.outbound.give_up_offer(&mut linked.link));
    }

    /// Asks the kernel whether anything has been written or closed past us.
    pub fn check_tcp(&mut self, tcp: &mut impl Tcp) {
        self.linked.iter_mut().for_each(|linked| self.outbound.check_tcp(tcp, &mut linked.link));
    }
}
