//! Private data, and a session whose peer may send any message, note and header.

use super::channels::{ModelSocket, Queue};
use super::wire::{Control, KEY_SIZE, Key, Note, ProofToken, SIZE, StreamHeader};
use super::{Challenge, Handshake, Role, Secrets, Session};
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
    fn new(role: Role, class: u8, has_challenge: bool) -> Self {
        let handshake = Handshake::new(role, Secrets::new([0xa5; _], 0xa5a5), class);
        let handshake = if has_challenge { handshake.after(Challenge::new(1, 0xa5a5, [1; _])) } else { handshake };
        let (session, tcp) = (Session::linked(Queue::default(), handshake, [0; 2]), ModelSocket::default());
        Self { session, tcp, given: [0; 2], taken: [0; 2], has_had_proof: false, has_had_echo: false }
    }

    fn arrive_on_tcp(&mut self, bytes: &[u8]) {
        self.has_had_proof |= bytes.contains(&1);
        self.given[0] += bytes.len() as u64;
        self.tcp.received.extend(bytes);
    }

    fn arrive_on_link(&mut self, bytes: &[u8]) {
        self.has_had_echo |= bytes.contains(&2);
        self.given[1] += bytes.len() as u64;
        self.session.link().into_iter().for_each(|link| link.ring.extend(bytes));
    }

    fn arrive_note(&mut self, number: u64) {
        self.session.link().into_iter().for_each(|link| link.notes.push(number));
        self.session.refresh(&mut self.tcp);
    }

    fn complete_honest_handshake(&mut self) {
        self.arrive_on_link(&Control::Greeting { key: KEY, class: 0 }.encode());
        self.arrive_note(Note::Offer(0).encode());
        self.session.note_call(&mut self.tcp, true);
        self.arrive_on_tcp(&StreamHeader::Proof(TOKEN).encode(&KEY));
        self.session.refresh(&mut self.tcp);
        self.arrive_note(Note::Accept(1).encode());
        self.arrive_on_link(&Control::Echo(TOKEN).encode());
        self.session.refresh(&mut self.tcp);
        assert!(self.session.is_promoted());
    }

    fn act_as_peer(&mut self, input: &mut Unstructured) -> Result<()> {
        match input.int_in_range(0..=9)? {
            0 => {
                let greeting = Control::Greeting { key: KEY, class: input.int_in_range(0..=1)? };
                let bytes = input.choose(&[greeting, Control::Echo(TOKEN), Control::Redial(1)])?.encode();
                self.arrive_on_link(&maybe_corrupted(input, bytes)?);
            }
            1..=4 => {
                let likely = [0, 1, self.given[0], self.taken[1], self.session.sending_progress().0];
                let value = input.choose(&likely).copied().and_then(|likely| number(input, likely))?;
                self.arrive_note(value << 4 | input.int_in_range(1..=11)?);
            }
            5 => {
                let back = StreamHeader::Back { from: number(input, self.taken[1])?, len: number(input, 8)? as u32 };
                let bytes = input.choose(&[StreamHeader::Proof(TOKEN), back])?.encode(&KEY);
                let len = number(input, SIZE as u64)?.min(SIZE as u64) as usize;
                self.arrive_on_tcp(&maybe_corrupted(input, bytes)?[..len]);
            }
            6 => self.arrive_on_tcp(&vec![input.arbitrary()?; input.int_in_range(1..=40)?]),
            7 | 8 => self.arrive_on_link(&vec![input.arbitrary()?; input.int_in_range(1..=40)?]),
            _ => match (input.int_in_range(0..=5)?, self.session.link()) {
                (0, _) => self.tcp.has_fin = true,
                (1, _) => self.tcp.is_full ^= true,
                (2, Some(link)) => link.is_shut ^= true,
                (3, Some(link)) => link.is_down = true,
                (4, Some(link)) => link.flight.clear(),
                _ => self.tcp.flight.clear(),
            },
        }
        Ok(())
    }

    fn act_as_application(&mut self, input: &mut Unstructured) -> Result<()> {
        let (session, tcp, mut bytes) = (&mut self.session, &mut self.tcp, vec![0; input.int_in_range(1..=64)?]);
        session.refresh(tcp);
        match input.int_in_range(0..=17)? {
            0..=5 => {
                let mut sink = Sink::from_slice(&mut bytes);
                let counts = session.receive(tcp, &mut sink).unwrap_or_default();
                assert_eq!(counts[0] + counts[1], sink.done());
                self.taken = [0, 1].map(|way| self.taken[way] + counts[way] as u64);
            }
            6 => assert!(session.peek(&mut Sink::from_slice(&mut bytes), &mut tcp.received.clone(), tcp.has_fin) <= 64),
            7..=10 => {
                let mut source = Source::from_slice(&bytes);
                assert_eq!(session.send(tcp, &mut source, true).is_ok(), source.done() != 0);
            }
            11 => session.give_up_offer(),
            12 => session.answer_now(),
            13 => session.request_recall(),
            14 => session.inbound.stop_waiting_for_replay(),
            15 => session.recall(tcp, input.arbitrary()?),
            16 => session.begin_leaving(tcp),
            _ => drop(session.unlink(tcp)),
        }
        Ok(())
    }
}

/// The application gets no more than was sent, and nothing from a link that was not proven.
pub fn session(input: &mut Unstructured) -> Result<()> {
    let (role, is_honest_at_first) = (*input.choose(&[Role::Dialler, Role::Listener])?, input.arbitrary()?);
    let class = if is_honest_at_first { 0 } else { input.int_in_range(0..=1)? };
    let has_challenge = !is_honest_at_first && input.ratio(1, 8)?;
    let mut harness = Harness::new(role, class, has_challenge);
    if is_honest_at_first {
        harness.complete_honest_handshake();
    }
    while !input.is_empty() {
        if input.arbitrary()? {
            harness.act_as_peer(input)?;
        } else {
            harness.act_as_application(input)?;
        }
        assert!(!has_challenge || (harness.session.inbound.is_plain() && !harness.session.has_heard_peer()));
        assert!(harness.taken[0] <= harness.given[0] && harness.taken[1] <= harness.given[1]);
        assert!(
            (harness.has_had_proof && harness.has_had_echo)
                || (harness.taken[1] == 0 && !harness.session.is_promoted())
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use sys::Errno;

    #[test]
    fn a_run_that_is_longer_than_its_writer_says_is_not_read_twice() {
        let mut harness = Harness::new(Role::Dialler, 0, false);
        harness.complete_honest_handshake();
        harness.arrive_note(Note::Offer(harness.given[0]).encode());
        harness.session.note_call(&mut harness.tcp, true);
        harness.arrive_on_link(&[7; 40]);
        harness.session.unlink(&mut harness.tcp);
        harness.session.inbound.stop_waiting_for_replay();
        harness.arrive_on_tcp(&StreamHeader::Back { from: 0, len: 8 }.encode(&KEY));
        let mut receive = || harness.session.receive(&mut harness.tcp, &mut Sink::discarding(20));
        assert_eq!([receive(), receive()], [Ok([0, 20]), Err(Errno::CONNRESET)]);
    }
}
