//! The library's record of one epoll set.

use super::entries::{Entries, check};
use super::ready_queue::ReadyQueue;
use crate::common::{Admission, SocketId, Watcher, WatcherId};
use crate::mux::pace::Pace;
use runtime::lock::Lock;
use runtime::spin::SpinPolicy;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use sys::Fd;

/// Locks are taken in this order: `state`, a socket's, the queue's.
pub struct Set {
    state: Lock<SetState>,
    queue: ReadyQueue,
    has_inner_sets: AtomicBool,
}

/// What the set's lock protects. Only a bundle: each part belongs to the call that is named.
pub struct SetState {
    pub entries: Entries,
    /// For `epoll_wait`.
    pub history: WaitHistory,
    /// For `epoll_ctl`.
    pub recent: RecentEntries,
    /// Sets that the program has added to this one.
    inner_sets: Vec<Weak<Set>>,
}

/// What one `epoll_wait` leaves for the next.
pub struct WaitHistory {
    /// Counts the batches of events, so that no entry gets into one twice.
    pub batch: u32,
    pub pace: Pace,
    pub policy: SpinPolicy,
    /// Whether a peer ran on another core when the set last checked a lane.
    pub has_peer_elsewhere: bool,
    /// The waits since the overlay last had something to report.
    pub waits_without_lanes: usize,
}

/// Guesses the entry of a descriptor, without the socket's lock.
#[derive(Default)]
pub struct RecentEntries(Vec<u32>);

impl RecentEntries {
    const PLACES: usize = 1024;

    #[inline(always)]
    pub fn get(&self, fd: Fd) -> Option<u32> {
        self.0.get(fd.0 as usize % Self::PLACES).copied()
    }

    pub fn put(&mut self, fd: Fd, id: u32) {
        let place = fd.0 as usize % Self::PLACES;
        self.0.resize(self.0.len().max(place + 1), 0);
        self.0[place] = id;
    }
}

impl Set {
    pub(super) fn new(fd: Fd) -> Self {
        let history = WaitHistory {
            batch: 0,
            pace: Pace::NEW,
            policy: SpinPolicy::NEW,
            has_peer_elsewhere: true,
            waits_without_lanes: 0,
        };
        let state =
            SetState { entries: Entries::new(fd), history, recent: RecentEntries::default(), inner_sets: Vec::new() };
        Self { state: Lock::new(state), queue: ReadyQueue::new(fd), has_inner_sets: false.into() }
    }

    #[inline(always)]
    pub(super) fn state(&self) -> &Lock<SetState> {
        &self.state
    }

    #[inline(always)]
    pub(super) fn queue(&self) -> &ReadyQueue {
        &self.queue
    }

    /// From now on the set's descriptor is readable whenever the set has something to report.
    pub(super) fn expose(&self) {
        let is_news = !self.queue.is_exposed();
        self.queue.expose();
        self.update_inner_sets();
        let entries = &mut self.state.lock().entries;
        entries.note_use();
        if is_news {
            entries.activate_lanes();
            entries
                .ids()
                .into_iter()
                .filter_map(|id| entries.get(id))
                .for_each(|entry| entry.socket().note_set_exposed(entry.fd()));
        }
        entries.mirror_in_kernel(&self.queue);
    }

    /// Records that `inner` has been added to this set, or removed from it.
    pub(super) fn set_inner(&self, inner: &Arc<Self>, is_added: bool) {
        let inner_sets = &mut self.state.lock().inner_sets;
        inner_sets.retain(|known| known.strong_count() != 0 && known.as_ptr() != Arc::as_ptr(inner));
        if is_added {
            inner_sets.push(Arc::downgrade(inner));
            self.has_inner_sets.store(true, Relaxed);
        }
    }

    /// Makes the kernel's view of each inner set true, before this one is waited on.
    #[inline(always)]
    pub(super) fn update_inner_sets(&self) {
        if self.has_inner_sets.load(Relaxed) {
            self.expose_inner_sets();
        }
    }

    #[cold]
    fn expose_inner_sets(&self) {
        let inner_sets = self.state.lock().inner_sets.clone();
        inner_sets.iter().filter_map(Weak::upgrade).for_each(|inner| inner.expose());
    }
}

impl Watcher for Set {
    fn id(&self) -> WatcherId {
        self.queue.id()
    }

    fn admit(&self, entry: u32, has_bell: bool) -> Option<Admission> {
        self.queue.admit(entry, has_bell)
    }

    fn is_exposed(&self) -> bool {
        self.queue.is_exposed()
    }

    fn notify(&self, entry: u32) {
        self.queue.notify(entry);
    }

    fn closing(&self, id: u32, socket: SocketId, is_last: bool) {
        let entries = &mut self.state.lock().entries;
        if entries.find(id, socket).is_some() {
            // The last moment at which the kernel's registration can be named.
            entries.sync_one(&self.queue, id);
            if is_last {
                entries.remove(&self.queue, id);
            }
        }
    }

    fn set_suspended(&self, id: u32, socket: SocketId, is_suspended: bool) {
        let entries = &mut self.state.lock().entries;
        let is_passive = entries.is_passive();
        let Some(entry) = entries.find(id, socket) else { return };
        entry.set_suspended(is_suspended, is_passive);
        if entry.is_replaced() && !is_suspended {
            entries.observe(id, check);
        }
        entries.sync_one(&self.queue, id);
    }
}
