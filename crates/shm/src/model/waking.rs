//! Sleepers beside an open ring. Nothing here has a timer, so a lost wake-up is a deadlock. With `MUTE_DOORBELL` set, no
//! wake-up arrives, and these models must fail.

use super::futexes::is_muted;
use super::*;
use crate::WriteError;
use crate::bell::BellAddress;
use crate::layout::Bell;
use std::sync::atomic::Ordering::Relaxed;

/// A bell with its edge-triggered timerfd.
#[derive(Default)]
struct Doorbell {
    bell: Bell,
    is_rung: Mutex<bool>,
    rung: Condvar,
}

impl Doorbell {
    /// Returns whether that took a system call.
    fn ring(&self, address: BellAddress) -> bool {
        let must_wake = self.bell.post(address.place) && self.bell.claim_wake_up();
        if must_wake && !is_muted() {
            *self.is_rung.lock().unwrap() = true;
            self.rung.notify_all();
        }
        must_wake
    }

    fn sleep(&self) {
        if self.bell.fall_asleep() {
            let mut is_rung = self.is_rung.lock().unwrap();
            while !std::mem::take(&mut *is_rung) {
                is_rung = self.rung.wait(is_rung).unwrap();
            }
        }
        self.bell.wake_up();
    }
}

impl Receiver {
    fn nap(&mut self) {
        if let Some(nap) = self.lane.prepare_nap(self.kernel_received) {
            let segment = self.lane.segment();
            segment.futexes.wait(nap.word, nap.expected, || segment.inbound().shared.writer.tail.load(Relaxed) as u32);
        }
    }

    fn nap_for(&mut self, len: usize) {
        self.receive_while_open();
        while self.received.len() < len && !self.saw_end {
            self.nap();
            self.receive_while_open();
            loom::thread::yield_now();
        }
    }
}

impl Sender {
    fn send_and_wake(&mut self, message: &[u8]) -> Option<BellAddress> {
        self.send(message);
        self.lane.wake_reader().1
    }
}

#[test]
fn a_napping_reader_is_woken_by_each_write() {
    explore(|| {
        let (mut sender, mut receiver) = connect();
        let sender = loom::thread::spawn(move || {
            MESSAGES[..2].iter().for_each(|message| assert!(sender.send_and_wake(message).is_none()));
            sender.routes
        });
        receiver.nap_for(3);
        assert_eq!(receiver.received, b"abc");
        assert_eq!(sender.join().unwrap(), [true; 2], "a nap has closed the ring");
    });
}

#[test]
fn a_napping_reader_is_woken_by_a_write_to_the_kernel_and_by_the_end() {
    for shuts_down in [false, true] {
        explore(move || {
            let (mut sender, mut receiver) = connect();
            sender.recaller.segment.set_watched(false);
            let sender = loom::thread::spawn(move || match shuts_down {
                true => sender.shut_down(),
                false => sender.send(MESSAGES[0]),
            });
            receiver.nap_for(1);
            assert_eq!(receiver.received.len(), usize::from(!shuts_down));
            sender.join().unwrap();
        });
    }
}

/// The waiter looks only at the lanes whose places are marked, as epoll does.
#[test]
fn one_doorbell_tells_a_sleeper_of_two_lanes() {
    let system_calls = explore(|| {
        let doorbell = Rc::new(Doorbell::default());
        let [(first, one), (second, other)] = [connect(), connect()];
        let writers = [first, second].map(|mut sender| {
            let doorbell = doorbell.clone();
            loom::thread::spawn(move || sender.send_and_wake(MESSAGES[0]).is_some_and(|bell| doorbell.ring(bell)))
        });
        let (mut receivers, mut marked) = ([one, other], vec![0, 1]);
        loop {
            for place in marked.drain(..) {
                let receiver = &mut receivers[place as usize];
                receiver.lane.arm(BellAddress::new(0, place));
                receiver.take_from_ring(1);
            }
            if receivers.iter().all(|receiver| receiver.received == MESSAGES[0]) {
                return writers.map(|writer| usize::from(writer.join().unwrap())).iter().sum::<usize>();
            }
            doorbell.sleep();
            doorbell.bell.take_news(|place| marked.push(place));
        }
    });
    assert_eq!(system_calls, [0, 1, 2].into());
}

#[test]
fn a_writer_that_waits_for_room_is_woken_by_a_read_and_by_a_closed_ring() {
    for closes in [false, true] {
        explore(move || {
            let (mut sender, mut receiver) = connect();
            MESSAGES[..2].iter().for_each(|message| sender.send(message));
            let sender = loom::thread::spawn(move || {
                let mut source = Source::from_slice(MESSAGES[2]);
                while sender.lane.write(&mut source) == Err(WriteError::Behind) {
                    if let Some(nap) = sender.lane.prepare_nap_for_room(source.remaining()) {
                        let segment = sender.lane.segment();
                        segment.futexes.wait(nap.word, nap.expected, || {
                            segment.outbound().shared.reader.room_wanted.load(Relaxed)
                        });
                    }
                    loom::thread::yield_now();
                }
                source.remaining()
            });
            match closes {
                true => receiver.lane.close(),
                false => receiver.take_from_ring(3),
            }
            assert_eq!(sender.join().unwrap() != 0, closes);
        });
    }
}

/// In a model build, freeing the ring's pages zeroes them.
#[test]
fn freeing_an_idle_ring_wipes_no_byte_that_a_reader_gets() {
    explore(|| {
        let (mut sender, mut receiver) = connect();
        let recaller = sender.recaller.clone();
        let service = loom::thread::spawn(move || recaller.segment.release_memory());
        MESSAGES[..2].iter().for_each(|message| sender.send(message));
        service.join().unwrap();
        sender.send(MESSAGES[2]);
        sender.shut_down();
        receiver.block_for_the_rest();
        assert_eq!(receiver.received, STREAM);
    });
}
