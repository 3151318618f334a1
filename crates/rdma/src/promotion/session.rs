//! One end of a connection: both directions, and the link while there is one.

use super::handshake::{Failed, Handshake};
use super::inbound::{Available, FastInput, Inbound, Leftover, NextInput};
use super::outbound::Outbound;
use super::wire::FrameHeader;
use super::{Health, Link, Peeked, Tcp, TcpInput};
use sys::buffer::{Sink, Source};
use sys::memory::Span;
use sys::{Errno, Result};

/// How many unread TCP bytes are searched for the peer's `Closed` header. It covers a whole send ring that `Back` has
/// repeated, and as much again.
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
    /// A copy of the unread bytes, for a peek. Unlike with `Leftover`, running out does not mean that bytes are lost.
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
    fn peek(&mut self, bytes: &mut [u8]) -> Peeked {
        Peeked { len: Sink::from_slice(bytes).copy_from(Span::from_slice(self.0)), has_ended: false }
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

    /// Advances the handshake, and ends the link if it is down or the peer has closed. Call it before any other method.
    pub fn refresh(&mut self, tcp: &mut impl Tcp) {
        let Some(linked) = &mut self.linked else { return };
        let is_over = !linked.link.health().is_up || self.inbound.has_peer_closed();
        if is_over || (!linked.handshake.is_complete() && self.advance_handshake(tcp).is_err()) {
            self.leave(tcp);
        }
    }

    fn advance_handshake(&mut self, tcp: &mut impl Tcp) -> std::result::Result<(), Failed> {
        let Linked { link, handshake } = self.linked.as_mut().ok_or(Failed)?;
        handshake.handle_messages(link, Some(&mut self.inbound), self.outbound.position)?;
        self.next(tcp);
        let Linked { link, handshake } = self.linked.as_mut().ok_or(Failed)?;
        handshake.send_due(tcp, link, &self.inbound, &mut self.outbound)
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
        // Bytes on TCP after the peer's last header mean that it has dropped the link, although we got no disconnect
        // event. Drop our end too.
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

    /// For a relay: returns the RDMA bytes that the application must get before anything on TCP, and the state with
    /// which the relay reads on after them.
    pub fn take_leftover(&mut self) -> (Vec<u8>, Inbound, Leftover) {
        let (mut inbound, mut leftover) = (self.inbound, self.leftover());
        let mut first = vec![0; leftover.bytes.len()];
        let counts = inbound.receive(&mut Copied(&mut []), &mut leftover, &mut Sink::from_slice(&mut first));
        first.truncate(counts.map_or(0, |[_, fast]| fast));
        (first, inbound, leftover)
    }

    /// `MSG_PEEK`: fills `sink` and consumes nothing. `copy_tcp` must return a copy of the unread bytes on TCP.
    pub fn peek(&mut self, sink: &mut Sink, copy_tcp: impl FnOnce() -> Vec<u8>) -> usize {
        let (mut inbound, mut leftover, before) = (self.inbound, Fast::<L>::Copied(self.leftover()), sink.done());
        let _ = inbound.receive(&mut Copied(&mut copy_tcp()), &mut leftover, sink);
        sink.done() - before
    }

    /// Sends at least one byte of `source`, which must not be empty, or fails. Returns true if the bytes went over
    /// RDMA.
    pub fn send(&mut self, tcp: &mut impl Tcp, source: &mut Source) -> Result<bool> {
        if let Some((offset, _)) = self.linked.as_ref().and_then(|linked| linked.handshake.agreement()) {
            // The application may write only up to the agreed offset. There it must wait until our proof is written.
            let room = Some(offset - self.outbound.position).filter(|&room| room != 0).ok_or(Errno::AGAIN)?;
            return self.outbound.write_plain(tcp, source, room).map(|_| false);
        }
        // The peer has shut down, and may have closed since. Only a write to TCP finds that out, by the reset that
        // answers it, so write one header. It must precede the data: sent later, it could reach a peer that has read
        // the data and closed, and cause a reset that TCP would not.
        if self.is_promoted()
            && self.inbound.is_plain()
            && !std::mem::replace(&mut self.outbound.has_probed_for_close, true)
        {
            self.send_back_header(tcp);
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

    /// Lets some bytes go over TCP. Call it when a writer has waited a while for room on the link.
    pub fn grant_overflow_quota(&mut self) {
        self.outbound.grant_overflow_quota();
    }

    /// Sends over TCP until the link has delivered its bytes. Call it when the link has made no progress for a while.
    pub fn bypass(&mut self, tcp: &mut impl Tcp) {
        self.send_back_header(tcp);
        self.outbound.is_stalled = self.is_promoted();
    }

    /// Writes a `Back` header if we are sending on the link, so that TCP carries some traffic. The next send returns to
    /// the link.
    pub fn send_back_header(&mut self, tcp: &mut impl Tcp) {
        if let (outbound, Some(link)) = self.output() {
            outbound.return_to_tcp(tcp, link);
        }
    }

    /// Makes sends go straight to the socket. Call it when TCP can send no more, so that each write gets the kernel's
    /// own error.
    pub fn send_plainly(&mut self) {
        self.outbound.forget();
    }

    /// Call it before `shutdown(SHUT_WR)`. Sending returns to TCP, and a proven link stays up for receiving.
    pub fn finish_sending(&mut self, tcp: &mut impl Tcp) {
        self.stop_headers_if_peer_closed(tcp);
        match self.output() {
            (outbound, Some(link)) => outbound.finish(tcp, link, FrameHeader::End),
            _ => self.leave(tcp),
        }
    }

    /// Ends the link. Afterwards TCP has every byte that we sent and the link has not confirmed, and `leftover` has the
    /// unread bytes that the link delivered.
    pub fn leave(&mut self, tcp: &mut impl Tcp) {
        self.leave_and_take_link(tcp);
    }

    /// Returns whether the peer has closed, and if so stops our headers, which its kernel would answer with a reset. It
    /// also searches the unread TCP bytes for `Closed`, which can arrive before the link's disconnect message.
    fn stop_headers_if_peer_closed(&mut self, tcp: &mut impl Tcp) -> bool {
        let Some(Linked { link, handshake }) = &mut self.linked else { return false };
        let mut is_ahead = || {
            if !matches!(tcp.peek(&mut [0]), Peeked { len: 1, has_ended: true }) {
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

    /// Stops the link, after copying its undelivered bytes to TCP. In the other order, a process that is stopped
    /// between the two steps would keep bytes from the peer that `send` has already accepted.
    fn sever(&mut self, tcp: &mut impl Tcp) {
        if self.link().is_some_and(|link| link.health().is_up) && !self.stop_headers_if_peer_closed(tcp) {
            self.send_back_header(tcp);
        }
        self.link().into_iter().for_each(Link::sever);
    }

    /// Like `leave`, for the application's `close`. It returns the link still up, so that the caller can send the
    /// disconnect message.
    pub fn close(&mut self, tcp: &mut impl Tcp) -> Option<L> {
        self.unlink(tcp, FrameHeader::Closed)
    }

    /// Like `leave`, but returns the severed link, so that the caller decides when to free it.
    pub fn leave_and_take_link(&mut self, tcp: &mut impl Tcp) -> Option<L> {
        self.sever(tcp);
        self.unlink(tcp, FrameHeader::End)
    }

    fn unlink(&mut self, tcp: &mut impl Tcp, last: FrameHeader) -> Option<L> {
        let has_peer_closed = self.stop_headers_if_peer_closed(tcp);
        let Linked { mut link, mut handshake } = self.linked.take()?;
        let _ = handshake.handle_messages(&mut link, None, self.outbound.position);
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
