//! Keeps the registered memory of ended connections for a moment, so that the next ones need not pin any.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};

use crate::scheduler::{Scheduler, Token};
use crate::verbs::{Extent, Id, RegisteredBlock};
use runtime::log::debug;
use sys::Result;

const KEEP: Duration = Duration::from_secs(2);
const MAX_IDLE_BYTES: usize = 16 << 20;

struct Device {
    token: Token,
    /// Gets the removal event when no connection is there to get it.
    sentinel: Arc<Id>,
    max_queue: u32,
}

struct Idle {
    block: Arc<RegisteredBlock>,
    device: Token,
    until: Instant,
}

/// A block that a connection uses. It goes back through [`Pool::put`].
pub struct Taken {
    pub block: Arc<RegisteredBlock>,
    device: Option<Token>,
}

pub struct Pool {
    /// Gives the tokens of the sentinels.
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

    /// `None` if the device's removal cannot be watched, so that nothing may be kept on it.
    fn device(&mut self, id: &Id) -> Option<&Device> {
        if !self.devices.iter().any(|device| device.sentinel.shares_device(id)) {
            let token = self.scheduler.new_token();
            let sentinel = id.sentinel(token).inspect_err(|error| debug!("rdma: memory is not pooled: {error}"));
            let (sentinel, max_queue) = (Arc::new(sentinel.ok()?), id.max_queue().ok()?);
            self.devices.push(Device { token, sentinel, max_queue });
        }
        self.devices.iter().find(|device| device.sentinel.shares_device(id))
    }

    /// Of the device that `id` is bound to, which the pool serves from now on.
    pub fn max_queue(&mut self, id: &Id) -> Result<u32> {
        self.device(id).map_or_else(|| id.max_queue(), |device| Ok(device.max_queue))
    }

    /// Zeroed memory that no other queue pair reaches.
    pub fn take(&mut self, id: &Arc<Id>, extent: Extent) -> Result<Taken> {
        let known = self.devices.iter().find(|device| device.sentinel.shares_device(id));
        let (device, owner) = (known.map(|device| device.token), known.map_or(id, |device| &device.sentinel).clone());
        let fits = |idle: &Idle| Some(idle.device) == device && idle.block.extent == extent && idle.block.reclaim();
        let block = match self.idle.iter().rposition(fits).and_then(|index| self.idle.remove(index)) {
            Some(idle) => idle.block,
            None => {
                self.make_room(extent.pinned());
                let register = || RegisteredBlock::new(&owner, extent);
                Arc::new(register().or_else(|error| if self.drain() { register() } else { Err(error) })?)
            }
        };
        self.taken_bytes += extent.pinned();
        Ok(Taken { block, device })
    }

    pub fn put(&mut self, Taken { block, device }: Taken, now: Instant) {
        self.taken_bytes -= block.extent.pinned();
        if let Some(device) = device.filter(|&token| self.devices.iter().any(|device| device.token == token)) {
            self.idle.push_back(Idle { block, device, until: now + KEEP });
            self.make_room(0);
        }
    }

    /// Idle memory never takes the process beyond half of `RLIMIT_MEMLOCK`. The program may use verbs itself.
    fn make_room(&mut self, wanted: usize) {
        let half = getrlimit(Resource::Memlock).current.map_or(usize::MAX, |limit| (limit / 2) as usize);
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

    /// Frees what nobody has asked for. Returns when to call again.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        self.idle.retain(|idle| idle.until > now);
        self.idle.front().map(|idle| idle.until)
    }

    /// Lets go of the device whose sentinel has this token, if there is one.
    pub fn remove_device(&mut self, token: Token) {
        self.idle.retain(|idle| idle.device != token);
        self.devices.retain(|device| device.token != token);
    }

    pub fn holds_no_device(&self) -> bool {
        self.devices.is_empty() && self.taken_bytes == 0
    }
}
