//! What a simulated fabric takes time for, and what its adapters refuse.

use std::time::Duration;

use crate::verbs::Capacity;

/// The bytes that RoCE version 2 and Ethernet add to each packet, with the gap to the next.
const FRAMING: usize = 82;
/// How often a device sends a packet before it gives up.
const ATTEMPTS: u32 = 8;

#[derive(Clone, Copy, Debug)]
pub struct Cable {
    pub gigabits: u32,
    pub round_trip: Duration,
    /// The most bytes that a sender puts into a packet.
    pub mtu: usize,
    /// Larger packets vanish.
    pub largest_passed: usize,
    /// The acknowledgement of one in this many requests is lost, and comes `ack_timeout` later, for the repetition.
    pub loses_one_ack_in: Option<u64>,
    pub ack_timeout: Duration,
}

impl Cable {
    pub fn new(gigabits: u32, round_trip: Duration) -> Self {
        let ack_timeout = 8 * round_trip;
        Self { gigabits, round_trip, mtu: 4096, largest_passed: 4096, loses_one_ack_in: None, ack_timeout }
    }
}

/// The schedule of one direction.
#[derive(Default)]
pub struct Timeline {
    is_free: Duration,
    requests: u64,
}

impl Timeline {
    /// When a request of `length` bytes has arrived, which may be never, and when its sender learns the outcome.
    pub fn send(&mut self, cable: &Cable, now: Duration, length: usize) -> (Duration, Duration) {
        let bits = 8 * (length + length.div_ceil(cable.mtu).max(1) * FRAMING) as u64;
        self.is_free = self.is_free.max(now) + Duration::from_nanos(bits.div_ceil(cable.gigabits.into()));
        self.requests += 1;
        if length.min(cable.mtu) > cable.largest_passed {
            return (Duration::MAX, self.is_free + ATTEMPTS * cable.ack_timeout);
        }
        let is_lost = cable.loses_one_ack_in.is_some_and(|count| self.requests.is_multiple_of(count));
        (self.is_free + cable.round_trip / 2, self.is_free + cable.round_trip + cable.ack_timeout * u32::from(is_lost))
    }
}

/// The largest queue pair that a device makes.
#[derive(Clone, Copy, Debug)]
pub struct Adapter {
    pub queue: u32,
    pub inline: u32,
}

impl Adapter {
    pub const UNLIMITED: Self = Self { queue: u32::MAX, inline: u32::MAX };
    /// Limits of the kinds that drivers have: ample, little inline data, none, and a device that is short of memory.
    pub const COMMON: [Self; 4] = [
        Self { queue: 32_768, inline: 828 },
        Self { queue: 4095, inline: 48 },
        Self { queue: 16_383, inline: 0 },
        Self { queue: 128, inline: 96 },
    ];

    pub fn grants(&self, capacity: &Capacity) -> bool {
        capacity.sends.max(capacity.receives) <= self.queue && capacity.inline <= self.inline
    }
}
