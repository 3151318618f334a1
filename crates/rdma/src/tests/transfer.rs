//! Verified streams in both directions at once, between threads that sleep.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn byte_at(position: usize) -> u8 {
    (position % 251) as u8
}

/// Sends `total` bytes, in writes that cycle through `sizes`, and verifies as many from the peer.
fn exchange(stream: &Stream, total: usize, sizes: &[usize]) {
    let (waker, outgoing) = (EventWaker::on(stream), (0..total).map(byte_at).collect::<Vec<_>>());
    let (mut sent, mut received, mut ended) = (0, 0, false);
    for &size in sizes.iter().cycle() {
        let mut wanted = PollFlags::empty();
        wanted.set(PollFlags::OUT, sent < total);
        wanted.set(PollFlags::IN, !ended);
        if wanted.is_empty() {
            break;
        }
        let (before, ready) = ((sent, received, ended), stream.readiness().events);
        if sent < total {
            match send(stream, &outgoing[sent..total.min(sent + size)]) {
                Ok(length) => sent += length,
                Err(error) => assert!(error == Errno::AGAIN && !ready.contains(PollFlags::OUT)),
            }
            if sent == total {
                stream.shutdown(Shutdown::Write).unwrap();
            }
        }
        match receive(stream, size) {
            Ok(bytes) => {
                assert_eq!(bytes, outgoing[received..received + bytes.len()]);
                (received, ended) = (received + bytes.len(), bytes.is_empty());
            }
            Err(error) => assert!(error == Errno::AGAIN && !ready.contains(PollFlags::IN)),
        }
        if before == (sent, received, ended) {
            waker.wait(stream, wanted);
        }
    }
    assert_eq!(received, total);
}

fn run(setup: &Setup, total: usize, sizes: &[usize], stutter: bool) {
    let (a, b, fabric) = setup.connect();
    std::thread::scope(|scope| {
        // Each end closes as soon as it is done, so its last bytes may leave in the background.
        let ends = [a, b].map(|stream| scope.spawn(move || exchange(&stream, total, sizes)));
        while stutter && !ends.iter().all(|end| end.is_finished()) {
            for (side, paused) in [(0, true), (1, true), (0, false), (1, false)] {
                fabric.pause(side, paused);
                fabric.wire.lock().ports[side].delay_events(paused);
                std::thread::sleep(Duration::from_micros(50));
            }
        }
    });
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        max_shrink_iters: 0,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn streams_arrive_intact(
        mode in prop_oneof![Just(Mode::Immediate), Just(Mode::Send)],
        send_buffer in prop::option::of(0..20_000u32),
        receive_buffer in prop::option::of(prop_oneof![0..9u32, 9..20_000u32]),
        queues in prop::array::uniform2(prop::option::of(0..40u32)),
        sizes in prop::collection::vec(prop_oneof![1..100usize, 1..100_000usize], 1..5),
        stutter in any::<bool>(),
    ) {
        let [send_queue, receive_queue] = queues;
        let options = Options { send_buffer, receive_buffer, send_queue, receive_queue, ..Options::default() };
        let total = receive_buffer.map_or(300_000, |size| (size as usize * 50).clamp(300, 100_000));
        run(&Setup { mode, ..Setup::new(&options) }, total, &sizes, stutter);
    }
}

#[test]
fn the_send_queues_counters_wrap() {
    let (a, b, fabric) = Setup { mode: Mode::Send, ..Setup::new(&Options::default()) }.connect();
    for position in 0..70_000 {
        assert_eq!((send(&a, &[byte_at(position)]), receive(&b, 9)), (Ok(1), Ok(vec![byte_at(position)])));
    }
    assert!(fabric.wire.lock().ports[0].messages >= 70_000);
}
