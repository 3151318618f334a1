//! A send or a receive that is under way, and a route's answer to one attempt at it.

use super::readiness::{INPUT, OUTPUT};
use libc::{MSG_PEEK, MSG_WAITALL, c_int};
use runtime::signal;
use runtime::spin::Spin;
use shared::reason::Reason;
use shm::{Nap, ReaderProgress, Snapshot};
use std::time::Duration;
use sys::Errno;
use sys::buffer::{Sink, Source};
use sys::clock::Ticks;

/// Also indexes a pair of counts, sent first.
#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Send,
    Receive,
}

impl Direction {
    /// The events that a call in this direction waits for.
    pub fn interest(self) -> u32 {
        if self == Self::Send { OUTPUT } else { INPUT }
    }
}

/// How one attempt has ended. An attempt never blocks, and may have moved bytes whatever its outcome.
#[derive(Clone, Copy)]
pub enum Step {
    /// Bytes have moved. The driver tries again if the call wants more.
    Moved,
    /// No more bytes will come for this call. If it has none, that is the end of the stream.
    Ended,
    /// The peer is awake and should act within microseconds. The driver spins on the probe, and tries again.
    Spin(Probe),
    /// The peer will wake a futex. The driver waits on it for this long at most, and tries again.
    Nap(Nap, Duration),
    /// A call that may block must sleep on the socket's `wake_fd` and the gate.
    WouldBlock,
    /// Earlier bytes wait for room in the kernel socket. A call that may block must sleep until that is writable.
    KernelFull,
    /// The kernel socket must serve the rest of the call. The route has made sure that its bytes are the next.
    UseKernel,
    Failed(Errno),
}

/// A state of shared memory. A spin ends when the memory differs from it.
#[derive(Clone, Copy)]
pub enum Probe {
    /// What the peer has written.
    Input(Snapshot),
    /// What the peer had read at this time.
    Room(ReaderProgress, Ticks),
}

/// What lasts from one attempt of a call to the next.
pub struct CallState {
    flags: c_int,
    blocks: bool,
    may_spin: bool,
    spin: Option<Spin>,
    has_spin_seen_change: bool,
    has_napped: bool,
}

impl CallState {
    #[inline(always)]
    fn new(flags: c_int) -> Self {
        Self { flags, blocks: false, may_spin: true, spin: None, has_spin_seen_change: false, has_napped: false }
    }

    /// The `MSG_*` flags.
    #[inline(always)]
    pub fn flags(&self) -> c_int {
        self.flags
    }

    #[inline(always)]
    pub fn blocks(&self) -> bool {
        self.blocks
    }

    /// The socket's mode is read once, at the start of the call, as the kernel does.
    #[inline(always)]
    pub fn set_blocks(&mut self, blocks: bool) {
        self.blocks = blocks;
    }

    /// If not, a route must answer neither `Step::Spin` nor `Step::Nap`.
    #[inline(always)]
    pub fn may_spin(&self) -> bool {
        self.may_spin
    }

    pub fn forbid_spin(&mut self) {
        self.may_spin = false;
    }

    /// The spin that a route has started for this call, with the time that it has used.
    #[inline(always)]
    pub fn spin(&self) -> Option<&Spin> {
        self.spin.as_ref()
    }

    #[inline(always)]
    pub fn start_spin(&mut self, spin: Spin) {
        (self.spin, self.has_spin_seen_change, self.has_napped) = (Some(spin), false, false);
    }

    /// Lends the spin to `watch`, which returns whether the probe has changed.
    #[inline(always)]
    pub fn run_spin(&mut self, watch: impl FnOnce(&mut Spin) -> bool) {
        self.has_spin_seen_change = self.spin.as_mut().is_some_and(watch);
    }

    pub fn note_nap(&mut self) {
        (self.has_napped, self.has_spin_seen_change) = (true, false);
    }

    /// Whether a nap has followed the spin.
    #[inline(always)]
    pub fn has_napped(&self) -> bool {
        self.has_napped
    }

    pub fn has_spin_seen_change(&self) -> bool {
        self.has_spin_seen_change
    }
}

/// Any receiving call on a stream.
pub struct Read<'a> {
    pub call: CallState,
    sink: Sink<'a>,
    /// Bytes that a peek has put into the sink without moving it on.
    peeked: usize,
    pub parts: Option<SplitCall>,
}

impl<'a> Read<'a> {
    /// The sink must have room for a byte.
    #[inline(always)]
    pub fn new(sink: Sink<'a>, flags: c_int) -> Self {
        Self { call: CallState::new(flags), sink, peeked: 0, parts: None }
    }

    #[inline(always)]
    pub fn sink(&mut self) -> &mut Sink<'a> {
        &mut self.sink
    }

    #[inline(always)]
    pub fn is_peek(&self) -> bool {
        self.call.flags & MSG_PEEK != 0
    }

    /// Whether the call waits until its buffers are full.
    #[inline(always)]
    pub fn wants_all(&self) -> bool {
        self.call.blocks && self.call.flags & MSG_WAITALL != 0
    }

    /// For a route that starts each attempt of a peek at the front of the sink again.
    pub fn set_peeked(&mut self, count: usize) {
        self.peeked = count;
    }

    #[inline(always)]
    pub fn done(&self) -> usize {
        self.sink.done() + self.peeked
    }

    #[inline(always)]
    pub fn is_complete(&self) -> bool {
        self.sink.remaining() == self.peeked || (self.done() != 0 && !self.wants_all())
    }
}

/// What a sending call has to send.
pub enum Payload<'a> {
    Bytes(Source<'a>),
    /// The program's arguments are bad, and the kernel would answer with this error.
    Invalid(Errno),
    /// Only the program's own call to the kernel can send it. A route that cannot let the kernel write beside it
    /// ends for `reason`, and a socket that has no TCP connection fails with `error`.
    KernelOnly {
        reason: Reason,
        error: Errno,
    },
}

/// Any sending call on a stream.
pub struct Write<'a> {
    pub call: CallState,
    payload: Payload<'a>,
    /// When the call began to wait for a reader that is behind.
    waiting_since: Option<Ticks>,
    pub parts: Option<SplitCall>,
}

/// A call that is served as several transfers, as `sendfile`, `sendmmsg` and `recvmmsg` are. A signal during one part also ends
/// the wait of a later one, and sends share one limit on waiting for the reader.
#[derive(Clone, Copy)]
pub struct SplitCall {
    began: Ticks,
    /// `signal::handlers_run` at the start.
    pub handlers_seen: u32,
    /// An earlier part is done.
    pub has_moved: bool,
}

impl SplitCall {
    pub fn begin() -> Self {
        Self { began: Ticks::now(), handlers_seen: signal::handlers_run(), has_moved: false }
    }

    pub fn has_met_signal(self) -> bool {
        self.handlers_seen != signal::handlers_run() || signal::is_any_deferred()
    }
}

impl<'a> Write<'a> {
    #[inline(always)]
    pub fn new(payload: Payload<'a>, flags: c_int, parts: Option<SplitCall>) -> Self {
        Self { call: CallState::new(flags), payload, waiting_since: parts.map(|parts| parts.began), parts }
    }

    #[inline(always)]
    pub fn payload(&mut self) -> &mut Payload<'a> {
        &mut self.payload
    }

    #[inline(always)]
    pub fn done(&self) -> usize {
        if let Payload::Bytes(source) = &self.payload { source.done() } else { 0 }
    }

    #[inline(always)]
    pub fn remaining(&self) -> usize {
        if let Payload::Bytes(source) = &self.payload { source.remaining() } else { 0 }
    }

    /// How many ticks the call has waited. The count starts at the first use, and again if `restarts`.
    pub fn waited(&mut self, now: Ticks, restarts: bool) -> u64 {
        let since = self.waiting_since.filter(|_| !restarts).unwrap_or(now);
        self.waiting_since = Some(since);
        now.since(since)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum KernelOp {
    Send,
    Receive,
    Peek,
}

/// A transfer on the kernel socket, from just before it starts until its bytes are counted.
#[derive(Clone, Copy)]
pub struct KernelCall {
    pub op: KernelOp,
    /// Set by a route that wants to know how long the call slept.
    pub began: Option<Ticks>,
    /// Stays `None` if the thread was cancelled, or a signal handler jumped out of the call.
    pub moved: Option<usize>,
}

/// Whether `sendfile` and `splice` should read their bytes into memory and send them like any others.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Copying {
    /// They would go to the kernel anyway.
    Needless,
    /// A fast path would take them, but the kernel may also write them itself.
    Faster,
    /// The kernel must not write to the socket.
    Required,
}

impl From<Errno> for Step {
    #[inline(always)]
    fn from(error: Errno) -> Self {
        if error == Errno::AGAIN { Self::WouldBlock } else { Self::Failed(error) }
    }
}
