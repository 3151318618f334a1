//! What the waits see of an engaged connection.

use super::Promoted;
use crate::interface::{ALWAYS, INPUT, OUTPUT, Readiness, SpinTarget};
use rdma::promotion::NextInput;
use std::os::fd::RawFd;
use sys::{Fd, kernel, tcp};

const READ_HANGUP: u32 = libc::POLLRDHUP as u32;

impl Promoted {
    /// Takes the link's completions and the headers that TCP has, and returns what is ready then.
    pub fn poll(&self, fd: Fd, interest: u32) -> Readiness {
        self.with(fd, |state, channel| {
            let kernels = channel.poll(INPUT | READ_HANGUP | libc::POLLPRI as u32);
            // What the kernel would report if it knew of the shutdown.
            let withheld = match (state.owes_read_shutdown, state.is_write_shut) {
                (false, _) => 0,
                (true, false) => INPUT | READ_HANGUP,
                (true, true) => INPUT | READ_HANGUP | libc::POLLHUP as u32,
            };
            let is_writable = interest & OUTPUT != 0 && state.session.is_writable(channel);
            if interest & OUTPUT != 0 {
                state.waker.count_output_edge(is_writable);
                if !is_writable && state.session.needs_overflow_quota() {
                    state.timers.note_blocked();
                }
            }
            // Counted before the input is checked, so that an arrival in between is an edge the next time too.
            let on_link = state.session.link().map(|link| link.stream.readiness().input_edge);
            let in_kernel = if (kernels | withheld) & INPUT != 0 { tcp::unread(fd) as u64 } else { 0 };
            state.waker.count_input_edge(
                on_link,
                state.session.inbound.position + in_kernel,
                (kernels | withheld) & !INPUT,
            );
            let input = match state.session.next(channel) {
                NextInput::Fast(_) => kernels | INPUT,
                NextInput::Reset => kernels | INPUT | READ_HANGUP | ALWAYS,
                NextInput::Tcp(_) if kernels == 0 => 0,
                // The kernel's input may have been a header, which `next` has just taken.
                NextInput::Tcp(_) => kernels & !INPUT | kernel::events_now(fd, INPUT),
                NextInput::Wait if state.is_read_shut => kernels | INPUT,
                // A FIN is not the end of the stream while the link has yet to deliver.
                NextInput::Wait => 0,
            };
            Readiness {
                events: input | withheld | if is_writable || channel.has_hung_up() { OUTPUT } else { 0 },
                edges: state.waker.edges(),
                spin_target: if state.session.is_promoted() { SpinTarget::Queue } else { SpinTarget::Nothing },
                ..Readiness::REPLACED
            }
        })
    }

    /// Makes `wake_fd` turn readable at the next event of the socket or the link.
    pub fn arm(&self, fd: Fd) {
        self.with(fd, |state, tcp| {
            if state.waker.take_edge(fd) {
                tcp.expect_input();
                // Another thread may have been about to wake for the edge that this one has taken.
                self.notify();
            }
            state.session.link().iter().for_each(|link| link.stream.arm());
        });
    }

    pub fn wake_fd(&self, fd: Fd) -> Option<RawFd> {
        self.state.lock().waker.own_fd(fd)
    }

    pub fn has_waker(&self) -> bool {
        self.state.lock().waker.is_open()
    }
}
