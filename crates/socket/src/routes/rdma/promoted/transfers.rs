//! Sending and receiving on an engaged connection. No call blocks.

use super::{Promoted, PromotedState};
use crate::routes::rdma::tcp_channel::TcpChannel;
use libc::MSG_PEEK;
use rdma::promotion::{NextInput, TcpInput};
use runtime::thread;
use sys::buffer::{Sink, Source};
use sys::{Errno, Fd, Result, kernel};

/// In the worst case each of the program's bytes comes behind a header, so a peek may need this many from TCP for it.
const MOST_TCP_BYTES_PER_BYTE: usize = 33;
/// It may also have to pass bytes that TCP repeats after the link has delivered them.
const MOST_REPEATED_BYTES: usize = 256 * 1024;

impl Promoted {
    /// Takes all that it can, and also returns how much of that went to TCP. `EAGAIN` means that some is left.
    pub fn send(&self, fd: Fd, source: &mut Source) -> (Result<()>, usize) {
        self.with(fd, |state, tcp| {
            let mut on_tcp = 0;
            while source.remaining() != 0 {
                let before = source.done();
                let outcome = state.session.send(tcp, source);
                let count = source.done() - before;
                match outcome {
                    Ok(true) => state.carried[0] += count as u64,
                    Ok(false) => {
                        on_tcp += count;
                        thread::note_kernel_call();
                        state.session.refresh(tcp);
                        // A link that has stalled is used again once it has delivered everything.
                        state.session.link().iter().for_each(|link| link.stream.confirm_delivery());
                    }
                    Err(error) if state.can_retry_on_tcp(tcp, error) => continue,
                    Err(error) => {
                        state.waker.note_short_write();
                        if state.session.needs_overflow_quota() {
                            state.timers.note_blocked();
                        }
                        return (Err(error), on_tcp);
                    }
                }
                state.timers.note_sent(outcome == Ok(true));
            }
            (Ok(()), on_tcp)
        })
    }

    /// Returns how many bytes came from TCP and from the link. None at all is the end of the stream.
    pub fn receive(&self, fd: Fd, sink: &mut Sink) -> Result<[usize; 2]> {
        self.with(fd, |state, tcp| match state.session.receive(tcp, sink) {
            Err(Errno::AGAIN) if state.is_read_shut => Ok([0; 2]),
            outcome => outcome.inspect(|[_, on_link]| state.carried[1] += *on_link as u64),
        })
    }

    /// Fails like `receive` if there is nothing to read. The sink does not move on.
    pub fn peek(&self, fd: Fd, sink: &mut Sink) -> Result<usize> {
        self.with(fd, |state, tcp| {
            tcp.expect_input();
            let nothing = if state.is_read_shut { Ok(0) } else { Err(Errno::AGAIN) };
            match state.session.next(tcp) {
                NextInput::Wait => return nothing,
                NextInput::Reset => return Err(state.session.inbound.take_reset(tcp)),
                // The kernel says whether that is the end of the stream, an error, or just no input yet.
                NextInput::Tcp(_) if tcp.peek(&mut [0]).len == 0 => {
                    match kernel::receive_now(fd, &mut Sink::from_slice(&mut [0]), MSG_PEEK) {
                        Err(Errno::AGAIN) => return nothing,
                        Ok(1..) => {}
                        end => return end,
                    }
                }
                NextInput::Tcp(_) | NextInput::Fast(_) => {}
            }
            let most = sink.remaining().saturating_mul(MOST_TCP_BYTES_PER_BYTE).saturating_add(MOST_REPEATED_BYTES);
            match sink.tentatively(|sink| state.session.peek(sink, || tcp.copy_unread(most))) {
                // The link has bytes, but the header that announces them is still on its way over TCP.
                0 => nothing,
                count => Ok(count),
            }
        })
    }

    pub fn has_input_ended(&self, fd: Fd) -> bool {
        kernel::events_now(fd, libc::POLLRDHUP as u32) != 0 || self.state.lock().is_read_shut
    }

    /// The error of a stream that was cut, which the kernel does not know of. It comes after the last unread byte.
    pub fn take_reset(&self, fd: Fd) -> Option<Errno> {
        self.with(fd, |state, tcp| {
            (state.session.next(tcp) == NextInput::Reset).then(|| state.session.inbound.take_reset(tcp))
        })
    }

    pub fn has_bytes_first(&self, fd: Fd) -> bool {
        self.with(fd, |state, tcp| matches!(state.session.next(tcp), NextInput::Fast(_)))
    }

    pub fn unread(&self, fd: Fd) -> usize {
        self.with(fd, PromotedState::unread)
    }
}

impl PromotedState {
    /// Whether a send has failed only because the link has just ended.
    fn can_retry_on_tcp(&mut self, tcp: &mut TcpChannel, error: Errno) -> bool {
        let had_link = self.session.link().is_some();
        self.session.refresh(tcp);
        error == Errno::AGAIN && had_link && self.session.link().is_none()
    }

    /// The program's unread bytes, on both channels.
    pub(super) fn unread(&mut self, tcp: &mut TcpChannel) -> usize {
        tcp.expect_input();
        self.session.next(tcp);
        self.session.peek(&mut Sink::discarding(usize::MAX), || tcp.copy_unread(usize::MAX))
    }
}
