//! Decides when a writer uses the link, and with what window.

use super::tcp_channel::TcpChannel;
use crate::routes::recall::{RecallPause, SendChecks};
use rdma::promotion::{Flow, MOST_DOUBLINGS, QueueLink, Session, Sizing, Tcp, Window, send_ring_size};
use std::time::Duration;
use sys::clock::Ticks;
use sys::tcp;

/// A writer that keeps overtaking the answers to its offers waits for one after this many. That doubles if none comes.
pub const MISSES_BEFORE_A_WAIT: u32 = 16;

/// A flow that sends less in a tick would need a round trip of seconds to outgrow the first window.
const LEAST_BULK: u64 = 1024;

pub struct Pacing {
    pub checks: SendChecks,
    pub pause: RecallPause,
    pub misses_before_a_wait: u32,
    /// The program's bytes on either channel since the last tick.
    pub sent: u64,
    pub sizing: Sizing,
    pub window: Window,
}

impl Pacing {
    pub fn new() -> Self {
        let checks = SendChecks::new(Ticks::now());
        Self {
            checks,
            pause: RecallPause::default(),
            misses_before_a_wait: MISSES_BEFORE_A_WAIT,
            sent: 0,
            sizing: Sizing::new(),
            window: Window::default(),
        }
    }

    /// Comes at each tick. Returns whether the flow has changed its channel.
    pub fn size_window(&mut self, session: &mut Session<QueueLink>, tcp: &mut TcpChannel, elapsed: Duration) -> bool {
        let (bytes, preferred_tcp) = (std::mem::take(&mut self.sent), self.sizing.prefers_tcp());
        if !session.is_promoted() || !(bytes >= LEAST_BULK || session.is_resized() || self.sizing.is_measuring()) {
            return false;
        }
        let room = tcp.room_for(usize::MAX);
        let most_doublings = (1..=MOST_DOUBLINGS).rfind(|&it| send_ring_size(it) <= room).unwrap_or(0);
        // The link takes the same path as TCP, and its devices answer sooner than the kernels.
        let round_trip = tcp::least_round_trip(tcp.fd()).unwrap_or_default();
        self.sizing.tick(&Flow { elapsed, bytes, round_trip, window: self.window, most_doublings });
        if self.sizing.prefers_tcp() {
            session.recall(tcp, false);
        }
        session.drop_recalled_bytes();
        self.window = session.link().map(|link| link.adjust_window(self.sizing.wanted())).unwrap_or_default();
        session.refresh(tcp);
        self.sizing.prefers_tcp() != preferred_tcp
    }
}
