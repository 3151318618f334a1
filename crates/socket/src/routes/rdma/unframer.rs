//! Takes the headers out of a TCP stream, for the relay and for the process that keeps a closed socket open.

use super::shared_inbound::SharedInbound;
use super::tcp_channel::TcpChannel;
use crate::routes::relay::Decoder;
use rdma::promotion::{Inbound, Leftover, NextInput};
use sys::buffer::Sink;
use sys::{Fd, Result, tcp};

pub struct Unframer {
    shared: SharedInbound,
    leftover: Leftover,
}

impl Unframer {
    pub fn new(shared: SharedInbound, leftover: Leftover) -> Self {
        Self { shared, leftover }
    }

    /// Runs `body` on the reading state, under the lock that all holders of the socket share.
    pub fn with<R>(&mut self, fd: Fd, body: impl FnOnce(&mut Inbound, &mut TcpChannel, &mut Leftover) -> R) -> R {
        let mut inbound = Inbound::default();
        let guard = self.shared.load(&mut inbound);
        let result = body(&mut inbound, &mut TcpChannel::new(fd, false, false), &mut self.leftover);
        guard.store(&inbound);
        result
    }
}

impl Decoder for Unframer {
    fn receive(&mut self, fd: Fd, buffer: &mut [u8]) -> Result<usize> {
        let counts =
            self.with(fd, |inbound, tcp, leftover| inbound.receive(tcp, leftover, &mut Sink::from_slice(buffer)));
        counts.map(|[on_tcp, on_link]| on_tcp + on_link)
    }

    fn awaits_rest(&mut self, fd: Fd) -> bool {
        self.with(fd, Inbound::advance) == NextInput::Wait && tcp::unread(fd) != 0
    }

    fn has_ready(&mut self, fd: Fd) -> bool {
        matches!(self.with(fd, Inbound::advance), NextInput::Fast(_) | NextInput::Reset)
    }
}
