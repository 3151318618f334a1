//! Learns a connection's sequence numbers, and the addresses that its peer sees, from the frame of one of the program's sends.
//!
//! Such a *probe* leaves copies of the frame on the error queue, and a retransmission can leave another much later. So from the
//! first probe on, whatever would show that queue to the program empties it first.

use shm::rendezvous::SequenceNumbers;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};
use sys::buffer::Source;
use sys::tcp::{self, Addresses};
use sys::{Fd, Result, frame, kernel};

/// The client of a download writes only before its connection is busy, so a connection's first send is a probe too. A process
/// stops that after so many connections in a row that have not needed it.
const FIRST_SENDS: u8 = 64;
static FIRST_SENDS_LEFT: AtomicU8 = AtomicU8::new(FIRST_SENDS);
/// How many sends try to serve one request.
const TRIES: u8 = 16;

static HAS_ANY_PROBED: AtomicBool = AtomicBool::new(false);

pub fn has_any_probed() -> bool {
    HAS_ANY_PROBED.load(SeqCst)
}

#[derive(Clone, Copy)]
pub struct Sighting {
    pub numbers: SequenceNumbers,
    /// After this namespace's NAT. `local` is the source.
    pub addresses: Addresses,
    /// False if bytes arrived during the probe. `numbers.peer` is then right only if they came after the frame had left.
    pub is_exact: bool,
}

#[derive(Default)]
struct Findings {
    sighting: Option<Sighting>,
    /// Unlike a sighting it is never wrong, since a failed proof keeps a whole host off RDMA.
    client_number: Option<u32>,
}

/// What one connection has seen, and wants to see.
pub struct Probes {
    findings: Option<Box<Findings>>,
    /// The low bits of the count of sent bytes after the last probe.
    end: u32,
    tries_left: u8,
    is_requested: bool,
}

impl Probes {
    pub(super) const NEW: Self = Self { findings: None, end: 0, tries_left: 1, is_requested: false };

    pub fn sighting(&self) -> Option<Sighting> {
        self.findings.as_ref()?.sighting
    }

    /// The sequence number of the client's first byte.
    pub fn client_number(&self) -> Option<u32> {
        self.findings.as_ref()?.client_number
    }

    /// A server that never writes cannot probe, and learns the client's number in this way.
    pub fn take_saved_syn(&mut self, fd: Fd) {
        if let Some(syn) = frame::take_saved_syn(fd) {
            self.findings.get_or_insert_default().client_number = Some(syn.sequence.wrapping_add(1));
        }
    }

    pub fn stop(&mut self) {
        self.tries_left = 0;
    }

    /// Whether the peer has acknowledged every probe, so that no further copy can come.
    pub fn are_acknowledged(&self, fd: Fd, sent: u64) -> bool {
        tcp::unacknowledged(fd) <= (sent as u32).wrapping_sub(self.end) as usize
    }

    /// Makes the next sends probes.
    pub fn request(&mut self) {
        (self.tries_left, self.is_requested) = (TRIES, true);
    }

    /// Lets the process's next connections probe with their first send.
    pub fn note_need() {
        FIRST_SENDS_LEFT.store(FIRST_SENDS, Relaxed);
    }

    /// A connection has no NAT, folder or RDMA device. A few such end the probes of first sends.
    pub fn note_no_use() {
        let _ = FIRST_SENDS_LEFT.fetch_update(Relaxed, Relaxed, |left| Some(left.saturating_sub(FIRST_SENDS / 4)));
    }

    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.tries_left != 0 && (self.is_requested || FIRST_SENDS_LEFT.load(Relaxed) != 0)
    }

    /// Uses up a try, and returns whether it was requested.
    pub fn take_try(&mut self) -> bool {
        self.tries_left = self.tries_left.saturating_sub(1);
        if !self.is_requested {
            let _ = FIRST_SENDS_LEFT.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
        }
        self.is_requested
    }

    /// Sends the first segment of `source` as a probe. `None` if that would not leave at once, and nothing was sent.
    pub fn send(
        &mut self,
        fd: Fd,
        is_connector: bool,
        queue: &ErrorQueue,
        source: &mut Source,
    ) -> Option<Result<usize>> {
        tcp::without_nagle(fd, || self.send_at_once(fd, is_connector, queue, source))
    }

    fn send_at_once(
        &mut self,
        fd: Fd,
        is_connector: bool,
        queue: &ErrorQueue,
        source: &mut Source,
    ) -> Option<Result<usize>> {
        let segment_bytes = tcp::immediate_segment(fd)?;
        let written = tcp::bytes_written(fd, is_connector).ok()?;
        queue.claim(fd).then_some(())?;
        let arrived = tcp::bytes_arrived(fd).ok()?;
        // A full segment, because Nagle's algorithm would hold the rest back behind a short one.
        let sent = source.at_most(segment_bytes, |source| frame::send_and_copy(fd, source));
        self.end = (written + sent.unwrap_or(0) as u64) as u32;
        let is_quiet = tcp::bytes_arrived(fd) == Ok(arrived);
        if let Some(frame) = frame::drain(fd).flatten().filter(|frame| Ok(frame.payload_bytes) == sent) {
            let own = frame.sequence.wrapping_sub(written as u32);
            let numbers = SequenceNumbers { own, peer: frame.acknowledged.wrapping_sub(arrived as u32) };
            let is_exact = is_quiet || self.sighting().is_some_and(|earlier| earlier.numbers == numbers);
            let findings = self.findings.get_or_insert_default();
            findings.sighting = Some(Sighting { numbers, addresses: frame.addresses, is_exact });
            let client_number = if is_connector { Some(own) } else { is_quiet.then_some(numbers.peer) };
            findings.client_number = findings.client_number.or(client_number);
            self.tries_left = if is_exact { 0 } else { self.tries_left };
        }
        Some(sent)
    }
}

const UNUSED: u8 = 0;
const OURS: u8 = 1;
const PROGRAMS: u8 = 2;

/// Whose entries a socket's error queue has. It changes under the socket's lock, and waits read it without.
#[derive(Default)]
pub struct ErrorQueue(AtomicU8);

impl ErrorQueue {
    #[inline(always)]
    pub fn is_ours(&self) -> bool {
        self.0.load(SeqCst) == OURS
    }

    /// Returns whether the queue is empty and ours now.
    fn claim(&self, fd: Fd) -> bool {
        self.clear(fd);
        if self.0.load(SeqCst) == UNUSED && !has_error(fd) {
            HAS_ANY_PROBED.store(true, SeqCst);
            self.0.store(OURS, SeqCst);
        }
        self.is_ours()
    }

    /// For a socket on which another process may have made a probe.
    pub fn expect_late_copies(&self) {
        HAS_ANY_PROBED.store(true, SeqCst);
        let _ = self.0.compare_exchange(UNUSED, OURS, SeqCst, SeqCst);
    }

    /// Returns whether it has found an entry of ours.
    pub fn clear(&self, fd: Fd) -> bool {
        self.is_ours() && frame::drain(fd).is_some()
    }

    /// The program may get entries of its own from now on.
    pub fn leave_to_program(&self, fd: Fd) {
        self.clear(fd);
        self.0.store(PROGRAMS, SeqCst);
    }

    /// Whether the socket has `POLLERR` for another cause than a probe.
    pub fn has_true_error(&self, fd: Fd) -> bool {
        while has_error(fd) {
            if !self.clear(fd) {
                // A forked holder may have just emptied the queue.
                return has_error(fd);
            }
        }
        false
    }
}

fn has_error(fd: Fd) -> bool {
    kernel::events_now(fd, 0) & libc::POLLERR as u32 != 0
}
