//! Threads in lock-step, and the watchdog that turns a stall into a failure.

use super::calls::{self, Open, Watch};
use libc::c_int;
use parking_lot::Mutex;
use rdma::Stream;
use runtime::settings::{given_spin, settings};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};
use sys::{Errno, Fd, Result};

const USUAL_ROUNDS: u64 = 4_000;
const BEYOND_ADAPTIVE_SPIN: Duration = Duration::from_millis(2);
const HANG_LIMIT: Duration = Duration::from_secs(20);

fn number(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.parse().expect(variable))
}

/// SplitMix64.
pub struct Random(u64);

impl Random {
    pub fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) % limit
    }

    /// Usually does nothing. About one call in 4 spins briefly, and one in 512 sleeps long enough for the other threads
    /// to stop spinning and block.
    pub fn jitter(&mut self) {
        match self.below(512) {
            0 => thread::sleep(given_spin().unwrap_or(BEYOND_ADAPTIVE_SPIN) + Duration::from_micros(100)),
            1..128 => (0..self.below(64)).for_each(|_| std::hint::spin_loop()),
            _ => {}
        }
    }
}

/// A count that workers raise and the driver waits for.
pub struct Totals {
    count: AtomicU64,
    driver: Thread,
}

impl Totals {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { count: AtomicU64::new(0), driver: thread::current() })
    }

    pub fn get(&self) -> u64 {
        self.count.load(Acquire)
    }

    pub fn add(&self, count: u64) {
        self.count.fetch_add(count, Release);
        self.driver.unpark();
    }

    pub fn wait_for(&self, count: u64) {
        while self.get() < count {
            thread::park();
        }
    }
}

#[derive(Default)]
struct Clock {
    round: AtomicU64,
    is_over: AtomicBool,
}

pub struct Worker {
    pub fd: Fd,
    watch: Watch,
    random: Random,
    clock: Arc<Clock>,
    turns: u64,
}

impl Worker {
    /// Makes `call` succeed: as a blocking call, after `poll`, or after `epoll_wait`.
    pub fn perform(&mut self, mut call: impl FnMut(Fd, c_int) -> Result<usize>) -> Result<usize> {
        self.random.jitter();
        let wait = match self.random.below(3) {
            0 => return call(self.fd, 0),
            1 => Watch::poll,
            _ => Watch::epoll,
        };
        loop {
            wait(&self.watch);
            match call(self.fd, libc::MSG_DONTWAIT) {
                Err(Errno::AGAIN) if !self.clock.is_over.load(Acquire) => {}
                result => return result,
            }
        }
    }

    pub fn receive_byte(&mut self) -> Result<u8> {
        let mut byte = [0];
        let count = self.perform(|fd, flags| calls::receive(fd, &mut byte, flags))?;
        if count == 0 { Err(Errno::PIPE) } else { Ok(byte[0]) }
    }

    /// Holds a worker to one step in each round, so that it cannot do a stalled one's work.
    pub fn await_turn(&mut self) -> Result<()> {
        while self.clock.round.load(Acquire) == self.turns {
            if self.clock.is_over.load(Acquire) {
                return Err(Errno::CANCELED);
            }
            thread::park();
        }
        self.turns += 1;
        Ok(())
    }
}

pub struct Rig {
    pub random: Random,
    pub near: Vec<Open>,
    pub far: Vec<Stream>,
    rounds: u64,
    clock: Arc<Clock>,
    workers: Vec<JoinHandle<()>>,
}

impl Rig {
    /// Starts a thread that repeats `step` on the first of `interests` until the connection ends.
    pub fn spawn(
        &mut self,
        interests: &[(usize, i16)],
        mut step: impl FnMut(&mut Worker) -> Result<()> + Send + 'static,
    ) {
        let interests: Vec<_> = interests.iter().map(|&(index, events)| (self.near[index].fd(), events)).collect();
        let (random, clock) = (Random(self.random.below(u64::MAX)), self.clock.clone());
        let mut worker = Worker { fd: interests[0].0, watch: Watch::new(&interests), random, clock, turns: 0 };
        self.workers.push(thread::spawn(move || {
            let error = std::iter::repeat_with(|| step(&mut worker)).find_map(Result::err);
            assert!(worker.clock.is_over.load(Acquire), "a worker met {error:?}");
        }));
    }

    /// Runs the rounds. Each must wait for all the work that it causes, or the next round's traffic could hide a lost
    /// wake-up.
    pub fn play(&mut self, mut round: impl FnMut(&mut Self, u64)) {
        for number in 1..=self.rounds {
            self.random.jitter();
            self.clock.round.store(number, Release);
            if number == 1 {
                self.await_a_sleeper();
            }
            round(self, number);
        }
    }

    /// Left to chance, a short run can end with every wait still in its spin.
    fn await_a_sleeper(&self) {
        self.give_turns();
        while self.near.iter().all(|near| calls::report(near.fd()).sleeps == 0) {
            thread::yield_now();
        }
    }

    pub fn give_turns(&self) {
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }

    /// Returns the number of sleeps, and of those that the gate ended.
    fn finish(mut self) -> (u64, u64) {
        let reports: Vec<_> = self.near.iter().map(|near| calls::report(near.fd())).collect();
        assert!(reports.iter().any(|report| report.rdma != [0; 2]));
        self.clock.is_over.store(true, Release);
        self.give_turns();
        self.far.clear();
        self.workers.drain(..).for_each(|worker| worker.join().unwrap());
        (reports.iter().map(|report| report.sleeps).sum(), reports.iter().map(|report| report.gate_wakeups).sum())
    }
}

/// Runs `scenario` on this many `connections`, for `STRESS_ROUNDS / cost` rounds.
pub fn run(connections: usize, cost: u64, scenario: fn(&mut Rig)) {
    // The gate is the process's, so another test's traffic would rescue this one's sleepers.
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock();
    let (rounds, seed) = (number("STRESS_ROUNDS", USUAL_ROUNDS).div_ceil(cost), number("STRESS_SEED", 1));
    let (clock, start) = (Arc::<Clock>::default(), Instant::now());
    let (near, far) = (0..connections).map(|_| calls::connect()).unzip();
    let mut rig = Rig { random: Random(seed), near, far, rounds, clock: clock.clone(), workers: Vec::new() };
    let (finished, outcome) = mpsc::channel();
    thread::spawn(move || {
        scenario(&mut rig);
        finished.send(rig.finish())
    });
    let mut last_seen = None;
    let (sleeps, gate_wakeups) = loop {
        match outcome.recv_timeout(HANG_LIMIT) {
            Err(RecvTimeoutError::Timeout) => {
                let round = clock.round.load(Relaxed);
                assert!(last_seen.replace(round) != Some(round), "stalled in round {round} with seed {seed}");
            }
            result => break result.expect("the driver failed"),
        }
    };
    assert_ne!(sleeps, 0, "nobody slept, so nothing was tested");
    let (mode, time) = (settings().gate, start.elapsed());
    println!("{mode:?}: {rounds} rounds, no stall, {sleeps} sleeps, {gate_wakeups} ended by the gate, {time:.1?}");
}
