//! The rules of recall that shared memory and RDMA have in common.
//!
//! A fast path holds only the tail of a stream, and its writer can take unread bytes back and send them through TCP.

mod holders;
mod patience;
mod pause;
mod schedule;

pub use holders::lock_out_other_holders;
pub use patience::Patience;
pub use pause::RecallPause;
pub use schedule::{SendChecks, check_every_call, is_every_call_checked};
pub use shared::settings::SPARSE_SENDS;

use std::time::Duration;

/// Bytes are recalled when their reader has not advanced for this long. It may be reading or waiting past our hooks.
pub const LONGEST_STANDSTILL: Duration = Duration::from_millis(200);
/// One message goes through the kernel this often, and the reader must get it before the fast path goes on. A firewall thus
/// still stops the connection, and connection tracking keeps it.
pub const LONGEST_WITHOUT_KERNEL: Duration = Duration::from_millis(900);
/// How long a call waits for another process of this host, or for bytes that have been recalled.
pub const LONGEST_WAIT_FOR_OTHERS: Duration = Duration::from_millis(100);
/// How long a writer waits in all for a reader that is behind, before it turns to the kernel. A fast path may be used only
/// while the kernel's queue is empty, so without any wait a steady flow that had once spilled would never return to it.
pub const LONGEST_WAIT_FOR_READER: Duration = Duration::from_millis(3);

/// In the unit of `Ticks::since`.
pub const fn in_ticks(duration: Duration) -> u64 {
    duration.as_millis() as u64 * sys::clock::MILLISECOND
}
