//! What holds for all sockets of the process. Nothing here takes a lock or makes a system call.

use crate::routes::service_thread;
use runtime::gate;
use shared::reason::Reason;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// The index of the reason for which the whole process stays on TCP, if it does.
static GENERAL_REASON: AtomicUsize = AtomicUsize::new(usize::MAX);
static ARE_TABLES_SPLIT: AtomicBool = AtomicBool::new(false);
static HAS_FINISHED_RDMA: AtomicBool = AtomicBool::new(false);

pub fn general_reason() -> Option<Reason> {
    Reason::ALL.get(GENERAL_REASON.load(Acquire)).copied()
}

pub fn has_given_up() -> bool {
    general_reason().is_some()
}

pub fn set_general_reason(reason: Reason) {
    GENERAL_REASON.store(reason as usize, Release);
    ARE_TABLES_SPLIT.fetch_or(reason == Reason::OwnDescriptors, Release);
}

/// Whether the program has installed a seccomp filter. We then follow no new sockets, so that we make no system calls
/// of our own.
#[inline]
pub fn is_retired() -> bool {
    general_reason() == Some(Reason::Seccomp)
}

/// Whether a descriptor number can mean different files to different threads.
pub fn are_tables_split() -> bool {
    ARE_TABLES_SPLIT.load(Acquire)
}

/// Whether RDMA threads or connections may remain that an exec or exit must end.
pub fn may_have_rdma_left() -> bool {
    (gate::exists() || service_thread::has_had_timers()) && !HAS_FINISHED_RDMA.load(Acquire)
}

pub fn note_rdma_finished() {
    HAS_FINISHED_RDMA.store(true, Release);
}
