//! A lane whose peer may write anything, anywhere in the header, and a rendezvous in which a stranger may say anything.

use super::folder::exchange::{self, SequenceNumbers};
use super::layout::{HEADER_BYTES, RING_BYTES, SegmentHeader};
use super::{KernelWriter, Lane, Recall, Segment};
use arbitrary::{Result, Unstructured};
use once_cell::sync::Lazy;
use std::sync::atomic::Ordering::Relaxed;
use sys::buffer::{Sink, Source};
use sys::memory::{Mapping, Span};

const LONGEST: usize = 70_000;
const PERIOD: usize = 251;
const WORDS_PER_LINE: usize = 32;

fn stream_at(offset: usize, len: usize) -> &'static [u8] {
    static BYTES: Lazy<Vec<u8>> =
        Lazy::new(|| (0..RING_BYTES as usize + PERIOD).map(|at| (at % PERIOD) as u8).collect());
    &BYTES[offset % PERIOD..][..len]
}

#[expect(clippy::unwrap_used)]
fn connect() -> ([Lane; 2], Mapping) {
    let (creator, file) = Segment::create().unwrap();
    let lanes = [creator, Segment::open(&file).unwrap()].map(|segment| {
        segment.set_watched(true);
        let mut lane = Lane::new(segment.into());
        lane.attach(0, false);
        lane.open();
        lane
    });
    (lanes, Mapping::of_file(file, HEADER_BYTES).unwrap())
}

/// One direction's kernel socket, whose bytes are read as soon as they are sent.
#[derive(Default)]
struct Socket {
    written: u64,
    room: usize,
    sent: Vec<u8>,
}

impl KernelWriter for Socket {
    fn written(&mut self) -> Option<u64> {
        Some(self.written)
    }

    fn send(&mut self, parts: [Span; 2]) -> usize {
        self.sent = vec![0; parts[0].len() + parts[1].len()];
        parts[0].read(&mut self.sent);
        parts[1].read(&mut self.sent[parts[0].len()..]);
        self.sent.truncate(self.room);
        self.written += self.sent.len() as u64;
        self.sent.len()
    }
}

/// Until the header is first corrupted, every byte must arrive as sent. After that, calls only have to return
/// without a panic.
pub fn ring(input: &mut Unstructured) -> Result<()> {
    let ((mut lanes, header), mut sockets) = (connect(), <[Socket; 2]>::default());
    let (mut written, mut read, mut is_sound) = ([0; 2], [0; 2], true);
    while !input.is_empty() {
        let side = input.choose_index(2)?;
        let (lane, is_large) = (&mut lanes[side], input.ratio(1, 8)?);
        let len = input.int_in_range(0..=if is_large { LONGEST } else { 200 })?;
        lane.refresh();
        match input.int_in_range(0..=10)? {
            0..=2 => {
                let mut source = Source::from_slice(stream_at(written[side], len));
                let _ = lane.write(&mut source);
                written[side] += source.done();
            }
            action @ 3..=5 => {
                let (mut bytes, peeks, unread) = (vec![0; len], action == 5, lane.show_unread());
                let mut sink = Sink::from_slice(&mut bytes);
                let outcome = if peeks { lane.peek(unread, &mut sink) } else { lane.read(&mut sink) };
                let count = sink.done();
                if is_sound {
                    let due = if unread.is_recalled() { 0 } else { written[1 - side] - read[side] };
                    assert_eq!((outcome, count), (Ok(()), len.min(due)));
                    assert!(bytes[..count] == *stream_at(read[side], count));
                }
                read[side] += if peeks { 0 } else { count };
            }
            6 => {
                let (unread, mut counter) = (lane.unread(), Sink::discarding(usize::MAX));
                if let Some(recalled) = lane.shown_and_recalled(unread) {
                    let _ = lane.peek_recalled(recalled, sockets[1 - side].written, &mut counter);
                }
                assert!(counter.done() <= RING_BYTES as usize);
                let _ = (lane.is_behind(len), lane.is_peer_recalling(), lane.kernel_status(0));
                if !is_sound {
                    lane.reclaim_rest(len as u64);
                }
            }
            7 if lane.is_open() => lane.close(),
            7 => lane.open(),
            8 => {
                let socket = &mut sockets[side];
                socket.room = len;
                let (outcome, sent) = (lane.segment().recall(socket), std::mem::take(&mut socket.sent));
                assert!(!is_sound || sent == stream_at(read[1 - side], sent.len()));
                read[1 - side] += sent.len();
                assert!(!is_sound || (outcome == Recall::Done) == (read[1 - side] == written[side]));
                if outcome == Recall::Done {
                    lane.end_recall(socket.written, false);
                    assert!(lanes[1 - side].acknowledge_kernel(socket.written) || !is_sound);
                }
            }
            _ => {
                let line = input.choose_index(size_of::<SegmentHeader>() / 4 / WORDS_PER_LINE)?;
                let word = &header.words()[line * WORDS_PER_LINE + input.choose_index(6)?];
                let near = word.load(Relaxed).wrapping_add_signed(input.arbitrary::<i8>()?.into());
                word.store(if is_large { input.arbitrary()? } else { near }, Relaxed);
                is_sound = false;
            }
        }
    }
    Ok(())
}

/// Changes a few of the message's bytes or its length, or leaves it as it is.
fn tamper(input: &mut Unstructured, message: &[u8]) -> Result<Vec<u8>> {
    let mut changed = message.to_vec();
    for _ in 0..input.int_in_range(0..=2)? {
        *changed.get_mut(input.choose_index(message.len())?).unwrap_or(&mut 0) = input.arbitrary()?;
    }
    if input.ratio(1, 8)? {
        changed.resize(input.int_in_range(0..=80)?, input.arbitrary()?);
    }
    Ok(changed)
}

/// An exchange proves its ends exactly if nobody has changed it. Frames and messages of any content cause no panic.
pub fn rendezvous(input: &mut Unstructured) -> Result<()> {
    let (numbers, place) = (SequenceNumbers { own: input.arbitrary()?, peer: input.arbitrary()? }, input.arbitrary()?);
    let mirrored = SequenceNumbers { own: numbers.peer, peer: numbers.own };
    let (call, first) = exchange::call(numbers, place, [input.arbitrary::<u8>()? | 1; _]);
    let heard = tamper(input, &first)?;
    match exchange::answer(mirrored, place, [input.arbitrary::<u8>()? | 1; _], &heard) {
        Some((answer, expected)) => {
            let answered = tamper(input, &answer)?;
            assert_eq!(call.finish(&answered), (heard == first && answered == answer).then_some(expected));
        }
        None => assert!(heard != first),
    }
    let rest = input.bytes(input.len())?;
    let _ = (sys::frame::Frame::parse(rest), exchange::answer(mirrored, place, [1; _], rest));
    Ok(())
}
