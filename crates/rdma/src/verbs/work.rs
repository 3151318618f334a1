//! Work requests and completions. Local memory is named by offsets into the queue pair's mapping.

use std::ops::Range;
use std::sync::Arc;

use sys::memory::Mapping;

/// How many completions are polled, or receives posted, in one call.
pub const BATCH: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub sends: u32,
    pub receives: u32,
    pub inline: u32,
}

impl Capacity {
    /// This capacity, and then ever smaller ones. A device reports no limit for inline data, and can refuse queues that are
    /// within the limits that it does report, as when its entries are large or its memory is short.
    pub fn or_smaller(self) -> impl Iterator<Item = Self> {
        const LEAST_QUEUE: u32 = 32;
        const LEAST_INLINE: u32 = 16;
        let halve = |count: u32| (count / 2).max(LEAST_QUEUE).min(count);
        let halved = move |it: &Self| Self { sends: halve(it.sends), receives: halve(it.receives), ..*it };
        let depths =
            std::iter::successors(Some(self), move |it| (it.sends.max(it.receives) > LEAST_QUEUE).then(|| halved(it)));
        let less = |&inline: &u32| (inline != 0).then_some(if inline / 2 < LEAST_INLINE { 0 } else { inline / 2 });
        depths.flat_map(move |it| std::iter::successors(Some(it.inline), less).map(move |inline| Self { inline, ..it }))
    }
}

/// Memory that was registered for a queue pair after its first block.
pub struct AddedRing {
    pub id: u32,
    /// The peer's key, if it may write the ring.
    pub key: u32,
    pub memory: Arc<Mapping>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Write(Remote),
    WriteWithImmediate(Remote, [u8; 4]),
    Send,
    /// An RDMA Read of no bytes, which needs no key.
    EmptyRead,
}

#[derive(Clone, Debug)]
pub struct SendRequest {
    pub id: u64,
    pub operation: Operation,
    pub bytes: Range<usize>,
    /// The id of the added ring in which `bytes` lie, if they do.
    pub ring: Option<u32>,
    pub inline: bool,
    pub signalled: bool,
}

#[derive(Clone, Debug)]
pub struct ReceiveRequest {
    pub id: u64,
    pub bytes: Range<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct Completion {
    pub id: u64,
    /// Why the request failed. If it did, the fields below mean nothing.
    pub failure: Option<&'static str>,
    pub length: u32,
    pub immediate: Option<[u8; 4]>,
}
