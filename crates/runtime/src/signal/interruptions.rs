//! Tells a waiting call which handlers have run on its thread.

use super::actions::wrap_all;
use super::mask::{bit, first_word};
use crate::thread::local;
use libc::c_int;
use std::sync::atomic::Ordering::Relaxed;

pub(super) fn note_handler_run(signal: c_int, restarts: bool) {
    local().handlers_run.fetch_add(1, Relaxed);
    local().handled.fetch_or(bit(signal), Relaxed);
    if !restarts {
        local().unrestartable.fetch_or(bit(signal), Relaxed);
    }
}

/// A system call has been interrupted, but not by a wrapped handler. So it was one that was installed past our hooks, or
/// glibc's own. Any of the first kind counts as having run, and is wrapped from now on.
#[cold]
pub fn note_unseen_handler() {
    wrap_all().for_each(|(signal, action)| note_handler_run(signal, action.flags & libc::SA_RESTART != 0));
}

/// How many signal handlers have run on this thread, modulo 2^32.
pub fn handlers_run() -> u32 {
    local().handlers_run.load(Relaxed)
}

/// Tells a waiting call whether a handler has run on its thread since the call began to wait.
#[derive(Clone, Copy)]
pub struct Interruptions {
    restartable: bool,
    ignored: u64,
}

/// Whether every handler that ran during the thread's last wait has `SA_RESTART`.
pub fn all_restart() -> bool {
    local().unrestartable.load(Relaxed) == 0
}

impl Interruptions {
    /// Starts to record the handlers that run on this thread. If `restartable`, handlers with `SA_RESTART` do not
    /// end the call. Nor do signals in `mask`, which the program has blocked for the call.
    pub fn watch(restartable: bool, mask: Option<&libc::sigset_t>) -> Self {
        local().handled.store(0, Relaxed);
        local().unrestartable.store(0, Relaxed);
        Self { restartable, ignored: mask.map_or(0, first_word) }
    }

    /// Makes any handler end the call. The kernel does not restart a call that has already transferred bytes.
    pub fn forbid_restart(&mut self) {
        self.restartable = false;
    }

    /// Whether a handler has run that ends the call.
    pub fn occurred(self) -> bool {
        let signals = if self.restartable { &local().unrestartable } else { &local().handled };
        signals.load(Relaxed) & !self.ignored != 0
    }

    pub fn has_any_run(self) -> bool {
        local().handled.load(Relaxed) != 0
    }

    /// Whether to repeat a system call that has returned `EINTR`, because every handler that ran has `SA_RESTART`.
    pub fn allow_restart(self) -> bool {
        self.restartable && !self.occurred()
    }
}
