//! Returns a socket to TCP before it goes where our hooks cannot follow.

use super::relay;
use crate::promoted::{self, Unframer};
use crate::state::State;
use crate::{SOCKETS, Socket, statistics};
use runtime::critical::shielded;
use runtime::gate;
use runtime::log::warn;
use rustix::fd::AsRawFd;
use shared::reason::Reason;
use smallvec::SmallVec;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use sys::buffer::Sink;
use sys::{Errno, Fd, Result, kernel, process};

/// The number of the reason for which the whole process stays on TCP.
static GENERAL_REASON: AtomicUsize = AtomicUsize::new(usize::MAX);

static HAS_FINISHED_RDMA: AtomicBool = AtomicBool::new(false);

/// Whether threads or connections may remain that an exec or exit must wind up. It makes no call.
pub fn may_have_rdma_left() -> bool {
    (gate::exists() || promoted::is_attending()) && !HAS_FINISHED_RDMA.load(Acquire)
}

pub(super) fn general_reason() -> Option<Reason> {
    Reason::ALL.get(GENERAL_REASON.load(Acquire)).copied()
}

/// Under a seccomp filter we follow no sockets, so that we make no calls of our own.
#[inline]
pub fn is_retired() -> bool {
    general_reason() == Some(Reason::Seccomp)
}

/// Hands every socket over, and keeps later ones on TCP.
pub fn give_up(reason: Reason) {
    if is_retired() {
        return;
    }
    if !process::owns_memory() {
        return super::process::before_spawn();
    }
    GENERAL_REASON.store(reason as usize, Release);
    super::process::leave_rdma(reason, |_| true);
    let has_direct = SOCKETS.objects().iter().any(|socket| socket.is_direct());
    for socket in SOCKETS.objects() {
        let fds = socket.state.lock().fds.clone();
        let Some(&fd) = fds.first().filter(|_| !socket.is_direct()) else { continue };
        if socket.state.lock().is_shared(fd) {
            // A relay would take the bytes away from the other holder, which is the usual user.
            demote(&socket, fd, reason);
        } else {
            hand_over(&socket, fd, reason);
        }
        if reason == Reason::Seccomp && !socket.state.lock().has_unread_in_ring() && socket.engaged().is_none() {
            fds.into_iter().for_each(super::forget);
        }
    }
    // The filter may cover our threads too.
    if reason == Reason::Seccomp {
        statistics::retire(reason);
        shielded(|| promoted::finish(true));
        if !has_direct {
            shielded(rdma::finish);
            HAS_FINISHED_RDMA.store(true, Release);
        }
    }
}

/// The table does not show that a vfork child has put a relay at `fd`, whose stream has no headers.
fn is_replaced_in_vfork(socket: &Socket, fd: Fd) -> bool {
    socket.engaged().is_some_and(|promoted| !promoted.is_at(fd))
}

/// For a user that only writes, or that our hooks still serve: unread bytes can stay in the ring.
pub fn demote(socket: &Socket, fd: Fd, reason: Reason) {
    if socket.direct(fd).is_some() {
        warn!("descriptor {} is a direct rsocket, which only hooked calls can use ({})", fd.0, reason.code());
        return;
    }
    if is_replaced_in_vfork(socket, fd) {
        return;
    }
    let mut state = socket.state.lock();
    state.tend(fd);
    state.end_meeting(socket, fd);
    state.pin(fd, reason);
    if state.engaged().is_some_and(|promoted| promoted.await_farewell(fd)) && process::owns_memory() {
        state.disengage(fd);
        // The kernel socket returns to its epoll sets now: we may not see them waited on again.
        let registrations = state.registrations.clone();
        drop(state);
        registrations.iter().for_each(|known| known.watcher.set_suspended(known.entry, socket, false));
    }
}

/// For a user that reads the kernel socket. If the ring holds unread bytes, every descriptor of the
/// socket becomes one end of a loopback connection that a relay feeds.
pub fn hand_over(socket: &Socket, fd: Fd, reason: Reason) {
    if is_replaced_in_vfork(socket, fd) {
        return;
    }
    demote(socket, fd, reason);
    let registrations = {
        let mut state = socket.state.lock();
        if !state.has_unread_in_ring() && state.engaged().is_none_or(|promoted| promoted.await_farewell(fd)) {
            return;
        }
        state.registrations.clone()
    };
    // A vfork child shares the sets with its parent, whose descriptors stay as they are.
    let registrations = if process::owns_memory() { &registrations[..] } else { &[] };
    registrations.iter().for_each(|known| known.watcher.set_suspended(known.entry, socket, true));
    if let Err(error) = socket.state.lock().substitute(fd) {
        warn!("descriptor {}: cannot start a relay for its unread bytes: {error}", fd.0);
        // A filter leaves the reads to our hooks. Any other user would read on behind a gap.
        if reason != Reason::Seccomp {
            let _ = rustix::net::connect_unspec(fd);
        }
    }
    if process::owns_memory() {
        socket.state.lock().disengage(fd);
    }
    registrations.iter().for_each(|known| known.watcher.set_suspended(known.entry, socket, false));
}

/// `new` is a standard descriptor, or any that a vfork child has made.
pub(super) fn hand_over_duplicate(socket: &Socket, new: Fd) {
    let reason = if new.0 <= 2 { Reason::Stdio } else { Reason::Exec };
    // A child that only writes must not take the unread bytes away from its parent.
    let is_output = new.0 == 1 || new.0 == 2;
    if is_output && (!process::owns_memory() || socket.state.lock().is_shared(new)) {
        demote(socket, new, reason);
    } else {
        hand_over(socket, new, reason);
    }
}

impl State {
    pub(super) fn is_shared(&mut self, fd: Fd) -> bool {
        self.tend(fd);
        self.share.is_some()
    }

    fn substitute(&mut self, fd: Fd) -> Result<()> {
        if let Some(promoted) = self.promoted.clone() {
            return promoted.bequeath(fd, |first, unframer| self.replace_by_relay(fd, first, Some(unframer)));
        }
        let (mut unread, len) = (Vec::new(), self.unread_in_ring(fd));
        unread.try_reserve_exact(len).map_err(|_| Errno::NOMEM)?;
        unread.resize(len, 0);
        self.take_from_ring(fd, &mut Sink::from_slice(&mut unread), libc::MSG_PEEK)?;
        self.replace_by_relay(fd, unread, None)
    }

    fn replace_by_relay(&mut self, fd: Fd, unread: Vec<u8>, unframer: Option<Unframer>) -> Result<()> {
        let (len, identity) = (unread.len(), kernel::identity(fd)?);
        self.addresses(fd);
        let replacement = relay::start(fd, unread, unframer)?;
        self.take_from_ring(fd, &mut Sink::discarding(len), 0)?;
        self.relayed = true;
        // A vfork child's numbers are not in the table, so the files themselves are compared.
        let candidates: SmallVec<[Fd; 8]> = self.fds.iter().copied().chain([fd, Fd(0), Fd(1), Fd(2)]).collect();
        for number in candidates.into_iter().filter(|&number| kernel::identity(number) == Ok(identity)) {
            kernel::duplicate_onto(Fd(replacement.as_raw_fd()), number, !kernel::is_inheritable(number))?;
        }
        Ok(())
    }
}
