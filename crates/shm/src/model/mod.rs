//! The lane under loom: two shipped [`Lane`]s, used as the socket layer uses them, and a modelled socket.
//!
//! Every byte must arrive once and in order, and no reader may sleep through bytes in the ring.

mod futexes;
mod introduction;
mod recall;
mod waking;

pub use futexes::Futexes;

use super::{KernelStatus, KernelWriter, Lane, Recall, Segment};
use loom::sync::{Condvar, Mutex};
use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::sync::Arc;
use sys::buffer::{Sink, Source};
use sys::memory::Span;

/// Together they are more than the ring holds in a model build.
const MESSAGES: [&[u8]; 3] = [b"a", b"bc", b"def"];
const STREAM: &[u8] = b"abcdef";

#[derive(Default)]
struct Queue {
    /// All that was ever written, and how much of it has been read.
    bytes: Vec<u8>,
    read: usize,
    has_ended: bool,
}

#[derive(Default)]
struct Kernel {
    queue: Mutex<Queue>,
    changed: Condvar,
}

impl Kernel {
    fn change(&self, change: impl FnOnce(&mut Queue)) {
        change(&mut self.queue.lock().unwrap());
        self.changed.notify_all();
    }

    fn is_readable(&self) -> bool {
        let queue = self.queue.lock().unwrap();
        queue.read < queue.bytes.len() || queue.has_ended
    }

    fn sleep_until_readable(&self) {
        let mut queue = self.queue.lock().unwrap();
        while queue.read == queue.bytes.len() && !queue.has_ended {
            queue = self.changed.wait(queue).unwrap();
        }
    }

    fn contents(&self) -> Vec<u8> {
        self.queue.lock().unwrap().bytes.clone()
    }
}

/// Where in a recall its process is killed.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Death {
    Never,
    BeforeTheClaim,
    /// Inside the `send`, when the kernel has taken this many bytes.
    InSend(usize),
}

struct Socket<'a> {
    kernel: &'a Kernel,
    /// How many bytes the kernel takes in one call.
    room: usize,
    death: Death,
}

impl KernelWriter for Socket<'_> {
    fn written(&mut self) -> Option<u64> {
        if self.death == Death::BeforeTheClaim {
            resume_unwind(Box::new(()));
        }
        Some(self.kernel.contents().len() as u64)
    }

    fn send(&mut self, parts: [Span; 2]) -> usize {
        let mut bytes = vec![0; parts[0].len() + parts[1].len()];
        parts[0].read(&mut bytes);
        parts[1].read(&mut bytes[parts[0].len()..]);
        bytes.truncate(if let Death::InSend(count) = self.death { count } else { self.room });
        self.kernel.change(|queue| queue.bytes.extend(&bytes));
        if self.death != Death::Never {
            resume_unwind(Box::new(()));
        }
        bytes.len()
    }
}

/// What any thread or process on the writer's side can do.
#[derive(Clone)]
struct Recaller {
    segment: Arc<Segment>,
    kernel: Rc<Kernel>,
    lock: Rc<Mutex<()>>,
}

impl Recaller {
    /// `None` if the process has died in it.
    fn recall(&self, room: usize, death: Death) -> Option<Recall> {
        let _lock = self.lock.lock().unwrap();
        catch_unwind(AssertUnwindSafe(|| self.segment.recall(&mut Socket { kernel: &self.kernel, room, death }))).ok()
    }

    fn recall_all(&self) {
        assert_eq!(self.recall(usize::MAX, Death::Never), Some(Recall::Done));
    }
}

struct Sender {
    lane: Lane,
    recaller: Recaller,
    /// For each message, whether the ring took it.
    routes: Vec<bool>,
}

impl Sender {
    fn recall(&mut self) {
        if self.lane.segment().has_unsent() || self.lane.is_recalling() {
            self.recaller.recall_all();
            self.lane.end_recall(self.recaller.kernel.contents().len() as u64, false);
        }
    }

    fn send(&mut self, message: &[u8]) {
        if self.lane.is_recalling() {
            self.recall();
        }
        let is_in_ring = self.lane.write(&mut Source::from_slice(message)).is_ok();
        self.routes.push(is_in_ring);
        if !is_in_ring {
            self.recall();
            let sent = self.lane.kernel_sent();
            self.lane.announce_kernel(sent, true);
            self.recaller.kernel.change(|queue| queue.bytes.extend(message));
            self.lane.announce_kernel(sent + message.len() as u64, false);
        }
    }

    fn shut_down(&mut self) {
        self.recall();
        self.lane.finish();
        self.recaller.kernel.change(|queue| queue.has_ended = true);
    }
}

struct Receiver {
    lane: Lane,
    kernel: Rc<Kernel>,
    kernel_received: u64,
    received: Vec<u8>,
    saw_end: bool,
}

impl Receiver {
    fn open(&mut self) {
        assert!(self.lane.acknowledge_kernel(self.kernel_received), "an honest writer was accused");
        if !self.lane.is_open() {
            self.lane.open();
        }
    }

    fn take_from_ring(&mut self, room: usize) {
        let mut bytes = vec![0; room];
        let mut sink = Sink::from_slice(&mut bytes);
        self.lane.refresh();
        self.lane.read(&mut sink).unwrap();
        let len = sink.done();
        self.received.extend(&bytes[..len]);
    }

    fn take_from_kernel(&mut self) {
        let mut queue = self.kernel.queue.lock().unwrap();
        self.saw_end = queue.has_ended && queue.read == queue.bytes.len();
        self.received.extend(&queue.bytes[queue.read..]);
        queue.read = queue.bytes.len();
        self.kernel_received = queue.read as u64;
        drop(queue);
        if self.saw_end {
            assert!(self.lane.reclaim_rest(self.kernel_received));
            self.take_from_ring(STREAM.len());
        }
    }

    /// Receives what is available, as a non-blocking call does, and leaves the ring open.
    fn receive_while_open(&mut self) {
        self.take_from_ring(STREAM.len());
        let asks_kernel = match self.lane.kernel_status(self.kernel_received) {
            KernelStatus::Nothing => false,
            KernelStatus::WriteInProgress => self.kernel.is_readable(),
            KernelStatus::Bytes | KernelStatus::Finished => true,
        };
        if asks_kernel {
            self.take_from_kernel();
            self.open();
        }
    }

    /// Closes the ring, and blocks in the kernel unless bytes came first.
    fn block(&mut self) {
        let before = self.received.len();
        self.lane.close();
        self.take_from_ring(STREAM.len());
        if self.received.len() == before {
            self.kernel.sleep_until_readable();
            self.take_from_kernel();
            self.lane.refresh();
            assert_eq!(self.lane.unread().len(), 0, "the reader slept with bytes in the ring");
        }
        self.open();
    }

    /// A peek shows the next bytes and claims none. They stay readable, in the ring or as bytes on their way.
    fn peek(&mut self) {
        self.lane.refresh();
        let (unread, mut bytes) = (self.lane.show_unread(), [0; STREAM.len()]);
        self.lane.peek(unread, &mut Sink::from_slice(&mut bytes)).unwrap();
        if self.lane.is_untouched(unread) {
            assert!(STREAM[self.received.len()..].starts_with(&bytes[..unread.len()]), "a peek showed wrong bytes");
        }
        let now = self.lane.unread();
        let on_their_way = self.lane.shown_and_recalled(now).map_or(0, |it| it.shown_end - self.kernel_received);
        assert!(now.len() + on_their_way as usize >= unread.len(), "peeked bytes are gone");
    }

    fn block_for_the_rest(&mut self) {
        while self.received.len() < STREAM.len() && !self.saw_end {
            self.block();
        }
    }
}

fn connect() -> (Sender, Receiver) {
    let [sending, receiving] = <[Segment; 2]>::from(Segment::pair().unwrap()).map(Arc::new);
    let [lane, receiving] = [sending.clone(), receiving].map(|segment| {
        let mut lane = Lane::new(segment);
        lane.attach(0, false);
        lane
    });
    sending.set_watched(true);
    let kernel = Rc::new(Kernel::default());
    let recaller = Recaller { segment: sending, kernel: kernel.clone(), lock: Rc::default() };
    let mut receiver = Receiver { lane: receiving, kernel, kernel_received: 0, received: Vec::new(), saw_end: false };
    receiver.open();
    (Sender { lane, recaller, routes: Vec::new() }, receiver)
}

/// Runs every execution, and returns the set of their results. `LOOM_MAX_PREEMPTIONS` deepens the search.
pub fn explore<T: Ord + Clone + Send + 'static>(execution: impl Fn() -> T + Send + Sync + 'static) -> BTreeSet<T> {
    explore_with(2, execution)
}

fn explore_with<T: Ord + Clone + Send + 'static>(
    preemptions: usize,
    execution: impl Fn() -> T + Send + Sync + 'static,
) -> BTreeSet<T> {
    let seen = Arc::new(parking_lot::Mutex::new(BTreeSet::new()));
    let (mut model, results) = (loom::model::Builder::new(), seen.clone());
    model.preemption_bound.get_or_insert(preemptions);
    model.check(move || {
        let result = execution();
        results.lock().insert(result);
    });
    seen.lock().clone()
}
