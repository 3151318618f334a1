//! Keeps a recall apart from what the socket's other holders write.

use rustix::thread::{Timespec, nanosleep};
use std::time::Duration;
use sys::clock::Deadline;
use sys::{Errno, Fd, kernel};

/// Takes a lock that the kernel releases if its holder dies. Returns false
/// if another process keeps it for long, which is then stopped in the middle of a recall.
pub fn lock_out_other_holders(fd: Fd, patience: Duration) -> bool {
    let mut deadline = None;
    // The call that blocks for the lock has no timeout.
    while kernel::set_process_lock(fd, true) == Err(Errno::AGAIN) {
        if deadline.get_or_insert_with(|| Deadline::after(Some(patience))).has_passed() {
            return false;
        }
        let _ = nanosleep(&Timespec { tv_sec: 0, tv_nsec: 50_000 });
    }
    true
}
