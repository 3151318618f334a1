//! A block of registered memory, which one queue pair uses at a time.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use rustix::io::Errno;

use super::declarations::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_WRITE};
use super::domain::{Region, page_size, uninherited_mapping};
use super::{Domain, Id};
use sys::memory::Mapping;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub length: usize,
    /// The peer may write this many bytes at the start. Work requests use the rest.
    pub exposed: usize,
}

impl Extent {
    /// How many bytes it counts against `RLIMIT_MEMLOCK`. The two parts are registered separately, so the page that
    /// they share counts twice.
    pub fn pinned(self) -> usize {
        self.length.next_multiple_of(page_size()) + page_size()
    }
}

/// Each block has its own protection domain. A remote key works on every queue pair of its domain and is easy to guess,
/// so in a shared domain one peer could write into the memory of another's connection.
pub struct RegisteredBlock {
    pub(super) exposed: Region,
    pub(super) local: Region,
    pub memory: Arc<Mapping>,
    pub extent: Extent,
}

/// The references to `memory` when nobody else holds it: one in the block, and one in each of its two regions.
const OWN_REFERENCES: usize = 3;

impl RegisteredBlock {
    /// Zeroed memory on the device that `id` is bound to.
    pub fn new(id: &Id, extent: Extent) -> Result<Self, Errno> {
        let (memory, domain) = (uninherited_mapping(extent.length)?, Domain::new(id)?);
        let local = Region::new(&domain, &memory, extent.exposed..extent.length, IBV_ACCESS_LOCAL_WRITE)?;
        let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
        Ok(Self { exposed: Region::new(&domain, &memory, 0..extent.exposed, access)?, local, memory, extent })
    }

    /// Zeroes the memory for another connection, unless a queue pair or a reader still holds it.
    pub fn reclaim(self: &Arc<Self>) -> bool {
        let is_unused = Arc::strong_count(self) == 1 && Arc::strong_count(&self.memory) == OWN_REFERENCES;
        if is_unused {
            // Pairs with the release of the last other reference.
            fence(Ordering::Acquire);
            self.memory.span().zero();
        }
        is_unused
    }
}
