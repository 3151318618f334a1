//! Publishes each socket's path and counts for `rsrs stat`, by plain stores into shared memory.

mod table;

pub use table::{freeze, reset_in_child, retire};

use super::state::State;
use shared::reason::Reason;
use shared::statistics::{Detail, RDMA, SEE_LINK, SHM, Summary};
use std::net::IpAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use sys::tcp::Addresses;

/// Indexes a pair of byte counts.
#[derive(Clone, Copy)]
pub enum Flow {
    Sent,
    Received,
}

/// A socket's record. No copy may outlive the socket, since the next socket gets the same record.
#[derive(Clone, Copy)]
pub struct Entry {
    summary: &'static Summary,
    detail: &'static Detail,
}

impl Default for Entry {
    fn default() -> Self {
        Self { summary: &table::NOWHERE.0, detail: &table::NOWHERE.1 }
    }
}

#[inline(always)]
fn store_pair(words: &[AtomicU64; 2], [first, second]: [u64; 2]) {
    words[0].store(first, Relaxed);
    words[1].store(second, Relaxed);
}

impl Entry {
    pub fn new() -> Self {
        table::take().unwrap_or_default()
    }

    /// The socket was published when it got its lane, so this one store is all.
    #[inline(always)]
    pub fn set_shm(self, flow: Flow, bytes: u64) {
        self.detail.shm[flow as usize].store(bytes, Relaxed);
    }

    #[inline]
    fn detail(self) -> &'static Detail {
        self.summary.has_detail.store(1, Relaxed);
        self.detail
    }

    #[inline]
    pub fn set_tcp(self, bytes: [u64; 2]) {
        store_pair(&self.summary.tcp, bytes);
    }

    #[inline]
    pub fn set_rdma(self, bytes: [u64; 2]) {
        store_pair(&self.detail().rdma, bytes);
    }

    /// For threads that share no lock.
    #[inline]
    pub fn add_rdma(self, flow: Flow, bytes: u64) {
        self.detail().rdma[flow as usize].fetch_add(bytes, Relaxed);
    }

    /// Why the socket is not on RDMA, or `None` if it is.
    #[inline]
    pub fn set_link(self, reason: Option<Reason>) {
        self.detail().link.store(reason.map_or(RDMA, Reason::number), Relaxed);
    }

    fn set_addresses(self, Addresses { local, peer }: Addresses) {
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

    fn blank(self) {
        let Self { summary, detail } = self;
        summary.descriptor.store(0, Relaxed);
        if summary.has_detail.load(Relaxed) != 0 {
            detail.shm.iter().chain(&detail.rdma).chain([&detail.gate_wakeups]).for_each(|word| word.store(0, Relaxed));
            [&detail.link, &detail.has_addresses, &summary.has_detail].iter().for_each(|word| word.store(0, Relaxed));
        }
        self.set_tcp([0; 2]);
    }
}

impl State {
    /// Follows a change of the path, the reason or the descriptors. It takes no lock.
    pub fn publish(&self) {
        let entry = self.entry;
        let is_searching = self.promoted.is_some() && self.pinned.is_none() && self.share.is_none();
        let path = if is_searching { SEE_LINK } else { self.reason().map_or(SHM, Reason::number) };
        entry.summary.path.store(path, Relaxed);
        self.express.iter().for_each(|express| store_pair(&entry.detail().shm, [express.sent, express.received]));
        self.addresses.iter().for_each(|addresses| entry.set_addresses(**addresses));
        self.publish_counts();
        entry.summary.descriptor.store(self.fds.first().map_or(0, |fd| (fd.0 as u32).wrapping_add(1)), Release);
    }

    /// Follows a system call or a sleep, beside which these stores cost nothing.
    #[inline]
    pub fn publish_counts(&self) {
        // A datagram socket counts for itself.
        if self.pinned != Some(Reason::Udp) {
            self.entry.set_tcp([self.sent.bytes, self.received.bytes]);
        }
        self.entry.summary.sleeps.store(self.sleeps, Relaxed);
        if self.gate_wakeups != 0 {
            self.entry.detail().gate_wakeups.store(self.gate_wakeups, Relaxed);
        }
    }

    /// Like `publish_counts`, for a call of the program's: the first after a fork finds a blank record.
    #[inline]
    pub fn publish_call(&self) {
        table::share_after_fork();
        if self.entry.summary.descriptor.load(Relaxed) == 0 { self.publish() } else { self.publish_counts() }
    }

    pub(super) fn withdraw_entry(&mut self) {
        self.promoted.iter().for_each(|promoted| promoted.set_entry(Entry::default()));
        self.entry.blank();
        table::give_back(std::mem::take(&mut self.entry));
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
