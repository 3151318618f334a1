//! Moves a stream's bytes: joins the protocol to a queue pair. One thread at a time uses it.

mod closing;
mod endpoint;
mod keepalive;
mod link;
mod memory;
mod placement;
mod queue_pair;
mod receipt;
mod send_queue;
mod window;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::os::fd::BorrowedFd;

pub use endpoint::Endpoint;
pub use queue_pair::QueuePair;
use receipt::Receipt;
pub use window::{FIRST_WINDOW, MOST_DOUBLINGS, Reserve, Window, send_ring_size};

use super::options::Sizes;
use super::protocol::{Buffer, Ending, Hello, IOMAP_ENTRY_SIZE, Message, Protocol};
use crate::verbs::{BATCH, Completion};
use runtime::log::debug;
use sys::buffer::{Sink, Source};

/// A write of up to this size is taken whole or not at all.
pub const SMALL_WRITE: usize = 4096;
/// Once this many bytes are waiting, they are posted without waiting for more to coalesce.
const FULL_MESSAGE: usize = 16 * 1024;
/// A large write is posted in pieces, so that the device sends one while we copy the next.
pub const COPY_PIECE: usize = 64 * 1024;

/// Whether `transmit` may hold small writes back, to join them with later ones in one message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Batching {
    Coalesce,
    Flush,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Running,
    /// Closing with a reset: no disconnect message is sent, and the queue pair ends once its requests have completed.
    /// `probed` says that the last, signalled request has been posted.
    Aborting {
        probed: bool,
    },
    Failed,
}

/// The last keepalive that was sent.
#[derive(Clone, Copy)]
struct SentKeepalive {
    /// The id of the work request that serves as the probe.
    id: u64,
    /// The id of the last request that had completed by then.
    last_completed: u64,
}

/// The application's mappings.
#[derive(Default)]
struct Mappings {
    /// By their index in the peer's table.
    exposed: BTreeMap<u32, Buffer>,
    /// Addresses and lengths of those that the peer may not write. Sends are copied, so they need no registration.
    unexposed: Vec<(u64, u32)>,
}

pub struct Transport {
    end: Endpoint,
    protocol: Protocol,
    phase: Phase,
    receipt: Receipt,
    /// The count of posted bytes at the last read of `confirm_delivery`.
    confirmed_up_to: u32,
    peer: Hello,
    /// After a failure, keep handling successful completions until the receives are flushed. A promotion's link needs
    /// this, because the peer relies on our having every note that our device has acknowledged.
    handles_late_completions: bool,
    awaits_flush: bool,
    /// The id of the request that carries the last note, until it has completed.
    last_note: Option<u64>,
    /// Likewise for `Keep`.
    last_keep: Option<u64>,
    /// Likewise for `Retire`. Until then the device may read the old ring's advertisements, which the new one's would replace.
    retire: Option<u64>,
    /// The doublings that we wanted when we last asked for a window.
    last_wanted: u8,
    /// A request has failed by itself, so the fabric or the peer's device is at fault.
    met_fault: bool,
    /// A completion event was requested and has not been taken from the channel. At most one is outstanding.
    awaits_event: bool,
    batch: Vec<Completion>,
    mappings: Mappings,
    keepalive: Option<SentKeepalive>,
    timed_out: bool,
}

impl Transport {
    pub fn new(end: Endpoint, peer: Hello, peer_answers_reads: bool) -> Self {
        let protocol = Protocol::new(&end.local, &peer, end.mode);
        Self {
            receipt: Receipt::new(end.mode, peer_answers_reads),
            confirmed_up_to: 0,
            end,
            protocol,
            phase: Phase::Running,
            peer,
            handles_late_completions: false,
            awaits_flush: false,
            last_note: None,
            last_keep: None,
            retire: None,
            last_wanted: 0,
            met_fault: false,
            awaits_event: false,
            batch: Vec::with_capacity(BATCH),
            mappings: Mappings::default(),
            keepalive: None,
            timed_out: false,
        }
    }

    pub fn sizes(&self) -> Sizes {
        self.end.sizes
    }

    pub fn protocol(&self) -> &Protocol {
        &self.protocol
    }

    pub fn has_failed(&self) -> bool {
        self.phase == Phase::Failed
    }

    pub fn channel(&self) -> Option<BorrowedFd<'_>> {
        self.end.queue_pair.as_ref().map(|queue_pair| queue_pair.channel())
    }

    pub fn unsent(&self) -> usize {
        self.end.sends.waiting()
    }

    /// Accepted bytes that are not known to have arrived.
    pub fn undelivered(&self) -> usize {
        self.end.sends.undelivered()
    }

    /// Whether something has yet to be posted.
    pub fn has_backlog(&self) -> bool {
        self.phase == Phase::Running
            && !self.protocol.is_disconnected()
            && (self.unsent() > 0 || self.protocol.owes_message())
    }

    pub fn awaits_first_message(&self) -> bool {
        self.end.awaits_first_message
    }

    /// Lets the accepting end send before it has received, against iWARP's rule but as upstream's servers do. Use it
    /// only when the client has stayed silent for long.
    pub fn speak_first(&mut self) {
        self.end.awaits_first_message = false;
    }

    /// Whether the queue pair can be destroyed without the peer missing anything.
    pub fn is_finished(&self) -> bool {
        let all_completed = self.end.sends.in_flight() == 0 && self.receipt != Receipt::ReadDue;
        match self.phase {
            _ if self.protocol.peer_ending() == Ending::Disconnected => true,
            Phase::Running => self.protocol.is_disconnected() && all_completed && self.receipt != Receipt::Teardown,
            Phase::Aborting { .. } => all_completed,
            Phase::Failed => true,
        }
    }

    /// Handles at least the completions that were queued at the call. Returns whether there were any.
    pub fn poll(&mut self) -> bool {
        let (mut handled, mut failure) = (0, None);
        // The loop is bounded, because a peer can send an endless stream of messages that cost no credit.
        while handled < self.end.max_completions()
            && let Some(queue_pair) = &mut self.end.queue_pair
        {
            self.batch.clear();
            if let Err(error) = queue_pair.poll(&mut self.batch) {
                self.handles_late_completions = false;
                self.fail(error);
            }
            handled += self.batch.len();
            if !self.batch.is_empty() && (!self.has_failed() || self.handles_late_completions) {
                failure = failure.or(self.handle_batch());
            }
            if self.batch.len() < BATCH {
                break;
            }
        }
        // Fail only after the loop: received data and the disconnect message may be queued behind a failed send.
        if let Some(reason) = failure {
            self.met_fault |= !self.has_failed();
            self.fail(reason);
        }
        handled > 0
    }

    /// Returns the reason of the first failed completion.
    fn handle_batch(&mut self) -> Option<&'static str> {
        let Self { end, protocol, batch, .. } = self;
        let handled =
            batch.iter().filter(|completion| completion.failure.is_none()).try_for_each(|completion| {
                match end.complete(completion)? {
                    Some((message, may_have_written)) => {
                        protocol.handle_message(message, may_have_written, &mut end.memory)?;
                        let Message::Iomap(index) = message else { return Ok(()) };
                        protocol.iomap.learn(index, end.iomap_entry(index))
                    }
                    None => Ok(()),
                }
            });
        for awaited in [&mut self.last_note, &mut self.last_keep, &mut self.retire] {
            awaited.take_if(|id| self.batch.iter().any(|done| done.id == *id && done.failure.is_none()));
        }
        self.handles_late_completions &= handled.is_ok() && !self.batch.iter().any(Endpoint::is_failed_receive);
        if let Err(violation) = handled {
            self.fail(violation);
        }
        let replaced = self.end.replace_receives();
        let failed = self.batch.iter().find(|completion| completion.failure.is_some());
        self.timed_out |= failed.is_some_and(|failed| self.keepalive.is_some_and(|sent| sent.id == failed.id));
        failed.and_then(|failed| failed.failure).or(replaced.err().map(|_| "cannot post a receive"))
    }

    /// Empties the channel and asks for an event. Poll afterwards: earlier completions cause none.
    pub fn arm(&mut self) {
        let Some(queue_pair) = &mut self.end.queue_pair else { return };
        if self.awaits_event && !queue_pair.take_event() {
            return;
        }
        let requested = queue_pair.request_event();
        self.awaits_event = requested.is_ok();
        if let Err(error) = requested {
            self.fail(error);
        }
    }

    /// Posts messages for as long as the credits, the peer's window and the send queue allow.
    pub fn transmit(&mut self, batching: Batching) {
        if self.retire.is_none() && self.protocol.switch_ring() {
            self.end.memory.switch_receive_ring();
        }
        while self.phase == Phase::Running && self.end.can_transmit() && !self.entry_lacks_room() {
            let hold = batching == Batching::Coalesce && self.should_coalesce();
            let ready = if hold { 0 } else { self.end.sends.next_piece().len() as u32 };
            let is_keep_unsent = self.protocol.notes.is_keep_unsent();
            let Some(transmit) = self.protocol.poll_transmit(self.unsent(), ready) else { return };
            if let Err(error) = self.end.transmit(transmit) {
                self.fail(error);
            }
            match transmit.message {
                Message::Note(_) => {
                    self.last_note = Some(self.end.sends.last_id());
                    self.last_keep = if is_keep_unsent { self.last_note } else { self.last_keep };
                }
                Message::Retire => self.retire = Some(self.end.sends.last_id()),
                _ => {}
            }
        }
        if self.phase == (Phase::Aborting { probed: false }) && self.end.can_transmit() {
            self.phase = Phase::Aborting { probed: true };
            if let Err(error) = self.end.probe() {
                self.fail(error);
            }
        }
    }

    /// Makes sure that a completion will come for all that has been posted.
    pub fn request_completion(&mut self) {
        if self.end.sends.has_unsignalled()
            && self.end.can_transmit()
            && let Err(error) = self.end.probe()
        {
            self.fail(error);
        }
    }

    /// Whether the next thing to send is an iomap entry, and the send ring has no room for it. Entries pass through
    /// that ring, after the bytes that were accepted before them.
    fn entry_lacks_room(&self) -> bool {
        self.protocol.iomap.owes_entry() && self.unsent() == 0 && self.end.sends.free_bytes() < 2 * IOMAP_ENTRY_SIZE
    }

    /// How many more bytes fit into the peer's window. Zero while an iomap entry is unsent, since later bytes must not
    /// overtake it.
    fn room(&self) -> usize {
        if self.protocol.iomap.owes_entry() { 0 } else { self.protocol.window().saturating_sub(self.unsent()) }
    }

    /// Whether to hold a small write back. That adds no latency while the send queue is busy, and it saves credits when
    /// few are left.
    fn should_coalesce(&self) -> bool {
        self.unsent() < FULL_MESSAGE && (self.end.sends.is_busy() || self.protocol.credits() < self.peer.credits / 8)
    }

    pub fn is_writable(&self) -> bool {
        self.room() >= self.least_room(self.small_write()) && self.end.sends.free_bytes() >= self.small_write()
    }

    /// The window that a small write needs. A link takes no byte beyond it, since its end cannot wait for a reader.
    fn least_room(&self, wanted: usize) -> usize {
        if self.protocol.is_link { wanted } else { 1 }
    }

    fn small_write(&self) -> usize {
        SMALL_WRITE.min(self.end.sizes.send_buffer as usize / 2)
    }

    /// How much of a write to take.
    ///
    /// Bytes beyond the peer's window leave only when its application reads, so they need the service thread,
    /// and an exit would have to wait for them. Only a small write, which must not be split, goes beyond it.
    fn allowance(&self, wanted: usize) -> usize {
        let (room, free) = (self.room(), self.end.sends.free_bytes());
        if wanted > self.small_write() {
            return wanted.min(free).min(room);
        }
        // TCP accepts a few KiB even if the peer's receive buffer is tiny, and programs rely on that.
        let fits_minimum_buffer =
            (self.peer.first_buffer.length as usize) < SMALL_WRITE && self.unsent() + wanted <= SMALL_WRITE;
        if wanted <= free
            && (room >= self.least_room(wanted) || (fits_minimum_buffer && !self.protocol.iomap.owes_entry()))
        {
            wanted
        } else {
            0
        }
    }

    /// It stops before a piece in which a page of `source` is missing.
    pub fn write(&mut self, source: &mut Source) -> usize {
        let (allowed, mut taken) = (self.allowance(source.remaining()), 0);
        while taken < allowed {
            let piece = self.end.sends.next_free((allowed - taken).min(COPY_PIECE));
            if !source.copy_all_to(self.end.memory.send_span(&piece)) {
                break;
            }
            taken += self.end.sends.append(piece.len()).len();
            self.transmit(Batching::Coalesce);
        }
        taken
    }

    pub fn read(&mut self, sink: &mut Sink, peek: bool) -> usize {
        let pieces = self.protocol.readable().map(|piece| self.end.memory.receive_span(&piece));
        let copied = sink.copy_all_from(pieces);
        if !peek {
            self.protocol.consume(copied);
            self.transmit(Batching::Coalesce);
        }
        copied
    }

    pub fn end(&mut self, ending: Ending) {
        self.protocol.end(ending);
        self.transmit(Batching::Flush);
    }

    #[cold]
    pub fn fail(&mut self, reason: impl Debug) {
        if std::mem::replace(&mut self.phase, Phase::Failed) != Phase::Failed
            && let Some(queue_pair) = &mut self.end.queue_pair
        {
            debug!("rdma: a queue pair stops: {reason:?}");
            self.awaits_flush = queue_pair.disconnect();
        }
    }
}
