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
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;
use sys::tcp::Addresses;
use sys::{Errno, Fd};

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
        RouteReport::on_tcp(option.or(self.holders.is_shared().then_some(Reason::SharedAfterFork)).unwrap_or(reason))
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

    /// `SO_SNDTIMEO` or `SO_RCVTIMEO`.
    pub fn timeout(&mut self, direction: Direction) -> Option<Duration> {
        self.common.preferences.timeout(self.fd, direction, self.common.holders.is_alone())
    }

    /// This process is the only holder again. The others may have moved bytes, and changed flags and options.
    pub fn end_sharing(&mut self) {
        self.holders.drop_share();
        self.preferences.forget_timeouts();
        self.kernel.distrust_counts();
        self.read_status_flags();
        if self.attachments.may_have_own_events() {
            self.read_options();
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
        self.attachments.attach_notifier(self.watchers.registrations())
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
