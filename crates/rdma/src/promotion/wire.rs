//! The headers in the TCP stream, the messages that open the link's stream, and the notes beside it.

pub const SIZE: usize = 32;
pub const KEY_SIZE: usize = 16;
const KIND_BITS: u32 = 4;

/// Starts every header of one direction. The receiver draws it.
pub type Key = [u8; KEY_SIZE];
/// 13 random bytes and the dialler's RDMA port. An end writes its token to TCP, and the peer echoes it on the link,
/// which proves that both lead to the same peer.
pub type ProofToken = [u8; 15];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamHeader {
    Proof(ProofToken),
    /// The link has ended with a recall unanswered. The run's last `len` bytes follow, which begin at its offset `from`.
    Back {
        from: u64,
        len: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    /// `class` is the link's traffic class as far as the sender knows, or zero.
    Greeting { key: Key, class: u8 },
    /// The last message. The application's bytes follow.
    Echo(ProofToken),
    /// Asks for another link with this traffic class, which only a dialler can set.
    Redial(u8),
}

/// A *run* is a stretch of one direction that travels on the link. Offsets within a run start at zero.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Note {
    /// Writer: a run could begin at this offset of my TCP stream, which is its end.
    Offer(u64),
    /// Reader: I have read that far, and will wait for the link. The number counts the offers, from one.
    Accept(u64),
    /// Reader: I have read this much of your TCP stream.
    Position(u64),
    /// Reader: please recall.
    Request,
    /// Writer: say how much of the run you have consumed, and leave the rest.
    Recall,
    /// Like `Recall`, for a run of this length to which the writer adds no more.
    LastRecall(u64),
    /// Reader: I have consumed this much.
    Answer(u64),
    /// Like `Answer`, unasked, from a reader that is about to end the link.
    Leave(u64),
    /// Writer: the run had this length, and what you have left follows on TCP. With zero it also withdraws an offer.
    End(u64),
    /// Writer: the run had this length, and I cannot repeat it on TCP. Read it all before what is there.
    Keep(u64),
}

fn pack(parts: &[&[u8]]) -> [u8; SIZE] {
    let mut bytes = [0; SIZE];
    bytes.iter_mut().zip(parts.iter().copied().flatten()).for_each(|(place, byte)| *place = *byte);
    bytes
}

fn field<const N: usize>(bytes: &[u8; SIZE], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[offset + index])
}

impl StreamHeader {
    pub fn encode(self, key: &Key) -> [u8; SIZE] {
        match self {
            Self::Proof(token) => pack(&[key, &[1], &token]),
            Self::Back { from, len } => pack(&[key, &[2], &len.to_be_bytes(), &from.to_be_bytes()]),
        }
    }

    /// The caller has compared the key.
    pub fn decode(bytes: &[u8; SIZE]) -> Option<Self> {
        Some(match bytes[KEY_SIZE] {
            1 => Self::Proof(field(bytes, KEY_SIZE + 1)),
            2 => Self::Back {
                len: u32::from_be_bytes(field(bytes, KEY_SIZE + 1)),
                from: u64::from_be_bytes(field(bytes, KEY_SIZE + 5)),
            },
            _ => return None,
        })
    }
}

impl Control {
    pub fn encode(self) -> [u8; SIZE] {
        match self {
            Self::Greeting { key, class } => pack(&[&[1], &key, &[class]]),
            Self::Echo(token) => pack(&[&[2], &token]),
            Self::Redial(class) => pack(&[&[3], &[class]]),
        }
    }

    pub fn decode(bytes: &[u8; SIZE]) -> Option<Self> {
        Some(match bytes[0] {
            1 => Self::Greeting { key: field(bytes, 1), class: bytes[1 + KEY_SIZE] },
            2 => Self::Echo(field(bytes, 1)),
            3 => Self::Redial(bytes[1]),
            _ => return None,
        })
    }
}

impl Note {
    pub fn encode(self) -> u64 {
        let (kind, value) = match self {
            Self::Offer(offset) => (1, offset),
            Self::Accept(offer) => (2, offer),
            Self::Position(offset) => (3, offset),
            Self::Request => (4, 0),
            Self::Recall => (5, 0),
            Self::LastRecall(length) => (6, length),
            Self::Answer(consumed) => (7, consumed),
            Self::Leave(consumed) => (8, consumed),
            Self::End(length) => (9, length),
            Self::Keep(length) => (10, length),
        };
        value << KIND_BITS | kind
    }

    pub fn decode(number: u64) -> Option<Self> {
        let value = number >> KIND_BITS;
        Some(match number % (1 << KIND_BITS) {
            1 => Self::Offer(value),
            2 => Self::Accept(value),
            3 => Self::Position(value),
            4 => Self::Request,
            5 => Self::Recall,
            6 => Self::LastRecall(value),
            7 => Self::Answer(value),
            8 => Self::Leave(value),
            9 => Self::End(value),
            10 => Self::Keep(value),
            _ => return None,
        })
    }
}
