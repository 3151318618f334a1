//! After a fork two processes share the kernel's set, and each has a record of its own.

use super::Set;
use super::entries::Entries;
use super::entry::Entry;
use crate::socket::readiness::Purpose;

/// The side of a fork that this process is on, until it next uses the set. The other side may have taken it over.
#[derive(Clone, Copy, PartialEq)]
pub enum Bystander {
    Parent,
    Child,
}

impl Bystander {
    /// Whether adding the socket could bring back a registration whose data the other process has freed.
    pub fn must_leave_out(self, entry: &Entry) -> bool {
        // The parent could not name the child's relay, to remove that.
        entry.socket.has_foreign_epoll_edit() || (self == Self::Child && entry.socket.is_relayed_and_shared())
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
            entry.is_doubtful |= entry.is_replaced;
        }
        self.has_been_forked = true;
        if !set.inbox.is_watched() {
            self.bystander.get_or_insert(Bystander::Parent);
        }
    }

    /// The program uses the set, so what a bystander has left out is due.
    #[inline(always)]
    pub fn note_use(&mut self) {
        if self.bystander.is_some() {
            self.catch_up();
        }
    }

    #[cold]
    fn catch_up(&mut self) {
        self.bystander = None;
        for id in 0..self.slots.len() as u32 {
            if self.get(id).is_some_and(|entry| entry.in_kernel.is_none()) {
                self.mark_dirty(id);
            }
        }
    }
}
