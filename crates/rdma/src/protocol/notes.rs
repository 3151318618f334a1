//! Numbers that the two ends of a promotion's link send each other beside the byte stream.
//!
//! They take no room in the ring and no credit, so they pass even when the reader has stopped reading.

use std::collections::VecDeque;

use super::Violation;

/// A note travels in up to three words of this many bits, the highest first.
const DIGIT_BITS: u32 = 28;
/// Set in every word of a note but its last.
const MORE: u32 = 1 << DIGIT_BITS;
/// An honest peer waits for our answers long before this many of its notes are unread.
const MOST_WAITING: usize = 1024;

#[derive(Default)]
pub struct Notes {
    outgoing: VecDeque<u32>,
    /// How many of those words remain until a `Keep` has left. They must not overtake bytes that are waiting to be sent.
    until_keep: usize,
    /// The digits so far of the note that is arriving.
    partial: u64,
    incoming: VecDeque<u64>,
}

impl Notes {
    pub fn send(&mut self, note: u64) {
        let digit = |place: u32| (note >> (place * DIGIT_BITS)) as u32 % MORE;
        let highest = note.checked_ilog2().unwrap_or(0) / DIGIT_BITS;
        self.outgoing.extend((1..=highest).rev().map(|place| digit(place) | MORE).chain([digit(0)]));
    }

    /// The last note is a `Keep`.
    pub fn mark_keep(&mut self) {
        self.until_keep = self.outgoing.len();
    }

    pub fn is_keep_unsent(&self) -> bool {
        self.until_keep != 0
    }

    pub fn has_unsent(&self) -> bool {
        !self.outgoing.is_empty()
    }

    pub(super) fn next_word(&mut self, are_bytes_waiting: bool) -> Option<u32> {
        let is_held = self.is_keep_unsent() && are_bytes_waiting;
        let word = self.outgoing.pop_front_if(|_| !is_held)?;
        self.until_keep = self.until_keep.saturating_sub(1);
        Some(word)
    }

    pub(super) fn handle_word(&mut self, word: u32) -> Result<(), Violation> {
        self.partial = self.partial << DIGIT_BITS | u64::from(word % MORE);
        if word & MORE == 0 {
            self.incoming.push_back(std::mem::take(&mut self.partial));
        }
        if self.incoming.len() > MOST_WAITING { Err(Violation::TooManyNotes) } else { Ok(()) }
    }

    pub fn has_unread(&self) -> bool {
        !self.incoming.is_empty()
    }

    pub fn take(&mut self) -> Option<u64> {
        self.incoming.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_takes_as_few_words_as_it_can_and_arrives_whole() {
        let mut notes = Notes::default();
        for (note, length) in [(0, 1), ((1 << 28) - 1, 1), (1 << 28, 2), (1 << 56, 3), (u64::MAX, 3)] {
            notes.send(note);
            let words: Vec<_> = std::iter::from_fn(|| notes.next_word(false)).collect();
            assert_eq!(words.len(), length);
            for word in words {
                assert!(!notes.has_unread());
                notes.handle_word(word).unwrap();
            }
            assert_eq!(notes.take(), Some(note));
        }
    }

    #[test]
    fn a_flood_of_notes_is_refused() {
        let mut notes = Notes::default();
        assert_eq!((0..=MOST_WAITING).try_for_each(|_| notes.handle_word(1)), Err(Violation::TooManyNotes));
    }
}
