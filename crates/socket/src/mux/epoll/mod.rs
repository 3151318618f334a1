//! epoll: the kernel's set, with an overlay for the events that only we know of.
//!
//! Sockets stay registered in the kernel with the program's own flags and data, so the kernel
//! still reports all that passes through it. The overlay looks only at *active* entries: those
//! with an open lane, unread records, or fresh completions. Idle sockets cost a wait nothing.

mod control;
mod entries;
mod entry;
mod fork;
mod inbox;
mod wait;

pub use control::{control, control_quickly};
pub use entry::Interest;
pub use wait::wait;

use crate::Socket;
use crate::lifetime::is_retired;
use crate::readiness::{Admission, Purpose, Watcher};
use entries::Entries;
use inbox::Inbox;
use runtime::critical;
use runtime::lock::Lock;
use runtime::table::{Handle, Table};
use std::any::Any;
use std::sync::Arc;
use sys::{Fd, process};

pub(super) static SETS: Table<Arc<Set>> = Table::new();

/// Locks are taken in this order: `entries`, a socket's, the inbox's.
pub struct Set {
    entries: Lock<Entries>,
    inbox: Inbox,
}

#[inline(always)]
pub fn is_set(fd: Fd) -> bool {
    SETS.contains(fd.0)
}

/// Runs `body` as a critical section if `fd` is a set that we follow.
#[inline(always)]
pub fn with<R>(fd: Fd, body: impl FnOnce(&Arc<Set>) -> R) -> Option<R> {
    if !is_set(fd) {
        return None;
    }
    critical::section(|| SETS.get(fd.0).map(|set| critical::guarded(set, |set| body(set))))
}

/// Starts to follow a set.
pub fn track(fd: Fd) {
    if !is_retired() && process::owns_memory() {
        release(fd);
        SETS.insert(fd.0, SETS.create(Arc::new(Set { entries: Lock::new(Entries::new(fd)), inbox: Inbox::new(fd) })));
    }
}

/// `new` has just become another number for the set at `fd`.
pub(super) fn duplicated(fd: Fd, new: Fd) {
    let Some(set) = SETS.get(fd.0).filter(|_| process::owns_memory()) else { return };
    release(new);
    set.entries.lock().fds.push(new);
    if !SETS.insert(new.0, set.clone()) {
        set.expose();
    }
}

/// Drops a number of a set.
pub(super) fn release(fd: Fd) {
    let Some(set) = SETS.remove(fd.0) else { return };
    let mut entries = set.entries.lock();
    // Another process may go on with the set.
    entries.sync(&set);
    entries.fds.retain(|known| *known != fd);
    set.inbox.renumber(entries.fd());
    // A thread that still sleeps in the set needs its lanes to stay closed.
    if entries.fds.is_empty() && !set.inbox.has_sleepers() {
        entries.clear(&set);
    }
}

/// Something other than `epoll_wait` in this process is about to watch `fd`, if that is a set.
#[inline]
pub fn note_polled(fd: Fd) {
    if let Some(set) = SETS.get(fd.0) {
        set.expose();
    }
}

/// Writes every postponed change to the kernel, before another process or program gets the sets.
pub(super) fn sync(sets: &[Handle<Arc<Set>>]) {
    sets.iter().for_each(|set| set.entries.lock().sync(set));
}

pub(super) fn prepare_fork(sets: &[Handle<Arc<Set>>]) {
    sets.iter().for_each(|set| set.entries.lock().prepare_fork(set));
}

pub(super) fn settle_originals(sets: &[Handle<Arc<Set>>]) {
    sets.iter().for_each(|set| set.entries.lock().settle_originals(set));
}

/// Stops following the sets that have no sockets of ours.
pub(super) fn release_unused() {
    for fd in SETS.numbers(0..=i32::MAX) {
        if SETS.get(fd).is_some_and(|set| set.entries.lock().is_empty()) {
            release(Fd(fd));
        }
    }
}

pub(super) fn hold_entries(set: &Handle<Arc<Set>>) -> Box<dyn Any> {
    set.hold(|set| Some(&set.entries))
}

pub(super) fn hold_inbox(set: &Handle<Arc<Set>>) -> Box<dyn Any> {
    set.hold(|set| Some(&set.inbox.mail))
}

pub(super) fn reset_in_child() {
    for set in SETS.objects() {
        set.inbox.forget_sleepers();
        set.entries.lock().is_bystander = true;
    }
}

impl Set {
    /// From now on the set's descriptor is readable whenever the set has something to report.
    fn expose(&self) {
        let is_news = !self.inbox.is_exposed();
        self.inbox.expose();
        self.refresh_nested();
        let mut entries = self.entries.lock();
        entries.note_use();
        if is_news {
            entries.slots.iter().flatten().for_each(|entry| entry.socket.keep_off_rdma(entry.fd));
        }
        entries.mirror(self);
    }

    #[inline]
    fn refresh_nested(&self) {
        if self.inbox.has_nested() {
            let nested = self.entries.lock().nested.clone();
            nested.iter().filter_map(std::sync::Weak::upgrade).for_each(|inner| inner.expose());
        }
    }
}

impl Watcher for Set {
    fn admit(&self, entry: u32) -> Option<Admission> {
        self.inbox.admit(entry)
    }

    fn is_exposed(&self) -> bool {
        self.inbox.is_exposed()
    }

    fn stir(&self, entry: u32) {
        self.inbox.stir(entry);
    }

    fn closing(&self, entry: u32, socket: &Socket, is_last: bool) {
        let mut entries = self.entries.lock();
        if entries.find(entry, socket).is_some() {
            entries.sync_one(self, entry);
            if is_last {
                entries.remove(self, entry);
            }
        }
    }

    fn set_suspended(&self, entry: u32, socket: &Socket, suspended: bool) {
        let mut entries = self.entries.lock();
        let is_bystander = entries.is_bystander;
        if let Some(found) = entries.find(entry, socket) {
            if suspended && is_bystander {
                found.leave_registered();
            }
            found.is_suspended = suspended;
            if found.is_replaced && !suspended {
                entries.observe(entry, |socket, fd, interest| socket.examine(fd, interest, Purpose::Glance));
            }
            entries.sync_one(self, entry);
        }
    }
}
