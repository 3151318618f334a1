//! A completion queue with a completion channel of its own.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::io::Errno;

use super::completion_channel::CompletionChannel;
use super::declarations::{IBV_WC_SUCCESS, IBV_WC_WITH_IMM, ibv_context_ops, ibv_cq, ibv_wc};
use super::{BATCH, Completion, Domain, check, created};

pub(super) struct CompletionQueue {
    pub raw: NonNull<ibv_cq>,
    channel: CompletionChannel,
    domain: Arc<Domain>,
}

impl CompletionQueue {
    /// Uses the `spare` channel if that is on the domain's device.
    pub fn new(domain: &Arc<Domain>, entries: u32, spare: Option<CompletionChannel>) -> Result<Self, Errno> {
        let device = &domain.device;
        let spare = spare.filter(|spare| spare.device.context == device.context);
        let channel = spare.map_or_else(|| CompletionChannel::open(device.clone()), Ok)?;
        let (create, context, vector) =
            (device.library.call.ibv_create_cq, device.context.as_ptr(), device.next_vector());
        // SAFETY: the context is open and the channel belongs to it.
        let raw = created(unsafe { create(context, entries as c_int, ptr::null_mut(), channel.raw.as_ptr(), vector) })?;
        Ok(Self { raw, channel, domain: domain.clone() })
    }

    pub fn operations(&self) -> &ibv_context_ops {
        // SAFETY: the context outlives the queue, and its table never changes.
        unsafe { &(*self.domain.device.context.as_ptr()).ops }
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
        let text = unsafe { CStr::from_ptr((self.domain.device.library.call.ibv_wc_status_str)(failed.status)) };
        text.to_str().unwrap_or_default()
    }

    /// Takes one event from the channel, if it holds any.
    pub fn take_event(&mut self) -> bool {
        let call = &self.domain.device.library.call;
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
        unsafe { (self.domain.device.library.call.ibv_destroy_cq)(self.raw.as_ptr()) };
    }
}
