//! Private data, and a session whose peer may send any message and any header.

use super::channels::{ModelSocket, Queue};
use super::wire::{Control, FrameHeader, KEY_SIZE, Key, ProofToken, SIZE};
use super::{Handshake, Role, Secrets, Session};
use crate::protocol::fuzz::{any_end, maybe_corrupted};
use crate::protocol::{HELLO_SIZE, Hello, PromotionTag};
use arbitrary::{Result, Unstructured};
use std::net::Ipv4Addr;
use sys::buffer::{Sink, Source};

const KEY: Key = [0xa5; KEY_SIZE];
const TOKEN: ProofToken = [0xa5; _];

/// A promotion's listener never accepts an ordinary rsocket's private data, nor the reverse.
pub fn private_data(input: &mut Unstructured) -> Result<()> {
    let promotion_tag = PromotionTag { peer: Ipv4Addr::LOCALHOST.into(), server_port: 80 };
    let hello = any_end(input)?.hello().encode();
    let mut bytes = if input.arbitrary()? { promotion_tag.wrap(&hello) } else { hello.into() };
    bytes.resize(input.int_in_range(0..=196)?, 0);
    while !input.is_empty() && !bytes.is_empty() {
        let at = input.choose_index(bytes.len())?;
        bytes[at] = input.arbitrary()?;
    }
    let opened = promotion_tag.open(&bytes, HELLO_SIZE, promotion_tag.peer);
    assert!(opened.is_none() || Hello::decode(&bytes).is_err());
    assert_eq!(promotion_tag.open(&bytes, HELLO_SIZE, Ipv4Addr::BROADCAST.into()), None);
    if let Ok(hello) = Hello::decode(&opened.unwrap_or(bytes)) {
        assert_eq!(Hello::decode(&hello.encode()), Ok(hello));
    }
    Ok(())
}

/// A number that is mostly at or near `expected`, and otherwise arbitrary or close to `u64::MAX`.
fn number(input: &mut Unstructured, expected: u64) -> Result<u64> {
    Ok(match input.int_in_range(0..=7)? {
        0 => input.arbitrary()?,
        1 => u64::MAX - input.int_in_range(0..=40)?,
        2 | 3 => expected.saturating_add_signed(input.arbitrary::<i8>()?.into()),
        _ => expected,
    })
}

struct Harness {
    session: Session<Queue>,
    tcp: ModelSocket,
    /// What the peer has sent on TCP and on the link, and what the application has read of each.
    given: [u64; 2],
    taken: [u64; 2],
    has_had_proof: bool,
    has_had_echo: bool,
}

impl Harness {
    fn attach(&mut self, role: Role, class: u8) {
        let handshake = Handshake::new(role, Secrets::new([0xa5; _], 0xa5a5), class);
        self.session.attach(Queue::default(), handshake, [self.tcp.written, self.tcp.read]);
    }

    fn arrive_on_tcp(&mut self, bytes: &[u8]) {
        self.has_had_proof |= bytes.contains(&1);
        self.given[0] += bytes.len() as u64;
        self.tcp.received.extend(bytes);
    }

    fn arrive_on_link(&mut self, bytes: &[u8]) {
        self.has_had_echo |= bytes.contains(&4);
        self.given[1] += bytes.len() as u64;
        self.session.link().into_iter().for_each(|link| link.ring.extend(bytes));
    }

    fn complete_honest_handshake(&mut self) {
        self.arrive_on_link(&Control::Offer { offset: 0, class: 0 }.encode());
        self.arrive_on_tcp(&FrameHeader::Proof(TOKEN).encode(&KEY));
        for answer in [Control::Agree(KEY), Control::Echo(TOKEN)] {
            self.session.refresh(&mut self.tcp);
            self.arrive_on_link(&answer.encode());
        }
        self.session.refresh(&mut self.tcp);
        assert!(self.session.is_promoted());
    }

    fn act_as_peer(&mut self, input: &mut Unstructured) -> Result<()> {
        match input.int_in_range(0..=7)? {
            0 | 1 => {
                let offer = Control::Offer { offset: number(input, self.given[0])?, class: input.int_in_range(0..=1)? };
                let messages = [offer, Control::Agree(KEY), Control::Refuse, Control::Echo(TOKEN), Control::Redial(1)];
                let bytes = input.choose(&messages)?.encode();
                self.arrive_on_link(&maybe_corrupted(input, bytes)?);
            }
            2..=4 => {
                let len = number(input, 8)? as u32;
                let back = FrameHeader::Back { delivered: number(input, self.taken[1])?, repeated: len };
                let headers = [
                    FrameHeader::Proof(TOKEN),
                    FrameHeader::Slow(len),
                    FrameHeader::Fast,
                    back,
                    FrameHeader::End,
                    FrameHeader::Closed,
                ];
                let bytes = input.choose(&headers)?.encode(&KEY);
                let len = number(input, SIZE as u64)?.min(SIZE as u64) as usize;
                self.arrive_on_tcp(&maybe_corrupted(input, bytes)?[..len]);
            }
            5 => self.arrive_on_tcp(&vec![input.arbitrary()?; input.int_in_range(1..=40)?]),
            6 => self.arrive_on_link(&vec![input.arbitrary()?; input.int_in_range(1..=40)?]),
            _ => match (input.int_in_range(0..=9)?, self.session.link()) {
                (0, _) => self.tcp.has_fin = true,
                (1, _) => self.tcp.is_full ^= true,
                (2, _) => self.tcp.is_unwatched ^= true,
                (3, Some(link)) => link.is_shut ^= true,
                (4, Some(link)) => link.is_down = true,
                (5, Some(link)) => link.is_peer_closed = true,
                (6, Some(link)) => link.undelivered.clear(),
                (7, Some(link)) => link.marks += 1,
                _ => self.tcp.flight.clear(),
            },
        }
        Ok(())
    }

    fn act_as_application(&mut self, input: &mut Unstructured) -> Result<()> {
        let (session, tcp, mut bytes) = (&mut self.session, &mut self.tcp, vec![0; input.int_in_range(1..=64)?]);
        if session.inbound.has_peer_closed() || tcp.received.ends_with(&FrameHeader::Closed.encode(&KEY)) {
            // The peer has closed, so `Queue::sever` need not insist that TCP has a copy of the undelivered bytes.
            session.link().into_iter().for_each(|link| link.has_sole_copy = false);
        }
        session.refresh(tcp);
        match input.int_in_range(0..=15)? {
            0..=5 => {
                let mut sink = Sink::from_slice(&mut bytes);
                let counts = session.receive(tcp, &mut sink).unwrap_or_default();
                assert_eq!(counts[0] + counts[1], sink.done());
                self.taken = [0, 1].map(|way| self.taken[way] + counts[way] as u64);
            }
            6 => assert!(session.peek(&mut Sink::from_slice(&mut bytes), || tcp.received.clone()) <= bytes.len()),
            7..=9 => {
                let mut source = Source::from_slice(&bytes);
                assert_eq!(session.send(tcp, &mut source).is_ok(), source.done() != 0);
            }
            10 => session.retry_offer(input.arbitrary()?),
            11 => session.grant_overflow_quota(),
            12 => session.bypass(tcp),
            13 => assert!(session.take_leftover().0.len() as u64 <= self.given[1]),
            14 => session.finish_sending(tcp),
            _ => session.leave(tcp),
        }
        Ok(())
    }
}

/// The application gets no more than was sent, and nothing from a link that was not proven.
pub fn session(input: &mut Unstructured) -> Result<()> {
    let (session, tcp, role) =
        (Session::new(), ModelSocket::default(), *input.choose(&[Role::Dialler, Role::Listener])?);
    let mut harness = Harness { session, tcp, given: [0; 2], taken: [0; 2], has_had_proof: false, has_had_echo: false };
    let is_honest_at_first = input.arbitrary()?;
    harness.attach(role, if is_honest_at_first { 0 } else { input.int_in_range(0..=1)? });
    if is_honest_at_first {
        harness.complete_honest_handshake();
    }
    while !input.is_empty() {
        if input.arbitrary()? {
            harness.act_as_peer(input)?;
        } else {
            harness.act_as_application(input)?;
        }
        assert!(harness.taken[0] <= harness.given[0] && harness.taken[1] <= harness.given[1]);
        assert!(
            (harness.has_had_proof && harness.has_had_echo)
                || (harness.taken[1] == 0 && !harness.session.is_promoted())
        );
    }
    Ok(())
}
