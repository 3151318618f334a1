//! Whether a writer that waits for room spins or naps.
//!
//! A nap ends when half of the ring is free. That costs a slow reader nothing, since the other half keeps it busy while the
//! writer wakes up. A fast reader runs dry meanwhile, and only then does a spin raise the throughput.

use sys::clock::{MILLISECOND, Ticks};

/// The next nap after this time finds out whether the reader is still that fast.
const SPINS_LAST: u64 = 10 * MILLISECOND;

#[derive(Default)]
pub struct RoomWaits {
    is_napping: bool,
    reader_ran_dry: Option<Ticks>,
}

impl RoomWaits {
    /// Only a nap for room in the ring counts. While the writer waits for the kernel's bytes, the ring is always empty.
    pub fn note_nap(&mut self, is_for_room: bool) {
        self.is_napping = is_for_room;
    }

    pub fn note_nap_ended(&mut self, now: Ticks, is_ring_empty: bool) {
        if std::mem::take(&mut self.is_napping) {
            self.reader_ran_dry = is_ring_empty.then_some(now);
        }
    }

    pub fn does_spin_pay(&self, now: Ticks) -> bool {
        self.reader_ran_dry.is_some_and(|time| now.since(time) < SPINS_LAST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_writer_spins_only_for_a_while_after_its_nap_has_starved_the_reader() {
        let (mut waits, start) = (RoomWaits::default(), Ticks::now());
        assert!(!waits.does_spin_pay(start));
        waits.note_nap(false);
        waits.note_nap_ended(start, true);
        assert!(!waits.does_spin_pay(start));
        waits.note_nap(true);
        waits.note_nap_ended(start, true);
        assert!(waits.does_spin_pay(start.after(SPINS_LAST / 2)));
        assert!(!waits.does_spin_pay(start.after(2 * SPINS_LAST)));
        waits.note_nap(true);
        waits.note_nap_ended(start, false);
        assert!(!waits.does_spin_pay(start));
    }
}
