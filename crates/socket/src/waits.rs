//! What the waits ask of a socket: its events beyond the kernel's, and a safe way to sleep on it.
//!
//! A thread that is about to sleep calls `begin_sleep`, then `prepare_sleep_as`, and sleeps only if that finds no
//! event. `end_sleep` follows in any case. An epoll set calls `prepare_sleep` alone, because the socket asks its
//! sets before it takes input that would not wake them.

use crate::common::{Registration, WatcherId};
use crate::interface::{Direction, Event, Hearing, INPUT, Purpose, Readiness, WakeFd};
use crate::kinds::Kind;
use crate::socket::{Locked, Socket};
use runtime::gate;
use shm::{Nap, Snapshot};
use std::time::Duration;
use sys::{Fd, kernel};

/// What `begin_sleep` has done, for `end_sleep` to undo.
#[derive(Clone, Copy)]
pub struct Asleep {
    wants_input: bool,
    has_joined_audience: bool,
}

impl Socket {
    /// Whether the socket may have events that the kernel does not know. If not, a wait leaves it to the kernel.
    #[inline(always)]
    pub(crate) fn may_have_own_events(&self) -> bool {
        self.attachments().may_have_own_events()
    }

    /// Catches up with the peer, and returns which of the events of `interest` are ready.
    #[inline(always)]
    pub(crate) fn poll_ready(&self, fd: Fd, interest: u32, purpose: Purpose) -> Readiness {
        if !self.may_have_own_events() {
            return Readiness::KERNEL_ONLY;
        }
        let mut locked = self.lock();
        let (kind, mut cx) = locked.enter(fd);
        kind.advance(&mut cx, interest, purpose);
        kind.readiness(&cx, interest)
    }

    /// What the last `poll_ready` has found. It changes nothing.
    pub(crate) fn readiness(&self, interest: u32) -> Readiness {
        let mut locked = self.lock();
        let (kind, common) = locked.parts();
        kind.readiness(common, interest)
    }

    /// Whether there may be input since `snapshot` was taken. It takes no lock, so a thread can spin on it.
    #[inline(always)]
    pub(crate) fn has_input_changed(&self, snapshot: Snapshot) -> bool {
        self.attachments().has_input_changed(snapshot)
    }

    /// Makes the next `poll_ready` quicker.
    #[inline(always)]
    pub(crate) fn prefetch(&self) {
        self.attachments().prefetch();
    }

    /// Like `poll_ready`, after the kernel has reported `events` for the socket.
    #[inline(never)]
    pub(crate) fn poll_after_kernel_event(&self, fd: Fd, interest: u32, events: u32) -> Readiness {
        self.poll_ready(fd, interest, Purpose::KernelEvent(events))
    }

    /// The kernel socket's events. If another file has taken the number `fd`, the socket is asked through another.
    pub(crate) fn kernel_events(&self, fd: Fd, interest: u32) -> u32 {
        const ERROR: u32 = libc::POLLERR as u32;
        self.call(fd, |_, cx| {
            let (events, queue) = (kernel::events_now(cx.fd(), interest & 0xffff), cx.attachments().error_queue());
            let is_probes = events & ERROR != 0 && queue.is_ours() && !queue.has_true_error(cx.fd());
            events & !(libc::POLLNVAL as u32 | if is_probes { ERROR } else { 0 })
        })
    }

    /// Announces a sleeper. Until `end_sleep`, the socket takes no new step towards input that would not wake it.
    pub(crate) fn begin_sleep(&self, interest: u32) -> Asleep {
        let (mut locked, wants_input) = (self.lock(), interest & INPUT != 0);
        let (kind, common) = locked.parts();
        common.watchers.count_sleep();
        common.publish_call(|| kind.report(common));
        if wants_input {
            common.watchers.note_wait(true);
            common.kernel.count(Direction::Receive).begin_call();
        }
        let has_joined_audience =
            self.attachments().notifier().inspect(|notifier| notifier.audience().join()).is_some();
        Asleep { wants_input, has_joined_audience }
    }

    /// Makes the next event reach the kernel socket, `wake_fd` or the doorbell, and returns the events that came before that.
    pub(crate) fn prepare_sleep(&self, fd: Fd, interest: u32, hearing: Hearing) -> Readiness {
        if !self.may_have_own_events() {
            return Readiness::KERNEL_ONLY;
        }
        self.call(fd, |kind, cx| {
            kind.prepare_sleep(cx, interest, hearing);
            kind.advance(cx, interest, Purpose::Check);
            kind.readiness(cx, interest)
        })
    }

    /// Like `prepare_sleep`, for a thread that has announced itself. Completions that it takes here do not wake itself.
    pub(crate) fn prepare_sleep_as(&self, asleep: Asleep, fd: Fd, interest: u32, hearing: Hearing) -> Readiness {
        match self.attachments().notifier().filter(|_| asleep.has_joined_audience) {
            Some(notifier) => gate::as_member_of(notifier.audience(), || self.prepare_sleep(fd, interest, hearing)),
            None => self.prepare_sleep(fd, interest, hearing),
        }
    }

    /// Lets a thread that waits for nothing but this socket's input sleep on a futex, for as long as it returns.
    pub(crate) fn prepare_nap(&self, fd: Fd) -> Option<(Nap, Duration)> {
        self.call(fd, |kind, cx| kind.prepare_nap(cx))
    }

    pub(crate) fn end_sleep(&self, asleep: Asleep, was_woken_by_gate: bool) {
        if let Some(notifier) = self.attachments().notifier().filter(|_| asleep.has_joined_audience) {
            notifier.audience().leave();
        }
        let mut locked = self.lock();
        let common = locked.common();
        if was_woken_by_gate && asleep.has_joined_audience {
            common.watchers.count_gate_wakeup();
        }
        common.publish_counts();
        if asleep.wants_input {
            common.kernel.count(Direction::Receive).end_call(Some(0));
        }
    }

    /// Whether a `POLLERR` that the kernel has reported was only a probe's. It is gone afterwards.
    #[cold]
    pub(crate) fn is_error_from_probe(&self, fd: Fd) -> bool {
        let queue = self.attachments().error_queue();
        queue.is_ours() && self.call(fd, |_, cx| !queue.has_true_error(cx.fd()))
    }

    /// Ask again before each sleep.
    pub(crate) fn wake_fd(&self) -> Option<WakeFd> {
        self.lock().call_on_any(|kind, cx| kind.wake_fd(cx))
    }
}

/// What only epoll needs.
impl Socket {
    #[inline(always)]
    pub(crate) fn entry_in(&self, watcher: WatcherId, fd: Fd) -> Option<u32> {
        self.lock().common().watchers.entry_in(watcher, fd)
    }

    #[inline(always)]
    pub(crate) fn register(&self, registration: Registration) {
        self.lock().call_on_any(|_, cx| cx.register(registration));
    }

    pub(crate) fn unregister(&self, watcher: WatcherId, entry: u32) {
        self.lock().call_on_any(|_, cx| cx.unregister(watcher, entry));
    }

    #[inline(always)]
    pub(crate) fn set_wants_input(&self, watcher: WatcherId, entry: u32, wants_input: bool) {
        self.lock().common().watchers.set_wants_input(watcher, entry, wants_input);
    }

    /// Counts a sleep of an epoll set that was watching the socket.
    pub(crate) fn count_sleep(&self) {
        let mut locked = self.lock();
        let (kind, common) = locked.parts();
        common.watchers.count_sleep();
        common.publish_call(|| kind.report(common));
    }

    pub(crate) fn note_set_exposed(&self, fd: Fd) {
        if self.may_have_own_events() {
            self.call(fd, |kind, cx| kind.on(cx, Event::SetExposed));
        }
    }

    pub(crate) fn has_descriptor(&self, fd: Fd) -> bool {
        self.lock().common().descriptors.numbers().contains(&fd)
    }

    /// A number that refers to the socket, or -1 if none is left.
    pub(crate) fn any_descriptor(&self) -> Fd {
        self.lock().common().descriptors.any()
    }

    /// Whether the kernel may be told of an `epoll_ctl` late, because events seldom pass through it.
    pub(crate) fn allows_late_epoll_ctl(&self) -> bool {
        let is_fast_and_alone =
            |mut locked: Locked| locked.kind().allows_late_epoll_ctl() && !locked.common().holders.is_shared();
        self.may_have_own_events() && is_fast_and_alone(self.lock())
    }

    /// Whether a kernel socket that is replaced now can serve the connection again later.
    pub(crate) fn can_return_to_kernel(&self) -> bool {
        self.lock().kind().can_return_to_kernel()
    }

    /// Whether another file has been put at the socket's numbers.
    pub(crate) fn has_stand_in(&self) -> bool {
        self.lock().common().kernel.has_stand_in()
    }

    pub(crate) fn has_other_holders(&self) -> bool {
        self.lock().common().holders.has_others()
    }

    /// Tells the other holders that this process may wait for the socket.
    pub(crate) fn note_use(&self) {
        self.lock().call_on_any(|kind, cx| {
            if let Kind::Tcp(connection) = kind {
                connection.refresh(cx);
            }
        });
    }

    /// Tells the other holders that this process is changing the socket's registration in a set that they have too.
    pub(crate) fn note_epoll_edit(&self) {
        self.lock().common().holders.note_epoll_edit();
    }

    /// Whether another process has changed a registration of the socket in a set that was forked.
    pub(crate) fn has_foreign_epoll_edit(&self) -> bool {
        self.lock().common().holders.has_foreign_epoll_edit()
    }
}
