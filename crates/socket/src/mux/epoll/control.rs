//! `epoll_ctl`.

use super::entries::Entries;
use super::entry::{Entry, Interest, Trigger};
use super::{SETS, Set, track, with};
use crate::readiness::{INPUT, Kernel, Purpose, Registration};
use crate::{Original, SOCKETS, Socket};
use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLET, EPOLLEXCLUSIVE, EPOLLONESHOT, c_int};
use runtime::table::Handle;
use runtime::thread;
use std::sync::Arc;
use sys::{Errno, Fd, Result};

/// Serves the common change of a busy socket, or changes nothing. Runs inside a critical section.
#[inline(always)]
pub fn control_quickly(set_fd: Fd, operation: c_int, fd: Fd, event: Option<Interest>) -> bool {
    SETS.get(set_fd.0).is_some_and(|set| set.entries.lock().change_again(&set, operation, fd, event).is_some())
}

/// Serves a call whose target `fd` is a socket or set of ours. Runs inside a critical section.
#[inline(never)]
pub fn control(set_fd: Fd, operation: c_int, fd: Fd, event: Option<Interest>, original: Original) -> Result<usize> {
    let Some(socket) = SOCKETS.get(fd.0) else {
        thread::note_kernel_call();
        return original().inspect(|_| nest(set_fd, operation, fd));
    };
    let wanted = match (operation, event) {
        (EPOLL_CTL_ADD | EPOLL_CTL_MOD, Some(_)) => event,
        (EPOLL_CTL_DEL, _) => None,
        _ => return original(),
    };
    if let Some(set) = SETS.get(set_fd.0) {
        return set.entries.lock().change(&set, operation, &socket, fd, wanted, original);
    }
    // A set that we did not see being made may have sleepers that we did not see either.
    original()?;
    track(set_fd);
    with(set_fd, |set| {
        set.inbox.expose();
        set.entries.lock().change(set, operation, &socket, fd, wanted, &mut || Ok(0))
    });
    Ok(0)
}

fn nest(outer: Fd, operation: c_int, inner: Fd) {
    let Some(inner) = SETS.get(inner.0) else { return };
    inner.expose();
    let Some(outer) = SETS.get(outer.0) else { return };
    let nested = &mut outer.entries.lock().nested;
    nested.retain(|known| known.strong_count() != 0 && known.as_ptr() != Arc::as_ptr(&inner));
    if operation != EPOLL_CTL_DEL {
        nested.push(Arc::downgrade(&inner));
        outer.inbox.note_nested();
    }
}

/// The kernel's verdict, for a registration that it does not know as it stands.
fn judge(operation: c_int, old: Option<Interest>, new: Option<Interest>) -> Result<()> {
    let is_exclusive = |interest: Option<Interest>| interest.is_some_and(|interest| interest.has(EPOLLEXCLUSIVE));
    let exclusive_allows =
        libc::EPOLLIN | libc::EPOLLOUT | libc::EPOLLERR | libc::EPOLLHUP | libc::EPOLLWAKEUP | EPOLLET;
    match operation {
        EPOLL_CTL_MOD if is_exclusive(new) || is_exclusive(old) => Err(Errno::INVAL),
        _ if is_exclusive(new) && new.is_some_and(|new| new.has(!(exclusive_allows | EPOLLEXCLUSIVE))) => {
            Err(Errno::INVAL)
        }
        EPOLL_CTL_ADD if old.is_some() => Err(Errno::EXIST),
        EPOLL_CTL_MOD | EPOLL_CTL_DEL if old.is_none() => Err(Errno::NOENT),
        _ => Ok(()),
    }
}

impl Entries {
    /// Event loops change a busy socket's interest several times for each message. This serves the
    /// plain changes of an entry that has had one postponed before, without the socket's lock.
    #[inline(always)]
    fn change_again(&mut self, set: &Set, operation: c_int, fd: Fd, event: Option<Interest>) -> Option<()> {
        let is_plain = |interest: Interest| !interest.has(EPOLLET | EPOLLEXCLUSIVE | EPOLLONESHOT);
        let (id, is_private) = (self.recent.get(fd)?, !self.has_been_forked && !set.inbox.is_watched());
        let entry = self.get(id).filter(|entry| is_private && entry.fd == fd && entry.is_active)?;
        // A quiet outlook shows that it was on the lane at the last look, and the next look comes before
        // the next report.
        if entry.outlook.kernel != Kernel::Quiet || !entry.changes_plainly || !SOCKETS.holds(fd.0, &entry.socket) {
            return None;
        }
        let wanted = match (operation, entry.wanted) {
            (EPOLL_CTL_ADD, None) | (EPOLL_CTL_MOD, Some(_)) => Some(event.filter(|&event| is_plain(event))?),
            (EPOLL_CTL_DEL, Some(_)) => None,
            _ => return None,
        };
        if wanted.is_some_and(|wanted| wanted.events & INPUT != 0) && !entry.has_asked_for_input {
            return None;
        }
        // New data needs a new place in the index.
        if wanted.is_some_and(|wanted| entry.keys[0] != Some(wanted.data)) {
            return None;
        }
        entry.wanted = wanted;
        entry.note_stirred();
        if !entry.is_dirty {
            self.mark_dirty(id);
        }
        Some(())
    }

    fn change(
        &mut self,
        set: &Arc<Set>,
        operation: c_int,
        socket: &Handle<Socket>,
        fd: Fd,
        wanted: Option<Interest>,
        original: Original,
    ) -> Result<usize> {
        // Edges and exclusive wake-ups belong to the moment of the call, so those cannot wait.
        let is_timeless =
            |interest: Option<Interest>| interest.is_none_or(|interest| !interest.has(EPOLLET | EPOLLEXCLUSIVE));
        self.note_use();
        let mut known = socket.entry_in(&**set, fd);
        if let Some(id) = known.filter(|_| operation == EPOLL_CTL_ADD && !is_timeless(wanted)) {
            self.sync_one(set, id);
            known = socket.entry_in(&**set, fd);
        }
        if self.has_been_forked {
            socket.note_shared_set_edit();
        }
        let is_attended = socket.is_attended();
        let is_watched = is_attended && set.inbox.is_watched();
        if is_watched && set.inbox.is_exposed() {
            socket.keep_off_rdma(fd);
        }
        let (old, is_in_step, can_wait) = match known.and_then(|id| self.get(id)) {
            Some(entry) => {
                let is_timeless = is_timeless(wanted) && is_timeless(entry.in_kernel);
                (entry.wanted, entry.is_in_step(), is_timeless && !is_watched && socket.is_on_lane())
            }
            None => (None, true, false),
        };
        let is_placeholder =
            !can_wait && is_attended && socket.examine(fd, 0, Purpose::Glance).kernel == Kernel::Replaced;
        let goes_to_kernel = is_in_step && !can_wait && !is_placeholder;
        if goes_to_kernel {
            original()?;
        } else {
            judge(operation, old, wanted)?;
        }

        let id = known.unwrap_or_else(|| {
            let entry = self.insert(Entry::new(socket.clone(), fd));
            socket.register(Registration { watcher: set.clone(), entry, fd, wants_input: false });
            entry
        });
        if can_wait {
            self.recent.put(fd, id);
        }
        let Some(entry) = self.get(id) else { return Ok(0) };
        // A socket that wrongly thinks so merely asks the set before it opens its lane.
        let wants_input = wanted.is_some_and(|it| it.events & INPUT != 0) || (can_wait && entry.has_asked_for_input);
        if std::mem::replace(&mut entry.has_asked_for_input, wants_input) != wants_input {
            socket.set_wants_input(&**set, id, wants_input);
        }
        entry.changes_plainly = can_wait && !wanted.is_some_and(|wanted| wanted.has(EPOLLONESHOT));
        if goes_to_kernel {
            (entry.in_kernel, entry.must_modify) = (wanted, false);
        } else {
            entry.must_modify |= entry.trigger == Trigger::SpentInKernel || !is_timeless(wanted);
        }
        entry.want(wanted);
        entry.is_replaced |= is_placeholder;
        if can_wait {
            self.mark_dirty(id);
        } else {
            self.sync_one(set, id);
            self.pace.hurry();
        }
        if wanted.is_some_and(|wanted| wanted.has(EPOLLONESHOT)) {
            self.index(id);
        }
        // Asked again: a promotion before the registration did not know of the set.
        if wanted.is_some() && socket.is_attended() {
            self.activate(id);
            if !can_wait
                && set.inbox.is_watched()
                && self.observe(id, Socket::park_and_examine).is_some_and(|entry| entry.fires())
            {
                self.wake(set);
            }
        }
        Ok(0)
    }
}
