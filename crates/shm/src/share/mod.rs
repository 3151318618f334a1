//! A few words of shared memory for each socket that several processes hold after a fork.
//!
//! The first holder to use the socket is its *owner*, and any other that does is a *guest*. Only the owner attaches the lane,
//! and only while there is no guest. A holder that is killed stays counted. If it had used the socket, that stays on TCP.

#[cfg(all(test, loom))]
mod model;

use crate::mailbox::Mailbox;
use runtime::process_mark::ProcessMark;
use runtime::reserve;
use runtime::sync::{AtomicU32, SharedWords, yield_now};
use shared::reason::Reason;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::Duration;
use sys::clock::Deadline;
use sys::{Result, process};

/// How many processes hold the socket. Zero once the last one has taken it for itself.
const HOLDERS: usize = 0;
/// Why the socket is on TCP for good: one more than the reason's index, or zero.
const PINNED: usize = 1;
/// The process that has changed the socket's registration in an inherited epoll set: zero, its id, or `SEVERAL`.
const EDITOR: usize = 2;
const SEVERAL: u32 = u32::MAX;
/// Who uses the socket: the flags below, and the count of guests.
const USERS: usize = 3;
/// `Programs::count` of all that any holder has started with the socket, and the complement of `Programs::since`.
const PROGRAMS: usize = 4;
const PROGRAMS_SINCE: usize = 5;
const WORDS: usize = 6;

const OWNED: u32 = 1;
/// The owner is attaching the lane. A new guest waits for that, or the attach could undo its pause.
const ATTACHING: u32 = 2;
/// The mailbox has the segment.
const POSTED: u32 = 4;
/// A holder has closed its mailbox, so nothing more may be posted.
const MAILBOX_SHUT: u32 = 8;
/// The socket has had more than one user.
const HAD_SEVERAL: u32 = 16;
/// A holder has begun to post. An owner that is closing and its successor may both have met the peer.
const MAILBOX_CLAIMED: u32 = 32;
const GUEST: u32 = 64;

/// An attach that takes longer is that of a stopped process, which pauses the lane itself when it goes on.
const LONGEST_ATTACH: Option<Duration> = if cfg!(loom) { None } else { Some(Duration::from_millis(100)) };

/// Programs that were started with the socket.
#[derive(Clone, Copy)]
pub struct Programs {
    /// In seconds since the machine has started. None of them is older.
    pub since: u32,
    /// An exec counts as one, so that one means a single program that can adopt the socket.
    pub count: u32,
}

impl Programs {
    /// What a program counts as that cannot adopt the socket.
    pub const SPAWNED: u32 = 2;
}

#[derive(Clone, Copy, PartialEq)]
enum UserRole {
    Owner,
    Guest,
}

pub struct Share {
    page: Arc<SharedWords>,
    index: usize,
    /// Whether this process is among `HOLDERS`.
    is_counted: bool,
    /// Whether this process was the last of them when it let go.
    was_last: bool,
    /// A forked child does not inherit it.
    role: Option<(ProcessMark, UserRole)>,
    /// `PROGRAMS` when this process last read it.
    known_programs: u32,
    /// Open from the first fork of a connection without a lane until this process has its segment.
    pub mailbox: Option<Mailbox>,
}

impl Share {
    /// Shares for `count` sockets, each with this process as its one holder.
    pub fn create(count: usize) -> Result<impl Iterator<Item = Self>> {
        let page = Arc::new(reserve::make_room_for(count * WORDS * size_of::<u32>(), SharedWords::shared)?);
        Ok((0..count).map(move |index| {
            let share = Self {
                page: page.clone(),
                index,
                is_counted: true,
                was_last: false,
                role: None,
                known_programs: 0,
                mailbox: None,
            };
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
        match self.role() {
            Some(UserRole::Owner) => self.change_users(|users| Some(users & !OWNED | HAD_SEVERAL)),
            Some(UserRole::Guest) => self.change_users(|users| users.checked_sub(GUEST)),
            None => None,
        };
        self.role = None;
        if std::mem::take(&mut self.is_counted) {
            self.was_last = self.word(HOLDERS).fetch_sub(1, AcqRel) == 1;
            return self.was_last;
        }
        false
    }

    /// Undoes `release`, unless another holder has taken the socket for itself meanwhile.
    pub fn rejoin(&mut self) {
        let add = |holders| (holders != 0 || self.was_last).then_some(holders + 1);
        self.is_counted = self.is_counted || self.word(HOLDERS).fetch_update(AcqRel, Acquire, add).is_ok();
    }

    fn role(&self) -> Option<UserRole> {
        self.role.filter(|(process, _)| process.is_current()).map(|(_, role)| role)
    }

    fn users(&self) -> u32 {
        self.word(USERS).load(Acquire)
    }

    /// Returns the old value, unless `change` has refused it.
    fn change_users(&self, change: impl FnMut(u32) -> Option<u32>) -> Option<u32> {
        self.word(USERS).fetch_update(AcqRel, Acquire, change).ok()
    }

    /// Comes before each use of the socket. Returns whether this process had no role until now.
    pub fn note_use(&mut self) -> bool {
        let had_role = self.role().is_some();
        self.take_role();
        !had_role && self.is_counted
    }

    fn take_role(&mut self) {
        let as_guest = match self.role() {
            Some(UserRole::Owner) => return,
            Some(UserRole::Guest) if self.users() & OWNED != 0 => return,
            role => u32::from(role.is_some()) * GUEST,
        };
        let Some(process) = ProcessMark::current().ok().filter(|_| self.is_counted) else { return };
        let enter = |users: u32| {
            let others = users.checked_sub(as_guest)?;
            Some(if users & OWNED == 0 { others | OWNED } else { (others + GUEST) | HAD_SEVERAL })
        };
        let Some(users) = self.change_users(enter) else { return };
        self.role = Some((process, if users & OWNED == 0 { UserRole::Owner } else { UserRole::Guest }));
        if users & ATTACHING != 0 {
            let deadline = Deadline::after(LONGEST_ATTACH);
            while self.users() & ATTACHING != 0 && !deadline.has_passed() {
                yield_now();
            }
        }
    }

    /// Whether this process is the owner, and has no guest.
    pub fn is_only_user(&self) -> bool {
        self.role() == Some(UserRole::Owner) && self.users() < GUEST
    }

    pub fn has_had_several_users(&self) -> bool {
        self.users() & HAD_SEVERAL != 0
    }

    /// For the owner. Fails if there is a guest.
    pub fn begin_attach(&self) -> bool {
        self.change_users(|users| (users < GUEST).then_some(users | ATTACHING)).is_some()
    }

    /// Returns whether no guest has come since `begin_attach`.
    pub fn end_attach(&self) -> bool {
        self.word(USERS).fetch_and(!ATTACHING, AcqRel) < GUEST
    }

    /// Comes before the sending of a segment, and succeeds only once.
    pub fn claim_mailbox(&self) -> bool {
        self.word(USERS).fetch_or(MAILBOX_CLAIMED, AcqRel) & MAILBOX_CLAIMED == 0
    }

    /// Follows the sending of the segment. Fails if some holder would not get it.
    pub fn note_posted(&self) -> bool {
        self.change_users(|users| (users & MAILBOX_SHUT == 0).then_some(users | POSTED)).is_some()
    }

    pub fn is_posted(&self) -> bool {
        self.users() & POSTED != 0
    }

    pub fn shut_mailbox(&self) {
        self.word(USERS).fetch_or(MAILBOX_SHUT, AcqRel);
    }

    pub fn is_mailbox_shut(&self) -> bool {
        self.users() & MAILBOX_SHUT != 0
    }

    pub fn add_programs(&self, programs: Programs) {
        self.word(PROGRAMS_SINCE).fetch_max(!programs.since, AcqRel);
        self.word(PROGRAMS).fetch_add(programs.count, AcqRel);
    }

    /// The programs that any holder has started since the last call.
    pub fn take_new_programs(&mut self) -> Option<Programs> {
        let all = self.word(PROGRAMS).load(Acquire);
        let count = all.wrapping_sub(std::mem::replace(&mut self.known_programs, all));
        (count != 0).then(|| Programs { since: !self.word(PROGRAMS_SINCE).load(Acquire), count })
    }

    /// Releases the count of a parent that has ended without passing a hook.
    pub fn release_parent(&self) {
        self.word(HOLDERS).fetch_sub(1, AcqRel);
    }

    pub fn has_others(&self) -> bool {
        self.word(HOLDERS).load(Acquire) > u32::from(self.is_counted)
    }

    /// Takes the socket for this process if no other holds it. Afterwards no other can `rejoin`.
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

    pub fn has_epoll_edit(&self) -> bool {
        self.word(EDITOR).load(Acquire) != 0
    }

    pub fn has_foreign_epoll_edit(&self) -> bool {
        ![0, process::owner() as u32].contains(&self.word(EDITOR).load(Acquire))
    }
}
