//! Decodes the records of a segment. Another process writes them, so any field may hold any value.

use super::connection::{Bytes, Counts, Path};
use super::segment::Segment;
use shared::reason::Reason;
use shared::statistics::{self as layout, Detail, FIRST_RECORD, RDMA, SEE_LINK, SHM, Summary};
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use sys::tcp::Addresses;

pub struct Record {
    pub fd: u32,
    pub path: Path,
    pub counts: Counts,
    /// `None` unless the library has had to look the addresses up for its own use.
    pub addresses: Option<Addresses>,
}

pub fn reason(number: u16) -> Option<Reason> {
    Reason::ALL.iter().copied().find(|reason| reason.number() == number)
}

fn pair(words: &[AtomicU64; 2]) -> [u64; 2] {
    words.each_ref().map(|word| word.load(Relaxed))
}

fn addresses(detail: &Detail) -> Addresses {
    let [local, peer] = [0, 1].map(|end| {
        let [high, low] = pair(&detail.addresses[end]).map(u128::from);
        SocketAddr::new(Ipv6Addr::from_bits(high << 64 | low).into(), detail.ports[end].load(Relaxed))
    });
    Addresses { local, peer }.canonical()
}

fn decode((summary, detail): (&Summary, &Detail)) -> Option<Record> {
    let fd = summary.descriptor.load(Acquire).checked_sub(1)?;
    // Read the details only if they are in use. Reading an untouched page would make the kernel allocate it.
    let detail = (summary.has_detail.load(Relaxed) != 0).then_some(detail);
    let path = match (summary.path.load(Relaxed), detail.map_or(0, |detail| detail.link.load(Relaxed))) {
        (_, RDMA) => Path::Rdma,
        (SHM, _) => Path::Shm,
        // It is busy, and has only just begun to look for its peer.
        (SEE_LINK, 0) => Path::Tcp(Some(Reason::NoPeerLibrary)),
        (SEE_LINK, number) | (number, _) => Path::Tcp(reason(number)),
    };
    let [shm, rdma] = detail.map(|detail| [pair(&detail.shm), pair(&detail.rdma)]).unwrap_or_default();
    let counts = Counts {
        bytes: Bytes([pair(&summary.tcp), shm, rdma]),
        sleeps: summary.sleeps.load(Relaxed),
        gate_wakeups: detail.map_or(0, |detail| detail.gate_wakeups.load(Relaxed)),
    };
    let addresses = detail.filter(|detail| detail.has_addresses.load(Acquire) != 0).map(addresses);
    Some(Record { fd, path, counts, addresses })
}

fn places(segment: &Segment) -> impl Iterator<Item = (&Summary, &Detail)> {
    (FIRST_RECORD..).map_while(|number| layout::record(segment.blocks(), number))
}

pub fn all(segment: &Segment) -> impl Iterator<Item = Record> {
    places(segment).filter_map(decode)
}

/// For each record, the bytes that all its sockets have sent and received on shared memory.
pub fn lasting_shm_bytes(segment: &Segment) -> impl Iterator<Item = [u64; 2]> {
    places(segment)
        .filter(|(summary, _)| summary.has_detail.load(Relaxed) != 0)
        .map(|(_, detail)| pair(&detail.lasting_shm))
}

/// Why all sockets without a record are on TCP, if the process says so.
pub fn general_reason(segment: &Segment) -> Option<Reason> {
    reason(segment.header().general_reason.load(Relaxed))
}

/// Whether the segment's last record has never been used. The library hands records out in order, so it has then
/// had a record for every socket that it tracks.
pub fn has_room(segment: &Segment) -> bool {
    let last = segment.blocks().last().and_then(|block| block.summaries.last());
    last.is_some_and(|summary| summary.path.load(Relaxed) == 0)
}
