//! Facts about the calling process.

use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

/// The process that this copy of the library's memory belongs to.
static OWNER: AtomicI32 = AtomicI32::new(0);

fn pid() -> i32 {
    rustix::process::getpid().as_raw_pid()
}

/// Called at start-up and in a forked child.
pub fn claim_memory() {
    OWNER.store(pid(), Relaxed);
}

pub fn owner() -> i32 {
    OWNER.load(Relaxed)
}

/// False in a vfork child, whose descriptors are its own but whose memory is its parent's.
pub fn owns_memory() -> bool {
    [0, pid()].contains(&owner())
}
