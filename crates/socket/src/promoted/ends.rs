//! Leaving RDMA: for a fork, a hand-over, a shutdown or the close.

use super::stream::awaits_header;
use super::{Inner, Promoted, Unframer};
use crate::state::State;
use rdma::promotion::{NextInput, QueueLink, Session};
use rdma::verbs::Uninherited;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{self, sockopt};
use shared::reason::Reason;
use std::net::Shutdown;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use sys::{Fd, Result, clock, process, tcp};

/// How long after the end of the link a hand-over still waits for the peer's last header.
const FAREWELL_LIMIT: Duration = Duration::from_millis(250);

/// Returns whether more can arrive afterwards. If not, every further wait would end at once.
fn await_input(fd: Fd, limit: Duration) -> bool {
    let mut watched = [PollFd::new(&fd, PollFlags::IN | PollFlags::RDHUP)];
    let _ = rustix::event::poll(&mut watched, Timespec::try_from(limit).ok().as_ref());
    (watched[0].revents() - PollFlags::IN).is_empty()
}

impl Inner {
    /// For a socket that no more headers will reach.
    pub(super) fn settle_shutdown(&mut self, fd: Fd) {
        if std::mem::take(&mut self.owes_read_shutdown) {
            let _ = net::shutdown(fd, net::Shutdown::Read);
        }
    }
}

impl Promoted {
    /// Gives the link up without waiting for the peer. What RDMA has delivered stays readable.
    pub fn leave(&self, fd: Fd, reason: Reason) {
        self.with(Some(fd), |inner, stream| {
            inner.search.stop(reason);
            inner.session.leave(stream);
        });
    }

    /// Lets a child go on reading where this process stops, and the other way round.
    pub fn prepare_fork(&self, fd: Fd) {
        self.leave(fd, Reason::SharedAfterFork);
        let inner = &mut *self.inner.lock();
        if !inner.session.is_plain() && inner.share().is_err() {
            inner.session.inbound.break_off();
        }
    }

    /// After `leave`, for a user that reads the kernel socket. Returns whether that will see exactly
    /// the peer's bytes.
    pub fn await_farewell(&self, fd: Fd) -> bool {
        self.await_headers(fd, false)
    }

    /// Like `await_farewell`, but also behind unread bytes, so that no later header wakes a watcher.
    pub fn await_silence(&self, fd: Fd) {
        self.await_headers(fd, true);
    }

    fn await_headers(&self, fd: Fd, even_with_bytes: bool) -> bool {
        let mut more_can_come = true;
        loop {
            let (is_awaited, is_plain, waited) = self.with(Some(fd), |inner, stream| {
                let is_awaited = awaits_header(inner.session.next(stream), &inner.session.inbound, stream);
                let is_awaited = is_awaited || (even_with_bytes && inner.session.inbound.is_fast());
                (is_awaited && !stream.is_read_shut, inner.session.is_plain(), inner.care.since.elapsed())
            });
            match FAREWELL_LIMIT.checked_sub(waited) {
                Some(limit) if is_awaited && more_can_come => more_can_come = await_input(fd, limit),
                _ => return is_plain,
            }
        }
    }

    /// Gives the rest of the stream to a relay: the bytes that come first, and a way to read on.
    /// `start` returns once the relay's socket has taken the place of `fd`.
    pub fn bequeath(&self, fd: Fd, start: impl FnOnce(Vec<u8>, Unframer) -> Result<()>) -> Result<()> {
        let shared = self.inner.lock().share()?;
        // The relay's first turn comes after this one.
        self.with(Some(fd), |inner, _| {
            let (first, inbound, stock) = inner.session.take_leftover();
            start(first, Unframer { shared, stock })
                .map(|()| (inner.session.inbound, inner.has_relay) = (inbound, true))
        })?;
        // The parent of a vfork child keeps the socket itself.
        if process::owns_memory() {
            self.forget_input(fd);
        }
        Ok(())
    }

    /// `fd` is no longer the connection that had the link.
    pub fn forget_input(&self, fd: Fd) {
        let inner = &mut *self.inner.lock();
        (inner.session, inner.shared) = (Session::new(), None);
        inner.settle_shutdown(fd);
        if self.is_engaged() {
            let _ = inner.waker.watch(fd, None);
            self.announce();
        }
    }

    /// Comes before the kernel's shutdown. Returns whether the link goes on.
    pub fn shutdown(&self, fd: Fd, how: Shutdown) -> bool {
        self.with(Some(fd), |inner, stream| {
            inner.search.stop(Reason::Closing);
            inner.is_read_shut |= how != Shutdown::Write;
            inner.is_write_shut |= how != Shutdown::Read;
            if how != Shutdown::Read {
                inner.session.finish_sending(stream);
            }
            inner.session.is_promoted() && how != Shutdown::Both
        })
    }

    /// Stands in for the kernel's shutdown for reading, unless no header can come any more.
    pub fn defer_read_shutdown(&self, fd: Fd) -> bool {
        let inner = &mut *self.inner.lock();
        inner.owes_read_shutdown = !inner.session.is_plain() && !tcp::is_unused(fd);
        self.announce();
        inner.owes_read_shutdown
    }

    /// This process is about to close the socket. `sends_fin` if nobody can write to it any more.
    pub fn close(&self, fd: Fd, is_last: bool, sends_fin: bool) {
        let (had_link, has_relay) = self.with(Some(fd), |inner, stream| {
            inner.search.stop(Reason::Closing);
            self.is_on_rdma.store(false, Relaxed);
            (inner.session.close(stream).map(QueueLink::close).is_some(), inner.has_relay)
        });
        if !is_last || has_relay || !self.is_engaged() {
            return;
        }
        // A header that is unread at the close would turn the FIN into a reset.
        if !sends_fin && !had_link {
            self.await_farewell(fd);
        }
        self.with(Some(fd), |inner, stream| {
            if inner.unread(stream) != 0 {
                // For its own bytes the kernel does that, and it knows of every holder.
                if matches!(inner.session.next(stream), NextInput::Fast(_)) {
                    tcp::reset_on_close(fd);
                }
                return;
            }
            if inner.session.is_plain() || sockopt::socket_linger(fd) == Ok(Some(Duration::ZERO)) {
                return;
            }
            if sends_fin {
                let _ = net::shutdown(fd, net::Shutdown::Write);
            }
            if !inner.must_linger(stream) {
                return;
            }
            let keeper = rustix::io::fcntl_dupfd_cloexec(fd, 0).and_then(Uninherited::new);
            match keeper.ok().filter(|_| self.enrol(inner)) {
                Some(keeper) => (inner.care.keeper, inner.care.since) = (Some(keeper), clock::now()),
                None => inner.linger_detached(stream),
            }
        });
    }

    /// The last holder is about to close the socket by an exec, which may fail. Returns whether
    /// bytes are unread.
    pub fn prepare_exec(&self, fd: Fd) -> bool {
        !self.await_farewell(fd)
            && self.with(Some(fd), |inner, stream| {
                inner.linger_detached(stream);
                inner.unread(stream) != 0
            })
    }
}

impl State {
    /// For a program that has run out of descriptors. Returns whether one of ours has closed.
    pub fn give_up_link(&mut self) -> bool {
        let Some(promoted) = self.promoted.clone().filter(|promoted| promoted.wake_fd().is_some()) else {
            return false;
        };
        let fd = self.live(Fd(-1));
        let had_link = promoted.with(Some(fd), |inner, stream| {
            inner.search.stop(Reason::NoResources);
            inner.session.surrender(stream).map(QueueLink::release).is_some()
        });
        // For good, since an epoll set would take a new waker with the old number for the old one.
        self.pin(fd, Reason::NoResources);
        promoted.await_farewell(fd);
        self.disengage(fd);
        if !promoted.is_engaged() {
            promoted.inner.lock().waker.close();
        }
        had_link || !promoted.is_engaged()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use std::io::Write;
    use std::os::fd::AsRawFd;
    use std::os::unix::net::UnixStream;

    #[test]
    fn no_header_is_awaited_from_an_ended_stream_or_a_lost_descriptor() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(b"x").unwrap();
        assert!(await_input(Fd(ours.as_raw_fd()), FAREWELL_LIMIT));
        theirs.shutdown(Shutdown::Write).unwrap();
        assert!(!await_input(Fd(ours.as_raw_fd()), FAREWELL_LIMIT));
        assert!(!await_input(Fd(-1), FAREWELL_LIMIT));
    }
}
