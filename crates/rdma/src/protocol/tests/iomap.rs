//! Entries of the iomap table, and what they do to the window.

use super::*;

const ENTRY: IomapEntry = IomapEntry { offset: 0x500, buffer: Buffer { address: 0x9000, key: 3, length: 16 } };
const CREDITS: u16 = 16;

fn end(peer_order: ByteOrder, peer_is_ours: bool) -> Protocol {
    let peer = Hello { notices_reset: peer_is_ours, ..local(64, CREDITS, 2, peer_order).hello() };
    let mut protocol = Protocol::new(&local(64, CREDITS, 2, peer_order), &peer, Mode::Immediate);
    assert!(matches!(protocol.poll_transmit(0, 0), Some(Transmit { message: Message::Update(_), .. })));
    protocol
}

fn offer(protocol: &mut Protocol, index: u32, entry: IomapEntry) -> ([u8; IOMAP_ENTRY_SIZE], Buffer, bool) {
    protocol.iomap.offer(index, entry);
    let Some(Transmit { message, payload: SendData::IomapEntry { bytes, target, is_announced } }) =
        protocol.poll_transmit(0, 0)
    else {
        unreachable!("the entry was held back")
    };
    assert_eq!(message, Message::Iomap(index));
    (bytes, target, is_announced)
}

#[test]
fn an_entry_goes_behind_the_slots_in_the_order_of_the_tables_owner() {
    let (bytes, target, _) = offer(&mut end(ByteOrder::Big, true), 3, ENTRY);
    assert_eq!(bytes, [0, 0, 0, 0, 0, 0, 5, 0, 0, 0, 0, 0, 0, 0, 0x90, 0, 0, 0, 0, 3, 0, 0, 0, 16]);
    assert_eq!(target, Buffer { address: TABLE_ADDRESS + 2 * 16 + 3 * 24, key: 7, length: 24 });
}

#[test]
fn a_write_stops_at_the_end_of_the_first_entry_that_contains_it() {
    let (mut a, mut b) = (end(ByteOrder::Little, true), end(ByteOrder::Little, true));
    let wider = IomapEntry { buffer: Buffer { address: 0xa000, key: 4, length: 32 }, ..ENTRY };
    b.iomap.learn(1, offer(&mut a, 1, wider).0).unwrap();
    b.iomap.learn(0, offer(&mut a, 0, ENTRY).0).unwrap();
    assert_eq!(b.iomap.find(0x50f), Some(Buffer { address: 0x900f, key: 3, length: 1 }));
    assert_eq!([0x4ff, 0x520, u64::MAX].map(|offset| b.iomap.find(offset)), [None; 3]);
    b.iomap.learn(0, offer(&mut a, 0, IomapEntry::default()).0).unwrap();
    assert_eq!(b.iomap.find(0x50f), Some(Buffer { address: 0xa00f, key: 4, length: 17 }));
}

#[test]
fn entries_that_overflow_are_refused() {
    let mut a = end(ByteOrder::Little, true);
    let past_memory = IomapEntry { buffer: Buffer { address: u64::MAX, ..ENTRY.buffer }, ..ENTRY };
    for entry in [past_memory, IomapEntry { offset: u64::MAX, ..ENTRY }] {
        let bytes = offer(&mut a, 0, entry).0;
        assert_eq!(a.iomap.learn(0, bytes), Err(Violation::BadBuffer));
    }
}

#[test]
fn entries_take_no_credit_that_upstream_would_keep() {
    let mut a = end(ByteOrder::Little, false);
    assert!((0..100).all(|_| !offer(&mut a, 0, ENTRY).2));
    assert_eq!(a.credits(), CREDITS);
}

#[test]
fn our_own_peer_returns_the_credits() {
    let (mut a, mut b, mut slots) = (end(ByteOrder::Little, true), end(ByteOrder::Little, true), Slots(vec![]));
    for _ in 0..70_000 {
        assert!(offer(&mut a, 0, ENTRY).2);
        b.handle_message(Message::Iomap(0), true, &mut slots).unwrap();
        if let Some(update) = b.poll_transmit(0, 0) {
            a.handle_message(update.message, false, &mut slots).unwrap();
        }
        assert!(a.credits() > CREDITS / 2);
    }
}
