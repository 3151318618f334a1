//! Simulated verbs. Misuse that would fail or corrupt data on a real adapter causes a panic.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

use super::cable::{Adapter, Cable, Timeline};
use crate::protocol::Mode;
use crate::transport::QueuePair;
use crate::verbs::{
    AddedRing, BATCH, Capacity, Completion, Extent, Operation, ReceiveRequest, Remote, SendRequest, UserBuffer,
};
use sys::Errno;
use sys::memory::{Mapping, Span};

pub const ACCEPTING_SIDE: usize = 1;
const FLUSHED: &str = "work request flushed";

/// A call that a test can make fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    PostSend,
    PostReceive,
    Poll,
    RequestEvent,
    /// Fails as on an adapter that has been removed, which flushes no work requests either.
    Disconnect,
}

/// A failed completion. Verbs define only its id and status, so the other fields imitate a valid message, to catch code
/// that reads them.
fn failed(id: u64, reason: &'static str) -> Completion {
    Completion { id, failure: Some(reason), length: 1, immediate: Some(1u32.to_be_bytes()) }
}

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
    /// A copy of the payload at the time of posting. A device may read a payload that is not inline until it has
    /// delivered it, so `deliver` checks that the original has not changed.
    bytes: Vec<u8>,
    number: u64,
    /// On a `Cable`: when its last bit reaches the peer, and when its acknowledgement comes back.
    arrives: Duration,
    is_acknowledged: Duration,
}

pub struct SimulatedPort {
    memory: Arc<Mapping>,
    exposed: usize,
    key: u32,
    capacity: Capacity,
    /// By key, with whether the peer may write them.
    rings: BTreeMap<u32, (Arc<Mapping>, bool)>,
    sends: VecDeque<Posted>,
    /// This many of the first `sends` have arrived, and wait for their acknowledgement.
    arrived: usize,
    timeline: Timeline,
    /// On iWARP: completed, but still with the local TCP, and lost if the queue pair stops.
    buffered: VecDeque<(Operation, Vec<u8>)>,
    /// `posted - retired` send queue entries are in use. An entry is free only once its completion, or a later one, has
    /// been polled.
    posted: u64,
    retired: u64,
    receives: VecDeque<ReceiveRequest>,
    completions: VecDeque<(Completion, Option<u64>)>,
    armed: bool,
    /// While this is `Some`, channel events are counted here and not delivered, as on a device whose event comes later
    /// than its completion.
    late_events: Option<u64>,
    pub broken: Option<Verb>,
    /// Simulates a flood: the peer sends this request again as soon as a receive is posted.
    pub flood: Option<Operation>,
    channel: Arc<OwnedFd>,
    failed: bool,
    /// On iWARP the accepting side may send only after it has received a message. A test can set this to allow it.
    pub may_speak: bool,
    pub paused: bool,
    pub destroyed: bool,
    pub hooks: Vec<(Point, Hook)>,
    pub messages: u64,
    pub polls: u64,
    pub channel_calls: u64,
}

impl SimulatedPort {
    fn local(&self, bytes: &Range<usize>) -> Span<'_> {
        assert!(bytes.is_empty() || bytes.start >= self.exposed, "a request uses memory that the peer can write");
        self.memory.span().part(bytes.start, bytes.len()).expect("a request uses unregistered memory")
    }

    fn read(&self, SendRequest { bytes, ring, .. }: &SendRequest) -> Vec<u8> {
        let mut copy = vec![0; bytes.len()];
        let in_ring = |id| self.rings.get(&id).and_then(|(memory, _)| memory.span().part(bytes.start, bytes.len()));
        ring.map_or_else(|| self.local(bytes), |id| in_ring(id).expect("a request uses a freed ring")).read(&mut copy);
        copy
    }

    fn write(&self, remote: Remote, bytes: &[u8]) -> Result<(), &'static str> {
        if !bytes.is_empty() {
            let (exposed, is_allowed) = match self.rings.get(&remote.key) {
                Some((memory, is_exposed)) => (memory.span(), *is_exposed),
                None => (self.memory.span().part(0, self.exposed).unwrap(), remote.key == self.key),
            };
            let offset = (remote.address as usize).wrapping_sub(exposed.as_ptr().addr());
            exposed.part(offset, bytes.len()).filter(|_| is_allowed).ok_or("remote access error")?.write(bytes);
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
            match &mut self.late_events {
                Some(count) => *count += 1,
                None => self.post_events(1),
            }
        }
    }

    fn post_events(&self, count: u64) {
        rustix::io::write(&self.channel, &count.to_ne_bytes()).unwrap();
    }

    pub fn delay_events(&mut self, delays: bool) {
        let late = std::mem::replace(&mut self.late_events, delays.then_some(0));
        self.post_events(late.unwrap_or(0));
    }

    fn complete_send(&mut self, failure: Option<&'static str>) {
        let Posted { request, number, .. } = self.sends.pop_front().unwrap();
        self.arrived = self.arrived.saturating_sub(1);
        let good = Completion { id: request.id, failure: None, length: u32::MAX, immediate: None };
        if request.signalled || failure.is_some() {
            self.complete(failure.map_or(good, |reason| failed(request.id, reason)), Some(number));
        }
    }

    fn fail(&mut self) {
        self.failed = true;
        self.buffered.clear();
        while !self.sends.is_empty() {
            self.complete_send(Some(FLUSHED));
        }
        while let Some(ReceiveRequest { id, .. }) = self.receives.pop_front() {
            self.complete(failed(id, FLUSHED), None);
        }
    }

    /// Carries out a request of the peer's. `Ok(false)` is "receiver not ready".
    fn execute(&mut self, operation: Operation, bytes: &[u8], mode: Mode) -> Result<bool, &'static str> {
        let immediate = match operation {
            _ if self.failed => return Err("transport retry counter exceeded"),
            Operation::EmptyRead => return Ok(true),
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
        self.may_speak = true;
        let id = self.receives.pop_front().unwrap().id;
        self.complete(Completion { id, failure: None, length: bytes.len() as u32, immediate }, None);
        Ok(true)
    }
}

/// Two ports and the cable between them.
pub struct Wire {
    pub mode: Mode,
    pub answers_reads: bool,
    pub ports: Vec<SimulatedPort>,
    pub adapter: Adapter,
    /// Without one, a request arrives within the call that posts it.
    pub cable: Option<Cable>,
    /// The virtual clock.
    pub now: Duration,
}

impl Wire {
    pub fn new(mode: Mode, answers_reads: bool) -> Self {
        Self { mode, answers_reads, ports: Vec::new(), adapter: Adapter::UNLIMITED, cable: None, now: Duration::ZERO }
    }

    pub fn advance(&mut self, time: Duration) {
        self.now += time;
        (0..2).for_each(|side| self.deliver(side));
    }

    /// Lets the requests of `side` arrive, and complete, whose time has come.
    fn deliver_in_time(&mut self, side: usize) {
        let Ok([from, to]) = self.ports.get_disjoint_mut([side, 1 - side]) else { return };
        while let Some(posted) = from.sends.get(from.arrived).filter(|posted| posted.arrives <= self.now) {
            match to.execute(posted.request.operation, &posted.bytes, self.mode) {
                Ok(true) => from.arrived += 1,
                Ok(false) => break,
                Err(_) => [&mut *from, &mut *to].into_iter().for_each(SimulatedPort::fail),
            }
        }
        while let Some(Posted { request, bytes, .. }) = from.sends.front().filter(|it| it.is_acknowledged <= self.now) {
            // After a lost acknowledgement the device reads the bytes again.
            assert!(request.inline || *bytes == from.read(request), "bytes changed while the device had them");
            match (from.arrived, from.sends[0].arrives) {
                (0, Duration::MAX) => from.complete_send(Some("transport retry counter exceeded")),
                (0, _) => return,
                _ => {
                    from.complete_send(None);
                    continue;
                }
            }
            from.fail();
        }
    }

    /// Delivers what `side` has posted, in order, as far as its peer is ready.
    pub fn deliver(&mut self, side: usize) {
        if self.cable.is_some() {
            return self.deliver_in_time(side);
        }
        let Ok([from, to]) = self.ports.get_disjoint_mut([side, 1 - side]) else { return };
        while let Some((operation, bytes)) = from.buffered.pop_front_if(|_| !from.paused) {
            if to.execute(operation, &bytes, self.mode).is_err() {
                from.fail();
                to.fail();
            }
        }
        while let Some(Posted { request, bytes, .. }) = from.sends.front().filter(|_| !from.failed) {
            assert!(request.inline || *bytes == from.read(request), "bytes changed while the device had them");
            let is_read = matches!(request.operation, Operation::EmptyRead);
            assert!(!is_read || (self.mode == Mode::Send && self.answers_reads), "no reads were agreed");
            if from.paused && (self.mode == Mode::Immediate || is_read) {
                return;
            }
            if from.paused {
                from.buffered.push_back((request.operation, bytes.clone()));
                from.complete_send(None);
                continue;
            }
            match to.execute(request.operation, bytes, self.mode) {
                Ok(true) => from.complete_send(None),
                Ok(false) => return,
                Err(failure) => {
                    from.complete_send(Some(failure));
                    from.fail();
                    // A request that the responder refuses fails its queue pair as well.
                    to.fail();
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

    /// Fails the queue pair of `side`, without a disconnect event at its peer.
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
    pub fn plug_in(wire: &Arc<Mutex<Wire>>, extent: Extent, capacity: Capacity) -> Result<(Arc<Mapping>, Self), Errno> {
        let memory = Arc::new(Mapping::private(extent.length)?);
        let channel = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK | EventfdFlags::SEMAPHORE)?);
        let Wire { ports, adapter, .. } = &mut *wire.lock();
        let capacity = capacity.or_smaller().find(|capacity| adapter.grants(capacity)).ok_or(Errno::NOMEM)?;
        let side = ports.len();
        ports.push(SimulatedPort {
            memory: memory.clone(),
            exposed: extent.exposed,
            key: side as u32 + 1,
            capacity,
            rings: BTreeMap::new(),
            sends: VecDeque::new(),
            arrived: 0,
            timeline: Timeline::default(),
            buffered: VecDeque::new(),
            posted: 0,
            retired: 0,
            receives: VecDeque::new(),
            completions: VecDeque::new(),
            armed: false,
            late_events: None,
            broken: None,
            flood: None,
            channel: channel.clone(),
            failed: false,
            may_speak: false,
            paused: false,
            destroyed: false,
            hooks: Vec::new(),
            messages: 0,
            polls: 0,
            channel_calls: 0,
        });
        Ok((memory, Self { wire: wire.clone(), side, channel }))
    }

    fn with_port<R>(&self, action: impl FnOnce(&mut SimulatedPort) -> R) -> R {
        action(&mut self.wire.lock().ports[self.side])
    }

    fn enter(&self, verb: Verb) -> Result<(), Errno> {
        if self.with_port(|port| port.broken == Some(verb)) { Err(Errno::IO) } else { Ok(()) }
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

    fn capacity(&self) -> Capacity {
        self.with_port(|port| port.capacity)
    }

    fn add_ring(&mut self, size: usize, is_exposed: bool) -> Result<AddedRing, Errno> {
        static NEXT_KEY: AtomicU32 = AtomicU32::new(1000);
        let (memory, key) = (Arc::new(Mapping::private(size)?), NEXT_KEY.fetch_add(1, Ordering::Relaxed));
        self.with_port(|port| port.rings.insert(key, (memory.clone(), is_exposed)));
        Ok(AddedRing { id: key, key, memory })
    }

    fn remove_ring(&mut self, id: u32) {
        self.with_port(|port| port.rings.remove(&id)).expect("no such ring");
    }

    fn post_send(&mut self, request: &SendRequest) -> Result<(), Errno> {
        self.enter(Verb::PostSend)?;
        let (mode, cable, now) = Some(self.wire.lock()).map(|wire| (wire.mode, wire.cable, wire.now)).unwrap();
        let speaks_second = self.side == ACCEPTING_SIDE && mode == Mode::Send;
        self.with_port(|port| {
            assert!(port.may_speak || !speaks_second, "on iWARP the connecting end speaks first");
            port.posted += 1;
            assert!(port.posted - port.retired <= port.capacity.sends.into(), "send queue overflow");
            assert!(!request.inline || request.bytes.len() <= port.capacity.inline as usize, "too long to inline");
            port.messages += u64::from(!matches!(request.operation, Operation::Write(_) | Operation::EmptyRead));
            let (bytes, number) = (port.read(request), port.posted);
            let (arrives, is_acknowledged) = cable.map_or((now, now), |it| port.timeline.send(&it, now, bytes.len()));
            port.sends.push_back(Posted { request: request.clone(), bytes, number, arrives, is_acknowledged });
        });
        self.wire.lock().deliver(self.side);
        self.reach(Point::AfterPostSend);
        Ok(())
    }

    fn post_receives(&mut self, requests: &[ReceiveRequest]) -> Result<(), Errno> {
        self.enter(Verb::PostReceive)?;
        self.with_port(|port| {
            port.receives.extend(requests.iter().cloned());
            assert!(port.receives.len() as u32 <= port.capacity.receives, "receive queue overflow");
            if port.failed {
                port.fail();
            }
            while port.flood.is_some_and(|flood| port.execute(flood, &[], Mode::Immediate) == Ok(true)) {}
        });
        self.wire.lock().deliver(1 - self.side);
        Ok(())
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<(), Errno> {
        self.enter(Verb::Poll)?;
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
        self.with_port(|port| port.channel_calls += 1);
        rustix::io::read(&self.channel, &mut [0; 8]).is_ok()
    }

    fn request_event(&mut self) -> Result<(), Errno> {
        self.enter(Verb::RequestEvent)?;
        self.reach(Point::BeforeRequestEvent);
        self.with_port(|port| (port.armed, port.channel_calls) = (true, port.channel_calls + 1));
        Ok(())
    }

    fn channel(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    /// Not simulated: `riomap` is tested on real devices only.
    fn expose(&mut self, _: UserBuffer) -> Result<u32, Errno> {
        Err(Errno::NOTSUP)
    }

    fn withdraw(&mut self, _: u32) {}

    fn disconnect(&mut self) -> bool {
        self.enter(Verb::Disconnect).map(|()| self.wire.lock().fail(self.side)).is_ok()
    }
}

impl Drop for Simulated {
    fn drop(&mut self) {
        self.disconnect();
        self.reach(Point::Destroy);
        self.with_port(|port| port.destroyed = true);
    }
}
