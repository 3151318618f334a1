//! A lock between processes that outlives its holder: a word of shared memory with the holder's id, or zero.

use crate::sync::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Returns whether it has taken the lock from a process that has died with it.
pub fn lock(word: &AtomicU32) -> bool {
    let (own, mut expected) = (rustix::process::getpid().as_raw_pid() as u32, 0);
    while let Err(other) = word.compare_exchange(expected, own, Acquire, Relaxed) {
        expected = if other != 0 && waiting::finds_dead(word, other) { other } else { 0 };
    }
    expected != 0
}

pub fn unlock(word: &AtomicU32) {
    word.store(0, Release);
    waiting::wake(word);
}

#[cfg(not(loom))]
mod waiting {
    use super::AtomicU32;
    use rustix::fd::AsRawFd;
    use rustix::process::{Pid, PidfdFlags, pidfd_open, test_kill_process};
    use rustix::thread::futex::{self, Flags, Timespec};
    use sys::{Errno, Fd, kernel};

    /// How often a waiter checks that the process which holds the lock still exists.
    const LIVENESS_CHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

    /// Waits a while for `holder` to unlock.
    pub fn finds_dead(word: &AtomicU32, holder: u32) -> bool {
        futex::wait(word, Flags::empty(), holder, Some(&LIVENESS_CHECK)) == Err(Errno::TIMEDOUT) && is_dead(holder)
    }

    pub fn wake(word: &AtomicU32) {
        let _ = futex::wake(word, Flags::empty(), 1);
    }

    /// A process that has ended but has not been reaped is dead too.
    fn is_dead(process: u32) -> bool {
        let Some(pid) = Pid::from_raw(process as i32) else { return true };
        match pidfd_open(pid, PidfdFlags::empty()) {
            Ok(handle) => kernel::events_now(Fd(handle.as_raw_fd()), libc::POLLIN as u32) != 0,
            Err(_) => test_kill_process(pid) == Err(Errno::SRCH),
        }
    }
}

#[cfg(loom)]
mod waiting {
    use super::AtomicU32;

    pub fn finds_dead(_: &AtomicU32, _: u32) -> bool {
        loom::thread::yield_now();
        false
    }

    pub fn wake(_: &AtomicU32) {}
}

#[cfg(all(test, loom))]
mod model {
    use super::*;
    use std::sync::Arc;

    #[test]
    fn each_holder_sees_what_the_one_before_has_written() {
        loom::model(|| {
            let shared = Arc::new([AtomicU32::new(0), AtomicU32::new(0)]);
            let count = |[word, state]: &[AtomicU32; 2]| {
                assert!(!lock(word));
                state.store(state.load(Relaxed) + 1, Relaxed);
                unlock(word);
            };
            let inherited = shared.clone();
            let child = loom::thread::spawn(move || count(&inherited));
            count(&shared);
            child.join().unwrap();
            assert_eq!(shared[1].load(Relaxed), 2);
        });
    }
}
