//! The shared half of a doorbell: which lanes have news, and whether their waiter is asleep. It does no I/O.
//!
//! Both sides decide by one atomic step on the summary. So either the waiter sees the news before it sleeps, or the writer
//! sees that it is asleep. The peer may set any bit, which costs the waiter a check of that lane.

use crate::layout::{ASLEEP, BELLS, Bell, GROUPS, WORDS_PER_GROUP, tail};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

const PLACES_PER_GROUP: u32 = 64 * WORDS_PER_GROUP as u32;
/// How many lanes a bell tells apart. Keys that are a multiple of this apart share a place.
pub const PLACES: u32 = GROUPS as u32 * PLACES_PER_GROUP;
const SLOT_BITS: u32 = 6;

/// One of the reader's bells, and a place in it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BellAddress {
    pub(crate) slot: usize,
    pub(crate) place: u32,
}

impl BellAddress {
    pub(crate) fn new(slot: usize, key: u32) -> Self {
        Self { slot: slot % BELLS, place: key % PLACES }
    }

    pub(crate) fn to_flags(self) -> u64 {
        (u64::from(self.place) << SLOT_BITS | (self.slot as u64 + 1)) << tail::BELL_SHIFT
    }

    /// Whatever the peer has put into the flags, the address is within the bells.
    pub(crate) fn from_flags(flags: u64) -> Option<Self> {
        let bits = ((flags & tail::BELL) >> tail::BELL_SHIFT) as u32;
        (bits != 0).then(|| Self::new((bits.wrapping_sub(1) % (1 << SLOT_BITS)) as usize, bits >> SLOT_BITS))
    }
}

fn set_bits(mut word: u64) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros())?;
        word &= word - 1;
        Some(bit)
    })
}

/// The writer's side.
impl Bell {
    /// Marks a place, and returns whether the waiter is asleep.
    pub fn post(&self, place: u32) -> bool {
        let group = (place / PLACES_PER_GROUP) as usize % GROUPS;
        self.news[group][place as usize / 64 % WORDS_PER_GROUP].fetch_or(1 << (place % 64), AcqRel);
        self.summary.fetch_or(1 << group, AcqRel) & ASLEEP != 0
    }

    /// Returns true for the one writer that must wake the waiter.
    pub fn claim_wake_up(&self) -> bool {
        self.summary.fetch_and(!ASLEEP, AcqRel) & ASLEEP != 0
    }
}

/// The waiter's side.
impl Bell {
    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.summary.load(Relaxed) & !ASLEEP != 0
    }

    /// Clears the marked places, and passes each to `take`.
    pub fn take_news(&self, mut take: impl FnMut(u32)) {
        for group in set_bits(self.summary.fetch_and(ASLEEP, AcqRel) & !ASLEEP) {
            for (index, word) in self.news[group as usize % GROUPS].iter().enumerate() {
                if word.load(Acquire) != 0 {
                    let first = group * PLACES_PER_GROUP + 64 * index as u32;
                    set_bits(word.swap(0, AcqRel)).for_each(|bit| take(first + bit));
                }
            }
        }
    }

    /// Asks to be woken by the next news. Returns false if there is some already.
    pub fn fall_asleep(&self) -> bool {
        self.summary.fetch_or(ASLEEP, AcqRel) & !ASLEEP == 0
    }

    /// Spares the writer its system call.
    pub fn wake_up(&self) {
        if self.summary.load(Relaxed) & ASLEEP != 0 {
            self.summary.fetch_and(!ASLEEP, AcqRel);
        }
    }
}
