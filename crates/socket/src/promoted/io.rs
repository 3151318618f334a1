//! Sending and receiving on an engaged connection.

use super::Promoted;
use crate::Socket;
use crate::blocking::wait_for;
use crate::partial::conclude;
use crate::readiness::{INPUT, OUTPUT};
use crate::state::State;
use libc::{MSG_NOSIGNAL, MSG_PEEK, MSG_WAITALL, c_int};
use rdma::promotion::{NextInput, TcpInput};
use runtime::lock::Guard;
use runtime::{critical, signal, thread};
use std::sync::atomic::Ordering::Relaxed;
use sys::buffer::{Sink, Source};
use sys::{Errno, Fd, Result, kernel};

/// A peek copies at most this much from TCP for each byte that it wants, and a send ring besides.
const FRAMING: usize = 33;
const DUPLICATES: usize = 256 * 1024;

/// Keeps the connection engaged for the length of a call.
struct Call<'a> {
    socket: &'a Socket,
    fd: Fd,
    moved: usize,
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let mut state = self.socket.state.lock();
        let fd = state.live(self.fd);
        state.promoted_calls = state.promoted_calls.saturating_sub(1);
        state.disengage(fd);
        state.count_call(self.socket, fd, self.moved);
    }
}

/// Runs `attempt` once, or for a blocking call until it gives anything but `EAGAIN`. It is told
/// whether the call blocks, and tells whether it has moved bytes.
fn serve(
    socket: &Socket,
    mut state: Guard<State>,
    fd: Fd,
    (flags, interest): (c_int, u32),
    mut attempt: impl FnMut(&mut State, Fd, bool, &mut bool) -> Result<usize>,
) -> Result<usize> {
    if state.share.is_some() {
        // Another holder may have changed the mode.
        state.read_status_flags(fd);
    }
    let (blocks, live) = (state.blocks(flags), state.live(fd));
    state.promoted_calls += 1;
    let first = attempt(&mut state, live, blocks, &mut false);
    drop(state);
    critical::guarded(Call { socket, fd, moved: 0 }, |call| {
        let result = match first {
            Err(Errno::AGAIN) if blocks => wait_for(socket, fd, interest, |has_moved| {
                let mut state = socket.state.lock();
                let live = state.live(fd);
                attempt(&mut state, live, blocks, has_moved)
            }),
            result => result,
        };
        call.moved = result.unwrap_or(0);
        result
    })
}

pub fn send(socket: &Socket, state: Guard<State>, fd: Fd, source: &mut Source, flags: c_int) -> Result<usize> {
    let promoted = socket.promoted.get().ok_or(Errno::NOTCONN)?;
    let last = serve(socket, state, fd, (flags, OUTPUT), |state, fd, _, has_moved| {
        let outcome = promoted.send(fd, source, &mut state.sent.bytes);
        *has_moved |= source.done() != 0;
        outcome.map(|()| source.done())
    });
    if last == Err(Errno::PIPE) && source.done() == 0 && flags & MSG_NOSIGNAL == 0 {
        crate::exit::stop_if_exiting();
        signal::raise_broken_pipe();
    }
    last.or_else(|error| conclude(socket, source.done(), Err(error)))
}

pub fn receive(socket: &Socket, state: Guard<State>, fd: Fd, sink: Result<Sink>, flags: c_int) -> Result<usize> {
    match sink {
        Ok(mut sink) => fill(socket, state, fd, &mut sink, flags),
        // The kernel finds a buffer bad only when it has bytes for it.
        Err(Errno::FAULT) => match fill(socket, state, fd, &mut Sink::discarding(1), flags | MSG_PEEK)? {
            0 => Ok(0),
            _ => Err(Errno::FAULT),
        },
        Err(error) => Err(error),
    }
}

fn fill(socket: &Socket, state: Guard<State>, fd: Fd, sink: &mut Sink, flags: c_int) -> Result<usize> {
    let promoted = socket.promoted.get().ok_or(Errno::NOTCONN)?;
    let (wanted, mut peeked) = (sink.remaining(), 0);
    let last = serve(socket, state, fd, (flags, INPUT), |state, fd, blocks, has_moved| {
        let wants_all = blocks && flags & MSG_WAITALL != 0;
        if flags & MSG_PEEK != 0 || wanted == 0 {
            let has_ended = kernel::events_now(fd, libc::POLLRDHUP as u32) != 0 || promoted.inner.lock().is_read_shut;
            peeked = promoted.peek(fd, sink)?;
            if wants_all && peeked < wanted && !has_ended {
                *has_moved = true;
                return Err(Errno::AGAIN);
            }
            return Ok(peeked);
        }
        loop {
            *has_moved |= sink.done() != 0;
            let count = promoted.receive(fd, sink, &mut state.received.bytes)?;
            if count == 0 || !wants_all || sink.remaining() == 0 {
                return Ok(sink.done());
            }
        }
    });
    last.or_else(|error| conclude(socket, sink.done() + peeked, Err(error)))
}

impl Promoted {
    /// Takes all that it can. `EAGAIN` means that some is left.
    fn send(&self, fd: Fd, source: &mut Source, on_tcp: &mut u64) -> Result<()> {
        self.with(Some(fd), |inner, stream| {
            while source.remaining() != 0 {
                let before = source.done();
                let outcome = inner.session.send(stream, source);
                let count = (source.done() - before) as u64;
                match outcome {
                    Ok(true) => {
                        self.carried[0].fetch_add(count, Relaxed);
                        inner.care.note_sent_fast();
                    }
                    Ok(false) => {
                        *on_tcp += count;
                        thread::note_kernel_call();
                        inner.session.refresh(stream);
                        // A link that has stalled is used again once it has delivered everything.
                        inner.session.link().iter().for_each(|link| link.stream.confirm_delivery());
                    }
                    Err(error) => {
                        let was_linked = inner.session.link().is_some();
                        inner.session.refresh(stream);
                        if error == Errno::AGAIN && was_linked && inner.session.link().is_none() {
                            continue;
                        }
                        inner.waker.note_short_write();
                        if inner.session.needs_overflow_quota() {
                            inner.care.note_blocked();
                        }
                        return Err(error);
                    }
                }
                inner.care.has_sent = true;
            }
            Ok(())
        })
    }

    /// Zero is the end of the stream.
    pub fn receive(&self, fd: Fd, sink: &mut Sink, on_tcp: &mut u64) -> Result<usize> {
        self.with(Some(fd), |inner, stream| match inner.session.receive(stream, sink) {
            Ok([slow, fast]) => {
                *on_tcp += slow as u64;
                self.carried[1].fetch_add(fast as u64, Relaxed);
                Ok(slow + fast)
            }
            Err(Errno::AGAIN) if inner.is_read_shut => Ok(0),
            Err(error) => Err(error),
        })
    }

    /// Fails like `receive` if there is nothing to read. The sink stays where it is.
    pub fn peek(&self, fd: Fd, sink: &mut Sink) -> Result<usize> {
        self.with(Some(fd), |inner, stream| {
            stream.was_empty = false;
            let nothing = if inner.is_read_shut { Ok(0) } else { Err(Errno::AGAIN) };
            match inner.session.next(stream) {
                NextInput::Wait => return nothing,
                NextInput::Reset => return Err(inner.session.inbound.take_reset(stream)),
                NextInput::Tcp(_) if stream.peek(&mut [0]).len == 0 => {
                    match kernel::receive_now(fd, &mut Sink::from_slice(&mut [0]), MSG_PEEK) {
                        Err(Errno::AGAIN) => return nothing,
                        Ok(1..) => {}
                        end => return end,
                    }
                }
                NextInput::Tcp(_) | NextInput::Fast(_) => {}
            }
            let most = sink.remaining().saturating_mul(FRAMING).saturating_add(DUPLICATES);
            match sink.tentatively(|sink| inner.session.peek(sink, || stream.copy_unread(most))) {
                // A mark has just come, and its header has not.
                0 if sink.remaining() != 0 => nothing,
                count => Ok(count),
            }
        })
    }

    /// The error that only we know of, once nothing is left to read before it.
    pub fn take_reset(&self) -> Option<Errno> {
        self.with(None, |inner, stream| {
            (inner.session.next(stream) == NextInput::Reset).then(|| inner.session.inbound.take_reset(stream))
        })
    }

    pub fn has_bytes_first(&self) -> bool {
        self.with(None, |inner, stream| matches!(inner.session.next(stream), NextInput::Fast(_)))
    }

    pub fn unread(&self) -> usize {
        self.with(None, |inner, stream| inner.unread(stream))
    }
}

impl super::Inner {
    pub(super) fn unread(&mut self, stream: &mut super::Stream) -> usize {
        stream.was_empty = false;
        self.session.next(stream);
        self.session.peek(&mut Sink::discarding(usize::MAX), || stream.copy_unread(usize::MAX))
    }
}
