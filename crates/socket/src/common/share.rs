//! A few words of shared memory for each socket that several processes hold after a fork.
//!
//! A holder that is killed stays counted. If it had used the socket, that then stays on TCP.

use runtime::reserve;
use shared::reason::Reason;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use sys::memory::Mapping;
use sys::{Result, process};

/// How many processes hold the socket. Zero once the last one has taken it for itself.
const HOLDERS: usize = 0;
/// Why the socket is on TCP for good: one more than the reason's index, or zero.
const PINNED: usize = 1;
/// The process that has changed the socket's registration in an inherited epoll set: zero, its id, or `SEVERAL`.
const EDITOR: usize = 2;
const SEVERAL: u32 = u32::MAX;
const WORDS: usize = 3;

pub struct Share {
    page: Arc<Mapping>,
    index: usize,
    /// Whether this process is among `HOLDERS`.
    is_counted: bool,
}

impl Share {
    /// Shares for `count` sockets, each with this process as its one holder.
    pub fn create(count: usize) -> Result<impl Iterator<Item = Self>> {
        let page = Arc::new(reserve::make_room_for(count * WORDS * size_of::<AtomicU32>(), Mapping::shared)?);
        Ok((0..count).map(move |index| {
            let share = Self { page: page.clone(), index, is_counted: true };
            share.word(HOLDERS).store(1, Release);
            share
        }))
    }

    fn word(&self, which: usize) -> &AtomicU32 {
        &self.page.words()[self.index * WORDS + which]
    }

    /// Counts the child that is about to be forked.
    pub(super) fn add_holder(&self) {
        if self.is_counted {
            self.word(HOLDERS).fetch_add(1, AcqRel);
        }
    }

    /// Returns whether this process was the last holder.
    pub(super) fn release(&mut self) -> bool {
        std::mem::take(&mut self.is_counted) && self.word(HOLDERS).fetch_sub(1, AcqRel) == 1
    }

    /// Undoes `release`, unless another holder has taken the socket for itself meanwhile.
    pub(super) fn rejoin(&mut self, was_last: bool) {
        let add = |holders| (holders != 0 || was_last).then_some(holders + 1);
        self.is_counted = self.is_counted || self.word(HOLDERS).fetch_update(AcqRel, Acquire, add).is_ok();
    }

    /// Releases the count of a parent that has ended without passing a hook.
    pub(super) fn release_parent(&self) {
        self.word(HOLDERS).fetch_sub(1, AcqRel);
    }

    pub(super) fn has_other_holders(&self) -> bool {
        self.word(HOLDERS).load(Acquire) > u32::from(self.is_counted)
    }

    /// Takes the socket for this process if no other holds it. Afterwards no other can `rejoin`.
    pub(super) fn take_if_sole(&self) -> bool {
        let holders = self.word(HOLDERS);
        self.is_counted && holders.load(Acquire) == 1 && holders.compare_exchange(1, 0, AcqRel, Acquire).is_ok()
    }

    pub(super) fn pin(&self, reason: Reason) {
        let _ = self.word(PINNED).compare_exchange(0, reason as u32 + 1, AcqRel, Acquire);
    }

    pub(super) fn pinned(&self) -> Option<Reason> {
        Reason::ALL.get((self.word(PINNED).load(Acquire) as usize).checked_sub(1)?).copied()
    }

    pub(super) fn note_epoll_edit(&self) {
        let own = process::owner() as u32;
        if self.word(EDITOR).compare_exchange(0, own, AcqRel, Acquire).is_err_and(|editor| editor != own) {
            self.word(EDITOR).store(SEVERAL, Release);
        }
    }

    pub(super) fn has_epoll_edit(&self) -> bool {
        self.word(EDITOR).load(Acquire) != 0
    }

    pub(super) fn has_foreign_epoll_edit(&self) -> bool {
        ![0, process::owner() as u32].contains(&self.word(EDITOR).load(Acquire))
    }
}
