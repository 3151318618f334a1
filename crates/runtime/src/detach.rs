//! Starts helper processes. They send the program no `SIGCHLD`, and its `wait` does not return them.
#![allow(unsafe_code)]

use crate::signal;
use rustix::process::{self, Pid, Signal, WaitOptions, waitpid};
use sys::{Result, kernel};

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
