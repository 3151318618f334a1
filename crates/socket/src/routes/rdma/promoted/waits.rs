//! What the waits see of an engaged connection.

use super::{Promoted, PromotedState};
use crate::interface::{ALWAYS, INPUT, KernelRole, OUTPUT, Readiness, SpinTarget, WakeFd};
use crate::routes::rdma::delivery::Delivery;
use crate::routes::rdma::tcp_channel::TcpChannel;
use rdma::promotion::{NextInput, TcpInput};
use sys::Fd;

const READ_HANGUP: u32 = libc::POLLRDHUP as u32;

impl Promoted {
    /// Takes the link's completions, and returns what is ready then.
    ///
    /// One pass polls the link several times, so it can take a completion too late for its answer. The caller may then go to
    /// sleep, and is not notified of what it has taken itself.
    pub fn poll(&self, fd: Fd, interest: u32) -> Readiness {
        let changes = || self.notifier.get().map_or(0, |notifier| notifier.changes());
        let pass = || {
            let (before, readiness) = (changes(), self.poll_once(fd, interest));
            (readiness, readiness.events & interest != 0 || changes() == before)
        };
        if let (readiness, true) = pass() {
            return readiness;
        }
        // A peer could keep a loop going for ever. So after a second pass, the waker cuts the sleep short instead.
        let (readiness, is_final) = pass();
        if !is_final {
            self.state.lock().waker.ring();
        }
        readiness
    }

    fn poll_once(&self, fd: Fd, interest: u32) -> Readiness {
        self.with(fd, |state, tcp| {
            state.session.note_call(tcp, interest & INPUT != 0);
            let is_writable = interest & OUTPUT != 0 && state.session.is_writable(tcp);
            if interest & OUTPUT != 0 {
                state.waker.count_output_edge(is_writable);
                state.timers.is_writer_blocked = !is_writable;
            }
            // Counted before the input is checked, so that an arrival in between is an edge the next time too.
            let on_link = state.session.link().map(|link| link.stream.readiness().input_edge);
            let input = state.input_events(tcp);
            let in_kernel = if input & INPUT != 0 && !state.session.inbound.needs_link() { tcp.unread() } else { 0 };
            let shows_end = interest & READ_HANGUP != 0 || (interest & INPUT != 0 && in_kernel == 0);
            state.has_shown_end |= input & READ_HANGUP != 0 && shows_end && !state.socket.is_read_shut;
            state.waker.count_input_edge(on_link, state.session.inbound.position() + in_kernel, input);
            let has_hung_up = input & libc::POLLHUP as u32 != 0;
            Readiness {
                events: input | if is_writable || has_hung_up { OUTPUT } else { 0 },
                edges: state.waker.edges(),
                spin_target: if state.session.is_promoted() { SpinTarget::Queue } else { SpinTarget::Nothing },
                kernel: if state.stays_in_kernel_sets() { KernelRole::Ask } else { KernelRole::Replaced },
                ..Readiness::REPLACED
            }
        })
    }

    /// Makes `wake_fd` turn readable at the next event of the socket or the link.
    pub fn arm(&self, fd: Fd) {
        self.with(fd, |state, _| {
            // Another thread may have been about to wake for the edge that this one takes.
            if state.waker.take_edge(fd) {
                self.notify();
            }
            state.session.link().iter().for_each(|link| link.stream.arm());
        });
    }

    pub fn wake_fd(&self, fd: Fd) -> Option<WakeFd> {
        self.state.lock().waker.own_fd(fd)
    }

    pub fn has_waker(&self) -> bool {
        self.state.lock().waker.is_open()
    }
}

impl PromotedState {
    /// After a fork only the kernel's epoll set can tell which process has had a one-shot event. So the socket returns there as
    /// soon as the kernel reports nothing that is not true, although recalled bytes may still be on their way.
    fn stays_in_kernel_sets(&self) -> bool {
        self.shared.is_some() && !self.session.inbound.may_meet_foreign_bytes()
    }

    fn input_events(&mut self, tcp: &mut TcpChannel) -> u32 {
        let next = self.session.next(tcp);
        // Whatever the kernel has comes after the run, even a FIN.
        let is_kernel_next = !self.session.inbound.needs_link() && next != NextInput::Wait;
        let kernels = if is_kernel_next { tcp.events(INPUT | READ_HANGUP | libc::POLLPRI as u32) } else { 0 };
        let events = match (next, self.delivery.check(tcp)) {
            (NextInput::Reset, _) | (_, Delivery::Refused) => kernels | INPUT | READ_HANGUP | ALWAYS,
            (NextInput::Link(_) | NextInput::Recalled(_), _) => kernels | INPUT,
            (NextInput::Tcp, Delivery::Awaited(_)) if tcp.unread() == 0 => 0,
            (NextInput::Tcp | NextInput::Wait, _) => kernels,
        };
        let hang_up = if self.owes_read_shutdown { libc::POLLHUP as u32 } else { 0 };
        events | if self.socket.is_read_shut { INPUT | READ_HANGUP | hang_up } else { 0 }
    }
}
