//! Which services have had busy connections on shared memory. Later connections to them look for their peer early.
//!
//! Both ends keep such a score, and so come to the rendezvous at about the same call.

use crate::common::Context;
use shared::settings::CALLS_THAT_PAY;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};

/// This many early lanes in a row that do not pay end the early starts.
const FULL_SCORE: u8 = 4;

/// By a hash of the address. Services that share a place merely mislead each other.
static SCORES: [AtomicU8; 256] = [const { AtomicU8::new(0) }; 256];
static HAS_ANY_SCORED: AtomicBool = AtomicBool::new(false);

pub fn has_any_scored() -> bool {
    HAS_ANY_SCORED.load(Relaxed)
}

/// The score of the address on which the server of a connection listens.
#[derive(Clone, Copy)]
pub struct ServiceScore(&'static AtomicU8);

impl ServiceScore {
    pub fn of(cx: &mut Context) -> Option<Self> {
        let addresses = cx.addresses()?.canonical();
        let address = if cx.kernel.is_connector() { addresses.peer } else { addresses.local };
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one((address, cx.kernel.is_connector()));
        Some(Self(&SCORES[hash as usize % SCORES.len()]))
    }

    pub fn is_promising(self) -> bool {
        self.0.load(Relaxed) != 0
    }

    pub fn note_busy_connection(self) {
        self.change_score(|score| (score + 1).min(FULL_SCORE));
        HAS_ANY_SCORED.store(true, Relaxed);
    }

    pub fn note_waste(self) {
        self.change_score(|score| score.saturating_sub(1));
    }

    /// An update that another thread overwrites does no harm.
    fn change_score(self, change: impl FnOnce(u8) -> u8) {
        self.0.store(change(self.0.load(Relaxed)), Relaxed);
    }
}

/// A connection that has looked for its peer early. When dropped, it tells its service whether that has paid.
pub struct Bet {
    service: ServiceScore,
    has_paid: bool,
}

impl Bet {
    pub fn on(service: ServiceScore) -> Self {
        Self { service, has_paid: false }
    }

    pub fn settle(mut self, calls_on_lane: u64) {
        self.has_paid = calls_on_lane >= CALLS_THAT_PAY;
    }
}

impl Drop for Bet {
    fn drop(&mut self) {
        match self.has_paid {
            true => self.service.note_busy_connection(),
            false => self.service.note_waste(),
        }
    }
}
