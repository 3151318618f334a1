//! How the two ends of a promotion's link change the size of one direction's receive ring.
//!
//! 1. The writer sends `Want`, and goes on writing.
//! 2. The reader gets the memory, stops advertising its old ring, and sends `Retire`.
//! 3. The writer sends the bytes that it has accepted, drops the rest of its buffers, and sends `Retired`. Bytes that waited
//!    for the new ring would wait for the reader's program, and could be lost with the link.
//! 4. Once the old ring has been read, the reader advertises the new one. Its size is the answer, and may be the old size.

use super::{Buffer, Message, Violation};

#[derive(Clone, Copy, Default, PartialEq)]
enum Asking {
    #[default]
    Nothing,
    WantDue(u8),
    AwaitsRetire,
    RetiredDue,
    AwaitsRing,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Granting {
    #[default]
    Nothing,
    Wanted(u8),
    RetireDue(Buffer),
    AwaitsRetired(Buffer),
    Draining(Buffer),
}

#[derive(Default)]
pub struct Resizing {
    asking: Asking,
    granting: Granting,
}

impl Resizing {
    pub fn is_asking(&self) -> bool {
        self.asking != Asking::Nothing
    }

    pub fn is_granting(&self) -> bool {
        self.granting != Granting::Nothing
    }

    /// Call it only while `is_asking` is false.
    pub fn ask(&mut self, doublings: u8) {
        self.asking = Asking::WantDue(doublings);
    }

    /// What the peer has asked for, until `Protocol::grant`.
    pub fn wanted(&self) -> Option<u8> {
        if let Granting::Wanted(doublings) = self.granting { Some(doublings) } else { None }
    }

    pub(super) fn grant(&mut self, ring: Buffer) {
        self.granting = Granting::RetireDue(ring);
    }

    /// Takes one of the three messages.
    pub(super) fn handle(&mut self, message: Message) -> Result<(), Violation> {
        match (message, self.asking, self.granting) {
            (Message::Want(doublings), _, Granting::Nothing) => self.granting = Granting::Wanted(doublings),
            (Message::Retire, Asking::AwaitsRetire, _) => self.asking = Asking::RetiredDue,
            (Message::Retired, _, Granting::AwaitsRetired(ring)) => self.granting = Granting::Draining(ring),
            _ => return Err(Violation::ResizeOutOfTurn),
        }
        Ok(())
    }

    pub(super) fn note_advertisement(&mut self) {
        if self.asking == Asking::AwaitsRing {
            self.asking = Asking::Nothing;
        }
    }

    pub(super) fn is_retired_due(&self) -> bool {
        self.asking == Asking::RetiredDue
    }

    pub(super) fn owes_message(&self) -> bool {
        matches!(self.asking, Asking::WantDue(_) | Asking::RetiredDue)
            || matches!(self.granting, Granting::RetireDue(_))
    }

    pub(super) fn next_message(&mut self, needs_old_ring: bool) -> Option<Message> {
        let message;
        match (self.asking, self.granting) {
            (Asking::WantDue(doublings), _) => {
                (self.asking, message) = (Asking::AwaitsRetire, Message::Want(doublings))
            }
            (Asking::RetiredDue, _) if !needs_old_ring => {
                (self.asking, message) = (Asking::AwaitsRing, Message::Retired)
            }
            (_, Granting::RetireDue(ring)) => {
                (self.granting, message) = (Granting::AwaitsRetired(ring), Message::Retire)
            }
            _ => return None,
        }
        Some(message)
    }

    /// The new ring, if the peer has stopped writing the old one. The caller has read all of that.
    pub(super) fn take_new_ring(&mut self) -> Option<Buffer> {
        let Granting::Draining(ring) = self.granting else { return None };
        self.granting = Granting::Nothing;
        Some(ring)
    }
}
