//! The lane under loom: two shipped [`Lane`]s, used as the socket layer uses them, and a modelled socket.
//!
//! Every byte must arrive once and in order, and no reader may sleep with bytes in the ring. With `WEAKEN_RECALL` set, the
//! step that claims bytes for a recall is not atomic, and the models must fail.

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
    /// Inside the `send`, when the kernel has taken so many bytes.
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
fn explore<T: Ord + Clone + Send + 'static>(execution: impl Fn() -> T + Send + Sync + 'static) -> BTreeSet<T> {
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

/// The writer races with the reader. It sends `early` messages before that begins.
fn race_writer(shuts_down: bool, receive: fn(&mut Receiver)) {
    let with_early = |early: usize| {
        // With two preemptions, the race of several messages takes minutes.
        let preemptions = if early + 1 == MESSAGES.len() { 2 } else { 1 };
        explore_with(preemptions, move || {
            let (mut sender, mut receiver) = connect();
            MESSAGES[..early].iter().for_each(|message| sender.send(message));
            let sender = loom::thread::spawn(move || {
                MESSAGES[early..].iter().for_each(|message| sender.send(message));
                if shuts_down {
                    sender.shut_down();
                }
                sender.routes
            });
            receive(&mut receiver);
            receiver.block_for_the_rest();
            assert_eq!(receiver.received, STREAM);
            let routes = sender.join().unwrap();
            receiver.receive_while_open();
            assert_eq!(receiver.received, STREAM, "bytes arrived twice");
            routes
        })
    };
    let seen: BTreeSet<_> = (0..MESSAGES.len()).flat_map(with_early).collect();
    for routes in [[false; 3], [true, true, false], [true; 3]] {
        assert!(seen.contains(&routes[..]), "no execution took the routes {routes:?}");
    }
}

#[test]
fn bytes_that_race_with_a_reader_who_sleeps_arrive_once() {
    race_writer(false, |_| {});
}

#[test]
fn an_open_reader_keeps_ring_and_kernel_in_order() {
    race_writer(false, |receiver| (0..2).for_each(|_| receiver.receive_while_open()));
}

#[test]
fn peeked_bytes_survive_the_writers_recall() {
    race_writer(false, Receiver::peek);
}

#[test]
fn the_end_of_the_stream_comes_after_every_byte() {
    race_writer(true, Receiver::receive_while_open);
}

/// The ring holds the first two messages. The service thread recalls them while the reader acts.
fn race_service_thread(room: usize, receive: fn(&mut Receiver)) {
    let recalled = explore(move || {
        let (mut sender, mut receiver) = connect();
        MESSAGES[..2].iter().for_each(|message| sender.send(message));
        let recaller = sender.recaller.clone();
        let service = loom::thread::spawn(move || while recaller.recall(room, Death::Never) == Some(Recall::Short) {});
        receive(&mut receiver);
        service.join().unwrap();
        let recalled = receiver.kernel.contents().len();
        sender.send(MESSAGES[2]);
        receiver.block_for_the_rest();
        assert_eq!(receiver.received, STREAM);
        recalled
    });
    assert!(recalled.contains(&3), "the recall never came first");
}

#[test]
fn a_recall_and_a_read_never_take_the_same_byte() {
    race_service_thread(usize::MAX, |receiver| (0..2).for_each(|_| receiver.take_from_ring(1)));
}

#[test]
fn a_peek_beside_a_recall_claims_nothing() {
    race_service_thread(usize::MAX, Receiver::peek);
}

#[test]
fn a_reader_that_sleeps_is_woken_by_a_recall_in_parts() {
    race_service_thread(2, Receiver::block);
}

#[test]
fn the_writer_goes_on_in_order_beside_its_service_thread() {
    explore(|| {
        let (mut sender, mut receiver) = connect();
        sender.send(MESSAGES[0]);
        let recaller = sender.recaller.clone();
        let service = loom::thread::spawn(move || recaller.recall_all());
        sender.send(MESSAGES[1]);
        receiver.receive_while_open();
        sender.send(MESSAGES[2]);
        service.join().unwrap();
        receiver.block_for_the_rest();
        assert_eq!(receiver.received, STREAM);
    });
}

/// Whoever has the reader's socket next, and knows only the kernel, gets exactly what the dead reader had not taken.
#[test]
fn a_reader_that_dies_leaves_the_rest_to_the_kernel() {
    let taken = explore(|| {
        let (mut sender, mut receiver) = connect();
        MESSAGES[..2].iter().for_each(|message| sender.send(message));
        let sender = loom::thread::spawn(move || {
            sender.send(MESSAGES[2]);
            sender.shut_down();
        });
        receiver.take_from_ring(2);
        sender.join().unwrap();
        assert_eq!([&receiver.received[..], &receiver.kernel.contents()].concat(), STREAM);
        receiver.received.len()
    });
    assert_eq!(taken, [0, 2].into());
}

const DEATHS: [Death; 5] =
    [Death::BeforeTheClaim, Death::InSend(0), Death::InSend(1), Death::InSend(2), Death::InSend(3)];

#[test]
fn a_writer_that_dies_at_any_step_of_a_recall_loses_nothing() {
    for death in DEATHS {
        explore(move || {
            let (mut sender, mut receiver) = connect();
            MESSAGES[..2].iter().for_each(|message| sender.send(message));
            let sender = loom::thread::spawn(move || {
                sender.recaller.recall(usize::MAX, death);
                sender.recaller.kernel.change(|queue| queue.has_ended = true);
            });
            receiver.take_from_ring(1);
            receiver.block_for_the_rest();
            assert_eq!(receiver.received, b"abc");
            sender.join().unwrap();
        });
    }
}

#[test]
fn another_holder_finishes_the_recall_of_a_writer_that_has_died() {
    for death in DEATHS {
        explore(move || {
            let (mut sender, mut receiver) = connect();
            MESSAGES[..2].iter().for_each(|message| sender.send(message));
            let holders = loom::thread::spawn(move || {
                sender.recaller.recall(usize::MAX, death);
                Lane::new(sender.recaller.segment.clone()).pause();
                sender.recaller.recall_all();
                sender.recaller.kernel.change(|queue| queue.bytes.extend(MESSAGES[2]));
            });
            receiver.take_from_ring(1);
            holders.join().unwrap();
            assert_eq!([&receiver.received[..], &receiver.kernel.contents()].concat(), STREAM);
        });
    }
}

/// The owner's bytes come whole, before or after those of the holder that pauses the lane in the middle of its write.
#[test]
fn a_passive_holder_stops_the_owner() {
    let streams = explore(|| {
        let (mut sender, receiver) = connect();
        sender.send(MESSAGES[0]);
        let recaller = sender.recaller.clone();
        let holder = loom::thread::spawn(move || {
            Lane::new(recaller.segment.clone()).pause();
            recaller.recall_all();
            recaller.kernel.change(|queue| queue.bytes.push(b'!'));
        });
        sender.send(MESSAGES[1]);
        holder.join().unwrap();
        receiver.kernel.contents()
    });
    assert_eq!(streams, [b"a!bc".to_vec(), b"abc!".to_vec()].into());
}
