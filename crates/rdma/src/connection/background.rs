//! What the service thread does for a connection: it times out the connect, sends keepalives, posts bytes that the
//! application has left unsent, and finishes the close.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use super::info::ConnectionInfo;
use super::keepalive::Keepalive;
use super::state::{Status, StreamState};
use crate::transport::{Batching, Transport};
use runtime::log::warn;
use sys::{Errno, Result, clock};

/// How long a closed connection waits for a peer that reads nothing before it gives up, like an orphaned TCP socket.
const LINGER: Duration = Duration::from_secs(60);
/// Replaces `LINGER` while the process is waiting to exit or exec.
pub const LINGER_AT_EXIT: Duration = Duration::from_secs(10);
/// How long a closed connection waits for an iWARP client's first message.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(1);

/// How the service thread watches over a backlog: bytes or messages that are accepted but not posted yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BacklogWatch {
    None,
    /// A call of the application's left a backlog. The service thread checks on a timer that such calls keep coming.
    Standby,
    /// The application stopped calling, so the service thread waits on the completion channel.
    Watching,
}

pub(super) struct Closing {
    reset: bool,
    undelivered: usize,
    last_progress: Instant,
}

/// When the service thread must call `serve` again, unless the connection requests that sooner.
pub enum NextService {
    Never,
    /// After a few milliseconds. The application is posting its own backlog, but may stop calling without notice.
    Standby,
    At(Instant),
    /// Never: the service thread must release the connection. A connect that is still under way fails with this error.
    Release(Errno),
}

/// All of a connection that its lock guards.
pub(super) struct LockedState {
    pub state: StreamState,
    pub backlog_watch: BacklogWatch,
    pub connect_deadline: Instant,
    pub keepalive: Option<Keepalive>,
    closing: Option<Closing>,
}

impl LockedState {
    pub fn new(connect_deadline: Instant, keepalive: Option<Keepalive>) -> Self {
        Self {
            state: StreamState::new(),
            backlog_watch: BacklogWatch::None,
            connect_deadline,
            keepalive,
            closing: None,
        }
    }

    pub fn is_closing(&self) -> bool {
        self.closing.is_some()
    }

    pub fn begin_closing(&mut self, reset: bool) {
        self.closing = Some(Closing { reset, undelivered: usize::MAX, last_progress: clock::now() });
        self.state.progress(Batching::Flush);
        self.advance_close();
    }

    pub fn keep_alive(&mut self) {
        self.keepalive.take_if(|keepalive| !keepalive.send_if_due(&mut self.state));
    }

    /// Does the background work that is due. `watch` makes the service thread call this again when the given descriptor
    /// turns readable.
    pub fn serve(
        &mut self,
        info: &ConnectionInfo,
        exiting: bool,
        watch: impl FnOnce(BorrowedFd) -> Result<()>,
    ) -> NextService {
        match self.state.status {
            Status::Connecting if self.is_closing() => NextService::Release(Errno::CONNABORTED),
            Status::Connecting if clock::now() < self.connect_deadline => NextService::At(self.connect_deadline),
            Status::Connecting => NextService::Release(Errno::TIMEDOUT),
            Status::Failed(error) => NextService::Release(error),
            // A link has no last words to deliver: its connection goes on, or ends, on TCP.
            Status::Connected if self.is_closing() && info.options.promotion_tag.is_some() => {
                NextService::Release(Errno::CONNABORTED)
            }
            Status::Connected if self.is_closing() => {
                self.finish_closing(info, if exiting { LINGER_AT_EXIT } else { LINGER }, watch)
            }
            Status::Connected => {
                self.keep_alive();
                match (self.take_over(watch), &self.keepalive) {
                    (NextService::Never, Some(keepalive)) => NextService::At(keepalive.due),
                    (next, _) => next,
                }
            }
        }
    }

    fn advance_close(&mut self) {
        if let (Some(transport), Some(closing)) = (&mut self.state.transport, &self.closing) {
            transport.close(closing.reset);
        }
    }

    fn watch(&mut self, watch: impl FnOnce(BorrowedFd) -> Result<()>) -> Result<()> {
        self.backlog_watch = BacklogWatch::Watching;
        self.state.transport.as_ref().and_then(Transport::channel).map_or(Ok(()), watch)
    }

    fn finish_closing(
        &mut self,
        info: &ConnectionInfo,
        linger: Duration,
        watch: impl FnOnce(BorrowedFd) -> Result<()>,
    ) -> NextService {
        self.state.arm();
        self.advance_close();
        let (Some(transport), Some(closing)) = (&mut self.state.transport, &mut self.closing) else {
            return NextService::Release(Errno::CONNABORTED);
        };
        if transport.is_finished() {
            return NextService::Release(Errno::CONNABORTED);
        }
        // Only delivery of our own bytes counts as progress. Otherwise a peer could keep a closed connection alive for
        // ever by sending.
        let (now, undelivered) = (clock::now(), transport.undelivered());
        if std::mem::replace(&mut closing.undelivered, undelivered) > undelivered {
            closing.last_progress = now;
        }
        let awaits_first_message = transport.awaits_first_message();
        let deadline = closing.last_progress + if awaits_first_message { SILENCE_LIMIT } else { linger };
        if now >= deadline && awaits_first_message {
            transport.speak_first();
            closing.last_progress = now;
            return self.finish_closing(info, linger, watch);
        }
        if now >= deadline {
            if !transport.awaits_only_teardown() {
                warn!("rdma: {} took nothing for {linger:?} after the close; giving up", info.peer);
            }
            return NextService::Release(Errno::TIMEDOUT);
        }
        if self.watch(watch).is_ok() { NextService::At(deadline) } else { NextService::Standby }
    }

    fn take_over(&mut self, watch: impl FnOnce(BorrowedFd) -> Result<()>) -> NextService {
        if self.state.has_backlog() {
            self.state.arm();
        }
        if !self.state.has_backlog() {
            self.backlog_watch = BacklogWatch::None;
            return NextService::Never;
        }
        // If `epoll_ctl` fails for lack of memory, poll the connection on a timer instead.
        if self.watch(watch).is_ok() { NextService::Never } else { NextService::Standby }
    }
}
