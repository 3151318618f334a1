//! Real streams and the real service thread, on simulated verbs.

mod background;
mod behaviour;
mod ends;
mod faults;
mod transfer;
mod window;

use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use super::protocol::Mode;
use super::sim::{self, Point, Setup, SimulatedFabric};
use super::{Observer, Options, Stream};
use sys::buffer::{Sink, Source};
use sys::{Errno, Fd, Result};

const HANG_LIMIT: Duration = Duration::from_secs(30);

fn connect() -> (Stream, Stream, SimulatedFabric) {
    Setup::new(&Options::default()).connect()
}

fn send(stream: &Stream, bytes: &[u8]) -> Result<usize> {
    stream.send(&mut Source::from_slice(bytes))
}

fn receive(stream: &Stream, room: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; room];
    let length = stream.receive(&mut Sink::from_slice(&mut bytes), false)?;
    bytes.truncate(length);
    Ok(bytes)
}

/// Sends small writes until none is taken, which leaves some bytes beyond the peer's window.
fn overfill(stream: &Stream) -> usize {
    let total = std::iter::from_fn(|| send(stream, &[7; 1000]).ok()).sum();
    assert!(stream.unsent() > 0);
    total
}

/// Waits until the service thread has made `condition` true.
fn eventually(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < HANG_LIMIT, "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn is_readable(fd: impl rustix::fd::AsFd) -> bool {
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

/// An eventfd that replaces the wake-up gate in these tests. It supports one sleeping thread.
struct EventWaker(OwnedFd);

impl Observer for EventWaker {
    fn changed(&self) {
        rustix::io::write(&self.0, &1u64.to_ne_bytes()).unwrap();
    }
}

impl EventWaker {
    fn new() -> Arc<Self> {
        Arc::new(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).unwrap()))
    }

    fn on(stream: &Stream) -> Arc<Self> {
        let waker = Self::new();
        stream.observe(waker.clone());
        waker
    }

    fn was_woken(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }

    fn wait(&self, stream: &Stream, wanted: PollFlags) {
        loop {
            self.was_woken();
            stream.arm();
            if stream.readiness().events.intersects(wanted) {
                return;
            }
            let channel = Fd(stream.wake_fd().unwrap());
            let mut fds = [PollFd::new(&channel, PollFlags::IN), PollFd::new(&self.0, PollFlags::IN)];
            assert_ne!(poll(&mut fds, Some(&HANG_LIMIT.try_into().unwrap())), Ok(0), "a wake-up was lost");
        }
    }

    /// Counts bytes until `wanted` have come or the stream ends, with the result of the last receive.
    fn drain(&self, stream: &Stream, wanted: usize) -> (usize, Result<()>) {
        let mut total = 0;
        while total < wanted {
            self.wait(stream, PollFlags::IN);
            match receive(stream, 1 << 16) {
                Ok(bytes) if !bytes.is_empty() => total += bytes.len(),
                end => return (total, end.map(drop)),
            }
        }
        (total, Ok(()))
    }
}
