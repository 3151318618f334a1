//! What the processes that hold a socket after a fork have in common.
//!
//! Nothing is added to the ring meanwhile, so its unread bytes need only one shared cursor and no
//! lock. A holder that is killed stays counted, which merely leaves the socket on TCP.

use runtime::reserve;
use shared::reason::Reason;
use shm::Lane;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use sys::buffer::Sink;
use sys::memory::Mapping;
use sys::{Result, process};

const HOLDERS: usize = 0;
/// One more than the number of the reason, or zero.
const PINNED: usize = 1;
/// Ring bytes that any holder has read since the fork.
const TAKEN: usize = 2;
/// The process that has changed the socket's registration in an inherited epoll set.
const EDITOR: usize = 3;
const SEVERAL: u32 = u32::MAX;
const WORDS: usize = 4;

pub struct Share {
    page: Arc<Mapping>,
    index: usize,
    /// How much of `TAKEN` this process's reader has moved past.
    taken: u32,
    is_counted: bool,
}

impl Share {
    /// Records for `count` sockets, each with this process as its one holder.
    pub fn create(count: usize) -> Result<impl Iterator<Item = Self>> {
        let page = Arc::new(reserve::make_room_for(count * WORDS * size_of::<AtomicU32>(), Mapping::shared)?);
        Ok((0..count).map(move |index| {
            let share = Self { page: page.clone(), index, taken: 0, is_counted: true };
            share.word(HOLDERS).store(1, Release);
            share
        }))
    }

    fn word(&self, which: usize) -> &AtomicU32 {
        &self.page.words()[self.index * WORDS + which]
    }

    /// Counts the child that is about to be forked.
    pub fn add_holder(&self) {
        if self.is_counted {
            self.word(HOLDERS).fetch_add(1, AcqRel);
        }
    }

    /// Returns whether this process was the last holder.
    pub fn release(&mut self) -> bool {
        std::mem::take(&mut self.is_counted) && self.word(HOLDERS).fetch_sub(1, AcqRel) == 1
    }

    /// Undoes `release`, unless another holder has taken the socket for itself meanwhile.
    pub fn rejoin(&mut self, was_last: bool) {
        let add = |holders| (holders != 0 || was_last).then_some(holders + 1);
        self.is_counted = self.is_counted || self.word(HOLDERS).fetch_update(AcqRel, Acquire, add).is_ok();
    }

    /// Releases the count of a parent that has ended without passing a hook.
    pub fn release_parent(&self) {
        self.word(HOLDERS).fetch_sub(1, AcqRel);
    }

    pub fn has_other_holders(&self) -> bool {
        self.word(HOLDERS).load(Acquire) > u32::from(self.is_counted)
    }

    pub fn take_if_sole(&self) -> bool {
        let holders = self.word(HOLDERS);
        self.is_counted && holders.load(Acquire) == 1 && holders.compare_exchange(1, 0, AcqRel, Acquire).is_ok()
    }

    pub fn pin(&self, reason: Reason) {
        let _ = self.word(PINNED).compare_exchange(0, reason as u32 + 1, AcqRel, Acquire);
    }

    pub fn pinned(&self) -> Option<Reason> {
        Reason::ALL.get((self.word(PINNED).load(Acquire) as usize).checked_sub(1)?).copied()
    }

    pub fn note_epoll_edit(&self) {
        let own = process::owner() as u32;
        if self.word(EDITOR).compare_exchange(0, own, AcqRel, Acquire).is_err_and(|editor| editor != own) {
            self.word(EDITOR).store(SEVERAL, Release);
        }
    }

    /// Whether the socket may be in one of this process's sets without its knowledge.
    pub fn has_foreign_epoll_edit(&self) -> bool {
        ![0, process::owner() as u32].contains(&self.word(EDITOR).load(Acquire))
    }

    /// Moves this process's reader past what any holder has read.
    pub fn catch_up(&mut self, lane: &mut Lane) {
        let taken = self.word(TAKEN).load(Acquire);
        // A corrupt record stops the reader here, and the next real read reports it.
        let _ = lane.read(&mut Sink::discarding(taken.wrapping_sub(self.taken) as usize));
        self.taken = taken;
    }

    /// Claims `len` bytes from where `catch_up` left off, unless another holder was faster.
    pub fn claim(&self, len: usize) -> bool {
        self.word(TAKEN).compare_exchange(self.taken, self.taken.wrapping_add(len as u32), AcqRel, Acquire).is_ok()
    }
}
