//! The process's wake-up gate. When one thread takes an RDMA completion that another is sleeping for, it raises the
//! gate, and the sleeper wakes and checks its sockets again. `docs/gate.md` has the details.

#[cfg(all(test, loom))]
mod model;
mod protocol;
mod socket_pair;

use crate::settings::settings;
use crate::thread::local;
use libc::pollfd;
use once_cell::race::OnceBox;
pub use protocol::Audience;
use protocol::{Gate, GenerationIndex};
use shared::settings::GateMode;
use socket_pair::SocketPair;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use sys::clock::Deadline;
use sys::{Errno, Fd, Result};

static GATE: OnceBox<Gate<SocketPair>> = OnceBox::new();

/// Creates the gate unless it exists. Called before a socket starts to use RDMA, so that other processes spend no
/// descriptors on a gate.
pub fn prepare() -> Result<()> {
    GATE.get_or_try_init(|| Gate::new().map(Box::new))?.replenish()
}

pub fn exists() -> bool {
    GATE.get().is_some()
}

/// A descriptor that is always writable, for making an epoll set readable.
pub fn writable_fd() -> Option<Fd> {
    Some(Fd(GATE.get()?.with_waker(GenerationIndex(0), |waker| waker.watched.raw())))
}

/// Whether the caller has a ticket, and has yet to make the re-check before its sleep.
pub fn is_rechecking() -> bool {
    own_index().is_some()
}

fn own_index() -> Option<GenerationIndex> {
    (local().gate_ticket.load(Relaxed) as usize).checked_sub(1).map(GenerationIndex)
}

/// Wakes every other thread that sleeps at the gate.
pub fn raise() {
    if let Some(gate) = GATE.get() {
        gate.raise(own_index());
    }
}

/// Raises the gate, and waits until the threads that were asleep have returned from their `poll`.
pub fn clear() {
    /// A thread that takes longer to leave is stopped in a signal handler, so its `poll` has returned already.
    const LONGEST_EXIT: Duration = Duration::from_secs(1);
    let Some(gate) = GATE.get() else { return };
    gate.raise(None);
    let deadline = Deadline::after(Some(LONGEST_EXIT));
    for index in (0..).map(GenerationIndex).take_while(|&index| gate.is_suspended(index).is_some()) {
        while gate.is_suspended(index) == Some(true) && !deadline.has_passed() {
            rustix::thread::sched_yield();
        }
    }
}

/// Called after completions have changed the socket that `audience` sleeps on. Raises the gate, unless the mode is
/// `shared` and no other thread sleeps on that socket. `RSRS_GATE` overrules the socket's `usual` mode.
pub fn announce(audience: &Audience, usual: GateMode) {
    let is_own = local().own_audience.load(Relaxed) == ptr::from_ref(audience).addr();
    if let Some(gate) = GATE.get() {
        gate.announce(settings().gate.unwrap_or(usual), audience, own_index(), is_own);
    }
}

/// Runs `body`, in which a thread that has joined `audience` arms and re-checks that socket. `announce` then does
/// not count this thread among those that need waking.
pub fn as_member_of<R>(audience: &Audience, body: impl FnOnce() -> R) -> R {
    local().own_audience.store(ptr::from_ref(audience).addr(), Relaxed);
    let result = body();
    local().own_audience.store(0, Relaxed);
    result
}

/// Locks the gate until the result is dropped. The fork handlers hold it, so that the child gets a consistent gate.
#[cfg(not(loom))]
pub fn freeze() -> impl Sized {
    GATE.get().map(Gate::freeze)
}

pub fn reset_after_fork() {
    if let Some(gate) = GATE.get() {
        gate.reset();
    }
}

/// Counts a thread among the gate's sleepers until it is dropped. To miss no completion, a sleeper must take a
/// ticket, arm its completion queues, re-check its sockets, and only then sleep.
pub struct Ticket {
    gate: &'static Gate<SocketPair>,
    index: GenerationIndex,
    owner: i32,
}

impl Ticket {
    /// Fails with `ENOMEM`, as `poll` may, if every generation is suspended and no socketpair can be made.
    pub fn take() -> Result<Self> {
        let gate = GATE.get().ok_or(Errno::NOMEM)?;
        let index = gate.enter().map_err(|_| Errno::NOMEM)?;
        local().gate_ticket.store(index.0 as u32 + 1, Relaxed);
        Ok(Self { gate, index, owner: sys::process::owner() })
    }

    /// The `pollfd` that the sleeper must add to its `poll`. Call it after the re-check: from here on `raise` wakes
    /// this thread too, in case one of its own signal handlers takes a completion.
    pub fn poll_entry(&self) -> pollfd {
        local().gate_ticket.store(0, Relaxed);
        pollfd { fd: self.gate.with_waker(self.index, |waker| waker.watched.raw()), events: libc::POLLIN, revents: 0 }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        local().gate_ticket.store(0, Relaxed);
        // A signal handler may have forked during the sleep. The child's gate was reset, and does not count this
        // ticket.
        if self.owner == sys::process::owner() {
            self.gate.leave(self.index);
        }
    }
}
