//! What a process publishes for `rsrs stat`. Any change needs a new `VERSION`.
//!
//! A segment is an array of `Block`s, with a `Header` in the place of the first one's summaries. All-zero bytes are an
//! unused record. The library bases no decision on any value but the switch, and the tool must cope with any.

use crate::reason::Reason;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

pub const VERSION: u32 = 2;
pub const MAGIC: u64 = u64::from_le_bytes(*b"rsrsstat");

/// Values of `path` and `link`. Any other is the `Reason::number` of a connection on TCP.
pub const SHM: u16 = 1;
pub const RDMA: u16 = 2;
/// In `path`: the connection is trying to get an RDMA link, and `Detail::link` says how that stands.
pub const SEE_LINK: u16 = 3;

const MOST_REASONS: usize = 64;

/// The fields from `switch` on are used only in a process's first segment.
#[repr(C)]
pub struct Header {
    pub magic: AtomicU64,
    pub version: AtomicU32,
    /// The `Reason::number` of the sockets that have no record, or zero.
    pub general_reason: AtomicU16,
    /// Not zero after `rsrs off`. The only field that the tool writes.
    pub switch: AtomicU32,
    /// The `RSRS_*` variables as the library has read them, each as `NAME=VALUE` and a zero byte. If they do not fit, the
    /// last byte is not zero.
    pub settings: [AtomicU8; 1364],
    pub shm_promotions: AtomicU64,
    pub rdma_promotions: AtomicU64,
    /// The `Reason::number` that each count of `demotions` is for.
    pub demotion_reasons: [AtomicU16; MOST_REASONS],
    pub demotions: [AtomicU64; MOST_REASONS],
    pub processors: [ProcessorTotals; 32],
}

/// A part of the process's totals. Threads add to that of their processor, so that they share no cache line.
#[repr(C, align(64))]
pub struct ProcessorTotals {
    pub tcp: [AtomicU64; 2],
    pub rdma: [AtomicU64; 2],
    pub recalls: AtomicU64,
    pub spin_ns: AtomicU64,
}

/// The part of a record that every socket uses. Each pair of counts holds bytes sent and bytes received.
#[repr(C)]
pub struct Summary {
    /// One of the socket's descriptor numbers plus one, so that zero marks an unused record.
    pub descriptor: AtomicU32,
    pub path: AtomicU16,
    pub has_detail: AtomicU16,
    pub tcp: [AtomicU64; 2],
    pub sleeps: AtomicU64,
}

/// The part of a record that a socket writes only when it has more to report, which sets `Summary::has_detail` for good.
#[repr(C)]
pub struct Detail {
    pub shm: [AtomicU64; 2],
    /// Like `shm`, but of all sockets that have had this record. A message through a ring is too cheap for an atomic addition
    /// to the process's totals.
    pub lasting_shm: [AtomicU64; 2],
    pub rdma: [AtomicU64; 2],
    pub gate_wakeups: AtomicU64,
    /// Written by the RDMA paths, which do not hold the socket's lock. `RDMA` here overrules `path`.
    pub link: AtomicU16,
    pub has_addresses: AtomicU16,
    /// The local port and the peer's port.
    pub ports: [AtomicU16; 2],
    /// Local and peer, as the high and low halves of IPv6 or IPv4-mapped addresses.
    pub addresses: [[AtomicU64; 2]; 2],
}

pub const RECORDS_IN_BLOCK: usize = 128;
/// The header takes the place of the records before it.
pub const FIRST_RECORD: usize = RECORDS_IN_BLOCK;

/// The details have pages of their own, which take no memory until a connection needs them.
#[repr(C)]
pub struct Block {
    pub summaries: [Summary; RECORDS_IN_BLOCK],
    pub details: [Detail; RECORDS_IN_BLOCK],
}

const _: () = assert!(size_of::<Summary>() == 32 && size_of::<Block>() == 16 * 1024);
const _: () = assert!(size_of::<Header>() == FIRST_RECORD * size_of::<Summary>() && Reason::ALL.len() <= MOST_REASONS);

/// The sizes of a process's segments, in the order in which it needs them.
pub const SEGMENT_BYTES: [usize; 7] = [1 << 16, 1 << 18, 1 << 20, 1 << 22, 1 << 24, 1 << 26, 1 << 28];

/// Record `number` of a segment. Numbers start at `FIRST_RECORD`.
pub fn record(blocks: &[Block], number: usize) -> Option<(&Summary, &Detail)> {
    let (block, index) = (blocks.get(number / RECORDS_IN_BLOCK)?, number % RECORDS_IN_BLOCK);
    Some((&block.summaries[index], &block.details[index]))
}
