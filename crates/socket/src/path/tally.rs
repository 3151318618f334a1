//! Counts one direction's bytes through the kernel socket.

use sys::{Errno, Result};

pub struct Tally {
    pub bytes: u64,
    /// Calls under way, whose bytes are not counted yet.
    pub calls: u32,
    /// False after a call that never returned, and after another process has held the socket.
    pub exact: bool,
}

impl Tally {
    pub const ZERO: Self = Self { bytes: 0, calls: 0, exact: true };

    /// `moved` is `None` for a call that was cancelled or jumped out of.
    pub fn end_call(&mut self, moved: Option<usize>) {
        // A forked child starts at zero, even if a signal handler forked it out of a call.
        self.calls = self.calls.saturating_sub(1);
        self.bytes += moved.unwrap_or(0) as u64;
        self.exact &= moved.is_some();
    }

    /// Takes the kernel's count if ours is not exact. `EAGAIN` means not now.
    pub fn recount(&mut self, ask_kernel: impl FnOnce() -> Result<u64>) -> Result<()> {
        if !self.exact {
            if self.calls != 0 {
                return Err(Errno::AGAIN);
            }
            (self.bytes, self.exact) = (ask_kernel()?, true);
        }
        Ok(())
    }

    /// Whether we saw every byte. `EAGAIN` means that a call under way may explain a difference.
    pub fn matches(&self, kernel_count: u64) -> Result<bool> {
        if kernel_count != self.bytes && self.calls != 0 { Err(Errno::AGAIN) } else { Ok(kernel_count == self.bytes) }
    }
}
