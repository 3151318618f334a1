//! `mlockall`, after which every mapping of ours would take from what the program may lock.
//!
//! If a limit binds the process, it returns to TCP, and what we have mapped is left unlocked.

use super::admission;
use libc::{MCL_CURRENT, MCL_FUTURE, MCL_ONFAULT, c_int};
use runtime::{critical, footprint};
use shared::reason::Reason;
use socket::lifetime::is_retired;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use sys::real::symbols;
use sys::{errno, memlock, process};

/// Our memory is locked with the program's.
static IS_OURS_LOCKED: AtomicBool = AtomicBool::new(false);

fn binding_limit() -> Option<usize> {
    (!is_retired() && process::owns_memory()).then(memlock::binding_limit).flatten()
}

/// Follows a call after which a limit may bind that did not. It keeps `errno`.
#[inline]
pub fn review() {
    if IS_OURS_LOCKED.load(Relaxed) && !critical::is_open() && binding_limit().is_some() {
        IS_OURS_LOCKED.store(false, Relaxed);
        admission::refuse(Reason::LockedMemory);
        critical::shielded(|| {
            socket::process::give_up(Reason::LockedMemory);
            critical::section(footprint::unlock_ours);
        });
    }
}

export! {
    fn mlockall(flags: c_int) -> c_int {
        let lock = |flags: c_int| symbols::mlockall.call([flags as usize, 0, 0, 0, 0, 0, 0]) as c_int;
        let (saved_errno, mut result) = (errno::get(), lock(flags));
        // The kernel compares the limit with all that is mapped.
        if result < 0 && errno::get() == libc::ENOMEM && !critical::is_open() && let Some(limit) = binding_limit()
            && critical::section(|| footprint::lock_programs(limit, flags & MCL_ONFAULT != 0))
        {
            errno::set(saved_errno);
            result = if flags & MCL_FUTURE != 0 { lock(flags & !MCL_CURRENT) } else { 0 };
        }
        // Without `MCL_FUTURE`, what we map later stays unlocked.
        if result == 0 && flags & MCL_FUTURE != 0 {
            IS_OURS_LOCKED.store(true, Relaxed);
            review();
        } else if result == 0 && !critical::is_open() && binding_limit().is_some() {
            critical::section(footprint::unlock_ours);
        }
        result
    }
}
