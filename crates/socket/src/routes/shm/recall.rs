//! The writer's side of a recall, as the socket sees it.

use super::ShmPath;
use crate::common::Context;
use crate::interface::{Direction, Step, Write};
use crate::routes::recall::{SPARSE_SENDS, in_ticks};
use crate::routes::service_thread;
use rustix::net::sockopt;
use shm::Recall;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use sys::clock::{MILLISECOND, Ticks};
use sys::{Errno, Fd, tcp};

/// Sparse sends start the service thread only if the process has so many lanes that they follow each other within this time,
/// this many times in a row.
const DENSE_SENDS: (u64, u32) = (MILLISECOND, 16);

fn is_process_sending_densely(now: Ticks) -> bool {
    static LAST_SEND: AtomicU64 = AtomicU64::new(0);
    static STREAK: AtomicU32 = AtomicU32::new(0);
    let is_close = now.since(LAST_SEND.swap(now.into(), Relaxed).into()) < DENSE_SENDS.0;
    let streak = if is_close { STREAK.load(Relaxed).saturating_add(1) } else { 0 };
    STREAK.store(streak, Relaxed);
    streak >= DENSE_SENDS.1
}

/// The numbers at which the socket may be. Only its cookie tells, because any may have been closed past our hooks.
pub fn candidates(cx: &Context) -> impl Iterator<Item = Fd> {
    std::iter::once(cx.fd()).chain(cx.descriptors.numbers().iter().copied())
}

impl ShmPath {
    /// Has the service thread watch the outbound ring, and returns whether it does. `gap` is the time since the last send.
    #[cold]
    pub(super) fn watch(&mut self, cx: &mut Context, now: Ticks, gap: u64) -> bool {
        self.follow_recalls(cx);
        if self.recall_pause.lasts(now) {
            return false;
        }
        self.read_capacity(cx);
        let may_start =
            gap < in_ticks(SPARSE_SENDS) || self.lane.segment().is_spread() || is_process_sending_densely(now);
        service_thread::watch_lane(self.recaller.clone(), may_start)
    }

    /// The reader has read all of the kernel's bytes while the ring is in use, and half of the send buffer is for its bookkeeping. So this
    /// much fits in a recall, and a small buffer bounds the bytes in flight as it does on TCP.
    pub(super) fn read_capacity(&mut self, cx: &Context) {
        self.lane.set_capacity(sockopt::socket_send_buffer_size(cx.fd()).unwrap_or(0) / 2);
    }

    /// Whether the outbound ring has bytes that must enter the kernel before any others.
    #[inline]
    pub(super) fn has_bytes_to_recall(&self) -> bool {
        let segment = self.lane.segment();
        (!self.was_recall_refused || (self.is_overtaken && segment.has_peer_put_back())) && segment.has_unsent()
    }

    /// The answer to a send that the ring does not take.
    #[inline]
    pub fn send_by_kernel(&mut self, cx: &mut Context, write: &Write) -> Step {
        // Recalled and new bytes then arrive together, and wake the reader once.
        let flags = if write.remaining() != 0 { libc::MSG_MORE } else { 0 };
        if !self.must_recall() || self.recall_now(cx, flags) { Step::UseKernel } else { Step::KernelFull }
    }

    #[inline]
    fn must_recall(&self) -> bool {
        self.has_bytes_to_recall() || (self.lane.is_attached() && self.lane.is_recalling())
    }

    /// Moves the unread bytes of the outbound ring into the kernel. Returns whether later bytes may follow them.
    #[inline]
    pub(super) fn recall(&mut self, cx: &mut Context) -> bool {
        !self.must_recall() || self.recall_now(cx, 0)
    }

    #[cold]
    fn recall_now(&mut self, cx: &mut Context, flags: libc::c_int) -> bool {
        let outcome = self.recaller.recall(candidates(cx), flags);
        self.follow_recalls(cx);
        self.was_recall_refused = matches!(outcome, Recall::Refused | Recall::Interleaved);
        self.is_overtaken = self.was_recall_refused && self.recaller.is_overtaken();
        if outcome == Recall::Done && self.lane.is_attached() {
            cx.recount(Direction::Send);
            self.lane.end_recall(cx.kernel.sent().bytes(), cx.may_be_writing());
        } else {
            self.announce_kernel_writes(cx);
        }
        outcome != Recall::Short
    }

    /// For the last recall before a close or a hand-over, after which nobody could send its rest.
    pub(super) fn recall_for_good(&mut self, cx: &mut Context) {
        if !self.recall(cx) && self.recaller.is_at(cx.fd()) {
            tcp::enlarge_send_buffer(cx.fd());
            self.recall(cx);
        }
    }

    /// Catches up with the recalls that this thread or the service thread has made.
    pub(super) fn follow_recalls(&mut self, cx: &mut Context) {
        let news = self.recaller.take_news();
        if news.bytes != 0 {
            cx.kernel.count_recalled(news.bytes);
            cx.publish_counts();
        }
        if news.was_timed {
            self.recall_pause.begin(Ticks::now());
        }
        // The kernel of a peer that dies with bytes unread sends a reset. This one saw none and has sent a FIN first,
        // after which Linux reports a reset as `EPIPE`.
        let is_reset = news.was_reset && sockopt::socket_error(cx.fd()) == Ok(Err(Errno::PIPE));
        if let Some(error) = news.error.or(is_reset.then_some(Errno::CONNRESET)) {
            cx.kernel.defer_error(error);
        }
        news.demotion.into_iter().for_each(|reason| cx.demote(reason));
    }

    /// If the peer has been killed with bytes of ours unread, this brings about the reset that TCP would have had.
    pub(super) fn notice_dead_peer(&mut self, cx: &mut Context) {
        if self.has_bytes_to_recall() && !self.lane.segment().has_peer_finished() && tcp::has_received_fin(cx.fd()) {
            self.recall(cx);
        }
    }
}
