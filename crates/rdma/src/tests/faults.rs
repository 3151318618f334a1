//! Verbs that fail, and peers that flood or fall silent.

use super::*;
use crate::KeepaliveTimes;
use crate::protocol::PromotionTag;
use crate::sim::Verb;
use crate::verbs::{Operation, Remote};

#[test]
fn a_verb_that_fails_resets_the_connection_which_can_still_be_closed() {
    for verb in [Verb::PostSend, Verb::PostReceive, Verb::Poll, Verb::RequestEvent] {
        let (a, b, fabric) = connect();
        fabric.wire.lock().ports[1].broken = Some(verb);
        send(&a, b"x").unwrap();
        let _ = send(&b, b"y").inspect_err(|&error| assert_eq!(error, Errno::CONNRESET));
        b.arm();
        assert!(b.readiness().events.contains(PollFlags::HUP), "{verb:?}");
        drop(b);
        eventually(|| fabric.is_freed(1));
        assert_eq!(EventWaker::on(&a).drain(&a, usize::MAX).1, Err(Errno::CONNRESET), "{verb:?}");
    }
}

#[test]
fn a_flood_of_control_messages_costs_each_call_a_bounded_number_of_polls() {
    let (a, b, fabric) = connect();
    let keepalive = Operation::WriteWithImmediate(Remote::default(), 0xe000_0001u32.to_be_bytes());
    (0..400).for_each(|_| fabric.wire.lock().inject(1, keepalive, &[]));
    fabric.wire.lock().ports[1].flood = Some(keepalive);
    assert_eq!(receive(&b, 9), Err(Errno::AGAIN));
    assert!(fabric.wire.lock().ports[1].polls < 100);
    fabric.wire.lock().ports[1].flood = None;
    assert_eq!((send(&a, b"x"), EventWaker::on(&b).drain(&b, 1)), (Ok(1), (1, Ok(()))));
}

#[test]
fn keepalives_go_on_while_the_application_polls_a_backlog() {
    let (a, _b, fabric) = connect();
    overfill(&a);
    fabric.pause(0, true);
    a.set_keepalive(Some(KeepaliveTimes { period: Duration::from_millis(5), patience: Duration::from_millis(5) }))
        .unwrap();
    let start = Instant::now();
    while !a.readiness().events.contains(PollFlags::ERR) {
        assert!(start.elapsed() < HANG_LIMIT);
    }
    assert_eq!(a.take_error(), Some(Errno::TIMEDOUT));
}

fn connect_a_silent_iwarp_client() -> (Stream, Stream, SimulatedFabric) {
    let setup =
        Setup { mode: Mode::Send, starts_paused: true, answers_reads: false, ..Setup::new(&Options::default()) };
    let (client, server, fabric) = setup.connect();
    fabric.wire.lock().ports[1].may_speak = true;
    (client, server, fabric)
}

#[test]
fn on_iwarp_a_keepalive_finds_out_that_a_silent_client_has_vanished() {
    let (_client, server, fabric) = connect_a_silent_iwarp_client();
    fabric.wire.lock().fail(0);
    let waker = EventWaker::on(&server);
    server.set_keepalive(Some(KeepaliveTimes { period: Duration::from_millis(5), patience: HANG_LIMIT })).unwrap();
    assert_eq!(waker.drain(&server, 1), (0, Err(Errno::TIMEDOUT)));
}

#[test]
fn on_iwarp_a_close_delivers_the_greeting_to_a_silent_client() {
    let (client, server, _) = connect_a_silent_iwarp_client();
    assert_eq!(send(&server, b"hello"), Ok(5));
    drop(server);
    assert_eq!(EventWaker::on(&client).drain(&client, usize::MAX), (5, Ok(())));
}

#[test]
fn a_link_on_a_removed_adapter_keeps_what_has_arrived_and_awaits_no_flush() {
    let promotion_tag = Some(PromotionTag { peer: [192, 0, 2, 1].into(), server_port: 7471 });
    let (a, b, fabric) = Setup::new(&Options { promotion_tag, ..Options::default() }).connect();
    send(&a, b"x").unwrap();
    fabric.wire.lock().ports[1].broken = Some(Verb::Disconnect);
    fabric.remove_device(1);
    assert!(fabric.wire.lock().ports[1].polls < 100);
    assert_eq!(receive(&b, 9), Ok(b"x".to_vec()));
}
