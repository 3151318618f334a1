//! Tells a process from its forked children without a system call, even from one that no hook has seen being made.

use once_cell::race::OnceBox;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use sys::Result;
use sys::memory::Mapping;

/// Its first word is this process's number, or zero in a child that has not asked for one yet.
static PAGE: OnceBox<Mapping> = OnceBox::new();
/// A child inherits this, so its number differs from those of all its ancestors.
static LAST_NUMBER: AtomicU32 = AtomicU32::new(0);

#[derive(Clone, Copy)]
pub struct ProcessMark {
    word: &'static AtomicU32,
    number: u32,
}

impl ProcessMark {
    /// The calling process's. It fails only if no call has ever worked.
    pub fn current() -> Result<Self> {
        let word = &PAGE.get_or_try_init(|| Mapping::wiped_on_fork(size_of::<AtomicU32>()).map(Box::new))?.words()[0];
        if word.load(Relaxed) == 0 {
            let _ = word.compare_exchange(0, LAST_NUMBER.fetch_add(1, Relaxed) + 1, Relaxed, Relaxed);
        }
        Ok(Self { word, number: word.load(Relaxed) })
    }

    /// One that is no process's.
    pub fn never() -> Self {
        static ZERO: AtomicU32 = AtomicU32::new(0);
        Self { word: &ZERO, number: 1 }
    }

    #[inline(always)]
    pub fn is_current(self) -> bool {
        self.word.load(Relaxed) == self.number
    }
}
