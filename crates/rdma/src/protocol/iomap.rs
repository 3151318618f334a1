//! Direct placement: the buffers that each end lets the other write, by offsets of the application's choice.

use std::collections::BTreeMap;

use super::{Buffer, ByteOrder, IOMAP_ENTRY_SIZE, SLOT_SIZE, SendData, TableLayout, Violation};

const OFFSET_SIZE: usize = IOMAP_ENTRY_SIZE - SLOT_SIZE;

/// An entry whose buffer is empty is unused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IomapEntry {
    pub offset: u64,
    pub buffer: Buffer,
}

impl IomapEntry {
    fn encode(self, order: ByteOrder) -> [u8; IOMAP_ENTRY_SIZE] {
        let offset = if order == ByteOrder::Big { self.offset.to_be_bytes() } else { self.offset.to_le_bytes() };
        let mut bytes = [0; IOMAP_ENTRY_SIZE];
        bytes[..OFFSET_SIZE].copy_from_slice(&offset);
        bytes[OFFSET_SIZE..].copy_from_slice(&self.buffer.encode(order));
        bytes
    }

    fn decode(bytes: [u8; IOMAP_ENTRY_SIZE], order: ByteOrder) -> Self {
        let offset = std::array::from_fn(|index| bytes[index]);
        Self {
            offset: if order == ByteOrder::Big { u64::from_be_bytes(offset) } else { u64::from_le_bytes(offset) },
            buffer: Buffer::decode(std::array::from_fn(|index| bytes[OFFSET_SIZE + index]), order),
        }
    }
}

pub struct Iomap {
    own_table: TableLayout,
    peer_table: TableLayout,
    /// Checked copies of the entries that the peer has announced.
    known: BTreeMap<u32, IomapEntry>,
    /// Entries that have yet to be written to the peer's table.
    owed: BTreeMap<u32, IomapEntry>,
}

impl Iomap {
    pub(super) fn new(own_table: TableLayout, peer_table: TableLayout) -> Self {
        Self { own_table, peer_table, known: BTreeMap::new(), owed: BTreeMap::new() }
    }

    /// How many buffers this end may map, which is the size of the peer's table.
    pub fn capacity(&self) -> u32 {
        self.peer_table.iomap.entries()
    }

    /// Queues `entry` to be written into the peer's table. `index` must be below `capacity`.
    pub fn offer(&mut self, index: u32, entry: IomapEntry) {
        self.owed.insert(index, entry);
    }

    #[inline]
    pub fn owes_entry(&self) -> bool {
        !self.owed.is_empty()
    }

    pub(super) fn next_owed(&mut self, is_announced: bool) -> Option<(u32, SendData)> {
        let (index, entry) = self.owed.pop_first()?;
        let (bytes, target) = (entry.encode(self.peer_table.order), self.peer_table.iomap_entry(index));
        Some((index, SendData::IomapEntry { bytes, target, is_announced }))
    }

    /// Checks and records an entry that the peer has written into our table.
    pub fn learn(&mut self, index: u32, bytes: [u8; IOMAP_ENTRY_SIZE]) -> Result<(), Violation> {
        if index >= self.own_table.iomap.entries() {
            return Err(Violation::BadIomapIndex);
        }
        let entry = IomapEntry::decode(bytes, self.own_table.order);
        if entry.buffer.length == 0 {
            self.known.remove(&index);
        } else {
            entry.offset.checked_add(entry.buffer.validated()?.length.into()).ok_or(Violation::BadBuffer)?;
            self.known.insert(index, entry);
        }
        Ok(())
    }

    /// The peer's memory from `offset` to the end of the first entry that contains it.
    pub fn find(&self, offset: u64) -> Option<Buffer> {
        self.known.values().find_map(|entry| {
            let inside = u32::try_from(offset.checked_sub(entry.offset)?).ok()?;
            (inside < entry.buffer.length).then(|| entry.buffer.split_at(inside).1)
        })
    }
}
