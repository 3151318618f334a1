//! Proves that a link ends where the TCP connection does.

use super::inbound::Inbound;
use super::outbound::Outbound;
use super::wire::{Control, Key, ProofToken, SIZE};
use super::{Link, Tcp};
use sys::buffer::{Sink, Source};

/// The most control messages that one call handles. An honest peer waits for our answers and never queues this many, so
/// reaching the limit fails the handshake.
const MOST_WAITING: usize = 16;

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Role {
    /// It accepted the TCP connection, and writes its proof first.
    Dialler,
    /// It made the TCP connection. Anybody can dial it, so it writes nothing to TCP until it has found the dialler's
    /// proof there.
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

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
enum Offer {
    /// An offer is to be sent, for the offset this many bytes past what we have written to TCP.
    Due(u64),
    Made {
        offset: u64,
        from: u64,
    },
    Refused,
    Agreed {
        offset: u64,
        key: Key,
    },
    ProofWritten,
}

/// The link cannot be trusted or used.
pub struct Failed;

#[derive(Clone, Debug, Hash)]
pub struct Handshake {
    role: Role,
    pub secrets: Secrets,
    /// This end's traffic class, or zero.
    class: u8,
    pub requested_class: Option<u8>,
    offer: Offer,
    has_echoed: bool,
    /// The peer has echoed our token.
    pub is_proven: bool,
}

fn send_control(link: &mut impl Link, message: Control) -> Result<(), Failed> {
    if link.send(&mut Source::from_slice(&message.encode())) == SIZE { Ok(()) } else { Err(Failed) }
}

impl Handshake {
    pub fn new(role: Role, secrets: Secrets, class: u8) -> Self {
        Self { role, secrets, class, requested_class: None, offer: Offer::Due(0), has_echoed: false, is_proven: false }
    }

    pub fn is_complete(&self) -> bool {
        self.is_proven && self.has_echoed
    }

    /// Where the proof goes, once the peer has agreed.
    pub fn agreement(&self) -> Option<(u64, Key)> {
        if let Offer::Agreed { offset, key } = self.offer { Some((offset, key)) } else { None }
    }

    /// Offers again if the peer refused, or if the application stopped short of the agreed offset.
    pub fn retry(&mut self, is_sender_idle: bool) {
        if self.offer == Offer::Refused || (is_sender_idle && self.agreement().is_some()) {
            self.offer = Offer::Due(0);
        }
    }

    /// Handles the control messages that have arrived. `sent` counts our bytes on TCP. `inbound` is `None` when the
    /// link is being ended, and offers then get no answer.
    pub fn handle_messages(
        &mut self,
        link: &mut impl Link,
        mut inbound: Option<&mut Inbound>,
        sent: u64,
    ) -> Result<(), Failed> {
        for _ in 0..MOST_WAITING {
            if self.is_proven || link.health().unread < SIZE {
                return Ok(());
            }
            let mut bytes = [0; SIZE];
            link.receive(&mut Sink::from_slice(&mut bytes), false);
            match (Control::decode(&bytes).ok_or(Failed)?, self.offer) {
                (Control::Offer { class: 0, .. }, _) if self.role == Role::Listener && self.class != 0 => {
                    send_control(link, Control::Redial(self.class))?;
                }
                (Control::Redial(class), _) if self.role == Role::Dialler && self.class == 0 => {
                    self.requested_class = Some(class);
                    return Err(Failed);
                }
                (Control::Offer { offset, .. }, _) if !self.has_echoed => {
                    if let Some(inbound) = inbound.as_deref_mut() {
                        let key = self.secrets.key;
                        send_control(
                            link,
                            if inbound.expect(offset, &key) { Control::Agree(key) } else { Control::Refuse },
                        )?;
                    }
                }
                (Control::Agree(_) | Control::Refuse, Offer::Made { offset, from }) if sent > offset => {
                    self.offer = Offer::Due(2 * (sent - from));
                }
                (Control::Agree(key), Offer::Made { offset, .. }) => self.offer = Offer::Agreed { offset, key },
                (Control::Refuse, Offer::Made { .. }) => self.offer = Offer::Refused,
                (Control::Echo(token), Offer::ProofWritten) if token == self.secrets.token => self.is_proven = true,
                _ => return Err(Failed),
            }
        }
        Err(Failed)
    }

    /// Sends what is due: our offer on the link, our proof on TCP, and the echo of the peer's token.
    pub fn send_due(
        &mut self,
        tcp: &mut impl Tcp,
        link: &mut impl Link,
        inbound: &Inbound,
        outbound: &mut Outbound,
    ) -> Result<(), Failed> {
        let peer_token = inbound.token(&self.secrets.key);
        if peer_token.is_some_and(|token| token[13..] != self.secrets.token[13..]) {
            return Err(Failed);
        }
        match self.offer {
            Offer::Due(ahead) if self.role == Role::Dialler || peer_token.is_some() => {
                // A header must start a TCP segment. Unacknowledged bytes may sit in a segment that the kernel would
                // append to, and only a write of ours ends it. So offer at least one byte ahead.
                let (from, least) = (outbound.position, u64::from(tcp.unacknowledged() != 0));
                let offset = from + ahead.max(least);
                self.offer = Offer::Made { offset, from };
                send_control(link, Control::Offer { offset, class: self.class })?;
            }
            Offer::Agreed { offset, key } if offset == outbound.position && tcp.is_writable() => {
                self.offer = Offer::ProofWritten;
                outbound.begin(tcp, key, Some(self.secrets.token));
            }
            _ => {}
        }
        if let Some(token) = peer_token.filter(|_| self.offer == Offer::ProofWritten && !self.has_echoed) {
            self.has_echoed = true;
            send_control(link, Control::Echo(token))?;
        }
        Ok(())
    }
}
