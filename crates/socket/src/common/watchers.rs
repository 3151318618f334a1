//! Who waits for a socket: the epoll sets that hold it, and what we know about the program's other waits.

use smallvec::SmallVec;
use std::sync::Arc;
use sys::Fd;

/// Tells sockets apart, for code below `Socket`.
#[derive(Clone, Copy, PartialEq)]
pub struct SocketId(pub usize);

/// Tells epoll sets apart.
#[derive(Clone, Copy, PartialEq)]
pub struct WatcherId(pub usize);

/// An epoll set's promise to check a socket before it sleeps.
pub struct Admission {
    /// Some thread has slept in the set through our hooks, so its waits are likely to be seen.
    pub is_waited_on: bool,
}

/// An epoll set, as its sockets see it. `entry` is the set's number for the registration.
pub trait Watcher: Send + Sync {
    fn id(&self) -> WatcherId;
    /// Asks whether the socket may take input that the kernel does not see. `None` means no: a thread is asleep in
    /// the set, or the set is exposed. A socket that `has_bell` is refused only for sleepers that could not hear it.
    /// Called with the socket's lock held.
    fn admit(&self, entry: u32, has_bell: bool) -> Option<Admission>;
    /// Whether something other than our `epoll_wait` watches the set, such as a `poll` or an outer set.
    fn is_exposed(&self) -> bool;
    /// The socket has changed without the kernel's knowledge. Called with any lock held.
    fn notify(&self, entry: u32);
    /// A descriptor of the socket is about to close. After the last one, the registration is gone.
    fn closing(&self, entry: u32, socket: SocketId, is_last: bool);
    /// Takes the registration out of the kernel's set, or puts it back for the file that has its number now.
    fn set_suspended(&self, entry: u32, socket: SocketId, is_suspended: bool);
}

/// One descriptor of a socket in one epoll set.
#[derive(Clone)]
pub struct Registration {
    watcher: Arc<dyn Watcher>,
    entry: u32,
    fd: Fd,
    wants_input: bool,
}

impl Registration {
    pub fn new(watcher: Arc<dyn Watcher>, entry: u32, fd: Fd) -> Self {
        Self { watcher, entry, fd, wants_input: false }
    }

    pub fn fd(&self) -> Fd {
        self.fd
    }

    pub fn notify(&self) {
        self.watcher.notify(self.entry);
    }

    /// See [`Watcher::closing`]. It locks the set, so the caller must not hold the socket's lock.
    pub fn closing(&self, socket: SocketId, is_last: bool) {
        self.watcher.closing(self.entry, socket, is_last);
    }

    /// See [`Watcher::set_suspended`]. It locks the set, so the caller must not hold the socket's lock.
    pub fn set_suspended(&self, socket: SocketId, is_suspended: bool) {
        self.watcher.set_suspended(self.entry, socket, is_suspended);
    }

    fn is(&self, watcher: WatcherId, entry: u32) -> bool {
        self.entry == entry && self.watcher.id() == watcher
    }
}

#[derive(Default)]
pub struct Watchers {
    registrations: SmallVec<[Registration; 1]>,
    has_seen_wait: bool,
    must_input_pass_kernel: bool,
    sleeps: u64,
    gate_wakeups: u64,
}

impl Watchers {
    pub fn registrations(&self) -> &[Registration] {
        &self.registrations
    }

    pub fn entry_in(&self, watcher: WatcherId, fd: Fd) -> Option<u32> {
        self.registrations.iter().find(|known| known.fd == fd && known.watcher.id() == watcher).map(|known| known.entry)
    }

    pub(super) fn register(&mut self, registration: Registration) {
        self.registrations.push(registration);
    }

    pub(super) fn unregister(&mut self, watcher: WatcherId, entry: u32) {
        self.registrations.retain(|known| !known.is(watcher, entry));
    }

    pub fn set_wants_input(&mut self, watcher: WatcherId, entry: u32, wants_input: bool) {
        let registrations = self.registrations.iter_mut().filter(|known| known.is(watcher, entry));
        registrations.for_each(|known| known.wants_input = wants_input);
    }

    /// Records that the program waits for this socket through our hooks, if `is_wait`.
    #[inline(always)]
    pub fn note_wait(&mut self, is_wait: bool) {
        self.has_seen_wait |= is_wait;
    }

    /// From now on the kernel must see all input: something that we cannot wake waits for it, or the program has
    /// shut the reading side down and only the kernel knows what a read then returns.
    pub fn keep_input_in_kernel(&mut self) {
        self.must_input_pass_kernel = true;
    }

    #[inline(always)]
    pub fn must_input_pass_kernel(&self) -> bool {
        self.must_input_pass_kernel
    }

    /// Whether every reader will check the socket before it sleeps, so that input may arrive without waking anybody.
    /// A program that we have never seen wait may be waiting where we cannot see it.
    pub fn admit_silent_input(&mut self, has_bell: bool) -> bool {
        let has_bell = has_bell && self.input_registrations() == 1;
        for registration in self.registrations.iter().filter(|registration| registration.wants_input) {
            let Some(admission) = registration.watcher.admit(registration.entry, has_bell) else { return false };
            self.has_seen_wait |= admission.is_waited_on;
        }
        self.has_seen_wait
    }

    /// How many registrations want input. A lane can ring for only one.
    pub fn input_registrations(&self) -> usize {
        self.registrations.iter().filter(|registration| registration.wants_input).count()
    }

    /// Whether we have seen the program wait for the socket, directly or in an epoll set.
    pub fn has_any_wait_been_seen(&mut self) -> bool {
        let mut admissions = self.registrations.iter().map(|known| known.watcher.admit(known.entry, false));
        // A set that refuses has a thread asleep in it, which is a wait that we see.
        self.has_seen_wait |= admissions.any(|admission| admission.is_none_or(|admission| admission.is_waited_on));
        self.has_seen_wait || self.sleeps != 0
    }

    pub fn is_any_set_exposed(&self) -> bool {
        self.registrations.iter().any(|known| known.watcher.is_exposed())
    }

    pub fn count_sleep(&mut self) {
        self.sleeps += 1;
    }

    pub fn count_gate_wakeup(&mut self) {
        self.gate_wakeups += 1;
    }

    pub fn sleeps(&self) -> u64 {
        self.sleeps
    }

    pub fn gate_wakeups(&self) -> u64 {
        self.gate_wakeups
    }
}
