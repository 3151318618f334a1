//! Ctrl-C and SIGTERM as a descriptor to wait on.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};

pub struct Interrupt(OwnedFd);

impl Interrupt {
    /// Call it before any thread starts, so that all have the signals blocked.
    pub fn catch() -> io::Result<Self> {
        // SAFETY: the set is initialised before its use, and the descriptor is new.
        unsafe {
            let mut signals = std::mem::zeroed();
            libc::sigemptyset(&mut signals);
            libc::sigaddset(&mut signals, libc::SIGINT);
            libc::sigaddset(&mut signals, libc::SIGTERM);
            libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
            match libc::signalfd(-1, &signals, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
                -1 => Err(io::Error::last_os_error()),
                fd => Ok(Self(OwnedFd::from_raw_fd(fd))),
            }
        }
    }

    /// Takes one signal, if any has come.
    pub fn take(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; size_of::<libc::signalfd_siginfo>()]).is_ok()
    }
}

impl AsFd for Interrupt {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
