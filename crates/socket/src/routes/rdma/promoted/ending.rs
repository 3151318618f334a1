//! Leaving RDMA: for a fork, a hand-over, a shutdown or the close.

use super::Promoted;
use crate::routes::rdma::unframer::Unframer;
use rdma::promotion::{NextInput, QueueLink, Session};
use rdma::verbs::Uninherited;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{self, sockopt};
use shared::reason::Reason;
use std::net::Shutdown;
use std::time::Duration;
use sys::{Fd, Result, process, tcp};

/// How long after the end of the link we still wait for the peer's `End` header.
const END_HEADER_LIMIT: Duration = Duration::from_millis(250);

/// Returns whether more can arrive afterwards. If not, every further wait would end at once.
fn await_input(fd: Fd, limit: Duration) -> bool {
    let mut watched = [PollFd::new(&fd, PollFlags::IN | PollFlags::RDHUP)];
    let _ = rustix::event::poll(&mut watched, Timespec::try_from(limit).ok().as_ref());
    (watched[0].revents() - PollFlags::IN).is_empty()
}

impl Promoted {
    /// Gives the link up without waiting for the peer. What RDMA has delivered stays readable.
    pub fn leave(&self, fd: Fd, reason: Reason) {
        self.with(fd, |state, tcp| {
            state.discovery.stop(reason);
            state.session.leave(tcp);
        });
    }

    /// Like `leave`, but frees the link at once. Returns whether there was one.
    pub fn release_link(&self, fd: Fd) -> bool {
        self.with(fd, |state, tcp| {
            state.discovery.stop(Reason::NoResources);
            state.session.leave_and_take_link(tcp).map(QueueLink::release).is_some()
        })
    }

    /// Lets the child go on reading where this process stops, and the other way round.
    pub fn prepare_fork(&self, fd: Fd) {
        self.leave(fd, Reason::SharedAfterFork);
        let state = &mut *self.state.lock();
        // Without shared memory the two would take each other's headers for data. A reset is the lesser harm.
        if !state.session.is_plain() && state.share_inbound().is_err() {
            state.session.inbound.mark_broken();
        }
    }

    /// After `leave`: waits for the peer's `End` header, unless unread bytes come before it. Returns whether a reader
    /// of the kernel socket would now get exactly the peer's bytes.
    pub fn await_plain_stream(&self, fd: Fd) -> bool {
        self.await_headers(fd, false)
    }

    /// Like `await_plain_stream`, but also waits behind unread bytes, so that no header arrives later.
    pub fn await_last_header(&self, fd: Fd) {
        self.await_headers(fd, true);
    }

    fn await_headers(&self, fd: Fd, even_behind_bytes: bool) -> bool {
        let mut can_more_come = true;
        loop {
            let (is_awaited, is_plain, waited) = self.with(fd, |state, tcp| {
                let next = state.session.next(tcp);
                let inbound = &state.session.inbound;
                let is_awaited = tcp.awaits_header(next, inbound) || (even_behind_bytes && inbound.is_fast());
                (is_awaited && !tcp.is_read_shut(), state.session.is_plain(), state.timers.time_in_phase())
            });
            match END_HEADER_LIMIT.checked_sub(waited) {
                Some(limit) if is_awaited && can_more_come => can_more_come = await_input(fd, limit),
                _ => return is_plain,
            }
        }
    }

    /// Gives the rest of the stream to a relay: the bytes that come first, and a way to read on after them.
    /// `start_relay` returns once the relay's socket has taken the place of `fd`.
    pub fn pass_input_on(&self, fd: Fd, start_relay: impl FnOnce(Vec<u8>, Unframer) -> Result<()>) -> Result<()> {
        let shared = self.state.lock().share_inbound()?;
        // `with` holds the shared state's lock, so the relay reads the state only after we have stored it.
        self.with(fd, |state, _| {
            let (first, inbound, leftover) = state.session.take_leftover();
            start_relay(first, Unframer::new(shared, leftover))
                .map(|()| (state.session.inbound, state.has_relay) = (inbound, true))
        })?;
        // The parent of a vfork child still has the real socket, and goes on sharing the state with the relay.
        if process::owns_memory() {
            self.state.lock().shared = None;
            self.forget_input(fd);
        }
        Ok(())
    }

    /// `fd` no longer has the stream that had the link, so no holder expects headers or the link's bytes any more.
    pub fn forget_input(&self, fd: Fd) {
        let state = &mut *self.state.lock();
        let guard = state.shared.take().map(|shared| shared.load(&mut state.session.inbound));
        state.session = Session::new();
        guard.into_iter().for_each(|guard| guard.store(&state.session.inbound));
        state.settle_read_shutdown(fd);
        let _ = state.waker.watch(fd, None);
        self.notify();
    }

    /// Comes before the kernel's shutdown. Returns whether the link goes on for the other direction.
    pub fn shut_down(&self, fd: Fd, how: Shutdown) -> bool {
        self.with(fd, |state, tcp| {
            state.discovery.stop(Reason::Closing);
            state.is_read_shut |= how != Shutdown::Write;
            state.is_write_shut |= how != Shutdown::Read;
            if how != Shutdown::Read {
                state.session.finish_sending(tcp);
            }
            state.session.is_promoted() && how != Shutdown::Both
        })
    }

    /// Stands in for the kernel's shutdown of the reading side while a header can still come. Returns whether it does.
    pub fn withhold_read_shutdown(&self, fd: Fd) -> bool {
        let state = &mut *self.state.lock();
        state.owes_read_shutdown = !state.session.is_plain() && !tcp::is_unused(fd);
        self.notify();
        state.owes_read_shutdown
    }

    /// Ends the link, and tells the peer that the program has closed. Returns whether there was one.
    pub fn close_link(&self, fd: Fd) -> bool {
        self.with(fd, |state, tcp| {
            // Set first, so that the log does not report the close as a change of path.
            state.is_on_rdma = false;
            state.discovery.stop(Reason::Closing);
            state.session.close(tcp).map(QueueLink::close).is_some()
        })
    }

    /// The last holder that we know of is about to close the socket. `sends_fin` if there can be no other.
    pub fn close_stream(&self, fd: Fd, had_link: bool, sends_fin: bool) {
        if self.state.lock().has_relay {
            return;
        }
        // A header that is unread at the close would turn the FIN into a reset.
        if !sends_fin && !had_link {
            self.await_plain_stream(fd);
        }
        self.with(fd, |state, channel| {
            if state.unread(channel) != 0 {
                // Unread bytes must reset the connection. For its own bytes the kernel does that itself.
                if matches!(state.session.next(channel), NextInput::Fast(_)) {
                    tcp::reset_on_close(fd);
                }
                return;
            }
            if state.session.is_plain() || sockopt::socket_linger(fd) == Ok(Some(Duration::ZERO)) {
                return;
            }
            // The peer must see the end now, even if we keep the socket open.
            if sends_fin {
                let _ = net::shutdown(fd, net::Shutdown::Write);
            }
            if !state.must_linger(channel) {
                return;
            }
            let keeper = rustix::io::fcntl_dupfd_cloexec(fd, 0).and_then(Uninherited::new);
            state.keeper = keeper.ok().filter(|_| self.start_timers(&mut state.is_timer_client));
            if state.keeper.is_some() { state.timers.begin_phase() } else { state.linger_in_own_process(channel) }
        });
    }

    /// The last holder is about to close the socket by an exec, which ends the service thread too.
    pub fn prepare_exec(&self, fd: Fd) {
        if !self.await_plain_stream(fd) {
            self.with(fd, |state, tcp| state.linger_in_own_process(tcp));
        }
    }
}

#[cfg(test)]
#[cfg(not(loom))]
mod tests {
    use super::*;
    use std::io::Write;
    use std::os::fd::AsRawFd;
    use std::os::unix::net::UnixStream;

    #[test]
    fn no_header_is_awaited_from_an_ended_stream_or_a_lost_descriptor() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(b"x").unwrap();
        assert!(await_input(Fd(ours.as_raw_fd()), END_HEADER_LIMIT));
        theirs.shutdown(Shutdown::Write).unwrap();
        assert!(!await_input(Fd(ours.as_raw_fd()), END_HEADER_LIMIT));
        assert!(!await_input(Fd(-1), END_HEADER_LIMIT));
    }
}
