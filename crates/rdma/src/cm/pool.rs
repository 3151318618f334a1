//! Keeps the registered memory of ended connections for a moment, so that the next ones need not pin any.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::scheduler::{Scheduler, Token};
use crate::verbs::{Extent, Id, RegisteredBlock};
use runtime::log::debug;
use sys::{Result, memlock};

const KEEP: Duration = Duration::from_secs(2);
const MAX_IDLE_BYTES: usize = 16 << 20;

struct Device {
    token: Token,
    /// An id that exists only to receive the device's removal event, since there may be no connection to receive it.
    removal_watch: Id,
    max_queue: u32,
}

struct Idle {
    block: Arc<RegisteredBlock>,
    device: Token,
    until: Instant,
}

/// A block that a connection uses. It goes back through [`Pool::put`].
pub struct BlockInUse {
    pub block: Arc<RegisteredBlock>,
    device: Option<Token>,
}

pub struct Pool {
    /// Supplies a token for each device's `removal_watch`.
    scheduler: Arc<Scheduler>,
    devices: Vec<Device>,
    /// Oldest first.
    idle: VecDeque<Idle>,
    taken_bytes: usize,
}

impl Pool {
    pub fn new(scheduler: Arc<Scheduler>) -> Self {
        Self { scheduler, devices: Vec::new(), idle: VecDeque::new(), taken_bytes: 0 }
    }

    /// The entry for the device that `id` is bound to, made on first use. `None` if we cannot watch for the device's
    /// removal. Its memory is then not pooled, because idle memory would hold up the removal.
    fn device(&mut self, id: &Id) -> Option<&Device> {
        if !self.devices.iter().any(|device| device.removal_watch.shares_device(id)) {
            let token = self.scheduler.new_token();
            let removal_watch =
                id.removal_watch(token).inspect_err(|error| debug!("rdma: memory is not pooled: {error}"));
            let (removal_watch, max_queue) = (removal_watch.ok()?, id.max_queue().ok()?);
            self.devices.push(Device { token, removal_watch, max_queue });
        }
        self.devices.iter().find(|device| device.removal_watch.shares_device(id))
    }

    /// The deepest queue that the device of `id` allows. This also enters the device into the pool.
    pub fn max_queue(&mut self, id: &Id) -> Result<u32> {
        self.device(id).map_or_else(|| id.max_queue(), |device| Ok(device.max_queue))
    }

    /// Returns zeroed registered memory that no other queue pair can reach: an idle block of this size, or a new one.
    pub fn take(&mut self, id: &Id, extent: Extent) -> Result<BlockInUse> {
        let device = self.devices.iter().find(|device| device.removal_watch.shares_device(id)).map(|it| it.token);
        let fits = |idle: &Idle| Some(idle.device) == device && idle.block.extent == extent && idle.block.reclaim();
        let block = match self.idle.iter().rposition(fits).and_then(|index| self.idle.remove(index)) {
            Some(idle) => idle.block,
            None => {
                self.make_room(extent.pinned());
                let register = || RegisteredBlock::new(id, extent);
                Arc::new(register().or_else(|error| if self.drain() { register() } else { Err(error) })?)
            }
        };
        self.taken_bytes += extent.pinned();
        Ok(BlockInUse { block, device })
    }

    pub fn put(&mut self, BlockInUse { block, device }: BlockInUse, now: Instant) {
        self.taken_bytes -= block.extent.pinned();
        if let Some(device) = device.filter(|&token| self.devices.iter().any(|device| device.token == token)) {
            self.idle.push_back(Idle { block, device, until: now + KEEP });
            self.make_room(0);
        }
    }

    /// Frees the oldest idle blocks, until the rest fit into half of `RLIMIT_MEMLOCK` beside the memory in use and
    /// `wanted` more bytes. The other half is left to the program, which may use verbs itself.
    fn make_room(&mut self, wanted: usize) {
        let half = memlock::binding_limit().map_or(usize::MAX, |limit| limit / 2);
        let allowed = half.saturating_sub(self.taken_bytes + wanted).min(MAX_IDLE_BYTES);
        let mut held: usize = self.idle.iter().map(|idle| idle.block.extent.pinned()).sum();
        while let Some(oldest) = self.idle.pop_front_if(|_| held > allowed) {
            held -= oldest.block.extent.pinned();
        }
    }

    /// Frees all idle memory. Returns whether there was any.
    pub fn drain(&mut self) -> bool {
        !std::mem::take(&mut self.idle).is_empty()
    }

    /// Frees the blocks that have been idle for `KEEP`. Returns when the next one expires.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        self.idle.retain(|idle| idle.until > now);
        self.idle.front().map(|idle| idle.until)
    }

    /// Drops the device whose `removal_watch` has this token, if there is one, and frees its idle blocks.
    pub fn remove_device(&mut self, token: Token) {
        self.idle.retain(|idle| idle.device != token);
        self.devices.retain(|device| device.token != token);
    }
}
