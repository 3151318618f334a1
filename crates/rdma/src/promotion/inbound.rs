//! The receiving direction. The headers in the TCP stream say when to read from RDMA, and how many bytes.
//!
//! `Inbound` allocates nothing and holds no payload. A peek can therefore run on a copy of it, and a relay process can
//! continue from a copy.

use super::wire::{FrameHeader, KEY_SIZE, Key, ProofToken, SIZE};
use super::{Peeked, TcpInput};
use sys::buffer::Sink;
use sys::memory::Span;
use sys::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A partial header that matches this many bytes of the key is taken for a header. A shorter match may be the
/// application's bytes.
const MIN_KEY_PREFIX: usize = 4;

/// The most steps, such as taking a header, in one `advance`. No honest sender needs so many between two bytes of its
/// application's. Beyond that the connection is reset, so that a flood of headers cannot block a call.
const MOST_STEPS: usize = 256;

/// The phase in which TCP holds only the application's bytes.
const PLAIN: u64 = 0;
/// The phase in which TCP holds `run` bytes of the application's, and then perhaps a header. If none is there, the
/// phase becomes `PLAIN`.
const FRAMED: u64 = 1;
/// The phase in which the stream is on RDMA, from a `Fast` header to the next `Back`.
const FAST: u64 = 2;
/// TCP has ended during `FAST`, without the `Back` that says how many bytes the peer sent on RDMA.
const CUT: u64 = 3;
/// Bytes are missing, or the peer has broken the protocol.
const BROKEN: u64 = 4;

#[derive(Clone, Copy, Default)]
pub struct Available {
    pub len: u64,
    /// How many marks have arrived on the link. The sender posts one with each `Fast` header.
    pub marks: u64,
}

/// The application's bytes on RDMA, numbered from zero.
pub trait FastInput {
    fn available(&mut self, position: u64) -> Available;
    fn read(&mut self, position: u64, sink: &mut Sink) -> usize;
    /// Whether more can arrive.
    fn is_linked(&self) -> bool;
}

/// What had arrived on RDMA and was unread when the link ended.
#[derive(Clone, Debug, Default, Hash)]
pub struct Leftover {
    pub start: u64,
    pub bytes: Vec<u8>,
    pub marks: u64,
}

impl Leftover {
    fn from(&mut self, position: u64) -> &mut [u8] {
        let index = position.checked_sub(self.start).and_then(|index| usize::try_from(index).ok());
        index.and_then(|index| self.bytes.get_mut(index..)).unwrap_or_default()
    }
}

impl FastInput for Leftover {
    fn available(&mut self, position: u64) -> Available {
        Available { len: self.from(position).len() as u64, marks: self.marks }
    }

    fn read(&mut self, position: u64, sink: &mut Sink) -> usize {
        sink.copy_from(Span::from_slice(self.from(position)))
    }

    fn is_linked(&self) -> bool {
        false
    }
}

/// Where the application's next bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextInput {
    /// On TCP: the caller may read up to this many bytes there, and gets TCP's own result.
    Tcp(u64),
    /// On RDMA, where this many have arrived.
    Fast(u64),
    Wait,
    Reset,
}

#[derive(Clone, Copy, Debug, Default, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Inbound {
    key: Key,
    token: ProofToken,
    has_token: u8,
    phase: u64,
    /// Bytes read from TCP, including headers.
    pub position: u64,
    /// How many payload bytes TCP holds before the next place where a header may be.
    run: u64,
    /// How many bytes at the start of the `run` RDMA has already delivered. They are dropped from TCP.
    skip: u64,
    /// Bytes read from RDMA. Here and below, "fast" means the RDMA stream.
    pub(super) fast_read: u64,
    /// The RDMA offset below which bytes are dropped, because TCP has delivered them too.
    fast_from: u64,
    /// The RDMA offset up to which the application must read before it gets the `run` from TCP.
    fast_until: u64,
    /// The RDMA offset at which reading resumes after the `run`.
    fast_resume: u64,
    /// How many `Fast` headers have been taken.
    fast_phases: u64,
    has_peer_closed: u64,
}

pub(super) fn at_most(len: u64) -> usize {
    usize::try_from(len).unwrap_or(usize::MAX)
}

impl Inbound {
    /// Makes the next read report a reset, unless the stream is plain. Call it when the counts may be wrong: a
    /// process that shares them was killed in the middle of a read, or they could not be shared across a fork.
    pub fn mark_broken(&mut self) {
        if !self.is_plain() {
            self.phase = BROKEN;
        }
    }

    /// Whether all remaining bytes are on TCP, with no headers or duplicates among them.
    pub fn is_plain(&self) -> bool {
        self.phase == PLAIN && !self.must_read_fast_first() && self.skip == 0
    }

    /// Whether the stream is on RDMA, so that the next bytes on TCP will be a `Back` header.
    pub fn is_fast(&self) -> bool {
        self.phase == FAST
    }

    /// Whether the peer's `Closed` header has been read.
    pub(super) fn has_peer_closed(&self) -> bool {
        self.has_peer_closed != 0
    }

    fn must_read_fast_first(&self) -> bool {
        self.fast_read.max(self.fast_from) < self.fast_until
    }

    pub(super) fn has_key(&self, key: &Key) -> bool {
        self.key == *key
    }

    pub(super) fn token(&self, key: &Key) -> Option<ProofToken> {
        (self.has_key(key) && self.has_token != 0).then_some(self.token)
    }

    /// Answers the peer's offer: agrees to look for its proof at `offset` of the TCP stream. Returns false if that is
    /// not safe, as when a header of an earlier link may still come before that offset.
    pub(super) fn expect(&mut self, offset: u64, key: &Key) -> bool {
        if self.token(key).is_some() {
            return false;
        }
        if self.has_key(key) && self.phase == FRAMED {
            // A new offer withdraws the last.
            self.phase = PLAIN;
        }
        let Some(run) = offset.checked_sub(self.position) else { return false };
        let is_clear = self.phase == PLAIN || (self.phase == FRAMED && run <= self.run);
        let agrees = is_clear && !self.must_read_fast_first() && self.skip == 0;
        if agrees {
            *self = Self { key: *key, phase: FRAMED, position: self.position, run, ..Self::default() };
        }
        agrees
    }

    /// Consumes headers and duplicate bytes, and returns where the application's next bytes are.
    pub fn advance(&mut self, tcp: &mut impl TcpInput, fast: &mut impl FastInput) -> NextInput {
        for _ in 0..MOST_STEPS {
            if self.phase >= CUT {
                return NextInput::Reset;
            }
            let Available { len: available, marks } = self.drop_fast_duplicates(fast);
            if self.must_read_fast_first() {
                match available {
                    0 if fast.is_linked() => return NextInput::Wait,
                    0 => self.phase = BROKEN,
                    _ => return NextInput::Fast(available.min(self.fast_until - self.fast_read)),
                }
                continue;
            }
            // More marks than `Fast` headers mean that the sender went back to TCP and then to RDMA again. Some bytes
            // on RDMA then belong after bytes that we have not read from TCP yet.
            let is_fast_next = self.phase == FAST && available != 0 && marks <= self.fast_phases;
            match self.phase {
                PLAIN => return NextInput::Tcp(u64::MAX),
                FRAMED if self.run != 0 && self.skip == 0 => return NextInput::Tcp(self.run),
                _ if is_fast_next && fast.is_linked() && tcp.was_empty() => return NextInput::Fast(available),
                _ => {}
            }
            let mut bytes = [0; SIZE];
            let Peeked { len, has_ended } = tcp.peek(&mut bytes);
            let fits_key = bytes[..len.min(KEY_SIZE)] == self.key[..len.min(KEY_SIZE)];
            let is_certain = self.phase == FAST || self.skip != 0;
            match len {
                1.. if self.skip != 0 => self.drop_tcp_duplicates(tcp),
                _ if !fits_key => self.phase = if is_certain { BROKEN } else { PLAIN },
                SIZE => self.take_header(tcp, &bytes, fast),
                _ if is_fast_next => return NextInput::Fast(available),
                _ if has_ended && (is_certain || len >= MIN_KEY_PREFIX) => {
                    self.phase = if len == 0 && available == 0 { CUT } else { BROKEN };
                }
                _ if has_ended => self.phase = PLAIN,
                // Do not wait for the rest of a header: without a link these are the application's bytes, and the peer
                // may be waiting for a reply to them.
                1..MIN_KEY_PREFIX if !is_certain && !fast.is_linked() => self.phase = PLAIN,
                _ => return NextInput::Wait,
            }
        }
        self.phase = BROKEN;
        NextInput::Reset
    }

    /// Discards the bytes on RDMA that TCP has already delivered, and returns what is available after them.
    fn drop_fast_duplicates(&mut self, fast: &mut impl FastInput) -> Available {
        if !self.must_read_fast_first() {
            self.fast_from = self.fast_resume;
        }
        if self.fast_read < self.fast_from {
            let mut bin = Sink::discarding(at_most(self.fast_from - self.fast_read));
            self.fast_read += fast.read(self.fast_read, &mut bin) as u64;
        }
        if self.fast_read < self.fast_from { Available::default() } else { fast.available(self.fast_read) }
    }

    fn drop_tcp_duplicates(&mut self, tcp: &mut impl TcpInput) {
        match tcp.read(&mut Sink::discarding(at_most(self.skip))) {
            Ok(count @ 1..) => {
                self.position += count as u64;
                self.skip -= count as u64;
                self.run -= count as u64;
            }
            _ => self.phase = BROKEN,
        }
    }

    fn take_header(&mut self, tcp: &mut impl TcpInput, bytes: &[u8; SIZE], fast: &mut impl FastInput) {
        let header = FrameHeader::decode(bytes).filter(|_| tcp.read(&mut Sink::discarding(SIZE)) == Ok(SIZE));
        self.position += SIZE as u64;
        let has_token = self.has_token != 0;
        match (self.phase, header) {
            (FRAMED, Some(FrameHeader::Proof(token))) if !has_token => (self.token, self.has_token) = (token, 1),
            (FRAMED, Some(FrameHeader::Slow(len))) if has_token => self.run = len.into(),
            (FRAMED, Some(FrameHeader::Fast)) if has_token => {
                (self.phase, self.fast_phases) = (FAST, self.fast_phases + 1)
            }
            (FRAMED, Some(FrameHeader::End)) => self.phase = PLAIN,
            (FRAMED, Some(FrameHeader::Closed)) => (self.phase, self.has_peer_closed) = (PLAIN, 1),
            (FAST, Some(FrameHeader::Back { delivered, repeated })) => {
                let (read, total) = (self.fast_read.max(self.fast_from), delivered.saturating_add(repeated.into()));
                self.phase = if read <= total { FRAMED } else { BROKEN };
                // Repeated bytes that RDMA has delivered too are read from RDMA, where they are ready, and skipped on
                // TCP.
                let arrived = (self.fast_read + fast.available(self.fast_read).len).min(total);
                (self.fast_until, self.fast_resume) = (delivered.max(read).max(arrived), total);
                (self.run, self.skip) = (repeated.into(), self.fast_until - delivered);
            }
            _ => self.phase = BROKEN,
        }
    }

    /// Like a non-blocking `recv`. Returns how many bytes came from TCP and how many from RDMA.
    pub fn receive(
        &mut self,
        tcp: &mut impl TcpInput,
        fast: &mut impl FastInput,
        sink: &mut Sink,
    ) -> Result<[usize; 2]> {
        let mut counts = [0; 2];
        while sink.remaining() != 0 {
            let has_some = counts != [0; 2];
            match self.advance(tcp, fast) {
                NextInput::Fast(len) => {
                    let count = sink.at_most(at_most(len), |sink| fast.read(self.fast_read, sink));
                    self.fast_read += count as u64;
                    counts[1] += count;
                    // Do not look again. Bytes that arrive from now on wake an edge-triggered reader by themselves.
                    if self.phase == FAST || count == 0 {
                        break;
                    }
                }
                // This call already has bytes to return, so it must not consume an error or pass the urgent mark. Leave
                // those to the next call.
                NextInput::Tcp(_) if has_some && !tcp.has_more() => break,
                NextInput::Tcp(len) => match sink.at_most(at_most(len), |sink| tcp.read(sink)) {
                    Ok(count @ 1..) => {
                        self.position += count as u64;
                        self.run = self.run.saturating_sub(count as u64);
                        counts[0] += count;
                    }
                    Err(error) if !has_some => return Err(error),
                    _ => break,
                },
                _ if has_some => break,
                NextInput::Wait => return Err(Errno::AGAIN),
                NextInput::Reset => return Err(self.take_reset(tcp)),
            }
        }
        Ok(counts)
    }

    /// Returns the error for `NextInput::Reset`, and makes the stream plain. The application so gets the error only
    /// once, as from the kernel.
    pub fn take_reset(&mut self, tcp: &mut impl TcpInput) -> Errno {
        if self.phase == BROKEN {
            tcp.abort();
        }
        *self = Self { position: self.position, ..Self::default() };
        tcp.read(&mut Sink::discarding(1)).err().filter(|&error| error != Errno::AGAIN).unwrap_or(Errno::CONNRESET)
    }
}
