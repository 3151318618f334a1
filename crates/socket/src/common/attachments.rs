//! The parts of a socket that waits use without its lock.

use super::notifier::Notifier;
use super::watchers::Registration;
use once_cell::race::OnceBox;
use once_cell::sync::OnceCell;
use runtime::gate;
use runtime::log::warn;
use shm::{ReaderProgress, Segment, Snapshot};
use std::sync::Arc;

/// Each part is set at most once, under the socket's lock, and then lives as long as the socket. So a thread
/// can go on watching it while another thread changes the route.
#[derive(Default)]
pub struct Attachments {
    segment: OnceCell<Arc<Segment>>,
    notifier: OnceBox<Arc<Notifier>>,
}

impl Attachments {
    /// Whether the socket may have events that the kernel does not know. If not, waits leave it to the kernel.
    #[inline(always)]
    pub fn may_have_own_events(&self) -> bool {
        self.has_segment() || self.notifier.get().is_some()
    }

    #[inline(always)]
    pub fn has_segment(&self) -> bool {
        self.segment.get().is_some()
    }

    pub fn attach_segment(&self, segment: Arc<Segment>) -> Arc<Segment> {
        self.segment.get_or_init(|| segment).clone()
    }

    /// See [`Segment::is_settled`]. True for a socket without a lane.
    pub fn is_lane_settled(&self) -> bool {
        self.segment.get().is_none_or(|segment| segment.is_settled())
    }

    /// Whether the peer has written, or changed its status, since `snapshot` was taken.
    #[inline(always)]
    pub fn has_input_changed(&self, snapshot: Snapshot) -> bool {
        self.segment.get().is_none_or(|segment| snapshot.is_outdated(segment))
    }

    /// How far the peer has read.
    pub fn reader_progress(&self) -> Option<ReaderProgress> {
        self.segment.get().map(|segment| segment.reader_progress())
    }

    /// Loads the cache line that the next check for input will read.
    #[inline(always)]
    pub fn prefetch(&self) {
        self.segment.get().inspect(|segment| segment.prefetch());
    }

    #[inline(always)]
    pub fn notifier(&self) -> Option<&Arc<Notifier>> {
        self.notifier.get()
    }

    /// Makes the process's gate and the socket's notifier, unless they exist. The caller holds the socket's lock,
    /// so that no fork falls between making the gate and using it.
    pub(super) fn attach_notifier(&self, registrations: &[Registration]) -> Option<&Arc<Notifier>> {
        gate::prepare().inspect_err(|error| warn!("staying on TCP: cannot make the wake-up gate: {error}")).ok()?;
        Some(self.notifier.get_or_init(|| Box::new(Arc::new(Notifier::new(registrations)))))
    }
}
