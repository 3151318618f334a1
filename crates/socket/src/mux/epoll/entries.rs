//! A set's registrations of our sockets, and keeping the kernel's in step with them.

use super::entry::{Entry, Interest, Trigger};
use super::{Set, inbox};
use crate::Socket;
use crate::mux::pace::Pace;
use crate::readiness::{Kernel, Outlook};
use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD};
use runtime::spin::SpinPolicy;
use std::collections::BTreeSet;
use std::sync::Weak;
use sys::{Errno, Fd, kernel};

/// Guesses the entry of a descriptor. It takes memory only in a set that has had a change postponed.
#[derive(Default)]
pub struct Recent(Vec<u32>);

impl Recent {
    const PLACES: usize = 1024;

    #[inline(always)]
    pub fn get(&self, fd: Fd) -> Option<u32> {
        self.0.get(fd.0 as usize % Self::PLACES).copied()
    }

    pub fn put(&mut self, fd: Fd, id: u32) {
        self.0.resize(Self::PLACES, 0);
        self.0[fd.0 as usize % Self::PLACES] = id;
    }
}

pub struct Entries {
    /// This process's descriptors for the set.
    pub fds: Vec<Fd>,
    pub slots: Vec<Option<Entry>>,
    vacant: Vec<u32>,
    pub active: Vec<u32>,
    dirty: Vec<u32>,
    pub recent: Recent,
    /// Finds the entries behind a kernel event. Holds only those whose events we must know of.
    index: BTreeSet<(u64, u32)>,
    pub nested: Vec<Weak<Set>>,
    pub has_been_active: bool,
    pub has_been_forked: bool,
    /// This process has not used the set since a fork, so the other may have taken it over.
    pub is_bystander: bool,
    pub has_rdma: bool,
    pub batch: u32,
    /// Where the next report starts among the active entries.
    pub turn: usize,
    pub pace: Pace,
    pub habit: SpinPolicy,
}

impl Entries {
    pub fn new(fd: Fd) -> Self {
        Self {
            fds: vec![fd],
            slots: Vec::new(),
            vacant: Vec::new(),
            active: Vec::new(),
            dirty: Vec::new(),
            recent: Recent::default(),
            index: BTreeSet::new(),
            nested: Vec::new(),
            has_been_active: false,
            has_been_forked: false,
            is_bystander: false,
            has_rdma: false,
            batch: 0,
            turn: 0,
            pace: Pace::NEW,
            habit: SpinPolicy::NEW,
        }
    }

    pub fn fd(&self) -> Fd {
        self.fds.first().copied().unwrap_or(Fd(-1))
    }

    pub fn is_empty(&self) -> bool {
        self.slots.len() == self.vacant.len()
    }

    #[inline(always)]
    pub fn get(&mut self, id: u32) -> Option<&mut Entry> {
        self.slots.get_mut(id as usize)?.as_mut()
    }

    /// Like `get`, for a name that another thread may have freed and reused.
    pub fn find(&mut self, id: u32, socket: &Socket) -> Option<&mut Entry> {
        self.get(id).filter(|entry| std::ptr::eq::<Socket>(&*entry.socket, socket))
    }

    pub fn insert(&mut self, entry: Entry) -> u32 {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() as u32 - 1
        });
        self.slots[id as usize] = Some(entry);
        id
    }

    pub fn remove(&mut self, set: &Set, id: u32) {
        let Some(entry) = self.slots.get_mut(id as usize).and_then(Option::take) else { return };
        entry.socket.unregister(set, id);
        for key in entry.keys.into_iter().flatten() {
            self.index.remove(&(key, id));
        }
        if entry.is_active {
            self.active.retain(|&active| active != id);
        }
        self.vacant.push(id);
    }

    pub fn clear(&mut self, set: &Set) {
        self.active.clear();
        (0..self.slots.len() as u32).for_each(|id| self.remove(set, id));
    }

    #[cold]
    fn set_key(&mut self, id: u32, which: usize, key: u64) {
        let Some(entry) = self.get(id).filter(|entry| entry.keys[which] != Some(key)) else { return };
        if let Some(old) = entry.keys[which].replace(key) {
            self.index.remove(&(old, id));
        }
        self.index.insert((key, id));
    }

    /// Makes the entry's kernel events traceable.
    #[inline(always)]
    pub fn index(&mut self, id: u32) {
        if let Some(wanted) = self.get(id).and_then(|entry| entry.wanted.filter(|it| entry.keys[0] != Some(it.data))) {
            self.set_key(id, 0, wanted.data);
        }
    }

    pub fn behind(&self, data: u64) -> impl Iterator<Item = u32> {
        self.index.range((data, 0)..=(data, u32::MAX)).map(|&(_, id)| id)
    }

    #[inline(always)]
    pub fn activate(&mut self, id: u32) {
        let Some(entry) = self.get(id) else { return };
        entry.note_stirred();
        if !std::mem::replace(&mut entry.is_active, true) {
            self.active.push(id);
            self.has_been_active = true;
        }
        self.index(id);
    }

    #[inline]
    pub fn collect_mail(&mut self, set: &Set) {
        if set.inbox.has_mail() {
            set.inbox.collect(|id| self.activate(id));
        }
    }

    /// Stores a fresh outlook, and follows a socket that has moved to or from RDMA.
    #[inline(always)]
    pub fn observe(&mut self, id: u32, look: impl FnOnce(&Socket, Fd, u32) -> Outlook) -> Option<&mut Entry> {
        let entry = self.get(id)?;
        let outlook = look(&entry.socket, entry.fd, entry.interest());
        let watch = &mut **entry;
        watch.has_had_traffic |=
            outlook.edges[0] != watch.outlook.edges[0] || outlook.edges[1] != watch.outlook.edges[1];
        watch.outlook = outlook;
        if outlook.on_rdma || entry.is_replaced {
            self.follow_rdma(id);
        }
        self.get(id)
    }

    fn follow_rdma(&mut self, id: u32) {
        let set = self.fd();
        self.has_rdma = true;
        let Some(entry) = self.get(id) else { return };
        let is_replaced = entry.outlook.kernel == Kernel::Replaced;
        let wake_fd = entry.socket.wake_fd().filter(|&fd| is_replaced && entry.keys[1] != Some(inbox::token(fd)));
        if std::mem::replace(&mut entry.is_replaced, is_replaced) != is_replaced || entry.is_doubtful {
            self.mark_dirty(id);
            self.pace.hurry();
        }
        // It stays in the kernel's set until it closes, since duplicates of the socket share it.
        if let Some(fd) = wake_fd {
            let events = (libc::EPOLLIN | libc::EPOLLET) as u32;
            if matches!(
                kernel::epoll_control(set, EPOLL_CTL_ADD, Fd(fd), events, inbox::token(fd)),
                Ok(()) | Err(Errno::EXIST)
            ) {
                self.set_key(id, 1, inbox::token(fd));
            }
        }
    }

    #[inline(always)]
    pub fn mark_dirty(&mut self, id: u32) {
        if self.get(id).is_some_and(|entry| !std::mem::replace(&mut entry.is_dirty, true)) {
            self.dirty.push(id);
        }
    }

    /// Writes the postponed changes to the kernel. Comes before every question to it.
    #[inline]
    pub fn sync(&mut self, set: &Set) {
        while let Some(id) = self.dirty.pop() {
            self.sync_one(set, id);
        }
    }

    pub fn sync_one(&mut self, set: &Set, id: u32) {
        let (set_fd, is_bystander) = (self.fd(), self.is_bystander);
        let Some(entry) = self.get(id) else { return };
        entry.is_dirty = false;
        if is_bystander && entry.in_kernel.is_none() && entry.must_stay_out() {
            return;
        }
        if entry.is_doubtful || entry.original.is_some() {
            entry.remove_leftovers(set_fd, is_bystander);
        }
        let desired = match entry.trigger {
            _ if entry.is_replaced || entry.is_suspended => None,
            Trigger::Armed => entry.wanted,
            Trigger::SpentInKernel => entry.wanted.and(entry.in_kernel),
            Trigger::SpentByUs => None,
        };
        let operation = match (entry.in_kernel, desired) {
            (None, Some(_)) => Some(EPOLL_CTL_ADD),
            (Some(_), None) => Some(EPOLL_CTL_DEL),
            (Some(old), Some(new)) if old != new || entry.must_modify => Some(EPOLL_CTL_MOD),
            _ => None,
        };
        // A registration outlives its number while a duplicate is open, but cannot be named.
        if let Some(operation) = operation.filter(|_| entry.socket.has_descriptor(entry.fd)) {
            let Interest { events, data } = desired.unwrap_or_default();
            entry.in_kernel = desired;
            match kernel::epoll_control(set_fd, operation, entry.fd, events, data) {
                // The other process notes its edit first, so either we see that or its removal comes after this.
                Ok(()) if is_bystander && operation == EPOLL_CTL_ADD && entry.must_stay_out() => {
                    let _ = kernel::epoll_control(set_fd, EPOLL_CTL_DEL, entry.fd, 0, 0);
                    entry.in_kernel = None;
                }
                Err(error) if !is_bystander => {
                    runtime::log::warn!("epoll set {}: cannot update descriptor {}: {error}", set_fd.0, entry.fd.0);
                }
                _ => {}
            }
        }
        entry.must_modify = false;
        if entry.wanted.is_none() {
            self.remove(set, id);
        }
    }

    /// Makes the next event of each active entry reach the kernel's set, and drops those that
    /// `keeps` has no use for. Returns whether any has something to report already.
    pub fn park(&mut self, mut keeps: impl FnMut(&mut Entry) -> bool) -> bool {
        let (mut any_fires, mut position) = (false, 0);
        while let Some(&id) = self.active.get(position) {
            let stays = self.observe(id, Socket::park_and_examine).is_some_and(|entry| {
                any_fires |= entry.fires();
                entry.is_active = entry.holds_events() || keeps(entry);
                entry.is_active
            });
            if stays {
                position += 1;
            } else {
                self.active.swap_remove(position);
            }
        }
        any_fires
    }

    /// Wakes the set's sleepers for an active entry that fires. Without a descriptor for that, the
    /// entry's own registration stands in until the next `sync`: a socket is nearly always writable.
    #[cold]
    pub fn wake(&mut self, set: &Set) {
        let Err(error) = set.inbox.wake() else { return };
        let (set_fd, events) = (self.fd(), (libc::EPOLLIN | libc::EPOLLOUT | libc::EPOLLET) as u32);
        for id in self.active.clone() {
            if let Some(entry) = self.get(id).filter(|entry| entry.fires() && entry.socket.has_descriptor(entry.fd))
                && kernel::epoll_control(set_fd, EPOLL_CTL_MOD, entry.fd, events, super::inbox::token(-1)).is_ok()
            {
                entry.must_modify = true;
                return self.mark_dirty(id);
            }
        }
        runtime::log::warn!("epoll set {}: cannot wake its sleepers: {error}", set_fd.0);
    }

    /// Makes an exposed set's descriptor readable exactly if the overlay has something to report.
    pub fn mirror(&mut self, set: &Set) {
        // A look can itself change a socket, which lights the beacon again. Should that go on, a
        // beacon that is lit in vain does no harm.
        for _ in 0..3 {
            set.inbox.put_out_beacon();
            self.collect_mail(set);
            let fires = self.park(|_| false);
            self.sync(set);
            if fires {
                return self.wake(set);
            }
            if !set.inbox.has_mail() {
                return;
            }
        }
    }
}
