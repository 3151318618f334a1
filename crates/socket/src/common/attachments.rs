//! The parts of a socket that waits use without its lock.

use super::notifier::Notifier;
use super::probe::ErrorQueue;
use super::watchers::Registration;
use once_cell::race::OnceBox;
use once_cell::sync::OnceCell;
use runtime::gate;
use runtime::log::warn;
use shared::settings::GateMode;
use shm::{ReaderProgress, Segment, Snapshot};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// A connection gets a new lane each time that its peer passes the socket on, but no more than this many.
const MOST_LANES: usize = 16;

static HAS_ANY_HAD_LANE: AtomicBool = AtomicBool::new(false);

/// Whether any socket of this process has had a lane. It only says which short way a call should try first.
#[inline(always)]
pub fn has_any_had_lane() -> bool {
    HAS_ANY_HAD_LANE.load(Relaxed)
}

/// Each part is set under the socket's lock, and then lives as long as the socket. So a thread can go on watching it while
/// another thread changes the route.
#[derive(Default)]
pub struct Attachments {
    segments: SegmentList,
    notifier: OnceBox<Arc<Notifier>>,
    /// The socket has a lane, or another holder may give it one.
    may_have_lane: AtomicBool,
    error_queue: ErrorQueue,
}

/// The segments of a connection's lanes, the oldest first.
#[derive(Default)]
struct SegmentList {
    first: OnceCell<Arc<Segment>>,
    rest: OnceBox<SegmentList>,
}

impl SegmentList {
    fn tails(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |list| list.rest.get())
    }

    /// The newest.
    #[inline(always)]
    fn get(&self) -> Option<&Arc<Segment>> {
        if self.rest.get().is_none() { self.first.get() } else { self.last() }
    }

    #[cold]
    fn last(&self) -> Option<&Arc<Segment>> {
        self.tails().last()?.first.get()
    }
}

impl Attachments {
    /// Whether the socket may have events that the kernel does not know. If not, waits leave it to the kernel.
    #[inline(always)]
    pub fn may_have_own_events(&self) -> bool {
        self.may_have_lane.load(Acquire) || self.notifier.get().is_some()
    }

    #[inline(always)]
    pub fn error_queue(&self) -> &ErrorQueue {
        &self.error_queue
    }

    #[inline(always)]
    pub fn has_segment(&self) -> bool {
        self.segments.first.get().is_some()
    }

    pub fn attach_segment(&self, segment: Arc<Segment>) {
        if let Err(segment) = self.segments.first.set(segment) {
            let new = Box::new(SegmentList { first: segment.into(), rest: OnceBox::new() });
            self.segments.tails().last().map(|last| last.rest.set(new));
        }
        self.may_have_lane.store(true, Release);
        HAS_ANY_HAD_LANE.store(true, Relaxed);
    }

    #[cfg(all(test, not(loom)))]
    pub fn segment(&self) -> Option<&Arc<Segment>> {
        self.segments.get()
    }

    pub fn has_room_for_segment(&self) -> bool {
        self.segments.tails().count() < MOST_LANES
    }

    /// While another holder may give the socket a lane, each wait must ask it.
    pub fn set_expects_segment(&self, expects: bool) {
        self.may_have_lane.store(expects || self.has_segment(), Release);
    }

    /// See [`Segment::is_settled`]. True for a socket without a lane.
    pub fn is_lane_settled(&self) -> bool {
        self.segments.get().is_none_or(|segment| segment.is_settled())
    }

    /// Whether the peer has written, or changed its status, since `snapshot` was taken.
    #[inline(always)]
    pub fn has_input_changed(&self, snapshot: Snapshot) -> bool {
        self.segments.get().is_none_or(|segment| snapshot.is_outdated(segment))
    }

    /// How far the peer has read.
    pub fn reader_progress(&self) -> Option<ReaderProgress> {
        self.segments.get().map(|segment| segment.reader_progress())
    }

    /// Loads the cache line that the next check for input will read.
    #[inline(always)]
    pub fn prefetch(&self) {
        self.segments.get().inspect(|segment| segment.prefetch());
    }

    #[inline(always)]
    pub fn notifier(&self) -> Option<&Arc<Notifier>> {
        self.notifier.get()
    }

    /// Makes the process's gate and the socket's notifier, unless they exist. The caller holds the socket's lock,
    /// so that no fork falls between making the gate and using it.
    pub(super) fn attach_notifier(&self, registrations: &[Registration], mode: GateMode) -> Option<&Arc<Notifier>> {
        gate::prepare().inspect_err(|error| warn!("staying on TCP: cannot make the wake-up gate: {error}")).ok()?;
        Some(self.notifier.get_or_init(|| Box::new(Arc::new(Notifier::new(registrations, mode)))))
    }
}
