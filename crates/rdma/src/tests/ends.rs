//! Close, exit and fork.

use super::*;
use crate::accept_queue::AcceptQueue;

#[test]
fn close_delivers_the_backlog_and_then_frees_everything() {
    let (a, b, fabric) = connect();
    let total = overfill(&a);
    drop(a);
    assert_eq!(EventWaker::on(&b).drain(&b, usize::MAX), (total, Ok(())));
    drop(b);
    eventually(|| fabric.is_freed(0) && fabric.is_freed(1));
    assert!(fabric.wire.lock().ports.iter().all(|port| port.destroyed));
}

#[test]
fn the_queue_pair_outlives_its_disconnect_message() {
    let (a, b, fabric) = connect();
    fabric.pause(0, true);
    let (served, was_served) = std::sync::mpsc::channel();
    fabric.at(0, Point::BeforeRequestEvent, move || served.send(()).unwrap());
    drop(a);
    was_served.recv_timeout(HANG_LIMIT).unwrap();
    assert!(!fabric.wire.lock().ports[0].destroyed);
    fabric.pause(0, false);
    assert_eq!(EventWaker::on(&b).drain(&b, 1), (0, Ok(())));
    eventually(|| fabric.is_freed(0));
}

#[test]
fn on_iwarp_the_queue_pair_outlives_bytes_that_have_completed_but_not_arrived() {
    for (answers_reads, reset) in [(true, false), (true, true), (false, false)] {
        let setup = Setup { mode: Mode::Send, answers_reads, ..Setup::new(&Options::default()) };
        let (a, b, fabric) = setup.connect();
        if reset {
            assert_eq!(send(&b, b"unread"), Ok(6));
        }
        fabric.pause(0, true);
        assert_eq!(send(&a, &[7; 5000]), Ok(5000));
        drop(a);
        // The service thread handles closes in order. Once this second connection is freed, it has seen the first.
        let (later, _peer, witness) = Setup { hosts: setup.hosts, ..Setup::new(&Options::default()) }.connect();
        drop(later);
        eventually(|| witness.is_freed(0));
        assert!(!fabric.wire.lock().ports[0].destroyed);

        fabric.pause(0, false);
        let end = if reset { Err(Errno::CONNRESET) } else { Ok(()) };
        assert_eq!(EventWaker::on(&b).drain(&b, usize::MAX), (5000, end));
        if !answers_reads {
            drop(b);
        }
        eventually(|| fabric.is_freed(0));
    }
}

#[test]
fn two_ends_that_close_with_a_backlog_each_both_finish() {
    for notices_reset in [true, false] {
        let (a, b, fabric) = Setup { notices_reset, ..Setup::new(&Options::default()) }.connect();
        overfill(&a);
        overfill(&b);
        drop((a, b));
        eventually(|| fabric.is_freed(0) && fabric.is_freed(1));
    }
}

#[test]
fn the_last_connection_event_may_arrive_during_teardown() {
    let (a, b, fabric) = connect();
    let hook_fabric = fabric.clone();
    fabric.at(0, Point::Destroy, move || hook_fabric.report_disconnect(0));
    drop(a);
    eventually(|| fabric.is_freed(0));
    fabric.report_disconnect(0);
    assert_eq!((receive(&b, 9), b.take_error()), (Ok(vec![]), None));
}

#[test]
fn a_disconnect_event_that_overtakes_the_completions_is_no_reset() {
    let (a, b, fabric) = connect();
    (0..100).for_each(|_| assert_eq!(send(&a, b"x"), Ok(1)));
    a.shutdown(Shutdown::Both).unwrap();
    fabric.kill(0);
    assert_eq!((EventWaker::on(&b).drain(&b, usize::MAX), b.take_error()), ((100, Ok(())), None));
}

#[test]
fn exit_waits_for_accepted_bytes_while_other_calls_fail() {
    let setup = Setup::new(&Options::default());
    let (a, b, fabric) = setup.connect();
    let total = overfill(&a);
    std::thread::scope(|scope| {
        let exit = scope.spawn(|| {
            setup.hosts[0].finish();
            (fabric.wire.lock().ports[0].destroyed, send(&a, b"late"))
        });
        eventually(|| a.wake_fd().is_none());
        assert_eq!((receive(&a, 9), a.readiness().events), (Err(Errno::CONNABORTED), PollFlags::ERR));
        assert_eq!(EventWaker::on(&b).drain(&b, usize::MAX), (total, Ok(())));
        assert_eq!(exit.join().unwrap(), (true, Err(Errno::CONNABORTED)));
    });
    assert!(setup.hosts[0].service_handle().is_err());
}

#[test]
fn exit_does_not_wait_for_a_dead_peer() {
    let setup = Setup::new(&Options::default());
    let (a, _b, fabric) = setup.connect();
    overfill(&a);
    fabric.kill(1);
    setup.hosts[0].finish();
    assert!(fabric.wire.lock().ports[0].destroyed);
}

#[test]
fn the_service_ends_with_its_last_connection_and_starts_again() {
    let setup = Setup::new(&Options::default());
    for round in 0..200 {
        let (a, b, _) = setup.connect();
        let service = Arc::downgrade(&setup.hosts[0].service_handle().unwrap().service);
        drop(a);
        assert_eq!(EventWaker::on(&b).drain(&b, 1), (0, Ok(())));
        // Only some rounds wait for the thread to stop. The others race a new connection against its stopping.
        if round % 10 == 0 {
            eventually(|| service.strong_count() == 0);
        }
    }
}

#[test]
fn an_inherited_stream_fails_and_touches_nothing() {
    let setup = Setup::new(&Options::default());
    let (a, b, fabric) = setup.connect();
    setup.hosts[0].abandon();
    // Hold the simulator's lock, so that any verbs call by the inherited stream deadlocks the test.
    let wire = fabric.wire.lock();
    assert_eq!((send(&a, b"x"), receive(&a, 9)), (Err(Errno::OPNOTSUPP), Err(Errno::OPNOTSUPP)));
    assert_eq!((a.inherited(), a.readiness().events, a.wake_fd()), (true, PollFlags::ERR, None));
    drop(a);
    drop(wire);
    assert_eq!(b.readiness().events, PollFlags::OUT);
}

#[test]
fn the_backlog_is_bounded_and_closing_the_listener_resets_it() {
    let arrival = EventWaker::new();
    let queue = AcceptQueue::new(1, &Options::default(), arrival.clone());
    let [first, second] = [(); 2].map(|()| queue.reserve().unwrap());
    assert!(queue.reserve().is_none());
    let [(a, early, _), (b, late, _)] = [(); 2].map(|()| connect());
    queue.push(a.connection(), first);
    assert!(arrival.was_woken());
    queue.close();
    queue.push(b.connection(), second);
    for client in [early, late] {
        assert_eq!(EventWaker::on(&client).drain(&client, 1), (0, Err(Errno::CONNRESET)));
    }
    assert!(queue.pop().is_none() && queue.reserve().is_some());
}
