//! A set's registrations of our sockets: which of them are active, and which the kernel has yet to be told of.

mod link_waits;
mod links;

use super::entry::{Entry, IndexKey};
use super::ready_queue::{ReadyQueue, token};
use crate::common::SocketId;
use crate::interface::{Hearing, Purpose, Readiness, WakeFd};
use crate::socket::Socket;
use libc::{EPOLL_CTL_ADD, EPOLLET, EPOLLIN};
use links::Links;
use runtime::log::warn;
use runtime::private::PrivateFd;
use rustix::net::sockopt::socket_cookie;
use shm::doorbell::Doorbell;
use slab::Slab;
use std::collections::BTreeSet;
use std::collections::VecDeque;
use std::ops::Range;
use sys::{Errno, Fd, kernel};

pub struct Entries {
    /// This process's descriptors for the set.
    fds: Vec<Fd>,
    /// A copy of the last of them, for threads that were asleep in the doorbell's set when it was closed.
    kept_fd: Option<PrivateFd>,
    /// Tells of news on the lanes whose entries are not active.
    doorbell: Doorbell,
    links: Links,
    slab: Slab<Entry>,
    /// The entries that each wait checks.
    active: VecDeque<u32>,
    /// The entries with changes that the kernel has not had.
    dirty: Vec<u32>,
    /// Finds the entries behind a kernel event, by its data. It holds only those whose events we must know of.
    index: BTreeSet<(u64, u32)>,
    has_been_active: bool,
    has_been_forked: bool,
    /// This process has not used the set since a fork, so the other may have taken it over.
    is_passive: bool,
    /// This process has got the set by that fork.
    is_inherited: bool,
    /// The program waits in the set through our hooks, so the kernel's set need not be what the program thinks.
    is_attended: bool,
    /// Some socket in the set has needed the gate.
    needs_gate: bool,
    /// Something has changed that only a question to the kernel will show.
    must_ask_kernel: bool,
}

/// `Socket::poll_ready` for a caller that will not spin.
pub fn check(socket: &Socket, fd: Fd, interest: u32) -> Readiness {
    socket.poll_ready(fd, interest, Purpose::Check)
}

impl Entries {
    pub fn new(fd: Fd) -> Self {
        Self {
            fds: vec![fd],
            kept_fd: None,
            doorbell: Doorbell::default(),
            links: Links::default(),
            slab: Slab::new(),
            active: VecDeque::new(),
            dirty: Vec::new(),
            index: BTreeSet::new(),
            has_been_active: false,
            has_been_forked: false,
            is_passive: false,
            is_inherited: false,
            is_attended: false,
            needs_gate: false,
            must_ask_kernel: false,
        }
    }

    /// A descriptor of the set, or -1 if none is left.
    pub fn fd(&self) -> Fd {
        self.fds.first().copied().unwrap_or_else(|| Fd(self.kept_fd.as_ref().map_or(-1, PrivateFd::raw)))
    }

    /// Called before `fd` closes while threads are asleep. The kernel's own wait would have kept the set alive.
    pub fn keep_open(&mut self, fd: Fd) {
        if self.fds == [fd] && self.doorbell.set().is_some() {
            self.kept_fd = rustix::io::fcntl_dupfd_cloexec(fd, 0).and_then(PrivateFd::new).ok();
        }
    }

    /// Called when a wait ends. The last one ends a set that `keep_open` has kept.
    #[inline(always)]
    pub fn finish_wait(&mut self, queue: &ReadyQueue) {
        if self.kept_fd.is_some() && !queue.has_sleepers() {
            self.clear(queue);
        }
    }

    pub fn add_fd(&mut self, fd: Fd) {
        self.fds.push(fd);
    }

    pub fn remove_fd(&mut self, fd: Fd) {
        self.fds.retain(|known| *known != fd);
    }

    pub fn is_empty(&self) -> bool {
        self.slab.is_empty()
    }

    pub fn ids(&self) -> Vec<u32> {
        self.slab.iter().map(|(id, _)| id as u32).collect()
    }

    #[inline(always)]
    pub fn get(&self, id: u32) -> Option<&Entry> {
        self.slab.get(id as usize)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: u32) -> Option<&mut Entry> {
        self.slab.get_mut(id as usize)
    }

    /// Like `get_mut`, for an id that another thread may have freed and used for another socket.
    pub fn find(&mut self, id: u32, socket: SocketId) -> Option<&mut Entry> {
        self.get_mut(id).filter(|entry| entry.socket().id() == socket)
    }

    pub fn insert(&mut self, entry: Entry) -> u32 {
        self.slab.insert(entry) as u32
    }

    pub fn remove(&mut self, queue: &ReadyQueue, id: u32) {
        let Some(entry) = self.slab.try_remove(id as usize) else { return };
        entry.socket().unregister(queue.id(), id);
        if entry.is_on_link() {
            self.links.remove(id);
        }
        for key in [IndexKey::Data, IndexKey::WakeToken].into_iter().filter_map(|which| entry.key(which)) {
            self.index.remove(&(key, id));
        }
        if entry.is_active() {
            self.active.retain(|&active| active != id);
        }
    }

    pub fn clear(&mut self, queue: &ReadyQueue) {
        self.active.clear();
        (self.doorbell, self.links, self.kept_fd) = Default::default();
        self.ids().into_iter().for_each(|id| self.remove(queue, id));
    }

    #[cold]
    fn set_key(&mut self, id: u32, which: IndexKey, key: u64) {
        let Some(entry) = self.get_mut(id) else { return };
        if let Some(old) = entry.set_key(which, key) {
            self.index.remove(&(old, id));
        }
        self.index.insert((key, id));
    }

    /// Lets `behind` find the entry by the data of its kernel events.
    #[inline(always)]
    pub fn index(&mut self, id: u32) {
        if let Some(wanted) =
            self.get(id).and_then(|entry| entry.wanted().filter(|it| entry.key(IndexKey::Data) != Some(it.data)))
        {
            self.set_key(id, IndexKey::Data, wanted.data);
        }
    }

    #[inline(always)]
    pub fn has_index(&self) -> bool {
        !self.index.is_empty()
    }

    pub fn behind(&self, data: u64) -> impl Iterator<Item = u32> {
        self.index.range((data, 0)..=(data, u32::MAX)).map(|&(_, id)| id)
    }

    /// Takes `EPOLLERR` out of a kernel event if a probe has caused it.
    #[cold]
    pub fn without_probe_error(&mut self, events: u32, data: u64) -> u32 {
        if self.behind(data).next().is_none() {
            let has_data = |entry: &Entry| entry.wanted().is_some_and(|wanted| { wanted.data } == data);
            let ids: Vec<_> = self.slab.iter().filter(|(_, entry)| has_data(entry)).map(|(id, _)| id as u32).collect();
            ids.into_iter().for_each(|id| self.index(id));
        }
        let is_probes = |&id: &u32| self.get(id).is_some_and(|entry| entry.socket().is_error_from_probe(entry.fd()));
        let Some(id) = self.behind(data).find(is_probes) else { return events };
        let (rest, set) = (events & !(libc::EPOLLERR as u32), self.fd());
        self.get_mut(id).filter(|_| rest == 0).into_iter().for_each(|entry| entry.arm_again(set));
        rest
    }

    #[inline(always)]
    pub fn active(&self) -> &VecDeque<u32> {
        &self.active
    }

    #[inline(always)]
    pub fn for_each_active(&mut self, positions: Range<usize>, mut visit: impl FnMut(&mut Entry)) {
        for position in positions {
            let id = self.active[position];
            self.slab.get_mut(id as usize).map(&mut visit);
        }
    }

    #[inline(always)]
    pub fn activate(&mut self, id: u32) {
        let Some(entry) = self.get_mut(id) else { return };
        entry.note_notified();
        if !entry.set_active(true) {
            self.active.push_back(id);
            self.has_been_active = true;
        }
        self.index(id);
    }

    /// Leaves the entry at this place of `active` to the kernel. Those behind it move up by one.
    pub fn deactivate(&mut self, position: usize) {
        self.active.remove(position).and_then(|id| self.get_mut(id)).map(|entry| entry.set_active(false));
    }

    /// Sends the first `count` active entries to the back, so that a small array starves none.
    pub fn rotate(&mut self, count: usize) {
        self.active.rotate_left(count);
    }

    pub fn has_been_active(&self) -> bool {
        self.has_been_active
    }

    #[inline(always)]
    pub fn needs_gate(&self) -> bool {
        self.needs_gate
    }

    pub fn ask_kernel_next_time(&mut self) {
        self.must_ask_kernel = true;
    }

    #[inline(always)]
    pub fn must_ask_kernel(&self) -> bool {
        self.must_ask_kernel
    }

    /// Activates the entries whose sockets have notified the set, or whose peers have told its doorbell.
    #[inline(always)]
    pub fn take_notified(&mut self, queue: &ReadyQueue) {
        if queue.has_entries() {
            queue.drain(|id| self.activate(id));
        }
        if self.doorbell.bells().has_news() {
            self.take_news();
        }
    }

    fn take_news(&mut self) {
        let (mut doorbell, end) = (std::mem::take(&mut self.doorbell), self.slab.capacity() as u32);
        doorbell.take_news(|place| (place..end).step_by(shm::PLACES as usize).for_each(|id| self.activate_lane(id)));
        self.doorbell = doorbell;
    }

    fn activate_lane(&mut self, id: u32) {
        if self.get(id).is_some_and(|entry| entry.socket().attachments().has_segment()) {
            self.activate(id);
        }
    }

    /// Activates every entry that may be relying on the doorbell.
    pub fn activate_lanes(&mut self) {
        if self.doorbell.has_bells() {
            self.ids().into_iter().for_each(|id| self.activate_lane(id));
        }
    }

    /// Makes all lanes use the kernel until they are busy again, so that the set needs no doorbell. No thread may be asleep.
    pub fn drop_doorbell(&mut self) {
        self.activate_lanes();
        self.prepare_sleep(false, |_| false);
        self.doorbell = Doorbell::default();
    }

    #[inline(always)]
    pub fn doorbell(&mut self) -> &mut Doorbell {
        &mut self.doorbell
    }

    pub fn len(&self) -> usize {
        self.slab.len()
    }

    /// Makes the entry's next event reach the kernel's set, or with `may_ring` the doorbell, and checks it once more.
    pub fn stop_checking(&mut self, id: u32, may_ring: bool) -> Option<&mut Entry> {
        let (set, doorbell) = (self.fd(), &mut self.doorbell);
        let hearing = if may_ring { Hearing::Epoll { doorbell, entry: id, set } } else { Hearing::KernelOnly };
        self.slab.get_mut(id as usize)?.observe(|socket, fd, interest| socket.prepare_sleep(fd, interest, hearing));
        self.follow_answer(id)
    }

    /// Asks the entry's socket with `check`, and follows a kernel socket that has been replaced or has come back.
    #[inline(always)]
    pub fn observe(&mut self, id: u32, check: impl FnOnce(&Socket, Fd, u32) -> Readiness) -> Option<&mut Entry> {
        self.get_mut(id)?.observe(check);
        self.follow_answer(id)
    }

    #[inline(always)]
    fn follow_answer(&mut self, id: u32) -> Option<&mut Entry> {
        let entry = self.get(id)?;
        if entry.readiness().needs_gate || entry.is_replaced() {
            self.follow_replacement(id);
        }
        self.get_mut(id)
    }

    fn follow_replacement(&mut self, id: u32) {
        self.needs_gate = true;
        let Some(entry) = self.get_mut(id) else { return };
        let (needs_sync, is_on_link) = (entry.follow_kernel_role(), entry.is_on_link());
        let wake_fd = entry.is_replaced().then(|| entry.socket().wake_fd()).flatten();
        let new_wake_fd = wake_fd.filter(|&waker| !entry.is_woken_by(waker));
        if needs_sync {
            self.note_replacement(id);
            self.mark_dirty(id);
            self.ask_kernel_next_time();
        }
        let Some(WakeFd { number: fd, serial }) = new_wake_fd else { return };
        // We never remove a `wake_fd` from a set, since entries for duplicates of the socket share it.
        let set = is_on_link.then(|| self.links.make_wake_set()).flatten().unwrap_or(self.fd());
        if let Ok(()) | Err(Errno::EXIST) =
            kernel::epoll_control(set, EPOLL_CTL_ADD, Fd(fd), (EPOLLIN | EPOLLET) as u32, token(fd))
        {
            self.set_key(id, IndexKey::WakeToken, token(fd));
            self.get_mut(id).into_iter().for_each(|entry| entry.note_waker(serial));
        }
    }

    /// Follows a change of `Entry::is_replaced`.
    pub fn note_replacement(&mut self, id: u32) {
        match self.slab.get(id as usize).filter(|entry| entry.is_on_link()) {
            Some(entry) => {
                let is_open = || entry.socket().has_descriptor(entry.fd());
                self.links.add(id, || is_open().then(|| socket_cookie(entry.fd()).ok()).flatten());
            }
            None => self.links.remove(id),
        }
    }

    /// Whether a promoted socket cannot be put back, because its number is closed. After a close past our hooks, another file
    /// may have that number.
    fn is_out_for_good(&self, id: u32) -> bool {
        let has_number =
            |entry: &Entry| self.links.cookie(id).is_some_and(|cookie| socket_cookie(entry.fd()) == Ok(cookie));
        self.get(id).is_some_and(|entry| entry.is_on_link() && !entry.is_in_kernel() && !has_number(entry))
    }

    #[inline(always)]
    pub fn mark_dirty(&mut self, id: u32) {
        if self.get_mut(id).is_some_and(|entry| !entry.set_dirty()) {
            self.dirty.push(id);
        }
    }

    /// For an entry that the kernel's set no longer has.
    #[inline(always)]
    pub fn drop_later(&mut self, queue: &ReadyQueue, id: u32) {
        self.mark_dirty(id);
        // The program may wait where we cannot see it, and the list would then grow with each connection.
        if self.dirty.len() > self.slab.len() {
            self.sync(queue);
        }
    }

    /// The overlay has reported a one-shot entry. Another process that waits in the set must not get it again.
    pub fn note_spent(&mut self, id: u32) {
        self.mark_dirty(id);
        let (set, has_been_forked) = (self.fd(), self.has_been_forked);
        if let Some(entry) = self.get_mut(id).filter(|entry| has_been_forked && entry.socket().has_other_holders()) {
            entry.socket().note_epoll_edit();
            entry.sync(set, false, true);
        }
    }

    /// Tells the kernel of all postponed changes.
    #[inline]
    pub fn sync(&mut self, queue: &ReadyQueue) {
        while let Some(id) = self.dirty.pop() {
            self.sync_one(queue, id);
        }
    }

    /// Like `sync`, for a caller that asks the kernel next.
    #[inline]
    pub fn sync_to_ask(&mut self, queue: &ReadyQueue) {
        self.sync(queue);
        self.must_ask_kernel = false;
    }

    pub fn sync_one(&mut self, queue: &ReadyQueue, id: u32) {
        let (set, is_passive, is_attended) = (self.fd(), self.is_passive, self.is_attended || self.is_out_for_good(id));
        if self.get_mut(id).is_some_and(|entry| !entry.sync(set, is_passive, is_attended)) {
            self.remove(queue, id);
        }
    }

    /// Calls `stop_checking` for each active entry. It stays active if it holds events, or if `keeps` says so. Returns
    /// whether any has something to report already.
    pub fn prepare_sleep(&mut self, may_ring: bool, mut keeps: impl FnMut(&mut Entry) -> bool) -> bool {
        let (mut any_fires, mut position) = (false, 0);
        while let Some(&id) = self.active.get(position) {
            let stays = self.stop_checking(id, may_ring).is_some_and(|entry| {
                any_fires |= entry.fires();
                entry.holds_events() || keeps(entry)
            });
            if stays { position += 1 } else { self.deactivate(position) }
        }
        any_fires
    }

    /// Wakes the set's sleepers for an active entry that fires.
    #[cold]
    pub fn wake(&mut self, queue: &ReadyQueue) {
        let Err(error) = queue.wake() else { return };
        // There is no descriptor left for the eventfd.
        let set = self.fd();
        for id in self.active.clone() {
            if self.get_mut(id).is_some_and(|entry| entry.fires() && entry.wake_through_kernel(set)) {
                return self.mark_dirty(id);
            }
        }
        warn!("epoll set {}: cannot wake its sleepers: {error}", set.0);
    }

    /// Makes an exposed set's descriptor readable exactly if the overlay has something to report.
    pub fn mirror_in_kernel(&mut self, queue: &ReadyQueue) {
        // Checking a socket can itself make it notify the set, which signals the eventfd again. If that keeps
        // happening we stop, since a set that is readable in vain only causes an empty wait.
        for _ in 0..3 {
            queue.reset_eventfd();
            self.take_notified(queue);
            let fires = self.prepare_sleep(false, |_| false);
            self.sync(queue);
            if fires {
                return self.wake(queue);
            }
            if !queue.has_entries() {
                return;
            }
        }
    }

    #[inline(always)]
    pub fn has_been_forked(&self) -> bool {
        self.has_been_forked
    }

    #[inline(always)]
    pub fn is_passive(&self) -> bool {
        self.is_passive
    }

    #[inline(always)]
    pub fn is_attended(&self) -> bool {
        self.is_attended
    }

    pub fn set_passive(&mut self, is_passive: bool) {
        self.is_passive = is_passive;
    }

    /// Returns the old value.
    pub fn set_inherited(&mut self, is_inherited: bool) -> bool {
        std::mem::replace(&mut self.is_inherited, is_inherited)
    }

    pub fn note_forked(&mut self) {
        self.has_been_forked = true;
    }
}
