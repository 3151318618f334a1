//! Memory of the program's that a peer may write.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::mm::{Advice, madvise};

use super::declarations::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_WRITE, ibv_mr};
use super::domain::page_size;
use super::{Domain, created, freeze};

/// A buffer that the program has passed to `riomap`.
#[derive(Clone, Copy)]
pub struct UserBuffer {
    start: *mut c_void,
    length: u32,
}

impl UserBuffer {
    /// # Safety
    /// The bytes may change at any moment until their registration ends, so nothing may assume otherwise.
    pub unsafe fn new(start: *mut c_void, length: u32) -> Self {
        Self { start, length }
    }

    pub fn address(&self) -> u64 {
        self.start.addr() as u64
    }

    pub fn length(&self) -> u32 {
        self.length
    }
}

pub(super) struct UserRegion {
    raw: NonNull<ibv_mr>,
    domain: Arc<Domain>,
}

impl UserRegion {
    pub fn new(domain: &Arc<Domain>, UserBuffer { start, length }: UserBuffer) -> Result<Self, Errno> {
        let (register, access) =
            (domain.device.library.call.ibv_reg_mr, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
        let _no_fork = freeze();
        // SAFETY: the kernel checks the range, and the creator of the buffer has allowed the writes.
        let raw = created(unsafe { register(domain.raw.as_ptr(), start, length as usize, access) })?;
        if domain.device.library.copies_on_fork {
            // If the program has called `ibv_fork_init` itself, registering has hidden these whole pages from forked
            // children, including unrelated data on them. Undo that.
            let before = start.addr() % page_size();
            // SAFETY: the advice restores the default.
            let _ = unsafe { madvise(start.wrapping_byte_sub(before), before + length as usize, Advice::LinuxDoFork) };
        }
        Ok(Self { raw, domain: domain.clone() })
    }

    pub fn key(&self) -> u32 {
        // SAFETY: the registration is alive and its fields never change.
        unsafe { self.raw.as_ref() }.rkey
    }
}

impl Drop for UserRegion {
    fn drop(&mut self) {
        let _no_fork = freeze();
        // SAFETY: the registration is ours and is not used again.
        unsafe { (self.domain.device.library.call.ibv_dereg_mr)(self.raw.as_ptr()) };
    }
}
