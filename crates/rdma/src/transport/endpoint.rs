//! One end's queue pair and memory: turns messages into work requests, and completions into messages.

use std::ops::Range;
use std::sync::Arc;

use super::memory::StreamMemory;
use super::queue_pair::QueuePair;
use super::send_queue::SendQueue;
use crate::options::{SPARE_RECEIVES, Sizes};
use crate::protocol::{Buffer, Hello, IOMAP_ENTRY_SIZE, LocalOffer, Message, Mode, SendData, Transmit, Violation};
use crate::verbs::{Capacity, Completion, Extent, Operation, ReceiveRequest, Remote, SendRequest};
use sys::Errno;
use sys::memory::Mapping;

/// Set in the work request id of a receive. The other bits index the receive's message word in `StreamMemory`.
const RECEIVE: u64 = 1 << 63;

pub struct Endpoint {
    /// `None` once the device is released. The memory stays, for the bytes that are still unread.
    pub(super) queue_pair: Option<Box<dyn QueuePair>>,
    pub(super) memory: StreamMemory,
    pub(super) sends: SendQueue,
    pub(super) local: LocalOffer,
    pub(super) mode: Mode,
    pub(super) sizes: Sizes,
    pub(super) awaits_first_message: bool,
    used_receives: Vec<ReceiveRequest>,
}

impl Endpoint {
    /// Posts every receive, so the peer may send as soon as it has our hello.
    pub fn new<Q: QueuePair + 'static>(
        sizes: Sizes,
        mode: Mode,
        create: impl FnOnce(Extent, Capacity) -> Result<(Arc<Mapping>, Q), Errno>,
    ) -> Result<Self, Errno> {
        let receives = u32::from(sizes.credits) + SPARE_RECEIVES;
        let capacity = Capacity { sends: sizes.send_queue.into(), receives, inline: sizes.inline };
        let (memory, mut queue_pair) = StreamMemory::new(sizes, mode, |extent| create(extent, capacity))?;
        let Capacity { sends, receives, inline } = queue_pair.capacity();
        let sizes = Sizes { send_queue: sends as u16, credits: (receives - SPARE_RECEIVES) as u16, inline, ..sizes };
        let request = |index| ReceiveRequest { id: RECEIVE | index as u64, bytes: memory.receive_word(index) };
        queue_pair.post_receives(&(0..receives as usize).map(request).collect::<Vec<_>>())?;
        Ok(Self {
            local: memory.offer(sizes, queue_pair.remote_key()),
            sizes,
            queue_pair: Some(Box::new(queue_pair)),
            memory,
            sends: SendQueue::new(sizes),
            mode,
            awaits_first_message: false,
            used_receives: Vec::new(),
        })
    }

    /// Marks this as the accepting end. On iWARP it then sends nothing until the peer's first message has arrived,
    /// because a message right behind our reply would fail the peer's connect.
    pub fn accepting(self) -> Self {
        Self { awaits_first_message: self.mode == Mode::Send, ..self }
    }

    pub fn hello(&self) -> Hello {
        self.local.hello()
    }

    /// How many completions can be queued at once.
    pub(super) fn max_completions(&self) -> usize {
        usize::from(self.sizes.send_queue) + usize::from(self.sizes.credits) + SPARE_RECEIVES as usize
    }

    pub(super) fn is_failed_receive(completion: &Completion) -> bool {
        completion.failure.is_some() && completion.id & RECEIVE != 0
    }

    /// Takes a successful completion. For a receive, returns its message and whether bytes may have come with it.
    pub(super) fn complete(&mut self, completion: &Completion) -> Result<Option<(Message, bool)>, Violation> {
        if completion.id & RECEIVE == 0 {
            self.sends.complete(completion.id);
            return Ok(None);
        }
        let bytes = self.memory.receive_word((completion.id & !RECEIVE) as usize);
        let (word, may_have_written) = match (self.mode, completion.immediate) {
            (Mode::Immediate, Some(word)) => (word, completion.length > 0),
            (Mode::Send, None) if completion.length == 4 => {
                let mut word = [0; 4];
                self.memory.span(&bytes).read(&mut word);
                (word, true)
            }
            _ => return Err(Violation::MissingMessage),
        };
        self.awaits_first_message = false;
        self.used_receives.push(ReceiveRequest { id: completion.id, bytes });
        Ok(Some((self.mode.decode(word)?, may_have_written)))
    }

    pub(super) fn replace_receives(&mut self) -> Result<(), Errno> {
        if self.used_receives.is_empty() {
            return Ok(());
        }
        let posted = self.queue_pair.as_mut().ok_or(Errno::NODEV)?.post_receives(&self.used_receives);
        self.used_receives.clear();
        posted
    }

    /// Whether any message could be posted now.
    pub(super) fn can_transmit(&self) -> bool {
        self.sends.free_entries() >= 2 && !self.awaits_first_message
    }

    pub(super) fn transmit(&mut self, Transmit { message, payload }: Transmit) -> Result<(), Errno> {
        let (bytes, target, data) = match payload {
            SendData::None => (0..0, Buffer::default(), 0),
            SendData::Data { target } => {
                let ring = if self.memory.grown_send.is_some() { 0 } else { self.memory.send_ring };
                let (start, length) = (ring + self.sends.next_piece().start, target.length as usize);
                (start..start + length, target, length)
            }
            SendData::Advertisement { half, bytes, target } => {
                let place = self.memory.advertisement(half);
                self.memory.span(&place).write(&bytes);
                (place, target, 0)
            }
            SendData::IomapEntry { bytes, target, is_announced } => {
                let piece = self.sends.append_whole(bytes.len());
                let place = self.memory.send_ring + piece.start..self.memory.send_ring + piece.end;
                self.memory.span(&place).write(&bytes);
                if !is_announced {
                    return self.place(place, target);
                }
                (place, target, self.sends.waiting())
            }
        };
        let (remote, word) = (Remote { address: target.address, key: target.key }, self.mode.encode(message));
        // Something waits for the completion of these, so they must be signalled.
        let must_signal = matches!(message, Message::Disconnect | Message::Note(_) | Message::Retire);
        if self.mode == Mode::Immediate {
            return self.post(Operation::WriteWithImmediate(remote, word), bytes, data, must_signal);
        }
        if !bytes.is_empty() {
            self.post(Operation::Write(remote), bytes, data, false)?;
        }
        let place = self.memory.send_word(self.sends.next_entry());
        self.memory.span(&place).write(&word);
        self.post(Operation::Send, place, 0, must_signal)
    }

    /// Posts an RDMA Write of `bytes` to `target`, with no message. No other bytes may be waiting in the send ring.
    pub(super) fn place(&mut self, bytes: Range<usize>, target: Buffer) -> Result<(), Errno> {
        let remote = Remote { address: target.address, key: target.key };
        self.post(Operation::Write(remote), bytes, self.sends.waiting(), false)
    }

    /// A copy of an entry of our iomap table.
    pub(super) fn iomap_entry(&self, index: u32) -> [u8; IOMAP_ENTRY_SIZE] {
        let (start, mut bytes) = (self.local.table.iomap_offset(index) as usize, [0; IOMAP_ENTRY_SIZE]);
        self.memory.span(&(start..start + IOMAP_ENTRY_SIZE)).read(&mut bytes);
        bytes
    }

    /// Posts an empty, signalled RDMA Write, which the peer's program never sees. Its completion shows that all earlier
    /// requests have completed.
    pub(super) fn probe(&mut self) -> Result<(), Errno> {
        self.post(Operation::Write(Remote::default()), 0..0, 0, true)
    }

    /// Posts the largest packet that any path can have, into `target`. The peer ignores it, and gets nothing that we post
    /// later unless it has arrived. It is sent from the end of the send ring, which must be unused.
    pub(super) fn post_full_packet(&mut self, target: Buffer) -> Result<(), Errno> {
        const LARGEST_MTU: u32 = 4096;
        let end = self.memory.send_ring + self.sizes.send_buffer as usize;
        let bytes = end - LARGEST_MTU.min(target.length) as usize..end;
        let (remote, word) = (Remote { address: target.address, key: target.key }, self.mode.encode(Message::Ignored));
        self.post(Operation::WriteWithImmediate(remote, word), bytes, 0, false)
    }

    /// Like `probe`, but even on iWARP it completes only when the peer's device has answered.
    pub(super) fn read_nothing(&mut self) -> Result<(), Errno> {
        self.post(Operation::EmptyRead, 0..0, 0, true)
    }

    fn post(&mut self, operation: Operation, bytes: Range<usize>, data: usize, must_signal: bool) -> Result<(), Errno> {
        let (id, signalled) = self.sends.record(data, must_signal);
        let inline = (1..=self.sizes.inline as usize).contains(&bytes.len());
        let ring = self.memory.grown_send.as_ref().filter(|_| data != 0).map(|grown| grown.ring.id);
        let request = SendRequest { id, operation, bytes, ring, inline, signalled };
        self.queue_pair.as_mut().ok_or(Errno::NODEV)?.post_send(&request)
    }
}
