//! Two ends, and every step that either application, either channel or a timer can take.

use crate::promotion::channels::{ModelSocket, Queue};
use crate::promotion::wire::SIZE;
use crate::promotion::{Handshake, Role, Secrets, Session, TcpInput};
use sys::Errno;
use sys::buffer::{Sink, Source};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Send,
    Receive,
    Refresh,
    TcpArrives,
    RdmaArrives,
    RdmaAcknowledged,
    /// The end learns that the peer's link is gone.
    HearsOfLoss,
    /// A fork, a hand-over, or the handshake's deadline.
    Leave,
    /// A new link, once both ends are without one.
    Relink,
    LinkFails,
    /// The peer's ring fills up. A blocked writer then gets an overflow quota.
    WindowShuts,
    WindowOpens,
    Stalls,
    /// The timer that keeps firewalls from forgetting the TCP connection fires.
    Exercise,
    TcpFills,
    TcpDrains,
    OfferTimesOut,
    Shutdown,
    Close,
    Killed,
    TcpResets,
}

use Step::*;

/// The steps that happen sooner or later in any run. All others count as faults.
pub const INEVITABLE: &[Step] =
    &[Send, Receive, Refresh, TcpArrives, RdmaArrives, RdmaAcknowledged, HearsOfLoss, WindowOpens, TcpDrains];

#[derive(Clone, Copy, Debug, Hash, PartialEq)]
enum Life {
    Open,
    Shut,
    Closed,
    Killed,
}

#[derive(Clone, Debug, Hash)]
pub struct End {
    pub session: Session<Queue>,
    pub tcp: ModelSocket,
    life: Life,
    /// The application sends up to this many bytes, one at a time.
    pub goal: u8,
    sent: u8,
    received: u8,
    has_finished: bool,
    /// It has told the peer over RDMA that it has closed.
    has_announced_close: bool,
}

#[derive(Clone, Debug, Hash)]
pub struct World {
    pub ends: [End; 2],
    links: u8,
    pub has_used_rdma: bool,
    /// TCP was reset or a process killed, so a reader may get an error.
    is_damaged: bool,
}

/// Byte number `index` that `side` sends. All differ, so a lost or repeated byte shows. The first equals the first byte
/// of the receiver's key, so that it looks like the start of a header.
fn byte(side: usize, index: u8) -> u8 {
    0x40 * (side as u8 + 1) + index
}

impl World {
    pub fn new() -> Self {
        let (session, tcp) = (Session::new(), ModelSocket::default());
        let end = End {
            session,
            tcp,
            life: Life::Open,
            goal: 0,
            sent: 0,
            received: 0,
            has_finished: false,
            has_announced_close: false,
        };
        let mut world = Self { ends: [end.clone(), end], links: 0, has_used_rdma: false, is_damaged: false };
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
            end.session.attach(Queue::default(), handshake, [end.tcp.written, end.tcp.read]);
        }
    }

    /// Whether both applications have sent all their bytes, and received all of the peer's.
    pub fn is_settled(&self) -> bool {
        (0..2).all(|side| {
            let (end, peer) = (&self.ends[side], &self.ends[1 - side]);
            let has_sent = end.life != Life::Open || end.sent == end.goal || end.tcp.is_reset;
            let has_received = end.has_finished || (peer.life == Life::Open && end.received == peer.sent);
            matches!(end.life, Life::Closed | Life::Killed) || (has_sent && has_received)
        })
    }

    /// `None` if the step is not possible now, and has changed nothing.
    pub fn step(&mut self, side: usize, step: Step) -> Option<()> {
        let [first, second] = &mut self.ends;
        let (end, peer) = if side == 0 { (first, second) } else { (second, first) };
        let is_running = matches!(end.life, Life::Open | Life::Shut);
        let require = |condition: bool| condition.then_some(());
        if ![TcpArrives, TcpDrains].contains(&step) {
            require(is_running)?;
        }
        require(match step {
            Send => end.life == Life::Open && end.sent < end.goal && !end.tcp.is_reset,
            Receive => !end.has_finished,
            Leave => end.session.link().is_some(),
            Stalls | Exercise => end.session.sends_fast(),
            Shutdown => end.life == Life::Open,
            _ => true,
        })?;
        if peer.life == Life::Closed {
            // The peer has closed, so `Queue::sever` need not insist that TCP has a copy of the undelivered bytes.
            end.session.link().into_iter().for_each(|link| link.has_sole_copy = false);
        }
        if [Send, Receive, Refresh, Leave, Stalls, Exercise, Shutdown, Close].contains(&step) {
            end.session.refresh(&mut end.tcp);
        }
        match step {
            Refresh => {}
            Send => {
                let outcome = end.session.send(&mut end.tcp, &mut Source::from_slice(&[byte(side, end.sent)]));
                end.sent += u8::from(outcome.is_ok());
                self.has_used_rdma |= outcome == Ok(true);
                if outcome.is_err() && end.session.needs_overflow_quota() {
                    end.session.grant_overflow_quota();
                }
            }
            Receive => end.receive(side, peer, self.is_damaged),
            TcpArrives if end.tcp.flight.is_empty() => peer.tcp.has_fin |= end.life != Life::Open,
            TcpArrives => peer.tcp.received.extend(end.tcp.flight.remove(0)),
            RdmaArrives => {
                let (from, to) = (end.session.link()?, peer.session.link()?);
                require(!from.is_down && !to.is_down)?;
                if from.undelivered.get(from.arrived)?.is_empty() {
                    to.marks += 1;
                    from.undelivered.remove(from.arrived);
                    return Some(());
                }
                let message = &from.undelivered[from.arrived];
                to.ring.extend(message);
                // `Back` never repeats a handshake message, so count it as acknowledged at once, which saves states.
                if message.len() == SIZE { drop(from.undelivered.remove(0)) } else { from.arrived += 1 }
            }
            RdmaAcknowledged => {
                let link = end.session.link().filter(|link| !link.is_down)?;
                link.arrived = link.arrived.checked_sub(1)?;
                link.undelivered.remove(0);
            }
            HearsOfLoss => {
                require(peer.session.link().is_none_or(|link| link.is_down))?;
                let link = end.session.link()?;
                (link.is_down, link.is_peer_closed) = (true, peer.has_announced_close);
            }
            Leave => end.session.leave(&mut end.tcp),
            Relink => {
                let is_free = |end: &mut End| end.life == Life::Open && end.session.link().is_none();
                require(side == 0 && is_free(end) && is_free(peer))?;
                self.link();
            }
            LinkFails => end.session.link()?.is_down = true,
            WindowShuts => end.session.is_promoted().then(|| end.session.link())??.is_shut = true,
            WindowOpens => end.session.link()?.is_shut = false,
            Stalls => end.session.bypass(&mut end.tcp),
            Exercise => end.session.send_back_header(&mut end.tcp),
            TcpFills => end.tcp.is_full = true,
            TcpDrains => end.tcp.is_full = false,
            OfferTimesOut => end.session.retry_offer(true),
            Shutdown => {
                end.session.finish_sending(&mut end.tcp);
                end.life = Life::Shut;
            }
            Close => (end.has_announced_close, end.life) = (end.session.close(&mut end.tcp).is_some(), Life::Closed),
            Killed => (end.session, end.life, self.is_damaged) = (Session::new(), Life::Killed, true),
            TcpResets => {
                for end in [end, peer] {
                    (end.tcp.is_reset, end.tcp.flight, self.is_damaged) = (true, Vec::new(), true);
                }
            }
        }
        for end in self.ends.iter_mut().filter(|end| end.tcp.is_reset) {
            end.tcp.flight.clear();
        }
        Some(())
    }
}

impl End {
    /// The invariant: the peer's bytes in order, an end of file only after all, or else an error.
    fn receive(&mut self, side: usize, peer: &End, is_damaged: bool) {
        let (mut bytes, mut peeked) = ([0; 2], [0; 2]);
        self.session.next(&mut self.tcp);
        let peek_count = self.session.peek(&mut Sink::from_slice(&mut peeked), || self.tcp.received.clone());
        let mut sink = Sink::from_slice(&mut bytes);
        // Once the session is plain, a program without the library must be able to read the socket directly.
        let outcome = match self.session.is_plain() {
            true => self.tcp.read(&mut sink),
            false => self.session.receive(&mut self.tcp, &mut sink).map(|[slow, fast]| slow + fast),
        };
        let expected = [0, 1].map(|ahead| byte(1 - side, self.received + ahead));
        assert_eq!(peeked[..peek_count], expected[..peek_count], "a peek showed wrong bytes");
        match outcome {
            Err(Errno::AGAIN) => {}
            Ok(count @ 1..) => {
                assert_eq!(bytes[..count], expected[..count], "wrong bytes");
                self.received += count as u8;
                assert!(self.received <= peer.sent, "bytes that nobody sent");
            }
            Ok(_) => {
                assert_eq!(self.received, peer.sent, "a truncated stream looks complete");
                self.has_finished = true;
            }
            Err(error) => {
                assert!(is_damaged, "{error} on a connection that TCP would have kept");
                self.has_finished = true;
            }
        }
    }
}
