//! What the service thread does for a connection: it finishes what the application leaves behind.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::{Connection, Inner, Status};
use crate::transport::{Pace, Transport};
use runtime::log::warn;
use sys::{Errno, Result, clock};

/// How long a closed connection waits for a peer that takes nothing, as TCP's orphans do.
const LINGER: Duration = Duration::from_secs(60);
/// The same while the process waits to exit.
const LINGER_AT_EXIT: Duration = Duration::from_secs(10);
/// TCP has all the bytes of a promoted connection by then, so only a courtesy is at stake.
const LINGER_OF_A_LINK: Duration = Duration::from_millis(500);
/// How long a closed connection waits for an iWARP client's first message.
const SILENCE_LIMIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Care {
    None,
    /// There was a backlog. The service thread checks that the application is still working on it.
    Standby,
    /// The application stopped calling, so the service thread waits on the completion channel.
    Watching,
}

pub(super) struct Closing {
    reset: bool,
    undelivered: usize,
    last_progress: Instant,
}

/// When a connection needs its next visit, apart from those that it requests.
pub enum Next {
    Never,
    /// Shortly: its application is pumping it, and may stop without notice.
    Standby,
    At(Instant),
    /// It is over, with this error if it was still connecting.
    Release(Errno),
}

impl Inner {
    pub(super) fn has_backlog(&self) -> bool {
        self.state.transport.as_ref().is_some_and(Transport::has_backlog)
    }

    fn wind_up(&mut self) {
        if let (Some(transport), Some(closing)) = (&mut self.state.transport, &self.closing) {
            transport.close(closing.reset);
        }
    }

    fn watch(&mut self, watch: impl FnOnce(BorrowedFd) -> Result<()>) -> Result<()> {
        self.care = Care::Watching;
        self.state.transport.as_ref().and_then(Transport::channel).map_or(Ok(()), watch)
    }
}

impl Connection {
    /// Starts the close, which the service thread finishes. With `reset`, the peer gets ECONNRESET.
    pub fn close(&self, reset: bool) {
        let mut inner = self.inner.lock();
        if inner.closing.is_none() {
            inner.closing = Some(Closing { reset, undelivered: usize::MAX, last_progress: clock::now() });
            inner.state.pump(Pace::Flush);
            inner.wind_up();
            self.pumped.store(false, Ordering::Relaxed);
            drop(inner);
            self.service.request_visit(self.token);
        }
    }

    /// `watch` asks for a visit when a descriptor turns readable.
    pub fn visit(&self, exiting: bool, watch: impl FnOnce(BorrowedFd) -> Result<()>) -> Next {
        // Neither the lock nor the queue is touched while the application pumps.
        if self.pumped.swap(false, Ordering::Relaxed) {
            return Next::Standby;
        }
        self.update(|inner| match inner.state.status {
            Status::Connecting if inner.closing.is_some() => Next::Release(Errno::CONNABORTED),
            Status::Connecting if clock::now() < inner.connect_deadline => Next::At(inner.connect_deadline),
            Status::Connecting => Next::Release(Errno::TIMEDOUT),
            Status::Failed(error) => Next::Release(error),
            Status::Connected if inner.closing.is_some() && self.facts().options.tie.is_some() => {
                self.finish_closing(inner, LINGER_OF_A_LINK, watch)
            }
            Status::Connected if inner.closing.is_some() => {
                self.finish_closing(inner, if exiting { LINGER_AT_EXIT } else { LINGER }, watch)
            }
            Status::Connected => {
                inner.keep_alive();
                let next = take_over(inner, watch);
                inner.next_or_keepalive(next)
            }
        })
    }

    fn finish_closing(
        &self,
        inner: &mut Inner,
        linger: Duration,
        watch: impl FnOnce(BorrowedFd) -> Result<()>,
    ) -> Next {
        inner.state.arm();
        inner.wind_up();
        let (Some(transport), Some(closing)) = (&mut inner.state.transport, &mut inner.closing) else {
            return Next::Release(Errno::CONNABORTED);
        };
        if transport.is_finished() {
            return Next::Release(Errno::CONNABORTED);
        }
        // Only our own bytes count: a peer must not keep the connection alive by sending.
        let (now, undelivered) = (clock::now(), transport.undelivered());
        if std::mem::replace(&mut closing.undelivered, undelivered) > undelivered {
            closing.last_progress = now;
        }
        let is_muted = transport.awaits_first_message();
        let deadline = closing.last_progress + if is_muted { SILENCE_LIMIT } else { linger };
        if now >= deadline && is_muted {
            transport.speak_first();
            closing.last_progress = now;
            return self.finish_closing(inner, linger, watch);
        }
        if now >= deadline {
            if !transport.awaits_only_teardown() {
                warn!("rdma: {} took nothing for {linger:?} after the close; giving up", self.facts().peer);
            }
            return Next::Release(Errno::TIMEDOUT);
        }
        if inner.watch(watch).is_ok() { Next::At(deadline) } else { Next::Standby }
    }
}

fn take_over(inner: &mut Inner, watch: impl FnOnce(BorrowedFd) -> Result<()>) -> Next {
    if inner.has_backlog() {
        inner.state.arm();
    }
    if !inner.has_backlog() {
        inner.care = Care::None;
        return Next::Never;
    }
    // If the kernel has no memory for the watch, looking again is all that is left.
    if inner.watch(watch).is_ok() { Next::Never } else { Next::Standby }
}
