//! The answers of the RDMA routes to the calls of `Route`.

use super::discovery::NextStep;
use super::promoted::Promoted;
use super::tcp_channel::TcpSocket;
use crate::common::Context;
use crate::common::statistics::Record;
use crate::interface::{Direction, Event, Path, Payload, Read, Readiness, RouteReport, Step, WakeFd, Write};
use crate::routes::backoff::Backoff;
use crate::routes::change::Change;
use crate::routes::recall::{Patience, is_every_call_checked};
use crate::routes::stand_in;
use rdma::promotion::QueueLink;
use runtime::process_mark::ProcessMark;
use runtime::signal;
use runtime::spin::time_arming;
use shared::reason::Reason;
use std::any::Any;
use std::net::Shutdown;
use std::sync::Arc;
use sys::tcp::Addresses;
use sys::{Errno, Fd, Result, process, tcp};

pub struct RdmaPath {
    backoff: Backoff,
    promoted: Arc<Promoted>,
    /// What the last `advance` has found.
    readiness: Readiness,
    patience: Patience,
    /// The process whose link this is.
    owner: ProcessMark,
}

impl RdmaPath {
    pub fn new(cx: &Context, backoff: Backoff, addresses: Addresses) -> Self {
        Self {
            backoff,
            promoted: Promoted::new(
                TcpSocket::new(cx.fd(), cx.kernel.is_connector()),
                addresses,
                cx.record,
                cx.kernel.on_earlier_links(),
            ),
            readiness: Readiness::REPLACED,
            patience: Patience::default(),
            owner: ProcessMark::current().unwrap_or(ProcessMark::never()),
        }
    }

    /// Whether this is the child of a fork that no hook has seen. The link and its locks are the parent's, and the child must
    /// not touch them. To the parent it is one more user that bypasses the hooks.
    #[inline]
    pub fn is_orphaned(&self) -> bool {
        !self.owner.is_current()
    }

    pub fn count_call(&mut self, bytes: usize) -> bool {
        self.backoff.count_call(bytes)
    }

    /// Takes the next step towards a link.
    pub fn step(&mut self, cx: &mut Context, is_engaged: bool) -> Option<Change> {
        // An attempt loads libraries and starts threads, and the handler may have interrupted `malloc`.
        if signal::is_in_handler() {
            return None;
        }
        let next_step = self.promoted.seek_link(cx, is_engaged);
        match next_step {
            NextStep::AtOnce => self.backoff.check_at_once(),
            NextStep::Soon | NextStep::Linked => self.backoff.check_again(),
            NextStep::Rarely => self.backoff.check_rarely(),
            NextStep::Never => self.backoff.stop(),
        }
        matches!(next_step, NextStep::Linked).then_some(Change::Engage)
    }

    /// Starts the handshake on a link that a test has made.
    #[cfg(test)]
    pub fn engage_simulated(&self, cx: &mut Context, link: QueueLink) -> Result<Change> {
        self.promoted.engage_simulated(cx, link).map(|()| Change::Engage)
    }

    #[cfg(test)]
    pub fn leave_unwatched(&self) {
        self.promoted.stop_timers_for_test();
    }

    /// Gives the connection back to the kernel if nothing of ours is left in it, and returns whether it has.
    pub fn try_disengage(&mut self, cx: &mut Context) -> bool {
        self.promoted.try_disengage(cx)
    }

    /// Has both directions recalled, and ends the link.
    pub fn leave(&self, cx: &Context, reason: Reason) {
        self.promoted.leave(cx.fd(), reason);
    }

    /// Begins `leave` for a socket that another program is to get.
    pub fn prepare_lending(&self, cx: &Context) {
        self.promoted.begin_leaving(cx.fd(), Reason::Exec);
    }

    /// Ends the link, and returns whether the connection could have another later.
    pub fn leave_for_a_while(&self, cx: &Context) -> bool {
        self.promoted.leave(cx.fd(), Reason::Exec);
        self.promoted.hand_over(cx.fd());
        tcp::is_established(cx.fd()) && !cx.watchers.must_input_pass_kernel()
    }

    /// See [`Promoted::has_had_unseen_reader`].
    pub fn has_had_unseen_reader(&self, cx: &Context) -> bool {
        self.promoted.has_had_unseen_reader(cx)
    }

    /// Ends a path that is no longer engaged, and returns its last report.
    pub fn retire(self, cx: &mut Context) -> RouteReport {
        let report = self.report(None);
        // A vfork child would close only its own copy of the waker, and its parent would forget the number.
        if !process::owns_memory() {
            cx.descriptors.retire(self.promoted.clone());
        }
        report
    }

    pub fn try_send(&mut self, cx: &mut Context, write: &mut Write) -> Step {
        match write.payload() {
            Payload::Invalid(error) => Step::Failed(*error),
            // The protocol must count every byte that goes to TCP, which it cannot do for the kernel's own writes.
            Payload::KernelOnly { reason, .. } => {
                cx.demote(*reason);
                Step::UseKernel
            }
            Payload::Bytes(source) if source.remaining() == 0 => Step::UseKernel,
            Payload::Bytes(source) => {
                let (outcome, on_tcp) = self.promoted.send(cx.fd(), source);
                cx.kernel.count(Direction::Send).add(on_tcp);
                outcome.map_or_else(Step::from, |()| Step::Moved)
            }
        }
    }

    pub fn try_recv(&mut self, cx: &mut Context, read: &mut Read) -> Step {
        if is_every_call_checked() && !self.promoted.is_at(cx.fd()) {
            cx.demote(Reason::UnseenIo);
            return Step::UseKernel;
        }
        if read.is_peek() {
            // Asked first, so that no byte can arrive between the peek and the end.
            let has_ended = read.wants_all() && self.promoted.has_input_ended(cx.fd());
            let peeked = self.promoted.peek(cx.fd(), read.sink());
            if read.sink().has_faulted() {
                return Step::Failed(Errno::FAULT);
            }
            return peeked.map_or_else(Step::from, |count| {
                read.set_peeked(count);
                if count == 0 || has_ended { Step::Ended } else { Step::Moved }
            });
        }
        self.promoted.receive(cx.fd(), read.sink(), &mut self.patience).map_or_else(Step::from, |[on_tcp, on_link]| {
            cx.kernel.count(Direction::Receive).add(on_tcp);
            if on_tcp + on_link == 0 { Step::Ended } else { Step::Moved }
        })
    }

    pub fn advance(&mut self, cx: &Context, interest: u32) {
        self.readiness = self.promoted.poll(cx.fd(), interest);
    }

    pub fn readiness(&self) -> Readiness {
        self.readiness
    }

    pub fn prepare_sleep(&self, cx: &Context) {
        time_arming(|| self.promoted.arm(cx.fd()));
    }

    pub fn wake_fd(&self, cx: &Context) -> Option<WakeFd> {
        self.promoted.wake_fd(cx.fd())
    }

    pub fn on(&mut self, cx: &mut Context, event: Event, is_engaged: bool) {
        let (promoted, fd) = (&self.promoted, cx.fd());
        match event {
            Event::Shutdown(how) => self.shut_down(cx, how),
            Event::Disconnect => promoted.forget_input(fd),
            Event::PrepareHandOver(reason) => promoted.begin_leaving(fd, reason),
            Event::PrepareFork => promoted.begin_leaving(fd, Reason::SharedAfterFork),
            Event::PrepareExit => {
                promoted.note_closing();
                promoted.begin_leaving(fd, Reason::Closing);
            }
            Event::HandOver(_) => promoted.hand_over(fd),
            Event::UnseenWait => self.leave_for_kernel(fd, Reason::UnseenWait),
            // Completions would make the set readable with nothing to report.
            Event::SetExposed if is_engaged => {
                cx.demote(Reason::UnseenWait);
                self.leave_for_kernel(fd, Reason::UnseenWait);
            }
            Event::Fork => {
                promoted.prepare_fork(fd);
                // The epoll sets ask next whether the socket is still replaced.
                if is_engaged {
                    self.readiness = promoted.poll(fd, 0);
                }
            }
            Event::Forked => {
                self.owner = ProcessMark::current().unwrap_or(self.owner);
                promoted.reset_in_child();
                // The child makes a waker of its own, which its epoll sets must pick up.
                if is_engaged {
                    promoted.notify();
                }
            }
            Event::Renumber => promoted.renumber(fd),
            // An exit would no longer find the socket, so the kernel must get its bytes now.
            Event::CloseDuringCall => self.leave_for_kernel(fd, Reason::Closing),
            Event::Close { is_last } => {
                promoted.note_closing();
                promoted.leave(fd, Reason::Closing);
                if is_last && is_engaged {
                    promoted.close_stream(fd, cx.holders.are_all_counted());
                }
                promoted.renumber(Fd(-1));
            }
            Event::Exec { .. } => self.leave_for_kernel(fd, Reason::Exec),
            // The change of route that comes with it has ended the link.
            Event::Demote(_) => {}
            // `seek_link` asks about exposed sets before it makes a link.
            Event::SetExposed => {}
            Event::OptionSet { level: libc::IPPROTO_IP, name: libc::IP_TOS, .. }
            | Event::OptionSet { level: libc::IPPROTO_IPV6, name: libc::IPV6_TCLASS, .. } => {
                promoted.follow_traffic_class(fd);
            }
            Event::OptionSet { .. } => {}
        }
    }

    fn leave_for_kernel(&self, fd: Fd, reason: Reason) {
        self.promoted.leave(fd, reason);
        self.promoted.settle(fd);
    }

    fn shut_down(&mut self, cx: &mut Context, how: Shutdown) {
        // The socket must remember this for longer than the path, which a subprocess ends.
        if how != Shutdown::Write {
            cx.watchers.keep_input_in_kernel();
        }
        if self.promoted.shut_down(cx.fd(), how) {
            // The other direction keeps this link, but a new one could not know of the shutdown.
            self.backoff.stop();
        } else {
            cx.demote(Reason::Closing);
        }
    }

    pub fn withhold_read_shutdown(&self, cx: &Context) -> bool {
        // Only the kernel's shutdown can end the reads of another process.
        !cx.holders.has_others() && self.promoted.withhold_read_shutdown(cx.fd())
    }

    /// `reason` overrules that of the search for a link.
    pub fn report(&self, reason: Option<Reason>) -> RouteReport {
        let path = match self.promoted.path() {
            Path::Tcp(own) => Path::Tcp(reason.unwrap_or(own)),
            path => path,
        };
        RouteReport { path, shm: [0; 2], rdma: self.promoted.carried(), publishes_own_path: reason.is_none() }
    }

    pub fn unread(&self, cx: &Context) -> usize {
        self.promoted.unread(cx.fd())
    }

    pub fn has_bytes_first(&self, cx: &Context) -> bool {
        self.promoted.has_bytes_first(cx.fd())
    }

    pub fn take_error(&self, cx: &Context) -> Option<Errno> {
        self.promoted.take_error(cx.fd())
    }

    pub fn is_at(&self, fd: Fd) -> bool {
        process::owns_memory() || self.promoted.is_at(fd)
    }

    pub fn has_stranded_bytes(&self, cx: &Context) -> bool {
        self.promoted.has_stranded_bytes(cx.fd())
    }

    pub fn has_bytes_of_dead_peer(&self, cx: &Context) -> bool {
        self.promoted.has_bytes_of_dead_peer(cx.fd())
    }

    pub fn replace_socket(&self, cx: &mut Context) -> Result<()> {
        stand_in::fill(cx, |cx| self.promoted.take_rest_of_stream(cx.fd()))
    }

    pub fn has_descriptors(&self) -> bool {
        self.promoted.has_waker()
    }

    /// Frees the link and its descriptor now, not in the background. Returns whether there was one.
    pub fn release_link(&self, cx: &Context) -> bool {
        self.promoted.leave(cx.fd(), Reason::NoResources).map(QueueLink::release).is_some()
    }

    pub fn background_lock(&self) -> impl FnOnce() -> Box<dyn Any> + use<> {
        let promoted = self.promoted.clone();
        || promoted.hold()
    }
}

impl Drop for RdmaPath {
    /// The service thread may keep `Promoted` for longer, and the record goes to the next socket.
    fn drop(&mut self) {
        self.promoted.set_record(Record::unpublished());
    }
}
