//! Work requests and completions. Local memory is named by offsets into the queue pair's mapping.

use std::ops::Range;

/// How many completions are polled, or receives posted, in one call.
pub const BATCH: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub sends: u32,
    pub receives: u32,
    pub inline: u32,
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
