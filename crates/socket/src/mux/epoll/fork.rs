//! After a fork two processes share the kernel's set, and each has a record of its own.

use super::Set;
use super::entries::Entries;
use super::entry::Entry;
use crate::lifetime::is_retired;
use crate::readiness::Purpose;
use libc::EPOLL_CTL_DEL;
use runtime::detach;
use runtime::log::warn;
use runtime::private::PrivateFd;
use rustix::io::fcntl_dupfd_cloexec;
use sys::{Fd, kernel};

impl Entry {
    /// For a bystander: whether adding the socket could bring back a registration whose data the other process has
    /// freed. That could not even name our relay, to remove it.
    pub fn must_stay_out(&self) -> bool {
        let is_relayed = self.is_suspended || self.socket.is_relayed();
        self.socket.has_foreign_epoll_edit() || (is_relayed && self.socket.has_other_holders())
    }

    /// For a bystander that is about to put a relay at the number. The other process may be relying on the set.
    pub fn leave_registered(&mut self) {
        if self.in_kernel.is_some() && self.socket.has_other_holders() && self.socket.has_descriptor(self.fd) {
            self.original = fcntl_dupfd_cloexec(self.fd, 0).and_then(PrivateFd::new).ok();
            self.in_kernel = self.in_kernel.filter(|_| self.original.is_none());
        }
    }

    /// Takes out what the kernel's set may hold besides `in_kernel`.
    pub fn remove_leftovers(&mut self, set: Fd, is_bystander: bool) {
        let fd = self.fd;
        let remove = |fd| _ = kernel::epoll_control(set, EPOLL_CTL_DEL, fd, 0, 0);
        // A registration is named by its file and its number, which here other threads may be using.
        if let Some(original) = self.original.as_ref().map(PrivateFd::raw).filter(|_| !is_retired()) {
            match detach::run_apart(|| kernel::duplicate_onto(Fd(original), fd, true).map_or((), |()| remove(fd))) {
                Ok(()) => self.original = None,
                Err(error) => {
                    warn!("epoll set {}: cannot start a process to update descriptor {}: {error}", set.0, fd.0)
                }
            }
        }
        // While both hold the socket, the other process finds it replaced for as long as this one does.
        let is_due = || !is_bystander && (!self.is_replaced || self.wanted.is_none());
        if self.is_doubtful && (is_due() || !self.socket.has_other_holders()) && self.socket.has_descriptor(fd) {
            remove(fd);
            (self.is_doubtful, self.in_kernel) = (false, None);
        }
    }
}

impl Entries {
    /// Both processes must start from the same view. One that later took a promoted socket out of the kernel's set
    /// would leave the other waiting on a registration that is gone.
    pub fn prepare_fork(&mut self, set: &Set) {
        for id in 0..self.slots.len() as u32 {
            if self.get(id).is_some_and(|entry| !entry.is_replaced && entry.socket.is_engaged()) {
                self.observe(id, |socket, fd, interest| socket.examine(fd, interest, Purpose::Glance));
            }
        }
        self.sync(set);
        for entry in self.slots.iter_mut().flatten() {
            entry.is_doubtful |= entry.is_replaced && entry.socket.has_sought_rdma();
        }
        self.has_been_forked = true;
        self.is_bystander |= !set.inbox.is_watched();
    }

    /// A seccomp filter is about to forbid what `remove_leftovers` needs.
    pub fn settle_originals(&mut self, set: &Set) {
        for id in 0..self.slots.len() as u32 {
            if self.get(id).is_some_and(|entry| entry.original.is_some()) {
                self.sync_one(set, id);
            }
        }
    }

    /// The program uses the set, so what a bystander has left out is due.
    #[inline(always)]
    pub fn note_use(&mut self) {
        if self.is_bystander {
            self.catch_up();
        }
    }

    #[cold]
    fn catch_up(&mut self) {
        self.is_bystander = false;
        for id in 0..self.slots.len() as u32 {
            if self.get(id).is_some_and(|entry| entry.in_kernel.is_none() || entry.is_doubtful) {
                self.mark_dirty(id);
            }
        }
    }
}
