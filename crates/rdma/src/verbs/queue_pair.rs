//! A reliable connected queue pair, with its completion queue and registered memory.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::io::Errno;

use super::completion_queue::CompletionQueue;
use super::declarations::*;
use super::domain::{Region, uninherited_mapping};
use super::user_buffer::{UserBuffer, UserRegion};
use super::{
    AddedRing, BATCH, Capacity, Completion, CompletionChannel, Id, Operation, ReceiveRequest, RegisteredBlock, Remote,
    SendRequest, check,
};

pub struct QueuePair {
    raw: NonNull<ibv_qp>,
    capacity: Capacity,
    completions: CompletionQueue,
    user_regions: Vec<UserRegion>,
    rings: Vec<Region>,
    /// Declared after `user_regions` and `rings`, so that those are dropped first. They are registered in this block's domain, and
    /// the next connection that gets the block must not reach them.
    block: Arc<RegisteredBlock>,
    id: Arc<Id>,
}

// SAFETY: verbs objects belong to no thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// `block` must be on the id's device, and have no other queue pair.
    pub fn new(
        id: &Arc<Id>,
        block: &Arc<RegisteredBlock>,
        capacity: Capacity,
        spare: Option<CompletionChannel>,
    ) -> Result<Self, Errno> {
        let domain = &block.local.domain;
        let completions = CompletionQueue::new(domain, capacity.sends + capacity.receives, spare)?;
        let create = |capacity: Capacity| {
            let mut attributes = ibv_qp_init_attr {
                qp_context: ptr::null_mut(),
                send_cq: completions.raw.as_ptr(),
                recv_cq: completions.raw.as_ptr(),
                srq: ptr::null_mut(),
                cap: ibv_qp_cap {
                    max_send_wr: capacity.sends,
                    max_recv_wr: capacity.receives,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: capacity.inline,
                },
                qp_type: IBV_QPT_RC,
                sq_sig_all: 0,
            };
            // SAFETY: the completion queue and the block, which holds the domain, outlive the queue pair.
            let raw = unsafe { id.create_queue_pair(domain.raw, &mut attributes) }?;
            Ok::<_, Errno>((raw, Capacity { inline: attributes.cap.max_inline_data, ..capacity }))
        };
        let (raw, capacity) = capacity.or_smaller().find_map(|it| create(it).ok()).ok_or(Errno::NOMEM)?;
        let (user_regions, rings) = Default::default();
        Ok(Self { raw, capacity, completions, user_regions, rings, block: block.clone(), id: id.clone() })
    }

    pub fn remote_key(&self) -> u32 {
        self.block.exposed.remote_key()
    }

    /// What the device has granted.
    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    pub fn add_ring(&mut self, size: usize, is_exposed: bool) -> Result<AddedRing, Errno> {
        let memory = uninherited_mapping(size)?;
        let access = IBV_ACCESS_LOCAL_WRITE | if is_exposed { IBV_ACCESS_REMOTE_WRITE } else { 0 };
        let region = Region::new(self.domain(), &memory, 0..size, access)?;
        let region = self.rings.push_mut(region);
        Ok(AddedRing { id: region.local_key(), key: region.remote_key(), memory })
    }

    /// A request that still uses the ring then fails, and with it the queue pair.
    pub fn remove_ring(&mut self, id: u32) {
        self.rings.retain(|region| region.local_key() != id);
    }

    pub fn post_send(&mut self, request: &SendRequest) -> Result<(), Errno> {
        let action = match request.operation {
            Operation::Write(remote) => (IBV_WR_RDMA_WRITE, remote, [0; 4]),
            Operation::WriteWithImmediate(remote, word) => (IBV_WR_RDMA_WRITE_WITH_IMM, remote, word),
            Operation::Send => (IBV_WR_SEND, Remote::default(), [0; 4]),
            Operation::EmptyRead => (IBV_WR_RDMA_READ, Remote::default(), [0; 4]),
        };
        let region = match (request.ring, request.operation) {
            (Some(id), _) => self.rings.iter().find(|region| region.local_key() == id).ok_or(Errno::FAULT)?,
            // On iWARP the answer to a read is a write by the peer, so its target needs that right even for no bytes.
            (None, Operation::EmptyRead) => &self.block.exposed,
            (None, _) => &self.block.local,
        };
        let element = region.element(&request.bytes)?;
        self.post(request, action, element)
    }

    pub(super) fn post(
        &mut self,
        request: &SendRequest,
        (opcode, remote, imm_data): (std::ffi::c_uint, Remote, [u8; 4]),
        mut element: ibv_sge,
    ) -> Result<(), Errno> {
        let post = self.completions.operations().post_send.ok_or(Errno::NOSYS)?;
        let mut work = ibv_send_wr {
            wr_id: request.id,
            next: ptr::null_mut(),
            // On iWARP an RDMA Read needs exactly one scatter entry, even if it reads no bytes.
            num_sge: c_int::from(element.length > 0 || opcode == IBV_WR_RDMA_READ),
            sg_list: &mut element,
            opcode,
            send_flags: if request.inline { IBV_SEND_INLINE } else { 0 }
                | if request.signalled { IBV_SEND_SIGNALED } else { 0 },
            imm_data,
            remote_addr: remote.address,
            rkey: remote.key,
            remote_qkey: 0,
            _other_arms: [0; 9],
        };
        // SAFETY: the request is valid during the call, and its bytes lie in a region that outlives the queue pair.
        check(unsafe { post(self.raw.as_ptr(), &mut work, &mut ptr::null_mut()) })
    }

    pub fn post_receives(&mut self, requests: &[ReceiveRequest]) -> Result<(), Errno> {
        let post = self.completions.operations().post_recv.ok_or(Errno::NOSYS)?;
        for batch in requests.chunks(BATCH) {
            let unused = || ibv_recv_wr { wr_id: 0, next: ptr::null_mut(), sg_list: ptr::null_mut(), num_sge: 0 };
            let mut chain: [_; BATCH] = std::array::from_fn(|_| (unused(), ibv_sge::default()));
            let mut next = ptr::null_mut();
            for (request, (work, element)) in batch.iter().zip(&mut chain).rev() {
                *element = self.block.local.element(&request.bytes)?;
                *work =
                    ibv_recv_wr { wr_id: request.id, next, num_sge: c_int::from(element.length > 0), sg_list: element };
                next = work;
            }
            // SAFETY: the chain is valid during the call, and its buffers lie in a region that outlives the queue pair.
            check(unsafe { post(self.raw.as_ptr(), next, &mut ptr::null_mut()) })?;
        }
        Ok(())
    }

    /// Appends at most [`BATCH`] completions.
    pub fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<(), Errno> {
        self.completions.poll(completions)
    }

    pub fn take_event(&mut self) -> bool {
        self.completions.take_event()
    }

    pub fn request_event(&mut self) -> Result<(), Errno> {
        self.completions.request_event()
    }

    pub fn channel(&self) -> BorrowedFd<'_> {
        self.completions.fd()
    }

    pub(super) fn domain(&self) -> &Arc<super::Domain> {
        &self.block.local.domain
    }

    pub fn expose(&mut self, user_buffer: UserBuffer) -> Result<u32, Errno> {
        Ok(self.user_regions.push_mut(UserRegion::new(self.domain(), user_buffer)?).key())
    }

    pub fn withdraw(&mut self, key: u32) {
        self.user_regions.retain(|region| region.key() != key);
    }

    pub fn disconnect(&mut self) -> bool {
        self.id.disconnect()
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: this is the id's queue pair, and `raw` is not used again.
        unsafe { self.id.destroy_queue_pair() };
    }
}
