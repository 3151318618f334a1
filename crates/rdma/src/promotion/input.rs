//! Where a reader finds the bytes of a run: on the link, or in a copy once that has ended.

use super::{Link, Peeked, TcpInput};
use sys::buffer::Sink;
use sys::memory::Span;
use sys::{Errno, Result};

pub fn at_most(len: u64) -> usize {
    usize::try_from(len).unwrap_or(usize::MAX)
}

/// What has arrived of a run and has not been read here, from its offset `start` on.
#[derive(Clone, Debug, Default, Hash)]
pub struct Leftover {
    start: u64,
    bytes: Vec<u8>,
}

pub enum RunInput<'a, L> {
    /// With the offset of the link's first unread byte.
    Link(&'a mut L, &'a mut u64),
    Copy {
        leftover: &'a mut Leftover,
        /// The copy is for a peek, so running out does not mean that bytes are lost.
        is_linked: bool,
    },
}

impl<L: Link> RunInput<'_, L> {
    /// Whether more bytes and notes can arrive.
    pub fn is_linked(&self) -> bool {
        !matches!(self, Self::Copy { is_linked: false, .. })
    }

    /// Drops the link's bytes before `offset`, and returns whether all of those have come.
    pub fn skip_to(&mut self, offset: u64) -> bool {
        let Self::Link(link, taken) = self else { return true };
        if **taken < offset {
            **taken += link.receive(&mut Sink::discarding(at_most(offset - **taken)), false) as u64;
        }
        **taken >= offset
    }

    /// How many bytes are there from `offset` on.
    pub fn available(&mut self, offset: u64) -> u64 {
        match (self.skip_to(offset), self) {
            (false, _) => 0,
            (true, Self::Link(link, _)) => link.health().unread as u64,
            (true, Self::Copy { leftover, .. }) => leftover.from(offset).len() as u64,
        }
    }

    /// `available` must have found bytes at `offset`.
    pub fn read(&mut self, offset: u64, sink: &mut Sink) -> usize {
        match self {
            Self::Link(link, taken) => {
                let count = link.receive(sink, false);
                **taken += count as u64;
                count
            }
            Self::Copy { leftover, .. } => sink.copy_all_from([Span::from_slice(leftover.from(offset))]),
        }
    }

    pub fn copy(&mut self) -> Leftover {
        match self {
            Self::Link(link, taken) => {
                let mut bytes = vec![0; link.health().unread];
                link.receive(&mut Sink::from_slice(&mut bytes), true);
                Leftover { start: **taken, bytes }
            }
            Self::Copy { leftover, .. } => leftover.clone(),
        }
    }
}

impl Leftover {
    fn from(&mut self, offset: u64) -> &mut [u8] {
        offset.checked_sub(self.start).and_then(|index| self.bytes.get_mut(at_most(index)..)).unwrap_or_default()
    }
}

/// A copy of what TCP has received, for a peek.
pub struct CopiedTcp<'a> {
    pub bytes: &'a mut [u8],
    pub has_ended: bool,
}

impl TcpInput for CopiedTcp<'_> {
    fn peek(&mut self, bytes: &mut [u8]) -> Peeked {
        Peeked { len: Sink::from_slice(bytes).copy_from(Span::from_slice(self.bytes)), has_ended: self.has_ended }
    }

    fn read(&mut self, sink: &mut Sink) -> Result<usize> {
        let count = sink.copy_all_from([Span::from_slice(self.bytes)]);
        self.bytes = &mut std::mem::take(&mut self.bytes)[count..];
        if count == 0 { Err(Errno::AGAIN) } else { Ok(count) }
    }

    fn unread(&mut self) -> u64 {
        self.bytes.len() as u64
    }

    fn position(&mut self, counted: u64) -> u64 {
        counted
    }

    fn take_error(&mut self) -> Option<Errno> {
        None
    }

    fn abort(&mut self) {}
}
