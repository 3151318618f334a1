//! An unreliable datagram queue pair, and the address handles that it sends to.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::io::Errno;

use super::completion_queue::CompletionQueue;
use super::declarations::*;
use super::domain::Region;
use super::{Completion, Domain, Id, PathRecord, check, created};
use sys::memory::Mapping;

/// The work request id of every send. A receive's id is the offset of its buffer.
const SEND: u64 = u64::MAX;

/// How far `index_of` searches past the first match. The kernel adds a GID's entries for both RoCE versions together,
/// so they are close in the table.
const VERSIONS_APART: usize = 16;

pub struct AddressHandle {
    raw: NonNull<ibv_ah>,
    domain: Arc<Domain>,
}

// SAFETY: verbs objects belong to no thread.
unsafe impl Send for AddressHandle {}
// SAFETY: it never changes.
unsafe impl Sync for AddressHandle {}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: each send holds its handle until it completes, so none is using this one.
        unsafe { (self.domain.device.library.call.ibv_destroy_ah)(self.raw.as_ptr()) };
    }
}

pub struct DatagramQueuePair {
    raw: NonNull<ibv_qp>,
    /// The address handle of each send that has not completed, oldest first. The device needs it until then.
    in_flight: VecDeque<Arc<AddressHandle>>,
    /// The last source GID that was looked up, and its index.
    source: Option<([u8; 16], u8)>,
    completions: CompletionQueue,
    region: Region,
    id: Arc<Id>,
}

// SAFETY: verbs objects belong to no thread.
unsafe impl Send for DatagramQueuePair {}

impl DatagramQueuePair {
    /// `id` must be bound to a device's address.
    pub fn new(id: Id, memory: &Arc<Mapping>, sends: u32, receives: u32) -> Result<Self, Errno> {
        let id = Arc::new(id);
        let domain = Domain::new(&id)?;
        let region = Region::new(&domain, memory, 0..memory.span().len(), IBV_ACCESS_LOCAL_WRITE)?;
        let completions = CompletionQueue::new(&domain, sends + receives, None)?;
        let mut attributes = ibv_qp_init_attr {
            qp_context: ptr::null_mut(),
            send_cq: completions.raw.as_ptr(),
            recv_cq: completions.raw.as_ptr(),
            srq: ptr::null_mut(),
            cap: ibv_qp_cap {
                max_send_wr: sends,
                max_recv_wr: receives,
                max_send_sge: 1,
                max_recv_sge: 2,
                max_inline_data: 0,
            },
            qp_type: IBV_QPT_UD,
            sq_sig_all: 1,
        };
        // SAFETY: the completion queue and the region, which holds the domain, outlive the queue pair.
        let raw = unsafe { id.create_queue_pair(domain.raw, &mut attributes) }?;
        Ok(Self { raw, in_flight: VecDeque::new(), source: None, completions, region, id })
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive and its number never changes.
        unsafe { self.raw.as_ref() }.qp_num
    }

    /// The index of `gid` in the port's GID table. RoCE lists a GID once for each version, and this picks the last
    /// entry: version 2, which the connection manager prefers too.
    fn index_of(&mut self, gid: [u8; 16]) -> Result<u8, Errno> {
        if let Some((_, index)) = self.source.filter(|(known, _)| *known == gid) {
            return Ok(index);
        }
        let (domain, port) = (&self.region.domain, self.id.port_number());
        let entry = |index: u8| {
            let mut entry = ibv_gid::default();
            // SAFETY: the context is open and the entry is writable.
            let result = unsafe {
                (domain.device.library.call.ibv_query_gid)(
                    domain.device.context.as_ptr(),
                    port,
                    index.into(),
                    &mut entry,
                )
            };
            (result == 0).then_some((index, entry.raw))
        };
        let mut table = (0..=u8::MAX).map_while(entry);
        let (first, _) = table.find(|(_, entry)| *entry == gid).ok_or(Errno::NOENT)?;
        let index =
            table.take(VERSIONS_APART).filter(|(_, entry)| *entry == gid).last().map_or(first, |(index, _)| index);
        self.source = Some((gid, index));
        Ok(index)
    }

    pub fn address_handle(&mut self, path: &PathRecord) -> Result<AddressHandle, Errno> {
        let mut attributes = path.address(self.id.port_number());
        if attributes.is_global != 0 {
            attributes.grh.sgid_index = self.index_of(path.sgid)?;
        }
        let domain = self.region.domain.clone();
        // SAFETY: the domain is alive and the attributes are complete.
        let raw = created(unsafe { (domain.device.library.call.ibv_create_ah)(domain.raw.as_ptr(), &mut attributes) })?;
        Ok(AddressHandle { raw, domain })
    }

    pub fn sends_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    pub fn post_send(&mut self, bytes: &Range<usize>, to: &Arc<AddressHandle>, queue_pair: u32) -> Result<(), Errno> {
        let post = self.completions.operations().post_send.ok_or(Errno::NOSYS)?;
        let mut element = self.region.element(bytes)?;
        let mut work = ibv_send_wr {
            wr_id: SEND,
            next: ptr::null_mut(),
            sg_list: &mut element,
            num_sge: 1,
            opcode: IBV_WR_SEND,
            send_flags: IBV_SEND_SIGNALED,
            imm_data: [0; 4],
            remote_addr: to.raw.as_ptr().expose_provenance() as u64,
            rkey: queue_pair,
            remote_qkey: RDMA_UDP_QKEY,
            _other_arms: [0; 9],
        };
        // SAFETY: the request is valid during the call, and its bytes and its handle outlive its completion.
        check(unsafe { post(self.raw.as_ptr(), &mut work, &mut ptr::null_mut()) })?;
        self.in_flight.push_back(to.clone());
        Ok(())
    }

    /// What does not fit `bytes` goes to `spill`.
    pub fn post_receive(&mut self, bytes: &Range<usize>, spill: &Range<usize>) -> Result<(), Errno> {
        let post = self.completions.operations().post_recv.ok_or(Errno::NOSYS)?;
        let mut elements = [self.region.element(bytes)?, self.region.element(spill)?];
        let (next, sg_list) = (ptr::null_mut(), elements.as_mut_ptr());
        let mut work = ibv_recv_wr { wr_id: bytes.start as u64, next, sg_list, num_sge: 2 };
        // SAFETY: the request is valid during the call, and its buffers lie in a region that outlives the queue pair.
        check(unsafe { post(self.raw.as_ptr(), &mut work, &mut ptr::null_mut()) })
    }

    /// Polls one batch, and stores its completions in `received`, except those of successful sends. Returns the size of
    /// the whole batch.
    pub fn poll(&mut self, received: &mut Vec<Completion>) -> Result<usize, Errno> {
        received.clear();
        self.completions.poll(received)?;
        let count = received.len();
        received.retain(|completion| completion.id != SEND || completion.failure.is_some());
        self.in_flight.drain(..self.in_flight.len().min(count - received.len()));
        Ok(count)
    }

    /// Empties the channel and asks for an event. Poll afterwards: earlier completions cause none.
    pub fn arm(&mut self) -> Result<(), Errno> {
        while self.completions.take_event() {}
        self.completions.request_event()
    }

    pub fn channel(&self) -> BorrowedFd<'_> {
        self.completions.fd()
    }
}

impl Drop for DatagramQueuePair {
    fn drop(&mut self) {
        // SAFETY: this is the id's queue pair, and `raw` is not used again.
        unsafe { self.id.destroy_queue_pair() };
    }
}
