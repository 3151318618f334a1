//! The application's handle on a connection.

use std::net::{Shutdown, SocketAddr};
use std::os::fd::RawFd;
use std::sync::Arc;

use rustix::event::PollFlags;

use super::connection::{ConnectionInfo, Health, RdmaConnection};
use super::host::Host;
use super::service::{Service, ServiceHandle};
use super::{KeepaliveTimes, Observer, Options, RdmaReadiness, Status, cm};
use crate::transport::{Reserve, Window};
use crate::verbs::UserBuffer;
use sys::buffer::{Sink, Source};
use sys::{Errno, Result, clock};

/// A direct rsocket. Every method is thread-safe and none blocks.
///
/// Dropping it closes it: unsent bytes and the disconnect message are finished in the background.
pub struct Stream {
    connection: Arc<RdmaConnection>,
    host: &'static Host,
    service: Arc<Service>,
}

impl Stream {
    pub(super) fn new(connection: Arc<RdmaConnection>, host: &'static Host, service_handle: &ServiceHandle) -> Self {
        Self { connection, host, service: service_handle.service.clone() }
    }

    /// Starts a connect, which ends within a deadline. ENODEV means that RDMA is not available.
    pub fn connect(local: Option<SocketAddr>, peer: SocketAddr, options: &Options) -> Result<Self> {
        let (host, remote) = (Host::usable(), cm::unmapped(peer));
        let source = cm::source_for(remote, local);
        let limit = match options.connect_limit {
            Some(limit) => limit,
            // The program keeps using TCP while a promotion dials, so even an unknown host gets the long timeout.
            None if options.promotion_tag.is_some() => {
                host.destinations.lock().time_limit(remote, clock::now()).map(|_| cm::KNOWN_HOST_LIMIT)?
            }
            None => host.destinations.lock().time_limit(remote, clock::now())?,
        };
        let library = host.library()?;
        let service_handle = host.service_handle()?;
        let (local, scheduler) =
            (local.unwrap_or(cm::wildcard_in_family_of(peer, 0)), service_handle.service.scheduler());
        let connection = service_handle.service.with_manager(library, |manager| {
            let info = ConnectionInfo { local, peer, options: options.clone() };
            let connection = RdmaConnection::new(scheduler, scheduler.new_token(), info, clock::now() + limit);
            manager.dial(&connection, source, remote, limit).map(|()| connection)
        })?;
        Ok(Self::new(connection, host, &service_handle))
    }

    /// The connection, or `None` in a forked child. There it belongs to the parent, and a thread that does not exist in
    /// the child may hold its lock.
    fn own(&self) -> Option<&RdmaConnection> {
        (!self.inherited()).then_some(&self.connection)
    }

    #[cfg(test)]
    pub(super) fn connection(&self) -> Arc<RdmaConnection> {
        self.connection.clone()
    }

    pub fn inherited(&self) -> bool {
        self.host.is_inherited()
    }

    /// Only the first observer is kept. It is not told of earlier changes.
    pub fn observe(&self, observer: Arc<dyn Observer>) {
        self.connection.observe(observer);
    }

    pub fn status(&self) -> Status {
        self.own().map_or(Status::Connected, RdmaConnection::status)
    }

    /// Accepted bytes are sent even if the application makes no further call. A small write is accepted whole or not at
    /// all.
    pub fn send(&self, source: &mut Source) -> Result<usize> {
        self.own().ok_or(Errno::OPNOTSUPP)?.send(source)
    }

    /// Takes all that is there, up to the sink's room. `Ok(0)` is the end of file.
    pub fn receive(&self, sink: &mut Sink, peek: bool) -> Result<usize> {
        self.own().ok_or(Errno::OPNOTSUPP)?.receive(sink, peek)
    }

    /// `riomap`. With an `offset`, the peer may write to the buffer at that offset, until `unmap` or the close.
    pub fn map(&self, user_buffer: UserBuffer, offset: Option<u64>) -> Result<()> {
        let connection = self.own().ok_or(Errno::OPNOTSUPP)?;
        match connection.map(user_buffer, offset) {
            Err(Errno::NOMEM) if self.service.free_idle_memory() => connection.map(user_buffer, offset),
            result => result,
        }
    }

    pub fn unmap(&self, address: u64, length: u32) -> Result<()> {
        self.own().ok_or(Errno::OPNOTSUPP)?.unmap(address, length)
    }

    /// `riowrite`: writes into the buffers that the peer has mapped. `Ok(0)` means that none contains `offset`.
    pub fn place(&self, source: &mut Source, offset: u64) -> Result<usize> {
        self.own().ok_or(Errno::OPNOTSUPP)?.place(source, offset)
    }

    pub fn readiness(&self) -> RdmaReadiness {
        let inherited = RdmaReadiness { events: PollFlags::ERR, input_edge: u64::MAX, output_edge: u64::MAX };
        self.own().map_or(inherited, RdmaConnection::readiness)
    }

    /// Empties the completion channel, asks for an event and polls again. Check readiness afterwards.
    pub fn arm(&self) {
        if let Some(connection) = self.own() {
            connection.arm();
        }
    }

    /// This connection's completion channel. Ask again before each sleep: the number can change.
    pub fn wake_fd(&self) -> Option<RawFd> {
        self.own()?.wake_fd()
    }

    pub fn shutdown(&self, how: Shutdown) -> Result<()> {
        self.own().ok_or(Errno::OPNOTSUPP)?.shutdown(how)
    }

    pub fn take_error(&self) -> Option<Errno> {
        self.own().map_or(Some(Errno::OPNOTSUPP), RdmaConnection::take_error)
    }

    pub fn unread(&self) -> usize {
        self.own().map_or(0, RdmaConnection::unread)
    }

    /// Accepted bytes that the device has not been given yet.
    pub fn unsent(&self) -> usize {
        self.own().map_or(0, RdmaConnection::unsent)
    }

    pub fn local_address(&self) -> SocketAddr {
        self.connection.info().local
    }

    pub fn peer_address(&self) -> SocketAddr {
        self.connection.info().peer
    }

    /// The values in effect, once connected.
    pub fn options(&self) -> Options {
        let options = &self.connection.info().options;
        Options { route: self.connection.route.get().copied().or(options.route), ..*options }
    }

    /// Turns keepalives on or off. If the peer's device leaves one unanswered, the stream ends with ETIMEDOUT.
    pub fn set_keepalive(&self, probing: Option<KeepaliveTimes>) -> Result<()> {
        self.own().ok_or(Errno::OPNOTSUPP).map(|connection| connection.set_keepalive(probing))
    }

    pub(super) fn health(&self) -> Health {
        self.own().map(RdmaConnection::health).unwrap_or_default()
    }

    pub(super) fn offer(&self, source: &mut Source) -> usize {
        self.own().map_or(0, |connection| connection.offer(source))
    }

    pub(super) fn adjust_window(&self, wanted: u8, reserve: Reserve) -> Window {
        self.own().map(|connection| connection.adjust_window(wanted, reserve)).unwrap_or_default()
    }

    pub(super) fn send_note(&self, note: u64, is_keep: bool) {
        self.own().inspect(|connection| connection.send_note(note, is_keep));
    }

    pub(super) fn take_note(&self) -> Option<u64> {
        self.own()?.take_note()
    }

    pub(super) fn copy_last_sent(&self, length: usize) -> Vec<u8> {
        self.own().map(|connection| connection.copy_last_sent(length)).unwrap_or_default()
    }

    pub(super) fn sever(&self) {
        self.own().inspect(|connection| connection.sever());
    }

    pub(super) fn release(&self) {
        self.own().inspect(|connection| connection.release(Errno::CONNABORTED));
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        match self.own() {
            Some(connection) => connection.close(false),
            None => std::mem::forget((self.connection.clone(), self.service.clone())),
        }
    }
}
