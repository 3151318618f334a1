//! A named POSIX semaphore, used as a lock between processes.
#![allow(unsafe_code)]

use crate::critical::shielded;
use std::ffi::CStr;
use std::time::{Duration, SystemTime};
use sys::{Errno, Result, elf, errno, kernel};

type TimedWait = unsafe extern "C-unwind" fn(*mut libc::sem_t, *const libc::timespec) -> libc::c_int;

/// Dropping it posts the semaphore if it was acquired, and closes it.
pub struct Semaphore {
    raw: *mut libc::sem_t,
    is_held: bool,
}

impl Semaphore {
    pub fn open(name: &CStr) -> Result<Self> {
        shielded(|| {
            // SAFETY: the name is NUL-terminated, and `O_CREAT` takes a mode and a value.
            let raw = unsafe { libc::sem_open(name.as_ptr(), libc::O_CREAT, 0o644 as libc::c_uint, 1 as libc::c_uint) };
            if raw == libc::SEM_FAILED { Err(errno::from_code(errno::get())) } else { Ok(Self { raw, is_held: false }) }
        })
    }

    /// `sem_timedwait`. It is a cancellation point, so call it only inside `runtime::sleep`.
    pub fn acquire(&mut self, limit: Duration) -> Result<()> {
        let deadline = kernel::to_timespec(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + limit);
        // libfaketime's would take the deadline for one of its own clock.
        let function = elf::thread_library().function(c"sem_timedwait").ok_or(Errno::NOSYS)?;
        // SAFETY: that is the function's type, the semaphore is open, and the deadline is live.
        kernel::checked(|| unsafe { std::mem::transmute::<usize, TimedWait>(function)(self.raw, &deadline) })
            .map(|_| self.is_held = true)
    }
}

impl Drop for Semaphore {
    fn drop(&mut self) {
        // SAFETY: the semaphore is open, and is not used again.
        shielded(|| unsafe {
            if self.is_held {
                libc::sem_post(self.raw);
            }
            libc::sem_close(self.raw);
        });
    }
}
