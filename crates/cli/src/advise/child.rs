//! Runs the program as a child that gets our signals, and ends as it has ended.
#![allow(unsafe_code)]

use crate::run;
use libc::{SIG_BLOCK, SIG_DFL, SIG_SETMASK, SIGCHLD, c_int, sigset_t};
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, setrlimit, waitpid};
use std::ffi::OsString;
use std::ptr::null_mut;
use std::time::Duration;

const PASSED_ON: [c_int; 8] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTERM,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGWINCH,
    libc::SIGALRM,
];

#[derive(Clone, Copy)]
pub enum Ending {
    Status(i32),
    Signal(c_int),
}

pub struct Child {
    pid: Pid,
    awaited: sigset_t,
}

fn set_of(signals: impl IntoIterator<Item = c_int>) -> sigset_t {
    // SAFETY: all-zero bytes are an empty set, and the calls write only to it.
    unsafe {
        let mut set = std::mem::zeroed();
        signals.into_iter().for_each(|signal| _ = libc::sigaddset(&mut set, signal));
        set
    }
}

impl Child {
    /// The standard library's `Command` would reset the disposition of SIGPIPE, which the program must inherit.
    pub fn start(command: &[OsString], variables: &[(&str, OsString)]) -> Result<Self, String> {
        // A reader of the report that has gone must not cost the program's exit status, so SIGPIPE stays blocked.
        let awaited = set_of(PASSED_ON.into_iter().chain([SIGCHLD, libc::SIGPIPE]));
        let mut inherited_mask = set_of([]);
        // SAFETY: the sets are valid, no handler is installed, and the process has one thread, so its child may do anything.
        let pid = unsafe {
            libc::sigprocmask(SIG_BLOCK, &awaited, &mut inherited_mask);
            // While SIGCHLD is ignored, the kernel keeps no exit status.
            let inherited_action = libc::signal(SIGCHLD, SIG_DFL);
            let pid = libc::fork();
            if pid == 0 {
                libc::signal(SIGCHLD, inherited_action);
                libc::sigprocmask(SIG_SETMASK, &inherited_mask, null_mut());
                libc::_exit(run::become_program(command, variables));
            }
            pid
        };
        let pid =
            Pid::from_raw(pid.max(0)).ok_or_else(|| format!("cannot fork: {}", std::io::Error::last_os_error()))?;
        Ok(Self { pid, awaited })
    }

    pub fn pid(&self) -> i32 {
        self.pid.as_raw_pid()
    }

    /// Waits for the end, for a signal, or for this long.
    pub fn wait(&mut self, longest: Duration) -> Option<Ending> {
        let timeout = libc::timespec { tv_sec: longest.as_secs() as _, tv_nsec: longest.subsec_nanos().into() };
        // SAFETY: all-zero bytes are a valid `siginfo_t`, and the pointers are to live values.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let signal = libc::sigtimedwait(&self.awaited, &mut info, &timeout);
            // A terminal sends its signals to the program too, and the program's own were not meant for itself.
            // A hang-up goes to the session's leader alone.
            let is_only_ours =
                info.si_code != libc::SI_KERNEL || (signal == libc::SIGHUP && libc::getsid(0) == libc::getpid());
            if PASSED_ON.contains(&signal) && is_only_ours && info.si_pid() != self.pid() {
                libc::kill(self.pid(), signal);
            }
        }
        let (_, status) = waitpid(Some(self.pid), WaitOptions::NOHANG).ok()??;
        status.exit_status().map(Ending::Status).or(status.terminating_signal().map(Ending::Signal))
    }
}

impl Ending {
    /// Dies of the same signal, or returns the same status.
    pub fn pass_on(self) -> i32 {
        match self {
            Self::Status(status) => status,
            Self::Signal(signal) => {
                // Our core file would replace the program's.
                let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
                // SAFETY: the set is valid, and no handler is installed.
                unsafe {
                    libc::signal(signal, SIG_DFL);
                    libc::sigprocmask(libc::SIG_UNBLOCK, &set_of([signal]), null_mut());
                    libc::raise(signal);
                }
                128 + signal
            }
        }
    }
}
