//! One socket's record.

use crate::interface::{Direction, Path, RouteReport};
use runtime::published;
use shared::reason::Reason;
use shared::statistics::{Detail, RDMA, SEE_LINK, SHM, Summary};
use std::net::IpAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use sys::Fd;
use sys::tcp::Addresses;

/// Takes the writes of sockets that have no record, which spares every write a test.
#[allow(unsafe_code)]
// SAFETY: both structures consist of atomics, for which all-zero bytes are valid.
static NOWHERE: (Summary, Detail) = unsafe { std::mem::zeroed() };

/// No copy may outlive the socket, since the next socket gets the same record.
#[derive(Clone, Copy)]
pub struct Record {
    summary: &'static Summary,
    detail: &'static Detail,
}

#[inline(always)]
fn store_pair(words: &[AtomicU64; 2], [first, second]: [u64; 2]) {
    words[0].store(first, Relaxed);
    words[1].store(second, Relaxed);
}

impl Record {
    pub(super) fn new(summary: &'static Summary, detail: &'static Detail) -> Self {
        Self { summary, detail }
    }

    /// A record that nobody reads.
    pub fn unpublished() -> Self {
        Self::new(&NOWHERE.0, &NOWHERE.1)
    }

    pub(super) fn is_unpublished(self) -> bool {
        std::ptr::eq(self.summary, &NOWHERE.0)
    }

    /// The details have pages of their own, which a connection touches only when it has something to put there.
    #[inline]
    fn detail(self) -> &'static Detail {
        self.summary.has_detail.store(1, Relaxed);
        self.detail
    }

    #[inline]
    fn has_detail(self) -> bool {
        self.summary.has_detail.load(Relaxed) != 0
    }

    pub fn set_route(self, RouteReport { path, shm, rdma, publishes_own_path }: RouteReport) {
        let number = match path {
            _ if publishes_own_path => SEE_LINK,
            Path::Tcp(reason) => reason.number(),
            Path::Shm => SHM,
            Path::Rdma => {
                self.set_link(None);
                SEE_LINK
            }
        };
        self.summary.path.store(number, Relaxed);
        if path == Path::Shm || shm != [0; 2] {
            store_pair(&self.detail().shm, shm);
        }
        if rdma != [0; 2] {
            self.set_rdma(rdma);
        }
    }

    /// Stores a count, and returns by how much it has grown. A forked child's record is blank at first, and the count that
    /// the child has inherited is its parent's work.
    #[inline(always)]
    fn advance(self, word: &AtomicU64, count: u64) -> u64 {
        let before = word.load(Relaxed);
        word.store(count, Relaxed);
        if before == 0 && self.is_blank() { 0 } else { count.saturating_sub(before) }
    }

    /// `set_route` has marked the details as used, so a message through the ring touches only one cache line.
    #[inline(always)]
    pub fn set_shm(self, direction: Direction, bytes: u64) {
        let (own, lasting) = (&self.detail.shm[direction as usize], &self.detail.lasting_shm[direction as usize]);
        lasting.store(lasting.load(Relaxed).wrapping_add(self.advance(own, bytes)), Relaxed);
    }

    #[inline]
    pub fn set_rdma(self, bytes: [u64; 2]) {
        for (direction, word) in self.detail().rdma.iter().enumerate() {
            if let growth @ 1.. = self.advance(word, bytes[direction]) {
                published::count_rdma(direction, growth);
            }
        }
    }

    /// Why the socket is not on RDMA, or `None` if it is. Background threads call this without the socket's lock.
    #[inline]
    pub fn set_link(self, reason: Option<Reason>) {
        self.detail().link.store(reason.map_or(RDMA, Reason::number), Relaxed);
    }

    #[inline]
    pub fn set_counts(self, tcp: [u64; 2], sleeps: u64, gate_wakeups: u64) {
        store_pair(&self.summary.tcp, tcp);
        self.summary.sleeps.store(sleeps, Relaxed);
        if gate_wakeups != 0 {
            self.detail().gate_wakeups.store(gate_wakeups, Relaxed);
        }
    }

    pub fn set_addresses(self, addresses: Option<Addresses>) {
        let Some(Addresses { local, peer }) = addresses else {
            if self.has_detail() {
                self.detail.has_addresses.store(0, Relaxed);
            }
            return;
        };
        let detail = self.detail();
        for (end, address) in [local, peer].into_iter().enumerate() {
            let bits = match address.ip() {
                IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
                IpAddr::V6(address) => address.to_bits(),
            };
            store_pair(&detail.addresses[end], [(bits >> 64) as u64, bits as u64]);
            detail.ports[end].store(address.port(), Relaxed);
        }
        detail.has_addresses.store(1, Release);
    }

    /// Written last, because the tool skips a record without a descriptor.
    pub fn set_descriptor(self, fd: Option<Fd>) {
        self.summary.descriptor.store(fd.map_or(0, |fd| (fd.0 as u32).wrapping_add(1)), Release);
    }

    #[inline(always)]
    pub fn is_blank(self) -> bool {
        self.summary.descriptor.load(Relaxed) == 0
    }

    pub(super) fn blank(self) {
        let Self { summary, detail } = self;
        summary.descriptor.store(0, Relaxed);
        if self.has_detail() {
            detail.shm.iter().chain(&detail.rdma).chain([&detail.gate_wakeups]).for_each(|word| word.store(0, Relaxed));
            [&detail.link, &detail.has_addresses].iter().for_each(|word| word.store(0, Relaxed));
        }
        store_pair(&summary.tcp, [0; 2]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn reasons_have_numbers_of_their_own_that_never_change() {
        let numbers: BTreeSet<_> = Reason::ALL.iter().map(|reason| reason.number()).collect();
        assert_eq!(numbers.len(), Reason::ALL.len());
        assert!(numbers.first() > Some(&SEE_LINK));
        assert_eq!(Reason::NotBusy.number(), 0x526c);
    }
}
