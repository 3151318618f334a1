//! What the protocol asks its caller to send.

use super::{Buffer, IOMAP_ENTRY_SIZE, Message, SLOT_SIZE};

/// A message to send, with the bytes that must reach the peer's memory before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transmit {
    pub message: Message,
    pub payload: SendData,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendData {
    None,
    /// The next `target.length` bytes of the stream.
    Data {
        target: Buffer,
    },
    /// `bytes` is always the same for a given half of the ring.
    Advertisement {
        half: usize,
        bytes: [u8; SLOT_SIZE],
        target: Buffer,
    },
    /// An entry for the peer's iomap table. If `is_announced` is false, it is written with no message after it.
    IomapEntry {
        bytes: [u8; IOMAP_ENTRY_SIZE],
        target: Buffer,
        is_announced: bool,
    },
}
