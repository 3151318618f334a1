//! The common parts of a socket together, and what a route is given for the length of one call.

use super::attachments::Attachments;
use super::descriptors::Descriptors;
use super::holders::Holders;
use super::kernel_stream::KernelStream;
use super::notifier::Notifier;
use super::preferences::Preferences;
use super::statistics::{self, Record};
use super::watchers::{Registration, WatcherId, Watchers};
use crate::interface::{Direction, Path, Report, RouteReport};
use runtime::log::{self, Level, info};
use rustix::fs::{OFlags, fcntl_getfl};
use shared::reason::Reason;
use shared::settings::GateMode;
use shm::Segment;
use shm::rendezvous::Meeting;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;
use sys::tcp::{self, Addresses};
use sys::{Errno, Fd, Result, process};

/// Only a bundle: the state is in the parts, which keep it private.
pub struct Common {
    pub descriptors: Descriptors,
    pub preferences: Preferences,
    pub kernel: KernelStream,
    pub holders: Holders,
    pub watchers: Watchers,
    pub record: Record,
}

impl Common {
    pub fn new(fd: Fd, preferences: Preferences) -> Self {
        Self {
            descriptors: Descriptors::new(fd),
            preferences,
            kernel: KernelStream::NEW,
            holders: Holders::default(),
            watchers: Watchers::default(),
            record: statistics::take_record(),
        }
    }

    /// The report of a route that is on TCP for now, for `reason` unless an option or another holder stands in the way.
    pub fn report_waiting(&self, reason: Reason) -> RouteReport {
        let option = self.preferences.has_kernel_option().then_some(Reason::SocketOption);
        let reason = option.or(self.holders.obstacle()).unwrap_or(reason);
        RouteReport {
            shm: self.kernel.on_earlier_lanes(),
            rdma: self.kernel.on_earlier_links(),
            ..RouteReport::on_tcp(reason)
        }
    }

    /// Whether the kernel may get bytes that our count of sent ones lacks.
    #[inline]
    pub fn may_be_writing(&self) -> bool {
        !self.kernel.sent().is_final() || self.holders.has_outsiders()
    }

    pub fn complete_report(&self, RouteReport { path, shm, rdma, .. }: RouteReport) -> Report {
        let (sleeps, gate_wakeups) = (self.watchers.sleeps(), self.watchers.gate_wakeups());
        Report { path, tcp: self.kernel.bytes(), shm, rdma, sleeps, gate_wakeups }
    }

    /// Writes the socket's whole record of statistics. Called after a change of its path, reason or descriptors.
    pub fn publish(&self, report: RouteReport) {
        self.record.set_route(report);
        self.record.set_addresses(self.kernel.known_addresses());
        self.publish_counts();
        self.record.set_descriptor(self.descriptors.numbers().first().copied());
    }

    /// Called after a system call or a sleep, beside which these few stores cost nothing.
    #[inline]
    pub fn publish_counts(&self) {
        self.record.set_counts(self.kernel.bytes(), self.watchers.sleeps(), self.watchers.gate_wakeups());
    }

    /// Like `publish_counts`, at a call of the program's. The first call in a forked child finds the record blank,
    /// and writes all of it.
    #[inline(always)]
    pub fn publish_call(&self, report: impl FnOnce() -> RouteReport) {
        statistics::share_after_fork();
        if self.record.is_blank() { self.publish_first_call(report) } else { self.publish_counts() }
    }

    #[cold]
    fn publish_first_call(&self, report: impl FnOnce() -> RouteReport) {
        self.publish(report());
    }
}

impl Drop for Common {
    fn drop(&mut self) {
        statistics::give_back(self.record);
    }
}

/// A socket's common parts while its lock is held, with a descriptor on which to make system calls.
pub struct Context<'a> {
    fd: Fd,
    common: &'a mut Common,
    attachments: &'a Attachments,
    demotion: Option<Reason>,
}

impl<'a> Context<'a> {
    #[inline(always)]
    pub fn new(fd: Fd, common: &'a mut Common, attachments: &'a Attachments) -> Self {
        Self { fd, common, attachments, demotion: None }
    }

    #[inline(always)]
    pub fn fd(&self) -> Fd {
        self.fd
    }

    #[inline(always)]
    pub fn attachments(&self) -> &'a Attachments {
        self.attachments
    }

    /// Asks for the connection to stay on TCP for good. A route cannot replace itself, so its `Connection` does that
    /// when the route's call has returned.
    pub fn demote(&mut self, reason: Reason) {
        self.demotion.get_or_insert(reason);
    }

    pub fn is_demoting(&self) -> bool {
        self.demotion.is_some()
    }

    #[inline(always)]
    pub fn take_demotion(&mut self) -> Option<Reason> {
        self.demotion.take()
    }

    /// Makes one count of the kernel's bytes exact, and returns whether it is. The kernel cannot tell once a FIN is
    /// among the bytes, so that demotes the connection.
    #[inline]
    pub fn recount(&mut self, direction: Direction) -> bool {
        let outcome = self.common.kernel.recount(self.fd, direction);
        if outcome.is_err_and(|error| error != Errno::AGAIN) {
            self.demote(Reason::Closing);
        }
        outcome.is_ok()
    }

    /// Asks the kernel for `O_NONBLOCK` and `O_ASYNC`, which another holder may have changed.
    pub fn read_status_flags(&mut self) {
        let Ok(flags) = fcntl_getfl(self.fd) else { return };
        self.preferences.set_nonblocking(flags.contains(OFlags::NONBLOCK));
        if flags.contains(OFlags::ASYNC) {
            self.watchers.keep_input_in_kernel();
        }
    }

    /// See [`Preferences::read_options`]. Returns whether they allow a fast path.
    pub fn read_options(&mut self) -> bool {
        self.common.preferences.read_options(self.fd);
        !self.preferences.has_kernel_option()
    }

    /// The sequence number of the client's first byte, if a probe or the saved SYN has shown it.
    pub fn client_number(&mut self) -> Option<u32> {
        if self.common.kernel.probes().client_number().is_none() {
            self.take_saved_syn();
        }
        self.common.kernel.probes().client_number()
    }

    /// Leaves a SYN alone that the program has asked for.
    pub fn take_saved_syn(&mut self) {
        if self.preferences.saves_syn_for_us() {
            self.common.kernel.probes().take_saved_syn(self.fd);
        }
    }

    /// `SO_SNDTIMEO` or `SO_RCVTIMEO`.
    pub fn timeout(&mut self, direction: Direction) -> Option<Duration> {
        self.common.preferences.timeout(self.fd, direction, self.common.holders.is_alone())
    }

    /// This process is the only holder again.
    pub fn end_sharing(&mut self) {
        self.close_mailbox();
        self.holders.drop_share();
        self.reload_settings();
    }

    /// Other holders may have changed flags and options.
    pub fn reload_settings(&mut self) {
        self.preferences.forget_timeouts();
        self.read_status_flags();
        if self.attachments.may_have_own_events() {
            self.read_options();
        }
    }

    /// Takes both counts from the kernel now, so that a later comparison catches any I/O that is not ours.
    pub fn reload_counts(&mut self) {
        self.kernel.distrust_counts();
        if tcp::is_established(self.fd) && self.recount(Direction::Send) {
            self.recount(Direction::Receive);
        }
    }

    /// Counts a call of the program's, and now and then looks for the outsiders. Returns whether they have just gone.
    pub fn review_outsiders(&mut self) -> bool {
        let (fd, Common { holders, kernel, .. }) = (self.fd, &mut *self.common);
        let Some(outsiders) = holders.present_outsiders() else { return false };
        // A vfork child may have other files at our numbers.
        if !outsiders.count_call() || !process::owns_memory() {
            return false;
        }
        if outsiders.review(fd) {
            return true;
        }
        if !outsiders.may_receive() {
            match kernel.has_seen_every_byte(fd) {
                Ok(true) => outsiders.note_exclusive_use(),
                Ok(false) | Err(_) => self.reload_counts(),
            }
        }
        false
    }

    /// Lets a connection that has no lane at its first fork get one later, if descriptors allow.
    pub fn open_mailbox(&mut self) {
        self.attachments.set_expects_segment(self.common.holders.open_mailbox());
    }

    /// Attaches a new lane's segment, and gives it to the holders that were forked before it. The lane must not be used if
    /// they cannot get it.
    pub fn share_segment(&mut self, meeting: &Meeting) {
        self.attachments.attach_segment(meeting.segment.clone());
        if self.holders.has_mailbox() {
            if !meeting.file.as_ref().is_some_and(|file| self.holders.post(&meeting.segment, file)) {
                self.demote(Reason::NoResources);
            }
            self.close_mailbox();
        }
    }

    /// Attaches the segment of a lane that another holder has got for the connection, if one has.
    pub fn fetch_segment(&mut self) -> Option<Result<Arc<Segment>>> {
        let segment = self.holders.fetch()?.map(Arc::new);
        segment.iter().for_each(|segment| self.attachments.attach_segment(segment.clone()));
        self.close_mailbox();
        Some(segment)
    }

    pub fn close_mailbox(&mut self) {
        self.attachments.set_expects_segment(false);
        // A vfork child would close only its own copies, and its parent would forget the numbers.
        if let Some(mailbox) = self.holders.close_mailbox().filter(|_| !process::owns_memory()) {
            self.descriptors.retire(mailbox);
        }
    }

    pub fn addresses(&mut self) -> Option<Addresses> {
        self.common.kernel.look_up_addresses(self.fd)
    }

    /// Looks the addresses up while the kernel still tells them, if the log will want them at the close.
    #[inline]
    pub fn remember_addresses_for_log(&mut self) {
        if log::enabled(Level::Info) {
            self.addresses();
        }
    }

    pub fn log_path(&mut self, path: Path) {
        if let Some(addresses) = self.addresses() {
            info!("connection {addresses} {path}");
        }
    }

    /// Readies the socket and the process for events from RDMA. `None` if there are no descriptors for the gate.
    pub fn make_notifier(&self) -> Option<&'a Arc<Notifier>> {
        // A program that asks for rsockets expects every sleeper to re-check, as upstream's do. Other programs do not.
        let mode = if self.preferences.rdma().is_some() { GateMode::Always } else { GateMode::Shared };
        self.attachments.attach_notifier(self.watchers.registrations(), mode)
    }

    pub fn register(&mut self, registration: Registration) {
        self.watchers.register(registration);
        self.copy_registrations_to_notifier();
    }

    pub fn unregister(&mut self, watcher: WatcherId, entry: u32) {
        self.watchers.unregister(watcher, entry);
        self.copy_registrations_to_notifier();
    }

    fn copy_registrations_to_notifier(&self) {
        self.attachments.notifier().inspect(|notifier| notifier.set_registrations(self.watchers.registrations()));
    }
}

impl Deref for Context<'_> {
    type Target = Common;

    #[inline(always)]
    fn deref(&self) -> &Common {
        self.common
    }
}

impl DerefMut for Context<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Common {
        self.common
    }
}
