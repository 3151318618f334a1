//! The addresses that the kernel gets in place of the program's handlers.
//!
//! Each stub stands for one handler, for ever. So code that reads a handler past our hooks, as libjsig does, can call
//! it or install it again at any later time, and reaches the handler that it has read.

use libc::{c_int, sighandler_t};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

pub const STUBS: usize = 1024;
pub const STUB_BYTES: usize = 16;

/// A handler's address with its flags in the top bits. The address may also be `SIG_DFL` or `SIG_IGN`.
#[derive(Clone, Copy)]
pub struct Handler(u64);

/// Zero for a stub that is unused.
static HANDLERS: [AtomicU64; STUBS] = [const { AtomicU64::new(0) }; STUBS];

pub fn have_stubs_run_out() -> bool {
    HANDLERS[STUBS - 1].load(Acquire) != 0
}

#[allow(unsafe_code)]
fn first_stub() -> sighandler_t {
    unsafe extern "C" {
        /// Defined beside the wrapper, to which each stub jumps.
        fn rsrs_signal_stubs();
    }
    rsrs_signal_stubs as *const () as sighandler_t
}

impl Handler {
    pub const RESTART: u64 = 1 << 63;
    pub const ONCE: u64 = 1 << 62;
    pub const WANTS_INFO: u64 = 1 << 61;
    const USED: u64 = 1 << 60;

    pub fn new(address: sighandler_t, flags: c_int) -> Self {
        let carry = |flag, bit| if flags & flag != 0 { bit } else { 0 };
        Self(
            address as u64
                | Self::USED
                | carry(libc::SA_RESTART, Self::RESTART)
                | carry(libc::SA_RESETHAND, Self::ONCE)
                | carry(libc::SA_SIGINFO, Self::WANTS_INFO),
        )
    }

    pub fn of_stub(index: usize) -> Self {
        Self(HANDLERS[index % STUBS].load(Acquire))
    }

    /// `None` if the address is no stub.
    pub fn behind(address: sighandler_t) -> Option<Self> {
        let index = address.wrapping_sub(first_stub()) / STUB_BYTES;
        (index < STUBS).then(|| Self::of_stub(index))
    }

    /// `None` if all stubs are taken.
    pub fn stub(self) -> Option<sighandler_t> {
        let takes = |slot: &AtomicU64| match slot.load(Acquire) {
            0 => slot.compare_exchange(0, self.0, AcqRel, Acquire).err().is_none_or(|found| found == self.0),
            found => found == self.0,
        };
        HANDLERS.iter().position(takes).map(|index| first_stub() + index * STUB_BYTES)
    }

    pub fn address(self) -> sighandler_t {
        (self.0 & (Self::USED - 1)) as sighandler_t
    }

    pub fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }
}
