//! One registration of a socket of ours in an epoll set.

mod kernel_sync;

use super::ready_queue::token;
use crate::interface::{INPUT, KernelRole, OUTPUT, Readiness, SpinTarget, WakeFd};
use crate::socket::{SOCKETS, Socket};
use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLET, EPOLLEXCLUSIVE, EPOLLONESHOT, c_int};
use runtime::private::PrivateFd;
use runtime::settings::given_spin;
use runtime::table::Handle;
use sys::clock::{MILLISECOND, Ticks};
use sys::{Fd, Result};

/// An entry that has had no traffic for this long is left to the kernel.
const IDLE_AFTER: u64 = 8 * MILLISECOND;
/// It must also have been checked this often. With many busy connections, one round of the program can take longer.
const IDLE_CHECKS: u8 = 32;

/// The events and data of an `epoll_event`. It is packed like the kernel's, since every entry has two.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C, packed(4))]
pub struct Interest {
    pub events: u32,
    pub data: u64,
}

impl Interest {
    #[inline]
    pub(super) fn has(self, flags: c_int) -> bool {
        self.events & flags as u32 != 0
    }
}

/// Whether the kernel may be told of this interest late. Edges and exclusive wake-ups belong to the moment of the call.
pub fn can_be_postponed(interest: Option<Interest>) -> bool {
    interest.is_none_or(|interest| !interest.has(EPOLLET | EPOLLEXCLUSIVE))
}

/// The state of a one-shot registration. Others are always armed.
#[derive(Clone, Copy, PartialEq)]
enum Trigger {
    Armed,
    SpentInKernel,
    /// We have reported it. The kernel does not know that, and must not report it again.
    SpentByUs,
}

/// How `epoll_ctl` has served a change.
#[derive(Clone, Copy, PartialEq)]
pub enum Served {
    /// By the program's own call.
    ByKernel,
    /// By us. The kernel is told just before it is next asked.
    Postponed,
    /// By us, because the kernel's registration is not what the program thinks. The kernel is told at once.
    ByUs,
    /// Like `ByUs`, for a socket that has said `KernelRole::Replaced`.
    AsReplaced,
}

/// The keys under which the set's index can hold an entry.
#[derive(Clone, Copy)]
pub enum IndexKey {
    /// The program's data.
    Data,
    /// The token of the socket's `wake_fd`.
    WakeToken,
}

pub struct Entry {
    socket: Handle<Socket>,
    fd: Fd,
    /// What the program has asked for. `None` after a removal that the kernel has yet to be told of.
    wanted: Option<Interest>,
    in_kernel: Option<Interest>,
    trigger: Trigger,
    /// The kernel's registration needs an `EPOLL_CTL_MOD` even if its flags are right, to arm it again.
    must_modify: bool,
    /// The socket has said `KernelRole::Replaced`, so our waits must not find it in the kernel's set.
    is_replaced: bool,
    /// It is replaced by a link, beside which the kernel socket still has the connection.
    is_on_link: bool,
    /// It was replaced at a fork. The other process may have put it back into the kernel's set since.
    may_be_in_kernel: bool,
    /// It is out of the kernel's set while another file is put at its number.
    is_suspended: bool,
    /// What the socket has been told. A postponed change never withdraws it, which saves taking the socket's lock.
    has_asked_for_input: bool,
    /// The last change was postponed, and has left the entry level-triggered.
    changes_plainly: bool,
    is_dirty: bool,
    is_active: bool,
    /// The current scan must ask the socket.
    is_stale: bool,
    /// Made by the first write, so that a socket which never leaves TCP takes no memory for it.
    overlay: Option<Box<Overlay>>,
}

/// What an entry has once the overlay has checked it.
struct Overlay {
    readiness: Readiness,
    last_busy: Ticks,
    has_had_traffic: bool,
    empty_checks: u8,
    /// The number of the last batch of events that included the entry.
    batch: u32,
    /// For edge triggering: the socket's counters at the last report.
    reported_edges: Option<[u64; 2]>,
    /// By `IndexKey`.
    keys: [Option<u64>; 2],
    /// The `WakeFd::serial` of the last waker that the set has registered.
    waker_serial: u32,
    /// The real socket, after a stand-in has taken its number while it stays registered for another process.
    original: Option<PrivateFd>,
}

impl Overlay {
    const NEW: Self = Self {
        readiness: Readiness::KERNEL_ONLY,
        last_busy: Ticks::ZERO,
        has_had_traffic: false,
        empty_checks: 0,
        batch: 0,
        reported_edges: None,
        keys: [None; 2],
        waker_serial: 0,
        original: None,
    };

    #[cold]
    fn boxed() -> Box<Self> {
        Box::new(Self::NEW)
    }
}

/// What the program has asked for.
impl Entry {
    pub fn new(socket: Handle<Socket>, fd: Fd) -> Self {
        Self {
            socket,
            fd,
            wanted: None,
            in_kernel: None,
            trigger: Trigger::Armed,
            must_modify: false,
            is_replaced: false,
            is_on_link: false,
            may_be_in_kernel: false,
            is_suspended: false,
            has_asked_for_input: false,
            changes_plainly: false,
            is_dirty: false,
            is_active: false,
            is_stale: false,
            overlay: None,
        }
    }

    #[inline(always)]
    fn overlay(&self) -> &Overlay {
        self.overlay.as_deref().unwrap_or(&Overlay::NEW)
    }

    #[inline(always)]
    fn overlay_mut(&mut self) -> &mut Overlay {
        self.overlay.get_or_insert_with(Overlay::boxed)
    }

    #[inline(always)]
    pub fn socket(&self) -> &Handle<Socket> {
        &self.socket
    }

    #[inline(always)]
    pub fn fd(&self) -> Fd {
        self.fd
    }

    #[inline(always)]
    pub fn wanted(&self) -> Option<Interest> {
        self.wanted
    }

    #[inline(always)]
    pub fn interest(&self) -> u32 {
        self.wanted.map_or(0, |wanted| wanted.events)
    }

    /// Whether the kernel would judge a change as the program expects.
    pub fn is_in_step(&self) -> bool {
        self.wanted == self.in_kernel && !self.is_dirty && !self.is_replaced
    }

    pub fn is_spent_by_us(&self) -> bool {
        self.trigger == Trigger::SpentByUs
    }

    pub fn allows_postponing(&self) -> bool {
        can_be_postponed(self.in_kernel) && !self.may_be_spent_unseen()
    }

    /// A program changes an armed one-shot entry mostly because a wait past our hooks has spent it.
    fn may_be_spent_unseen(&self) -> bool {
        self.trigger == Trigger::Armed && self.in_kernel.is_some_and(|interest| interest.has(EPOLLONESHOT))
    }

    /// Records an `epoll_ctl`. Returns whether the entry wants input, if the socket must be told of that.
    pub fn change(&mut self, wanted: Option<Interest>, served: Served) -> Option<bool> {
        let is_postponed = served == Served::Postponed;
        self.changes_plainly = is_postponed && !wanted.is_some_and(|wanted| wanted.has(EPOLLONESHOT));
        if served == Served::ByKernel {
            (self.in_kernel, self.must_modify) = (wanted, false);
        } else {
            let was_left_out = self.is_spent_by_us() && self.in_kernel.is_none();
            let may_be_spent = self.trigger == Trigger::SpentInKernel || self.may_be_spent_unseen();
            self.must_modify |= may_be_spent || was_left_out || !can_be_postponed(wanted);
        }
        if served == Served::AsReplaced {
            self.set_replaced(true);
        }
        // Like the kernel's, a change arms the trigger again and forgets the edges.
        (self.wanted, self.trigger) = (wanted, Trigger::Armed);
        self.overlay.iter_mut().for_each(|overlay| overlay.reported_edges = None);
        self.update_wants_input(is_postponed)
    }

    /// Returns whether the entry wants input, if the socket must be told of that.
    #[inline(always)]
    pub fn update_wants_input(&mut self, is_postponed: bool) -> Option<bool> {
        let wants_input = self.interest() & INPUT != 0 || (is_postponed && self.has_asked_for_input);
        (std::mem::replace(&mut self.has_asked_for_input, wants_input) != wants_input).then_some(wants_input)
    }

    /// Event loops change a busy socket's interest several times for each message. This serves such a change without
    /// the socket's lock, if the last one was postponed too. It returns whether it has, and the entry is dirty then.
    #[inline(always)]
    pub fn change_again(&mut self, operation: c_int, fd: Fd, event: Option<Interest>) -> bool {
        // `Quiet` shows that the socket was on a fast path at the last check, and the next check comes before any report.
        let is_fast = self.is_active && self.overlay().readiness.kernel == KernelRole::Quiet;
        if self.fd != fd || !is_fast || !self.changes_plainly || !SOCKETS.holds(fd.0, &self.socket) {
            return false;
        }
        self.wanted = match (operation, self.wanted, event) {
            (EPOLL_CTL_DEL, Some(_), _) => None,
            (EPOLL_CTL_ADD, None, Some(new)) | (EPOLL_CTL_MOD, Some(_), Some(new))
                if !new.has(EPOLLET | EPOLLEXCLUSIVE | EPOLLONESHOT)
                    && (new.events & INPUT == 0 || self.has_asked_for_input)
                    // New data would need a new place in the index.
                    && self.key(IndexKey::Data) == Some(new.data) =>
            {
                Some(new)
            }
            _ => return false,
        };
        self.note_notified();
        true
    }

    /// The same for a socket that has only ever used TCP. The kernel judges the change at once, in `original`. `None` means
    /// that nothing was done. Call `update_wants_input` afterwards.
    #[inline(always)]
    pub fn change_on_tcp(
        &mut self,
        operation: c_int,
        fd: Fd,
        event: Option<Interest>,
        original: impl FnOnce() -> Result<usize>,
    ) -> Option<Result<usize>> {
        let wanted = match (operation, event) {
            (EPOLL_CTL_DEL, _) => None,
            (EPOLL_CTL_ADD | EPOLL_CTL_MOD, Some(new)) if !new.has(EPOLLONESHOT) => Some(new),
            _ => return None,
        };
        // Without an overlay the entry has never been postponed, replaced or spent.
        let is_kernels = self.overlay.is_none() && !self.is_suspended && !self.socket.may_have_own_events();
        if self.fd != fd || !is_kernels || !SOCKETS.holds(fd.0, &self.socket) {
            return None;
        }
        Some(original().inspect(|_| (self.wanted, self.in_kernel) = (wanted, wanted)))
    }
}

/// What the overlay has found, and what it has reported.
impl Entry {
    #[inline(always)]
    pub fn readiness(&self) -> &Readiness {
        &self.overlay().readiness
    }

    /// Asks the socket with `check`, and stores the answer.
    #[inline(always)]
    pub fn observe(&mut self, check: impl FnOnce(&Socket, Fd, u32) -> Readiness) {
        let readiness = check(&self.socket, self.fd, self.interest());
        let overlay = self.overlay_mut();
        overlay.has_had_traffic |=
            readiness.edges[0] != overlay.readiness.edges[0] || readiness.edges[1] != overlay.readiness.edges[1];
        overlay.readiness = readiness;
    }

    #[inline(always)]
    pub fn is_replaced(&self) -> bool {
        self.is_replaced
    }

    #[inline(always)]
    pub fn is_on_link(&self) -> bool {
        self.is_on_link
    }

    /// Returns whether that is a change.
    fn set_replaced(&mut self, is_replaced: bool) -> bool {
        let is_change = std::mem::replace(&mut self.is_replaced, is_replaced) != is_replaced;
        if is_change {
            self.is_on_link = is_replaced && self.socket.can_return_to_kernel();
        }
        is_change
    }

    /// Follows the last answer's `KernelRole`. Returns whether the kernel's set may need a change for that.
    pub fn follow_kernel_role(&mut self) -> bool {
        self.set_replaced(self.readiness().kernel == KernelRole::Replaced) || self.may_be_in_kernel
    }

    #[inline(always)]
    pub fn key(&self, which: IndexKey) -> Option<u64> {
        self.overlay().keys[which as usize]
    }

    /// Returns the old key.
    pub fn set_key(&mut self, which: IndexKey, key: u64) -> Option<u64> {
        self.overlay_mut().keys[which as usize].replace(key)
    }

    /// Whether the set has registered this very waker.
    pub fn is_woken_by(&self, waker: WakeFd) -> bool {
        self.key(IndexKey::WakeToken) == Some(token(waker.number)) && self.overlay().waker_serial == waker.serial
    }

    /// A later waker counts edges from zero again, so it could meet the counts that were reported for an earlier one.
    pub fn note_waker(&mut self, serial: u32) {
        let overlay = self.overlay_mut();
        let earlier = std::mem::replace(&mut overlay.waker_serial, serial);
        if earlier != 0 && earlier != serial {
            overlay.reported_edges = None;
        }
    }

    pub fn take_wake_token(&mut self) -> Option<u64> {
        self.overlay.as_mut()?.keys[IndexKey::WakeToken as usize].take()
    }

    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.is_active
    }

    /// Returns the old value.
    #[inline(always)]
    pub fn set_active(&mut self, is_active: bool) -> bool {
        std::mem::replace(&mut self.is_active, is_active)
    }

    /// Whether nothing has arrived for so long that the set should stop checking the socket. If `is_among_many`, that
    /// comes soon for a lane that can ring the doorbell, since it loses little by it.
    #[inline]
    pub fn is_idle(&mut self, now: Ticks, is_among_many: bool) -> bool {
        let overlay = self.overlay_mut();
        if std::mem::take(&mut overlay.has_had_traffic) {
            (overlay.last_busy, overlay.empty_checks) = (now, 0);
        }
        overlay.empty_checks = overlay.empty_checks.saturating_add(1);
        if is_among_many && matches!(overlay.readiness.spin_target, SpinTarget::Memory { has_bell: true, .. }) {
            return overlay.empty_checks >= IDLE_CHECKS;
        }
        // The entry must outlast a spin that the user has set. A nanosecond can have up to three ticks.
        let spin = || given_spin().map_or(0, |spin| 3 * spin.as_nanos() as u64);
        let silence = now.since(overlay.last_busy);
        silence >= IDLE_AFTER && overlay.empty_checks >= IDLE_CHECKS && silence >= IDLE_AFTER + spin()
    }

    /// Finds out without the socket's lock whether the last answer may be outdated. Any change that shared memory does
    /// not show either notifies the entry or reaches the kernel.
    #[inline(always)]
    pub fn check_stale(&mut self) {
        let readiness = self.readiness();
        self.is_stale = readiness.kernel != KernelRole::Quiet
            || self.fires()
            || !matches!(readiness.spin_target, SpinTarget::Memory { snapshot, .. } if !self.socket.has_input_changed(snapshot));
    }

    #[inline(always)]
    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    /// Makes the next scan ask the socket.
    #[inline(always)]
    pub fn note_notified(&mut self) {
        let overlay = self.overlay_mut();
        (overlay.has_had_traffic, overlay.readiness.spin_target) = (true, SpinTarget::Nothing);
    }

    /// Whether the last answer has something to report.
    #[inline]
    pub fn fires(&self) -> bool {
        let Overlay { readiness, reported_edges, .. } = self.overlay();
        let Some(wanted) = self.wanted.filter(|_| readiness.events != 0 && self.trigger == Trigger::Armed) else {
            return false;
        };
        let has_moved = |edge: usize| reported_edges.is_none_or(|reported| reported[edge] != readiness.edges[edge]);
        // While the socket is in the kernel's set, the kernel reports its output edges.
        !wanted.has(EPOLLET)
            || (readiness.events & !OUTPUT != 0 && has_moved(0))
            || (readiness.events & OUTPUT != 0 && self.is_replaced && has_moved(1))
    }

    /// Whether the entry must stay active although its next event would reach the kernel. That is so while it has
    /// unread input, which a later event from the kernel must include.
    pub fn holds_events(&self) -> bool {
        self.fires() || (self.readiness().events & INPUT != 0 && !self.is_replaced)
    }

    #[inline(always)]
    pub fn is_in_batch(&self, batch: u32) -> bool {
        self.overlay().batch == batch
    }

    /// Whether an event of this batch from the kernel can be this entry's.
    #[inline]
    pub fn can_have_kernel_event(&self, batch: u32) -> bool {
        // Another thread may have replaced the socket while the event was on its way. It still spends a one-shot entry.
        let is_in_set = !self.is_replaced || self.wanted.is_some_and(|wanted| wanted.has(EPOLLONESHOT));
        !self.is_in_batch(batch) && is_in_set && self.trigger != Trigger::SpentInKernel
    }

    #[inline]
    fn note_reported(&mut self, batch: u32) {
        let overlay = self.overlay_mut();
        (overlay.batch, overlay.has_had_traffic, overlay.reported_edges) = (batch, true, Some(overlay.readiness.edges));
    }

    /// Records that the kernel has reported the entry. Returns false if the event must be dropped, because another
    /// thread has reported this one-shot entry while the event was on its way.
    pub fn note_reported_by_kernel(&mut self, batch: u32) -> bool {
        if self.wanted.is_some_and(|wanted| wanted.has(EPOLLONESHOT)) {
            // Another process may have armed it again.
            if self.trigger == Trigger::SpentByUs && !self.socket.has_foreign_epoll_edit() {
                // The event has disarmed the kernel's registration all the same.
                self.must_modify = true;
                return false;
            }
            self.trigger = Trigger::SpentInKernel;
        }
        self.note_reported(batch);
        true
    }

    /// For a one-shot entry that fires. Another process may have spent it, which only the kernel's set knows. So may
    /// another thread, if `has_fetchers`. That set therefore decides if it can see the event too, and this returns true then.
    #[cold]
    pub fn leave_to_kernel_if_contested(&mut self, has_fetchers: bool) -> bool {
        let is_left = self.is_in_step()
            && (has_fetchers || self.socket.has_foreign_epoll_edit())
            && self.socket.kernel_events(self.fd, self.interest()) != 0;
        if is_left {
            self.trigger = Trigger::SpentInKernel;
        }
        is_left
    }

    /// Records that the overlay has reported the entry. Returns whether that has spent a one-shot entry, which must then
    /// leave the kernel's set.
    #[inline]
    pub fn note_reported_by_us(&mut self, batch: u32) -> bool {
        self.note_reported(batch);
        let is_one_shot = self.wanted.is_some_and(|wanted| wanted.has(EPOLLONESHOT));
        if is_one_shot {
            self.trigger = Trigger::SpentByUs;
        }
        is_one_shot
    }
}
