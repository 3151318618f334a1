//! Counts the bytes that have passed through the kernel socket in one direction.

use crate::interface::Direction;
use runtime::published;
use sys::{Errno, Result};

pub struct ByteCount {
    bytes: u64,
    /// Calls under way, whose bytes are not counted yet.
    calls: u32,
    /// False after a call that never returned, and after another process has held the socket.
    is_exact: bool,
    /// The calls that have moved bytes.
    transfers: u64,
    direction: Direction,
}

impl ByteCount {
    pub(super) const fn new(direction: Direction) -> Self {
        Self { bytes: 0, calls: 0, is_exact: true, transfers: 0, direction }
    }

    pub fn transfers(&self) -> u64 {
        self.transfers
    }

    #[inline(always)]
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    #[inline(always)]
    pub fn has_call_under_way(&self) -> bool {
        self.calls != 0
    }

    pub fn calls_under_way(&self) -> u32 {
        self.calls
    }

    /// Whether `bytes` is all that the kernel has moved.
    pub fn is_final(&self) -> bool {
        self.calls == 0 && self.is_exact
    }

    /// Counts bytes that moved while the socket's lock was held.
    #[inline]
    pub fn add(&mut self, bytes: usize) {
        if bytes != 0 {
            (self.bytes, self.transfers) = (self.bytes + bytes as u64, self.transfers + 1);
            published::count_tcp(self.direction as usize, bytes as u64);
        }
    }

    /// The process's totals have these bytes already, as sent through a ring.
    pub(super) fn add_recalled(&mut self, bytes: usize) {
        self.bytes += bytes as u64;
    }

    #[inline(always)]
    pub fn begin_call(&mut self) {
        self.calls += 1;
    }

    /// `moved` is `None` for a call that was cancelled or jumped out of.
    #[inline(always)]
    pub fn end_call(&mut self, moved: Option<usize>) {
        // If a signal handler has forked during the call, the child's count is zero already.
        self.calls = self.calls.saturating_sub(1);
        self.add(moved.unwrap_or(0));
        self.is_exact &= moved.is_some();
    }

    pub(super) fn forget_calls(&mut self) {
        self.calls = 0;
    }

    pub(super) fn distrust(&mut self) {
        self.is_exact = false;
    }

    /// Takes the kernel's count if ours is not exact. `EAGAIN` means that this is not possible right now.
    #[inline]
    pub(super) fn recount(&mut self, ask_kernel: impl FnOnce() -> Result<u64>) -> Result<()> {
        if !self.is_exact {
            if self.calls != 0 {
                return Err(Errno::AGAIN);
            }
            (self.bytes, self.is_exact) = (ask_kernel()?, true);
        }
        Ok(())
    }

    /// For a caller that knows that the calls under way are waits, which move no bytes.
    pub fn set(&mut self, bytes: u64) {
        self.bytes = bytes;
    }

    /// Takes the kernel's count if that is possible right now, and otherwise keeps ours.
    pub fn correct(&mut self, ask_kernel: impl FnOnce() -> Result<u64>) {
        if let Some(Ok(bytes)) = (self.calls == 0).then(ask_kernel) {
            self.bytes = bytes;
        }
    }

    /// Whether we saw every byte. `EAGAIN` means that a call under way may explain a difference.
    pub(super) fn matches(&self, kernel_count: u64) -> Result<bool> {
        if kernel_count != self.bytes && self.calls != 0 { Err(Errno::AGAIN) } else { Ok(kernel_count == self.bytes) }
    }
}
