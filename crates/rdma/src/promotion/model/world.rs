//! Two ends, and every step that either application, either channel or a timer can take.

use crate::promotion::channels::{ModelSocket, Packet, Queue};
use crate::promotion::wire::{KEY_SIZE, Note};
use crate::promotion::{Handshake, NextInput, Role, Secrets, Sending, Session, Tcp, TcpInput};
use sys::Errno;
use sys::buffer::{Sink, Source};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Send,
    Receive,
    /// The service thread takes notes, answers a recall, and finishes what a call has begun.
    Tick,
    TcpArrives,
    RdmaArrives,
    RdmaAcknowledged,
    /// The end learns that the peer's link is gone.
    HearsOfLoss,
    WindowOpens,
    TcpDrains,

    /// The timer that sends one message through the firewall.
    Recall,
    /// The timer of a reader that stands still.
    Request,
    OfferTimesOut,
    /// Recalled bytes are late, so the reader takes its own copy.
    StopsWaiting,
    /// The end gives up waiting for its peer, which is stopped or cut off.
    FindsPeerSilent,
    LinkFails,
    WindowShuts,
    TcpFills,
    /// A fork.
    Leave,
    /// A new link, once both ends are without one.
    Relink,
    /// A program without the library takes the socket over.
    Exec,
    /// From now on the application reads past our hooks, and nobody tells us.
    ReadsUnseen,
    /// The application sends its last byte past our hooks.
    WritesUnseen,
    Shutdown,
    Close,
    Killed,
    /// Between the write of a recall and the `End` that follows it.
    KilledInRecall,
    TcpResets,
}

use Step::*;

/// The steps that happen sooner or later in any run. All others count as faults.
pub const INEVITABLE: &[Step] =
    &[Send, Receive, Tick, TcpArrives, RdmaArrives, RdmaAcknowledged, HearsOfLoss, WindowOpens, TcpDrains];

#[derive(Clone, Copy, Debug, Hash, PartialEq)]
enum Life {
    Open,
    /// Inside a call that waits for the peer.
    Shutting,
    Closing,
    Execing,
    Shut,
    Closed,
    Killed,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq)]
enum Reader {
    Hooks,
    Unannounced,
    /// After a hand-over.
    Announced,
}

#[derive(Clone, Debug, Hash)]
pub struct End {
    pub session: Session<Queue>,
    pub tcp: ModelSocket,
    life: Life,
    reader: Reader,
    /// The application sends up to this many bytes, one at a time.
    pub goal: u8,
    sent: u8,
    pub received: u8,
    /// It has been given a byte that was written past the hooks, in place of one that was lost with the link.
    /// A reset must follow.
    pub has_gap: bool,
    /// How its reading has ended.
    pub outcome: Option<Result<(), i32>>,
    /// It has given a run up without having heard how long that was.
    has_left_unanswered: bool,
    has_read_copy: bool,
}

#[derive(Clone, Debug, Hash)]
pub struct World {
    pub ends: [End; 2],
    links: u8,
    /// TCP was reset or a process killed, so a reader may get an error.
    is_damaged: bool,
    /// A link has failed, or was ended with a question unanswered.
    has_lost_link: bool,
    has_written_unseen: bool,
}

/// Byte number `index` that `side` sends. All differ, so a lost or repeated byte shows. The first equals the first byte
/// of the receiver's key, so that it looks like the start of a header.
fn byte(side: usize, index: u8) -> u8 {
    0x40 * (side as u8 + 1) + index
}

impl World {
    pub fn new() -> Self {
        let end = End {
            session: Session::new(),
            tcp: ModelSocket::default(),
            life: Life::Open,
            reader: Reader::Hooks,
            goal: 0,
            sent: 0,
            received: 0,
            has_gap: false,
            outcome: None,
            has_left_unanswered: false,
            has_read_copy: false,
        };
        let (is_damaged, has_lost_link, has_written_unseen) = Default::default();
        let mut world = Self { ends: [end.clone(), end], links: 0, is_damaged, has_lost_link, has_written_unseen };
        world.link();
        world
    }

    pub fn secrets(link: u8, side: usize) -> Secrets {
        let mut random = [0xc0 + 2 * link + side as u8; _];
        random[0] = byte(1 - side, 0);
        Secrets::new(random, 7)
    }

    fn link(&mut self) {
        self.links += 1;
        for (side, role) in [Role::Dialler, Role::Listener].into_iter().enumerate() {
            let (end, handshake) = (&mut self.ends[side], Handshake::new(role, Self::secrets(self.links, side), 0));
            end.session = Session::linked(Queue::default(), handshake, [end.tcp.written, end.tcp.read]);
        }
    }

    /// Whether both applications have sent all their bytes, and received all of the peer's.
    pub fn is_settled(&self) -> bool {
        (0..2).all(|side| {
            let (end, peer) = (&self.ends[side], &self.ends[1 - side]);
            let has_sent =
                end.life == Life::Shut || (end.life == Life::Open && (end.sent == end.goal || end.tcp.is_reset));
            let has_received = end.outcome.is_some() || (peer.life == Life::Open && end.received == peer.sent);
            let has_received = if end.has_gap { end.tcp.is_reset } else { has_received };
            matches!(end.life, Life::Closed | Life::Killed) || (has_sent && has_received)
        })
    }

    /// Whether the end may depend on its timer, as nobody has told us how it reads.
    pub fn needs_timer(&self, side: usize) -> bool {
        self.ends[side].reader == Reader::Unannounced || self.has_written_unseen || self.is_damaged
    }

    /// `None` if the step is not possible now, and has changed nothing.
    pub fn step(&mut self, side: usize, step: Step) -> Option<()> {
        let [first, second] = &mut self.ends;
        let (end, peer) = if side == 0 { (first, second) } else { (second, first) };
        let require = |condition: bool| condition.then_some(());
        if ![TcpArrives, TcpDrains].contains(&step) {
            require(!matches!(end.life, Life::Closed | Life::Killed))?;
        }
        let (is_open, is_in_call) = (end.life == Life::Open, ![Life::Open, Life::Shut].contains(&end.life));
        require(match step {
            Send => is_open && end.sent < end.goal && !end.tcp.is_reset,
            WritesUnseen => is_open && end.sent + 1 == end.goal && end.session.is_promoted(),
            Receive => !is_in_call && end.outcome.is_none() && !end.has_gap,
            Recall => end.session.sending() == Sending::OnLink,
            OfferTimesOut => end.session.sending() == Sending::Offered,
            Request => end.session.inbound.is_open(),
            StopsWaiting => end.session.inbound.awaits_replay(),
            Leave | FindsPeerSilent | KilledInRecall => end.session.has_link(),
            Shutdown | Exec => is_open && end.reader == Reader::Hooks,
            ReadsUnseen => end.reader == Reader::Hooks,
            Close => !is_in_call,
            // Where these would change nothing, saying so spares the search a digest.
            TcpDrains => end.tcp.is_full,
            TcpArrives => !end.tcp.flight.is_empty() || (!is_open && !peer.tcp.has_fin),
            WindowOpens => end.session.link()?.is_shut,
            RdmaAcknowledged => end.session.link()?.awaits_acknowledgement,
            HearsOfLoss => !end.session.link()?.is_down,
            _ => true,
        })?;
        let is_unseen_read = step == Receive && end.reader != Reader::Hooks;
        let shown = end.shown();
        if [Send, Receive, Tick, Recall, Request, Leave, Exec, Shutdown, Close].contains(&step) && !is_unseen_read {
            end.session.refresh(&mut end.tcp);
        }
        match step {
            Send => {
                let outcome = end.session.send(&mut end.tcp, &mut Source::from_slice(&[byte(side, end.sent)]), true);
                end.sent += u8::from(outcome.is_ok());
            }
            WritesUnseen => {
                end.tcp.write_whole(&[byte(side, end.sent)]);
                (end.sent, self.has_written_unseen) = (end.sent + 1, true);
            }
            Receive => {
                let may_have_gap = self.has_written_unseen && self.has_lost_link;
                let may_fail = self.is_damaged || may_have_gap || (self.has_lost_link && end.received == peer.sent);
                end.receive(side, peer, may_fail, self.has_lost_link, may_have_gap);
            }
            Tick => end.tick(peer),
            TcpArrives if end.tcp.flight.is_empty() => {
                peer.tcp.has_fin |= matches!(end.life, Life::Shut | Life::Closed | Life::Killed);
            }
            TcpArrives => {
                let segment = end.tcp.flight.remove(0);
                let is_provoked = peer.life == Life::Closed && peer.received == end.sent;
                assert!(!is_provoked || self.is_damaged, "a socket was closed in order, and we have had it reset");
                peer.tcp.has_aborted |= matches!(peer.life, Life::Closed | Life::Killed);
                peer.tcp.received.extend(segment);
            }
            RdmaArrives => {
                let is_leaving = end.session.is_leaving();
                let (from, to) = (end.session.link()?, peer.session.link()?);
                require(!from.is_down && !to.is_down && !from.flight.is_empty())?;
                // Only an end that is leaving cares, and skipping the step for the others saves states.
                from.awaits_acknowledgement |= deliver(from.flight.remove(0), to) && is_leaving;
            }
            RdmaAcknowledged => end.session.link().filter(|link| !link.is_down)?.awaits_acknowledgement = false,
            HearsOfLoss => {
                require(peer.session.link().is_none_or(|link| link.is_down))?;
                end.session.link()?.is_down = true;
            }
            Recall => end.session.recall(&mut end.tcp, false),
            Request => end.session.request_recall(),
            OfferTimesOut => end.session.give_up_offer(),
            StopsWaiting => {
                end.session.inbound.stop_waiting_for_replay();
                end.has_read_copy = true;
            }
            FindsPeerSilent => {
                end.has_left_unanswered = end.session.is_leaving();
                end.session.unlink(&mut end.tcp);
                self.has_lost_link = true;
            }
            LinkFails => (end.session.link()?.is_down, self.has_lost_link) = (true, true),
            WindowShuts => end.session.is_promoted().then(|| end.session.link())??.is_shut = true,
            WindowOpens => end.session.link()?.is_shut = false,
            TcpFills => end.tcp.is_full = true,
            TcpDrains => end.tcp.is_full = false,
            Leave | Exec | Close => {
                end.session.begin_leaving(&mut end.tcp);
                end.life = [(Exec, Life::Execing), (Close, Life::Closing)]
                    .iter()
                    .find(|it| it.0 == step)
                    .map_or(end.life, |it| it.1);
            }
            Relink => {
                let is_free =
                    |end: &End| end.life == Life::Open && end.reader == Reader::Hooks && end.session.is_plain();
                require(side == 0 && is_free(end) && is_free(peer))?;
                self.link();
                return Some(());
            }
            ReadsUnseen => end.reader = Reader::Unannounced,
            Shutdown => {
                end.session.recall(&mut end.tcp, true);
                end.life = Life::Shutting;
            }
            Killed | KilledInRecall => {
                if step == KilledInRecall {
                    end.session.refresh(&mut end.tcp);
                }
                (end.session, end.life, self.is_damaged) = (Session::new(), Life::Killed, true);
            }
            TcpResets => end.tcp.has_aborted = true,
        }
        if end.tcp.has_aborted || peer.tcp.has_aborted {
            let has_cause = step == TcpResets || self.is_damaged || (self.has_written_unseen && self.has_lost_link);
            let has_closed = [end.life, peer.life].contains(&Life::Closed);
            assert!(has_cause || has_closed, "we have reset a connection that TCP would have kept");
            for end in [&mut *end, &mut *peer] {
                (end.tcp.is_reset, end.tcp.flight, self.is_damaged) = (true, Vec::new(), true);
            }
        }
        let has_back_header =
            end.tcp.flight.iter().any(|segment| segment.len() > KEY_SIZE && segment[segment.len() - 16] == 2);
        assert!(!has_back_header || self.has_lost_link || self.is_damaged, "a header although the link was sound");
        assert!(end.shown() >= shown || self.is_damaged, "input that a wait could report has been hidden again");
        end.session.take_news();
        Some(())
    }
}

/// Returns whether the packet was a note.
fn deliver(packet: Packet, to: &mut Queue) -> bool {
    match &packet {
        Packet::Bytes(bytes) => to.ring.extend(bytes),
        Packet::Note(note) => to.notes.push(Note::encode(*note)),
    }
    matches!(packet, Packet::Note(_))
}

impl End {
    /// How many bytes the application has read or could learn of by `FIONREAD`, and one more for the end of the stream.
    fn shown(&self) -> usize {
        if self.reader != Reader::Hooks || !matches!(self.life, Life::Open | Life::Shutting | Life::Shut) {
            return usize::MAX;
        }
        let (mut session, mut tcp) = (self.session.clone(), self.tcp.clone());
        let has_ended = tcp.peek(&mut []).has_ended;
        let is_kernel_next = session.next(&mut tcp) == NextInput::Tcp;
        let unread = session.peek(&mut Sink::discarding(usize::MAX), &mut tcp.received, has_ended);
        usize::from(self.received) + unread + usize::from(is_kernel_next && has_ended)
    }

    fn tick(&mut self, peer: &Self) {
        self.session.answer_now();
        let next = self.session.next(&mut self.tcp);
        if self.session.is_leaving() && self.session.can_unlink() {
            self.session.unlink(&mut self.tcp);
            return;
        }
        // The wait for a header has a limit, which is assumed to outlast the peer's recall and TCP's delay.
        let may_header_come = peer.session.has_link() || !peer.tcp.flight.is_empty();
        let awaits_header = self.session.inbound.may_meet_foreign_bytes() && may_header_come;
        let is_settled = !self.session.has_link() && !awaits_header;
        match self.life {
            Life::Shutting if self.session.is_output_safe() => (self.life, self.tcp.is_shut) = (Life::Shut, true),
            Life::Closing if is_settled => {
                self.tcp.has_aborted |= matches!(next, NextInput::Link(_) | NextInput::Recalled(_));
                self.life = Life::Closed;
            }
            Life::Execing if is_settled => {
                self.life = Life::Open;
                let has_ended = self.tcp.peek(&mut []).has_ended;
                let is_stranded = next == NextInput::Reset || (has_ended && matches!(next, NextInput::Link(_)));
                // Otherwise a stand-in gives the new program what the hooks would have read, or the connection is reset.
                if !is_stranded && !self.session.inbound.is_sure_to_go_wrong() {
                    (self.reader, self.session) = (Reader::Announced, Session::new());
                }
            }
            _ => {}
        }
    }

    /// The invariant: the peer's bytes in order, an end of file only after all, or else an error. See `has_gap` for
    /// the one exception.
    fn receive(&mut self, side: usize, peer: &Self, may_fail: bool, has_lost_link: bool, may_have_gap: bool) {
        let (mut bytes, mut peeked, expected) =
            ([0; 2], [0; 2], [0, 1].map(|ahead| byte(1 - side, self.received + ahead)));
        let mut sink = Sink::from_slice(&mut bytes);
        let outcome = if self.reader == Reader::Hooks {
            self.session.next(&mut self.tcp);
            let (mut unread, has_ended) = (self.tcp.received.clone(), self.tcp.peek(&mut []).has_ended);
            let count = self.session.peek(&mut Sink::from_slice(&mut peeked), &mut unread, has_ended);
            // What the manual admits: the reader cannot always tell, and the writer's reset comes behind such a byte.
            let wrong = peeked[..count].iter().zip(expected).find(|(got, expected)| **got != *expected);
            self.has_gap = may_have_gap && wrong.is_some_and(|(got, _)| *got == byte(1 - side, peer.goal - 1));
            if self.has_gap {
                return;
            }
            assert_eq!(peeked[..count], expected[..count], "a peek showed wrong bytes");
            self.session.receive(&mut self.tcp, &mut sink).map(|[on_tcp, on_link]| on_tcp + on_link)
        } else {
            // What the manual admits: it can meet a proof, a `Back` header, or the bytes behind one that is overdue.
            let may_meet_header = !self.session.is_promoted() && self.session.inbound.may_meet_foreign_bytes();
            let is_excused = has_lost_link || self.has_read_copy || may_meet_header || peer.life == Life::Killed;
            if self.reader == Reader::Unannounced && is_excused {
                self.outcome = Some(Ok(()));
                return;
            }
            self.tcp.read(&mut sink)
        };
        match outcome {
            Err(Errno::AGAIN) => {}
            Ok(count @ 1..) => {
                assert_eq!(bytes[..count], expected[..count], "wrong bytes");
                self.received += count as u8;
                assert!(self.received <= peer.sent, "bytes that nobody sent");
            }
            Ok(_) => {
                // A reader that has left before the end of a run takes a writer's death for one before its last writes.
                let may_be_short =
                    peer.life == Life::Killed && (self.reader != Reader::Hooks || self.has_left_unanswered);
                assert!(self.received == peer.sent || may_be_short, "a truncated stream looks complete");
                self.outcome = Some(Ok(()));
            }
            Err(error) => {
                assert!(may_fail, "{error} on a connection that TCP would have kept");
                self.outcome = Some(Err(error.raw_os_error()));
            }
        }
    }
}
