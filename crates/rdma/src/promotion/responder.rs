//! The reader's half of the exchange of notes: it accepts offers, asks for recalls, and answers them.

use super::inbound::Inbound;
use super::input::RunInput;
use super::wire::Note;
use super::{Link, Peeked, TcpInput};

/// We tell the writer of our progress after each such amount of bytes from TCP. It may be waiting for us to drain the
/// kernel. Or it has lost the link, which our device notices only when it has something to send.
const REPORT_EVERY: u64 = 512 * 1024;

#[derive(Clone, Debug, Default, Hash)]
pub struct Responder {
    /// The offset in the run of the link's first unread byte.
    pub taken: u64,
    offers: u64,
    /// The TCP offset of the offer that is waiting for us.
    pending: Option<u64>,
    /// The writer has withdrawn an offer, and will stop making them unless it hears from us.
    owes_position: bool,
    reported: u64,
    pub is_asked: bool,
    has_requested: bool,
    /// Input must pass through the kernel from now on.
    refuses: bool,
    pub has_left: bool,
}

/// Whether TCP has bytes or an end behind the offer's place, so that its withdrawal is on the way. The application may know
/// of those already, and a run would hide them until then.
fn is_offer_overtaken(tcp: &mut impl TcpInput) -> bool {
    let Peeked { len, has_ended } = tcp.peek(&mut [0]);
    len != 0 || has_ended
}

impl Responder {
    pub fn new(position: u64) -> Self {
        Self { reported: position, ..Self::default() }
    }

    /// Takes one of the writer's notes.
    pub fn handle(&mut self, note: Note, inbound: &mut Inbound) {
        match note {
            Note::Offer(offset) => (self.offers, self.pending) = (self.offers + 1, Some(offset)),
            Note::Recall => self.is_asked = inbound.is_open(),
            Note::LastRecall(length) => {
                self.is_asked = inbound.is_open();
                inbound.learn_length(length);
            }
            Note::End(length) | Note::Keep(length) => {
                self.owes_position |= length == 0;
                (self.pending, self.is_asked) = (None, false);
                inbound.end_run(length, matches!(note, Note::End(_)));
            }
            _ => {}
        }
    }

    /// Whether `consider_offer` may have something to do.
    pub fn is_awaited(&self, inbound: &Inbound) -> bool {
        (self.pending.is_some() || self.owes_position || self.is_report_due(inbound)) && !self.refuses
    }

    fn is_report_due(&self, inbound: &Inbound) -> bool {
        inbound.position().saturating_sub(self.reported) >= REPORT_EVERY
    }

    /// Called in the application's calls only, so that nobody accepts for a program that has stopped using our hooks.
    /// `is_reading` is false in a send. If that is stuck, the peer must stay free to fill TCP's buffers.
    pub fn consider_offer(
        &mut self,
        tcp: &mut impl TcpInput,
        link: &mut impl Link,
        inbound: &mut Inbound,
        is_reading: bool,
        is_proven: bool,
    ) {
        // A program that only writes must get a proof too.
        let is_for_proof = inbound.token().is_none();
        if !(is_reading || is_for_proof || self.pending == Some(inbound.position())) {
            return;
        }
        if let Some(offset) = self.pending.filter(|_| inbound.is_plain() && (is_for_proof || is_proven)) {
            inbound.recount(tcp);
            let is_drained = inbound.position() == offset
                && !is_offer_overtaken(tcp)
                && (is_for_proof || RunInput::Link(link, &mut self.taken).skip_to(inbound.consumed()));
            if is_drained && !(is_for_proof && inbound.has_unseen_reader()) {
                inbound.accept();
                *self = Self { offers: self.offers, reported: offset, ..Self::default() };
                return link.send_note(Note::Accept(self.offers));
            }
        }
        // In the handshake, a note that nobody has asked for could reach the peer before its challenge has ended.
        let may_report = is_proven || self.pending.is_some();
        if std::mem::take(&mut self.owes_position) || (may_report && self.is_report_due(inbound)) {
            self.reported = inbound.position();
            link.send_note(Note::Position(self.reported));
        }
    }

    /// Answers a recall. Unless `is_urgent`, that waits until the application has read what is there, which then need not
    /// travel twice.
    pub fn answer(&mut self, link: &mut impl Link, inbound: &mut Inbound, is_urgent: bool) {
        let available = link.health().unread as u64;
        if self.is_asked && (available == 0 || is_urgent) {
            self.is_asked = false;
            link.send_note(Note::Answer(inbound.answer(available)));
        }
    }

    pub fn request_recall(&mut self, link: &mut impl Link, inbound: &Inbound) {
        if inbound.is_open() && !std::mem::replace(&mut self.has_requested, true) {
            link.send_note(Note::Request);
        }
    }

    pub fn refuse_offers(&mut self) {
        self.refuses = true;
    }

    /// Answers unasked, if the writer could still use the link or write a header.
    pub fn leave(&mut self, link: &mut impl Link, inbound: &mut Inbound) {
        self.refuses = true;
        if (inbound.needs_link() || inbound.expects_proof()) && !std::mem::replace(&mut self.has_left, true) {
            let consumed = if inbound.needs_link() { inbound.answer(link.health().unread as u64) } else { 0 };
            self.is_asked = false;
            link.send_note(Note::Leave(consumed));
        }
    }
}
