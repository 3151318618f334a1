//! The reading state of a stream whose last recall is unfinished, while several processes hold its socket.

use rdma::promotion::Inbound;
use runtime::process_lock;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use sys::Result;
use sys::memory::{Mapping, Span};
use zerocopy::IntoBytes;

const STATE_OFFSET: usize = 64;

/// Shared memory with the word of a [`process_lock`], and then the state.
#[derive(Clone)]
pub struct SharedInbound(Arc<Mapping>);

/// The lock on a [`SharedInbound`].
#[must_use]
pub struct InboundGuard(SharedInbound);

impl SharedInbound {
    pub fn new(inbound: &Inbound) -> Result<Self> {
        let shared = Self(Arc::new(Mapping::shared(STATE_OFFSET + size_of::<Inbound>())?));
        shared.state().write(inbound.as_bytes());
        Ok(shared)
    }

    fn owner(&self) -> &AtomicU32 {
        &self.0.words()[0]
    }

    fn state(&self) -> Span<'_> {
        self.0.span().part(STATE_OFFSET, size_of::<Inbound>()).unwrap_or_else(|| Span::from_slice(&mut []))
    }

    /// Takes the lock and copies the state into `inbound`. The caller must not block before it stores.
    pub fn load(&self, inbound: &mut Inbound) -> InboundGuard {
        let was_abandoned = process_lock::lock(self.owner());
        self.state().read(inbound.as_mut_bytes());
        // A process that died with the lock may have read from TCP without recording it.
        if was_abandoned {
            inbound.mark_broken();
        }
        InboundGuard(self.clone())
    }
}

impl InboundGuard {
    /// Writes the state back and releases the lock.
    pub fn store(self, inbound: &Inbound) {
        self.0.state().write(inbound.as_bytes());
        process_lock::unlock(self.0.owner());
    }
}
