//! Results and readiness, which are those of Linux TCP.

use super::*;
use crate::verbs::{Operation, Remote};

const IN: PollFlags = PollFlags::IN;
const OUT: PollFlags = PollFlags::OUT;
const AT_END: PollFlags = IN.union(OUT).union(PollFlags::RDHUP);
const HUNG_UP: PollFlags = AT_END.union(PollFlags::HUP);
const FAILED: PollFlags = HUNG_UP.union(PollFlags::ERR);

#[test]
fn a_receive_joins_messages_and_a_peek_keeps_them() {
    let (a, b) = sim::pair(&Options::default());
    assert_eq!((receive(&b, 9), b.readiness().events), (Err(Errno::AGAIN), OUT));
    assert_eq!((send(&a, b"ab"), send(&a, b""), send(&a, b"cd")), (Ok(2), Ok(0), Ok(2)));
    assert_eq!(b.receive(&mut Sink::discarding(9), true), Ok(4));
    assert_eq!((b.unread(), b.readiness().events), (4, IN | OUT));
    assert_eq!((receive(&b, 3), receive(&b, 3)), (Ok(b"abc".into()), Ok(b"d".into())));
    assert_eq!((a.local_address(), a.options().receive_queue), (b.peer_address(), Some(384)));
}

#[test]
fn shutdown_ends_one_direction_at_a_time() {
    let (a, b, _) = connect();
    send(&a, b"x").unwrap();
    a.shutdown(Shutdown::Write).unwrap();
    assert_eq!((send(&a, b"y"), a.readiness().events, b.readiness().events), (Err(Errno::PIPE), OUT, AT_END));
    assert_eq!((receive(&b, 9), receive(&b, 9)), (Ok(b"x".into()), Ok(vec![])));
    send(&b, b"z").unwrap();
    b.shutdown(Shutdown::Write).unwrap();
    assert_eq!((a.readiness().events, b.readiness().events), (HUNG_UP, HUNG_UP));
    assert_eq!((receive(&a, 9), a.shutdown(Shutdown::Both)), (Ok(b"z".into()), Err(Errno::NOTCONN)));
}

#[test]
fn shutting_down_reads_wakes_the_reader_and_tells_the_peer_nothing() {
    let (a, b, _) = connect();
    let waker = EventWaker::on(&a);
    a.shutdown(Shutdown::Read).unwrap();
    assert!(waker.was_woken());
    assert_eq!((receive(&a, 9), b.readiness().events), (Ok(vec![]), OUT));
}

#[test]
fn the_second_write_to_a_closed_peer_fails() {
    let (a, b, fabric) = connect();
    send(&a, b"x").unwrap();
    drop(a);
    eventually(|| fabric.is_freed(0));
    assert_eq!((b.readiness().events, receive(&b, 9), receive(&b, 9)), (AT_END, Ok(b"x".into()), Ok(vec![])));
    assert_eq!((send(&b, b"y"), b.readiness().events), (Ok(1), FAILED));
    assert_eq!((receive(&b, 9), send(&b, b"y"), b.readiness().events), (Ok(vec![]), Err(Errno::PIPE), HUNG_UP));
}

#[test]
fn a_dead_peer_is_a_reset_after_its_data() {
    let (a, b, fabric) = connect();
    let waker = EventWaker::on(&b);
    send(&a, b"x").unwrap();
    fabric.kill(0);
    assert!(waker.was_woken());
    assert_eq!((b.readiness().events, receive(&b, 9)), (FAILED, Ok(b"x".into())));
    assert_eq!((receive(&b, 9), receive(&b, 9), send(&b, b"y")), (Err(Errno::CONNRESET), Ok(vec![]), Err(Errno::PIPE)));
}

#[test]
fn closing_with_unread_bytes_resets_only_a_peer_that_would_notice() {
    for (notices_reset, end) in [(true, Err(Errno::CONNRESET)), (false, Ok(()))] {
        let (a, b, _) = Setup { notices_reset, ..Setup::new(&Options::default()) }.connect();
        let waker = EventWaker::on(&b);
        send(&b, b"unread").unwrap();
        send(&a, b"x").unwrap();
        drop(a);
        assert_eq!(waker.drain(&b, usize::MAX), (1, end));
    }
}

#[test]
fn small_writes_are_whole_and_large_ones_stop_at_the_window() {
    let setup = Setup::new(&Options { receive_buffer: Some(10_000), ..Options::default() });
    for (size, taken, unsent) in [(5_000, 10, 0), (3_000, 3_000, 2_990)] {
        let (a, _b, _) = setup.connect();
        assert_eq!((send(&a, &[0; 9_990]), send(&a, &vec![0; size]), a.unsent()), (Ok(9_990), Ok(taken), unsent));
        assert_eq!((send(&a, b"x"), a.readiness().events), (Err(Errno::AGAIN), PollFlags::empty()));
    }
}

#[test]
fn edges_grow_only_when_readiness_changes() {
    let (a, b, _) = connect();
    let (writer, reader) = (a.readiness(), b.readiness());
    send(&a, b"x").unwrap();
    assert_eq!(a.readiness(), writer);
    let first = b.readiness();
    assert!(first.input_edge > reader.input_edge && b.readiness() == first);
    assert!(send(&a, &[0; 1 << 20]).unwrap() < 1 << 20);
    assert!(b.readiness().input_edge > first.input_edge);
    assert_eq!(a.readiness().output_edge, writer.output_edge);
    receive(&b, 1 << 20).unwrap();
    assert!(a.readiness().output_edge > writer.output_edge);
}

#[test]
fn a_bad_message_fails_the_connection_and_nothing_after_it_is_delivered() {
    let write = |word: u32| Operation::WriteWithImmediate(Remote::default(), word.to_be_bytes());
    for (mode, bad, bytes) in [
        (Mode::Immediate, write(0x1fff_ffff), &[][..]),
        (Mode::Immediate, Operation::Send, &[]),
        (Mode::Send, Operation::Send, &[1, 0]),
    ] {
        let (a, b, fabric) = Setup { mode, ..Setup::new(&Options::default()) }.connect();
        send(&a, b"before").unwrap();
        fabric.wire.lock().inject(1, bad, bytes);
        send(&a, b"after").unwrap();
        assert_eq!((receive(&b, 99), receive(&b, 99)), (Ok(b"before".into()), Err(Errno::CONNRESET)));
    }
}

#[test]
fn a_bad_key_fails_the_connection() {
    let (a, _b, fabric) = connect();
    fabric.wire.lock().revoke_key(1);
    assert_eq!((send(&a, b"x"), a.take_error(), a.take_error()), (Ok(1), Some(Errno::CONNRESET), None));
}

#[test]
fn a_removed_device_is_let_go_and_unread_bytes_survive() {
    let (a, b, fabric) = connect();
    send(&a, b"x").unwrap();
    fabric.remove_device(1);
    assert!(fabric.wire.lock().ports[1].destroyed && b.wake_fd().is_none());
    assert_eq!((receive(&b, 9), receive(&b, 9)), (Ok(b"x".into()), Err(Errno::CONNRESET)));
}
