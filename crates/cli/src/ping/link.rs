//! One end's queue pair and memory, and the one message of the protocol.

use crate::output::Context;
use rdma::verbs::reading::Readable;
use rdma::verbs::{Capacity, Extent, Id, Operation, QueuePair, ReceiveRequest, RegisteredBlock, Remote, SendRequest};
use rustix::event::{PollFd, PollFlags, poll};
use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;
use sys::Errno;
use sys::memory::{Mapping, Span};
use zerocopy::network_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// rping's only message. From the client it gives the address, key and length of a buffer. From the server it only
/// says that the client may continue.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Message {
    address: U64,
    key: U32,
    pub length: U32,
}

impl Message {
    fn remote(self) -> Remote {
        Remote { address: self.address.get(), key: self.key.get() }
    }
}

const MESSAGE: usize = size_of::<Message>();
/// The peer answers each message before the next, so few requests are ever under way.
const CAPACITY: Capacity = Capacity { sends: 16, receives: 2, inline: 0 };

// Offsets in the queue pair's registered block. A block must begin with a part that the peer may write, which ping
// does not use.
const UNUSED: Range<usize> = 0..MESSAGE;
const OUTBOX: Range<usize> = MESSAGE..2 * MESSAGE;
const INBOX: Range<usize> = 2 * MESSAGE..3 * MESSAGE;
const REPLY: usize = 3 * MESSAGE;

const RECEIVE: u64 = 0;
const READ: u64 = 1;
const OTHER: u64 = 2;

/// The three data buffers. `Source` and `Sink` are in a mapping that the peer may read and write. `Reply` and the
/// messages are in another, which it cannot reach.
#[derive(Clone, Copy, PartialEq)]
pub enum Buffer {
    Source,
    Sink,
    Reply,
}

pub enum Arrival {
    Message(Message),
    ReadDone,
    /// A request has failed, for this reason. A disconnect causes that too.
    Failure(&'static str),
}

pub struct Link {
    queue_pair: QueuePair,
    readable: Readable,
    own: Arc<Mapping>,
    exposed_memory: Arc<Mapping>,
    size: usize,
    arrivals: VecDeque<Arrival>,
}

/// Sleeps until one of `fds` is readable, and returns which are. `None` means that the deadline has come.
pub fn wait<const N: usize>(fds: [BorrowedFd; N], deadline: Option<Instant>) -> Result<Option<[bool; N]>, String> {
    let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let left = || deadline.and_then(|deadline| deadline.saturating_duration_since(Instant::now()).try_into().ok());
    let ready = rustix::io::retry_on_intr(|| poll(&mut fds, left().as_ref())).context("cannot wait")?;
    Ok((ready != 0).then(|| fds.map(|fd| !fd.revents().is_empty())))
}

impl Link {
    /// Each buffer has `size` bytes. The first receive is posted.
    pub fn new(id: &Arc<Id>, size: usize) -> Result<Self, String> {
        let register = || {
            let block = Arc::new(RegisteredBlock::new(id, Extent { length: REPLY + size, exposed: UNUSED.end })?);
            let (own, exposed_memory) = (block.memory.clone(), Arc::new(Mapping::private(2 * size)?));
            let queue_pair = QueuePair::new(id, &block, CAPACITY, None)?;
            let readable = Readable::new(&queue_pair, &exposed_memory)?;
            Ok(Self { queue_pair, readable, own, exposed_memory, size, arrivals: VecDeque::new() })
        };
        let mut link = register().map_err(|error| {
            let hint = if [Errno::NOMEM, Errno::PERM].contains(&error) { "; see `ulimit -l`" } else { "" };
            format!("cannot make a queue pair: {error}{hint}")
        })?;
        link.post_receive().map(|()| link)
    }

    fn range(&self, buffer: Buffer, len: usize) -> Range<usize> {
        let start = [0, self.size, REPLY][buffer as usize];
        start..start + len.min(self.size)
    }

    fn buffer(&self, buffer: Buffer) -> Option<Span<'_>> {
        let memory = if buffer == Buffer::Reply { &self.own } else { &self.exposed_memory };
        memory.span().part(self.range(buffer, 0).start, self.size)
    }

    fn mailbox(&self, range: Range<usize>) -> Option<Span<'_>> {
        self.own.span().part(range.start, range.len())
    }

    pub fn fill(&self, buffer: Buffer, bytes: &[u8]) {
        self.buffer(buffer).inspect(|span| span.write(bytes));
    }

    pub fn copy(&self, buffer: Buffer, bytes: &mut [u8]) {
        self.buffer(buffer).inspect(|span| span.read(bytes));
    }

    pub fn describe(&self, buffer: Buffer) -> Message {
        let address = self.buffer(buffer).map_or(0, |span| span.as_ptr().addr() as u64);
        Message { address: address.into(), key: self.readable.key().into(), length: (self.size as u32).into() }
    }

    fn post_receive(&mut self) -> Result<(), String> {
        let request = ReceiveRequest { id: RECEIVE, bytes: INBOX };
        self.queue_pair.post_receives(&[request]).context("cannot post a receive")
    }

    fn post(&mut self, operation: Operation, bytes: Range<usize>) -> Result<(), String> {
        let request = SendRequest { id: OTHER, operation, bytes, ring: None, inline: false, signalled: true };
        self.queue_pair.post_send(&request).context("cannot post a request")
    }

    /// Posts `message`. The peer must have answered the previous one, because both are sent from the same memory.
    pub fn send(&mut self, message: Message) -> Result<(), String> {
        self.mailbox(OUTBOX).inspect(|span| span.write(message.as_bytes()));
        self.post(Operation::Send, OUTBOX)
    }

    /// Fetches the described buffer into `Buffer::Sink`.
    pub fn read(&mut self, from: Message) -> Result<(), String> {
        let into = self.range(Buffer::Sink, from.length.get() as usize);
        self.readable.post_read(&mut self.queue_pair, READ, from.remote(), into).context("cannot post a read")
    }

    /// Puts the start of `Buffer::Reply` into the described buffer.
    pub fn write(&mut self, into: Message, len: usize) -> Result<(), String> {
        self.post(Operation::Write(into.remote()), self.range(Buffer::Reply, len))
    }

    fn collect(&mut self) -> Result<(), String> {
        let mut completions = Vec::new();
        loop {
            self.queue_pair.poll(&mut completions).context("cannot poll for completions")?;
            if completions.is_empty() {
                return Ok(());
            }
            for completion in completions.drain(..) {
                match (completion.failure, completion.id, completion.length as usize) {
                    (Some(reason), ..) => self.arrivals.push_back(Arrival::Failure(reason)),
                    (None, RECEIVE, MESSAGE) => {
                        let mut message = Message::default();
                        self.mailbox(INBOX).inspect(|span| span.read(message.as_mut_bytes()));
                        self.arrivals.push_back(Arrival::Message(message));
                        // Posting fails only if the connection has ended, which the caller learns from a failed
                        // completion or an event.
                        let _ = self.post_receive();
                    }
                    (None, RECEIVE, other) => {
                        return Err(format!("the peer sent {other} bytes, not rping's {MESSAGE}"));
                    }
                    (None, READ, _) => self.arrivals.push_back(Arrival::ReadDone),
                    _ => {}
                }
            }
        }
    }

    /// The next arrival, if any. After `None` the completion queue is armed, so the next one makes `channel`
    /// readable.
    pub fn next(&mut self) -> Result<Option<Arrival>, String> {
        self.collect()?;
        if self.arrivals.is_empty() {
            while self.queue_pair.take_event() {}
            self.queue_pair.request_event().context("cannot ask for an event")?;
            self.collect()?;
        }
        Ok(self.arrivals.pop_front())
    }

    pub fn channel(&self) -> BorrowedFd<'_> {
        self.queue_pair.channel()
    }

    pub fn disconnect(&mut self) {
        self.queue_pair.disconnect();
    }
}
