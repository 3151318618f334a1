//! Blocking calls on sockets whose events the kernel does not know.

use crate::Socket;
use crate::readiness::{Asleep, Kernel, Purpose, Spinning};
use libc::{POLLIN, pollfd};
use runtime::critical;
use runtime::gate::Ticket;
use runtime::signal::{self, Interruptions};
use runtime::spin::{Spin, SpinPolicy};
use rustix::net::sockopt::{self, Timeout};
use std::cell::Cell;
use std::time::Duration;
use sys::clock::{Deadline, Ticks};
use sys::{Errno, Fd, Result};

thread_local! {
    static HABIT: Cell<SpinPolicy> = const { Cell::new(SpinPolicy::NEW) };
}

struct Sleeper<'a> {
    socket: &'a Socket,
    asleep: Asleep,
    ticket: Ticket,
    woken_by_gate: bool,
}

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        self.socket.end_sleep(self.asleep, self.woken_by_gate);
    }
}

fn learn(lesson: impl FnOnce(&mut SpinPolicy)) {
    let mut habit = HABIT.get();
    lesson(&mut habit);
    HABIT.set(habit);
}

/// Calls `attempt` whenever the socket may have the `interest`, until it gives anything but
/// `EAGAIN`. `attempt` is told to set its flag once it has moved bytes, after which no signal lets
/// the call restart. Timeouts and signals end the wait as they end the kernel's.
pub fn wait_for<T>(
    socket: &Socket,
    fd: Fd,
    interest: u32,
    mut attempt: impl FnMut(&mut bool) -> Result<T>,
) -> Result<T> {
    let live = || socket.state.lock().live(fd);
    let mut interruptions = Interruptions::watch(true, None);
    let (mut spin, mut has_moved) = (Spin::new(HABIT.get().budget_on_queue()), false);
    let (mut deadline, mut tried, mut handlers_seen) = (None, None, signal::handlers_run());
    loop {
        match attempt(&mut has_moved) {
            Err(Errno::AGAIN) => {}
            result => {
                if spin.has_begun() && !spin.is_over() {
                    learn(|habit| habit.spin_succeeded(&spin, 1));
                }
                return result;
            }
        }
        let can_spin =
            !spin.is_over() && matches!(socket.examine(fd, interest, Purpose::Glance).spinning, Spinning::OnQueue);
        // Most calls end during a short spin, and never pay for reading the option.
        if deadline.is_none() && (!can_spin || spin.is_long() || interruptions.has_any_run()) {
            let timeout = timeout(&mut socket.state.lock(), fd, interest);
            has_moved |= timeout.is_some();
            deadline = Some(Deadline::after(timeout));
        }
        if has_moved {
            interruptions.forbid_restart();
        }
        // A restart looks the descriptor up again.
        let has_handler_run = std::mem::replace(&mut handlers_seen, signal::handlers_run()) != handlers_seen;
        if interruptions.occurred() || (has_handler_run && !socket.state.lock().is_named_by(fd)) {
            learn(|habit| habit.pay_for(&spin));
            return Err(Errno::INTR);
        }
        if deadline.is_some_and(Deadline::has_passed) {
            learn(|habit| habit.pay_for(&spin));
            return Err(Errno::AGAIN);
        }
        if can_spin {
            spin.make_way();
            spin.round(|| true);
            if spin.is_over() {
                learn(SpinPolicy::spin_failed);
            }
            continue;
        }
        let start = Ticks::now();
        match sleep(socket, live(), interest, deadline.and_then(Deadline::remaining), handlers_seen, &mut tried) {
            Err(Errno::INTR) | Ok(()) => learn(|habit| habit.slept(start)),
            Err(error) => return Err(error),
        }
    }
}

pub fn timeout(state: &mut super::state::State, fd: Fd, interest: u32) -> Option<Duration> {
    let (kind, index) = if interest & POLLIN as u32 != 0 { (Timeout::Recv, 0) } else { (Timeout::Send, 1) };
    let may_have_other_holders =
        state.share.is_some() || state.pinned.is_some() || state.is_listener || state.listening.is_some();
    if state.lacks_timeout[index] && !may_have_other_holders {
        return None;
    }
    let timeout = sockopt::socket_timeout(state.live(fd), kind);
    state.lacks_timeout[index] = timeout == Ok(None);
    timeout.ok().flatten()
}

/// `tried` holds the readiness that last kept the caller awake. If an attempt has failed in spite of
/// it, as a peek that wants more does, only a change is worth waking for.
fn sleep(
    socket: &Socket,
    fd: Fd,
    interest: u32,
    timeout: Option<Duration>,
    handlers_seen: u32,
    tried: &mut Option<(u32, [u64; 2])>,
) -> Result<()> {
    let sleeper =
        Sleeper { ticket: Ticket::take()?, socket, asleep: socket.begin_sleep(interest), woken_by_gate: false };
    let outlook = socket.arm_and_examine(fd, interest, sleeper.asleep);
    let readiness = (outlook.events, outlook.edges);
    if (tried.replace(readiness) != Some(readiness) && outlook.events != 0) || !outlook.on_rdma {
        drop(sleeper);
        critical::interruption_point();
        return Ok(());
    }
    let own = match outlook.kernel {
        Kernel::Replaced => pollfd { fd: socket.wake_fd().unwrap_or(-1), events: POLLIN, revents: 0 },
        _ => pollfd { fd: fd.0, events: interest as i16, revents: 0 },
    };
    let mut fds = [own, sleeper.ticket.poll_entry()];
    runtime::sleep(sleeper, |sleeper| {
        // Even after a handler that restarts the call, the caller must look at the descriptor again.
        let result = runtime::poll_unless(|| signal::handlers_run() != handlers_seen, &mut fds, timeout, None);
        sleeper.woken_by_gate = fds[1].revents & POLLIN != 0;
        result.map(drop)
    })
}
