//! Proves that a link ends where the TCP connection does.

use super::challenge::{Challenge, ChallengeStep};
use super::wire::{Control, Key, ProofToken, SIZE, StreamHeader};
use super::{Failed, Link};
use sys::buffer::{Sink, Source};

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Role {
    /// It accepted the TCP connection, and writes its proof first.
    Dialler,
    /// It made the TCP connection, and writes its proof only when it has found the dialler's.
    Listener,
}

#[derive(Clone, Copy, Debug, Hash)]
pub struct Secrets {
    pub(super) key: Key,
    token: ProofToken,
}

impl Secrets {
    /// `port` is the dialler's RDMA port. It becomes part of the token, which ties the proof to this link.
    pub fn new(random: [u8; 29], port: u16) -> Self {
        let mut token: ProofToken = [0; _];
        token[..13].copy_from_slice(&random[16..]);
        token[13..].copy_from_slice(&port.to_be_bytes());
        Self { key: std::array::from_fn(|index| random[index]), token }
    }
}

#[derive(Clone, Debug, Hash)]
pub struct Handshake {
    role: Role,
    /// Until it has passed, no other message is read or sent.
    challenge: Option<Box<Challenge>>,
    pub(super) has_refuted_peer: bool,
    pub(super) secrets: Secrets,
    /// This end's traffic class, or zero.
    class: u8,
    pub(super) requested_class: Option<u8>,
    pub(super) peer_key: Option<Key>,
    has_greeted: bool,
    /// The peer's messages so far. A third would be the application's bytes.
    messages: u8,
    may_prove: bool,
    has_written_proof: bool,
    has_echoed: bool,
    /// The peer has echoed our token.
    is_proven: bool,
}

fn send_control(link: &mut impl Link, message: Control) -> Result<(), Failed> {
    if link.send(&mut Source::from_slice(&message.encode())) == SIZE { Ok(()) } else { Err(Failed) }
}

impl Handshake {
    pub fn new(role: Role, secrets: Secrets, class: u8) -> Self {
        Self {
            role,
            challenge: None,
            has_refuted_peer: false,
            secrets,
            class,
            requested_class: None,
            peer_key: None,
            has_greeted: false,
            messages: 0,
            may_prove: false,
            has_written_proof: false,
            has_echoed: false,
            is_proven: false,
        }
    }

    /// Puts the challenge first. Only the model leaves it out, because it would repeat the arithmetic in every state.
    pub fn after(self, challenge: Challenge) -> Self {
        Self { challenge: Some(Box::new(challenge)), ..self }
    }

    pub(super) fn is_challenging(&self) -> bool {
        self.challenge.is_some()
    }

    pub(super) fn is_complete(&self) -> bool {
        self.is_proven && self.has_echoed
    }

    /// Our proof, while it is waiting to be written.
    pub(super) fn due_proof(&self) -> Option<[u8; SIZE]> {
        let key = self.peer_key.filter(|_| self.may_prove && !self.has_written_proof)?;
        Some(StreamHeader::Proof(self.secrets.token).encode(&key))
    }

    pub(super) fn note_proof_written(&mut self) {
        self.has_written_proof = true;
    }

    /// Handles the messages that have arrived, and sends those that are due. `peer_token` is what we have found in TCP.
    pub(super) fn advance(&mut self, link: &mut impl Link, peer_token: Option<ProofToken>) -> Result<(), Failed> {
        self.advance_challenge(link)?;
        if self.is_challenging() {
            return Ok(());
        }
        while !self.is_proven && link.health().unread >= SIZE {
            let mut bytes = [0; SIZE];
            link.receive(&mut Sink::from_slice(&mut bytes), false);
            self.handle(link, Control::decode(&bytes).ok_or(Failed)?)?;
        }
        if !self.has_greeted && (self.role == Role::Dialler || self.peer_key.is_some()) {
            self.has_greeted = true;
            send_control(link, Control::Greeting { key: self.secrets.key, class: self.class })?;
        }
        if peer_token.is_some_and(|token| token[13..] != self.secrets.token[13..]) {
            return Err(Failed);
        }
        self.may_prove = self.role == Role::Dialler || peer_token.is_some();
        if let Some(token) = peer_token.filter(|_| self.has_written_proof && !self.has_echoed) {
            self.has_echoed = true;
            send_control(link, Control::Echo(token))?;
        }
        Ok(())
    }

    fn advance_challenge(&mut self, link: &mut impl Link) -> Result<(), Failed> {
        let Some(challenge) = &mut self.challenge else { return Ok(()) };
        let step = if self.role == Role::Dialler { challenge.ask(link) } else { challenge.answer(link) };
        self.has_refuted_peer |= step == ChallengeStep::Refuted;
        match step {
            ChallengeStep::Undecided => {}
            ChallengeStep::Passed => self.challenge = None,
            ChallengeStep::Refuted | ChallengeStep::Broken => return Err(Failed),
        }
        Ok(())
    }

    fn handle(&mut self, link: &mut impl Link, message: Control) -> Result<(), Failed> {
        self.messages += 1;
        match (self.messages, self.role, message) {
            (1, Role::Listener, Control::Greeting { class: 0, .. }) if self.class != 0 => {
                send_control(link, Control::Redial(self.class))?;
            }
            (1, _, Control::Greeting { key, .. }) => self.peer_key = Some(key),
            (1, Role::Dialler, Control::Redial(class)) if self.class == 0 => {
                self.requested_class = Some(class);
                return Err(Failed);
            }
            (2, _, Control::Echo(token)) if self.has_written_proof && token == self.secrets.token => {
                self.is_proven = true;
            }
            _ => return Err(Failed),
        }
        Ok(())
    }
}
