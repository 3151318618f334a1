//! What we know about the kernel socket's own connection.

use super::byte_count::ByteCount;
use super::probe::Probes;
use crate::interface::Direction;
use std::time::Duration;
use sys::tcp::{self, Addresses};
use sys::{Errno, Fd, Result, clock};

pub struct KernelStream {
    /// By `Direction`. A wait for input counts as a receiving call, since either may be asleep in the kernel.
    counts: [ByteCount; 2],
    /// The sent bytes that a ring had taken first. Reports leave them with the ring, whose counter must not run backwards.
    recalled: u64,
    /// The bytes sent and received on lanes, and on links, that the connection no longer has. Boxed, since most have had none.
    on_earlier_paths: Option<Box<[[u64; 2]; 2]>>,
    /// This end called `connect`. The kernel then counts its SYN as a byte.
    is_connector: bool,
    /// Looked up on first need, with the time of that.
    addresses: Option<Box<(Addresses, Duration)>>,
    has_stand_in: bool,
    deferred_error: Option<Errno>,
    probes: Probes,
}

impl KernelStream {
    pub(super) const NEW: Self = Self {
        counts: [ByteCount::new(Direction::Send), ByteCount::new(Direction::Receive)],
        recalled: 0,
        on_earlier_paths: None,
        is_connector: false,
        addresses: None,
        has_stand_in: false,
        deferred_error: None,
        probes: Probes::NEW,
    };

    #[inline(always)]
    pub fn probes(&mut self) -> &mut Probes {
        &mut self.probes
    }

    #[inline(always)]
    pub fn sent(&self) -> &ByteCount {
        &self.counts[Direction::Send as usize]
    }

    #[inline(always)]
    pub fn received(&self) -> &ByteCount {
        &self.counts[Direction::Receive as usize]
    }

    #[inline(always)]
    pub fn count(&mut self, direction: Direction) -> &mut ByteCount {
        &mut self.counts[direction as usize]
    }

    pub fn count_recalled(&mut self, bytes: usize) {
        self.recalled += bytes as u64;
        self.count(Direction::Send).add_recalled(bytes);
        // A count that was taken from the kernel meanwhile includes these bytes already.
        self.count(Direction::Send).distrust();
    }

    pub fn recalled(&self) -> u64 {
        self.recalled
    }

    /// Bytes sent and received, for reports.
    #[inline(always)]
    pub fn bytes(&self) -> [u64; 2] {
        [self.sent().bytes().saturating_sub(self.recalled), self.received().bytes()]
    }

    pub fn on_earlier_lanes(&self) -> [u64; 2] {
        self.on_earlier_paths.as_ref().map_or([0; 2], |bytes| bytes[0])
    }

    pub fn on_earlier_links(&self) -> [u64; 2] {
        self.on_earlier_paths.as_ref().map_or([0; 2], |bytes| bytes[1])
    }

    pub fn set_on_earlier_lanes(&mut self, bytes: [u64; 2]) {
        self.on_earlier_paths.get_or_insert_default()[0] = bytes;
    }

    pub fn set_on_earlier_links(&mut self, bytes: [u64; 2]) {
        self.on_earlier_paths.get_or_insert_default()[1] = bytes;
    }

    /// In the child of a fork, which has none of the threads that were inside calls.
    pub fn forget_calls(&mut self) {
        self.counts.iter_mut().for_each(ByteCount::forget_calls);
    }

    /// Another process may have moved bytes.
    pub fn distrust_counts(&mut self) {
        self.counts.iter_mut().for_each(ByteCount::distrust);
    }

    /// Makes a count exact again. `EAGAIN` means that this is not possible right now.
    #[inline]
    pub(super) fn recount(&mut self, fd: Fd, direction: Direction) -> Result<()> {
        let is_connector = self.is_connector;
        self.count(direction).recount(|| match direction {
            Direction::Send => tcp::bytes_written(fd, is_connector),
            Direction::Receive => tcp::bytes_read(fd),
        })
    }

    /// Whether our counts equal the kernel's, which rules out I/O past our hooks.
    pub fn has_seen_every_byte(&self, fd: Fd) -> Result<bool> {
        Ok(self.sent().matches(tcp::bytes_written(fd, self.is_connector)?)?
            && self.received().matches(tcp::bytes_read(fd)?)?)
    }

    pub fn is_connector(&self) -> bool {
        self.is_connector
    }

    /// Returns the old value.
    pub fn set_connector(&mut self, is_connector: bool) -> bool {
        std::mem::replace(&mut self.is_connector, is_connector)
    }

    /// The result is kept, because the kernel no longer tells the addresses of a connection that was reset.
    pub fn look_up_addresses(&mut self, fd: Fd) -> Option<Addresses> {
        if self.addresses.is_none() {
            self.addresses = Addresses::of(fd).ok().map(|addresses| Box::new((addresses, clock::monotonic())));
        }
        self.known_addresses()
    }

    pub fn known_addresses(&self) -> Option<Addresses> {
        self.addresses.as_deref().map(|(addresses, _)| *addresses)
    }

    /// For the log, which looks the addresses up at the connect or the first transfer.
    pub fn known_since(&self) -> Option<Duration> {
        self.addresses.as_deref().map(|(_, since)| *since)
    }

    pub fn set_addresses(&mut self, addresses: Addresses) {
        self.addresses = Some(Box::new((addresses, self.known_since().unwrap_or_else(clock::monotonic))));
    }

    /// Whether the kernel socket is a stand-in, whose addresses are not the connection's.
    pub fn has_stand_in(&self) -> bool {
        self.has_stand_in
    }

    pub fn note_stand_in(&mut self) {
        self.has_stand_in = true;
    }

    /// Whether anything is known of a connection that a later one could be mixed up with.
    pub fn has_had_peer(&self) -> bool {
        self.addresses.is_some() || self.bytes() != [0; 2]
    }

    pub fn forget_peer(&mut self) {
        (self.addresses, self.has_stand_in, self.deferred_error) = (None, false, None);
        self.probes = Probes::NEW;
    }

    /// Keeps an error for the next call. The kernel reports a connection's error only once, and this call has to
    /// return the bytes that it moved instead.
    pub fn defer_error(&mut self, error: Errno) {
        self.deferred_error = Some(error);
    }

    #[inline(always)]
    pub fn has_deferred_error(&self) -> bool {
        self.deferred_error.is_some()
    }

    #[inline(always)]
    pub fn take_deferred_error(&mut self) -> Option<Errno> {
        self.deferred_error.take()
    }
}
