//! The registered memory of one connection. It starts zeroed, so it holds nobody else's bytes.
//!
//! ```text
//! | slots | iomap table | receive ring | advertisements | message words | send ring |
//! '------ the peer may write these ----'
//! ```

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use crate::options::{SPARE_RECEIVES, Sizes};
use crate::protocol::{
    Buffer, ByteOrder, IOMAP_ENTRY_SIZE, LocalOffer, Mode, SLOT_LENGTH_OFFSET, SLOT_SIZE, SlotTable, TableLayout,
};
use crate::verbs::{AddedRing, Extent};
use sys::Result;
use sys::memory::{Mapping, Span};

const SLOTS: usize = 8;
const WORD: usize = 4;
const CACHE_LINE: usize = 64;

/// A ring that takes the place of one in the first block, while a link's window is large.
pub struct GrownRing {
    pub ring: AddedRing,
    pub doublings: u8,
    pub _reservation: Box<dyn Send>,
}

pub struct StreamMemory {
    mapping: Arc<Mapping>,
    receive_ring: usize,
    advertisements: usize,
    send_words: usize,
    receive_words: usize,
    /// Zero in `Mode::Immediate`, where messages travel as immediate data and need no memory.
    word_size: usize,
    pub send_ring: usize,
    pub grown_send: Option<GrownRing>,
    pub grown_receive: Option<GrownRing>,
    /// What `grown_receive` becomes at the next `switch_receive_ring`, if it changes.
    pub next_receive: Option<Option<GrownRing>>,
    /// Rings that wait to be deregistered.
    pub retired: Vec<GrownRing>,
}

impl StreamMemory {
    /// `obtain` must return a mapping of the given extent. Its second result, the queue pair, is passed through.
    pub fn new<T>(
        sizes: Sizes,
        mode: Mode,
        obtain: impl FnOnce(Extent) -> Result<(Arc<Mapping>, T)>,
    ) -> Result<(Self, T)> {
        let mut end = 0usize;
        let mut place = |length: usize| {
            let start = end.next_multiple_of(CACHE_LINE);
            end = start + length;
            start
        };
        let word_size = if mode == Mode::Send { WORD } else { 0 };
        place(SLOTS * SLOT_SIZE + sizes.iomap.entries() as usize * IOMAP_ENTRY_SIZE);
        let receive_ring = place(sizes.receive_buffer as usize);
        let advertisements = place(2 * SLOT_SIZE);
        let send_words = place(usize::from(sizes.send_queue) * word_size);
        let receive_words = place((usize::from(sizes.credits) + SPARE_RECEIVES as usize) * word_size);
        let send_ring = place(sizes.send_buffer as usize);
        let (mapping, rest) = obtain(Extent { length: end, exposed: receive_ring + sizes.receive_buffer as usize })?;
        let memory = Self {
            mapping,
            receive_ring,
            advertisements,
            send_words,
            receive_words,
            word_size,
            send_ring,
            grown_send: None,
            grown_receive: None,
            next_receive: None,
            retired: Vec::new(),
        };
        Ok((memory, rest))
    }

    /// What to tell the peer, once the exposed part is registered under `key`.
    pub fn offer(&self, sizes: Sizes, key: u32) -> LocalOffer {
        let address = self.mapping.span().as_ptr().addr() as u64;
        LocalOffer {
            credits: sizes.credits,
            table: TableLayout { address, key, slots: SLOTS as u32, iomap: sizes.iomap, order: ByteOrder::NATIVE },
            ring: Buffer { address: address + self.receive_ring as u64, key, length: sizes.receive_buffer },
        }
    }

    /// Empty if the range lies outside the mapping.
    pub fn span(&self, range: &Range<usize>) -> Span<'_> {
        self.mapping.span().part(range.start, range.len()).unwrap_or_else(|| Span::from_slice(&mut []))
    }

    fn ring_span<'a>(&'a self, grown: &'a Option<GrownRing>, start: usize, piece: &Range<usize>) -> Span<'a> {
        let (mapping, start) = grown.as_ref().map_or((&self.mapping, start), |grown| (&grown.ring.memory, 0));
        mapping.span().part(start + piece.start, piece.len()).unwrap_or_else(|| Span::from_slice(&mut []))
    }

    /// A piece of the send ring that is in use.
    pub fn send_span(&self, piece: &Range<usize>) -> Span<'_> {
        self.ring_span(&self.grown_send, self.send_ring, piece)
    }

    pub fn receive_span(&self, piece: &Range<usize>) -> Span<'_> {
        self.ring_span(&self.grown_receive, self.receive_ring, piece)
    }

    #[cold]
    pub fn switch_receive_ring(&mut self) {
        if let Some(next) = self.next_receive.take() {
            self.retired.extend(std::mem::replace(&mut self.grown_receive, next));
        }
    }

    pub fn advertisement(&self, half: usize) -> Range<usize> {
        element(self.advertisements, half, SLOT_SIZE)
    }

    pub fn send_word(&self, index: usize) -> Range<usize> {
        element(self.send_words, index, self.word_size)
    }

    pub fn receive_word(&self, index: usize) -> Range<usize> {
        element(self.receive_words, index, self.word_size)
    }
}

fn element(array: usize, index: usize, size: usize) -> Range<usize> {
    array + index * size..array + (index + 1) * size
}

impl SlotTable for StreamMemory {
    fn take(&mut self, index: u32) -> Option<[u8; SLOT_SIZE]> {
        let slot = element(0, index as usize, SLOT_SIZE);
        let (length_field, mut length) = (self.span(&(slot.start + SLOT_LENGTH_OFFSET..slot.end)), [0; 4]);
        length_field.read(&mut length);
        if length == [0; 4] {
            return None;
        }
        // The peer's write makes the length visible last, so the rest of the slot is complete once it is not zero.
        fence(Ordering::Acquire);
        let mut bytes = [0; SLOT_SIZE];
        self.span(&slot).read(&mut bytes);
        length_field.write(&[0; 4]);
        Some(bytes)
    }
}
