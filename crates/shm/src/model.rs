//! The lane under loom: two shipped [`Lane`]s, used as `socket::io` uses them, and a modelled socket.
//!
//! Every byte must arrive once and in order, and no reader may sleep with a record in the ring.
//! Loom cannot see the payload, so messages differ in length: a record read too early shows in that.

use super::{KernelStatus, Lane, Segment};
use loom::sync::{Condvar, Mutex};
use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use sys::buffer::{Sink, Source};
use sys::clock::Ticks;

/// One more than the ring holds in a model build.
const MESSAGES: [&[u8]; 3] = [b"a", b"bc", b"def"];
const STREAM: &[u8] = b"abcdef";

#[derive(Default)]
struct Queue {
    bytes: VecDeque<u8>,
    has_ended: bool,
}

impl Queue {
    fn is_readable(&self) -> bool {
        !self.bytes.is_empty() || self.has_ended
    }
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

    fn sleep_until_readable(&self) {
        let mut queue = self.queue.lock().unwrap();
        while !queue.is_readable() {
            queue = self.changed.wait(queue).unwrap();
        }
    }
}

struct Sender {
    lane: Lane,
    kernel: Rc<Kernel>,
    kernel_sent: u64,
    /// For each message, whether it went through the ring.
    routes: Vec<bool>,
}

impl Sender {
    fn send(&mut self, message: &[u8]) {
        let is_in_ring = self.lane.write(&mut Source::from_slice(message), Ticks::ZERO).is_ok();
        self.routes.push(is_in_ring);
        if !is_in_ring {
            self.lane.announce_kernel(self.kernel_sent, true);
            self.kernel.change(|queue| queue.bytes.extend(message));
            self.kernel_sent += message.len() as u64;
            self.lane.announce_kernel(self.kernel_sent, false);
        }
    }

    fn shut_down(&mut self) {
        self.lane.finish();
        self.kernel.change(|queue| queue.has_ended = true);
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

    fn take_from_ring(&mut self) {
        let mut bytes = [0; STREAM.len() + 1];
        let mut sink = Sink::from_slice(&mut bytes);
        self.lane.read(&mut sink).unwrap();
        let len = sink.done();
        self.received.extend(&bytes[..len]);
    }

    fn take_from_kernel(&mut self) {
        let mut queue = self.kernel.queue.lock().unwrap();
        self.saw_end = queue.has_ended;
        self.kernel_received += queue.bytes.len() as u64;
        self.received.extend(queue.bytes.drain(..));
    }

    /// Receives what is available, as a non-blocking call does, and leaves the ring open.
    fn receive_while_open(&mut self) {
        self.lane.refresh();
        self.take_from_ring();
        let asks_kernel = match self.lane.kernel_status(self.kernel_received) {
            KernelStatus::Nothing => false,
            KernelStatus::WriteInProgress => self.kernel.queue.lock().unwrap().is_readable(),
            KernelStatus::Bytes | KernelStatus::Finished => true,
        };
        if asks_kernel {
            self.take_from_ring();
            self.take_from_kernel();
            self.open();
        }
    }

    /// Closes the ring, and blocks in the kernel unless a record came first.
    fn block(&mut self) {
        let before = self.received.len();
        self.lane.close();
        self.take_from_ring();
        if self.received.len() == before {
            self.kernel.sleep_until_readable();
            self.take_from_kernel();
            assert!(!self.lane.has_unread(), "the reader slept with a record in the ring");
        }
        self.open();
    }

    /// Bytes that a peek has shown must still be readable, even if the ring is closed right afterwards.
    fn peek_then_close(&mut self) {
        let mut bytes = [0; STREAM.len() + 1];
        let mut sink = Sink::from_slice(&mut bytes);
        self.lane.peek(0, &mut sink).unwrap();
        let (len, before) = (sink.done(), self.received.len());
        self.lane.close();
        self.take_from_ring();
        assert!(self.received[before..].starts_with(&bytes[..len]), "peeked bytes are gone");
        self.open();
    }

    fn block_for_the_rest(&mut self) {
        while self.received.len() < STREAM.len() && !self.saw_end {
            self.block();
        }
    }
}

/// One execution, in which `early` messages are sent before the race begins. Returns the routes.
fn race(early: usize, shuts_down: bool, receive: fn(&mut Receiver)) -> Vec<bool> {
    let [sending, receiving] = <[Segment; 2]>::from(Segment::pair().unwrap()).map(|segment| {
        let mut lane = Lane::new(segment.into());
        lane.attach(0, false);
        lane
    });
    let kernel = Rc::new(Kernel::default());
    let mut sender = Sender { lane: sending, kernel: kernel.clone(), kernel_sent: 0, routes: Vec::new() };
    let mut receiver = Receiver { lane: receiving, kernel, kernel_received: 0, received: Vec::new(), saw_end: false };
    receiver.open();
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
}

/// `LOOM_MAX_PREEMPTIONS` deepens the search.
fn explore(shuts_down: bool, receive: fn(&mut Receiver)) {
    let seen = Arc::new(parking_lot::Mutex::new(BTreeSet::new()));
    for early in 0..MESSAGES.len() {
        let (mut model, seen) = (loom::model::Builder::new(), seen.clone());
        model.preemption_bound.get_or_insert(2);
        model.check(move || {
            let routes = race(early, shuts_down, receive);
            seen.lock().insert(routes);
        });
    }
    for routes in [[false; 3], [true, true, false], [true; 3]] {
        assert!(seen.lock().contains(&routes[..]), "no execution took the routes {routes:?}");
    }
}

#[test]
fn a_record_that_races_with_the_close_arrives_once() {
    explore(false, |_| {});
}

#[test]
fn an_open_reader_keeps_ring_and_kernel_in_order() {
    explore(false, |receiver| (0..2).for_each(|_| receiver.receive_while_open()));
}

#[test]
fn a_refused_record_stays_out_when_the_ring_opens_again() {
    explore(false, |receiver| {
        receiver.lane.close();
        receiver.open();
        receiver.receive_while_open();
    });
}

#[test]
fn peeked_bytes_survive_the_close() {
    explore(false, Receiver::peek_then_close);
}

#[test]
fn the_end_of_the_stream_comes_after_every_record() {
    explore(true, Receiver::receive_while_open);
}
