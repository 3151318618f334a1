//! Two ends exchange streams over a simulated wire, in arbitrary order of events.

use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::upstream::Upstream;
use super::*;

struct Ours {
    protocol: Protocol,
    slots: Slots,
    mode: Mode,
}

impl End for Ours {
    fn transmit(&mut self, waiting: usize, ready: u32) -> Option<([u8; 4], SendData)> {
        let transmit = self.protocol.poll_transmit(waiting, ready)?;
        Some((self.mode.encode(transmit.message), transmit.payload))
    }

    fn deliver(&mut self, word: [u8; 4], wrote: bool) {
        let message = self.mode.decode(word).unwrap();
        self.protocol.handle_message(message, wrote || self.mode == Mode::Send, &mut self.slots).unwrap();
    }

    fn slots(&mut self) -> &mut Slots {
        &mut self.slots
    }

    fn read(&mut self, limit: usize) -> Range<usize> {
        let [first, _] = self.protocol.readable();
        let length = first.len().min(limit);
        self.protocol.consume(length);
        first.start..first.start + length
    }

    fn shut_down(&mut self) {
        self.protocol.end(Ending::Shutdown);
    }

    fn at_end_of_file(&self) -> bool {
        self.protocol.peer_ending() == Ending::Shutdown && self.protocol.unread() == 0
    }
}

struct Host {
    end: Box<dyn End>,
    /// Each unread byte of the ring holds its position in the stream.
    ring: Vec<Option<usize>>,
    /// Messages whose bytes are already in memory, as completions that were not polled yet.
    completions: VecDeque<([u8; 4], bool)>,
    waiting: usize,
    sent: usize,
    read: usize,
}

impl Host {
    fn new(local: LocalOffer, peer: &LocalOffer, mode: Mode, upstream: bool) -> Self {
        let peer = Hello::decode(&peer.hello().encode()).unwrap();
        let end: Box<dyn End> = if upstream {
            Box::new(Upstream::new(local, &peer, mode))
        } else {
            let slots = Slots(vec![[0; SLOT_SIZE]; local.table.slots as usize]);
            Box::new(Ours { protocol: Protocol::new(&local, &peer, mode), slots, mode })
        };
        let ring = vec![None; local.ring.length as usize];
        Self { end, ring, completions: VecDeque::new(), waiting: 0, sent: 0, read: 0 }
    }

    fn transmit(&mut self, peer: &mut Self, limit: usize) -> bool {
        let Some((word, payload)) = self.end.transmit(self.waiting, self.waiting.min(limit) as u32) else {
            return false;
        };
        match payload {
            SendData::IomapEntry { .. } => unreachable!("nothing is mapped"),
            SendData::None => {}
            SendData::Data { target } => {
                assert_eq!(target.key, 9);
                for byte in &mut peer.ring[(target.address - RING_ADDRESS) as usize..][..target.length as usize] {
                    assert_eq!(byte.replace(self.sent), None, "overwrote an unread byte");
                    self.sent += 1;
                    self.waiting -= 1;
                }
            }
            SendData::Advertisement { bytes, target, .. } => {
                assert_eq!(target.key, 7);
                let slot = &mut peer.end.slots().0[(target.address - TABLE_ADDRESS) as usize / SLOT_SIZE];
                assert_eq!(slot[SLOT_LENGTH_OFFSET..], [0; 4], "overwrote a slot in use");
                *slot = bytes;
            }
        }
        peer.completions.push_back((word, payload != SendData::None));
        true
    }

    fn deliver(&mut self) -> bool {
        self.completions.pop_front().map(|(word, wrote)| self.end.deliver(word, wrote)).is_some()
    }

    fn read(&mut self, limit: usize) -> bool {
        let range = self.end.read(limit);
        for offset in range.clone() {
            assert_eq!(self.ring[offset].take(), Some(self.read));
            self.read += 1;
        }
        !range.is_empty()
    }
}

fn connect(a: LocalOffer, mut b: LocalOffer, mode: Mode, upstream: bool) -> [Host; 2] {
    if upstream {
        (b.table.slots, b.credits, b.ring.length) = (2, b.credits.max(2), b.ring.length & !1);
    }
    [Host::new(a, &b, mode, false), Host::new(b, &a, mode, upstream)]
}

/// Shuts both directions down and requires that everything arrives, in messages of at most `limit` bytes.
fn finish([a, b]: &mut [Host; 2], limit: usize) {
    a.end.shut_down();
    b.end.shut_down();
    while a.transmit(b, limit) | b.transmit(a, limit) | a.deliver() | b.deliver() | a.read(limit) | b.read(limit) {}
    assert_eq!((a.waiting, b.waiting), (0, 0), "stalled");
    assert_eq!((a.read, b.read), (b.sent, a.sent));
    assert!(a.end.at_end_of_file() && b.end.at_end_of_file());
}

fn any_local() -> impl Strategy<Value = LocalOffer> {
    let order = prop_oneof![Just(ByteOrder::Little), Just(ByteOrder::Big)];
    let credits = prop_oneof![1..20u16, Just(384), Just(u16::MAX)];
    (prop_oneof![2..9u32, 9..400u32], credits, 2..9u32, order)
        .prop_map(|(ring, credits, slots, order)| local(ring, credits, slots, order))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn streams_arrive_intact(
        a in any_local(),
        b in any_local(),
        mode in prop_oneof![Just(Mode::Immediate), Just(Mode::Send)],
        upstream in any::<bool>(),
        steps in prop::collection::vec((any::<bool>(), 0..6u8, 1..40usize), 0..500),
    ) {
        let mut hosts = connect(a, b, mode, upstream);
        for (first, action, size) in steps {
            let [host, peer] = hosts.get_disjoint_mut([usize::from(first), usize::from(!first)]).unwrap();
            match action {
                0 => host.waiting += size,
                1 | 2 => _ = host.transmit(peer, size),
                3 | 4 => _ = host.deliver(),
                _ => _ = host.read(size),
            }
        }
        finish(&mut hosts, 17);
    }

    #[test]
    fn arbitrary_input_stays_within_the_ring(
        own in any_local(),
        steps in prop::collection::vec((0..8u32, 0..300u32, any::<[u8; SLOT_SIZE]>()), 0..100),
    ) {
        let mut protocol = Protocol::new(&own, &own.hello(), Mode::Immediate);
        for (kind, value, slot) in steps {
            let mut slots = Slots(vec![slot; own.table.slots as usize]);
            let message = Mode::Immediate.decode((kind << 29 | value).to_be_bytes());
            _ = message.and_then(|message| protocol.handle_message(message, true, &mut slots));
            protocol.poll_transmit(value as usize, value);
            prop_assert!(protocol.readable().iter().all(|range| range.end <= own.ring.length as usize));
            protocol.consume(slot[0].into());
        }
    }
}

#[test]
fn counters_wrap() {
    for (upstream, credits) in [(false, 1), (false, u16::MAX), (true, 16), (true, 384)] {
        let end = local(1000, credits, 2, ByteOrder::NATIVE);
        let mut hosts = connect(end, end, Mode::Immediate, upstream);
        hosts.iter_mut().for_each(|host| host.waiting = 70_000);
        finish(&mut hosts, 1);
    }
}
