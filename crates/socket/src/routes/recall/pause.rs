//! The pause that follows a timed recall.

use sys::clock::{MILLISECOND, Ticks};

/// The first pause after a timed recall lasts this long, and for this many sends. Each further one is twice as long.
const FIRST_PAUSE: (u64, u32) = (50 * MILLISECOND, 4);
const MOST_DOUBLINGS: u32 = 11;
/// Each stretch of this length without a timed recall halves the next pause.
const GOOD_STRETCH: u64 = 2000 * MILLISECOND;

/// Keeps a writer on TCP after a timed recall. The reader may be waiting where we cannot see it, and would then be
/// delayed for each message.
#[derive(Default)]
pub struct RecallPause {
    doublings: u32,
    /// When the pause began or, if none lasts, when the last one ended.
    since: Ticks,
    /// The length of the pause that lasts, and the sends that it still needs.
    left: Option<(u64, u32)>,
}

impl RecallPause {
    pub fn begin(&mut self, now: Ticks) {
        if self.left.is_none() {
            self.doublings = u64::from(self.doublings).saturating_sub(now.since(self.since) / GOOD_STRETCH) as u32;
            (self.since, self.left) = (now, Some((FIRST_PAUSE.0 << self.doublings, FIRST_PAUSE.1 << self.doublings)));
            self.doublings = (self.doublings + 1).min(MOST_DOUBLINGS);
        }
    }

    /// Counts a send, and returns whether it must take the kernel.
    pub fn lasts(&mut self, now: Ticks) -> bool {
        let Some((length, sends)) = &mut self.left else { return false };
        if *sends == 0 && now.since(self.since) >= *length {
            (self.since, self.left) = (now, None);
            return false;
        }
        *sends = sends.saturating_sub(1);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many sends take the kernel if they come a second apart.
    fn sends_in_pause(pause: &mut RecallPause, now: &mut Ticks) -> usize {
        pause.begin(*now);
        std::iter::repeat_with(|| {
            *now = now.after(1000 * MILLISECOND);
            pause.lasts(*now)
        })
        .take_while(|&lasts| lasts)
        .count()
    }

    #[test]
    fn the_pause_doubles_with_each_timed_recall_and_shrinks_while_the_lane_works() {
        let (mut pause, mut now) = (RecallPause::default(), Ticks::ZERO);
        assert_eq!([(); 4].map(|()| sends_in_pause(&mut pause, &mut now)), [4, 8, 16, 32]);
        now = now.after(3 * GOOD_STRETCH);
        assert_eq!(sends_in_pause(&mut pause, &mut now), 8);
    }
}
