//! The part of a lane that the program's threads share with the service thread: it makes recalls, and decides when one
//! is overdue.

use crate::routes::recall::{LONGEST_STANDSTILL, LONGEST_WAIT_FOR_OTHERS, lock_out_other_holders};
use crate::routes::service_thread::{LaneCall, LaneClient, TICK, may_main_thread_have_ended};
use libc::c_int;
use runtime::lock::AtomicLock;
use runtime::published;
use rustix::net::sockopt;
use shared::reason::Reason;
use shm::{KernelWriter, Positions, Recall, Segment};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::AcqRel;
use std::time::Duration;
use sys::memory::Span;
use sys::{Errno, Fd, kernel, tcp};

/// For how many ticks of the service thread a reader may stand still.
const TICKS_OF_STANDSTILL: u8 = (LONGEST_STANDSTILL.as_millis() / TICK.as_millis()) as u8;
/// A ring that carries fewer bytes in a tick needs only the first pages of its memory.
const TRICKLE: u32 = 8 * 1024;

/// What recalls have found since the socket last asked.
#[derive(Default)]
pub struct RecallNews {
    /// The bytes that have gone from the ring into the kernel.
    pub bytes: usize,
    /// One of the recalls was for a reader that stood still.
    pub was_timed: bool,
    /// Why the lane has been detached.
    pub demotion: Option<Reason>,
    /// The error that a `send` has taken from the socket.
    pub error: Option<Errno>,
    /// The peer had died with bytes unread, and its kernel has answered them with a reset.
    pub was_reset: bool,
}

struct RecallerState {
    /// The service thread's number for the socket.
    fd: Fd,
    news: RecallNews,
    /// The ring at the last tick, and for how many ticks its head has stood before unread bytes.
    last_seen: Option<Positions>,
    standstill: u8,
    /// The last recall has left a rest, which each tick tries to send.
    is_short: bool,
    /// The last recall was refused because the kernel has later bytes. The reader may yet put those back, and ask again.
    is_overtaken: bool,
    /// The program has no more use for the lane, so the next recall is the last.
    is_abandoned: bool,
}

pub struct Recaller {
    segment: Arc<Segment>,
    /// `SO_COOKIE`, which tells the socket from whatever takes its number after a close that we have not seen.
    cookie: Option<u64>,
    is_connector: bool,
    /// Keeps the recalls of this process apart. It comes after the socket's lock and the service thread's.
    state: AtomicLock<RecallerState>,
}

impl Recaller {
    pub fn new(segment: Arc<Segment>, fd: Fd, is_connector: bool) -> Self {
        let state = RecallerState {
            fd,
            news: RecallNews::default(),
            last_seen: None,
            standstill: 0,
            is_short: false,
            is_overtaken: false,
            is_abandoned: false,
        };
        Self { segment, cookie: sockopt::socket_cookie(fd).ok(), is_connector, state: AtomicLock::new(state) }
    }

    pub fn is_at(&self, fd: Fd) -> bool {
        self.cookie.is_some() && sockopt::socket_cookie(fd).ok() == self.cookie
    }

    /// Call it before the old number closes. A recall under way is finished first.
    pub fn renumber(&self, fd: Fd) {
        self.state.lock().fd = fd;
    }

    /// Leaves one last recall to the service thread, if the socket may be at its number there and is not for the caller.
    pub fn abandon_if_out_of_reach(&self) -> bool {
        let mut state = self.state.lock();
        state.is_abandoned = state.fd != Fd(-1) && !self.is_at(state.fd);
        state.is_abandoned
    }

    pub fn is_overtaken(&self) -> bool {
        self.state.lock().is_overtaken
    }

    pub fn take_news(&self) -> RecallNews {
        std::mem::take(&mut self.state.lock().news)
    }

    /// `numbers` are the caller's candidates for the socket's descriptor, and `flags` are those of the `send`.
    pub fn recall(&self, numbers: impl Iterator<Item = Fd>, flags: c_int) -> Recall {
        self.recall_locked(&mut self.state.lock(), numbers, flags, LONGEST_WAIT_FOR_OTHERS)
    }

    /// It waits for another holder's recall for as long as `patience`.
    fn recall_locked(
        &self,
        state: &mut RecallerState,
        numbers: impl Iterator<Item = Fd>,
        flags: c_int,
        patience: Duration,
    ) -> Recall {
        (state.is_short, state.is_overtaken) = (false, false);
        if !self.segment.has_unsent() {
            return Recall::Done;
        }
        let Some(fd) = numbers.chain([state.fd]).find(|&fd| self.is_at(fd)) else {
            self.detach(state, Reason::UnseenIo);
            return Recall::Refused;
        };
        if !lock_out_other_holders(fd, patience) {
            state.is_short = true;
            return Recall::Short;
        }
        let has_peer_died = tcp::has_received_fin(fd) && !self.segment.has_peer_finished();
        if has_peer_died {
            self.detach(state, Reason::Closing);
        }
        // A dead peer must get the bytes now, so that its reset comes before we look for it.
        let flags = if has_peer_died { 0 } else { flags };
        let outcome = self.segment.recall(&mut SendingSocket {
            fd,
            flags,
            is_connector: self.is_connector,
            has_peer_died,
            news: &mut state.news,
        });
        match outcome {
            Recall::Done | Recall::Short => state.news.was_reset |= has_peer_died && tcp::is_unused(fd),
            Recall::Refused => {
                state.is_overtaken =
                    !(has_peer_died || self.segment.is_unsent_kept() || tcp::has_sent_fin(fd) || tcp::is_unused(fd));
                self.detach(state, if tcp::is_established(fd) { Reason::UnseenIo } else { Reason::Closing })
            }
            Recall::Interleaved => {
                self.detach(state, Reason::CorruptRing);
                let _ = rustix::net::connect_unspec(fd);
            }
        }
        if self.segment.has_peer_put_back() {
            self.detach(state, Reason::UnseenIo);
        }
        let _ = kernel::set_process_lock(fd, false);
        state.is_short = outcome == Recall::Short;
        outcome
    }

    fn detach(&self, state: &mut RecallerState, reason: Reason) {
        state.news.demotion.get_or_insert(reason);
        self.segment.detach();
    }

    fn release_memory(&self) {
        if self.segment.is_spread() {
            self.segment.release_memory();
        }
    }

    /// Recalled bytes keep their pages until the reader has had them, so the ticks must go on until then.
    fn has_memory_to_release(&self) -> bool {
        self.segment.is_spread() && self.segment.is_attached() && !self.segment.has_unsent()
    }

    /// Counts a tick, and returns whether the reader has stood still for too long.
    fn has_stood_still(&self, state: &mut RecallerState, last_seen: Option<Positions>) -> bool {
        let has_advanced = last_seen.map(|it| it.head) != state.last_seen.map(|it| it.head);
        state.standstill = if self.segment.has_unsent() {
            if has_advanced { 1 } else { state.standstill.saturating_add(1) }
        } else {
            0
        };
        state.standstill >= TICKS_OF_STANDSTILL && !cfg!(feature = "no-timers")
    }
}

impl LaneClient for Recaller {
    fn on_watched(&self) {
        let mut state = self.state.lock();
        (state.last_seen, state.standstill) = (None, 0);
        self.segment.set_watched(true);
    }

    fn serve(&self, call: LaneCall) -> bool {
        let is_asked = self.futex().swap(0, AcqRel) != 0 || call == LaneCall::Stop || published::is_switched_off();
        if !is_asked && call == LaneCall::Wake {
            return true;
        }
        let state = &mut *self.state.lock();
        let last_seen = state.last_seen.replace(self.segment.outbound_positions());
        let is_due = is_asked || state.is_short || state.is_abandoned;
        let is_overdue = !is_due && self.has_stood_still(state, last_seen);
        let carried = state.last_seen.zip(last_seen).map(|(new, old)| new.tail.wrapping_sub(old.head));
        let may_shrink = self.segment.is_spread() && carried.is_some_and(|bytes| bytes < TRICKLE);
        let is_idle = !is_due && (last_seen == state.last_seen || may_shrink) && !self.segment.has_unsent();
        if !(is_due || is_overdue || is_idle) {
            return true;
        }
        // The writer adds nothing from here on, until it has asked to be watched again.
        self.segment.set_watched(false);
        if is_idle {
            self.release_memory();
            return self.segment.has_unsent() || (self.has_memory_to_release() && !may_main_thread_have_ended());
        }
        state.news.was_timed |= is_overdue;
        // All lanes wait behind this one, so it does not wait for another holder.
        let recall = |state: &mut _| self.recall_locked(state, std::iter::empty(), 0, Duration::ZERO);
        let is_last_try = call == LaneCall::Stop || state.is_abandoned;
        if recall(state) == Recall::Short && is_last_try && self.is_at(state.fd) {
            tcp::enlarge_send_buffer(state.fd);
            recall(state);
        }
        if is_last_try {
            self.release_memory();
            return false;
        }
        // A reader that never reads must not keep a process alive whose own threads have ended.
        state.is_short || ((state.is_overtaken || self.has_memory_to_release()) && !may_main_thread_have_ended())
    }

    fn futex(&self) -> &AtomicU32 {
        self.segment.incoming_request()
    }
}

struct SendingSocket<'a> {
    fd: Fd,
    flags: c_int,
    is_connector: bool,
    has_peer_died: bool,
    news: &'a mut RecallNews,
}

impl KernelWriter for SendingSocket<'_> {
    fn written(&mut self) -> Option<u64> {
        // The count is unsure only while an acknowledgement arrives, and just so many of those are outstanding.
        std::iter::repeat_with(|| tcp::bytes_written(self.fd, self.is_connector))
            .find(|count| *count != Err(Errno::AGAIN))?
            .ok()
    }

    fn send(&mut self, [first, second]: [Span; 2]) -> usize {
        let fd = self.fd;
        let mut send_after = |done: usize| {
            let rest = [first.split_at(done).1, second.split_at(done.saturating_sub(first.len())).1];
            let sent = kernel::send_spans_now(fd, rest, self.flags);
            // Linux reports a reset that follows a FIN as `EPIPE`, but on TCP a dead peer would have sent no FIN.
            if sent == Err(Errno::CONNRESET) || (sent == Err(Errno::PIPE) && self.has_peer_died) {
                self.news.error = Some(Errno::CONNRESET);
            }
            sent.unwrap_or(0)
        };
        let mut done = send_after(0);
        if done < first.len() + second.len() {
            // The program's sends have accepted these bytes already, so a limit on unsent bytes must not hold them up.
            done += tcp::without_unsent_limit(fd, || send_after(done));
        }
        self.news.bytes += done;
        if done != 0 {
            published::count_recall();
        }
        done
    }
}
