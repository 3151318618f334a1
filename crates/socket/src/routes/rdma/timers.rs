//! What the service thread does for one promoted connection, and when.
//!
//! It polls the link at each tick. Sleeping on the completion channel would wake it for every message.

use super::tcp_channel::{ENDED, TcpChannel};
use crate::routes::recall::{LONGEST_STANDSTILL, LONGEST_WAIT_FOR_OTHERS, LONGEST_WITHOUT_KERNEL};
use rdma::promotion::{NextInput, QueueLink, Sending, Session, TcpInput};
use std::time::{Duration, Instant};
use sys::clock;

/// How soon a process answers a recall while its program is busy elsewhere.
const TICK: Duration = Duration::from_millis(20);
/// For an end that has asked its peer something.
const QUICK_TICK: Duration = Duration::from_millis(2);
/// For a connection that only needs to notice that it has gone idle.
const SLOW_TICK: Duration = Duration::from_secs(1);
/// A peer that leaves a question unanswered for this long is stopped or cut off, and we end the link.
pub const LONGEST_SILENCE: Duration = Duration::from_millis(250);
/// A peer finds a link broken at its next recall. So its `Back` header comes within this time.
const LONGEST_WAIT_FOR_HEADER: Duration = Duration::from_secs(2);
/// If this much is unread while our own writer is blocked, each end is probably waiting for the other to read.
const UNREAD_IN_A_DEADLOCK: u64 = 16 * 1024;

/// What a connection is waiting for, which decides when its next timeout comes.
#[derive(Clone, Copy)]
pub enum Awaiting {
    /// The connection manager for a link, or an idle link for its window to shrink.
    Link,
    /// The peer, for an answer.
    Answer,
    /// Nothing in particular: the link is in use.
    Traffic,
}

/// Measures for how long a value has stayed the same.
#[derive(Default)]
struct Stopwatch<T> {
    value: T,
    age: Duration,
}

impl<T: PartialEq> Stopwatch<T> {
    fn read(&self, value: &T) -> Duration {
        if self.value == *value { self.age } else { Duration::ZERO }
    }

    fn advance(&mut self, value: T, elapsed: Duration) -> Duration {
        self.age = if self.value == value { self.age + elapsed } else { Duration::ZERO };
        self.value = value;
        self.age
    }
}

pub struct Timers {
    /// When the earliest timeout that we have asked for is due, and how long its period is.
    due: Option<(Instant, Duration)>,
    /// When the link began or ended.
    phase_began: Instant,
    leaving_began: Instant,
    pub is_writer_blocked: bool,
    sending: Stopwatch<(Sending, (u64, u64))>,
    reading: Stopwatch<(bool, (u64, u64))>,
    /// Whether the kernel has input that waits behind the link's.
    kernel_input: Stopwatch<bool>,
}

fn reading_state(session: &Session<QueueLink>) -> (bool, (u64, u64)) {
    (session.inbound.is_open(), session.inbound.progress())
}

impl Timers {
    pub fn new() -> Self {
        let (now, (sending, reading, kernel_input)) = (clock::now(), Default::default());
        Self {
            due: None,
            phase_began: now,
            leaving_began: now,
            is_writer_blocked: false,
            sending,
            reading,
            kernel_input,
        }
    }

    /// Called when a link begins or ends.
    pub fn begin_phase(&mut self) {
        self.phase_began = clock::now();
    }

    pub fn time_in_phase(&self) -> Duration {
        clock::now() - self.phase_began
    }

    /// Whether the link has ended so recently that a header is still worth waiting for.
    pub fn is_header_due(&self) -> bool {
        self.time_in_phase() < LONGEST_WAIT_FOR_HEADER
    }

    pub fn begin_leaving(&mut self) {
        self.leaving_began = clock::now();
    }

    /// Whether the peer has had its time to answer since we began to leave.
    pub fn is_leaving_overdue(&self) -> bool {
        clock::now() - self.leaving_began >= LONGEST_SILENCE
    }

    /// Whether the receiving direction has anything left that a tick could do.
    #[inline]
    pub fn is_reading_unsettled(&self, session: &Session<QueueLink>) -> bool {
        let inbound = &session.inbound;
        inbound.needs_link()
            || inbound.may_meet_foreign_bytes()
            || (inbound.awaits_replay() && self.reading.read(&reading_state(session)) < LONGEST_SILENCE)
    }

    /// The delay of a new timer, if none that is set comes soon enough.
    #[inline]
    pub fn plan(&mut self, awaiting: Awaiting) -> Option<Duration> {
        let period = match awaiting {
            Awaiting::Link => SLOW_TICK,
            Awaiting::Answer => QUICK_TICK,
            Awaiting::Traffic => TICK,
        };
        self.due.is_none_or(|(_, planned)| period < planned).then(|| self.set(period))
    }

    /// All connections tick at the same moments, so that the thread wakes only once for them.
    #[cold]
    fn set(&mut self, period: Duration) -> Duration {
        static ORIGIN: once_cell::race::OnceBox<Instant> = once_cell::race::OnceBox::new();
        let now = clock::now();
        let phase = now.saturating_duration_since(*ORIGIN.get_or_init(|| Box::new(now))).as_nanos() % period.as_nanos();
        let delay = period - Duration::from_nanos(phase as u64);
        self.due = Some((now + delay, period));
        delay
    }

    pub fn cancel(&mut self) {
        self.due = None;
    }

    /// The time that this timeout stands for, or `None` for a timer that a later plan has replaced. Time in which this
    /// process did not run is left out, so that it is not held against the peer.
    pub fn take_timeout(&mut self, now: Instant) -> Option<Duration> {
        let (due, period) = self.due.take_if(|(due, _)| *due <= now)?;
        Some(period + (now - due).min(2 * TICK))
    }

    /// Does what is due after a tick of length `elapsed`.
    pub fn tick(&mut self, session: &mut Session<QueueLink>, tcp: &mut TcpChannel, elapsed: Duration) -> Verdict {
        session.answer_now();
        match self.check_reading(session, tcp, elapsed) {
            // A note that we sent now would be unacknowledged at the link's end, as if the link were cut.
            Verdict::PeerIsSilent => Verdict::PeerIsSilent,
            verdict => verdict.max(self.check_sending(session, tcp, elapsed)),
        }
    }

    fn check_sending(&mut self, session: &mut Session<QueueLink>, tcp: &mut TcpChannel, elapsed: Duration) -> Verdict {
        let age = self.sending.advance((session.sending(), session.sending_progress()), elapsed);
        match session.sending() {
            Sending::Offered if age >= LONGEST_WAIT_FOR_OTHERS => session.give_up_offer(),
            Sending::OnLink if age >= LONGEST_WITHOUT_KERNEL => session.recall(tcp, false),
            Sending::Recalling | Sending::Finishing if age >= LONGEST_SILENCE => return Verdict::PeerIsSilent,
            _ => return Verdict::Fine,
        }
        Verdict::WakeWaiters
    }

    fn check_reading(&mut self, session: &mut Session<QueueLink>, tcp: &mut TcpChannel, elapsed: Duration) -> Verdict {
        let standstill = self.reading.advance(reading_state(session), elapsed);
        let needs_link = session.inbound.needs_link();
        let events = if needs_link && !standstill.is_zero() { tcp.events(libc::POLLIN as u32 | ENDED) } else { 0 };
        let has_input = events != 0 && (tcp.unread() != 0 || tcp.has_ended());
        let waited = self.kernel_input.advance(has_input, elapsed);
        let is_broken = events & libc::POLLERR as u32 != 0;
        if has_input && (is_broken || waited >= LONGEST_SILENCE || session.inbound.is_header_next(tcp)) {
            return Verdict::PeerIsSilent;
        }
        // This also takes a header out of the way of a reader that bypasses our hooks.
        let next = session.next(tcp);
        let is_deadlock = self.is_writer_blocked && matches!(next, NextInput::Link(UNREAD_IN_A_DEADLOCK..));
        if has_input || standstill >= if is_deadlock { 2 * TICK } else { LONGEST_STANDSTILL } {
            session.request_recall();
        }
        let is_late = session.inbound.awaits_replay() && matches!(next, NextInput::Recalled(_) | NextInput::Wait);
        if is_late && standstill >= LONGEST_SILENCE && standstill - elapsed < LONGEST_SILENCE {
            session.inbound.stop_waiting_for_replay();
            return Verdict::WakeWaiters;
        }
        Verdict::Fine
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Fine,
    /// A send or a read that had to wait may now go on.
    WakeWaiters,
    /// The link must end.
    PeerIsSilent,
}
