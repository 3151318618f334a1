//! The incoming direction: one ring, advertised in alternating halves, and the credits that we grant.

use std::ops::Range;

use super::{Buffer, Hello, Message, SendData, TableLayout, Transmit, Violation};

/// What this end offers: at least one credit, two slots and two bytes of ring.
#[derive(Clone, Copy, Debug)]
pub struct LocalOffer {
    pub credits: u16,
    pub table: TableLayout,
    pub ring: Buffer,
}

impl LocalOffer {
    pub fn hello(&self) -> Hello {
        Hello { credits: self.credits, table: self.table, first_buffer: halves(self.ring)[0], notices_reset: true }
    }
}

fn halves(ring: Buffer) -> [Buffer; 2] {
    ring.split_at(ring.length / 2).into()
}

pub struct Receiver {
    halves: [Buffer; 2],
    size: usize,
    /// Ring offsets of the next byte to arrive and of the next to be read.
    write_offset: usize,
    read_offset: usize,
    unread: usize,
    /// Advertised and not yet filled.
    open: usize,
    next_half: usize,
    /// Another ring is to follow, so this one is not advertised any more.
    is_retiring: bool,
    grant: u16,
    arrived: u16,
    limit: u16,
    peer_table: TableLayout,
    next_slot: u32,
}

impl Receiver {
    pub fn new(local: &LocalOffer, peer_table: TableLayout) -> Self {
        let halves = halves(local.ring);
        Self {
            halves,
            size: local.ring.length as usize,
            write_offset: 0,
            read_offset: 0,
            unread: 0,
            open: halves[0].length as usize,
            next_half: 1,
            is_retiring: false,
            grant: local.credits,
            arrived: 0,
            limit: local.credits,
            peer_table,
            next_slot: 1,
        }
    }

    pub fn retire_ring(&mut self) {
        self.is_retiring = true;
    }

    /// The old ring must have been read, and the peer must have dropped what it had of it.
    pub fn replace_ring(&mut self, ring: Buffer) {
        (self.halves, self.size, self.is_retiring) = (halves(ring), ring.length as usize, false);
        (self.write_offset, self.read_offset, self.open, self.next_half) = (0, 0, 0, 0);
    }

    pub fn unread(&self) -> usize {
        self.unread
    }

    /// The unread bytes as ranges of the ring. The second is empty unless they wrap.
    pub fn readable(&self) -> [Range<usize>; 2] {
        let first = self.unread.min(self.size - self.read_offset);
        [self.read_offset..self.read_offset + first, 0..self.unread - first]
    }

    pub fn consume(&mut self, length: usize) {
        let length = length.min(self.unread);
        self.unread -= length;
        self.read_offset = self.wrap(self.read_offset + length);
    }

    pub fn spend_credit(&mut self) -> Result<(), Violation> {
        if self.arrived == self.limit {
            return Err(Violation::CreditsExceeded);
        }
        self.arrived = self.arrived.wrapping_add(1);
        Ok(())
    }

    pub fn handle_data(&mut self, length: u32) -> Result<(), Violation> {
        let (length, middle) = (length as usize, self.halves[0].length as usize);
        let buffer_end = if self.write_offset < middle { middle } else { self.size };
        if length == 0 || length > self.open.min(buffer_end - self.write_offset) {
            return Err(Violation::BadDataLength);
        }
        self.spend_credit()?;
        self.open -= length;
        self.unread += length;
        self.write_offset = self.wrap(self.write_offset + length);
        Ok(())
    }

    /// Credits return when a message arrives, not when it is read: unread bytes occupy only the ring.
    pub fn update_due(&self) -> bool {
        self.half_is_free() || self.limit.wrapping_sub(self.arrived) <= self.grant / 2
    }

    pub fn update(&mut self) -> Transmit {
        self.limit = self.arrived.wrapping_add(self.grant);
        let payload = if self.half_is_free() { self.advertise() } else { SendData::None };
        Transmit { message: Message::Update(self.limit), payload }
    }

    fn advertise(&mut self) -> SendData {
        let (half, target) = (self.next_half, self.peer_table.slot(self.next_slot));
        self.open += self.halves[half].length as usize;
        self.next_half ^= 1;
        self.next_slot = (self.next_slot + 1) % self.peer_table.slots;
        SendData::Advertisement { half, bytes: self.halves[half].encode(self.peer_table.order), target }
    }

    fn half_is_free(&self) -> bool {
        self.size - self.unread - self.open >= self.halves[self.next_half].length as usize && !self.is_retiring
    }

    fn wrap(&self, offset: usize) -> usize {
        if offset >= self.size { offset - self.size } else { offset }
    }
}
