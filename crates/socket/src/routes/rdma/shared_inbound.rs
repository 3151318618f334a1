//! The reading state of a stream whose last recall is unfinished, while several processes hold its socket.

use rdma::promotion::Inbound;
use rustix::fd::AsRawFd;
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open, test_kill_process};
use rustix::thread::futex::{self, Flags, Timespec};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use sys::memory::{Mapping, Span};
use sys::{Errno, Fd, Result, kernel};
use zerocopy::IntoBytes;

const STATE_OFFSET: usize = 64;
/// How often a waiter checks that the process which holds the lock still exists.
const LIVENESS_CHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// Shared memory with a lock word, which holds the id of the process that has the lock, and then the state.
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
        let (own, mut expected) = (getpid().as_raw_pid() as u32, 0);
        while let Err(other) = self.owner().compare_exchange(expected, own, Acquire, Relaxed) {
            let has_timed_out = other != 0
                && futex::wait(self.owner(), Flags::empty(), other, Some(&LIVENESS_CHECK)) == Err(Errno::TIMEDOUT);
            expected = if has_timed_out && is_dead(other) { other } else { 0 };
        }
        self.state().read(inbound.as_mut_bytes());
        // A process that died with the lock may have read from TCP without recording it.
        if expected != 0 {
            inbound.mark_broken();
        }
        InboundGuard(self.clone())
    }
}

/// A process that has ended but has not been reaped is dead too.
fn is_dead(process: u32) -> bool {
    let Some(pid) = Pid::from_raw(process as i32) else { return true };
    match pidfd_open(pid, PidfdFlags::empty()) {
        Ok(handle) => kernel::events_now(Fd(handle.as_raw_fd()), libc::POLLIN as u32) != 0,
        Err(_) => test_kill_process(pid) == Err(Errno::SRCH),
    }
}

impl InboundGuard {
    /// Writes the state back and releases the lock.
    pub fn store(self, inbound: &Inbound) {
        self.0.state().write(inbound.as_bytes());
        self.0.owner().store(0, Release);
        let _ = futex::wake(self.0.owner(), Flags::empty(), 1);
    }
}
