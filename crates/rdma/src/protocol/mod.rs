//! The rsocket stream protocol as a state machine: `handle_*` in, `poll_*` out.
//!
//! It does no I/O, reads no clock and never sees the application's bytes, only their counts and places.

mod buffer;
pub mod datagram;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod hello;
mod iomap;
mod message;
mod notes;
mod promotion_tag;
mod receiver;
mod resizing;
mod sender;
#[cfg(test)]
mod tests;
mod transmit;
mod violation;

use std::ops::Range;

pub use buffer::{Buffer, ByteOrder, SLOT_LENGTH_OFFSET, SLOT_SIZE};
pub use hello::{HELLO_SIZE, Hello, IOMAP_ENTRY_SIZE, IomapSize, TableLayout};
pub use iomap::{Iomap, IomapEntry};
pub use message::{Message, Mode};
use notes::Notes;
pub use promotion_tag::PromotionTag;
pub use receiver::LocalOffer;
use receiver::Receiver;
use resizing::Resizing;
use sender::Sender;
pub use sender::SlotTable;
pub use transmit::{SendData, Transmit};
pub use violation::Violation;

/// How far one end has gone in ending the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ending {
    Open,
    /// It writes no more.
    Shutdown,
    /// It neither writes nor reads any more.
    Disconnected,
}

pub struct Protocol {
    sender: Sender,
    receiver: Receiver,
    pub iomap: Iomap,
    iomap_entries: u32,
    /// Whether a new iomap entry is followed by an `Iomap` message, which is so only if the peer runs rsrs. Upstream
    /// would never return that message's credit, and does not need it, since it reads its table at each `riowrite`.
    announces_entries: bool,
    wanted: Ending,
    announced: Ending,
    peer: Ending,
    pub notes: Notes,
    pub resizing: Resizing,
    /// Only a promotion's link has notes, and rings that change their size.
    pub is_link: bool,
}

impl Protocol {
    pub fn new(local: &LocalOffer, peer: &Hello, mode: Mode) -> Self {
        Self {
            sender: Sender::new(local.table, peer, mode),
            receiver: Receiver::new(local, peer.table),
            iomap: Iomap::new(local.table, peer.table),
            announces_entries: peer.notices_reset,
            iomap_entries: local.table.iomap.entries(),
            wanted: Ending::Open,
            announced: Ending::Open,
            peer: Ending::Open,
            notes: Notes::default(),
            resizing: Resizing::default(),
            is_link: false,
        }
    }

    /// `may_have_written` is false if the message is known to have come without bytes. The slots are
    /// then left alone, because a later advertisement could be half written.
    pub fn handle_message(
        &mut self,
        message: Message,
        may_have_written: bool,
        slots: &mut impl SlotTable,
    ) -> Result<(), Violation> {
        match message {
            _ if self.peer == Ending::Disconnected => {}
            // Upstream still sends data after its shutdown if its application writes. Drop it, but count the credit.
            Message::Data(_) if self.peer == Ending::Shutdown => self.receiver.spend_credit()?,
            Message::Data(length) => self.receiver.handle_data(length)?,
            Message::Update(limit) => {
                self.sender.handle_limit(limit)?;
                if may_have_written && self.sender.collect_advertisement(slots)? {
                    self.resizing.note_advertisement();
                }
            }
            Message::Iomap(index) if index >= self.iomap_entries => return Err(Violation::BadIomapIndex),
            // The sender has spent a credit on this message, so count it, and a later update returns it.
            Message::Iomap(_) => self.receiver.spend_credit()?,
            Message::Shutdown => self.peer = Ending::Shutdown,
            Message::Disconnect => self.peer = Ending::Disconnected,
            Message::Note(word) if self.is_link => self.notes.handle_word(word)?,
            Message::Want(_) | Message::Retire | Message::Retired if self.is_link => self.resizing.handle(message)?,
            Message::Note(_) | Message::Want(_) | Message::Retire | Message::Retired | Message::Ignored => {}
        }
        Ok(())
    }

    /// Requests a shutdown or a disconnect. `poll_transmit` sends its message once no data is waiting.
    pub fn end(&mut self, ending: Ending) {
        self.wanted = self.wanted.max(ending);
    }

    /// The next message, given that `waiting` bytes are to be sent and `ready` of them may go now, in one piece.
    ///
    /// The caller must first have reposted the receives that earlier messages used up, because an `Update` lets the
    /// peer send that many messages again.
    pub fn poll_transmit(&mut self, waiting: usize, ready: u32) -> Option<Transmit> {
        if self.is_disconnected() {
            return None;
        }
        if self.receiver.update_due() {
            return Some(self.receiver.update());
        }
        if let Some(target) = (waiting > 0).then(|| self.sender.place(ready)).flatten() {
            return Some(Transmit { message: Message::Data(target.length), payload: SendData::Data { target } });
        }
        let needs_old_ring = waiting > 0 && self.sender.room() > 0;
        if let Some(message) =
            self.notes.next_word(waiting > 0).map(Message::Note).or_else(|| self.resizing.next_message(needs_old_ring))
        {
            if message == Message::Retired {
                self.sender.drop_buffers();
            }
            return Some(Transmit { message, payload: SendData::None });
        }
        if waiting > 0 {
            return None;
        }
        if self.iomap.owes_entry() && self.wanted != Ending::Disconnected {
            if self.announces_entries && !self.sender.spend_credit() {
                return None;
            }
            let (index, payload) = self.iomap.next_owed(self.announces_entries)?;
            return Some(Transmit { message: Message::Iomap(index), payload });
        }
        if self.announced == self.wanted {
            return None;
        }
        self.announced = self.wanted;
        let message = if self.wanted == Ending::Shutdown { Message::Shutdown } else { Message::Disconnect };
        Some(Transmit { message, payload: SendData::None })
    }

    /// Whether a message other than data has yet to be sent.
    pub fn owes_message(&self) -> bool {
        !self.is_disconnected()
            && (self.receiver.update_due()
                || self.announced != self.wanted
                || self.iomap.owes_entry()
                || self.notes.has_unsent()
                || self.resizing.owes_message())
    }

    /// Whether either end has sent its disconnect message.
    pub fn is_disconnected(&self) -> bool {
        self.announced == Ending::Disconnected || self.peer == Ending::Disconnected
    }

    pub fn peer_ending(&self) -> Ending {
        self.peer
    }

    /// How many data messages may be sent.
    pub fn credits(&self) -> u16 {
        self.sender.credits()
    }

    /// How many bytes the peer has room for. A ring that it has retired takes only those that are waiting already.
    pub fn window(&self) -> usize {
        if self.resizing.is_retired_due() { 0 } else { usize::try_from(self.sender.room()).unwrap_or(usize::MAX) }
    }

    /// The size of the peer's receive ring, if that is advertised in halves, as a link's is.
    pub fn peer_ring(&self) -> usize {
        2 * self.sender.last_length() as usize
    }

    /// Answers the peer's `Want` with this ring, which may be the one in use.
    pub fn grant(&mut self, ring: Buffer) {
        self.receiver.retire_ring();
        self.resizing.grant(ring);
    }

    /// Moves on to the ring that was granted, if the old one is done with, and returns whether it has.
    #[inline]
    pub fn switch_ring(&mut self) -> bool {
        let is_due = self.resizing.is_granting() && self.unread() == 0;
        is_due && self.resizing.take_new_ring().map(|ring| self.receiver.replace_ring(ring)).is_some()
    }

    pub fn unread(&self) -> usize {
        self.receiver.unread()
    }

    /// The unread bytes, as ranges of the ring.
    pub fn readable(&self) -> [Range<usize>; 2] {
        self.receiver.readable()
    }

    pub fn consume(&mut self, length: usize) {
        self.receiver.consume(length);
    }
}
