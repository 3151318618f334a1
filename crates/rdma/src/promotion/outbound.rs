//! The sending direction. An accepted byte is in the TCP socket, or in the link's send ring until its run has ended.

use super::input::at_most;
use super::wire::{Key, Note, StreamHeader};
use super::{Failed, Link, Tcp};
use crate::transport::COPY_PIECE;
use sys::buffer::Source;
use sys::{Errno, Result};

/// A writer that is this far ahead of its reader waits for the answer to its offer. A run begins only when the reader has
/// drained the kernel, which it never would behind a bulk flow.
const BACKLOG_TO_WAIT_AT: u64 = 64 * 1024;
/// A reader that makes no calls takes no notes either, and has room for only this many.
const MOST_UNANSWERED_OFFERS: u8 = 8;

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq)]
pub enum Sending {
    #[default]
    OnTcp,
    /// Still on TCP. The next write there withdraws the offer.
    Offered,
    OnLink,
    /// We wait for the answer to a recall, and go on sending on the link meanwhile.
    Recalling,
    /// The same after a `LastRecall`, so that sends must wait.
    Finishing,
}

/// What recalls have found since the socket layer last asked.
#[derive(Clone, Copy, Debug, Default, Hash)]
pub struct RunNews {
    /// The reader has stood still before unread bytes.
    pub was_reader_still: bool,
    /// Bytes of a run have been sent again through TCP.
    pub has_repeated: bool,
    /// Code outside our hooks has written to the socket.
    pub has_unseen_writer: bool,
    /// This many bytes were repeated for a reader that may have closed or died with them unread.
    pub repeated_in_doubt: usize,
}

#[derive(Clone, Debug, Default, Hash)]
pub struct Outbound {
    pub state: Sending,
    /// Bytes written to TCP, including headers.
    pub position: u64,
    /// How many of those the reader is known to have read.
    reader_position: u64,
    /// The length of the run so far.
    length: u64,
    offers: u64,
    unanswered_offers: u8,
    /// How many offers in a row the application's next write has overtaken.
    pub missed_offers: u32,
    pub wants_offer: bool,
    is_requested: bool,
    /// No run will begin any more.
    is_finished: bool,
    /// A run has ended with `Keep`, which may not have arrived yet.
    pub awaits_keep_delivery: bool,
    pub news: RunNews,
}

impl Outbound {
    pub fn new(position: u64) -> Self {
        Self { position, reader_position: position, ..Self::default() }
    }

    pub fn has_run(&self) -> bool {
        matches!(self.state, Sending::OnLink | Sending::Recalling | Sending::Finishing)
    }

    /// Whether sends wait for the answer to an offer.
    pub fn is_held(&self) -> bool {
        self.state == Sending::Offered && self.position - self.reader_position >= BACKLOG_TO_WAIT_AT
    }

    /// Changes with each offer, and whenever the reader is heard to advance in the TCP stream.
    pub fn progress(&self) -> (u64, u64) {
        (self.offers, self.reader_position)
    }

    pub fn is_writable(&self, tcp: &mut impl Tcp, link: &mut impl Link) -> bool {
        match self.state {
            Sending::OnLink | Sending::Recalling => link.health().is_writable,
            Sending::Finishing => false,
            Sending::OnTcp | Sending::Offered => !self.is_held() && tcp.is_writable(),
        }
    }

    /// Sends at least one byte, or fails. Returns true if the bytes went over RDMA.
    pub fn send(
        &mut self,
        tcp: &mut impl Tcp,
        link: &mut impl Link,
        source: &mut Source,
        may_offer: bool,
    ) -> Result<bool> {
        if matches!(self.state, Sending::OnLink | Sending::Recalling) {
            let count = link.send(source);
            self.length += count as u64;
            return if count == 0 { Err(source.refusal(COPY_PIECE)) } else { Ok(true) };
        }
        if self.state != Sending::OnTcp && !self.is_writable(tcp, link) {
            return Err(Errno::AGAIN);
        }
        self.missed_offers = self.missed_offers.saturating_add((self.state == Sending::Offered).into());
        self.withdraw(link);
        self.wants_offer = may_offer && !self.is_finished;
        let will_offer = self.wants_offer && self.unanswered_offers < MOST_UNANSWERED_OFFERS;
        let most = if will_offer { at_most(BACKLOG_TO_WAIT_AT) } else { usize::MAX };
        self.position += source.at_most(most, |source| tcp.write(source))? as u64;
        if !self.wants_offer {
            // Without an offer the reader rarely reports, so these bytes would go on seeming unread.
            self.reader_position = self.position;
        }
        self.offer(link, false);
        Ok(false)
    }

    /// Makes an offer if one is due. A writer that `has_turned_to_read` may make one more, since no write will overtake that.
    pub fn offer(&mut self, link: &mut impl Link, has_turned_to_read: bool) {
        let may_offer = self.unanswered_offers < MOST_UNANSWERED_OFFERS + u8::from(has_turned_to_read);
        if self.wants_offer && self.state == Sending::OnTcp && may_offer && !self.is_finished {
            (self.state, self.wants_offer, self.length, self.is_requested) = (Sending::Offered, false, 0, false);
            (self.offers, self.unanswered_offers) = (self.offers + 1, self.unanswered_offers + 1);
            link.send_note(Note::Offer(self.position));
        }
    }

    fn withdraw(&mut self, link: &mut impl Link) {
        if self.state == Sending::Offered {
            self.end_run(link, Note::End(0));
        }
    }

    /// For an offer that has gone unanswered. No other follows until the reader is heard from.
    pub fn give_up_offer(&mut self, link: &mut impl Link) {
        if self.state == Sending::Offered {
            self.news.was_reader_still |= self.is_held();
            self.unanswered_offers = MOST_UNANSWERED_OFFERS + 1;
            self.withdraw(link);
        }
    }

    /// Writes the proof in place of the run that the reader has accepted.
    pub fn write_proof(
        &mut self,
        tcp: &mut impl Tcp,
        link: &mut impl Link,
        proof: &[u8],
    ) -> std::result::Result<(), Failed> {
        if !self.write_if_next(tcp, proof) {
            self.end_run(link, Note::End(0));
            return Err(Failed);
        }
        (self.state, self.wants_offer) = (Sending::OnTcp, false);
        Ok(())
    }

    /// Takes one of the reader's notes.
    pub fn handle(&mut self, tcp: &mut impl Tcp, link: &mut impl Link, note: Note) -> std::result::Result<(), Failed> {
        match note {
            Note::Accept(offer) if self.state == Sending::Offered && offer == self.offers => {
                (self.state, self.reader_position) = (Sending::OnLink, self.position);
                (self.unanswered_offers, self.missed_offers) = (0, 0);
            }
            Note::Position(position) => {
                self.reader_position = position.clamp(self.reader_position, self.position);
                self.unanswered_offers = 0;
            }
            Note::Request if self.state == Sending::OnLink => {
                self.is_requested = true;
                self.recall(tcp, link, false);
            }
            Note::Answer(consumed) | Note::Leave(consumed) if self.has_run() => {
                let rest = at_most(self.length.checked_sub(consumed).ok_or(Failed)?);
                return self.repeat(tcp, link, rest, matches!(note, Note::Leave(_)));
            }
            _ => {}
        }
        Ok(())
    }

    /// Asks the reader for the end of the run, or withdraws an offer. After one that `is_last`, no run begins any more.
    pub fn recall(&mut self, tcp: &mut impl Tcp, link: &mut impl Link, is_last: bool) {
        self.is_finished |= is_last;
        let state = self.state;
        match state {
            Sending::Offered | Sending::OnLink if self.length == 0 => self.end_run(link, Note::End(0)),
            Sending::OnLink if !self.is_at_end_of_tcp(tcp) => self.end_run(link, Note::Keep(self.length)),
            Sending::OnLink | Sending::Recalling if is_last => {
                self.state = Sending::Finishing;
                link.send_note(Note::LastRecall(self.length));
            }
            Sending::OnLink => {
                self.state = Sending::Recalling;
                link.send_note(Note::Recall);
            }
            _ => {}
        }
    }

    /// Ends the run at once if TCP is not as we have left it, since later bytes on the link would overtake what is there.
    pub fn check_tcp(&mut self, tcp: &mut impl Tcp, link: &mut impl Link) {
        if self.has_run() && !self.is_at_end_of_tcp(tcp) {
            self.end_run(link, Note::Keep(self.length));
        }
    }

    /// Whether what we write now directly follows what we wrote last. If not, no run begins any more.
    fn is_at_end_of_tcp(&mut self, tcp: &mut impl Tcp) -> bool {
        let written = tcp.written(self.position);
        self.news.has_unseen_writer |= written.is_some_and(|written| written != self.position);
        self.is_finished |= written != Some(self.position);
        written == Some(self.position)
    }

    fn end_run(&mut self, link: &mut impl Link, note: Note) {
        self.state = Sending::OnTcp;
        self.awaits_keep_delivery |= matches!(note, Note::Keep(_));
        link.send_note(note);
    }

    /// Writes bytes that must directly follow our last, and returns whether they could.
    fn write_if_next(&mut self, tcp: &mut impl Tcp, bytes: &[u8]) -> bool {
        if !tcp.lock_out_others() {
            (self.news.has_unseen_writer, self.is_finished) = (true, true);
            return false;
        }
        let is_next = self.is_at_end_of_tcp(tcp);
        if is_next {
            tcp.write_whole(bytes);
            self.position += bytes.len() as u64;
        }
        is_next
    }

    /// Sends the run's last `rest` bytes through TCP, with no header.
    fn repeat(
        &mut self,
        tcp: &mut impl Tcp,
        link: &mut impl Link,
        rest: usize,
        has_reader_left: bool,
    ) -> std::result::Result<(), Failed> {
        let bytes = link.copy_last_sent(rest);
        if bytes.len() != rest {
            return Err(Failed);
        }
        if rest == 0 {
            self.end_run(link, Note::End(self.length));
        } else if tcp.room_for(rest) == rest && self.write_if_next(tcp, &bytes) {
            self.end_run(link, Note::End(self.length));
            self.news.has_repeated = true;
            self.news.was_reader_still |= self.is_requested;
            self.news.repeated_in_doubt += if has_reader_left { rest } else { 0 };
        } else {
            self.end_run(link, Note::Keep(self.length));
        }
        Ok(())
    }

    /// For a link that has ended with no answer. We cannot tell how much the reader has consumed, so TCP repeats all
    /// that the link still has, behind a header which says where that begins.
    pub fn fall_back(&mut self, tcp: &mut impl Tcp, link: &mut impl Link, key: &Key) {
        if self.has_run() && self.length != 0 {
            let bytes = link.copy_last_sent(tcp.room_for(at_most(self.length)));
            let header = StreamHeader::Back { from: self.length - bytes.len() as u64, len: bytes.len() as u32 };
            if self.write_if_next(tcp, &[&header.encode(key)[..], &bytes].concat()) {
                self.news.has_repeated = true;
                self.news.repeated_in_doubt += bytes.len();
            } else if self.news.has_unseen_writer {
                tcp.abort();
            }
        }
        // TCP's later bytes may follow a gap. A socket that takes no more is left alone, since it may still have input.
        if link.health().is_keep_in_doubt && tcp.written(self.position).is_some() {
            tcp.abort();
        }
        self.state = Sending::OnTcp;
    }
}
