//! The routes of a connection, and the calls that each of them answers.
//!
//! | Calls | Job |
//! |---|---|
//! | `try_send`, `try_recv` | One attempt at a transfer. The `_at_once` pair is a short way for the commonest case. |
//! | `begin_kernel_call`, `end_kernel_call`, `judge_end_of_input` | Surround a transfer that the kernel serves. |
//! | `advance`, then `readiness` | Catch up with the peer, then say what is ready. Only `advance` changes anything. |
//! | `prepare_sleep`, `prepare_nap`, `wake_fd` | Make the next event wake a sleeper. |
//! | `on` | Everything else that happens to a socket. |
//! | `report` | For users. |
//!
//! The rest are questions with a one-line answer for each route. None of the calls blocks for longer than a stated
//! bound, and none changes the route: that is `Connection`'s job. No `match` here has a wildcard, so a new route does
//! not compile until it has answered every call.

use super::backoff::Backoff;
use super::change::Change;
use super::locating;
use super::peer_search::PeerSearch;
use super::pinned::Pinned;
use super::plain;
use super::rdma::RdmaPath;
use super::recall::is_every_call_checked;
use super::shm::ShmPath;
use crate::common::{Common, Context};
use crate::interface::{
    Copying, Event, Hearing, KernelCall, Path, Purpose, Read, Readiness, RouteReport, Step, WakeFd, Write,
};
use libc::{SO_ERROR, SOL_SOCKET, c_int};
use shared::reason::Reason;
use shm::Nap;
use std::any::Any;
use std::time::Duration;
use sys::buffer::{Sink, Source};
use sys::{Errno, Result};

// With a tag of its own, each `match` is one comparison or jump.
#[repr(u8)]
pub enum Route {
    /// On TCP, counting its calls until it is busy.
    Plain(Backoff),
    /// On TCP, waiting for a peer on this host to join the rendezvous.
    Rendezvous(Box<PeerSearch>),
    /// On shared memory.
    Shm(Box<ShmPath>),
    /// It has a lane, but another holder or an option keeps one of the ends off it. The ring may hold unread bytes.
    Paused(Box<ShmPath>),
    /// On TCP for good, once the rings' unread bytes have been read or recalled.
    DrainingRing(Box<ShmPath>, Reason),
    /// On TCP, trying to make an RDMA link to the peer.
    Dialling(Box<RdmaPath>),
    /// It has a link, or has had one so recently that its last recall is unfinished.
    Rdma(Box<RdmaPath>),
    /// On TCP for good, once the link's last recall has finished.
    DrainingLink(Box<RdmaPath>, Reason),
    /// On TCP for good.
    Pinned(Pinned),
}

/// The routes that hold nothing but counters and a rendezvous.
macro_rules! tcp_only {
    () => {
        Route::Plain(_) | Route::Rendezvous(_) | Route::Pinned(_)
    };
}

/// The routes that have a lane.
macro_rules! with_lane {
    ($path:pat) => {
        Route::Shm($path) | Route::Paused($path) | Route::DrainingRing($path, _)
    };
}

/// The routes whose stream may have its tail on a link, so that the kernel alone cannot serve a read.
macro_rules! engaged {
    ($path:pat) => {
        Route::Rdma($path) | Route::DrainingLink($path, _)
    };
}

impl Route {
    /// `None` means that nothing has moved, and that the call must take the general way.
    #[inline(always)]
    pub fn send_at_once(&mut self, common: &Common, source: Source) -> Option<usize> {
        let Self::Shm(path) = self else { return None };
        path.send_at_once(common, source)
    }

    /// Like `send_at_once`.
    #[inline(always)]
    pub fn receive_at_once(&mut self, common: &Common, sink: Sink, flags: c_int) -> Option<usize> {
        let Self::Shm(path) = self else { return None };
        path.receive_at_once(common, sink, flags)
    }

    /// Whether the route does nothing for a transfer but count it. A search can last long, since most peers lack the library.
    #[inline(always)]
    pub fn is_plain_tcp(&self) -> bool {
        match self {
            Self::Plain(_) | Self::Rendezvous(_) | Self::Dialling(_) => true,
            Self::Pinned(pinned) => !pinned.is_orphan(),
            with_lane!(_) | engaged!(_) => false,
        }
    }

    /// Whether a search for a lane or a link is under way.
    #[inline(always)]
    pub fn is_searching(&self) -> bool {
        matches!(self, Self::Rendezvous(_) | Self::Dialling(_))
    }

    #[inline(always)]
    pub(super) fn try_send(&mut self, cx: &mut Context, write: &mut Write) -> Step {
        match self {
            Self::Shm(path) => path.try_send(cx, write),
            Self::Rdma(path) => path.try_send(cx, write),
            Self::Paused(path) | Self::DrainingRing(path, _) => path.send_by_kernel(cx, write),
            Self::Pinned(pinned) => {
                pinned.prepare_send(cx.fd());
                Step::UseKernel
            }
            Self::Plain(_) | Self::Rendezvous(_) | Self::Dialling(_) if cx.kernel.probes().is_due() => {
                locating::send_probe(cx, write)
            }
            Self::Plain(_) | Self::Rendezvous(_) | Self::Dialling(_) | Self::DrainingLink(..) => Step::UseKernel,
        }
    }

    #[inline(always)]
    pub(super) fn try_recv(&mut self, cx: &mut Context, read: &mut Read) -> Step {
        match self {
            with_lane!(path) => path.try_recv(cx, read),
            engaged!(path) => path.try_recv(cx, read),
            tcp_only!() | Self::Dialling(_) => Step::UseKernel,
        }
    }

    #[inline(always)]
    pub fn begin_kernel_call(&mut self, cx: &mut Context, call: &mut KernelCall) {
        match self {
            with_lane!(path) => path.begin_kernel_call(cx, call),
            tcp_only!() | Self::Dialling(_) | engaged!(_) => {}
        }
    }

    #[inline(always)]
    pub(super) fn end_kernel_call(&mut self, cx: &mut Context, call: &KernelCall) {
        match self {
            with_lane!(path) => path.end_kernel_call(cx, call),
            tcp_only!() | Self::Dialling(_) | engaged!(_) => {}
        }
    }

    /// See `Kind::judge_end_of_input`.
    pub fn judge_end_of_input(&mut self, cx: &mut Context, last: Result<usize>) -> Option<Result<usize>> {
        match self {
            with_lane!(path) => path.judge_end_of_input(cx, last),
            tcp_only!() | Self::Dialling(_) | engaged!(_) => Some(last),
        }
    }

    /// Counts a call of the program's, and returns whether `step_promotion` is due.
    #[inline(always)]
    pub(super) fn count_call(&mut self, cx: &mut Context, bytes: usize) -> bool {
        match self {
            Self::Plain(backoff) => backoff.count_call(bytes),
            Self::Rendezvous(search) => search.count_call(bytes),
            Self::Dialling(path) | Self::Rdma(path) => path.count_call(bytes),
            // The call may have been the last thing that kept the ring closed.
            Self::Shm(path) => {
                path.open(cx);
                false
            }
            Self::Paused(_) | Self::DrainingRing(..) | Self::DrainingLink(..) | Self::Pinned(_) => false,
        }
    }

    /// Whether the socket's other holders allow `step_promotion`.
    pub(super) fn may_step(&self, common: &Common) -> bool {
        match self {
            Self::Plain(_) => common.holders.allow_new_lane(),
            // The lane that it ends with asks them again.
            Self::Rendezvous(_) => true,
            Self::Dialling(_) | Self::Rdma(_) => common.holders.allow_fast_path(),
            with_lane!(_) | Self::DrainingLink(..) | Self::Pinned(_) => false,
        }
    }

    /// Takes the next step towards a fast path.
    pub(super) fn step_promotion(&mut self, cx: &mut Context) -> Option<Change> {
        match self {
            Self::Plain(backoff) => plain::step(backoff, cx),
            Self::Rendezvous(search) => search.step(cx),
            Self::Dialling(path) => path.step(cx, false),
            Self::Rdma(path) => path.step(cx, true),
            with_lane!(_) | Self::DrainingLink(..) | Self::Pinned(_) => None,
        }
    }

    /// Catches up with the peer, and returns the change of route that this calls for.
    pub(super) fn refresh(&mut self, cx: &mut Context) -> Option<Change> {
        match self {
            Self::Shm(path) => (!path.refresh() && !path.try_resume(cx)).then_some(Change::Pause),
            Self::Paused(path) => match path.refresh() || path.try_resume(cx) {
                true => Some(Change::Resume),
                false => path.is_superseded(cx).then_some(Change::Renew),
            },
            Self::DrainingRing(path, _) => path.is_drained(cx).then_some(Change::Drained),
            engaged!(path) => path.try_disengage(cx).then_some(Change::Drained),
            tcp_only!() | Self::Dialling(_) => None,
        }
    }

    /// Whether `refresh` can be skipped, which is the usual case. It reads the peer's status on a lane.
    #[inline(always)]
    pub(super) fn is_steady(&mut self) -> bool {
        match self {
            Self::Shm(path) => path.refresh(),
            tcp_only!() | Self::Dialling(_) => true,
            Self::Paused(_) | Self::DrainingRing(..) | engaged!(_) => false,
        }
    }

    pub(super) fn lane(&mut self) -> Option<&mut ShmPath> {
        match self {
            with_lane!(path) => Some(path),
            tcp_only!() | Self::Dialling(_) | engaged!(_) => None,
        }
    }

    /// See `RdmaPath::is_orphaned`.
    pub(super) fn is_orphaned(&self) -> bool {
        match self {
            Self::Dialling(path) | engaged!(path) => path.is_orphaned(),
            // A lane lies in shared memory, so any child can follow it as a passive holder.
            tcp_only!() | with_lane!(_) => false,
        }
    }

    /// Whether another process may be using the fast path, which a `refresh` here would take away from it.
    pub(super) fn is_passive(&self) -> bool {
        match self {
            with_lane!(path) => path.is_passive(),
            tcp_only!() | Self::Dialling(_) | engaged!(_) => false,
        }
    }

    #[inline(always)]
    pub fn advance(&mut self, cx: &mut Context, interest: u32, purpose: Purpose) {
        match self {
            with_lane!(path) => path.advance(cx, interest, purpose),
            engaged!(path) => path.advance(cx, interest),
            tcp_only!() | Self::Dialling(_) => {}
        }
    }

    /// What the last `advance` has found.
    #[inline(always)]
    pub fn readiness(&self, common: &Common, interest: u32) -> Readiness {
        match self {
            with_lane!(path) => path.readiness(common, interest),
            engaged!(path) => path.readiness(),
            tcp_only!() | Self::Dialling(_) => Readiness::KERNEL_ONLY,
        }
    }

    /// See `Kind::prepare_nap`.
    pub fn prepare_nap(&mut self, cx: &mut Context) -> Option<(Nap, Duration)> {
        match self {
            Self::Shm(path) => path.prepare_lone_nap(cx),
            tcp_only!() | Self::Paused(_) | Self::DrainingRing(..) | Self::Dialling(_) | engaged!(_) => None,
        }
    }

    /// Makes the next event reach the kernel socket, `wake_fd` or the doorbell. The caller checks once more, and then sleeps.
    pub fn prepare_sleep(&mut self, cx: &mut Context, interest: u32, hearing: Hearing) {
        match self {
            with_lane!(path) => path.prepare_sleep(cx, interest, hearing),
            engaged!(path) => path.prepare_sleep(cx),
            tcp_only!() | Self::Dialling(_) => {}
        }
    }

    /// What a sleeper polls in place of a kernel socket that is replaced.
    pub fn wake_fd(&self, cx: &Context) -> Option<WakeFd> {
        match self {
            engaged!(path) => path.wake_fd(cx),
            tcp_only!() | with_lane!(_) | Self::Dialling(_) => None,
        }
    }

    /// A demotion that comes with the event has been carried out already.
    pub(super) fn on(&mut self, cx: &mut Context, event: Event) {
        match self {
            Self::Plain(_) | Self::Rendezvous(_) => plain::on(cx, event),
            with_lane!(path) => path.on(cx, event),
            Self::Dialling(path) => path.on(cx, event, false),
            engaged!(path) => path.on(cx, event, true),
            Self::Pinned(_) => {}
        }
    }

    pub fn report(&self, common: &Common) -> RouteReport {
        match self {
            Self::Plain(backoff) => common.report_waiting(backoff.reason()),
            Self::Rendezvous(search) => common.report_waiting(search.backoff().reason()),
            Self::Shm(path) if path.is_passive() => path.report(Path::Tcp(Reason::SharedAfterFork)),
            Self::Shm(path) => path.report(Path::Shm),
            Self::Paused(path) => path.report(common.report_waiting(Reason::PeerOnTcp).path),
            Self::DrainingRing(path, reason) => path.report(Path::Tcp(*reason)),
            Self::Dialling(path) | Self::Rdma(path) => {
                path.report(common.holders.is_shared().then_some(Reason::SharedAfterFork))
            }
            Self::DrainingLink(path, reason) => path.report(Some(*reason)),
            Self::Pinned(pinned) => pinned.report(),
        }
    }

    /// Why the connection will never be on a fast path again.
    pub fn pinned(&self) -> Option<Reason> {
        match self {
            Self::DrainingRing(_, reason) | Self::DrainingLink(_, reason) => Some(*reason),
            Self::Pinned(pinned) => Some(pinned.reason()),
            Self::Plain(_)
            | Self::Rendezvous(_)
            | Self::Shm(_)
            | Self::Paused(_)
            | Self::Dialling(_)
            | Self::Rdma(_) => None,
        }
    }

    /// Whether the library has nothing more to do for the connection, now or later.
    pub fn is_kernels_alone(&self) -> bool {
        match self {
            Self::Pinned(_) => true,
            Self::Plain(_) | Self::Rendezvous(_) | with_lane!(_) | Self::Dialling(_) | engaged!(_) => false,
        }
    }

    /// Whether `Event::Fork` would change nothing, and the socket has a share if it needs one.
    pub fn is_ready_for_fork(&self, common: &Common) -> bool {
        match self {
            Self::Pinned(_) => true,
            Self::Plain(_) | Self::Shm(_) => common.holders.can_pass_share_on(),
            Self::Rendezvous(_) | Self::Paused(_) | Self::DrainingRing(..) | Self::Dialling(_) | engaged!(_) => false,
        }
    }

    /// Whether `epoll_ctl` may tell the kernel of a change late, because events seldom pass through the kernel.
    pub fn allows_late_epoll_ctl(&self) -> bool {
        match self {
            // A module that binds past us may wait in the set, and would see the old registration.
            Self::Shm(_) => !is_every_call_checked(),
            tcp_only!() | Self::Paused(_) | Self::DrainingRing(..) | Self::Dialling(_) | engaged!(_) => false,
        }
    }

    pub fn copying(&self) -> Copying {
        match self {
            Self::Shm(path) if path.has_reader() => Copying::Faster,
            Self::Rdma(_) => Copying::Required,
            tcp_only!() | with_lane!(_) | Self::Dialling(_) | Self::DrainingLink(..) => Copying::Needless,
        }
    }

    /// What `FIONREAD` reports, given the kernel's answer.
    pub fn unread(&mut self, cx: &mut Context, in_kernel: usize) -> usize {
        match self {
            with_lane!(path) => path.unread(cx, in_kernel),
            engaged!(path) => path.unread(cx),
            tcp_only!() | Self::Dialling(_) => in_kernel,
        }
    }

    /// Whether the next unread byte is not the kernel's.
    pub fn has_bytes_first(&mut self, cx: &mut Context) -> bool {
        match self {
            with_lane!(path) => path.has_unread(),
            engaged!(path) => path.has_bytes_first(cx),
            tcp_only!() | Self::Dialling(_) => false,
        }
    }

    /// Returns whether the route has taken a `setsockopt` for itself, so that the kernel must not get it.
    pub fn intercept_option(&mut self, cx: &mut Context, level: c_int, name: c_int, value: c_int) -> bool {
        match self {
            with_lane!(path) => path.intercept_option(cx, level, name, value),
            tcp_only!() | Self::Dialling(_) | engaged!(_) => false,
        }
    }

    /// The value for a `getsockopt`, where the kernel's is not the program's.
    pub fn option(&mut self, cx: &mut Context, level: c_int, name: c_int) -> Option<c_int> {
        match self {
            with_lane!(path) => path.option(level, name),
            engaged!(path) if (level, name) == (SOL_SOCKET, SO_ERROR) => path.take_error(cx).map(Errno::raw_os_error),
            tcp_only!() | Self::Dialling(_) | engaged!(_) => None,
        }
    }

    /// Follows a shutdown of both directions. Returns whether the route will shut the kernel's reading side down itself, later.
    pub fn withhold_read_shutdown(&mut self, cx: &mut Context) -> bool {
        match self {
            engaged!(path) => path.withhold_read_shutdown(cx),
            tcp_only!() | with_lane!(_) | Self::Dialling(_) => false,
        }
    }

    /// False if the caller is a vfork child that has put another file at the context's descriptor, which our table
    /// cannot show. Only a route that would read or write there checks.
    pub fn is_at_descriptor(&self, cx: &Context) -> bool {
        match self {
            Self::Dialling(path) | engaged!(path) => path.is_at(cx.fd()),
            with_lane!(path) => path.is_at(cx.fd()),
            tcp_only!() => true,
        }
    }

    /// Follows `Event::HandOver`. Whether a reader of the kernel socket would miss bytes, or get foreign ones.
    pub fn has_stranded_bytes(&mut self, cx: &mut Context) -> bool {
        match self {
            with_lane!(path) => path.has_stranded_bytes(cx),
            engaged!(path) => path.has_stranded_bytes(cx),
            tcp_only!() | Self::Dialling(_) => false,
        }
    }

    /// See `Kind::has_bytes_of_dead_peer`.
    pub fn has_bytes_of_dead_peer(&mut self, cx: &mut Context) -> bool {
        match self {
            with_lane!(path) => path.has_bytes_of_dead_peer(cx),
            engaged!(path) => path.has_bytes_of_dead_peer(cx),
            tcp_only!() | Self::Dialling(_) => false,
        }
    }

    /// Puts another socket at the program's descriptors, which gives a reader the right stream. Fails unless that has ended.
    pub fn replace_socket(&mut self, cx: &mut Context) -> Result<()> {
        match self {
            with_lane!(path) => path.replace_socket(cx),
            engaged!(path) => path.replace_socket(cx),
            tcp_only!() | Self::Dialling(_) => Ok(()),
        }
    }

    /// Gives a way to take the lock that the route shares with a background thread, for the length of a fork.
    pub fn background_lock(&self) -> Option<impl FnOnce() -> Box<dyn Any> + use<>> {
        match self {
            Self::Dialling(path) | engaged!(path) => Some(path.background_lock()),
            tcp_only!() | with_lane!(_) => None,
        }
    }
}
