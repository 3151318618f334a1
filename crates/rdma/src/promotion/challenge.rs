//! The first messages on a link, by which each end shows that it holds the TCP connection.
//!
//! Any user of the client's host can take the RDMA port, and any user of the server's can dial it. Without this, an end would write
//! a header into the TCP stream, or wait for one, on such a user's word. The password is the sequence number of the client's first byte.

use super::Link;
use proof::{ANSWER_BYTES, Claim, Confirmation, PendingCall, Randomness, SHARE_BYTES};
use sys::buffer::{Sink, Source};

const PURPOSE: &[u8] = b"rsrs promotion";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ChallengeStep {
    Undecided,
    Passed,
    /// The peer's confirmation is wrong.
    Refuted,
    /// The link has refused a message, or the dialler's share is none.
    Broken,
}

#[derive(Clone, Debug, Hash)]
pub struct Challenge {
    password: [u8; 4],
    place: [u8; 2],
    random: Randomness,
    has_sent_share: bool,
    /// What the listener awaits once it has answered.
    expected: Option<Confirmation>,
}

fn send(link: &mut impl Link, message: &[u8]) -> bool {
    link.send(&mut Source::from_slice(message)) == message.len()
}

fn receive<const LEN: usize>(link: &mut impl Link) -> Option<[u8; LEN]> {
    let mut message = [0; LEN];
    (link.health().unread >= LEN && link.receive(&mut Sink::from_slice(&mut message), false) == LEN).then_some(message)
}

impl Challenge {
    /// `port` is the dialler's RDMA port.
    pub fn new(client_number: u32, port: u16, random: Randomness) -> Self {
        Self {
            password: client_number.to_be_bytes(),
            place: port.to_be_bytes(),
            random,
            has_sent_share: false,
            expected: None,
        }
    }

    fn claim(&self) -> Claim<'_> {
        Claim { password: &self.password, purpose: PURPOSE, place: &self.place }
    }

    /// The same randomness gives the same call again, so the dialler need not keep one, which could not be cloned.
    fn call(&self) -> (PendingCall, Vec<u8>) {
        PendingCall::begin(&self.claim(), self.random)
    }

    /// The listener's step. Like `ask`, it must not be called again once it has decided.
    pub(super) fn answer(&mut self, link: &mut impl Link) -> ChallengeStep {
        if self.expected.is_none() {
            let Some(share) = receive::<SHARE_BYTES>(link) else { return ChallengeStep::Undecided };
            match proof::answer(&self.claim(), self.random, &share) {
                Some((answer, expected)) if send(link, &answer) => self.expected = Some(expected),
                _ => return ChallengeStep::Broken,
            }
        }
        match receive(link) {
            None => ChallengeStep::Undecided,
            confirmation if confirmation == self.expected => ChallengeStep::Passed,
            Some(_) => ChallengeStep::Refuted,
        }
    }

    /// The dialler's step.
    pub(super) fn ask(&mut self, link: &mut impl Link) -> ChallengeStep {
        if !std::mem::replace(&mut self.has_sent_share, true) && !send(link, &self.call().1) {
            return ChallengeStep::Broken;
        }
        match receive::<ANSWER_BYTES>(link).map(|answer| self.call().0.finish(&answer)) {
            None => ChallengeStep::Undecided,
            Some(None) => ChallengeStep::Refuted,
            Some(Some(confirmation)) if send(link, &confirmation) => ChallengeStep::Passed,
            Some(Some(_)) => ChallengeStep::Broken,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::promotion::channels::{ModelSocket, Packet, Queue};
    use crate::promotion::wire::Note;
    use crate::promotion::{Handshake, Role, Secrets, Session};

    /// Lets a dialler and a listener talk, each with its number and port. Returns them, and what the dialler has written to TCP.
    fn meet(beliefs: [(u32, u16); 2]) -> ([Session<Queue>; 2], u64) {
        let mut sessions = [0, 1].map(|side| {
            let (role, (number, port)) = ([Role::Dialler, Role::Listener][side], beliefs[side]);
            let handshake = Handshake::new(role, Secrets::new([side as u8; _], 7), 0);
            let handshake = handshake.after(Challenge::new(number, port, [side as u8 + 1; _]));
            Session::linked(Queue::default(), handshake, [0; 2])
        });
        let mut sockets = [ModelSocket::default(), ModelSocket::default()];
        for side in [0, 1].repeat(20) {
            sessions[side].refresh(&mut sockets[side]);
            sessions[side].note_call(&mut sockets[side], true);
            let segments = std::mem::take(&mut sockets[side].flight);
            sockets[1 - side].received.extend(segments.concat());
            for packet in sessions[side].link().map(|link| std::mem::take(&mut link.flight)).unwrap_or_default() {
                match (sessions[1 - side].link(), packet) {
                    (Some(link), Packet::Bytes(bytes)) => link.ring.extend(bytes),
                    (Some(link), Packet::Note(note)) => link.notes.push(note.encode()),
                    (None, _) => {}
                }
            }
        }
        (sessions, sockets[0].written)
    }

    #[test]
    fn the_two_ends_of_a_connection_are_promoted() {
        let (sessions, _) = meet([(0x1234_5678, 7); 2]);
        assert!(sessions.iter().all(|session| session.is_promoted() && !session.has_refuted_peer));
    }

    #[test]
    fn a_listener_with_another_number_or_link_has_nothing_written_to_tcp() {
        for listener in [(0x1234_5679, 7), (0x1234_5678, 8)] {
            let ([dialler, _], written) = meet([(0x1234_5678, 7), listener]);
            assert!(dialler.has_refuted_peer && dialler.is_plain());
            assert_eq!(written, 0);
        }
    }

    #[test]
    fn a_note_before_the_challenge_has_passed_ends_the_link() {
        for role in [Role::Dialler, Role::Listener] {
            let handshake = Handshake::new(role, Secrets::new([1; _], 7), 0).after(Challenge::new(1, 7, [1; _]));
            let link = Queue { notes: vec![Note::Offer(0).encode()], ..Queue::default() };
            let (mut session, mut socket) = (Session::linked(link, handshake, [0; 2]), ModelSocket::default());
            session.refresh(&mut socket);
            session.note_call(&mut socket, true);
            assert!(session.is_plain());
        }
    }
}
