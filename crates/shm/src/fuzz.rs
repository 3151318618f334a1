//! A lane whose peer may write anything, anywhere in the header.

use super::layout::{HEADER_BYTES, SLOTS};
use super::{Lane, Segment};
use arbitrary::{Result, Unstructured};
use once_cell::sync::Lazy;
use std::sync::atomic::Ordering::Relaxed;
use sys::buffer::{Sink, Source};
use sys::clock::Ticks;
use sys::memory::Mapping;

const LONGEST: usize = 70_000;
const PERIOD: usize = 251;
const MOST_UNREAD: usize = SLOTS as usize * 32 * 1024;
const WORDS_PER_LINE: usize = 32;

fn stream_at(offset: usize, len: usize) -> &'static [u8] {
    static BYTES: Lazy<Vec<u8>> = Lazy::new(|| (0..LONGEST + PERIOD).map(|at| (at % PERIOD) as u8).collect());
    &BYTES[offset % PERIOD..][..len]
}

#[expect(clippy::unwrap_used)]
fn connect() -> ([Lane; 2], Mapping) {
    let (creator, file) = Segment::create().unwrap();
    let lanes = [creator, Segment::attach(&file).unwrap()].map(|segment| {
        let mut lane = Lane::new(segment.into());
        lane.attach(0, false);
        lane.open();
        lane
    });
    (lanes, Mapping::of_file(file, HEADER_BYTES).unwrap())
}

/// Until the header is first corrupted, every byte must arrive as sent. After that, calls only have to return
/// without a panic.
pub fn ring(input: &mut Unstructured) -> Result<()> {
    let (mut lanes, header) = connect();
    let (mut written, mut read, mut is_sound) = ([0; 2], [0; 2], true);
    while !input.is_empty() {
        let side = input.choose_index(2)?;
        let (lane, is_large) = (&mut lanes[side], input.ratio(1, 8)?);
        let len = input.int_in_range(0..=if is_large { LONGEST } else { 200 })?;
        lane.refresh();
        match input.int_in_range(0..=9)? {
            0..=2 => {
                let mut source = Source::from_slice(stream_at(written[side], len));
                let _ = lane.write(&mut source, Ticks::ZERO);
                written[side] += source.done();
            }
            action @ 3..=5 => {
                let (mut bytes, peeks) = (vec![0; len], action == 5);
                let mut sink = Sink::from_slice(&mut bytes);
                let outcome = if peeks { lane.peek(0, &mut sink) } else { lane.read(&mut sink) };
                let count = sink.done();
                if is_sound {
                    assert_eq!((outcome, count), (Ok(()), len.min(written[1 - side] - read[side])));
                    assert!(bytes[..count] == *stream_at(read[side], count));
                }
                read[side] += if peeks { 0 } else { count };
            }
            6 => {
                let mut counter = Sink::discarding(usize::MAX);
                let _ = lane.peek(len, &mut counter);
                assert!(counter.done() <= MOST_UNREAD);
                let _ = (lane.is_behind(len), lane.was_abandoned(), lane.kernel_status(0));
            }
            7 if lane.is_open() => lane.close(),
            7 => lane.open(),
            _ => {
                let line = input.choose_index(HEADER_BYTES / 4 / WORDS_PER_LINE)?;
                let word = &header.words()[line * WORDS_PER_LINE + input.choose_index(4)?];
                let near = word.load(Relaxed).wrapping_add_signed(input.arbitrary::<i8>()?.into());
                word.store(if is_large { input.arbitrary()? } else { near }, Relaxed);
                is_sound = false;
            }
        }
    }
    Ok(())
}
