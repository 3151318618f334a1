//! Takes a queue pair through its states, with the attributes that the connection manager has worked out.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};
use std::ptr::NonNull;

use super::declarations::*;
use super::ucma::{CommandFile, ConnectParameters, IdHandle};
use super::{Library, check, created};
use sys::Result;

/// The largest retry count. For "receiver not ready" it means retrying for ever, which the rsocket protocol needs.
pub(super) const RETRIES: u8 = 7;
/// A sender that finds no receive posted tries again after 10 ms. The kernel's choice is 655 ms.
const NOT_READY_PAUSE: u8 = 20;

/// How long a sender waits for an acknowledgement before each of its retries: 4.096 µs times two to this power. The kernel's
/// choice depends on its version and the route, and can be seconds.
#[derive(Clone, Copy, Default)]
pub enum AckTimeout {
    /// 67 ms. A promoted connection survives a few lost packets before it takes its peer for silent, and goes on over TCP if
    /// the device gives up.
    Short = 14,
    /// 1.07 s, so the device gives up after an outage of 9 s. That is the end of a direct rsocket.
    #[default]
    Long = 18,
}

impl AckTimeout {
    /// Soft-RoCE retries for ever with the largest count. A promoted connection needs its device to give up: if the link is cut
    /// while it carries no bytes, nothing else notices, and it would count as promoted for as long as the cut lasts.
    fn retries(self) -> u8 {
        match self {
            Self::Short => RETRIES - 1,
            Self::Long => RETRIES,
        }
    }
}

/// What we set on purpose.
#[derive(Clone, Copy, Default)]
pub(super) struct Tuning {
    pub ack_timeout: AckTimeout,
    /// For the packets that this end sends. Otherwise they have the class of the route, which the connecting end has chosen.
    pub traffic_class: Option<u8>,
}

/// An id's queue pair. Dropping this destroys it.
pub(super) struct ManagedQueuePair {
    pub raw: NonNull<ibv_qp>,
    library: &'static Library,
}

// SAFETY: verbs objects belong to no thread.
unsafe impl Send for ManagedQueuePair {}

impl ManagedQueuePair {
    /// Receives can be posted at once. One for datagrams is also ready to send.
    ///
    /// # Safety
    /// The domain, and all that `attributes` points to, must outlive the result.
    pub unsafe fn new(
        library: &'static Library,
        (file, id): (&CommandFile, IdHandle),
        domain: NonNull<ibv_pd>,
        attributes: &mut ibv_qp_init_attr,
    ) -> Result<Self> {
        // SAFETY: the caller vouches for the domain and the attributes.
        let raw = created(unsafe { (library.call.ibv_create_qp)(domain.as_ptr(), attributes) })?;
        let this = Self { raw, library };
        this.modify(file.attributes(id, IBV_QPS_INIT)?)?;
        if attributes.qp_type == IBV_QPT_UD {
            this.enter(IBV_QPS_RTR, 0)?;
            this.enter(IBV_QPS_RTS, IBV_QP_SQ_PSN)?;
        }
        Ok(this)
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive and its number never changes.
        unsafe { self.raw.as_ref() }.qp_num
    }

    fn modify(&self, (mut attributes, mask): (ibv_qp_attr, c_uint)) -> Result<()> {
        // SAFETY: the queue pair is alive and the attributes have their full size.
        check(unsafe { (self.library.call.ibv_modify_qp)(self.raw.as_ptr(), &mut attributes, mask as c_int) })
    }

    /// The attributes that `mask` names are zero.
    pub fn enter(&self, qp_state: c_uint, mask: c_uint) -> Result<()> {
        self.modify((ibv_qp_attr { qp_state, ..ibv_qp_attr::default() }, IBV_QP_STATE | mask))
    }

    /// Makes it ready to receive and to send, once the peer is known. The accepting end passes the parameters of its `reply`.
    pub fn connect(
        &self,
        (file, id): (&CommandFile, IdHandle),
        tuning: Tuning,
        reply: Option<&ConnectParameters>,
    ) -> Result<()> {
        // The first state comes again, since only now does the kernel know which rights the peer needs.
        for state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
            let (mut attributes, mask) = file.attributes(id, state)?;
            (attributes.timeout, attributes.min_rnr_timer) = (tuning.ack_timeout as u8, NOT_READY_PAUSE);
            (attributes.retry_cnt, attributes.rnr_retry) = (tuning.ack_timeout.retries(), RETRIES);
            tuning.traffic_class.into_iter().for_each(|class| attributes.ah_attr.grh.traffic_class = class);
            if let Some(reply) = reply {
                attributes.max_dest_rd_atomic = reply.responder_resources;
                attributes.max_rd_atomic = reply.initiator_depth;
            }
            self.modify((attributes, mask))?;
        }
        Ok(())
    }
}

impl Drop for ManagedQueuePair {
    fn drop(&mut self) {
        // SAFETY: the queue pair is ours and is not used again.
        unsafe { (self.library.call.ibv_destroy_qp)(self.raw.as_ptr()) };
    }
}
