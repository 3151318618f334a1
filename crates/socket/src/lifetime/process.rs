//! What fork, exec and exit do to sockets. Every function runs inside a critical section.

use super::handover::{demote, hand_over};
use crate::path::Share;
use crate::state::State;
use crate::{SOCKETS, Socket, promoted};
use runtime::critical::shielded;
use runtime::table::Handle;
use rustix::net::sockopt;
use shared::reason::Reason;
use std::any::Any;
use std::time::Duration;
use sys::{Fd, kernel, tcp};

impl State {
    fn any_fd(&self) -> Fd {
        self.live(Fd(-1))
    }

    fn inheritable_fd(&self) -> Option<Fd> {
        self.fds
            .iter()
            .copied()
            .find(|&fd| kernel::is_inheritable(fd) && self.promoted.as_ref().is_none_or(|promoted| promoted.is_at(fd)))
    }

    /// Whether two processes could get in each other's way.
    fn needs_share(&mut self) -> bool {
        !self.is_listener && (self.pinned.is_none() || self.has_unread_in_ring() || self.engaged().is_some())
    }
}

/// Puts every socket on TCP and counts the child as a holder. The table must be frozen.
pub fn prepare_fork(sockets: &[Handle<Socket>]) {
    let mut shares = None;
    for socket in sockets {
        let mut state = socket.state.lock();
        let fd = state.any_fd();
        state.end_meeting(socket, fd);
        state.tend(fd);
        state.promoted.iter().for_each(|promoted| promoted.prepare_fork(fd));
        if state.share.is_none() && state.needs_share() {
            state.share = shares
                .get_or_insert_with(|| Share::create(sockets.len()))
                .as_mut()
                .ok()
                .and_then(Iterator::next)
                .map(Box::new);
            if state.share.is_none() {
                state.pin(fd, Reason::NoResources);
            }
        }
        state.share.iter().for_each(|share| share.add_holder());
        state.pause(fd);
    }
}

/// Takes the locks of a socket that is about to be copied, outermost first.
pub fn hold_state(socket: &Handle<Socket>) -> Box<dyn Any> {
    socket.hold(|socket| Some(&socket.state))
}

pub fn hold_promoted(socket: &Handle<Socket>) -> Box<dyn Any> {
    socket.hold(|socket| socket.promoted.get().map(|promoted| &promoted.inner))
}

pub fn hold_notifier(socket: &Handle<Socket>) -> Box<dyn Any> {
    socket.hold(|socket| socket.notifier.get().map(|notifier| &notifier.registrations))
}

/// The threads that were inside calls do not exist in the child.
pub fn reset_in_child() {
    promoted::reset_in_child();
    for socket in SOCKETS.objects() {
        let mut state = socket.state.lock();
        (state.sent.calls, state.received.calls, state.promoted_calls) = (0, 0, 0);
        // Epoll sets must learn of the child's own waker.
        state.engaged().inspect(|promoted| promoted.announce());
        state.orphaned_handles = socket.count().saturating_sub(1 + state.fds.len() + state.registrations.len());
    }
}

/// In the child of `daemon`, whose parent ends inside libc.
pub fn release_parent() {
    for socket in SOCKETS.objects() {
        socket.state.lock().share.iter().for_each(|share| share.release_parent());
    }
}

/// Ends the chosen links all at once, so that the waits for the peers' last headers overlap.
pub(super) fn leave_rdma(reason: Reason, is_chosen: impl Fn(&State) -> bool) {
    for socket in SOCKETS.objects().iter().filter(|socket| socket.promoted.get().is_some()) {
        let state = socket.state.lock();
        if is_chosen(&state) {
            state.leave_rdma(state.inheritable_fd().unwrap_or(state.any_fd()), reason);
        }
    }
}

/// Another process is about to start with every descriptor that is not closed on exec.
pub fn before_spawn() {
    leave_rdma(Reason::Exec, |state| state.inheritable_fd().is_some());
    for socket in SOCKETS.objects() {
        let inheritable = socket.state.lock().inheritable_fd();
        if let Some(fd) = inheritable.filter(|_| !socket.is_direct()) {
            demote(&socket, fd, Reason::Exec);
        }
    }
}

/// A socket that an exec would have closed.
pub struct Departure {
    socket: Handle<Socket>,
    was_last: bool,
    /// The program's `SO_LINGER`, if we changed it.
    linger: Option<Option<Duration>>,
}

/// Dropping the result takes it back, for an exec that fails.
pub fn before_exec() -> Vec<Departure> {
    let mut departures = Vec::new();
    leave_rdma(Reason::Exec, |_| true);
    promoted::finish(false);
    for socket in
        SOCKETS.objects().into_iter().filter(|socket| socket.direct.get().is_none_or(|direct| !direct.is_connected()))
    {
        let mut state = socket.state.lock();
        if let Some(fd) = state.inheritable_fd() {
            let is_shared = state.is_shared(fd);
            drop(state);
            if is_shared {
                demote(&socket, fd, Reason::Exec)
            } else {
                hand_over(&socket, fd, Reason::Exec)
            }
            continue;
        }
        let fd = state.any_fd();
        state.end_meeting(&socket, fd);
        let was_last = state.release_hold();
        state.pause(fd);
        let has_unread = was_last
            && (state.has_unread_in_ring() || state.engaged().is_some_and(|promoted| promoted.prepare_exec(fd)));
        let linger = has_unread.then(|| sockopt::socket_linger(fd).ok()).flatten();
        if linger.is_some() {
            tcp::reset_on_close(fd);
        }
        drop(state);
        departures.push(Departure { socket, was_last, linger });
    }
    departures
}

impl Drop for Departure {
    fn drop(&mut self) {
        let mut state = self.socket.state.lock();
        state.departing = false;
        state.share.iter_mut().for_each(|share| share.rejoin(self.was_last));
        if let Some(linger) = self.linger {
            let _ = sockopt::set_socket_linger(state.any_fd(), linger);
        }
    }
}

pub fn before_exit() {
    for socket in SOCKETS.objects() {
        let mut state = socket.state.lock();
        let fd = state.any_fd();
        state.depart(&socket, fd);
    }
    shielded(|| promoted::finish(true));
}
