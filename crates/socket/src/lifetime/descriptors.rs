//! Descriptors that appear, multiply and close. Every function runs inside a critical section.

use super::handover::{self, hand_over};
use crate::path::Share;
use crate::state::State;
use crate::{SOCKETS, Socket, report};
use libc::c_int;
use rdma::verbs::Uninherited;
use runtime::log::info;
use runtime::private;
use runtime::table::Handle;
use runtime::{reserve, thread};
use shared::reason::Reason;
use sys::{Fd, process, tcp};

/// What a new socket starts with.
pub struct Heritage {
    nonblocking: bool,
    rdma_first: Option<Box<rdma::Options>>,
    pinned: Option<Reason>,
}

impl Heritage {
    /// `flags` are those of `socket` or `accept4`.
    pub fn new(flags: c_int, rdma_first: Option<rdma::Options>, pinned: Option<Reason>) -> Self {
        Self { nonblocking: flags & libc::SOCK_NONBLOCK != 0, rdma_first: rdma_first.map(Box::new), pinned }
    }

    pub(crate) fn of(listener: &State, flags: c_int) -> Self {
        // The kernel passes options on to accepted sockets. Other reasons are the listener's own.
        let passed_on = [Reason::SocketOption, Reason::PreloadConfig, Reason::UpstreamFork, Reason::Excluded];
        let pinned = listener.pinned.filter(|reason| passed_on.contains(reason));
        Self::new(flags, listener.rdma_first.as_deref().cloned(), pinned)
    }
}

/// stdio reads and writes these behind our hooks.
fn is_standard(fd: Fd) -> bool {
    fd.0 <= 2
}

/// Starts to follow a new TCP socket.
pub fn track(fd: Fd, heritage: Heritage) {
    if handover::is_retired() || !process::owns_memory() {
        return;
    }
    forget(fd);
    if reserve::refill().is_err() {
        return info!("descriptor {} is not followed: path=tcp reason={}", fd.0, Reason::NoResources.code());
    }
    // The program's next descriptor should get the number that it expects. With more threads it
    // cannot expect any, and one of them might be using ours.
    if private::is_private(fd.0 + 1) && process::is_single_threaded() {
        let _ = private::vacate(fd.0 + 1);
    }
    let pinned = heritage.pinned.or(is_standard(fd).then_some(Reason::Stdio)).or(handover::general_reason());
    SOCKETS
        .insert(fd.0, SOCKETS.create(Socket::new(State::new(fd, heritage.nonblocking, heritage.rdma_first, pinned))));
}

/// `new` has just become another number for the socket at `fd`.
pub fn duplicated(socket: &Handle<Socket>, fd: Fd, new: Fd) {
    if !process::owns_memory() {
        return handover::hand_over_duplicate(socket, new);
    }
    forget(new);
    socket.state.lock().fds.push(new);
    if !SOCKETS.insert(new.0, socket.clone()) {
        hand_over(socket, fd, Reason::HandedOver);
        socket.state.lock().fds.retain(|known| *known != new);
    } else if is_standard(new) {
        handover::hand_over_duplicate(socket, new);
    }
}

/// Called just before `fd` is closed or replaced.
pub fn closing(fd: Fd) {
    if SOCKETS.contains(fd.0) && process::owns_memory() {
        release(fd, true);
    } else if let Some(socket) = SOCKETS.get(fd.0) {
        socket.state.lock().closed_in_vfork_of = thread::identity();
    }
}

/// Drops what is known about a number that no longer refers to that socket.
pub fn forget(fd: Fd) {
    if SOCKETS.contains(fd.0) {
        release(fd, false);
    }
}

fn release(fd: Fd, is_still_open: bool) {
    let Some(socket) = SOCKETS.remove(fd.0) else { return };
    let (registrations, is_last, may_linger) = {
        let state = socket.state.lock();
        (
            state.registrations.clone(),
            state.fds.iter().all(|&known| known == fd),
            state.engaged().is_some() && state.share.is_none(),
        )
    };
    for registration in registrations.iter().filter(|registration| is_last || registration.fd == fd) {
        if is_last && may_linger {
            // The kernel would go on reporting a socket that we keep open.
            registration.watcher.set_suspended(registration.entry, &socket, true);
        }
        registration.watcher.closing(registration.entry, &socket, is_last);
    }
    let mut state = socket.state.lock();
    state.fds.retain(|known| *known != fd);
    state.publish();
    if let Some(&other) = state.fds.first() {
        return state.promoted.iter().for_each(|promoted| promoted.renumber(other));
    }
    if !is_last {
        // Another thread has closed the other descriptor meanwhile.
        drop(state);
        registrations.iter().for_each(|registration| registration.watcher.closing(registration.entry, &socket, true));
        state = socket.state.lock();
    }
    let fd = if is_still_open { fd } else { Fd(-1) };
    if socket.is_attended() && socket.count() > 1 + state.orphaned_handles {
        // An exit would no longer find the socket, so the kernel must have its bytes now, and no header
        // of the peer's may be left unread to turn the FIN into a reset.
        state.leave_rdma(fd, Reason::Closing);
        state.engaged().inspect(|promoted| promoted.await_silence(fd));
        state.keeper = rustix::io::fcntl_dupfd_cloexec(fd, 0).and_then(Uninherited::new).ok().map(Box::new);
    }
    if state.keeper.is_none() {
        state.depart(&socket, fd);
    }
    state.promoted.iter().for_each(|promoted| promoted.renumber(state.live(Fd(-1))));
}

impl Drop for Socket {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        if state.keeper.is_some() {
            let fd = state.live(Fd(-1));
            state.depart(self, fd);
        }
        state.withdraw_entry();
    }
}

impl State {
    /// This process lets go of the socket, whose descriptor `fd` closes next.
    pub(super) fn depart(&mut self, socket: &Socket, fd: Fd) {
        if self.departing {
            return;
        }
        self.end_meeting(socket, fd);
        let is_last = self.release_hold();
        report::log_closed(socket, self, fd);
        if let Some(promoted) = &self.promoted {
            // A socket that is on TCP for good may have holders that we do not know.
            let pinned = self.pinned.or(self.share.as_deref().and_then(Share::pinned));
            promoted.close(fd, is_last, pinned.is_none());
        }
        if let Some(express) = &mut self.express {
            express.lane.close();
            express.lane.finish();
        }
        if is_last && self.has_unread_in_ring() {
            tcp::reset_on_close(fd);
        }
    }

    /// Returns whether no other process holds the socket.
    pub(super) fn release_hold(&mut self) -> bool {
        self.departing = true;
        let Some(share) = &mut self.share else { return true };
        let is_last = share.release();
        if let Some(express) = &mut self.express {
            share.catch_up(&mut express.lane);
        }
        is_last
    }
}
