//! The gate under loom: the shipped [`Gate`] and [`Audience`], around a modelled socket and kernel.
//!
//! Nothing here has a timeout, and no completion follows until the last one's waiter has returned.
//! A lost wake-up is therefore a deadlock, which loom reports.

use super::protocol::{Audience, Gate, GenerationIndex, Waker};
use crate::sync::Lock;
use loom::sync::{Condvar, Mutex};
use loom::thread::{self, JoinHandle};
use shared::settings::GateMode;
use std::cell::RefCell;
use std::rc::Rc;
use sys::Result;

const POLLIN: u8 = 1;
const POLLOUT: u8 = 2;

/// Which descriptors are readable. As in `poll`, a sleeper misses one that is drained before it runs.
#[derive(Default)]
struct Kernel {
    readable: Mutex<u32>,
    changed: Condvar,
    descriptors: RefCell<u32>,
}

thread_local! {
    // Loom runs all threads of a model on one real thread.
    static KERNEL: RefCell<Option<Rc<Kernel>>> = const { RefCell::new(None) };
}

struct Descriptor {
    kernel: Rc<Kernel>,
    bit: u32,
}

impl Descriptor {
    fn is_readable(&self) -> bool {
        *self.kernel.readable.lock().unwrap() & self.bit != 0
    }

    fn poll_with(&self, other: u32) {
        let mut readable = self.kernel.readable.lock().unwrap();
        while *readable & (self.bit | other) == 0 {
            readable = self.kernel.changed.wait(readable).unwrap();
        }
    }
}

impl Waker for Descriptor {
    fn create() -> Result<Self> {
        let kernel = KERNEL.with_borrow(Clone::clone).unwrap();
        let bit = 1 << kernel.descriptors.replace_with(|count| *count + 1);
        Ok(Self { kernel, bit })
    }

    fn wake(&self) {
        let mut readable = self.kernel.readable.lock().unwrap();
        assert_eq!(*readable & self.bit, 0, "a second byte would outlast the drain");
        *readable |= self.bit;
        self.kernel.changed.notify_all();
    }

    fn clear(&self) {
        *self.kernel.readable.lock().unwrap() &= !self.bit;
    }
}

#[derive(Default)]
struct Queue {
    completions: u8,
    armed: bool,
    /// The socket's readiness, from the completions that have been taken so far.
    events: u8,
}

/// A process with one socket.
struct Process {
    mode: GateMode,
    gate: Gate<Descriptor>,
    audience: Audience,
    queue: Lock<Queue>,
    channel: Descriptor,
}

impl Process {
    fn new(mode: GateMode) -> Rc<Self> {
        KERNEL.set(Some(Rc::default()));
        let (gate, channel) = (Gate::new().unwrap(), Descriptor::create().unwrap());
        Rc::new(Self { mode, gate, audience: Audience::new(), queue: Lock::new(Queue::default()), channel })
    }

    /// Queues a completion as the device would, with an event if the queue is armed.
    fn complete(&self, events: u8) {
        let mut queue = self.queue.lock();
        queue.completions |= events;
        if std::mem::take(&mut queue.armed) {
            self.channel.wake();
        }
    }

    /// Takes the completions, as every socket call does, and returns the socket's readiness. A thread that is about to
    /// sleep passes its generation as `own`, and arms the queue first.
    fn take_completions(&self, own: Option<GenerationIndex>) -> u8 {
        let mut queue = self.queue.lock();
        if own.is_some() && !std::mem::replace(&mut queue.armed, true) {
            self.channel.clear();
        }
        let taken = std::mem::take(&mut queue.completions);
        queue.events |= taken;
        let events = queue.events;
        drop(queue);
        if taken != 0 {
            self.gate.announce(self.mode, &self.audience, own, own.is_some());
        }
        events
    }

    fn count_in(&self) -> GenerationIndex {
        let index = self.gate.enter().unwrap();
        self.audience.join();
        index
    }

    fn count_out(&self, index: GenerationIndex) {
        self.audience.leave();
        self.gate.leave(index);
    }

    /// Waits as a real sleeper does: it counts itself at the gate, arms the queue, re-checks the socket, and sleeps.
    fn wait_for(&self, interest: u8) {
        // A wake-up needs a completion, so a thread that goes round more often than this is spinning.
        for _ in 0..8 {
            let index = self.count_in();
            let is_ready = self.take_completions(Some(index)) & interest != 0;
            if !is_ready {
                self.channel.poll_with(self.gate.with_waker(index, |waker| waker.bit));
            }
            self.count_out(index);
            if is_ready {
                return;
            }
        }
        panic!("a waiter spins");
    }

    fn spawn(self: &Rc<Self>, body: fn(&Self)) -> JoinHandle<()> {
        let process = self.clone();
        thread::spawn(move || body(&process))
    }

    /// One thread waits for each event, and a third makes a plain call.
    fn serve_three_threads(self: &Rc<Self>) {
        let reader = self.spawn(|process| process.wait_for(POLLIN));
        let writer = self.spawn(|process| process.wait_for(POLLOUT));
        let caller = self.spawn(|process| _ = process.take_completions(None));
        self.complete(POLLIN);
        reader.join().unwrap();
        caller.join().unwrap();
        self.complete(POLLOUT);
        writer.join().unwrap();
    }

    fn assert_at_rest(&self) {
        assert_eq!(*self.channel.kernel.readable.lock().unwrap() & !self.channel.bit, 0, "a waker is still readable");
        let index = self.gate.enter().unwrap();
        self.gate.announce(self.mode, &self.audience, Some(index), false);
        assert!(!self.gate.with_waker(index, Descriptor::is_readable), "somebody is still counted");
    }
}

/// `LOOM_MAX_PREEMPTIONS` deepens the search.
fn explore(mode: GateMode, scenario: fn(&Rc<Process>)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(2);
    model.check(move || {
        let process = Process::new(mode);
        scenario(&process);
        process.assert_at_rest();
        KERNEL.take();
    });
}

/// A sleeper is held in a signal handler: it stays counted, so its generation stays suspended.
fn serve_beside_a_stuck_sleeper(process: &Rc<Process>) {
    let stuck = process.count_in();
    process.serve_three_threads();
    process.count_out(stuck);
}

#[test]
fn no_wake_up_is_lost_in_always_mode() {
    explore(GateMode::Always, Process::serve_three_threads);
}

#[test]
fn no_wake_up_is_lost_in_shared_mode() {
    explore(GateMode::Shared, Process::serve_three_threads);
}

#[test]
fn no_wake_up_is_lost_beside_a_stuck_sleeper_in_always_mode() {
    explore(GateMode::Always, serve_beside_a_stuck_sleeper);
}

#[test]
fn no_wake_up_is_lost_beside_a_stuck_sleeper_in_shared_mode() {
    explore(GateMode::Shared, serve_beside_a_stuck_sleeper);
}

#[test]
fn only_always_mode_wakes_a_sleeper_on_another_socket() {
    for mode in [GateMode::Always, GateMode::Shared] {
        explore(mode, |process| {
            let elsewhere = process.gate.enter().unwrap();
            let reader = process.spawn(|process| process.wait_for(POLLIN));
            process.complete(POLLIN);
            reader.join().unwrap();
            assert_eq!(process.gate.with_waker(elsewhere, Descriptor::is_readable), process.mode == GateMode::Always);
            process.gate.leave(elsewhere);
        });
    }
}
