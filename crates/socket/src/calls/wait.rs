//! The waiting of one blocking call: its spin, its sleeps, its timeout and the signals that end it.

use crate::interface::{CallState, Direction, Hearing, KernelRole, Probe, Purpose, SpinTarget};
use crate::socket::Socket;
use crate::waits::Asleep;
use libc::{POLLIN, pollfd};
use runtime::gate::Ticket;
use runtime::signal::{self, Interruptions};
use runtime::spin::{Spin, SpinPolicy, fall_behind};
use runtime::{critical, futex_wait_unless, poll_unless};
use shm::Nap;
use std::cell::Cell;
use std::time::Duration;
use sys::clock::{Deadline, Ticks};
use sys::{Errno, Fd, Result};

thread_local! {
    /// What this thread has learned about spinning on completion queues.
    static POLICY: Cell<SpinPolicy> = const { Cell::new(SpinPolicy::NEW) };
}

fn learn(lesson: impl FnOnce(&mut SpinPolicy)) {
    let mut policy = POLICY.get();
    lesson(&mut policy);
    POLICY.set(policy);
}

/// Withdraws a sleeper from its socket and from the gate, however the sleep ends.
struct SocketSleeper<'a> {
    socket: &'a Socket,
    asleep: Asleep,
    ticket: Ticket,
    was_woken_by_gate: bool,
}

impl Drop for SocketSleeper<'_> {
    fn drop(&mut self) {
        self.socket.end_sleep(self.asleep, self.was_woken_by_gate);
    }
}

/// Its methods are called with no lock held. It has nothing to drop, so a signal handler may jump out of them.
pub struct CallWait<'a> {
    socket: &'a Socket,
    fd: Fd,
    /// Says which of the socket's timeouts applies.
    direction: Direction,
    /// The events to wait for.
    interest: u32,
    interruptions: Interruptions,
    handlers_seen: u32,
    is_interrupted: bool,
    /// Read on first need: most calls end during a short spin, and never pay for the system call.
    deadline: Option<Deadline>,
    queue_spin: Option<Spin>,
    /// The events and edges that last kept the call from sleeping.
    last_ready: Option<(u32, [u64; 2])>,
}

impl<'a> CallWait<'a> {
    #[inline]
    pub fn new(socket: &'a Socket, fd: Fd, direction: Direction, interest: u32) -> Self {
        Self {
            socket,
            fd,
            direction,
            interest,
            interruptions: Interruptions::watch(true, None),
            handlers_seen: signal::handlers_run(),
            is_interrupted: false,
            deadline: None,
            queue_spin: None,
            last_ready: None,
        }
    }

    /// Also counts the handlers that have run since `signal::handlers_run` gave this.
    pub fn since(self, handlers_seen: u32) -> Self {
        Self { handlers_seen, ..self }
    }

    /// Whether a signal handler has run that would have ended the kernel's call.
    #[inline]
    pub fn is_interrupted(&mut self, has_moved: bool) -> bool {
        if self.handlers_seen != signal::handlers_run() {
            self.judge_new_handlers(has_moved);
        }
        self.is_interrupted
    }

    /// Linux restarts a call only after a handler with `SA_RESTART`, and only if it has moved nothing and has no
    /// timeout. The restart looks the descriptor up again, so this socket's wait also ends if that has been closed.
    #[cold]
    fn judge_new_handlers(&mut self, has_moved: bool) {
        self.handlers_seen = signal::handlers_run();
        self.is_interrupted |= has_moved
            || self.interruptions.occurred()
            || self
                .socket
                .call(self.fd, |_, cx| cx.timeout(self.direction).is_some() || !cx.descriptors.contains(self.fd));
    }

    /// The end of the call's time, if it has a timeout and has begun to use it.
    pub fn deadline(&self) -> Option<Deadline> {
        self.deadline.filter(|deadline| deadline.remaining().is_some())
    }

    /// Spins until shared memory differs from `probe`, or for a slice of the call's spin.
    #[inline(always)]
    pub fn on_memory(&mut self, call: &mut CallState, probe: Probe, has_moved: bool) {
        let attachments = self.socket.attachments();
        call.run_spin(
            #[inline(always)]
            |spin| match probe {
                Probe::Input(snapshot) => spin.until(self.interruptions, || attachments.has_input_changed(snapshot)),
                Probe::Room(progress, since) => {
                    fall_behind(since);
                    spin.until(self.interruptions, || attachments.reader_progress() != Some(progress))
                }
            },
        );
        if self.is_interrupted(has_moved) {
            call.forbid_spin();
        }
    }

    /// Lets the call's time run from now on, unless it does already.
    pub fn start_clock(&mut self, timeout: impl FnOnce() -> Option<Duration>) {
        self.deadline.get_or_insert_with(|| Deadline::after(timeout()));
    }

    /// Naps for `limit` at most. If the time runs out or a signal ends the call, the kernel must serve the rest of it.
    pub fn on_futex(&mut self, call: &mut CallState, nap: Nap, limit: Duration, has_moved: bool) {
        call.note_nap();
        let limit = self.deadline.and_then(Deadline::remaining).map_or(limit, |remaining| remaining.min(limit));
        let has_handler_run = || signal::handlers_run() != self.handlers_seen;
        let outcome = runtime::sleep((), |()| futex_wait_unless(has_handler_run, nap.word, nap.expected, limit));
        if outcome == Err(Errno::INTR) && !has_handler_run() {
            signal::note_unseen_handler();
        }
        let is_woken = matches!(outcome, Ok(()) | Err(Errno::AGAIN)) || has_handler_run();
        if self.is_interrupted(has_moved) || !is_woken {
            call.forbid_spin();
        }
    }

    /// Returns when another attempt is worth making: after a round of a spin on the completion queue, or after a sleep.
    /// Fails with `EINTR` or `EAGAIN` where a signal or the timeout would have ended the kernel's call.
    pub fn on_gate(&mut self, has_moved: bool) -> Result<()> {
        let is_interrupted = self.is_interrupted(has_moved);
        let (socket, fd) = (self.socket, self.fd);
        let spin = self.queue_spin.get_or_insert_with(|| Spin::new(POLICY.get().budget_on_queue()));
        let can_spin = !spin.is_over()
            && matches!(socket.poll_ready(fd, self.interest, Purpose::Check).spin_target, SpinTarget::Queue);
        if self.deadline.is_none() && (!can_spin || spin.is_long()) {
            self.deadline = Some(Deadline::after(socket.call(fd, |_, cx| cx.timeout(self.direction))));
        }
        if is_interrupted || self.deadline.is_some_and(Deadline::has_passed) {
            learn(|policy| policy.deduct_spin_time(spin));
            return Err(if is_interrupted { Errno::INTR } else { Errno::AGAIN });
        }
        if can_spin {
            spin.yield_if_due();
            spin.round(|| true);
            if spin.is_over() {
                learn(|policy| policy.spin_failed(spin));
            }
            return Ok(());
        }
        let start = Ticks::now();
        match self.sleep() {
            // The next round judges the handler.
            Err(Errno::INTR) | Ok(()) => learn(|policy| policy.slept(start)),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Like `on_gate`, for a call that waits for the kernel socket alone.
    #[cold]
    pub fn on_kernel(&mut self, has_moved: bool) -> Result<()> {
        let (fd, timeout) = self.socket.call(self.fd, |_, cx| (cx.fd(), cx.timeout(self.direction)));
        let deadline = *self.deadline.get_or_insert_with(|| Deadline::after(timeout));
        if self.is_interrupted(has_moved) || deadline.has_passed() {
            return Err(if self.is_interrupted { Errno::INTR } else { Errno::AGAIN });
        }
        let mut fds = [pollfd { fd: fd.0, events: self.interest as i16, revents: 0 }];
        let has_handler_run = || signal::handlers_run() != self.handlers_seen;
        match runtime::sleep((), |()| poll_unless(has_handler_run, &mut fds, deadline.remaining(), None)) {
            // The next round judges the handler.
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn sleep(&mut self) -> Result<()> {
        let (socket, interest) = (self.socket, self.interest);
        let sleeper = SocketSleeper {
            ticket: Ticket::take()?,
            socket,
            asleep: socket.begin_sleep(interest),
            was_woken_by_gate: false,
        };
        let readiness = socket.prepare_sleep_as(sleeper.asleep, self.fd, interest, Hearing::KernelOnly);
        // An attempt can fail although the socket is ready, as a peek does that wants more. Only a change helps it.
        let ready = Some((readiness.events, readiness.edges));
        let is_newly_ready = std::mem::replace(&mut self.last_ready, ready) != ready && readiness.events != 0;
        if is_newly_ready || !readiness.needs_gate {
            drop(sleeper);
            critical::interruption_point();
            return Ok(());
        }
        let own = match readiness.kernel {
            // Beside the gate only a link says `Ask`. Its waker reports edges, whereas the socket would stay readable for a peek
            // that wants more.
            KernelRole::Replaced | KernelRole::Ask => {
                pollfd { fd: socket.wake_fd().map_or(-1, |waker| waker.number), events: POLLIN, revents: 0 }
            }
            _ => pollfd { fd: socket.call(self.fd, |_, cx| cx.fd().0), events: interest as i16, revents: 0 },
        };
        let mut fds = [own, sleeper.ticket.poll_entry()];
        let timeout = self.deadline.and_then(Deadline::remaining);
        runtime::sleep(sleeper, |sleeper| {
            let result = poll_unless(|| signal::handlers_run() != self.handlers_seen, &mut fds, timeout, None);
            sleeper.was_woken_by_gate = fds[1].revents & POLLIN != 0;
            result.map(drop)
        })
    }

    /// Called when an attempt has ended the call.
    #[inline]
    pub fn finish(&self) {
        if let Some(spin) = self.queue_spin.as_ref().filter(|spin| spin.has_begun() && !spin.is_over()) {
            learn(|policy| policy.spin_succeeded(spin, 1));
        }
    }
}
