//! Starts helper processes. They send the program no `SIGCHLD`, and its `wait` does not return them.
#![allow(unsafe_code)]

use crate::signal;
use rustix::process::{self, Pid, Signal, WaitOptions, waitpid};
use std::os::fd::{IntoRawFd, OwnedFd};
use std::time::Duration;
use sys::clock::Deadline;
use sys::{Fd, Result, kernel};

const WITHOUT_SIGCHLD: WaitOptions = WaitOptions::from_bits_retain(libc::__WCLONE as u32);

/// Like fork, but with no handlers run and no `SIGCHLD` at the child's end.
fn copy_process() -> Result<Option<Pid>> {
    // SAFETY: the child runs on a copy of this stack, and makes only raw system calls.
    unsafe { kernel::raw(libc::SYS_clone, [0; 5]) }.map(|pid| Pid::from_raw(pid as i32))
}

fn exit(status: usize) -> ! {
    loop {
        // SAFETY: takes no pointers.
        let _ = unsafe { kernel::raw(libc::SYS_exit_group, [status, 0, 0, 0, 0]) };
    }
}

/// Runs `body` in a copy of this process, whose descriptors it may rearrange, and waits for it. Other threads' locks are
/// copied as they are, so `body` must not lock or allocate.
pub fn run_apart(body: impl FnOnce()) -> Result<()> {
    signal::with_all_blocked(|| match copy_process()? {
        Some(child) => waitpid(Some(child), WITHOUT_SIGCHLD).map(drop),
        None => {
            body();
            exit(0)
        }
    })
}

/// Closes a file whose `close` may wait for another process, as one of a FUSE file system does. A helper that shares our table
/// makes the call, which frees the number before it waits. If none can be started, the file stays open.
pub fn close_without_waiting(file: OwnedFd) {
    /// Only reached if another thread has got the number again before we have seen it free.
    const LONGEST_WAIT: Duration = Duration::from_secs(1);
    let fd = Fd(file.into_raw_fd());
    // SAFETY: as in `copy_process`.
    let copy_with_our_table = || unsafe { kernel::raw(libc::SYS_clone, [libc::CLONE_FILES as usize, 0, 0, 0, 0]) };
    let has_helper = signal::with_all_blocked(|| match copy_with_our_table().map(|pid| Pid::from_raw(pid as i32)) {
        Ok(Some(child)) => {
            waitpid(Some(child), WITHOUT_SIGCHLD).is_ok_and(|it| it.and_then(|it| it.1.exit_status()) == Some(0))
        }
        // The helper is an orphan, since we could not wait for its end.
        Ok(None) => match copy_with_our_table() {
            Ok(0) => {
                // SAFETY: we own the descriptor.
                unsafe { rustix::io::close(fd.0) };
                exit(0)
            }
            started => exit(started.is_err().into()),
        },
        Err(_) => false,
    });
    // A `DescriptorHolder` must not get a copy, or its end would wait too.
    let deadline = Deadline::after(Some(LONGEST_WAIT));
    while has_helper && rustix::io::fcntl_getfd(fd).is_ok() && !deadline.has_passed() {
        rustix::thread::sched_yield();
    }
}

/// A child process that keeps a copy of each of our descriptors until this value is dropped.
///
/// The last close of a socket with `SO_LINGER` can block. While the child lives, our own closes are not the last.
/// The child's are, when it is killed, and the kernel never lingers for an exiting process.
pub struct DescriptorHolder(Pid);

impl DescriptorHolder {
    pub fn start() -> Result<Self> {
        let parent = process::getpid();
        signal::with_all_blocked(|| {
            if let Some(child) = copy_process()? {
                return Ok(Self(child));
            }
            let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
            while process::getppid() == Some(parent) {
                let _ = kernel::poll_without_libc(&mut []);
            }
            exit(0)
        })
    }
}

impl Drop for DescriptorHolder {
    fn drop(&mut self) {
        if process::kill_process(self.0, Signal::KILL).is_ok() {
            let _ = rustix::io::retry_on_intr(|| waitpid(Some(self.0), WITHOUT_SIGCHLD));
        }
    }
}
