//! The ring and the segment, with both ends on one thread.
#![allow(clippy::unwrap_used)]

use super::layout::{BULK_BYTES, HEADER_BYTES, INLINE_BYTES, SEGMENT_BYTES, SLOTS};
use super::ring::{Corrupt, Reader, Refusal, Writer};
use super::{Lane, Segment, WriteError};
use once_cell::sync::Lazy;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rustix::fd::OwnedFd;
use rustix::fs::{self, MemfdFlags, SealFlags};
use std::sync::atomic::Ordering::Relaxed;
use sys::Errno;
use sys::buffer::{Sink, Source};
use sys::clock::Ticks;
use sys::memory::Mapping;

const BULK: usize = BULK_BYTES as usize;
/// A prime, so that a byte from the wrong lap or slot differs from the right one.
const PERIOD: usize = 65_521;

fn stream_at(offset: usize, len: usize) -> &'static [u8] {
    static BYTES: Lazy<Vec<u8>> = Lazy::new(|| {
        let period: Vec<_> = (0..PERIOD as u32).map(|at| (at.wrapping_mul(0x9e37_79b1) >> 24) as u8).collect();
        period.repeat(2 * BULK / PERIOD + 2)
    });
    &BYTES[offset % PERIOD..][..len]
}

/// One direction, which checks every byte that it delivers.
struct Pipe {
    segment: Segment,
    writer: Writer,
    reader: Reader,
    written: usize,
    read: usize,
}

impl Pipe {
    fn open() -> Self {
        let (segment, mut reader) = (Segment::create().unwrap().0, Reader::NEW);
        reader.open(segment.outbound());
        Self { segment, writer: Writer::NEW, reader, written: 0, read: 0 }
    }

    fn write(&mut self, len: usize) -> Result<(), Refusal> {
        let mut source = Source::from_slice(stream_at(self.written, len));
        let outcome = self.writer.write(self.segment.outbound(), &mut source);
        assert_eq!(outcome.is_ok(), source.remaining() == 0);
        self.written += source.done();
        outcome
    }

    fn read(&mut self, room: usize) {
        let mut bytes = vec![0; room];
        let mut sink = Sink::from_slice(&mut bytes);
        self.reader.read(self.segment.outbound(), &mut sink, true).unwrap();
        let len = sink.done();
        assert_eq!(len, room.min(self.written - self.read));
        assert!(bytes[..len] == *stream_at(self.read, len), "wrong bytes after {}", self.read);
        self.read += len;
    }

    fn last_position(&self) -> u32 {
        self.segment.outbound().slot(self.writer.tail().wrapping_sub(1)).position.load(Relaxed)
    }
}

#[test]
fn every_size_across_the_inline_limit_arrives() {
    let mut pipe = Pipe::open();
    for len in 1..=3 * INLINE_BYTES {
        pipe.write(len).unwrap();
        pipe.read(len / 2);
        pipe.read(len);
    }
}

#[test]
fn a_full_ring_takes_one_record_for_each_that_is_wholly_read() {
    let mut pipe = Pipe::open();
    (0..SLOTS).for_each(|_| pipe.write(2).unwrap());
    pipe.read(1);
    assert_eq!(pipe.write(2), Err(Refusal::Full));
    pipe.read(1);
    assert_eq!([pipe.write(2), pipe.write(2)], [Ok(()), Err(Refusal::Full)]);
    pipe.read(BULK);
}

#[test]
fn a_full_bulk_area_still_lets_small_records_in() {
    let mut pipe = Pipe::open();
    assert_eq!((pipe.write(BULK + 1000), pipe.written), (Err(Refusal::Full), BULK));
    assert_eq!([pipe.write(INLINE_BYTES + 1), pipe.write(INLINE_BYTES)], [Err(Refusal::Full), Ok(())]);
    pipe.read(2 * BULK);
}

#[test]
fn the_bulk_area_wraps_around_unread_records() {
    let (mut pipe, len, mut laps) = (Pipe::open(), 30_001, 0);
    for _ in 0..100 {
        while pipe.write(len).is_ok() {
            laps += usize::from(pipe.last_position() == 0);
        }
        assert!(pipe.written - pipe.read > BULK - 3 * len, "room was wasted");
        pipe.read(len);
    }
    assert!(laps > 5);
}

#[test]
fn a_drained_bulk_area_rewinds() {
    let mut pipe = Pipe::open();
    for _ in 0..100 {
        pipe.write(1000).unwrap();
        assert!(pipe.last_position() < 16 * 1024);
        pipe.read(1000);
    }
}

#[test]
fn bulk_positions_wrap_at_32_bits() {
    let mut pipe = Pipe::open();
    // When the writer restarts at offset zero, its position advances to the start of the next lap.
    for _ in 0..(1 << 32) / BULK - 2 {
        pipe.write(8192).unwrap();
        pipe.read(8192);
    }
    for _ in 0..16 {
        assert_eq!(pipe.write(2 * BULK), Err(Refusal::Full));
        assert!(pipe.written - pipe.read >= BULK - 64 * 1024);
        pipe.read(BULK / 2);
    }
}

#[test]
fn record_numbers_wrap_at_32_bits() {
    let mut pipe = Pipe::open();
    (pipe.writer, pipe.reader) = super::ring::ends_after(u32::MAX - 2 * SLOTS);
    for _ in 0..3 * SLOTS {
        pipe.reader.open(pipe.segment.outbound());
        while pipe.write(200).is_ok() {}
        assert_eq!(pipe.written - pipe.read, 200 * SLOTS as usize);
        pipe.reader.close(pipe.segment.outbound());
        pipe.read(200);
    }
    assert_eq!(pipe.writer.tail(), 2 * SLOTS - 2);
    pipe.read(BULK);
}

#[test]
fn a_closed_ring_refuses_records_and_keeps_those_inside() {
    let mut pipe = Pipe::open();
    pipe.write(5).unwrap();
    pipe.reader.close(pipe.segment.outbound());
    assert_eq!(pipe.write(5), Err(Refusal::Closed));
    pipe.read(100);
    assert_eq!(pipe.read, 5);
}

#[test]
fn a_record_outside_the_bulk_area_or_without_bytes_is_corrupt() {
    for (len, position) in [(0, 0), (200, BULK_BYTES - 199), (u32::MAX, 0), (200, u32::MAX)] {
        let mut pipe = Pipe::open();
        pipe.write(200).unwrap();
        let ring = pipe.segment.outbound();
        ring.slot(0).len.store(len, Relaxed);
        ring.slot(0).position.store(position, Relaxed);
        assert_eq!(pipe.reader.read(ring, &mut Sink::from_slice(&mut [0; 8]), true), Err(Corrupt));
    }
}

fn active_lane(segment: Segment) -> Lane {
    let mut lane = Lane::new(segment.into());
    lane.attach(0, false);
    lane.open();
    lane
}

#[test]
fn no_record_overtakes_unread_kernel_bytes() {
    let [mut writer, mut reader] = <[_; 2]>::from(Segment::pair().unwrap()).map(active_lane);
    writer.announce_kernel(3, false);
    for (received, outcome) in [(2, Err(WriteError::Behind)), (3, Ok(()))] {
        assert!(reader.acknowledge_kernel(received));
        assert_eq!(writer.write(&mut Source::from_slice(b"x"), Ticks::ZERO), outcome);
    }
    assert!(!reader.acknowledge_kernel(4), "a write that the peer did not count went unnoticed");
}

#[test]
fn records_that_a_dead_peer_has_left_do_not_keep_it_alive() {
    let [mut server, mut dead] = <[_; 2]>::from(Segment::pair().unwrap()).map(active_lane);
    assert!(server.acknowledge_kernel(0) && dead.acknowledge_kernel(0));
    (0..100).for_each(|_| dead.write(&mut Source::from_slice(b"?"), Ticks::ZERO).unwrap());
    let answer = |_: &u32| {
        // A tick may be longer than a nanosecond, so the pause is longer than the lane's millisecond.
        std::thread::sleep(std::time::Duration::from_millis(10));
        server.read(&mut Sink::discarding(1)).unwrap();
        server.write(&mut Source::from_slice(b"!"), Ticks::now()).is_ok()
    };
    assert_eq!((0..100).take_while(answer).count(), 1);
}

#[derive(Clone, Debug)]
enum Step {
    Write(usize),
    Read(usize),
    Close,
    Open,
}

fn step() -> impl Strategy<Value = Step> {
    let size = || prop_oneof![4 => 1..2 * INLINE_BYTES, 3 => 1..40_000usize, 1 => 1..BULK];
    prop_oneof![
        8 => size().prop_map(Step::Write),
        6 => size().prop_map(Step::Read),
        1 => Just(Step::Close),
        3 => Just(Step::Open),
    ]
}

/// Values to write into the header. Small ones pass for valid stamps, lengths and control words far more often than
/// random ones.
fn corruptions() -> impl Strategy<Value = Vec<(usize, u32)>> {
    // In each direction's cache lines, the fields that steer the ring come first.
    let place = (0..2usize, 0..8usize, 0..4usize).prop_map(|(side, line, word)| (1 + side * 131 + line) * 32 + word);
    let word = prop_oneof![0..4u32, 0..300u32, (0..4u32).prop_map(|epoch| 1 << 31 | epoch), any::<u32>()];
    vec((prop_oneof![4 => place, 1 => 0..HEADER_BYTES / 4], word), 0..8)
}

proptest! {
    #![proptest_config(Config { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_steps_deliver_the_stream_in_order(steps in vec(step(), 0..400)) {
        let mut pipe = Pipe::open();
        for step in steps {
            match step {
                Step::Write(len) => {
                    let (is_open, is_empty) = (pipe.reader.is_open(), pipe.written == pipe.read);
                    let outcome = pipe.write(len);
                    prop_assert_eq!(outcome == Err(Refusal::Closed), !is_open);
                    prop_assert!(!(is_open && is_empty && len <= BULK / 2) || outcome.is_ok());
                }
                Step::Read(room) => pipe.read(room),
                Step::Close => pipe.reader.close(pipe.segment.outbound()),
                Step::Open if !pipe.reader.is_open() => pipe.reader.open(pipe.segment.outbound()),
                Step::Open => {}
            }
        }
        pipe.read(2 * BULK);
    }

    #[test]
    fn a_corrupting_peer_causes_no_panic_and_no_endless_loop(
        noise in proptest::option::of(0..PERIOD),
        steps in vec((corruptions(), step()), 0..200),
    ) {
        let (segment, file) = Segment::create().unwrap();
        let (mut lane, peer) = (active_lane(segment), Mapping::of_file(file, SEGMENT_BYTES).unwrap());
        if let Some(offset) = noise {
            peer.span().write(&stream_at(offset, BULK).repeat(3));
        }
        for (corruptions, step) in steps {
            corruptions.into_iter().for_each(|(place, word)| peer.words()[place].store(word, Relaxed));
            lane.refresh();
            match step {
                Step::Write(len) => {
                    let mut source = Source::from_slice(stream_at(0, len));
                    let outcome = lane.write(&mut source, Ticks::now());
                    prop_assert_eq!(outcome.is_ok(), source.remaining() == 0);
                    let _ = (lane.is_behind(len), lane.was_abandoned());
                }
                Step::Read(room) => {
                    let mut bytes = vec![0; room];
                    let (mut peeked, mut sink) = (Sink::discarding(room), Sink::from_slice(&mut bytes));
                    let (peek, read) = (lane.peek(0, &mut peeked), lane.read(&mut sink));
                    prop_assert_eq!((&peek, peeked.done()), (&read, sink.done()));
                    if read.is_err() {
                        lane.discard_unread();
                    }
                }
                Step::Close => lane.close(),
                Step::Open => lane.open(),
            }
        }
    }
}

const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

fn memory_file(len: u64, seals: SealFlags) -> OwnedFd {
    let file = fs::memfd_create(c"test", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
    fs::ftruncate(&file, len).unwrap();
    fs::fcntl_add_seals(&file, seals).unwrap();
    file
}

#[test]
fn only_a_sealed_file_of_the_right_size_is_attached() {
    let (right, refusal) = (SEGMENT_BYTES as u64, |len, seals| Segment::attach(memory_file(len, seals)).err());
    assert_eq!(refusal(right, SEALS), None);
    for missing in SEALS.iter().chain([SEALS]) {
        assert_eq!(refusal(right, SEALS - missing), Some(Errno::PROTO), "without {missing:?}");
    }
    for len in [0, right - 1, right + 1, 1 << 40] {
        assert_eq!(refusal(len, SEALS), Some(Errno::PROTO), "{len} bytes");
    }
    assert_eq!(refusal(right, SEALS | SealFlags::WRITE), Some(Errno::PERM));
    assert!(Segment::attach(rustix::pipe::pipe().unwrap().0).is_err());
}

#[test]
fn an_offer_is_either_taken_once_or_withdrawn() {
    let (creator, file) = Segment::create().unwrap();
    assert!(creator.withdraw());
    assert_eq!(Segment::attach(&file).err(), Some(Errno::CANCELED));

    let (creator, file) = Segment::create().unwrap();
    assert!(Segment::attach(&file).is_ok() && creator.is_attached() && !creator.withdraw());
    assert_eq!(Segment::attach(&file).err(), Some(Errno::CANCELED));
}
