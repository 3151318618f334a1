//! Lets a program with one thread take our locks and count references without atomic instructions.
//!
//! Those cost a third of a small send. glibc says whether a process has ever had a second thread, but our service thread
//! spoils that answer, although it takes only `AtomicLock`s. So before it starts, the program's thread becomes the *sole*
//! one. It stays that until another thread comes to a lock, and takes the privilege away.

use crate::thread::{self, local};
use once_cell::race::OnceRef;
use rustix::thread::{MembarrierCommand, Timespec, gettid, membarrier, nanosleep};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use sys::process;
use sys::seccomp::{self, Extra};

const NOBODY: usize = 0;
/// Another thread waits until the sole one is sure to have noticed.
const ENDING: usize = 1;

/// One of the two values above, or the `thread::identity` of the sole thread.
static SOLE: AtomicUsize = AtomicUsize::new(NOBODY);
/// How many critical sections the sole thread has open. It is the main thread, whose variables are never freed.
static SOLE_DEPTH: OnceRef<'static, AtomicU32> = OnceRef::new();

/// Whether no other thread can be using a `Lock` or a table's handle. The answer holds until the end of the caller's
/// critical section, or its next call of this function.
#[inline(always)]
pub fn is_sole() -> bool {
    let sole = SOLE.load(Acquire);
    if sole == thread::identity() || process::is_single_threaded() {
        return true;
    }
    if sole != NOBODY {
        end();
    }
    false
}

/// Whether a thread has the privilege, although the process has had others.
pub fn exists() -> bool {
    SOLE.load(Acquire) != NOBODY
}

/// Called just before the service thread is started.
pub fn begin() {
    // Registering takes milliseconds once there is a second thread.
    if process::is_single_threaded()
        && seccomp::allows(Extra::Membarrier)
        && gettid() == rustix::process::getpid()
        && membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
    {
        SOLE_DEPTH.get_or_init(|| &local().depth);
        SOLE.store(thread::identity(), Release);
    }
}

/// Makes every thread use atomic instructions. Call it before starting a thread that a critical section may wait for.
#[cold]
pub fn end() {
    let Some(depth) = SOLE_DEPTH.get().filter(|_| SOLE.load(Acquire) != NOBODY) else { return };
    let is_needed = || SOLE.fetch_update(SeqCst, Acquire, |sole| (sole != NOBODY).then_some(ENDING)).is_ok();
    if !std::ptr::eq(depth, &local().depth) && is_needed() {
        // After this barrier the sole thread either sees `ENDING` at its next check, or we see its critical section.
        let _ = membarrier(MembarrierCommand::PrivateExpedited);
        while depth.load(Acquire) != 0 && SOLE.load(Relaxed) == ENDING {
            let _ = nanosleep(&Timespec { tv_sec: 0, tv_nsec: 10_000 });
        }
        // This one shows us what it has stored in that section.
        let _ = membarrier(MembarrierCommand::PrivateExpedited);
    }
    SOLE.store(NOBODY, Release);
}
