//! Simulated verbs, as strict as an adapter. Misuse that hardware would punish is a panic.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

use crate::rdma::protocol::Mode;
use crate::rdma::transport::{Memory, QueuePair};
use crate::sys::Errno;
use crate::sys::memory::{Mapping, Span};
use crate::sys::verbs::{BATCH, Capacity, Completion, Loan, Operation, ReceiveRequest, Remote, SendRequest};

const FLUSHED: &str = "work request flushed";

/// Where a test can make something happen in the middle of a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Point {
    BeforeRequestEvent,
    AfterPostSend,
    Destroy,
}

pub type Hook = Box<dyn FnOnce() + Send>;

struct Posted {
    request: SendRequest,
    /// Only inline bytes are copied when posted. The rest is read from memory on delivery.
    inlined: Option<Vec<u8>>,
    number: u64,
}

pub struct Port {
    memory: Arc<Mapping>,
    exposed: usize,
    key: u32,
    capacity: Capacity,
    sends: VecDeque<Posted>,
    /// A queue entry is free only once a completion of it, or of a later one, has been polled.
    posted: u64,
    retired: u64,
    receives: VecDeque<ReceiveRequest>,
    completions: VecDeque<(Completion, Option<u64>)>,
    armed: bool,
    channel: Arc<OwnedFd>,
    failed: bool,
    pub paused: bool,
    pub destroyed: bool,
    pub hooks: Vec<(Point, Hook)>,
    pub messages: u64,
    pub polls: u64,
}

impl Port {
    fn local(&self, bytes: &Range<usize>) -> Span<'_> {
        assert!(bytes.is_empty() || bytes.start >= self.exposed, "a request uses memory that the peer can write");
        self.memory.span().part(bytes.start, bytes.len()).expect("a request uses unregistered memory")
    }

    fn read(&self, bytes: &Range<usize>) -> Vec<u8> {
        let mut copy = vec![0; bytes.len()];
        self.local(bytes).read(&mut copy);
        copy
    }

    fn write(&self, remote: Remote, bytes: &[u8]) -> Result<(), &'static str> {
        if !bytes.is_empty() {
            let exposed = self.memory.span().part(0, self.exposed).unwrap();
            let offset = (remote.address as usize).wrapping_sub(exposed.as_ptr().addr());
            exposed
                .part(offset, bytes.len())
                .filter(|_| remote.key == self.key)
                .ok_or("remote access error")?
                .write(bytes);
        }
        Ok(())
    }

    fn complete(&mut self, completion: Completion, send_number: Option<u64>) {
        self.completions.push_back((completion, send_number));
        assert!(
            self.completions.len() as u32 <= self.capacity.sends + self.capacity.receives,
            "completion queue overrun"
        );
        if std::mem::take(&mut self.armed) {
            rustix::io::write(&self.channel, &1u64.to_ne_bytes()).unwrap();
        }
    }

    fn complete_send(&mut self, failure: Option<&'static str>) {
        let Posted { request, number, .. } = self.sends.pop_front().unwrap();
        if request.signalled || failure.is_some() {
            self.complete(Completion { id: request.id, failure, length: 0, immediate: None }, Some(number));
        }
    }

    fn fail(&mut self) {
        self.failed = true;
        while !self.sends.is_empty() {
            self.complete_send(Some(FLUSHED));
        }
        while let Some(ReceiveRequest { id, .. }) = self.receives.pop_front() {
            self.complete(Completion { id, failure: Some(FLUSHED), length: 0, immediate: None }, None);
        }
    }

    /// Carries out a request of the peer's. `Ok(false)` is "receiver not ready".
    fn execute(&mut self, operation: Operation, bytes: &[u8], mode: Mode) -> Result<bool, &'static str> {
        let immediate = match operation {
            _ if self.failed => return Err("transport retry counter exceeded"),
            Operation::Write(remote) => return self.write(remote, bytes).map(|()| true),
            _ if self.receives.is_empty() && mode == Mode::Send => return Err("no receive, and iWARP does not retry"),
            _ if self.receives.is_empty() => return Ok(false),
            Operation::WriteWithImmediate(remote, word) => {
                assert_eq!(mode, Mode::Immediate, "iWARP has no immediate data");
                self.write(remote, bytes).map(|()| Some(word))?
            }
            Operation::Send if self.receives[0].bytes.len() < bytes.len() => return Err("remote invalid request"),
            Operation::Send => {
                self.local(&self.receives[0].bytes).write(bytes);
                None
            }
        };
        let id = self.receives.pop_front().unwrap().id;
        self.complete(Completion { id, failure: None, length: bytes.len() as u32, immediate }, None);
        Ok(true)
    }
}

/// Two ports and the cable between them.
pub struct Wire {
    pub mode: Mode,
    pub ports: Vec<Port>,
}

impl Wire {
    /// Delivers what `side` has posted, in order, as far as its peer is ready.
    pub fn deliver(&mut self, side: usize) {
        let Ok([from, to]) = self.ports.get_disjoint_mut([side, 1 - side]) else { return };
        while let Some(Posted { request, inlined, .. }) = from.sends.front().filter(|_| !from.paused && !from.failed) {
            let bytes = inlined.clone().unwrap_or_else(|| from.read(&request.bytes));
            match to.execute(request.operation, &bytes, self.mode) {
                Ok(true) => from.complete_send(None),
                Ok(false) => return,
                Err(failure) => {
                    from.complete_send(Some(failure));
                    from.fail();
                }
            }
        }
        if from.failed {
            from.fail();
        }
    }

    /// Makes `side` receive a request that no connection posted.
    pub fn inject(&mut self, side: usize, operation: Operation, bytes: &[u8]) {
        assert_eq!(self.ports[side].execute(operation, bytes, self.mode), Ok(true));
    }

    /// Makes the key that `side` gave out invalid.
    pub fn revoke_key(&mut self, side: usize) {
        self.ports[side].key += 100;
    }

    /// Stops `side` without a word to its peer.
    pub fn fail(&mut self, side: usize) {
        self.ports[side].fail();
    }
}

pub struct Simulated {
    wire: Arc<Mutex<Wire>>,
    side: usize,
    channel: Arc<OwnedFd>,
}

impl Simulated {
    pub fn plug_in(wire: &Arc<Mutex<Wire>>, memory: &Memory, capacity: Capacity) -> Result<Self, Errno> {
        let channel = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK | EventfdFlags::SEMAPHORE)?);
        let ports = &mut wire.lock().ports;
        let side = ports.len();
        ports.push(Port {
            memory: memory.mapping.clone(),
            exposed: memory.exposed,
            key: side as u32 + 1,
            capacity,
            sends: VecDeque::new(),
            posted: 0,
            retired: 0,
            receives: VecDeque::new(),
            completions: VecDeque::new(),
            armed: false,
            channel: channel.clone(),
            failed: false,
            paused: false,
            destroyed: false,
            hooks: Vec::new(),
            messages: 0,
            polls: 0,
        });
        Ok(Self { wire: wire.clone(), side, channel })
    }

    fn with_port<R>(&self, action: impl FnOnce(&mut Port) -> R) -> R {
        action(&mut self.wire.lock().ports[self.side])
    }

    fn reach(&self, point: Point) {
        let hooks: Vec<_> = self.with_port(|port| port.hooks.extract_if(.., |(at, _)| *at == point).collect());
        hooks.into_iter().for_each(|(_, hook)| hook());
    }
}

impl QueuePair for Simulated {
    fn remote_key(&self) -> u32 {
        self.with_port(|port| port.key)
    }

    fn max_inline(&self) -> u32 {
        self.with_port(|port| port.capacity.inline)
    }

    fn post_send(&mut self, request: &SendRequest) -> Result<(), Errno> {
        self.with_port(|port| {
            port.posted += 1;
            assert!(port.posted - port.retired <= port.capacity.sends.into(), "send queue overflow");
            assert!(!request.inline || request.bytes.len() <= port.capacity.inline as usize, "too long to inline");
            port.messages += u64::from(!matches!(request.operation, Operation::Write(_)));
            let inlined = request.inline.then(|| port.read(&request.bytes));
            port.sends.push_back(Posted { request: request.clone(), inlined, number: port.posted });
        });
        self.wire.lock().deliver(self.side);
        self.reach(Point::AfterPostSend);
        Ok(())
    }

    fn post_receives(&mut self, requests: &[ReceiveRequest]) -> Result<(), Errno> {
        self.with_port(|port| {
            port.receives.extend(requests.iter().cloned());
            assert!(port.receives.len() as u32 <= port.capacity.receives, "receive queue overflow");
            if port.failed {
                port.fail();
            }
        });
        self.wire.lock().deliver(1 - self.side);
        Ok(())
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<(), Errno> {
        self.with_port(|port| {
            port.polls += 1;
            for (completion, send_number) in port.completions.drain(..BATCH.min(port.completions.len())) {
                port.retired = send_number.unwrap_or(port.retired);
                completions.push(completion);
            }
        });
        Ok(())
    }

    fn take_event(&mut self) -> bool {
        rustix::io::read(&self.channel, &mut [0; 8]).is_ok()
    }

    fn request_event(&mut self) -> Result<(), Errno> {
        self.reach(Point::BeforeRequestEvent);
        self.with_port(|port| port.armed = true);
        Ok(())
    }

    fn channel(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    /// The program's own memory is registered only on real devices.
    fn expose(&mut self, _: Loan) -> Result<u32, Errno> {
        Err(Errno::NOTSUP)
    }

    fn withdraw(&mut self, _: u32) {}

    fn disconnect(&mut self) {
        self.wire.lock().fail(self.side);
    }
}

impl Drop for Simulated {
    fn drop(&mut self) {
        self.disconnect();
        self.reach(Point::Destroy);
        self.with_port(|port| port.destroyed = true);
    }
}
