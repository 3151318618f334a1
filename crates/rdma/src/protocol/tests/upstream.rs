//! A peer that behaves as rdma-core's rsockets are specified to, quirks included.

use std::collections::VecDeque;

use super::*;

pub struct Upstream {
    local: LocalOffer,
    peer_table: TableLayout,
    mode: Mode,
    /// Upstream keeps its write position in the slot, by advancing the advertised buffer there.
    slots: Slots,
    current_slot: usize,
    sent: u16,
    limit: u16,
    /// Credits return only when the application has read a whole message.
    messages: VecDeque<usize>,
    consumed: u16,
    consumed_at_update: u16,
    read_offset: usize,
    free: u32,
    advertised: u32,
    shutdown_due: bool,
    peer_shut_down: bool,
}

impl Upstream {
    pub fn new(local: LocalOffer, peer: &Hello, mode: Mode) -> Self {
        Self {
            local,
            peer_table: peer.table,
            mode,
            slots: Slots(vec![peer.first_buffer.encode(local.table.order), [0; SLOT_SIZE]]),
            current_slot: 0,
            sent: 0,
            limit: peer.credits,
            messages: VecDeque::new(),
            consumed: 0,
            consumed_at_update: 0,
            read_offset: 0,
            free: local.ring.length / 2,
            advertised: 1,
            shutdown_due: false,
            peer_shut_down: false,
        }
    }

    fn bytes(&self, word: u32) -> [u8; 4] {
        if self.mode == Mode::Send { word.to_ne_bytes() } else { word.to_be_bytes() }
    }

    fn update(&mut self) -> Option<(u32, SendData)> {
        let (ring, mut payload) = (self.local.ring, SendData::None);
        let length = ring.length / 2;
        if self.free >= length {
            let half = self.advertised % 2;
            let buffer = Buffer { address: ring.address + u64::from(half * length), length, ..ring };
            let target = self.peer_table.slot(self.advertised % self.peer_table.slots);
            payload =
                SendData::Advertisement { half: half as usize, bytes: buffer.encode(self.peer_table.order), target };
            self.free -= length;
            self.advertised += 1;
        } else if self.consumed.wrapping_sub(self.consumed_at_update) < self.local.credits / 2 {
            return None;
        }
        self.consumed_at_update = self.consumed;
        // Like upstream, let the limit overflow into bit 16.
        Some((0x8000_0000 + u32::from(self.consumed) + u32::from(self.local.credits), payload))
    }

    fn data(&mut self, ready: u32) -> Option<(u32, SendData)> {
        let order = self.local.table.order;
        let slot = &mut self.slots.0[self.current_slot];
        let buffer = Buffer::decode(*slot, order);
        if ready == 0 || buffer.length == 0 || self.sent == self.limit {
            return None;
        }
        let (target, rest) = buffer.split_at(ready.min(buffer.length));
        *slot = rest.encode(order);
        self.current_slot ^= usize::from(rest.length == 0);
        self.sent = self.sent.wrapping_add(1);
        Some((target.length, SendData::Data { target }))
    }
}

impl End for Upstream {
    fn transmit(&mut self, waiting: usize, ready: u32) -> Option<([u8; 4], SendData)> {
        let (word, payload) = self.update().or_else(|| self.data(ready)).or_else(|| {
            (waiting == 0 && std::mem::take(&mut self.shutdown_due)).then_some((0xE000_0002, SendData::None))
        })?;
        Some((self.bytes(word), payload))
    }

    fn deliver(&mut self, word: [u8; 4], _wrote: bool) {
        match u32::from_ne_bytes(self.bytes(u32::from_ne_bytes(word))) {
            0xE000_0002 => self.peer_shut_down = true,
            update @ 0x8000_0000..0xA000_0000 => self.limit = update as u16,
            length @ 1..0x2000_0000 => self.messages.push_back(length as usize),
            word => panic!("upstream must not be sent {word:#x}"),
        }
        assert!(self.messages.len() <= self.local.credits.into(), "upstream's queue overflowed");
    }

    fn slots(&mut self) -> &mut Slots {
        &mut self.slots
    }

    fn read(&mut self, limit: usize) -> Range<usize> {
        let Some(message) = self.messages.front_mut() else { return 0..0 };
        let (start, length) = (self.read_offset, limit.min(*message));
        *message -= length;
        if *message == 0 {
            self.messages.pop_front();
            self.consumed = self.consumed.wrapping_add(1);
        }
        self.free += length as u32;
        self.read_offset = (start + length) % self.local.ring.length as usize;
        start..start + length
    }

    fn shut_down(&mut self) {
        self.shutdown_due = true;
    }

    fn at_end_of_file(&self) -> bool {
        self.peer_shut_down && self.messages.is_empty()
    }
}
