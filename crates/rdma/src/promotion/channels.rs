//! A simulated TCP socket and RDMA link, for the model and the fuzzer. Each delivery and each acknowledgement is a
//! separate step.

use crate::promotion::wire::{KEY_SIZE, Note, SIZE};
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
    /// This end has reset the connection.
    pub has_aborted: bool,
    pub is_full: bool,
    /// The sending side is shut down.
    pub is_shut: bool,
    /// Split each header into two segments, so that the reader can see half of one.
    pub splits: bool,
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

    fn unread(&mut self) -> u64 {
        self.received.len() as u64
    }

    fn position(&mut self, _: u64) -> u64 {
        self.read
    }

    fn take_error(&mut self) -> Option<Errno> {
        None
    }

    fn abort(&mut self) {
        self.received.clear();
        (self.is_reset, self.has_aborted) = (true, true);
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
        let (header, payload) = bytes.split_at(if bytes.len() >= SIZE { SIZE } else { 0 });
        let (first, second) = header.split_at(if self.splits { header.len().min(KEY_SIZE / 2) } else { 0 });
        self.flight.extend([first, second, payload].into_iter().filter(|piece| !piece.is_empty()).map(Vec::from));
    }

    fn is_writable(&mut self) -> bool {
        !self.is_full
    }

    fn written(&mut self, _: u64) -> Option<u64> {
        (!self.is_reset && !self.is_shut).then_some(self.written)
    }
}

#[derive(Clone, Debug, Hash)]
#[cfg_attr(not(test), allow(dead_code, reason = "the fuzzer plays the peer itself"))]
pub enum Packet {
    Bytes(Vec<u8>),
    Note(Note),
}

#[derive(Clone, Debug, Default, Hash)]
pub struct Queue {
    /// What was sent and has not reached the peer.
    pub flight: Vec<Packet>,
    /// A note has reached the peer, and its acknowledgement has not come back.
    pub awaits_acknowledgement: bool,
    /// The application's bytes that were sent.
    pub history: Vec<u8>,
    pub ring: Vec<u8>,
    pub notes: Vec<u64>,
    pub is_down: bool,
    /// The peer's ring is full.
    pub is_shut: bool,
}

impl Link for Queue {
    fn health(&mut self) -> Health {
        let has_note_in_flight = self.flight.iter().any(|packet| matches!(packet, Packet::Note(_)));
        Health {
            is_up: !self.is_down,
            is_writable: !self.is_down && !self.is_shut,
            unread: self.ring.len(),
            has_notes: !self.notes.is_empty(),
            are_notes_delivered: !has_note_in_flight && !self.awaits_acknowledgement,
            is_keep_in_doubt: self.flight.iter().any(|packet| matches!(packet, Packet::Note(Note::Keep(1..)))),
            ..Health::default()
        }
    }

    fn send(&mut self, source: &mut Source) -> usize {
        if !self.health().is_writable {
            return 0;
        }
        let bytes = take_all(source);
        self.history.extend(&bytes);
        self.flight.push(Packet::Bytes(bytes.clone()));
        bytes.len()
    }

    fn receive(&mut self, sink: &mut Sink, peek: bool) -> usize {
        let count = sink.copy_from(Span::from_slice(&mut self.ring));
        self.ring.drain(..if peek { 0 } else { count });
        count
    }

    fn send_note(&mut self, note: Note) {
        self.flight.push(Packet::Note(note));
    }

    fn take_note(&mut self) -> Option<u64> {
        (!self.notes.is_empty()).then(|| self.notes.remove(0))
    }

    fn copy_last_sent(&mut self, length: usize) -> Vec<u8> {
        self.history[self.history.len().saturating_sub(length)..].to_vec()
    }

    fn sever(&mut self) {
        self.is_down = true;
    }
}
