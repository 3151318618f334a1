//! Exact encodings, and the values that a peer must not send.

use super::*;

#[rustfmt::skip]
const UPSTREAM_HELLO: [u8; 40] = [
    1, 2, 0x01, 0x80, 0, 0, 0, 4,
    0, 0, 0, 0, 0, 0, 0x10, 0,  0, 0, 0, 7,  0, 0, 0, 2,
    0, 0, 0, 0, 0, 0x10, 0, 0,  0, 0, 0, 9,  0, 1, 0, 0,
];

fn protocol(credits: u16, mode: Mode) -> Protocol {
    let end = local(100, credits, 2, ByteOrder::Little);
    Protocol::new(&end, &end.hello(), mode)
}

fn handle(protocol: &mut Protocol, word: u32) -> Result<(), Violation> {
    let message = Mode::Immediate.decode(word.to_be_bytes())?;
    protocol.handle_message(message, true, &mut Slots(vec![[0; SLOT_SIZE]; 2]))
}

#[test]
fn hello_has_upstreams_layout() {
    let hello = Hello { notices_reset: false, ..local(131_072, 384, 2, ByteOrder::Little).hello() };
    assert_eq!(hello.encode(), UPSTREAM_HELLO);
    assert_eq!(Hello::decode(&[&UPSTREAM_HELLO[..], &[0xff; 16]].concat()), Ok(hello));
}

#[test]
fn bad_hellos_are_refused() {
    let changed = |offset: usize, bytes: &[u8]| {
        let mut hello = UPSTREAM_HELLO;
        hello[offset..][..bytes.len()].copy_from_slice(bytes);
        Hello::decode(&hello)
    };
    assert_eq!(Hello::decode(&UPSTREAM_HELLO[..39]), Err(Violation::ShortHello));
    assert_eq!(changed(0, &[2]), Err(Violation::UnknownVersion));
    assert_eq!(changed(2, &[0, 0]), Err(Violation::NoCredits));
    assert_eq!(changed(23, &[1]), Err(Violation::BadTable));
    assert_eq!(changed(8, &(u64::MAX - 100).to_be_bytes()), Err(Violation::BadTable));
    assert_eq!(changed(36, &[0; 4]), Err(Violation::BadBuffer));
    assert_eq!(changed(24, &[0xff; 8]), Err(Violation::BadBuffer));
    assert_eq!(
        changed(1, &[0xf1]).map(|hello| (hello.table.order, hello.table.iomap.entries())),
        Ok((ByteOrder::Big, 0))
    );
}

#[test]
fn slots_follow_their_owners_byte_order() {
    let buffer = Buffer { address: 1, key: 2, length: 3 };
    assert_eq!(buffer.encode(ByteOrder::Little), [1, 0, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0]);
    assert_eq!(buffer.encode(ByteOrder::Big), [0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 2, 0, 0, 0, 3]);
}

#[test]
fn iomap_sizes_round_down() {
    for (wanted, entries) in [(0, 0), (128, 128), (255, 128), (256, 256), (700, 512), (u32::MAX, 32_512)] {
        assert_eq!(IomapSize::at_most(wanted).entries(), entries);
    }
}

#[test]
fn bad_messages_are_violations() {
    for (word, violation) in [
        (0, Violation::BadDataLength),
        (51, Violation::BadDataLength),
        (0x2000_0001, Violation::ReservedMessage),
        (0x6000_0001, Violation::ReservedMessage),
        (0xA000_0001, Violation::ReservedMessage),
        (0x8000_0007, Violation::WindowShrank),
        (0xC000_0004, Violation::BadIomapIndex),
    ] {
        assert_eq!(handle(&mut protocol(8, Mode::Immediate), word), Err(violation), "{word:#x}");
    }
}

#[test]
fn data_needs_a_credit_and_an_advertised_buffer() {
    let mut end = protocol(2, Mode::Immediate);
    assert_eq!(
        [1, 0xC000_0003, 1].map(|word| handle(&mut end, word)),
        [Ok(()), Ok(()), Err(Violation::CreditsExceeded)]
    );
    let mut end = protocol(8, Mode::Immediate);
    assert_eq!([50, 1].map(|word| handle(&mut end, word)), [Ok(()), Err(Violation::BadDataLength)]);
}

#[test]
fn bad_advertisements_are_violations() {
    let advertise = |end: &mut Protocol, address| {
        let slot = Buffer { address, key: 1, length: 8 }.encode(ByteOrder::Little);
        end.handle_message(Message::Update(8), true, &mut Slots(vec![slot; 2]))
    };
    let mut end = protocol(8, Mode::Immediate);
    assert_eq!(advertise(&mut end, u64::MAX), Err(Violation::BadBuffer));
    assert_eq!(advertise(&mut end, 64), Ok(()));
    assert_eq!(advertise(&mut end, 64), Err(Violation::TooManyBuffers));
}

#[test]
fn an_update_without_bytes_leaves_the_slots_alone() {
    let mut end = protocol(8, Mode::Immediate);
    let mut half_written = Slots(vec![[1; SLOT_SIZE]; 2]);
    assert_eq!(end.handle_message(Message::Update(9), false, &mut half_written), Ok(()));
    assert_eq!((end.credits(), end.window()), (9, 50));
}

#[test]
fn unknown_words_and_late_data_are_ignored() {
    let mut end = protocol(8, Mode::Immediate);
    for word in [0x4000_0005, 0xE000_0001, 0xE000_0099, 3, 0xE000_0002, 4, 0xE000_0000, 5, 0xE000_0002] {
        assert_eq!(handle(&mut end, word), Ok(()));
    }
    assert_eq!((end.unread(), end.peer_ending()), (3, Ending::Disconnected));
    assert_eq!(end.poll_transmit(1, 1), None);
}

#[test]
fn the_disconnect_follows_all_data_and_is_last() {
    let mut end = protocol(8, Mode::Immediate);
    end.end(Ending::Disconnected);
    let mut next = |waiting, ready| end.poll_transmit(waiting, ready).map(|transmit| transmit.message);
    assert_eq!(next(60, 60), Some(Message::Update(8)));
    assert_eq!(next(60, 60), Some(Message::Data(50)));
    assert_eq!(next(10, 10), None);
    assert_eq!(next(0, 0), Some(Message::Disconnect));
    assert_eq!(next(0, 0), None);
}

#[test]
fn send_mode_leaves_receives_for_control_messages() {
    assert_eq!(protocol(384, Mode::Send).credits(), 378);
    assert_eq!(protocol(1, Mode::Send).credits(), 1);
    assert_eq!(Mode::Send.encode(Message::Shutdown), 0xE000_0002u32.to_ne_bytes());
}
