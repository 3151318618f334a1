//! The receiving direction: whether the application's next bytes are the link's or the kernel's.
//!
//! `Inbound` allocates nothing and holds no payload. A peek can therefore run on a copy of it, and the processes that
//! hold a socket after a fork can share it.

use super::input::{RunInput, at_most};
use super::wire::{KEY_SIZE, Key, ProofToken, SIZE, StreamHeader};
use super::{Link, Peeked, TcpInput};
use sys::buffer::Sink;
use sys::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A partial header that matches this many bytes of the key is taken for a header. A shorter match may be the
/// application's bytes.
const MIN_KEY_PREFIX: usize = 4;
const UNKNOWN: u64 = u64::MAX;

// The phases. They are no `enum`, because any bytes in shared memory must be a valid `Inbound`.

/// The kernel has the whole stream, and nothing else.
const PLAIN: u8 = 0;
/// The kernel's next bytes may be the peer's proof.
const PROVING: u8 = 1;
/// A run is on the link, and whatever the kernel has comes after it.
const OPEN: u8 = 2;
/// We have answered a recall. The writer has yet to say whether it repeats the rest on TCP.
const ANSWERED: u8 = 3;
/// The link has ended in one of those two phases, so the kernel's next bytes may be a `Back` header.
const UNLINKED: u8 = 4;
/// The kernel's bytes from `start` on are the run's from `replay_from` on, but they have not all arrived.
const REPLAY: u8 = 5;
/// TCP has ended, and we cannot tell that the run was whole.
const CUT: u8 = 6;
/// Bytes are missing, or the peer has broken the protocol.
const BROKEN: u8 = 7;

/// Where the application's next bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextInput {
    /// In the kernel, whose own result the application gets.
    Tcp,
    /// On the link, where this many have arrived.
    Link(u64),
    /// On their way through TCP after a recall. The application may have been told of this many, so they count as readable.
    Recalled(u64),
    Wait,
    Reset,
}

/// What the kernel has at the place where a header may be.
enum Front {
    Header(Option<StreamHeader>),
    Payload,
    Nothing { has_ended: bool },
}

#[derive(Clone, Copy, Debug, Default, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Inbound {
    /// Bytes read from TCP, including headers.
    position: u64,
    /// The TCP offset at which the run began, or just behind its `Back` header.
    start: u64,
    /// The bytes of the run that the application has had. This and the next three are offsets in the run.
    consumed: u64,
    /// What we have answered, or what the writer has said. `UNKNOWN` before both.
    replay_from: u64,
    /// The run's length, or `UNKNOWN`.
    length: u64,
    /// What had arrived when we answered.
    promised: u64,
    key: Key,
    token: ProofToken,
    phase: u8,
    has_token: u8,
    /// Recalled bytes are late, so the application gets them from our copy, and we drop them from TCP when they come.
    reads_copy: u8,
    /// Code outside our hooks may read next, and would get such bytes a second time.
    is_handed_over: u8,
    has_unseen_reader: u8,
    /// A request of ours had failed or was unacknowledged when the link ended, so the writer's bytes may be lost too.
    is_link_cut: u8,
    padding: [u8; 3],
}

/// What the peer's notes, and ours, change.
impl Inbound {
    pub(super) fn new(key: Key, position: u64) -> Self {
        Self { key, position, ..Self::default() }
    }

    pub(super) fn token(&self) -> Option<ProofToken> {
        (self.has_token != 0).then_some(self.token)
    }

    /// The first offer is for the proof, and each later one for a run.
    pub(super) fn accept(&mut self) {
        self.phase = if self.has_token == 0 { PROVING } else { OPEN };
        (self.start, self.consumed, self.promised) = (self.position, 0, 0);
        (self.replay_from, self.length, self.reads_copy) = (UNKNOWN, UNKNOWN, 0);
    }

    /// Leaves the rest of the run to TCP. Returns where that begins.
    pub(super) fn answer(&mut self, available: u64) -> u64 {
        if self.phase == OPEN {
            self.promised = self.consumed + available;
            (self.phase, self.replay_from) = (ANSWERED, self.consumed);
        }
        self.replay_from
    }

    pub(super) fn learn_length(&mut self, length: u64) {
        if self.needs_link() {
            self.length = length;
        }
    }

    /// Follows `End`, or `Keep` if the writer repeats nothing.
    pub(super) fn end_run(&mut self, length: u64, is_repeated: bool) {
        match self.phase {
            PROVING => self.phase = PLAIN,
            ANSWERED if is_repeated => self.begin_replay(self.replay_from, length),
            OPEN | ANSWERED => self.begin_replay(length, length),
            _ => {}
        }
    }

    fn begin_replay(&mut self, from: u64, length: u64) {
        let is_possible = from.max(self.consumed) <= length && length != UNKNOWN;
        (self.phase, self.replay_from, self.length) = (if is_possible { REPLAY } else { BROKEN }, from, length);
    }

    /// `has_left` says that the peer's device has acknowledged our `Leave`. The peer then writes no `Back` header.
    pub(super) fn lose_link(&mut self, available: u64, has_left: bool, is_cut: bool) {
        self.is_link_cut = is_cut.into();
        match self.phase {
            ANSWERED if has_left => self.begin_replay(self.replay_from, self.length_or_arrived(available)),
            OPEN | ANSWERED => self.phase = UNLINKED,
            _ => {}
        }
    }

    fn length_or_arrived(&self, available: u64) -> u64 {
        if self.length == UNKNOWN { self.consumed + available } else { self.length }
    }

    /// Takes the position from the kernel, since code outside our hooks may have read.
    pub fn recount(&mut self, tcp: &mut impl TcpInput) {
        let position = tcp.position(self.position);
        self.has_unseen_reader |= u8::from(std::mem::replace(&mut self.position, position) != position);
    }
}

/// For the socket layer.
impl Inbound {
    /// Whether all remaining bytes are in the kernel's hands, with no header or duplicate among them.
    pub fn is_plain(&self) -> bool {
        self.phase == PLAIN
    }

    /// Whether a run is on the link that we have not given up.
    pub fn is_open(&self) -> bool {
        self.phase == OPEN
    }

    /// Whether the kernel's bytes must wait until the writer has ended the run.
    pub fn needs_link(&self) -> bool {
        matches!(self.phase, OPEN | ANSWERED)
    }

    /// Whether the peer may yet write a proof.
    pub(super) fn expects_proof(&self) -> bool {
        self.phase == PROVING
    }

    /// Whether a reader of the kernel socket could meet a header, or bytes that the application has had already.
    pub fn may_meet_foreign_bytes(&self) -> bool {
        match self.phase {
            REPLAY => self.replayed() < self.consumed,
            phase => phase == PROVING || phase == UNLINKED,
        }
    }

    /// Whether such a reader would meet those for certain, or miss bytes that only we have.
    pub fn is_sure_to_go_wrong(&self) -> bool {
        match self.phase {
            UNLINKED if self.replay_from == UNKNOWN => self.promised != 0,
            UNLINKED => self.consumed != self.replay_from,
            REPLAY => self.consumed < self.replay_from || self.replayed() < self.consumed,
            _ => false,
        }
    }

    /// Whether the peer has given the link up, although that still seems to be there.
    pub fn is_header_next(&self, tcp: &mut impl TcpInput) -> bool {
        let mut key = [0; KEY_SIZE];
        tcp.peek(&mut key).len == KEY_SIZE && key == self.key
    }

    /// Whether we have answered a recall, and nothing has been read from the kernel since.
    pub fn awaits_replay(&self) -> bool {
        matches!(self.phase, ANSWERED | UNLINKED | REPLAY) && self.position == self.start
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// Changes whenever the application reads, and with each run.
    pub fn progress(&self) -> (u64, u64) {
        (self.start, self.consumed)
    }

    pub fn has_unseen_reader(&self) -> bool {
        self.has_unseen_reader != 0
    }

    /// For recalled bytes that are late, because the writer is stopped or TCP has lost them.
    pub fn stop_waiting_for_replay(&mut self) {
        if self.is_handed_over == 0 { self.reads_copy = 1 } else { self.promised = 0 }
    }

    pub fn note_handed_over(&mut self) {
        (self.is_handed_over, self.reads_copy) = (1, 0);
    }

    /// Makes the next read report a reset, unless the stream is plain. Call it when the counts may be wrong: a
    /// process that shares them was killed in the middle of a read, or they could not be shared across a fork.
    pub fn mark_broken(&mut self) {
        if !self.is_plain() {
            self.phase = BROKEN;
        }
    }

    /// Returns the error for `NextInput::Reset`, and makes the stream plain. The application so gets the error only
    /// once, as from the kernel.
    pub fn take_reset(&mut self, tcp: &mut impl TcpInput) -> Errno {
        if std::mem::replace(&mut self.phase, PLAIN) == BROKEN {
            tcp.abort();
        }
        tcp.take_error().filter(|&error| error != Errno::PIPE).unwrap_or(Errno::CONNRESET)
    }
}

/// Reading.
impl Inbound {
    pub(super) fn consumed(&self) -> u64 {
        self.consumed
    }

    /// The offset in the run of the kernel's next byte.
    fn replayed(&self) -> u64 {
        self.replay_from.saturating_add(self.position.saturating_sub(self.start))
    }

    /// Consumes a header and duplicates, and returns where the application's next bytes are.
    pub(super) fn advance(&mut self, tcp: &mut impl TcpInput, run: &mut RunInput<impl Link>) -> NextInput {
        loop {
            let next = match self.phase {
                PLAIN => Some(NextInput::Tcp),
                PROVING => self.look_for_proof(tcp, run.is_linked()),
                OPEN | ANSWERED => Some(self.without_kernel(run)),
                UNLINKED => self.look_for_back(tcp, run),
                REPLAY => self.follow_replay(tcp, run),
                _ => Some(NextInput::Reset),
            };
            if let Some(next) = next {
                return next;
            }
        }
    }

    /// The answer while the kernel has nothing for the application.
    fn without_kernel(&self, run: &mut RunInput<impl Link>) -> NextInput {
        let may_read_run = self.replay_from == UNKNOWN || self.reads_copy != 0;
        match run.available(self.consumed) {
            0 => NextInput::Wait,
            available if may_read_run => NextInput::Link(available),
            available if self.consumed < self.replay_from => {
                NextInput::Link(available.min(self.replay_from - self.consumed))
            }
            _ if self.consumed < self.promised => NextInput::Recalled(self.promised - self.consumed),
            _ => NextInput::Wait,
        }
    }

    /// The same once TCP has ended. A writer that was killed has not repeated the rest.
    fn after_kernel(&mut self, run: &mut RunInput<impl Link>) -> Option<NextInput> {
        match run.available(self.consumed) {
            _ if self.consumed >= self.length => self.phase = PLAIN,
            0 if run.is_linked() => return Some(NextInput::Wait),
            0 => self.phase = CUT,
            available => return Some(NextInput::Link(available)),
        }
        None
    }

    /// Takes a header if one is next.
    fn look_at_front(&mut self, tcp: &mut impl TcpInput, is_linked: bool) -> Front {
        let mut bytes = [0; SIZE];
        let Peeked { len, has_ended } = tcp.peek(&mut bytes);
        match len {
            _ if bytes[..len.min(KEY_SIZE)] != self.key[..len.min(KEY_SIZE)] => Front::Payload,
            SIZE => {
                self.position += SIZE as u64;
                Front::Header(
                    StreamHeader::decode(&bytes).filter(|_| tcp.read(&mut Sink::discarding(SIZE)) == Ok(SIZE)),
                )
            }
            // No note will settle it, and the peer may be waiting for a reply to these. A header starts a segment.
            1..MIN_KEY_PREFIX if has_ended || !is_linked => Front::Payload,
            1.. if has_ended => Front::Header(None),
            _ => Front::Nothing { has_ended },
        }
    }

    /// These three return `None` after they have changed the phase.
    fn look_for_proof(&mut self, tcp: &mut impl TcpInput, is_linked: bool) -> Option<NextInput> {
        self.phase = match self.look_at_front(tcp, is_linked) {
            Front::Header(Some(StreamHeader::Proof(token))) => {
                (self.token, self.has_token) = (token, 1);
                PLAIN
            }
            Front::Header(_) => BROKEN,
            Front::Payload | Front::Nothing { has_ended: true } => PLAIN,
            Front::Nothing { has_ended: false } => return Some(NextInput::Wait),
        };
        None
    }

    fn look_for_back(&mut self, tcp: &mut impl TcpInput, run: &mut RunInput<impl Link>) -> Option<NextInput> {
        self.recount(tcp);
        let available = run.available(self.consumed);
        if self.replay_from == UNKNOWN {
            self.promised = self.consumed + available;
        }
        let is_at_start = self.position == self.start;
        // The writer repeats a run that we have not answered behind a header, unless something was written past its hooks.
        let is_length_unknown = self.replay_from == UNKNOWN && self.promised != 0 && self.promised != self.length;
        // A sound link has brought what a stopped or killed writer had sent, and TCP's later bytes must not be dropped then.
        let may_lack_bytes = is_length_unknown && self.is_link_cut != 0;
        match if is_at_start { self.look_at_front(tcp, false) } else { Front::Payload } {
            Front::Header(Some(StreamHeader::Back { from, len })) => {
                self.start = self.position;
                self.begin_replay(from, from.saturating_add(len.into()));
            }
            Front::Header(_) => self.phase = BROKEN,
            Front::Payload if is_at_start && may_lack_bytes => match available {
                0 => self.phase = BROKEN,
                _ => return Some(NextInput::Link(available)),
            },
            // If we have not answered, the writer had nothing to repeat, or could not.
            Front::Payload => {
                let length = self.length_or_arrived(available);
                self.begin_replay(self.replay_from.min(length), length);
            }
            Front::Nothing { has_ended: true } => return self.after_kernel(run),
            Front::Nothing { has_ended: false } => return Some(self.without_kernel(run)),
        }
        None
    }

    fn follow_replay(&mut self, tcp: &mut impl TcpInput, run: &mut RunInput<impl Link>) -> Option<NextInput> {
        // The link has carried more than the writer has admitted.
        if self.consumed > self.length {
            self.phase = BROKEN;
            return None;
        }
        if self.consumed < self.replay_from {
            return match self.without_kernel(run) {
                NextInput::Link(count) => Some(NextInput::Link(count.min(self.replay_from - self.consumed))),
                _ if run.is_linked() => Some(NextInput::Wait),
                _ => {
                    self.phase = BROKEN;
                    None
                }
            };
        }
        // The end of the stream is asked for first. Otherwise bytes that arrive in between would seem to be missing.
        let has_ended = tcp.peek(&mut []).has_ended;
        self.recount(tcp);
        let mut unread = tcp.unread();
        let duplicates = self.consumed.saturating_sub(self.replayed()).min(unread);
        if duplicates != 0 {
            let dropped = tcp.read(&mut Sink::discarding(at_most(duplicates))).unwrap_or(0) as u64;
            (self.position, unread) = (self.position + dropped, unread - duplicates);
        }
        self.consumed = self.consumed.max(self.replayed()).min(self.length);
        let is_in_step = self.replayed() >= self.consumed;
        if is_in_step && self.replayed().saturating_add(unread) >= self.length {
            (self.phase, self.consumed) = (PLAIN, self.length);
            None
        } else if is_in_step && unread != 0 {
            Some(NextInput::Tcp)
        } else if has_ended {
            self.after_kernel(run)
        } else {
            Some(self.without_kernel(run))
        }
    }

    /// Like a non-blocking `recv`. Returns how many bytes came from TCP and how many from the link. With `is_peek`, the
    /// caller works on copies, and so may take recalled bytes from the link's.
    pub(super) fn receive(
        &mut self,
        tcp: &mut impl TcpInput,
        run: &mut RunInput<impl Link>,
        sink: &mut Sink,
        is_peek: bool,
    ) -> Result<[usize; 2]> {
        let mut counts = [0; 2];
        while sink.remaining() != 0 {
            let has_some = counts != [0; 2];
            match self.advance(tcp, run) {
                NextInput::Recalled(_) if !is_peek && has_some => break,
                NextInput::Recalled(_) if !is_peek => return Err(Errno::AGAIN),
                NextInput::Link(len) | NextInput::Recalled(len) => {
                    let count = sink.at_most(at_most(len), |sink| run.read(self.consumed, sink));
                    self.consumed += count as u64;
                    counts[1] += count;
                    // Do not look again. Bytes that arrive from now on wake an edge-triggered reader by themselves.
                    if self.phase == OPEN || count == 0 {
                        break;
                    }
                }
                // This call already has bytes to return, so it must not consume an error or pass the urgent mark. Leave
                // those to the next call.
                NextInput::Tcp if has_some && !tcp.has_more() => break,
                NextInput::Tcp => match tcp.read(sink) {
                    Ok(count @ 1..) => {
                        self.position += count as u64;
                        counts[0] += count;
                        if self.phase == PLAIN {
                            break;
                        }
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
}
