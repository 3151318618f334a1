//! Recall against every kind of reader. With `WEAKEN_RECALL` set, the step that claims bytes for a recall is not atomic, and
//! these models must fail.

use super::*;

/// The writer races with the reader. It sends `early` messages before that begins.
fn race_writer(shuts_down: bool, receive: fn(&mut Receiver)) {
    let with_early = |early: usize| {
        // With two preemptions, the race of one message takes half a minute, and that of several far longer.
        let is_full = std::env::var_os("TEST_FULL").is_some();
        let preemptions = if is_full && early + 1 == MESSAGES.len() { 2 } else { 1 };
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
