//! A completion channel: the descriptor that turns readable when an armed completion queue gets a completion.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::io::{Errno, ioctl_fionbio};

use super::declarations::ibv_comp_channel;
use super::descriptor::Adopted;
use super::device::OpenDevice;
use super::{Id, created};
use sys::Fd;

/// It can be made before its completion queue, on one of the program's threads.
///
/// A new descriptor has the lowest free number until we move it. If the service thread made it, a program that expects
/// that number from its next `open` would get another. And if the program used `dup2` on that number meanwhile, we
/// would move the program's file away.
pub struct CompletionChannel {
    pub(super) raw: NonNull<ibv_comp_channel>,
    field: Option<Adopted>,
    pub(super) device: Arc<OpenDevice>,
}

// SAFETY: verbs objects belong to no thread.
unsafe impl Send for CompletionChannel {}

impl CompletionChannel {
    /// On the device that `id` is bound to.
    pub fn new(id: &Id) -> Result<Self, Errno> {
        Self::open(id.device()?)
    }

    pub(super) fn open(device: Arc<OpenDevice>) -> Result<Self, Errno> {
        // SAFETY: the context is open.
        let raw = created(unsafe { (device.library.call.ibv_create_comp_channel)(device.context.as_ptr()) })?;
        let mut channel = Self { raw, field: None, device };
        // SAFETY: the field lives until `drop`, which ends the adoption first.
        channel.field = Some(unsafe { Adopted::new(&raw mut (*raw.as_ptr()).fd) }?);
        ioctl_fionbio(channel.fd(), true)?;
        Ok(channel)
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.field.as_ref().map_or(Fd(-1).as_fd(), Adopted::as_fd)
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        self.field = None;
        // SAFETY: the queue that used the channel is not used again. If a removed adapter has refused to
        // destroy that, the channel stays allocated, with a descriptor that nobody else will close.
        unsafe {
            if (self.device.library.call.ibv_destroy_comp_channel)(self.raw.as_ptr()) == libc::EBUSY {
                rustix::io::close(self.raw.as_ref().fd);
            }
        }
    }
}
