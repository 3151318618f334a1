//! The outgoing direction: the credits and buffers that the peer has granted.

use std::collections::VecDeque;

use super::message::MAX_DATA;
use super::{Buffer, Hello, Mode, SLOT_SIZE, TableLayout, Violation};

/// Our slot table, which the peer may write at any moment.
pub trait SlotTable {
    /// Copies a slot and empties it. `None` if it was empty.
    fn take(&mut self, index: u32) -> Option<[u8; SLOT_SIZE]>;
}

/// In `Mode::Send`, the credits kept back for the updates, shutdown and disconnect that can be under way at once.
const SEND_MODE_RESERVE: u16 = 6;

pub struct Sender {
    sent: u16,
    limit: u16,
    /// Credits that data may not use. Control messages need a receive at the peer too: upstream posts no spare ones,
    /// and on iWARP a message that finds none fails the connection.
    reserve: u16,
    /// Advertised and not yet filled, in order of use.
    buffers: VecDeque<Buffer>,
    room: u64,
    /// Of the buffer that was advertised last.
    last_length: u32,
    table: TableLayout,
    next_slot: u32,
}

impl Sender {
    pub fn new(table: TableLayout, peer: &Hello, mode: Mode) -> Self {
        let mut buffers = VecDeque::with_capacity(table.slots as usize);
        buffers.push_back(peer.first_buffer);
        Self {
            sent: 0,
            limit: peer.credits,
            reserve: if mode == Mode::Send { SEND_MODE_RESERVE.min(peer.credits / 4) } else { 0 },
            buffers,
            room: peer.first_buffer.length.into(),
            last_length: peer.first_buffer.length,
            table,
            // The first buffer counts as having come through slot 0.
            next_slot: 1,
        }
    }

    pub fn credits(&self) -> u16 {
        self.limit.wrapping_sub(self.sent).saturating_sub(self.reserve)
    }

    pub fn room(&self) -> u64 {
        self.room
    }

    pub fn last_length(&self) -> u32 {
        self.last_length
    }

    pub fn drop_buffers(&mut self) {
        self.buffers.clear();
        self.room = 0;
    }

    pub fn handle_limit(&mut self, limit: u16) -> Result<(), Violation> {
        if limit.wrapping_sub(self.sent) < self.limit.wrapping_sub(self.sent) {
            return Err(Violation::WindowShrank);
        }
        self.limit = limit;
        Ok(())
    }

    /// Copies the next advertisement, if there is one, out of the slot table and checks the copy. The peer could change
    /// the slot itself at any time. Returns whether there was one.
    pub fn collect_advertisement(&mut self, slots: &mut impl SlotTable) -> Result<bool, Violation> {
        let Some(bytes) = slots.take(self.next_slot) else { return Ok(false) };
        let buffer = Buffer::decode(bytes, self.table.order).validated()?;
        if self.buffers.len() >= self.table.slots as usize {
            return Err(Violation::TooManyBuffers);
        }
        self.buffers.push_back(buffer);
        self.room += u64::from(buffer.length);
        self.next_slot = (self.next_slot + 1) % self.table.slots;
        self.last_length = buffer.length;
        Ok(true)
    }

    /// Returns false if no credit is left.
    pub fn spend_credit(&mut self) -> bool {
        let has_credit = self.credits() > 0;
        self.sent = self.sent.wrapping_add(has_credit.into());
        has_credit
    }

    /// Spends a credit, and returns the part of the peer's buffer that takes the next bytes, at most `wanted` of them.
    /// `None` without a credit or room.
    pub fn place(&mut self, wanted: u32) -> Option<Buffer> {
        if wanted == 0 || self.credits() == 0 {
            return None;
        }
        let current = self.buffers.front_mut()?;
        let (target, rest) = current.split_at(wanted.min(current.length).min(MAX_DATA));
        *current = rest;
        if rest.length == 0 {
            self.buffers.pop_front();
        }
        self.sent = self.sent.wrapping_add(1);
        self.room -= u64::from(target.length);
        Some(target)
    }
}
