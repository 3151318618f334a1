//! A completion queue with a completion channel of its own.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::io::{Errno, ioctl_fionbio};

use super::declarations::{IBV_WC_SUCCESS, IBV_WC_WITH_IMM, ibv_comp_channel, ibv_context_ops, ibv_cq, ibv_wc};
use super::descriptor::Adopted;
use super::{BATCH, Completion, Domain, check, created};
use crate::sys::Fd;

struct Channel {
    raw: NonNull<ibv_comp_channel>,
    field: Option<Adopted>,
    domain: Arc<Domain>,
}

impl Channel {
    fn new(domain: &Arc<Domain>) -> Result<Self, Errno> {
        // SAFETY: the domain's context is open.
        let raw = created(unsafe { (domain.library.call.ibv_create_comp_channel)(domain.context.as_ptr()) })?;
        let mut channel = Self { raw, field: None, domain: domain.clone() };
        // SAFETY: the field lives until `drop`, which ends the adoption first.
        channel.field = Some(unsafe { Adopted::new(&raw mut (*raw.as_ptr()).fd) }?);
        ioctl_fionbio(channel.fd(), true)?;
        Ok(channel)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.field.as_ref().map_or(Fd(-1).as_fd(), Adopted::as_fd)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.field = None;
        // SAFETY: the queue that used the channel is not used again. If a removed adapter has refused to
        // destroy that, the channel stays allocated, with a descriptor that nobody else will close.
        unsafe {
            if (self.domain.library.call.ibv_destroy_comp_channel)(self.raw.as_ptr()) == libc::EBUSY {
                rustix::io::close(self.raw.as_ref().fd);
            }
        }
    }
}

pub(super) struct CompletionQueue {
    pub raw: NonNull<ibv_cq>,
    channel: Channel,
}

impl CompletionQueue {
    pub fn new(domain: &Arc<Domain>, entries: u32) -> Result<Self, Errno> {
        let channel = Channel::new(domain)?;
        let (create, context) = (domain.library.call.ibv_create_cq, domain.context.as_ptr());
        // SAFETY: the context is open and the channel belongs to it.
        let raw = created(unsafe { create(context, entries as c_int, ptr::null_mut(), channel.raw.as_ptr(), 0) })?;
        Ok(Self { raw, channel })
    }

    pub fn operations(&self) -> &ibv_context_ops {
        // SAFETY: the context outlives the queue, and its table never changes.
        unsafe { &(*self.channel.domain.context.as_ptr()).ops }
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.channel.fd()
    }

    /// Appends at most [`BATCH`] completions.
    pub fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<(), Errno> {
        let poll = self.operations().poll_cq.ok_or(Errno::NOSYS)?;
        let mut batch = [MaybeUninit::<ibv_wc>::zeroed(); BATCH];
        // SAFETY: the queue is alive and the batch has room.
        let count = unsafe { poll(self.raw.as_ptr(), BATCH as c_int, batch.as_mut_ptr().cast()) };
        let polled = usize::try_from(count).ok().and_then(|count| batch.get(..count)).ok_or(Errno::IO)?;
        completions.extend(polled.iter().map(|entry| {
            // SAFETY: it holds only integers, zeroed where the provider set none.
            let entry = unsafe { entry.assume_init_ref() };
            Completion {
                id: entry.wr_id,
                failure: (entry.status != IBV_WC_SUCCESS).then(|| self.describe(entry)),
                length: entry.byte_len,
                immediate: (entry.wc_flags & IBV_WC_WITH_IMM != 0).then_some(entry.imm_data),
            }
        }));
        Ok(())
    }

    fn describe(&self, failed: &ibv_wc) -> &'static str {
        // SAFETY: it returns a string constant for any status, and the library is never unloaded.
        let text = unsafe { CStr::from_ptr((self.channel.domain.library.call.ibv_wc_status_str)(failed.status)) };
        text.to_str().unwrap_or_default()
    }

    /// Takes one event from the channel, if it holds any.
    pub fn take_event(&mut self) -> bool {
        let call = &self.channel.domain.library.call;
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive and non-blocking, and the outputs are writable.
        let taken = unsafe { (call.ibv_get_cq_event)(self.channel.raw.as_ptr(), &mut queue, &mut context) } == 0;
        if taken {
            // SAFETY: this is the channel's only queue. Destroying it would wait for the acknowledgement.
            unsafe { (call.ibv_ack_cq_events)(self.raw.as_ptr(), 1) };
        }
        taken
    }

    pub fn request_event(&mut self) -> Result<(), Errno> {
        let request = self.operations().req_notify_cq.ok_or(Errno::NOSYS)?;
        // SAFETY: the queue is alive.
        check(unsafe { request(self.raw.as_ptr(), 0) })
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pair is gone, and every event was acknowledged.
        unsafe { (self.channel.domain.library.call.ibv_destroy_cq)(self.raw.as_ptr()) };
    }
}
