//! A device's protection domain, and the memory registered in it.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::io::Errno;

use super::declarations::{ibv_context, ibv_device_attr, ibv_mr, ibv_pd, ibv_sge};
use super::{Id, Library, check, created};
use crate::sys::memory::Mapping;

pub struct Domain {
    pub(super) library: &'static Library,
    pub(super) context: NonNull<ibv_context>,
    pub(super) raw: NonNull<ibv_pd>,
    max_queue: u32,
}

// SAFETY: verbs are thread-safe.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl Domain {
    /// A new domain on the device that `id` is bound to.
    pub fn new(id: &Id) -> Result<Self, Errno> {
        let (library, context) = (id.library(), id.context().ok_or(Errno::NODEV)?);
        if !library.knows(context.as_ptr()) {
            library.refresh_devices()?;
        }
        let mut limits = ibv_device_attr::default();
        // SAFETY: the id keeps the context open, and `limits` has the full size.
        check(unsafe { (library.call.ibv_query_device)(context.as_ptr(), &mut limits) })?;
        // SAFETY: as above.
        let raw = created(unsafe { (library.call.ibv_alloc_pd)(context.as_ptr()) })?;
        Ok(Self { library, context, raw, max_queue: limits.max_qp_wr.min(limits.max_cqe / 2).max(0) as u32 })
    }

    pub fn serves(&self, id: &Id) -> bool {
        id.context() == Some(self.context)
    }

    /// The deepest send queue and receive queue that can share a completion queue.
    pub fn max_queue(&self) -> u32 {
        self.max_queue
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: regions and queue pairs hold the domain, so none is left in it.
        unsafe { (self.library.call.ibv_dealloc_pd)(self.raw.as_ptr()) };
    }
}

pub(super) struct Region {
    raw: NonNull<ibv_mr>,
    range: Range<usize>,
    pub domain: Arc<Domain>,
    memory: Arc<Mapping>,
}

impl Region {
    pub fn new(domain: &Arc<Domain>, memory: &Arc<Mapping>, range: Range<usize>, access: c_int) -> Result<Self, Errno> {
        if range.is_empty() || range.end > memory.span().len() {
            return Err(Errno::INVAL);
        }
        let start = memory.span().as_ptr().wrapping_add(range.start).cast();
        // SAFETY: the range lies in the mapping, which the region keeps and which is only accessed as shared memory.
        let raw =
            created(unsafe { (domain.library.call.ibv_reg_mr)(domain.raw.as_ptr(), start, range.len(), access) })?;
        Ok(Self { raw, range, domain: domain.clone(), memory: memory.clone() })
    }

    pub fn remote_key(&self) -> u32 {
        // SAFETY: the registration is alive and its fields never change.
        unsafe { self.raw.as_ref() }.rkey
    }

    /// Describes a range of the mapping, which must lie in this region unless it is empty.
    pub fn element(&self, bytes: &Range<usize>) -> Result<ibv_sge, Errno> {
        if !bytes.is_empty() && (bytes.start < self.range.start || bytes.end > self.range.end) {
            return Err(Errno::FAULT);
        }
        Ok(ibv_sge {
            addr: self.memory.span().as_ptr().wrapping_add(bytes.start) as u64,
            length: u32::try_from(bytes.len()).map_err(|_| Errno::MSGSIZE)?,
            // SAFETY: the registration is alive and its fields never change.
            lkey: unsafe { self.raw.as_ref() }.lkey,
        })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the registration is ours and is not used again.
        unsafe { (self.domain.library.call.ibv_dereg_mr)(self.raw.as_ptr()) };
    }
}
