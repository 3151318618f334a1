//! A protection domain, and the memory registered in it.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::mm::{Advice, madvise};

use super::declarations::{ibv_mr, ibv_pd, ibv_sge};
use super::device::OpenDevice;
use super::{Id, created, freeze};
use sys::memory::Mapping;

pub(super) fn page_size() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Maps zeroed pages for registration, which a forked child does not inherit. Otherwise the parent's next write after a
/// fork could copy a page, and the device would go on using the old one.
pub fn uninherited_mapping(length: usize) -> Result<Arc<Mapping>, Errno> {
    let memory = Mapping::private(length)?;
    // SAFETY: the advice covers exactly the mapping, which a child never touches.
    unsafe { madvise(memory.span().as_ptr().cast(), length, Advice::LinuxDontFork) }?;
    Ok(Arc::new(memory))
}

pub(super) struct Domain {
    pub raw: NonNull<ibv_pd>,
    pub device: Arc<OpenDevice>,
}

// SAFETY: verbs are thread-safe.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl Domain {
    /// A new domain on the device that `id` is bound to.
    pub fn new(id: &Id) -> Result<Arc<Self>, Errno> {
        let device = id.device()?;
        // SAFETY: the context is open.
        let raw = created(unsafe { (device.library.call.ibv_alloc_pd)(device.context.as_ptr()) })?;
        Ok(Arc::new(Self { raw, device }))
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: regions and queue pairs hold the domain, so none is left in it.
        unsafe { (self.device.library.call.ibv_dealloc_pd)(self.raw.as_ptr()) };
    }
}

pub(super) struct Region {
    raw: NonNull<ibv_mr>,
    range: Range<usize>,
    pub domain: Arc<Domain>,
    memory: Arc<Mapping>,
}

// SAFETY: verbs objects belong to no thread.
unsafe impl Send for Region {}
// SAFETY: it never changes.
unsafe impl Sync for Region {}

impl Region {
    pub fn new(domain: &Arc<Domain>, memory: &Arc<Mapping>, range: Range<usize>, access: c_int) -> Result<Self, Errno> {
        if range.is_empty() || range.end > memory.span().len() {
            return Err(Errno::INVAL);
        }
        let start = memory.span().as_ptr().wrapping_add(range.start).cast();
        let _no_fork = freeze();
        // SAFETY: the range lies in the mapping, which the region keeps and which is only accessed as shared memory.
        let raw = created(unsafe {
            (domain.device.library.call.ibv_reg_mr)(domain.raw.as_ptr(), start, range.len(), access)
        })?;
        Ok(Self { raw, range, domain: domain.clone(), memory: memory.clone() })
    }

    pub fn remote_key(&self) -> u32 {
        // SAFETY: the registration is alive and its fields never change.
        unsafe { self.raw.as_ref() }.rkey
    }

    pub fn local_key(&self) -> u32 {
        // SAFETY: the registration is alive and its fields never change.
        unsafe { self.raw.as_ref() }.lkey
    }

    /// Describes a range of the mapping, which must lie in this region unless it is empty.
    pub fn element(&self, bytes: &Range<usize>) -> Result<ibv_sge, Errno> {
        if !bytes.is_empty() && (bytes.start < self.range.start || bytes.end > self.range.end) {
            return Err(Errno::FAULT);
        }
        Ok(ibv_sge {
            addr: self.memory.span().as_ptr().wrapping_add(bytes.start) as u64,
            length: u32::try_from(bytes.len()).map_err(|_| Errno::MSGSIZE)?,
            lkey: self.local_key(),
        })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let _no_fork = freeze();
        // SAFETY: the registration is ours and is not used again.
        unsafe { (self.domain.device.library.call.ibv_dereg_mr)(self.raw.as_ptr()) };
    }
}
