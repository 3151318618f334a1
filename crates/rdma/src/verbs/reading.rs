//! RDMA Read, which only `rsrs ping` uses.

#![allow(dead_code, reason = "only the tool reads")]

use std::ops::Range;
use std::sync::Arc;

use rustix::io::Errno;

use super::declarations::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE, IBV_WR_RDMA_READ};
use super::domain::Region;
use super::{Id, Operation, QueuePair, Remote, SendRequest};
use sys::memory::Mapping;

/// Memory that the peer may read and write, and that our own reads fill.
pub struct Readable(Region);

impl Readable {
    pub fn new(queue_pair: &QueuePair, memory: &Arc<Mapping>) -> Result<Self, Errno> {
        let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
        Region::new(queue_pair.domain(), memory, 0..memory.span().len(), access).map(Self)
    }

    pub fn key(&self) -> u32 {
        self.0.remote_key()
    }

    /// Posts an RDMA Read from `from` into `bytes`. Its completion carries `id`.
    pub fn post_read(&self, on: &mut QueuePair, id: u64, from: Remote, bytes: Range<usize>) -> Result<(), Errno> {
        let element = self.0.element(&bytes)?;
        let request = SendRequest { id, operation: Operation::Send, bytes, ring: None, inline: false, signalled: true };
        on.post(&request, (IBV_WR_RDMA_READ, from, [0; 4]), element)
    }
}

impl Id {
    /// Connects, or accepts, so that each end may have one read under way.
    pub fn open_for_reads(&self, accepts: bool) -> Result<(), Errno> {
        let mut parameters = self.parameters(&[])?;
        (parameters.responder_resources, parameters.initiator_depth) = (1, 1);
        if accepts { self.accept_with(&parameters) } else { self.connect_with(&parameters) }
    }
}
