//! The 32-bit words that the two ends exchange.

use super::Violation;

const TYPE_SHIFT: u32 = 29;
const VALUE_MASK: u32 = (1 << TYPE_SHIFT) - 1;
const DATA: u32 = 0;
/// Upstream does not use this type, and ignores it.
const NOTE: u32 = 2;
const UPDATE: u32 = 4;
const IOMAP: u32 = 6;
const CONTROL: u32 = 7;
const DISCONNECT: u32 = 0;
const KEEPALIVE: u32 = 1;
const SHUTDOWN: u32 = 2;
const RETIRE: u32 = 3;
const RETIRED: u32 = 4;
/// The low byte has the doublings.
const WANT: u32 = 0x100;

/// The most bytes that one data message can announce.
pub const MAX_DATA: u32 = VALUE_MASK;

/// How messages travel. Each end derives it from its device; it is not negotiated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// As the immediate data of an RDMA Write: InfiniBand and RoCE.
    Immediate,
    /// As a 4-byte Send that follows a plain RDMA Write: iWARP.
    Send,
}

impl Mode {
    pub fn encode(self, message: Message) -> [u8; 4] {
        match self {
            Self::Immediate => message.word().to_be_bytes(),
            Self::Send => message.word().to_ne_bytes(),
        }
    }

    pub fn decode(self, bytes: [u8; 4]) -> Result<Message, Violation> {
        Message::from_word(match self {
            Self::Immediate => u32::from_be_bytes(bytes),
            Self::Send => u32::from_ne_bytes(bytes),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// This many bytes were written into the current buffer.
    Data(u32),
    /// Grants credits: the total number of messages, modulo 2^16, that the receiver of this one may have sent. It may
    /// come with a buffer advertisement.
    Update(u16),
    /// This entry of the iomap table was written.
    Iomap(u32),
    /// A part of a note. Only a promotion's link has those.
    Note(u32),
    /// This and the next two change the size of a link's receive ring: see `resizing`.
    Want(u8),
    Retire,
    Retired,
    /// The end of the sender's data.
    Shutdown,
    /// The end of both directions.
    Disconnect,
    /// A keepalive, or a word that a later version may define.
    Ignored,
}

impl Message {
    fn word(self) -> u32 {
        let (kind, value) = match self {
            Self::Data(length) => (DATA, length),
            Self::Update(limit) => (UPDATE, limit.into()),
            Self::Iomap(index) => (IOMAP, index),
            Self::Note(word) => (NOTE, word),
            Self::Want(doublings) => (CONTROL, WANT | u32::from(doublings)),
            Self::Retire => (CONTROL, RETIRE),
            Self::Retired => (CONTROL, RETIRED),
            Self::Shutdown => (CONTROL, SHUTDOWN),
            Self::Disconnect => (CONTROL, DISCONNECT),
            Self::Ignored => (CONTROL, KEEPALIVE),
        };
        kind << TYPE_SHIFT | value & VALUE_MASK
    }

    fn from_word(word: u32) -> Result<Self, Violation> {
        Ok(match (word >> TYPE_SHIFT, word & VALUE_MASK) {
            (DATA, length) => Self::Data(length),
            // Upstream does not reduce the limit to 16 bits, so bit 16 may be set. Ignore it.
            (UPDATE, limit) => Self::Update(limit as u16),
            (IOMAP, index) => Self::Iomap(index),
            (CONTROL, DISCONNECT) => Self::Disconnect,
            (CONTROL, SHUTDOWN) => Self::Shutdown,
            (CONTROL, RETIRE) => Self::Retire,
            (CONTROL, RETIRED) => Self::Retired,
            (CONTROL, value) if value & !0xff == WANT => Self::Want(value as u8),
            (CONTROL, _) => Self::Ignored,
            (NOTE, word) => Self::Note(word),
            _ => return Err(Violation::ReservedMessage),
        })
    }
}
