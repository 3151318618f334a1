//! The library's record of one epoll set.

use super::entries::{Entries, check};
use super::ready_queue::ReadyQueue;
use crate::common::{Admission, SocketId, Watcher, WatcherId};
use crate::mux::pace::Pace;
use crate::routes::service_thread::{self, TimerClient};
use runtime::lock::Lock;
use runtime::spin::SpinPolicy;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;
use sys::Fd;

/// A set with promoted sockets is no longer attended if it has had no wait through our hooks for this long.
const LONGEST_WITHOUT_WAIT: Duration = Duration::from_millis(100);

/// Locks are taken in this order: `state`, a socket's, the queue's.
pub struct Set {
    state: Lock<SetState>,
    queue: ReadyQueue,
    has_inner_sets: AtomicBool,
    /// `is_on_tcp` is false for good, so a wait need not take the lock to ask.
    has_left_tcp: AtomicBool,
    this: Weak<Self>,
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
    /// While the service thread has a timer for the set: `WaitHistory::batch` at the time that it was set.
    batch_at_timer: Option<u32>,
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
    /// The threads that sleep in the kernel's set itself, until they have the lock again. Each may have fetched events that
    /// our record does not show yet. One that is cancelled stays counted, which only costs one-shot entries a system call.
    pub fetchers: u32,
}

impl WaitHistory {
    #[inline(always)]
    pub fn end_fetch(&mut self) {
        // If a signal handler has forked during the sleep, the child's count is zero already.
        self.fetchers = self.fetchers.saturating_sub(1);
    }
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
    pub(super) fn new(fd: Fd) -> Arc<Self> {
        let history = WaitHistory {
            batch: 0,
            pace: Pace::NEW,
            policy: SpinPolicy::NEW,
            has_peer_elsewhere: true,
            waits_without_lanes: 0,
            fetchers: 0,
        };
        let (recent, inner_sets, batch_at_timer) = Default::default();
        Arc::new_cyclic(|this| Self {
            state: Lock::new(SetState { entries: Entries::new(fd), history, recent, inner_sets, batch_at_timer }),
            queue: ReadyQueue::new(fd),
            has_inner_sets: false.into(),
            has_left_tcp: false.into(),
            this: this.clone(),
        })
    }

    #[inline(always)]
    pub(super) fn state(&self) -> &Lock<SetState> {
        &self.state
    }

    #[inline(always)]
    pub(super) fn queue(&self) -> &ReadyQueue {
        &self.queue
    }

    #[inline(always)]
    pub(super) fn may_be_on_tcp(&self) -> bool {
        !self.has_left_tcp.load(Relaxed)
    }

    /// Whether a wait has nothing to add to the kernel's events, and nothing to put in order first.
    #[inline(always)]
    pub(super) fn is_on_tcp(&self, SetState { entries, .. }: &SetState) -> bool {
        if entries.has_been_active() || self.has_inner_sets.load(Relaxed) {
            self.has_left_tcp.store(true, Relaxed);
            return false;
        }
        entries.is_attended()
            && !(entries.has_index() || entries.is_passive() || self.queue.has_entries() || self.queue.is_exposed())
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
        entries.pass_links_on(&self.queue);
        entries.mirror_in_kernel(&self.queue);
    }

    /// Called by a thread that may now return to the program, whose next wait may bypass our hooks.
    #[inline(always)]
    pub(super) fn leave(&self, state: &mut SetState) {
        if state.entries.has_links() {
            self.leave_links(state);
        }
    }

    #[inline(never)]
    fn leave_links(&self, state: &mut SetState) {
        state.entries.pass_links_on(&self.queue);
        if state.batch_at_timer.is_some() || !state.entries.is_attended() || self.queue.is_watched() {
            return;
        }
        match self.this.upgrade().is_some_and(|this| service_thread::add_client_if_running(this)) {
            true => self.set_timer(state),
            false => state.entries.put_links_back(),
        }
    }

    fn set_timer(&self, state: &mut SetState) {
        state.batch_at_timer = Some(state.history.batch);
        service_thread::set_timer(self.this.clone(), LONGEST_WITHOUT_WAIT);
    }

    /// A sleeper sets the timer again when it wakes.
    fn end_timer(&self, state: &mut SetState) {
        state.batch_at_timer = None;
        service_thread::remove_client(self);
        if state.entries.has_links() && !self.queue.is_watched() {
            state.entries.put_links_back();
        }
    }

    /// The service thread and the links have stayed with the parent.
    pub(super) fn reset_in_child(&self) {
        self.queue.forget_sleepers();
        let SetState { entries, history, batch_at_timer, .. } = &mut *self.state.lock();
        history.fetchers = 0;
        entries.set_passive(true);
        entries.set_inherited(true);
        entries.leave_wake_set_to_parent();
        (*entries.doorbell(), *batch_at_timer) = Default::default();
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

impl TimerClient for Set {
    fn on_timeout(&self) {
        // The lock's holder may be waiting for this thread, by way of a peer in the same process.
        let Some(mut state) = self.state.try_lock() else {
            return service_thread::set_timer(self.this.clone(), LONGEST_WITHOUT_WAIT);
        };
        match state.batch_at_timer {
            Some(batch) if batch != state.history.batch && state.entries.has_links() && !self.queue.is_watched() => {
                self.set_timer(&mut state);
            }
            Some(_) => self.end_timer(&mut state),
            None => {}
        }
    }

    fn prepare_stop(&self) {}

    fn stop(&self) {
        self.end_timer(&mut self.state.lock());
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
            entries.note_closing(id);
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
