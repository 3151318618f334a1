//! Lock-step stress of the wake-up gate: real sockets and waits on simulated verbs.
//!
//! Each wait is a blocking call, a `poll` or an `epoll_wait`, by a seeded choice. `STRESS_ROUNDS` and
//! `STRESS_SEED` set the run, `RSRS_GATE` the mode, and `RSRS_SPIN_US=0` makes every wait a sleep.

mod calls;
mod rig;

use calls::{SEND_BUFFER, WINDOW};
use libc::{POLLIN, POLLOUT, POLLPRI};
use rdma::Stream;
use rig::{Rig, Totals, run};
use std::sync::Arc;
use sys::Errno;
use sys::buffer::{Sink, Source};

/// The stream's byte at an offset is the offset modulo this prime.
const PERIOD: usize = 251;
static PATTERN: [u8; PERIOD + WINDOW] = {
    let (mut bytes, mut offset) = ([0; _], 0);
    while offset < bytes.len() {
        bytes[offset] = (offset % PERIOD) as u8;
        offset += 1;
    }
    bytes
};

fn stream_at(offset: u64, len: usize) -> &'static [u8] {
    &PATTERN[offset as usize % PERIOD..][..len]
}

fn send_byte(far: &Stream, offset: u64) {
    assert_eq!(far.send(&mut Source::from_slice(stream_at(offset, 1))), Ok(1));
}

fn drain<'a>(far: &Stream, room: &'a mut [u8]) -> &'a [u8] {
    match far.receive(&mut Sink::from_slice(room), false) {
        Err(Errno::AGAIN) => &[],
        count => &room[..count.unwrap()],
    }
}

/// Starts the only reader of a connection, and returns the count of the bytes that it has checked.
fn spawn_reader(rig: &mut Rig, interests: &[(usize, i16)]) -> Arc<Totals> {
    let totals = Totals::new();
    let read = totals.clone();
    rig.spawn(interests, move |worker| {
        assert_eq!([worker.receive_byte()?], stream_at(read.get(), 1));
        read.add(1);
        Ok(())
    });
    totals
}

fn feed(far: &Stream, read: &Totals) {
    let offset = read.get();
    send_byte(far, offset);
    read.wait_for(offset + 1);
}

#[test]
fn pollin_and_pollout_under_back_pressure() {
    run(1, 1, |rig| {
        let (read, written) = (spawn_reader(rig, &[(0, POLLIN)]), Totals::new());
        let totals = written.clone();
        rig.spawn(&[(0, POLLOUT)], move |worker| {
            let bytes = stream_at(totals.get(), SEND_BUFFER);
            worker.perform(|fd, flags| calls::send(fd, bytes, flags)).map(|count| totals.add(count as u64))
        });
        let (mut room, mut drained) = (vec![0; WINDOW], 0);
        rig.play(|rig, _| {
            if rig.random.below(16) != 0 {
                return feed(&rig.far[0], &read);
            }
            let before = written.get();
            let bytes = drain(&rig.far[0], &mut room);
            assert!(bytes == stream_at(drained, bytes.len()));
            drained += bytes.len() as u64;
            written.wait_for(before + 1);
        });
    });
}

#[test]
fn a_waiter_beside_a_sender() {
    run(1, 1, |rig| {
        let read = spawn_reader(rig, &[(0, POLLIN)]);
        let (mut room, mut drained) = (vec![0; WINDOW], 0);
        rig.play(|rig, round| {
            send_byte(&rig.far[0], round - 1);
            rig.random.jitter();
            assert_eq!(calls::send(rig.near[0].fd(), stream_at(round - 1, 1), 0), Ok(1));
            read.wait_for(round);
            let bytes = drain(&rig.far[0], &mut room);
            assert!(bytes == stream_at(drained, bytes.len()));
            drained += bytes.len() as u64;
        });
    });
}

/// Each thread reads one connection and also waits for `POLLPRI` on the next, so it can take completions that the next
/// reader is waiting for.
fn overlap(rig: &mut Rig) {
    let count = rig.near.len();
    let reads: Vec<_> =
        (0..count).map(|own| spawn_reader(rig, &[(own, POLLIN), ((own + 1) % count, POLLPRI)])).collect();
    rig.play(|rig, _| {
        let chosen = rig.random.below(count as u64) as usize;
        feed(&rig.far[chosen], &reads[chosen]);
    });
}

#[test]
fn overlapping_sets() {
    run(3, 2, overlap);
}

#[test]
fn sixty_four_threads() {
    run(64, 16, overlap);
}

#[test]
fn several_readers() {
    const READERS: u64 = 4;
    run(1, READERS, |rig| {
        let (reads, sum) = (Totals::new(), Totals::new());
        for _ in 0..READERS {
            let (reads, sum) = (reads.clone(), sum.clone());
            rig.spawn(&[(0, POLLIN)], move |worker| {
                worker.await_turn()?;
                sum.add(worker.receive_byte()?.into());
                reads.add(1);
                Ok(())
            });
        }
        let mut expected = 0;
        rig.play(|rig, round| {
            rig.give_turns();
            for offset in (round - 1) * READERS..round * READERS {
                rig.random.jitter();
                send_byte(&rig.far[0], offset);
                expected += u64::from(stream_at(offset, 1)[0]);
            }
            reads.wait_for(round * READERS);
            assert_eq!(sum.get(), expected);
        });
    });
}

#[test]
fn several_writers() {
    // Together they write more than both buffers hold.
    const WRITERS: usize = 8;
    run(1, 16, |rig| {
        let writes = Totals::new();
        for name in 0..WRITERS {
            let (writes, block) = (writes.clone(), [name as u8; SEND_BUFFER]);
            rig.spawn(&[(0, POLLOUT)], move |worker| {
                worker.await_turn()?;
                assert_eq!(worker.perform(|fd, flags| calls::send(fd, &block, flags))?, block.len());
                writes.add(1);
                Ok(())
            });
        }
        let mut room = vec![0; WRITERS * SEND_BUFFER];
        rig.play(|rig, round| {
            rig.give_turns();
            let mut filled = 0;
            while filled < room.len() {
                std::thread::yield_now();
                rig.random.jitter();
                filled += drain(&rig.far[0], &mut room[filled..]).len();
            }
            writes.wait_for(round * WRITERS as u64);
            let blocks = room.chunks(SEND_BUFFER).filter(|block| block[1..] == block[..SEND_BUFFER - 1]);
            assert_eq!(blocks.fold(0, |names, block| names | 1 << block[0]), (1 << WRITERS) - 1);
        });
    });
}

#[test]
fn one_socket_twice_in_one_wait() {
    run(1, 1, |rig| {
        let (fd, read) = (rig.near[0].fd(), Totals::new());
        let (watch, totals) = (calls::Watch::poll_only(&[(fd, POLLIN), (fd, POLLPRI)]), read.clone());
        rig.spawn(&[(0, POLLIN)], move |_| {
            watch.poll();
            let count = calls::receive(fd, &mut [0], libc::MSG_DONTWAIT)?;
            totals.add(count as u64);
            if count == 0 { Err(Errno::PIPE) } else { Ok(()) }
        });
        rig.play(|rig, _| {
            // The byte has to arrive between the arming of the two entries.
            (0..rig.random.below(200)).for_each(|_| std::hint::spin_loop());
            feed(&rig.far[0], &read);
        });
    });
}
