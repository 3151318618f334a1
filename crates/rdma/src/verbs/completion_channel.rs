//! A completion channel: the descriptor that turns readable when an armed completion queue gets a completion.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::io::{Errno, ioctl_fionbio};

use super::declarations::{ibv_comp_channel, ibv_context};
use super::descriptor::Adopted;
use super::{Domain, Id, Library, created};
use sys::Fd;

pub(super) struct Channel {
    pub raw: NonNull<ibv_comp_channel>,
    field: Option<Adopted>,
    library: &'static Library,
}

impl Channel {
    /// Uses `spare` if that is on the domain's device.
    ///
    /// # Safety
    /// The domain must outlive the result.
    pub unsafe fn new(domain: &Domain, spare: Option<SpareChannel>) -> Result<Self, Errno> {
        match spare.filter(|spare| spare.id.context() == Some(domain.context)) {
            Some(spare) => Ok(spare.channel),
            // SAFETY: the domain keeps its context open.
            None => unsafe { Self::open(domain.library, domain.context) },
        }
    }

    /// # Safety
    /// `context` must stay open until the result is dropped.
    unsafe fn open(library: &'static Library, context: NonNull<ibv_context>) -> Result<Self, Errno> {
        // SAFETY: the context is open.
        let raw = created(unsafe { (library.call.ibv_create_comp_channel)(context.as_ptr()) })?;
        let mut channel = Self { raw, field: None, library };
        // SAFETY: the field lives until `drop`, which ends the adoption first.
        channel.field = Some(unsafe { Adopted::new(&raw mut (*raw.as_ptr()).fd) }?);
        ioctl_fionbio(channel.fd(), true)?;
        Ok(channel)
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.field.as_ref().map_or(Fd(-1).as_fd(), Adopted::as_fd)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.field = None;
        // SAFETY: the queue that used the channel is not used again. If a removed adapter has refused to
        // destroy that, the channel stays allocated, with a descriptor that nobody else will close.
        unsafe {
            if (self.library.call.ibv_destroy_comp_channel)(self.raw.as_ptr()) == libc::EBUSY {
                rustix::io::close(self.raw.as_ref().fd);
            }
        }
    }
}

/// A completion channel that is made before its completion queue, on one of the program's threads.
///
/// A new descriptor has the lowest free number until we move it. If the service thread made it, a program that expects
/// that number from its next `open` would get another. And if the program used `dup2` on that number meanwhile, we
/// would move the program's file away.
pub struct SpareChannel {
    channel: Channel,
    /// Keeps the device open. It must be the last field, so that it is dropped after the channel.
    id: Arc<Id>,
}

// SAFETY: verbs objects belong to no thread.
unsafe impl Send for SpareChannel {}

impl SpareChannel {
    /// On the device that `id` is bound to.
    pub fn new(id: &Arc<Id>) -> Result<Self, Errno> {
        let context = id.context().ok_or(Errno::NODEV)?;
        // SAFETY: the id keeps its context open.
        let channel = unsafe { Channel::open(id.library(), context) }?;
        Ok(Self { channel, id: id.clone() })
    }
}
