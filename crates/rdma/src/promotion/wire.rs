//! The headers in the TCP stream, and the messages that open the RDMA stream. Both are big-endian.

pub const SIZE: usize = 32;
pub const KEY_SIZE: usize = 16;

/// Starts every header of one direction. The receiver draws it.
pub type Key = [u8; KEY_SIZE];
/// 13 random bytes and the dialler's RDMA port. An end writes its token to TCP, and the peer echoes it on the link,
/// which proves that both lead to the same peer.
pub type ProofToken = [u8; 15];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameHeader {
    Proof(ProofToken),
    /// This many bytes of the application's follow on TCP.
    Slow(u32),
    /// The following data travels over RDMA. The next thing on TCP in this direction is a `Back` header.
    Fast,
    /// RDMA has delivered its first `delivered` bytes. The `repeated` ones after those follow here.
    Back {
        delivered: u64,
        repeated: u32,
    },
    /// No header follows.
    End,
    /// Like `End`, from an application that has closed. Its kernel answers any header with a reset.
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    /// The sender would like to write its proof at this offset of its TCP stream.
    /// `class` is the link's traffic class as far as the sender knows, or zero.
    Offer {
        offset: u64,
        class: u8,
    },
    Agree(Key),
    Refuse,
    /// The last message. The application's bytes follow.
    Echo(ProofToken),
    /// Asks for another link with this traffic class, which only a dialler can set.
    Redial(u8),
}

fn pack(parts: &[&[u8]]) -> [u8; SIZE] {
    let mut bytes = [0; SIZE];
    bytes.iter_mut().zip(parts.iter().copied().flatten()).for_each(|(place, byte)| *place = *byte);
    bytes
}

fn field<const N: usize>(bytes: &[u8; SIZE], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[offset + index])
}

impl FrameHeader {
    pub fn encode(self, key: &Key) -> [u8; SIZE] {
        match self {
            Self::Proof(token) => pack(&[key, &[1], &token]),
            Self::Slow(len) => pack(&[key, &[2], &len.to_be_bytes()]),
            Self::Fast => pack(&[key, &[3]]),
            Self::Back { delivered, repeated } => pack(&[key, &[4], &repeated.to_be_bytes(), &delivered.to_be_bytes()]),
            Self::End => pack(&[key, &[5]]),
            Self::Closed => pack(&[key, &[5, 1]]),
        }
    }

    /// The caller has compared the key.
    pub fn decode(bytes: &[u8; SIZE]) -> Option<Self> {
        let len = u32::from_be_bytes(field(bytes, KEY_SIZE + 1));
        Some(match bytes[KEY_SIZE] {
            1 => Self::Proof(field(bytes, KEY_SIZE + 1)),
            2 => Self::Slow(len),
            3 => Self::Fast,
            4 => Self::Back { delivered: u64::from_be_bytes(field(bytes, KEY_SIZE + 5)), repeated: len },
            5 if bytes[KEY_SIZE + 1] == 1 => Self::Closed,
            5 => Self::End,
            _ => return None,
        })
    }
}

impl Control {
    pub fn encode(self) -> [u8; SIZE] {
        match self {
            Self::Offer { offset, class } => pack(&[&[1], &offset.to_be_bytes(), &[class]]),
            Self::Agree(key) => pack(&[&[2], &key]),
            Self::Refuse => pack(&[&[3]]),
            Self::Echo(token) => pack(&[&[4], &token]),
            Self::Redial(class) => pack(&[&[5], &[class]]),
        }
    }

    pub fn decode(bytes: &[u8; SIZE]) -> Option<Self> {
        Some(match bytes[0] {
            1 => Self::Offer { offset: u64::from_be_bytes(field(bytes, 1)), class: bytes[9] },
            2 => Self::Agree(field(bytes, 1)),
            3 => Self::Refuse,
            4 => Self::Echo(field(bytes, 1)),
            5 => Self::Redial(bytes[1]),
            _ => return None,
        })
    }
}
