//! The lane and the segment, with both ends on one thread.
#![allow(clippy::unwrap_used)]

use super::layout::{RING_BYTES, SEGMENT_BYTES, word_at};
use super::{Corrupt, KernelWriter, Lane, PIECE_BYTES, Recall, Segment, WriteError};
use once_cell::sync::Lazy;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rustix::fd::OwnedFd;
use rustix::fs::{self, MemfdFlags, SealFlags};
use std::sync::atomic::Ordering::Relaxed;
use sys::Errno;
use sys::buffer::{Sink, Source};
use sys::memory::{Mapping, Span};

const RING: usize = RING_BYTES as usize;
/// A prime, so that a byte from the wrong lap differs from the right one.
const PERIOD: usize = 65_521;

fn stream_at(offset: usize, len: usize) -> &'static [u8] {
    static BYTES: Lazy<Vec<u8>> = Lazy::new(|| {
        let period: Vec<_> = (0..PERIOD as u32).map(|at| (at.wrapping_mul(0x9e37_79b1) >> 24) as u8).collect();
        period.repeat(2 * RING / PERIOD + 2)
    });
    &BYTES[offset % PERIOD..][..len]
}

fn active_lane(segment: Segment) -> Lane {
    segment.set_watched(true);
    let mut lane = Lane::new(segment.into());
    lane.attach(0, false);
    lane.open();
    lane
}

/// A kernel socket that takes `room` bytes at a time.
#[derive(Default)]
struct Socket {
    written: u64,
    room: usize,
    unread: Vec<u8>,
}

impl KernelWriter for Socket {
    fn written(&mut self) -> Option<u64> {
        Some(self.written)
    }

    fn send(&mut self, parts: [Span; 2]) -> usize {
        let mut bytes = vec![0; parts[0].len() + parts[1].len()];
        parts[0].read(&mut bytes);
        parts[1].read(&mut bytes[parts[0].len()..]);
        bytes.truncate(self.room);
        self.written += bytes.len() as u64;
        self.unread.extend(&bytes);
        bytes.len()
    }
}

/// One direction, which checks every byte that it delivers.
struct Pipe {
    writer: Lane,
    reader: Lane,
    socket: Socket,
    written: usize,
    read: usize,
}

impl Pipe {
    /// Its ring has carried `position` bytes already.
    fn at(position: u32) -> Self {
        let (creator, peer) = Segment::pair().unwrap();
        creator.outbound().shared.writer.tail.store(word_at(position), Relaxed);
        creator.outbound().shared.reader.head.store(word_at(position), Relaxed);
        Self { writer: active_lane(creator), reader: active_lane(peer), socket: Socket::default(), written: 0, read: 0 }
    }

    fn write(&mut self, len: usize) -> Result<(), WriteError> {
        let mut source = Source::from_slice(stream_at(self.written, len));
        let outcome = self.writer.write(&mut source);
        assert_eq!(outcome.is_ok(), source.remaining() == 0);
        self.written += source.done();
        outcome
    }

    fn expect(&mut self, bytes: &[u8]) {
        assert!(bytes == stream_at(self.read, bytes.len()), "wrong bytes after {}", self.read);
        self.read += bytes.len();
    }

    fn read(&mut self, room: usize) {
        let mut bytes = vec![0; room];
        let mut sink = Sink::from_slice(&mut bytes);
        self.reader.refresh();
        self.reader.read(&mut sink).unwrap();
        let len = sink.done();
        assert_eq!(len, room.min(self.written - self.read));
        self.expect(&bytes[..len]);
    }

    fn recall(&mut self, room: usize) -> Recall {
        self.socket.room = room;
        self.writer.segment().recall(&mut self.socket)
    }

    /// Recalls in parts of `room` bytes, and reads those from the kernel.
    fn recall_and_read(&mut self, room: usize) {
        while self.recall(room) == Recall::Short {}
        self.writer.end_recall(self.socket.written, false);
        let bytes = std::mem::take(&mut self.socket.unread);
        self.expect(&bytes);
        assert!(self.read == self.written && self.reader.acknowledge_kernel(self.socket.written));
    }
}

#[test]
fn a_ring_holds_its_size_in_bytes_however_small_the_writes() {
    let mut pipe = Pipe::at(0);
    (0..RING / 2).for_each(|_| pipe.write(2).unwrap());
    pipe.read(1);
    assert_eq!(pipe.write(2), Err(WriteError::Behind));
    pipe.read(1);
    assert_eq!([pipe.write(2), pipe.write(1)], [Ok(()), Err(WriteError::Behind)]);
    pipe.read(2 * RING);
}

#[test]
fn the_capacity_bounds_the_unread_bytes() {
    let mut pipe = Pipe::at(0);
    pipe.writer.set_capacity(3000);
    assert_eq!((pipe.write(10_000), pipe.written), (Err(WriteError::Behind), 3000));
}

#[test]
fn bytes_wrap_around_the_memory_and_positions_around_32_bits() {
    let (mut pipe, len) = (Pipe::at(u32::MAX - 2 * RING_BYTES), 30_001);
    for _ in 0..100 {
        while pipe.write(len).is_ok() {}
        assert!(pipe.written - pipe.read > RING - len, "room was wasted");
        pipe.read(len);
    }
    pipe.recall_and_read(100_000);
}

#[test]
fn a_ring_that_is_drained_stays_in_its_first_pages() {
    let mut pipe = Pipe::at(0);
    for _ in 0..1000 {
        pipe.write(100).unwrap();
        pipe.read(100);
    }
    let mut later_pages = vec![1; RING - 8192];
    pipe.writer.segment().outbound().bytes.split_at(8192).1.read(&mut later_pages);
    assert!(later_pages.iter().all(|&byte| byte == 0));
}

#[test]
fn a_ring_that_is_closed_paused_or_unwatched_refuses_bytes_and_keeps_those_inside() {
    let stops: [fn(&mut Pipe); 3] =
        [|pipe| pipe.reader.close(), |pipe| pipe.reader.pause(), |pipe| pipe.writer.segment().set_watched(false)];
    for stop in stops {
        let mut pipe = Pipe::at(0);
        pipe.write(5).unwrap();
        stop(&mut pipe);
        assert_eq!(pipe.write(5), Err(WriteError::NoReader));
        pipe.read(100);
        assert_eq!(pipe.read, 5);
    }
}

#[test]
fn a_tail_too_far_from_the_head_is_corrupt() {
    let mut pipe = Pipe::at(0);
    pipe.writer.segment().outbound().shared.writer.tail.store(word_at(RING_BYTES + 1), Relaxed);
    pipe.reader.refresh();
    assert_eq!(pipe.reader.read(&mut Sink::discarding(8)), Err(Corrupt));
}

#[test]
fn no_byte_overtakes_unread_kernel_bytes() {
    let mut pipe = Pipe::at(0);
    pipe.writer.announce_kernel(3, false);
    for (received, outcome) in [(2, Err(WriteError::Behind)), (3, Ok(()))] {
        assert!(pipe.reader.acknowledge_kernel(received));
        assert_eq!(pipe.write(1), outcome);
    }
    assert!(!pipe.reader.acknowledge_kernel(4), "a write that the peer did not count went unnoticed");
}

#[test]
fn bytes_stay_in_the_ring_if_the_kernel_has_later_ones() {
    let mut pipe = Pipe::at(0);
    pipe.write(5).unwrap();
    pipe.socket.written += 1;
    assert_eq!((pipe.recall(RING), pipe.socket.unread.len()), (Recall::Refused, 0));
    pipe.read(100);
}

impl Pipe {
    /// The next `len` bytes bypass the writer's hooks, and the reader puts them back.
    fn overtake_and_put_back(&mut self, len: usize) {
        (self.written, self.socket.written) = (self.written + len, self.socket.written + len as u64);
        assert_eq!(self.recall(RING), Recall::Refused);
        self.reader.detach();
        self.reader.refresh();
        let unread = self.reader.unread();
        assert!(unread.len() + len <= self.reader.room_to_put_back(unread));
        assert!(self.reader.put_back(unread, stream_at(self.read, unread.len() + len)));
    }
}

#[test]
fn bytes_that_were_put_back_can_be_read_and_recalled() {
    for (position, first) in [(0, 5), (u32::MAX - 100, 5), (7, RING - 3 * PIECE_BYTES)] {
        let mut pipe = Pipe::at(position);
        pipe.write(first).unwrap();
        pipe.overtake_and_put_back(PIECE_BYTES);
        pipe.read(3);
        pipe.overtake_and_put_back(PIECE_BYTES);
        let unread = pipe.reader.unread();
        assert_eq!(pipe.reader.room_to_put_back(unread), RING - PIECE_BYTES - 3);
        // A writer that has not noticed still copies into the ring.
        assert!(!pipe.writer.write_piece(&Source::from_slice(&[0; 4096])));
        assert_eq!(pipe.recall(RING), Recall::Done);
        let bytes = std::mem::take(&mut pipe.socket.unread);
        pipe.expect(&bytes);
        assert_eq!(pipe.read, pipe.written);
    }
}

#[test]
fn a_write_just_ahead_of_bytes_that_were_put_back_is_noticed() {
    struct Overtaken(u64);
    impl KernelWriter for Overtaken {
        fn written(&mut self) -> Option<u64> {
            Some(self.0)
        }

        fn send(&mut self, [first, second]: [Span; 2]) -> usize {
            self.0 += (1 + first.len() + second.len()) as u64;
            first.len() + second.len()
        }
    }
    let mut pipe = Pipe::at(0);
    pipe.write(5).unwrap();
    pipe.overtake_and_put_back(2);
    assert_eq!(pipe.writer.segment().recall(&mut Overtaken(2)), Recall::Interleaved);
    assert!(pipe.reader.is_peer_recalling() && !pipe.reader.reclaim_rest(2 + 1 + 7));
}

#[test]
fn a_write_between_two_parts_of_a_recall_is_noticed() {
    let mut pipe = Pipe::at(0);
    pipe.write(5).unwrap();
    assert_eq!(pipe.recall(2), Recall::Short);
    pipe.socket.written += 1;
    assert_eq!(pipe.recall(RING), Recall::Interleaved);
}

#[test]
fn the_rest_of_a_short_recall_is_read_at_the_end_of_the_stream() {
    let mut pipe = Pipe::at(0);
    pipe.write(5).unwrap();
    assert!(pipe.recall(2) == Recall::Short && pipe.reader.is_peer_recalling());
    let bytes = std::mem::take(&mut pipe.socket.unread);
    pipe.expect(&bytes);
    assert!(!pipe.reader.reclaim_rest(3), "a byte that was not recalled went unnoticed");
    assert!(pipe.reader.reclaim_rest(2));
    pipe.read(100);
    assert_eq!(pipe.read, 5);
}

#[derive(Clone, Debug)]
enum Step {
    Write(usize),
    Read(usize),
    Recall(usize),
    Close,
    Open,
}

fn step() -> impl Strategy<Value = Step> {
    let size = || prop_oneof![4 => 1..200usize, 3 => 1..40_000usize, 1 => 1..RING];
    prop_oneof![
        8 => size().prop_map(Step::Write),
        6 => size().prop_map(Step::Read),
        1 => (1000..RING).prop_map(Step::Recall),
        1 => Just(Step::Close),
        3 => Just(Step::Open),
    ]
}

/// Values to write into the header. Small ones pass for valid positions and flags far more often than random ones.
fn corruptions() -> impl Strategy<Value = Vec<(usize, u32)>> {
    let place = (0..7usize, 0..6usize).prop_map(|(line, word)| line * 32 + word);
    vec((place, prop_oneof![0..4u32, 0..300u32, any::<u32>()]), 0..8)
}

proptest! {
    #![proptest_config(Config { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_steps_deliver_the_stream_in_order(steps in vec(step(), 0..400)) {
        let mut pipe = Pipe::at(0);
        for step in steps {
            match step {
                Step::Write(len) => {
                    let (is_open, unread) = (pipe.reader.is_open(), pipe.written - pipe.read);
                    let outcome = pipe.write(len);
                    prop_assert_eq!(outcome == Err(WriteError::NoReader), !is_open);
                    prop_assert_eq!(outcome.is_ok(), is_open && unread + len <= RING);
                    prop_assert!(!is_open || outcome.is_ok() || pipe.written - pipe.read > RING - PIECE_BYTES);
                }
                Step::Read(room) => pipe.read(room),
                Step::Recall(room) => pipe.recall_and_read(room),
                Step::Close => pipe.reader.close(),
                Step::Open => pipe.reader.open(),
            }
        }
        pipe.read(2 * RING);
    }

    #[test]
    fn a_corrupting_peer_causes_no_panic_and_no_endless_loop(
        noise in proptest::option::of(0..PERIOD),
        steps in vec((corruptions(), step()), 0..200),
    ) {
        let (segment, file) = Segment::create().unwrap();
        let (mut lane, peer) = (active_lane(segment), Mapping::of_file(file, SEGMENT_BYTES).unwrap());
        if let Some(offset) = noise {
            peer.span().write(&stream_at(offset, RING).repeat(3));
        }
        for (corruptions, step) in steps {
            corruptions.into_iter().for_each(|(place, word)| peer.words()[place].store(word, Relaxed));
            lane.refresh();
            match step {
                Step::Write(len) => {
                    let mut source = Source::from_slice(stream_at(0, len));
                    prop_assert_eq!(lane.write(&mut source).is_ok(), source.remaining() == 0);
                    lane.is_behind(len);
                }
                Step::Read(room) => {
                    let (mut bytes, unread) = (vec![0; room], lane.show_unread());
                    let (mut peeked, mut sink) = (Sink::discarding(room), Sink::from_slice(&mut bytes));
                    let (peek, read) = (lane.peek(unread, &mut peeked), lane.read(&mut sink));
                    prop_assert_eq!((&peek, peeked.done()), (&read, sink.done()));
                    if read.is_err() {
                        lane.discard_unread();
                    }
                }
                Step::Recall(room) => {
                    let mut socket = Socket { room, ..Socket::default() };
                    lane.segment().recall(&mut socket);
                    prop_assert!(socket.unread.len() <= RING);
                    lane.reclaim_rest(room as u64);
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
    let (right, refusal) = (SEGMENT_BYTES as u64, |len, seals| Segment::open(memory_file(len, seals)).err());
    assert_eq!(refusal(right, SEALS), None);
    for missing in SEALS.iter().chain([SEALS]) {
        assert_eq!(refusal(right, SEALS - missing), Some(Errno::PROTO), "without {missing:?}");
    }
    for len in [0, right - 1, right + 1, 1 << 40] {
        assert_eq!(refusal(len, SEALS), Some(Errno::PROTO), "{len} bytes");
    }
    assert_eq!(refusal(right, SEALS | SealFlags::WRITE), Some(Errno::PERM));
    assert!(Segment::open(rustix::pipe::pipe().unwrap().0).is_err());
}

#[test]
fn an_offer_is_either_taken_once_or_withdrawn() {
    let (creator, file) = Segment::create().unwrap();
    assert!(creator.withdraw());
    assert_eq!(Segment::open(&file).unwrap().attach().err(), Some(Errno::CANCELED));

    let (creator, file) = Segment::create().unwrap();
    assert!(Segment::open(&file).unwrap().attach().is_ok() && creator.is_attached() && !creator.withdraw());
    assert_eq!(Segment::open(&file).unwrap().attach().err(), Some(Errno::CANCELED));
}
