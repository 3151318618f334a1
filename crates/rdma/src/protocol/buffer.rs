//! Descriptions of remotely writable memory.

use super::Violation;

/// The size of an encoded [`Buffer`], and so of a slot.
pub const SLOT_SIZE: usize = 16;
/// Where the length lies in a slot. A slot whose length is zero is empty.
pub const SLOT_LENGTH_OFFSET: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteOrder {
    Little,
    Big,
}

impl ByteOrder {
    pub const NATIVE: Self = if cfg!(target_endian = "big") { Self::Big } else { Self::Little };
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Buffer {
    pub address: u64,
    pub key: u32,
    pub length: u32,
}

impl Buffer {
    pub fn encode(self, order: ByteOrder) -> [u8; SLOT_SIZE] {
        let (address, key, length) = (u128::from(self.address), u128::from(self.key), u128::from(self.length));
        match order {
            ByteOrder::Little => (address | key << 64 | length << 96).to_le_bytes(),
            ByteOrder::Big => (address << 64 | key << 32 | length).to_be_bytes(),
        }
    }

    pub fn decode(bytes: [u8; SLOT_SIZE], order: ByteOrder) -> Self {
        let (all, [address, key, length]) = match order {
            ByteOrder::Little => (u128::from_le_bytes(bytes), [0, 64, 96]),
            ByteOrder::Big => (u128::from_be_bytes(bytes), [64, 32, 0]),
        };
        Self { address: (all >> address) as u64, key: (all >> key) as u32, length: (all >> length) as u32 }
    }

    /// Accepts a buffer that the peer described.
    pub(super) fn validated(self) -> Result<Self, Violation> {
        match self.address.checked_add(self.length.into()) {
            Some(_) if self.length > 0 => Ok(self),
            _ => Err(Violation::BadBuffer),
        }
    }

    /// The first `length` bytes, which must exist, and the rest.
    pub(super) fn split_at(self, length: u32) -> (Self, Self) {
        let rest = Self { address: self.address + u64::from(length), length: self.length - length, ..self };
        (Self { length, ..self }, rest)
    }
}
