//! Wake-ups, coalescing, and what the service thread does and leaves alone.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;

#[test]
fn a_completion_between_poll_and_arm_is_not_missed() {
    let (a, b, fabric) = connect();
    let waker = EventWaker::on(&b);
    fabric.pause(0, true);
    send(&a, b"x").unwrap();
    assert_eq!(b.readiness().events, PollFlags::OUT);
    waker.was_woken();
    let hook_fabric = fabric.clone();
    fabric.at(1, Point::BeforeRequestEvent, move || hook_fabric.pause(0, false));
    b.arm();
    assert!(waker.was_woken(), "arm did not poll again");
    assert!(!is_readable(Fd(b.wake_fd().unwrap())));
}

#[test]
fn only_arm_consumes_events_and_it_leaves_the_queue_armed() {
    let (a, b, _) = connect();
    let channel = Fd(b.wake_fd().unwrap());
    b.arm();
    for _ in 0..3 {
        assert!(!is_readable(channel));
        send(&a, b"x").unwrap();
        receive(&b, 9).unwrap();
        assert!(is_readable(channel));
        b.arm();
    }
}

#[test]
fn an_event_that_trails_its_completion_leaves_no_queue_unarmed() {
    let (a, b, fabric) = connect();
    let channel = Fd(b.wake_fd().unwrap());
    b.arm();
    fabric.wire.lock().ports[1].delay_events(true);
    send(&a, b"x").unwrap();
    receive(&b, 9).unwrap();
    b.arm();
    send(&a, b"y").unwrap();
    fabric.wire.lock().ports[1].delay_events(false);
    assert!(is_readable(channel));
    b.arm();
    assert!(!is_readable(channel));
    send(&a, b"z").unwrap();
    assert!(is_readable(channel));
}

#[test]
fn a_sleep_takes_one_event_and_requests_one() {
    let (a, b, fabric) = connect();
    for _ in 0..100 {
        b.arm();
        send(&a, b"x").unwrap();
    }
    assert_eq!(fabric.wire.lock().ports[1].channel_calls, 199);
}

#[test]
fn the_observer_hears_of_completions_with_no_lock_held_and_of_nothing_else() {
    struct Reentrant(std::sync::Weak<Stream>, AtomicUsize);
    impl Observer for Reentrant {
        fn changed(&self) {
            self.1.fetch_add(self.0.upgrade().unwrap().unread(), Ordering::Relaxed);
        }
    }
    let (a, b, _) = connect();
    let b = Arc::new(b);
    let observer = Arc::new(Reentrant(Arc::downgrade(&b), AtomicUsize::new(0)));
    b.observe(observer.clone());
    send(&a, b"abc").unwrap();
    for _ in 0..3 {
        b.readiness();
        b.arm();
    }
    assert_eq!(observer.1.load(Ordering::Relaxed), 3);
}

#[test]
fn a_reply_may_arrive_before_the_send_returns() {
    let (a, b, fabric) = connect();
    let b = Arc::new(b);
    let peer = b.clone();
    fabric.at(0, Point::AfterPostSend, move || {
        assert_eq!(receive(&peer, 1 << 20).unwrap().len(), 1 << 16);
        send(&peer, b"reply").unwrap();
    });
    assert_eq!((send(&a, &[0; 1 << 16]), receive(&a, 9)), (Ok(1 << 16), Ok(b"reply".into())));
    assert_eq!(send(&a, &[0; 1 << 20]), Ok(1 << 17), "the half that was advertised meanwhile is usable");
}

#[test]
fn small_writes_are_coalesced_and_leave_without_another_call() {
    let (a, b, fabric) = connect();
    let waker = EventWaker::on(&b);
    fabric.pause(0, true);
    (0..200).for_each(|_| assert_eq!(send(&a, &[1; 64]), Ok(64)));
    fabric.pause(0, false);
    assert_eq!(waker.drain(&b, 200 * 64), (200 * 64, Ok(())));
    assert!(fabric.wire.lock().ports[0].messages < 200);
}

#[test]
fn a_backlog_and_the_shutdown_behind_it_leave_without_another_call() {
    let (a, b, _) = Setup::new(&Options { receive_buffer: Some(64), ..Options::default() }).connect();
    let total = overfill(&a);
    a.shutdown(Shutdown::Write).unwrap();
    assert_eq!(EventWaker::on(&b).drain(&b, usize::MAX), (total, Ok(())));
}

#[test]
fn on_iwarp_a_greeting_waits_for_the_clients_first_message_and_then_leaves_by_itself() {
    let setup = Setup { mode: Mode::Send, starts_paused: true, ..Setup::new(&Options::default()) };
    let (client, server, fabric) = setup.connect();
    assert_eq!((send(&server, b"hello"), receive(&client, 9)), (Ok(5), Err(Errno::AGAIN)));
    fabric.pause(0, false);
    assert_eq!(EventWaker::on(&client).drain(&client, 5), (5, Ok(())));
}

#[test]
fn on_iwarp_the_whole_window_opens_without_a_call_by_the_server() {
    let setup = Setup { mode: Mode::Send, starts_paused: true, ..Setup::new(&Options::default()) };
    let (client, _server, fabric) = setup.connect();
    fabric.pause(0, false);
    let (waker, mut sent) = (EventWaker::on(&client), 0);
    while sent < 1 << 17 {
        waker.wait(&client, PollFlags::OUT);
        sent += send(&client, &[7; 1 << 16]).unwrap();
    }
    assert_eq!(sent, 1 << 17);
}

#[test]
fn the_service_thread_leaves_a_connection_without_backlog_alone() {
    let (a, b, fabric) = connect();
    let polls = || fabric.wire.lock().ports[0].polls;
    let before = polls();
    for _ in 0..10_000 {
        assert_eq!((send(&a, b"ping"), receive(&b, 9).map(drop)), (Ok(4), Ok(())));
        assert_eq!((send(&b, b"pong"), receive(&a, 9).map(drop)), (Ok(4), Ok(())));
    }
    assert_eq!(polls() - before, 20_000);
}
