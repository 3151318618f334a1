//! The process's wake-up gate: no thread sleeps through a completion that another has taken.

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
use socket_pair::SocketPair;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use sys::clock::Deadline;
use sys::{Errno, Result};

static GATE: OnceBox<Gate<SocketPair>> = OnceBox::new();

/// Called before a socket goes on RDMA, so that a process without one has no gate.
pub fn prepare() -> Result<()> {
    GATE.get_or_try_init(|| Gate::new().map(Box::new))?.replenish()
}

pub fn exists() -> bool {
    GATE.get().is_some()
}

fn own_index() -> Option<GenerationIndex> {
    (local().gate_ticket.load(Relaxed) as usize).checked_sub(1).map(GenerationIndex)
}

pub fn raise() {
    if let Some(gate) = GATE.get() {
        gate.raise(own_index());
    }
}

/// Raises the gate, and returns once those who were asleep have left it.
pub fn clear() {
    /// One that takes longer is in a signal handler, and so has left its poll already.
    const LONGEST_EXIT: Duration = Duration::from_secs(1);
    let Some(gate) = GATE.get() else { return };
    gate.raise(None);
    let deadline = Deadline::after(Some(LONGEST_EXIT));
    for place in (0..).map(GenerationIndex).take_while(|&place| gate.is_suspended(place).is_some()) {
        while gate.is_suspended(place) == Some(true) && !deadline.has_passed() {
            rustix::thread::sched_yield();
        }
    }
}

/// Called after completions have changed the socket that `audience` sleeps on.
pub fn announce(audience: &Audience) {
    let is_own = local().own_audience.load(Relaxed) == ptr::from_ref(audience).addr();
    if let Some(gate) = GATE.get() {
        gate.announce(settings().gate, audience, own_index(), is_own);
    }
}

/// Runs a member's own arming and re-check, whose completions need not wake the member.
pub fn as_member_of<R>(audience: &Audience, body: impl FnOnce() -> R) -> R {
    local().own_audience.store(ptr::from_ref(audience).addr(), Relaxed);
    let result = body();
    local().own_audience.store(0, Relaxed);
    result
}

/// Held across a fork.
#[cfg(not(loom))]
pub fn freeze() -> impl Sized {
    GATE.get().map(Gate::freeze)
}

pub fn reset_after_fork() {
    if let Some(gate) = GATE.get() {
        gate.reset();
    }
}

/// A thread's place in the poll count. The order is: take a ticket, arm, re-check, sleep.
pub struct Ticket {
    gate: &'static Gate<SocketPair>,
    place: GenerationIndex,
    owner: i32,
}

impl Ticket {
    /// Fails with `ENOMEM`, as `poll` may, if every generation is suspended and no socketpair can be made.
    pub fn take() -> Result<Self> {
        let gate = GATE.get().ok_or(Errno::NOMEM)?;
        let place = gate.enter().map_err(|_| Errno::NOMEM)?;
        local().gate_ticket.store(place.0 as u32 + 1, Relaxed);
        Ok(Self { gate, place, owner: sys::process::owner() })
    }

    /// Ends the re-check, and gives the entry to sleep on. From here on a change that this thread
    /// makes, in a signal handler, wakes it like any other.
    pub fn poll_entry(&self) -> pollfd {
        local().gate_ticket.store(0, Relaxed);
        pollfd { fd: self.gate.with_waker(self.place, |waker| waker.watched.raw()), events: libc::POLLIN, revents: 0 }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        local().gate_ticket.store(0, Relaxed);
        // A signal handler may have forked, and the child's gate starts empty.
        if self.owner == sys::process::owner() {
            self.gate.leave(self.place);
        }
    }
}
