//! Datagram rsockets. A datagram goes over the UDP socket until the peer's queue pair and the path to it are
//! known, and then over an unreliable datagram queue pair. Calls make all the progress, and none blocks.

mod exchange;
mod fabric;
mod port;

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;

use exchange::Exchange;
pub use exchange::{Arrival, DatagramPath};

use super::host::Host;
use super::{Observer, Options, RdmaReadiness};
use runtime::lock::Lock;
use sys::buffer::{Sink, Source};
use sys::{Errno, Fd, Result};

/// Every method is thread-safe. In a forked child each fails with EOPNOTSUPP.
pub struct Datagrams {
    host: &'static Host,
    /// An `Option` only so that `drop` can leak it in a forked child, where the verbs objects are the parent's.
    exchange: Option<Lock<Exchange>>,
    observer: Arc<dyn Observer>,
}

impl Datagrams {
    /// Takes over the traffic of the UDP socket `fd`.
    pub fn new(fd: Fd, options: Options, observer: Arc<dyn Observer>) -> Result<Self> {
        Ok(Self { host: Host::current(), exchange: Some(Lock::new(Exchange::new(fd, options)?)), observer })
    }

    fn call<R>(&self, call: impl FnOnce(&mut Exchange) -> R) -> Result<R> {
        let mut exchange = self.exchange.as_ref().filter(|_| !self.host.is_inherited()).ok_or(Errno::OPNOTSUPP)?.lock();
        let result = call(&mut exchange);
        let changed = std::mem::take(&mut exchange.changed);
        drop(exchange);
        if changed {
            self.observer.changed();
        }
        Ok(result)
    }

    /// Without a destination it goes to the connected peer.
    pub fn send(&self, payload: &Source, destination: Option<SocketAddr>) -> Result<DatagramPath> {
        self.call(|exchange| exchange.send(payload, destination))?
    }

    pub fn receive(&self, sink: &mut Sink, peek: bool) -> Result<Arrival> {
        self.call(|exchange| exchange.receive(sink, peek))?
    }

    pub fn next_length(&self) -> Result<usize> {
        self.call(Exchange::next_length)
    }

    pub fn readiness(&self) -> Result<RdmaReadiness> {
        self.call(Exchange::readiness)
    }

    /// Makes `wake_fd` turn readable at the next change. Check readiness afterwards.
    pub fn arm(&self) -> Result<()> {
        self.call(Exchange::arm)
    }

    pub fn wake_fd(&self) -> Result<RawFd> {
        self.call(|exchange| exchange.wake_fd())
    }

    /// Call it after a `connect` on the UDP socket, to read the socket's new addresses.
    pub fn follow_connect(&self) -> Result<()> {
        self.call(Exchange::read_addresses)?
    }

    pub fn shut_down_reading(&self) -> Result<()> {
        self.call(|exchange| {
            exchange.read_shut = true;
            exchange.note_input();
        })
    }

    pub fn take_error(&self) -> Result<Option<Errno>> {
        self.call(|exchange| exchange.error.take())
    }
}

impl Drop for Datagrams {
    fn drop(&mut self) {
        if self.host.is_inherited() {
            std::mem::forget(self.exchange.take());
        }
    }
}
