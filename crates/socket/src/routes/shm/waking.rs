//! Sleeping beside an open ring, and waking a reader that does.

use super::ShmPath;
use crate::common::{Common, Context};
use crate::interface::{Hearing, INPUT};
use runtime::spin;
use shm::Nap;
use std::time::Duration;
use sys::clock::Ticks;

/// The reader's side.
impl ShmPath {
    /// Whether the reader should nap rather than sleep in the kernel.
    pub(super) fn may_nap(&mut self, cx: &mut Context) -> bool {
        let may_nap = self.lane.is_open() && self.naps.is_worth_it(Ticks::now(), self.lane.is_peer_using_ring());
        if may_nap {
            cx.watchers.count_sleep();
            cx.publish_counts();
        }
        may_nap
    }

    /// `None` if the lane has changed since its last `refresh`.
    pub(super) fn prepare_nap(&mut self, cx: &Context) -> Option<(Nap, Duration)> {
        self.lane.prepare_nap(cx.kernel.received().bytes()).map(|nap| (nap, self.naps.limit()))
    }

    /// For a `poll` that has just found nothing.
    pub fn prepare_lone_nap(&mut self, cx: &mut Context) -> Option<(Nap, Duration)> {
        if self.refresh() && self.may_nap(cx) { self.prepare_nap(cx) } else { None }
    }

    /// Has the peer's next write ring the waiter's doorbell. Failing that, it closes the ring, so that the write goes
    /// through the kernel.
    pub fn prepare_sleep(&mut self, cx: &Context, interest: u32, hearing: Hearing) {
        if interest & INPUT == 0 || !self.lane.is_open() {
            return;
        }
        let peer = self.peer.as_ref().filter(|peer| peer.is_ours() && self.lane.can_peer_ring());
        // The lane holds one address, so the waiter must be the only one. A `poll` counts as a call.
        let address = match (hearing, cx.kernel.received().calls_under_way(), cx.watchers.input_registrations()) {
            (Hearing::Poll(doorbell), 1, 0) => peer.and_then(|peer| doorbell.address_for(peer, 0, None)),
            (Hearing::Epoll { doorbell, entry, set }, 0, 1) => {
                peer.and_then(|peer| doorbell.address_for(peer, entry, Some(set)))
            }
            _ => return self.lane.close(),
        };
        self.was_bell_refused = address.is_none();
        match address {
            Some(address) => self.lane.arm(address),
            None => self.lane.close(),
        }
    }
}

/// The writer's side.
impl ShmPath {
    /// Follows a write to the ring that has found the reader's request for a wake-up.
    #[inline(never)]
    pub(super) fn wake_reader(&mut self, common: &Common) {
        let (was_napping, address) = self.lane.wake_reader();
        let was_asleep = address.is_some_and(|address| {
            self.peer.as_ref().and_then(|peer| peer.ring(address).ok()).unwrap_or_else(|| {
                self.wake_through_kernel(common);
                true
            })
        });
        if was_napping || was_asleep {
            spin::note_peer_woken();
        }
    }

    /// A sleeper always watches its TCP socket too, so a recall wakes it.
    #[cold]
    fn wake_through_kernel(&mut self, common: &Common) {
        self.lane.stop_ringing();
        self.recaller.recall(common.descriptors.numbers().iter().copied(), 0);
    }
}
