//! The primitives of the code that loom checks: the real ones, or loom's in a model build.

#[cfg(not(loom))]
pub use crate::lock::Lock;
#[cfg(loom)]
pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
#[cfg(not(loom))]
pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};

#[cfg(loom)]
pub use loom::thread::yield_now;
#[cfg(not(loom))]
pub use {rustix::thread::sched_yield as yield_now, sys::memory::Mapping as SharedWords};

#[cfg(loom)]
pub struct SharedWords(Vec<AtomicU32>);

#[cfg(loom)]
impl SharedWords {
    pub fn shared(len: usize) -> sys::Result<Self> {
        Ok(Self((0..len / size_of::<u32>()).map(|_| AtomicU32::new(0)).collect()))
    }

    pub fn words(&self) -> &[AtomicU32] {
        &self.0
    }
}

#[cfg(loom)]
pub struct Lock<T>(loom::sync::Mutex<T>);

#[cfg(loom)]
impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}
