//! One end of a connection: both directions, and the link while there is one.

use super::handshake::{Failed, Handshake};
use super::inbound::{Available, FastInput, Inbound, Leftover, NextInput};
use super::outbound::Outbound;
use super::wire::FrameHeader;
use super::{Glimpse, Health, Link, Tcp, TcpInput};
use sys::buffer::{Sink, Source};
use sys::memory::Span;
use sys::{Errno, Result};

/// How much unread input is searched for the peer's last header: a send ring that was repeated, and as much again.
const LOOK_AHEAD: usize = 256 * 1024;

#[derive(Clone, Debug, Hash)]
struct Linked<L> {
    link: L,
    handshake: Handshake,
}

#[derive(Clone, Debug, Hash)]
pub struct Session<L> {
    pub inbound: Inbound,
    outbound: Outbound,
    linked: Option<Linked<L>>,
    leftover: Leftover,
    /// The traffic class that the peer has asked the next link to have.
    pub requested_class: Option<u8>,
}

/// Where the application's bytes from RDMA are.
enum Fast<'a, L> {
    Unproven,
    Link(&'a mut L),
    Leftover(&'a mut Leftover),
    /// A copy, for looking ahead. Nothing follows from where it ends.
    Copied(Leftover),
}

impl<L: Link> FastInput for Fast<'_, L> {
    fn available(&mut self, position: u64) -> Available {
        match self {
            Self::Unproven => Available::default(),
            Self::Link(link) => {
                let Health { unread, marks, .. } = link.health();
                Available { len: unread as u64, marks }
            }
            Self::Leftover(leftover) => leftover.available(position),
            Self::Copied(leftover) => leftover.available(position),
        }
    }

    fn read(&mut self, position: u64, sink: &mut Sink) -> usize {
        match self {
            Self::Unproven => 0,
            Self::Link(link) => link.receive(sink, false),
            Self::Leftover(leftover) => leftover.read(position, sink),
            Self::Copied(leftover) => leftover.read(position, sink),
        }
    }

    fn is_linked(&self) -> bool {
        !matches!(self, Self::Leftover(_))
    }
}

/// A copy of what TCP has received.
struct Copied<'a>(&'a mut [u8]);

impl TcpInput for Copied<'_> {
    fn peek(&mut self, bytes: &mut [u8]) -> Glimpse {
        Glimpse { len: Sink::from_slice(bytes).copy_from(Span::from_slice(self.0)), has_ended: false }
    }

    fn read(&mut self, sink: &mut Sink) -> Result<usize> {
        let count = sink.copy_from(Span::from_slice(self.0));
        self.0 = &mut std::mem::take(&mut self.0)[count..];
        if count == 0 { Err(Errno::AGAIN) } else { Ok(count) }
    }

    fn abort(&mut self) {}
}

fn unread_on(link: &mut impl Link, start: u64) -> Leftover {
    let Health { unread, marks, .. } = link.health();
    let mut bytes = vec![0; unread];
    link.receive(&mut Sink::from_slice(&mut bytes), true);
    Leftover { start, bytes, marks }
}

impl<L: Link> Session<L> {
    pub fn new() -> Self {
        Self {
            inbound: Inbound::default(),
            outbound: Outbound::default(),
            linked: None,
            leftover: Leftover::default(),
            requested_class: None,
        }
    }

    /// Starts a handshake. The counts are of all bytes written to and read from TCP so far.
    pub fn attach(&mut self, link: L, handshake: Handshake, [sent, received]: [u64; 2]) {
        (self.outbound.position, self.inbound.position) = (sent, received);
        self.linked = Some(Linked { link, handshake });
    }

    pub fn link(&mut self) -> Option<&mut L> {
        self.linked.as_mut().map(|linked| &mut linked.link)
    }

    pub fn is_promoted(&self) -> bool {
        self.linked.as_ref().is_some_and(|linked| linked.handshake.is_complete())
    }

    pub fn sends_fast(&self) -> bool {
        self.outbound.is_fast()
    }

    /// Whether the kernel alone can serve the connection.
    pub fn is_plain(&self) -> bool {
        self.linked.is_none() && self.inbound.is_plain()
    }

    fn input(&mut self) -> (&mut Inbound, Fast<'_, L>) {
        let fast = match self.linked.as_mut().filter(|linked| self.inbound.has_key(&linked.handshake.secrets.key)) {
            Some(linked) if linked.handshake.is_proven => Fast::Link(&mut linked.link),
            Some(_) => Fast::Unproven,
            None => Fast::Leftover(&mut self.leftover),
        };
        (&mut self.inbound, fast)
    }

    fn output(&mut self) -> (&mut Outbound, Option<&mut L>) {
        let linked = self.linked.as_mut().filter(|linked| linked.handshake.is_complete());
        (&mut self.outbound, linked.map(|linked| &mut linked.link))
    }

    /// Follows the link and the handshake. Comes before every other use.
    pub fn refresh(&mut self, tcp: &mut impl Tcp) {
        let Some(linked) = &mut self.linked else { return };
        let is_over = !linked.link.health().is_up || self.inbound.has_peer_closed();
        if is_over || (!linked.handshake.is_complete() && self.shake_hands(tcp).is_err()) {
            self.leave(tcp);
        }
    }

    fn shake_hands(&mut self, tcp: &mut impl Tcp) -> std::result::Result<(), Failed> {
        let Linked { link, handshake } = self.linked.as_mut().ok_or(Failed)?;
        handshake.listen(link, Some(&mut self.inbound), self.outbound.position)?;
        self.next(tcp);
        let Linked { link, handshake } = self.linked.as_mut().ok_or(Failed)?;
        handshake.speak(tcp, link, &self.inbound, &mut self.outbound)
    }

    pub fn retry_offer(&mut self, is_sender_idle: bool) {
        self.linked.iter_mut().for_each(|linked| linked.handshake.retry(is_sender_idle));
    }

    pub fn next(&mut self, tcp: &mut impl TcpInput) -> NextInput {
        let (inbound, mut fast) = self.input();
        inbound.advance(tcp, &mut fast)
    }

    /// Returns how many bytes came from TCP and how many from RDMA.
    pub fn receive(&mut self, tcp: &mut impl Tcp, sink: &mut Sink) -> Result<[usize; 2]> {
        let has_framing_ended = self.inbound.is_plain() && self.is_promoted();
        let (inbound, mut fast) = self.input();
        let counts = inbound.receive(tcp, &mut fast, sink)?;
        // The peer writes on without the link, so it has left, and the word of that was lost.
        if has_framing_ended && counts[0] != 0 {
            self.leave(tcp);
        }
        Ok(counts)
    }

    /// What RDMA has delivered and the application has not read.
    pub fn leftover(&mut self) -> Leftover {
        match self.input() {
            (_, Fast::Unproven | Fast::Copied(_)) => Leftover::default(),
            (inbound, Fast::Link(link)) => unread_on(link, inbound.fast_read),
            (_, Fast::Leftover(leftover)) => leftover.clone(),
        }
    }

    /// For a relay: the bytes that come first, and the state in which TCP is to be read after them.
    pub fn take_leftover(&mut self) -> (Vec<u8>, Inbound, Leftover) {
        let (mut inbound, mut leftover) = (self.inbound, self.leftover());
        let mut first = vec![0; leftover.bytes.len()];
        let counts = inbound.receive(&mut Copied(&mut []), &mut leftover, &mut Sink::from_slice(&mut first));
        first.truncate(counts.map_or(0, |[_, fast]| fast));
        (first, inbound, leftover)
    }

    /// Fills `sink` without taking anything. `copy_tcp` gives the bytes that TCP has received.
    pub fn peek(&mut self, sink: &mut Sink, copy_tcp: impl FnOnce() -> Vec<u8>) -> usize {
        let (mut inbound, mut leftover, before) = (self.inbound, Fast::<L>::Copied(self.leftover()), sink.done());
        let _ = inbound.receive(&mut Copied(&mut copy_tcp()), &mut leftover, sink);
        sink.done() - before
    }

    /// Takes at least one byte of a source that has some, and tells whether RDMA took them.
    pub fn send(&mut self, tcp: &mut impl Tcp, source: &mut Source) -> Result<bool> {
        if let Some((offset, _)) = self.linked.as_ref().and_then(|linked| linked.handshake.agreement()) {
            // At the offset itself, the proof is waiting for room.
            let room = Some(offset - self.outbound.position).filter(|&room| room != 0).ok_or(Errno::AGAIN)?;
            return self.outbound.write_plain(tcp, source, room).map(|_| false);
        }
        // The peer may have closed since its shutdown, and only its kernel answers with a reset. The header
        // goes first, or it could follow a reply that the peer has read and closed on.
        if self.is_promoted()
            && self.inbound.is_plain()
            && !std::mem::replace(&mut self.outbound.has_asked_if_closed, true)
        {
            self.exercise_tcp(tcp);
        }
        let (outbound, link) = self.output();
        outbound.send(tcp, link, source)
    }

    pub fn is_writable(&mut self, tcp: &mut impl Tcp) -> bool {
        let (outbound, link) = self.output();
        outbound.is_writable(tcp, link)
    }

    pub fn needs_overflow_quota(&self) -> bool {
        self.is_promoted() && self.outbound.needs_overflow_quota()
    }

    /// A writer has been held up for a while, so some of its bytes may go over TCP.
    pub fn grant_overflow_quota(&mut self) {
        self.outbound.grant_overflow_quota();
    }

    /// The link has delivered nothing for a while, so TCP serves until it does.
    pub fn bypass(&mut self, tcp: &mut impl Tcp) {
        self.exercise_tcp(tcp);
        self.outbound.is_stalled = self.is_promoted();
    }

    /// Gives the TCP connection some traffic. The next send returns to the link.
    pub fn exercise_tcp(&mut self, tcp: &mut impl Tcp) {
        if let (outbound, Some(link)) = self.output() {
            outbound.come_back(tcp, link);
        }
    }

    /// For a TCP connection that can send no more. The kernel has the right error for each write.
    pub fn send_plainly(&mut self) {
        self.outbound.forget();
    }

    /// Comes before a shutdown for writing. The other direction keeps a proven link.
    pub fn finish_sending(&mut self, tcp: &mut impl Tcp) {
        self.spare_closed_peer(tcp);
        match self.output() {
            (outbound, Some(link)) => outbound.finish(tcp, link, FrameHeader::End),
            _ => self.leave(tcp),
        }
    }

    /// Ends the link. Afterwards all bytes sent are the kernel's, and all received are in the leftover.
    pub fn leave(&mut self, tcp: &mut impl Tcp) {
        self.surrender(tcp);
    }

    /// Writes no more headers to a peer that has closed. TCP may tell of that sooner than the link does.
    fn spare_closed_peer(&mut self, tcp: &mut impl Tcp) -> bool {
        let Some(Linked { link, handshake }) = &mut self.linked else { return false };
        let mut is_ahead = || {
            if !matches!(tcp.peek(&mut [0]), Glimpse { len: 1, has_ended: true }) {
                return false;
            }
            let mut unread = vec![0; LOOK_AHEAD];
            let len = tcp.peek(&mut unread).len;
            unread[..len].ends_with(&FrameHeader::Closed.encode(&handshake.secrets.key))
        };
        let has_closed = link.health().is_peer_closed || self.inbound.has_peer_closed() || is_ahead();
        if has_closed {
            self.outbound.forget();
        }
        has_closed
    }

    /// Stops the link. TCP gets the bytes in flight first, or a process that is stopped in between
    /// would withhold them.
    fn sever(&mut self, tcp: &mut impl Tcp) {
        if self.link().is_some_and(|link| link.health().is_up) && !self.spare_closed_peer(tcp) {
            self.exercise_tcp(tcp);
        }
        self.link().into_iter().for_each(Link::sever);
    }

    /// Like `leave`, but the caller ends the link, by telling the peer that the application has closed.
    pub fn close(&mut self, tcp: &mut impl Tcp) -> Option<L> {
        self.unlink(tcp, FrameHeader::Closed)
    }

    /// Like `leave`, but the caller frees the link.
    pub fn surrender(&mut self, tcp: &mut impl Tcp) -> Option<L> {
        self.sever(tcp);
        self.unlink(tcp, FrameHeader::End)
    }

    fn unlink(&mut self, tcp: &mut impl Tcp, last: FrameHeader) -> Option<L> {
        let has_peer_closed = self.spare_closed_peer(tcp);
        let Linked { mut link, mut handshake } = self.linked.take()?;
        let _ = handshake.listen(&mut link, None, self.outbound.position);
        self.requested_class = handshake.requested_class.or(self.requested_class);
        match handshake.agreement() {
            _ if has_peer_closed => {}
            Some((offset, key)) if offset == self.outbound.position && tcp.is_writable() => {
                self.outbound.begin(tcp, key, None);
            }
            _ => self.outbound.finish(tcp, &mut link, last),
        }
        if self.inbound.has_key(&handshake.secrets.key) {
            let start = self.inbound.fast_read;
            self.leftover = if handshake.is_proven { unread_on(&mut link, start) } else { Leftover::default() };
        }
        Some(link)
    }
}
