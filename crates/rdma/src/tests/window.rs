//! One bulk flow on a link, over a simulated cable and on a virtual clock. The two programs take no time.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use crate::Options;
use crate::promotion::budget::{PINNED, RECEIVE_RING, SEND_RING, for_windows};
use crate::promotion::{Flow, Sizing};
use crate::protocol::Mode;
use crate::sim::{Adapter, Cable, Simulated, Wire};
use crate::transport::{Batching, Endpoint, FIRST_WINDOW, MOST_DOUBLINGS, Transport, Window};
use sys::buffer::{Sink, Source};

const STEP: Duration = Duration::from_nanos(500);
/// Stands for the service thread's tick, which would take a hundred times the bytes.
const TICK: Duration = Duration::from_micros(400);
const WRITE: usize = 128 * 1024;
/// The stream repeats after this many bytes, a prime.
const PERIOD: usize = 1_000_003;

struct Reservation(Arc<AtomicUsize>, usize);

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

struct Bench {
    wire: Arc<Mutex<Wire>>,
    /// The writer and the reader, with what each has pinned and its limit on locked memory.
    ends: [(Transport, Arc<AtomicUsize>, usize); 2],
    sizing: Sizing,
    window: Window,
    stream: Vec<u8>,
    sent: usize,
    received: usize,
}

impl Bench {
    fn new(cable: Cable, adapter: Adapter, limits: [usize; 2]) -> Self {
        let wire = Arc::new(Mutex::new(Wire { cable: Some(cable), adapter, ..Wire::new(Mode::Immediate, false) }));
        let (send_buffer, receive_buffer) = (Some(SEND_RING), Some(*RECEIVE_RING.end()));
        let sizes = Options { send_buffer, receive_buffer, ..Options::default() }.sizes(u32::MAX);
        let plug_in = |extent, capacity| Simulated::plug_in(&wire, extent, capacity);
        let ends = [(); 2].map(|()| Endpoint::new(sizes, Mode::Immediate, plug_in).unwrap());
        let (mut peers, mut limits) = ([ends[1].hello(), ends[0].hello()].into_iter(), limits.into_iter());
        let ends = ends.map(|end| {
            let mut transport = Transport::new(end, peers.next().unwrap(), false);
            transport.serve_as_link();
            (transport, Arc::new(PINNED.into()), limits.next().unwrap())
        });
        let period: Vec<u8> = (0..PERIOD).map(|index| (index.wrapping_mul(2_654_435_761) >> 13) as u8).collect();
        let stream = period.repeat(10);
        Self { wire, ends, sizing: Sizing::new(), window: Window::default(), stream, sent: 0, received: 0 }
    }

    fn ample(cable: Cable) -> Self {
        Self::new(cable, Adapter::UNLIMITED, [usize::MAX; 2])
    }

    /// Runs for one tick, in which the reader takes at most `read_limit` bytes in a step. Returns the share of the line.
    fn tick(&mut self, is_writing: bool, read_limit: usize, elapsed: Duration) -> f64 {
        let (sent, received, mut buffer) = (self.sent, self.received, vec![0; read_limit]);
        for _ in 0..TICK.as_nanos() / STEP.as_nanos() {
            self.wire.lock().advance(STEP);
            for (transport, ..) in &mut self.ends {
                transport.poll();
                transport.transmit(Batching::Flush);
            }
            if is_writing {
                self.sent += self.ends[0].0.write(&mut Source::from_slice(&self.stream[self.sent % PERIOD..][..WRITE]));
            }
            let count = self.ends[1].0.read(&mut Sink::from_slice(&mut buffer), false);
            assert!(buffer[..count] == self.stream[self.received % PERIOD..][..count], "wrong bytes");
            self.received += count;
        }
        let (cable, bytes) = (self.wire.lock().cable.unwrap(), (self.sent - sent) as u64);
        let (round_trip, window) = (cable.round_trip, self.window);
        self.sizing.tick(&Flow { elapsed, bytes, round_trip, window, most_doublings: MOST_DOUBLINGS });
        self.adjust(self.sizing.wanted());
        (self.received - received) as f64 * 8.0 / TICK.as_nanos() as f64 / f64::from(cable.gigabits)
    }

    fn adjust(&mut self, wanted: u8) {
        for (side, (transport, pinned, limit)) in self.ends.iter_mut().enumerate() {
            let reserve = |bytes| {
                let reservation = Reservation(pinned.clone(), bytes);
                (pinned.fetch_add(bytes, Relaxed) + bytes <= for_windows(*limit)).then(|| Box::new(reservation) as _)
            };
            let window = transport.adjust_window(if side == 0 { wanted } else { 0 }, &reserve);
            self.window = if side == 0 { window } else { self.window };
        }
        let unread = self.sent - self.received;
        let copy = self.ends[0].0.copy_last_sent(unread);
        assert!(copy == self.stream[self.received % PERIOD..][..unread], "a recall would lack bytes");
    }

    /// The share of the line once the window has had time to grow.
    fn settled_share(&mut self) -> f64 {
        let shares: Vec<_> = (0..24).map(|_| self.tick(true, WRITE, TICK)).collect();
        shares[19..].iter().sum::<f64>() / 5.0
    }

    fn pinned(&self) -> [usize; 2] {
        self.ends.each_ref().map(|(_, pinned, _)| pinned.load(Relaxed))
    }
}

fn cable(gigabits: u32, microseconds: u64) -> Cable {
    Cable::new(gigabits, Duration::from_micros(microseconds))
}

#[test]
fn one_flow_fills_the_line_given_the_memory() {
    for (gigabits, round_trip) in [(100, 5), (100, 50), (400, 10), (100, 150)] {
        for limit in [usize::MAX, 8 << 20] {
            let mut bench = Bench::new(cable(gigabits, round_trip), Adapter::UNLIMITED, [limit; 2]);
            let (share, kib) = (bench.settled_share(), (FIRST_WINDOW << bench.window.doublings) / 1024);
            let memory = if limit == usize::MAX { "no limit" } else { "8 MiB" };
            println!("simulated: {gigabits} Gb/s, {round_trip} µs, {memory}: {:.0}%, window {kib} KiB", 100.0 * share);
            // A window that is too small still lets half of itself pass in each round trip.
            let allowed = (kib * 1024 * 8 / 2) as f64 / (f64::from(gigabits) * 1000.0 * round_trip as f64);
            assert!(share >= if limit == usize::MAX { 0.9 } else { allowed.min(0.9) });
            assert!(kib >= 1920 || share >= 0.9);
            assert!(bench.pinned().iter().all(|&pinned| pinned <= limit / 2));
        }
    }
}

#[test]
fn an_idle_link_gives_its_memory_back_and_can_grow_again() {
    let mut bench = Bench::ample(cable(100, 50));
    for _ in 0..2 {
        assert!(bench.settled_share() >= 0.9 && bench.pinned()[1] > 1 << 20);
        (0..8).for_each(|_| _ = bench.tick(false, WRITE, Duration::from_secs(1)));
        assert_eq!((bench.pinned(), bench.sent), ([PINNED; 2], bench.received));
        assert!(bench.ends.iter().all(|(transport, ..)| !transport.is_resized()));
    }
}

#[test]
fn a_keep_is_in_doubt_until_it_has_arrived_behind_its_bytes() {
    let mut bench = Bench::ample(cable(100, 50));
    bench.tick(true, WRITE, TICK);
    assert!(bench.received < bench.sent);
    bench.ends[0].0.send_note(1 << 40, true);
    assert!(bench.ends[0].0.is_keep_in_doubt());
    bench.tick(false, WRITE, TICK);
    assert_eq!(bench.received, bench.sent);
    // The loss of a later note changes nothing.
    let writer = &mut bench.ends[0].0;
    writer.send_note(2, false);
    writer.sever();
    assert!(!writer.is_keep_in_doubt() && !writer.are_notes_delivered());
    writer.send_note(3, true);
    assert!(writer.is_keep_in_doubt());
}

#[test]
fn a_slow_reader_gets_no_larger_window() {
    let mut bench = Bench::ample(cable(100, 50));
    (0..10).for_each(|_| _ = bench.tick(true, 100, TICK));
    assert!(bench.received > 0 && bench.pinned() == [PINNED; 2]);
}

#[test]
fn a_writer_frees_the_ring_that_its_reader_cannot_match() {
    let mut bench = Bench::new(cable(100, 50), Adapter::UNLIMITED, [usize::MAX, 2 * PINNED]);
    assert!(bench.settled_share() > 0.1);
    assert_eq!(bench.pinned(), [PINNED; 2]);
}

#[test]
fn every_byte_arrives_and_can_be_recalled_however_the_window_changes() {
    for adapter in Adapter::COMMON {
        let cable = Cable { loses_one_ack_in: Some(37), mtu: 1024, ..cable(25, 60) };
        let (mut bench, mut sizes) = (Bench::new(cable, adapter, [usize::MAX; 2]), std::collections::BTreeSet::new());
        for round in 0..90_usize {
            bench.tick(round % 7 != 0, [WRITE, 700, 0, WRITE, 3000][round % 5], Duration::from_secs(1));
            bench.sizing = Sizing::new();
            bench.adjust([3, 1, 5, 0, 2, 2, 4, 0][round / 3 % 8]);
            sizes.insert(bench.window.doublings);
        }
        (0..8).for_each(|_| _ = bench.tick(false, WRITE, Duration::from_secs(1)));
        assert!(sizes.len() >= 3 && bench.sent == bench.received && bench.sent > 10 << 20, "{adapter:?} {sizes:?}");
    }
}

#[test]
fn accepted_bytes_arrive_during_a_resize_although_the_reader_pauses() {
    let mut bench = Bench::ample(cable(100, 50));
    // The first adjustment asks for the ring, and the second grants it. Small writes are held back meanwhile.
    for _ in 0..2 {
        bench.adjust(3);
        for _ in 0..100 {
            bench.wire.lock().advance(STEP);
            bench.ends.iter_mut().for_each(|(transport, ..)| _ = transport.poll());
            bench.sent += bench.ends[0].0.write(&mut Source::from_slice(&bench.stream[bench.sent..][..100]));
            bench.ends[1].0.transmit(Batching::Flush);
        }
    }
    bench.tick(false, 0, TICK);
    assert!(bench.window.is_changing && bench.sent > 10_000);
    assert_eq!(bench.ends[1].0.read(&mut Sink::discarding(usize::MAX), true), bench.sent);
}

#[test]
fn a_path_that_drops_full_packets_carries_nothing() {
    let mut bench = Bench::ample(Cable { largest_passed: 1024, ..cable(100, 5) });
    assert_eq!(bench.ends[0].0.write(&mut Source::from_slice(&bench.stream[..32])), 32);
    bench.sent = 32;
    (0..2).for_each(|_| _ = bench.tick(false, WRITE, TICK));
    assert!(bench.received == 0 && bench.ends.iter().all(|(transport, ..)| transport.has_failed_request()));
}
