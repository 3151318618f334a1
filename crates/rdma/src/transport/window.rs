//! Gives a promotion's link larger rings, and takes them back.
//!
//! The send ring is always larger than the peer's receive ring, so that it has every unread byte for a recall. It therefore
//! grows before the peer is asked, and shrinks after the peer has answered.

use super::memory::GrownRing;
use super::{Batching, SMALL_WRITE, Transport};
use crate::protocol::Buffer;

/// The largest receive ring that a link starts with. A grown one is this, doubled some times.
pub const FIRST_WINDOW: usize = 120 * 1024;
pub const MOST_DOUBLINGS: u8 = 6;

/// Permits pinning this many bytes, for as long as its result lives.
pub type Reserve<'a> = &'a dyn Fn(usize) -> Option<Box<dyn Send>>;

/// The sending direction's window.
#[derive(Clone, Copy, Debug, Default)]
pub struct Window {
    pub doublings: u8,
    /// The peer has yet to answer a request for another size.
    pub is_changing: bool,
}

pub const fn send_ring_size(doublings: u8) -> usize {
    (FIRST_WINDOW << doublings) + SMALL_WRITE
}

impl Transport {
    /// Whether `adjust_window` has, or will have, something to do.
    pub fn is_resized(&self) -> bool {
        let (memory, resizing) = (&self.end.memory, &self.protocol.resizing);
        let has_grown = memory.grown_send.is_some() || memory.grown_receive.is_some() || !memory.retired.is_empty();
        has_grown || resizing.is_asking() || resizing.is_granting()
    }

    /// Takes the next step towards a window of `wanted` doublings, and serves the peer's request. Registering memory
    /// allocates, so only a thread of ours may call this.
    pub fn adjust_window(&mut self, wanted: u8, reserve: Reserve) -> Window {
        if !self.has_failed() {
            self.free_retired_rings();
            self.grant_window(reserve);
            if !self.protocol.resizing.is_asking() {
                self.ask_for_window(wanted.min(MOST_DOUBLINGS), reserve);
            }
            self.transmit(Batching::Flush);
        }
        Window { doublings: self.peer_doublings(), is_changing: self.protocol.resizing.is_asking() }
    }

    fn peer_doublings(&self) -> u8 {
        (0..MOST_DOUBLINGS).find(|&it| self.protocol.peer_ring() <= FIRST_WINDOW << it).unwrap_or(MOST_DOUBLINGS)
    }

    fn add_ring(&mut self, doublings: u8, is_for_receiving: bool, reserve: Reserve) -> Option<GrownRing> {
        let size = if is_for_receiving { FIRST_WINDOW << doublings } else { send_ring_size(doublings) };
        let reservation = reserve(size)?;
        let ring = self.end.queue_pair.as_mut()?.add_ring(size, is_for_receiving).ok()?;
        Some(GrownRing { ring, doublings, _reservation: reservation })
    }

    fn ask_for_window(&mut self, wanted: u8, reserve: Reserve) {
        let own = self.end.memory.grown_send.as_ref().map_or(0, |grown| grown.doublings);
        let target = if wanted > own && wanted != self.last_wanted {
            let Some(ring) = (own + 1..=wanted).rev().find_map(|it| self.add_ring(it, false, reserve)) else { return };
            let target = ring.doublings;
            self.replace_send_ring(Some(ring));
            target
        } else if wanted < self.peer_doublings() {
            wanted
        } else {
            self.last_wanted = self.last_wanted.min(wanted);
            return self.shrink_send_ring(own, reserve);
        };
        // A peer that has refused is asked again only for another size, since each request stalls the stream.
        self.last_wanted = wanted;
        self.protocol.resizing.ask(target);
    }

    fn shrink_send_ring(&mut self, own: u8, reserve: Reserve) {
        let needed = self.peer_doublings();
        let would_fit = self.unsent() <= SMALL_WRITE && self.undelivered() <= send_ring_size(needed);
        // The old ring may be the first one, which must not be written again while the device reads it.
        if needed < own && would_fit && !self.end.sends.uses_old_ring() {
            match needed {
                0 => self.replace_send_ring(None),
                _ => self.add_ring(needed, false, reserve).into_iter().for_each(|it| self.replace_send_ring(Some(it))),
            }
        }
    }

    /// `None` stands for the ring that the link began with.
    fn replace_send_ring(&mut self, ring: Option<GrownRing>) {
        let size = ring.as_ref().map_or(self.end.sizes.send_buffer as usize, |it| send_ring_size(it.doublings));
        let kept = self.copy_last_sent(size);
        let old = std::mem::replace(&mut self.end.memory.grown_send, ring);
        self.end.memory.send_span(&(0..kept.len())).write(&kept);
        self.end.sends.resize(size, kept.len());
        self.end.memory.retired.extend(old);
        // The old ring is freed once its requests have completed, which only a signalled one shows.
        self.request_completion();
    }

    fn grant_window(&mut self, reserve: Reserve) {
        let Some(wanted) = self.protocol.resizing.wanted() else { return };
        // A program that has made its socket's buffer small gets no more than that.
        let wanted = if (self.end.local.ring.length as usize) < FIRST_WINDOW { 0 } else { wanted.min(MOST_DOUBLINGS) };
        let own = self.end.memory.grown_receive.as_ref().map_or(0, |grown| grown.doublings);
        let least = if wanted >= own { own + 1 } else { 1 };
        let ring = (least..=wanted).rev().find_map(|it| self.add_ring(it, true, reserve));
        let memory = &mut self.end.memory;
        memory.next_receive = (ring.is_some() || wanted < own).then_some(ring);
        let next = memory.next_receive.as_ref().unwrap_or(&memory.grown_receive);
        let buffer = next.as_ref().map_or(self.end.local.ring, |GrownRing { ring, doublings, .. }| Buffer {
            address: ring.memory.span().as_ptr().addr() as u64,
            key: ring.key,
            length: (FIRST_WINDOW << doublings) as u32,
        });
        self.protocol.grant(buffer);
    }

    fn free_retired_rings(&mut self) {
        if !self.end.sends.uses_old_ring() {
            for old in std::mem::take(&mut self.end.memory.retired) {
                self.end.queue_pair.iter_mut().for_each(|queue_pair| queue_pair.remove_ring(old.ring.id));
            }
        }
    }
}
