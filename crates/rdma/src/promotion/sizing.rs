//! Decides how large a window a link asks for, and sends a flow back to TCP where it cannot have enough.
//!
//! A window lets one ring's worth of bytes pass in a round trip, so one that is too small makes RDMA slower than TCP.

use crate::transport::{FIRST_WINDOW, MOST_DOUBLINGS, Window};
use std::time::Duration;

/// A ring is handed back in halves, so it must hold twice what a round trip carries. A third leaves room to see that.
const ROUND_TRIPS_IN_A_WINDOW: f64 = 3.0;
/// A flow that lacks window comes in one burst for each round trip, so a rate is measured over several.
const ROUND_TRIPS_IN_A_SAMPLE: u32 = 4;
/// The window shrinks to the most that it has needed in a period of this length.
const SHRINK_PERIOD: Duration = Duration::from_secs(1);
/// A flow that has lacked window for this long is tried on TCP.
const SHORTAGE: Duration = Duration::from_millis(200);
/// TCP gets this long to gain speed and fill its buffer, and is then measured for as long.
const WARM_UP: Duration = Duration::from_millis(200);
/// For how long the winner of a trial keeps the flow. It doubles with each trial.
const TERMS: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(64));

/// What has happened since the last call of `Sizing::tick`.
pub struct Flow {
    pub elapsed: Duration,
    /// Bytes sent, on either channel.
    pub bytes: u64,
    pub round_trip: Duration,
    pub window: Window,
    /// The largest window that a recall could send through TCP.
    pub most_doublings: u8,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Meter {
    time: Duration,
    bytes: u64,
}

impl Meter {
    fn and(self, flow: &Flow) -> Self {
        Self { time: self.time + flow.elapsed, bytes: self.bytes + flow.bytes }
    }

    fn rate(self) -> f64 {
        self.bytes as f64 / self.time.as_secs_f64()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Carrier {
    /// With what it has carried while its window was too small.
    Link(Meter),
    WarmingUp {
        link_rate: f64,
        time: Duration,
    },
    Trial {
        link_rate: f64,
        tcp: Meter,
    },
    Tcp,
}

pub struct Sizing {
    carrier: Carrier,
    sample: Meter,
    wanted: u8,
    /// The most that the flow has needed in this period, and the period's age.
    peak: (u8, Duration),
    term_left: Duration,
    next_term: Duration,
}

impl Sizing {
    pub fn new() -> Self {
        let carrier = Carrier::Link(Meter::default());
        Self {
            carrier,
            sample: Meter::default(),
            wanted: 0,
            peak: (0, Duration::ZERO),
            term_left: Duration::ZERO,
            next_term: TERMS.0,
        }
    }

    /// The doublings to ask for.
    pub fn wanted(&self) -> u8 {
        self.wanted
    }

    pub fn prefers_tcp(&self) -> bool {
        !matches!(self.carrier, Carrier::Link(_))
    }

    /// Whether it needs ticks even if they have no bytes to tell of.
    pub fn is_measuring(&self) -> bool {
        self.sample.bytes != 0 || self.prefers_tcp()
    }

    /// Whether TCP has won its trial.
    pub fn has_found_tcp_faster(&self) -> bool {
        self.carrier == Carrier::Tcp
    }

    pub fn tick(&mut self, flow: &Flow) {
        self.sample = self.sample.and(flow);
        if self.sample.time >= ROUND_TRIPS_IN_A_SAMPLE * flow.round_trip {
            let Meter { time: elapsed, bytes } = std::mem::take(&mut self.sample);
            self.judge(&Flow { elapsed, bytes, ..*flow });
        }
    }

    fn judge(&mut self, flow: &Flow) {
        let in_flight = Meter::default().and(flow).rate() * flow.round_trip.as_secs_f64();
        let is_enough = |doublings: &u8| (FIRST_WINDOW << doublings) as f64 >= ROUND_TRIPS_IN_A_WINDOW * in_flight;
        let needed = if self.prefers_tcp() { 0 } else { (0..=MOST_DOUBLINGS).find(is_enough).unwrap_or(u8::MAX) };
        self.peak = (self.peak.0.max(needed), self.peak.1 + flow.elapsed);
        self.wanted = self.wanted.max(needed).min(flow.most_doublings);
        if self.peak.1 >= SHRINK_PERIOD {
            (self.wanted, self.peak) = (self.wanted.min(self.peak.0), (0, Duration::ZERO));
        }
        self.term_left = self.term_left.saturating_sub(flow.elapsed);
        self.carrier = self.next_carrier(flow, needed > flow.window.doublings && !flow.window.is_changing);
    }

    fn next_carrier(&mut self, flow: &Flow, lacks_window: bool) -> Carrier {
        let back_to_link = Carrier::Link(Meter::default());
        match self.carrier {
            Carrier::Link(_) if !lacks_window || !self.term_left.is_zero() => back_to_link,
            Carrier::Link(link) if link.time < SHORTAGE => Carrier::Link(link.and(flow)),
            Carrier::Link(link) => Carrier::WarmingUp { link_rate: link.rate(), time: Duration::ZERO },
            Carrier::WarmingUp { link_rate, time } if time < WARM_UP => {
                Carrier::WarmingUp { link_rate, time: time + flow.elapsed }
            }
            Carrier::WarmingUp { link_rate, .. } => Carrier::Trial { link_rate, tcp: Meter::default().and(flow) },
            Carrier::Trial { link_rate, tcp } if tcp.time < WARM_UP => Carrier::Trial { link_rate, tcp: tcp.and(flow) },
            Carrier::Trial { link_rate, tcp } => {
                (self.term_left, self.next_term) = (self.next_term, (2 * self.next_term).min(TERMS.1));
                if tcp.rate() > link_rate { Carrier::Tcp } else { back_to_link }
            }
            // A flow that has stopped may be another kind when it goes on.
            Carrier::Tcp if self.term_left.is_zero() || flow.bytes == 0 => back_to_link,
            Carrier::Tcp => Carrier::Tcp,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(20);

    /// Runs a flow for a minute on a path whose window cannot grow, and returns the share of the time that TCP had.
    fn share_on_tcp(link_rate: u64, tcp_rate: u64) -> f64 {
        let (mut sizing, round_trip, mut on_tcp) = (Sizing::new(), Duration::from_millis(1), 0);
        for _ in 0..3000 {
            let bytes = if sizing.prefers_tcp() { tcp_rate } else { link_rate } / 50;
            on_tcp += u32::from(sizing.prefers_tcp());
            sizing.tick(&Flow { elapsed: TICK, bytes, round_trip, window: Window::default(), most_doublings: 0 });
            assert_eq!(sizing.wanted(), 0);
        }
        f64::from(on_tcp) / 3000.0
    }

    #[test]
    fn a_flow_that_lacks_window_takes_the_faster_channel() {
        assert!(share_on_tcp(100_000_000, 500_000_000) > 0.96);
        assert!((0.001..0.04).contains(&share_on_tcp(100_000_000, 50_000_000)));
    }

    #[test]
    fn a_flow_with_enough_window_is_left_alone() {
        assert_eq!(share_on_tcp(10_000_000, 500_000_000), 0.0);
    }
}
