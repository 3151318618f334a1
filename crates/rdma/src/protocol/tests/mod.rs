mod datagram;
mod exchange;
mod iomap;
mod upstream;
mod wire;

use super::*;

const TABLE_ADDRESS: u64 = 0x1000;
const RING_ADDRESS: u64 = 0x10_0000;

struct Slots(Vec<[u8; SLOT_SIZE]>);

impl SlotTable for Slots {
    fn take(&mut self, index: u32) -> Option<[u8; SLOT_SIZE]> {
        Some(std::mem::take(&mut self.0[index as usize])).filter(|slot| slot[SLOT_LENGTH_OFFSET..] != [0; 4])
    }
}

fn local(ring: u32, credits: u16, slots: u32, order: ByteOrder) -> LocalOffer {
    LocalOffer {
        credits,
        table: TableLayout { address: TABLE_ADDRESS, key: 7, slots, iomap: IomapSize::at_most(4), order },
        ring: Buffer { address: RING_ADDRESS, key: 9, length: ring },
    }
}

/// One end of a simulated pair, seen from the wire and from its application.
trait End {
    fn transmit(&mut self, waiting: usize, ready: u32) -> Option<([u8; 4], SendData)>;
    fn deliver(&mut self, word: [u8; 4], wrote: bool);
    fn slots(&mut self) -> &mut Slots;
    /// Reads at most `limit` bytes, and returns their place in the ring.
    fn read(&mut self, limit: usize) -> Range<usize>;
    fn shut_down(&mut self);
    fn at_end_of_file(&self) -> bool;
}
