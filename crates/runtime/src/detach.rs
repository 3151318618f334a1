//! Starts helper processes. They send the program no `SIGCHLD`, and its `wait` does not return them.
#![allow(unsafe_code)]

use crate::signal;
use rustix::fd::RawFd;
use rustix::process::{self, Pid, Resource, Signal, WaitOptions, getrlimit, waitpid};
use sys::{Errno, Result, kernel};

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

fn close_from_to(first: RawFd, last: RawFd) {
    // SAFETY: this process has no other code that owns descriptors.
    let close =
        |number, last: RawFd, first: RawFd| unsafe { kernel::raw(number, [first as usize, last as usize, 0, 0, 0]) };
    if first <= last && close(libc::SYS_close_range, last, first).is_err() {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1 << 20) as RawFd;
        for fd in first..=last.min(limit) {
            let _ = close(libc::SYS_close, 0, fd);
        }
    }
}

/// Runs `body` in a grandchild with its own session, all signals blocked, and only the descriptors
/// in `keep`. Other threads' locks are copied as they are, so `body` must not lock or allocate.
pub fn spawn(name: &std::ffi::CStr, keep: [RawFd; 2], body: impl FnOnce()) -> Result<()> {
    signal::with_all_blocked(|| {
        if let Some(child) = copy_process()? {
            let status = waitpid(Some(child), WITHOUT_SIGCHLD)?;
            let started = status.is_some_and(|(_, status)| status.exit_status() == Some(0));
            return if started { Ok(()) } else { Err(Errno::AGAIN) };
        }
        // The caller is still waiting for this child. So by the time it continues, no helper holds one of the
        // program's pipes or sockets open.
        let (low, high) = (keep[0].min(keep[1]), keep[0].max(keep[1]));
        for (first, last) in [(0, low - 1), (low + 1, high - 1), (high + 1, RawFd::MAX)] {
            close_from_to(first, last);
        }
        let _ = process::setsid();
        let _ = process::chdir(c"/");
        let _ = rustix::thread::set_name(name);
        match copy_process() {
            Ok(None) => body(),
            Ok(Some(_)) => {}
            Err(_) => exit(1),
        }
        exit(0)
    })
}

/// Runs `body` in a copy of this process, whose descriptors it may rearrange, and waits for it. As in `spawn`, it
/// must not lock or allocate.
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
