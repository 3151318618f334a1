//! Our own context on an RDMA device. It is opened for the first id that is bound to the device, and closed with the last.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use super::declarations::{IBV_TRANSPORT_IWARP, ibv_context, ibv_device, ibv_device_attr};
use super::descriptor::Adopted;
use super::{Library, check, created, freeze};
use runtime::lock::Lock;
use sys::{Errno, Result};

/// A device's GUID, and the kernel's index for it. Software devices on one card can share a GUID.
pub(super) type DeviceName = (u64, u32);

/// This lock is taken only under `freeze`, so a child never inherits it locked.
static OPEN: Lock<Vec<(DeviceName, Weak<OpenDevice>)>> = Lock::new(Vec::new());

pub(super) struct OpenDevice {
    pub library: &'static Library,
    pub context: NonNull<ibv_context>,
    /// For commands, and for asynchronous events.
    files: Vec<Adopted>,
    next_vector: AtomicU32,
}

// SAFETY: verbs are thread-safe.
unsafe impl Send for OpenDevice {}
// SAFETY: as above.
unsafe impl Sync for OpenDevice {}

/// Whether the kernel takes our commands on this RDMA file. It does not once the caller's credentials have changed, in any
/// way, and a forked child has closed its copy.
pub(super) fn takes_commands(file: impl AsFd) -> bool {
    !matches!(rustix::io::write(file, &[]), Err(Errno::ACCESS | Errno::BADF))
}

/// Shows `action` the devices that libibverbs has a driver for. The caller holds `freeze`.
fn with_devices<R>(library: &Library, action: impl FnOnce(&[*mut ibv_device]) -> Result<R>) -> Result<R> {
    let mut count = 0;
    // SAFETY: `count` is writable.
    let list = created(unsafe { (library.call.ibv_get_device_list)(&mut count) })?;
    // SAFETY: the list has `count` entries until it is freed.
    let result = action(unsafe { std::slice::from_raw_parts(list.as_ptr(), count as usize) });
    // SAFETY: it is not used again. A context keeps its own device alive.
    unsafe { (library.call.ibv_free_device_list)(list.as_ptr()) };
    result
}

/// Loads the drivers, and fails unless one has a device.
pub(super) fn find_any(library: &Library) -> Result<()> {
    let _no_fork = freeze();
    with_devices(library, |devices| devices.first().map(drop).ok_or(Errno::NODEV))
}

impl OpenDevice {
    pub fn get(library: &'static Library, name: DeviceName) -> Result<Arc<Self>> {
        let _no_fork = freeze();
        let mut open = OPEN.lock();
        open.retain(|(_, device)| device.strong_count() != 0);
        let mut known = open.iter().filter(|(known, _)| *known == name).filter_map(|(_, device)| device.upgrade());
        if let Some(device) = known.find(|device| device.files.first().is_some_and(takes_commands)) {
            return Ok(device);
        }
        let device = Arc::new(Self::open(library, name)?);
        open.push((name, Arc::downgrade(&device)));
        Ok(device)
    }

    fn open(library: &'static Library, (guid, index): DeviceName) -> Result<Self> {
        let call = &library.call;
        // SAFETY: the devices are alive while they are shown.
        let context = with_devices(library, |devices| unsafe {
            let candidates = devices.iter().filter(|&&device| (call.ibv_get_device_guid)(device) == guid);
            let has_other_index = |device| library.device_index.is_some_and(|of| of(device) != index as c_int);
            let device = candidates.min_by_key(|&&device| has_other_index(device)).ok_or(Errno::NODEV)?;
            created((call.ibv_open_device)(*device))
        })?;
        // Each process starts at another vector, so that those with one connection spread too.
        let next_vector = AtomicU32::new(sys::process::owner() as u32);
        let (mut device, raw) = (Self { library, context, files: Vec::new(), next_vector }, context.as_ptr());
        // SAFETY: the fields live until `drop`, which ends the adoptions first.
        unsafe {
            for field in [&raw mut (*raw).cmd_fd, &raw mut (*raw).async_fd] {
                device.files.push(Adopted::new(field)?);
            }
        }
        Ok(device)
    }

    pub fn is_iwarp(&self) -> bool {
        // SAFETY: the context keeps its device alive.
        unsafe { (*(*self.context.as_ptr()).device).transport_type == IBV_TRANSPORT_IWARP }
    }

    /// The deepest send queue and receive queue that can share a completion queue.
    pub fn max_queue(&self) -> Result<u32> {
        let mut limits = ibv_device_attr::default();
        // SAFETY: the context is open, and `limits` has the full size.
        check(unsafe { (self.library.call.ibv_query_device)(self.context.as_ptr(), &mut limits) })?;
        Ok(limits.max_qp_wr.min(limits.max_cqe / 2).max(0) as u32)
    }

    /// The completion vector for a new queue. Each has an interrupt of its own, so taking turns spreads those over the cores.
    pub fn next_vector(&self) -> c_int {
        // SAFETY: the context is open, and the field never changes.
        let count = unsafe { (*self.context.as_ptr()).num_comp_vectors }.max(1) as u32;
        (self.next_vector.fetch_add(1, Ordering::Relaxed) % count) as c_int
    }
}

impl Drop for OpenDevice {
    fn drop(&mut self) {
        self.files.clear();
        // SAFETY: every object on the context holds the device, so none is left.
        unsafe { (self.library.call.ibv_close_device)(self.context.as_ptr()) };
    }
}
