//! What decides when a writer uses the link.

use crate::routes::recall::{RecallPause, SendChecks};
use sys::clock::Ticks;

/// A writer that keeps overtaking the answers to its offers waits for one after so many. That doubles if none comes.
pub const MISSES_BEFORE_A_WAIT: u32 = 16;

pub struct Pacing {
    pub checks: SendChecks,
    pub pause: RecallPause,
    pub misses_before_a_wait: u32,
}

impl Pacing {
    pub fn new() -> Self {
        let checks = SendChecks::new(Ticks::now());
        Self { checks, pause: RecallPause::default(), misses_before_a_wait: MISSES_BEFORE_A_WAIT }
    }
}
