//! The private data of a connect request or reply, in which each end describes its own memory.

use zerocopy::byteorder::network_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Buffer, ByteOrder, SLOT_SIZE, Violation};

pub const HELLO_SIZE: usize = 40;
pub const IOMAP_ENTRY_SIZE: usize = 24;

const VERSION: u8 = 1;
const BIG_ENDIAN: u8 = 0x01;
const IOMAP: u8 = 0x02;
/// Our extension. Upstream ignores the bit and never sets it.
const NOTICES_RESET: u8 = 0x04;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Wire {
    version: u8,
    flags: u8,
    credits: U16,
    reserved: [u8; 3],
    iomap_size: u8,
    slots: [u8; SLOT_SIZE],
    first_buffer: [u8; SLOT_SIZE],
}

/// The size of an iomap table, in the one-byte encoding of the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IomapSize(u8);

impl IomapSize {
    /// The largest size that does not exceed `entries`.
    pub fn at_most(entries: u32) -> Self {
        Self(if entries < 256 { entries.min(128) } else { (128 + entries / 256).min(255) } as u8)
    }

    pub fn entries(self) -> u32 {
        match u32::from(self.0) {
            small @ ..=128 => small,
            large => (large - 128) * 256,
        }
    }
}

/// The table of slots into which the peer writes its buffer advertisements. The iomap table follows it, under the same
/// key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableLayout {
    pub address: u64,
    pub key: u32,
    pub slots: u32,
    pub iomap: IomapSize,
    pub order: ByteOrder,
}

impl TableLayout {
    pub(super) fn slot(&self, index: u32) -> Buffer {
        let address = self.address + u64::from(index) * SLOT_SIZE as u64;
        Buffer { address, key: self.key, length: SLOT_SIZE as u32 }
    }

    /// Where an iomap entry lies, counted from the first slot.
    pub fn iomap_offset(&self, index: u32) -> u64 {
        u64::from(self.slots) * SLOT_SIZE as u64 + u64::from(index) * IOMAP_ENTRY_SIZE as u64
    }

    pub(super) fn iomap_entry(&self, index: u32) -> Buffer {
        Buffer { address: self.address + self.iomap_offset(index), key: self.key, length: IOMAP_ENTRY_SIZE as u32 }
    }

    fn validated(self) -> Result<Self, Violation> {
        match self.address.checked_add(self.iomap_offset(self.iomap.entries())) {
            Some(_) if self.slots >= 2 => Ok(self),
            _ => Err(Violation::BadTable),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    pub credits: u16,
    pub table: TableLayout,
    pub first_buffer: Buffer,
    /// The sender of this hello reports ECONNRESET if we disconnect without a disconnect message. Only rsrs sets it;
    /// upstream would hang.
    pub notices_reset: bool,
}

impl Hello {
    pub fn encode(&self) -> [u8; HELLO_SIZE] {
        let TableLayout { address, key, slots, iomap, order } = self.table;
        let order = if order == ByteOrder::Big { BIG_ENDIAN } else { 0 };
        let reset = if self.notices_reset { NOTICES_RESET } else { 0 };
        zerocopy::transmute!(Wire {
            version: VERSION,
            flags: IOMAP | order | reset,
            credits: self.credits.into(),
            reserved: [0; 3],
            iomap_size: iomap.0,
            slots: Buffer { address, key, length: slots }.encode(ByteOrder::Big),
            first_buffer: self.first_buffer.encode(ByteOrder::Big),
        })
    }

    /// Trailing bytes are ignored: the connection manager pads private data.
    pub fn decode(private_data: &[u8]) -> Result<Self, Violation> {
        let (wire, _) = Wire::read_from_prefix(private_data).map_err(|_| Violation::ShortHello)?;
        if wire.version != VERSION {
            return Err(Violation::UnknownVersion);
        }
        if wire.credits.get() == 0 {
            return Err(Violation::NoCredits);
        }
        let Buffer { address, key, length: slots } = Buffer::decode(wire.slots, ByteOrder::Big);
        let iomap = IomapSize(if wire.flags & IOMAP == 0 { 0 } else { wire.iomap_size });
        let order = if wire.flags & BIG_ENDIAN == 0 { ByteOrder::Little } else { ByteOrder::Big };
        Ok(Self {
            credits: wire.credits.get(),
            table: TableLayout { address, key, slots, iomap, order }.validated()?,
            first_buffer: Buffer::decode(wire.first_buffer, ByteOrder::Big).validated()?,
            notices_reset: wire.flags & NOTICES_RESET != 0,
        })
    }
}
