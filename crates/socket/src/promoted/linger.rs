//! Keeps a closed socket open until the peer has its bytes.

use super::stream::{Stream, awaits_header};
use super::{Inner, Promoted, Unframer};
use rdma::promotion::{Inbound, NextInput};
use runtime::detach;
use runtime::log::warn;
use rustix::event::Timespec;
use rustix::fd::{AsFd, AsRawFd};
use std::time::Duration;
use sys::{Fd, clock, tcp};

/// How long a closed socket is kept for a peer that does not take its bytes.
const LINGER_LIMIT: Duration = Duration::from_secs(300);
const LINGER_PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// The kernel answers a header for a closed socket with a reset, and drops what it has yet to deliver.
fn must_linger(next: NextInput, inbound: &Inbound, stream: &mut Stream) -> bool {
    awaits_header(next, inbound, stream) && tcp::unacknowledged(stream.fd) > 1
}

impl Inner {
    pub(super) fn must_linger(&mut self, stream: &mut Stream) -> bool {
        must_linger(self.session.next(stream), &self.session.inbound, stream)
    }

    fn kept(&self) -> Option<Stream> {
        self.care.keeper.as_ref().map(|keeper| Stream::new(Fd(keeper.as_fd().as_raw_fd()), false))
    }

    pub(super) fn linger(&mut self) {
        if self.kept().is_some_and(|mut stream| !self.must_linger(&mut stream))
            || self.care.since.elapsed() >= LINGER_LIMIT
        {
            self.care.keeper = None;
        }
    }

    /// Leaves the socket with a process of our own, if some of its bytes have not even left.
    pub(super) fn linger_detached(&mut self, stream: &mut Stream) {
        let (fd, start) = (stream.fd, clock::now());
        if tcp::unsent(fd) <= 1 || !self.must_linger(stream) {
            return;
        }
        let started = self.share().and_then(|shared| {
            let mut unframer = Unframer { shared, stock: self.session.leftover() };
            detach::spawn(c"rsrs-linger", [fd.0, fd.0], || {
                while start.elapsed() < LINGER_LIMIT
                    && unframer
                        .step(fd, |inbound, stream, stock| must_linger(inbound.advance(stream, stock), inbound, stream))
                {
                    let _ = rustix::thread::nanosleep(&LINGER_PAUSE);
                }
            })
        });
        if let Err(error) = started {
            warn!("descriptor {}: cannot keep the socket until its bytes have left: {error}", fd.0);
        }
    }
}

impl Promoted {
    /// The process is ending, and with it the attendant.
    pub(super) fn linger_elsewhere(&self) {
        if self.inner.lock().care.keeper.is_some() {
            self.with(None, |inner, _| {
                inner.kept().iter_mut().for_each(|stream| inner.linger_detached(stream));
                inner.care.keeper = None;
            });
        }
    }
}
