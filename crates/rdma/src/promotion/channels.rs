//! A simulated TCP socket and RDMA link, for the model and the fuzzer. Each delivery and each acknowledgement is a
//! separate step.

use crate::promotion::wire::{KEY_SIZE, SIZE};
use crate::promotion::{Health, Link, Peeked, Tcp, TcpInput};
use sys::buffer::{Sink, Source};
use sys::memory::Span;
use sys::{Errno, Result};

fn take_all(source: &mut Source) -> Vec<u8> {
    let mut bytes = vec![0; source.remaining()];
    source.copy_to(Span::from_slice(&mut bytes));
    bytes
}

#[derive(Clone, Debug, Default, Hash)]
pub struct ModelSocket {
    /// Segments that were written and have not reached the peer yet.
    pub flight: Vec<Vec<u8>>,
    pub received: Vec<u8>,
    pub has_fin: bool,
    pub is_reset: bool,
    pub is_full: bool,
    /// Split each header into two segments, so that the reader can see half of one.
    pub splits: bool,
    /// Makes `was_empty` always true, as for a reader that has not been told of bytes that have arrived.
    pub is_unwatched: bool,
    pub written: u64,
    pub read: u64,
}

impl TcpInput for ModelSocket {
    fn peek(&mut self, bytes: &mut [u8]) -> Peeked {
        let len = Sink::from_slice(bytes).copy_from(Span::from_slice(&mut self.received));
        Peeked { len, has_ended: self.has_fin || self.is_reset }
    }

    fn read(&mut self, sink: &mut Sink) -> Result<usize> {
        let count = sink.copy_from(Span::from_slice(&mut self.received));
        self.received.drain(..count);
        self.read += count as u64;
        match count {
            0 if self.is_reset => Err(Errno::CONNRESET),
            0 if !self.has_fin => Err(Errno::AGAIN),
            _ => Ok(count),
        }
    }

    fn was_empty(&self) -> bool {
        self.is_unwatched
    }

    fn abort(&mut self) {
        self.received.clear();
        self.is_reset = true;
    }
}

impl Tcp for ModelSocket {
    fn write(&mut self, source: &mut Source) -> Result<usize> {
        if self.is_full {
            return Err(Errno::AGAIN);
        }
        let bytes = take_all(source);
        self.written += bytes.len() as u64;
        self.flight.push(bytes.clone());
        Ok(bytes.len())
    }

    fn write_whole(&mut self, bytes: &[u8]) {
        self.written += bytes.len() as u64;
        let cuts = if self.splits { [KEY_SIZE / 2, SIZE] } else { [0, SIZE] };
        let pieces = [&bytes[..cuts[0]], &bytes[cuts[0]..cuts[1]], &bytes[cuts[1]..]];
        self.flight.extend(pieces.into_iter().filter(|piece| !piece.is_empty()).map(Vec::from));
    }

    fn is_writable(&mut self) -> bool {
        !self.is_full
    }

    fn unacknowledged(&mut self) -> u64 {
        self.flight.iter().map(|segment| segment.len() as u64).sum()
    }
}

#[derive(Clone, Debug, Default, Hash)]
pub struct Queue {
    /// Messages that are not acknowledged yet. The first `arrived` of them have reached the peer. An empty message
    /// stands for a mark.
    pub undelivered: Vec<Vec<u8>>,
    pub arrived: usize,
    pub ring: Vec<u8>,
    pub marks: u64,
    pub is_down: bool,
    pub is_peer_closed: bool,
    /// The peer's ring is full.
    pub is_shut: bool,
    /// Application bytes were sent since the last `copy_undelivered`, so TCP has no copy of them.
    pub has_sole_copy: bool,
}

impl Link for Queue {
    fn health(&mut self) -> Health {
        let is_up = !self.is_down && !self.is_peer_closed;
        Health {
            is_up,
            is_peer_closed: self.is_peer_closed,
            is_writable: is_up && !self.is_shut,
            unread: self.ring.len(),
            marks: self.marks,
            undelivered: self.undelivered.iter().map(Vec::len).sum(),
        }
    }

    fn send(&mut self, source: &mut Source) -> usize {
        if !self.health().is_writable {
            return 0;
        }
        let bytes = take_all(source);
        self.undelivered.push(bytes.clone());
        self.has_sole_copy |= bytes.len() != SIZE;
        bytes.len()
    }

    fn mark(&mut self) -> bool {
        self.undelivered.push(Vec::new());
        true
    }

    fn receive(&mut self, sink: &mut Sink, peek: bool) -> usize {
        let count = sink.copy_from(Span::from_slice(&mut self.ring));
        self.ring.drain(..if peek { 0 } else { count });
        count
    }

    fn copy_undelivered(&mut self) -> Vec<u8> {
        self.has_sole_copy = false;
        self.undelivered.concat()
    }

    fn sever(&mut self) {
        let Health { is_up, undelivered, .. } = self.health();
        assert!(!(is_up && undelivered != 0 && self.has_sole_copy), "a process stopped here withholds accepted bytes");
        self.is_down = true;
    }
}
