//! `sendfile` and `splice`.

use super::driver::conclude;
use super::fork_mode;
use super::kernel_call::{Original, pass_through};
use super::receive::await_input;
use super::send::send;
use crate::common::Context;
use crate::interface::{Copying, KernelOp, Payload, Read, SplitCall, Step};
use crate::kinds::Kind;
use crate::socket::Socket;
use libc::{MSG_NOSIGNAL, MSG_PEEK, MSG_TRUNC, POLLIN, POLLOUT, c_int, pollfd};
use runtime::critical;
use runtime::signal::Interruptions;
use rustix::fs::{self, FileType, OFlags, SeekFrom};
use rustix::io::{ReadWriteFlags, pwritev2};
use rustix::pipe::{PipeFlags, SpliceFlags, pipe_with, tee};
use shared::reason::Reason;
use std::cell::Cell;
use std::io::IoSlice;
use std::time::Duration;
use sys::buffer::{Sink, Source};
use sys::clock::Deadline;
use sys::{Errno, Fd, Result, kernel};

const FILE_CHUNK: usize = 64 * 1024;
/// A writable pipe takes this much without blocking.
const PIPE_BUF: usize = 4096;
/// A recall takes microseconds, unless its process is stopped in the middle.
const LONGEST_RECALL: Duration = Duration::from_secs(2);

fn copying(socket: &Socket, fd: Fd) -> Result<Copying> {
    fork_mode::switch_if_due(socket, fd)?;
    if socket.is_datagram() { Err(Errno::INVAL) } else { Ok(socket.call(fd, Kind::copying)) }
}

/// Lets the kernel read the bytes and send them. A socket that has no TCP connection fails with `error`.
fn send_by_kernel(socket: &Socket, fd: Fd, error: Errno, original: Original) -> Result<usize> {
    send(socket, fd, Payload::KernelOnly { reason: Reason::SpecialFile, error }, 0, None, Some(original))
}

fn send_slice(socket: &Socket, fd: Fd, bytes: &[u8], flags: c_int, parts: SplitCall) -> Result<usize> {
    send(socket, fd, Payload::Bytes(Source::from_slice(bytes)), flags, Some(parts), None)
}

/// `offset` is the program's, or `None` for the file's own.
pub fn send_file(
    socket: &Socket,
    fd: Fd,
    file: Fd,
    offset: Option<&Cell<i64>>,
    len: usize,
    original: Original,
) -> Result<usize> {
    if copying(socket, fd)? == Copying::Needless {
        return send_by_kernel(socket, fd, Errno::INVAL, original);
    }
    // The kernel finds each of these errors before it touches the socket, and knows best which to report.
    let start =
        match offset.map_or_else(|| fs::tell(file), |offset| u64::try_from(offset.get()).map_err(|_| Errno::INVAL)) {
            Ok(start) if len != 0 => start,
            Ok(_) | Err(Errno::BADF | Errno::SPIPE | Errno::INVAL) => return pass_through(original),
            Err(error) => return send_by_kernel(socket, fd, error, original),
        };
    critical::guarded(Vec::new(), |chunk| {
        let read = |chunk: &mut Vec<u8>, done: usize| {
            chunk.resize((len - done).min(FILE_CHUNK), 0);
            rustix::io::pread(file, &mut chunk[..], start + done as u64).map(|count| chunk.truncate(count))
        };
        match read(chunk, 0) {
            Ok(()) => {}
            Err(Errno::BADF | Errno::ISDIR | Errno::SPIPE) => return pass_through(original),
            // The kernel can send some files that `pread` refuses.
            Err(error) => return send_by_kernel(socket, fd, error, original),
        }
        let (mut done, mut parts) = (0, SplitCall::begin());
        while !chunk.is_empty() {
            let sent = send_slice(socket, fd, chunk, if done == 0 { 0 } else { MSG_NOSIGNAL }, parts);
            done = conclude(socket, done, sent)?;
            parts.has_moved = true;
            // Linux too ends the call at a signal, even if the socket has room.
            let is_cut_short = sent != Ok(chunk.len()) || parts.has_met_signal();
            if is_cut_short || done >= len.min(i32::MAX as usize - FILE_CHUNK) || read(chunk, done).is_err() {
                break;
            }
        }
        let end = start + done as u64;
        match offset {
            Some(offset) => offset.set(end as i64),
            None => drop(fs::seek(file, SeekFrom::Start(end))),
        }
        Ok(done)
    })
}

/// From a pipe into the socket. `blocks` is false for `SPLICE_F_NONBLOCK`.
pub fn splice_in(socket: &Socket, fd: Fd, pipe: Fd, len: usize, blocks: bool, original: Original) -> Result<usize> {
    // Copying out of a pipe costs four system calls, so it is done only where the kernel must not write.
    if copying(socket, fd)? != Copying::Required {
        return send_by_kernel(socket, fd, Errno::INVAL, original);
    }
    if len == 0 || !is_pipe(pipe) {
        return pass_through(original);
    }
    critical::guarded(Vec::new(), |bytes| {
        while let Err(error) = peek_at_pipe(pipe, len.min(FILE_CHUNK), bytes) {
            if error != Errno::AGAIN {
                return Err(error);
            }
            await_pipe(pipe, POLLIN, blocks)?;
        }
        if bytes.is_empty() {
            return Ok(0);
        }
        // The bytes leave the pipe only once the socket has taken them.
        let sent = send_slice(socket, fd, bytes, 0, SplitCall::begin())?;
        rustix::io::read(pipe, &mut bytes[..sent]).map(|_| sent)
    })
}

/// From the socket into a pipe. Bytes that are not the kernel's are copied, and then the kernel gets its turn.
pub fn splice_out(socket: &Socket, fd: Fd, pipe: Fd, len: usize, blocks: bool, original: Original) -> Result<usize> {
    fork_mode::switch_if_due(socket, fd)?;
    if socket.is_datagram() {
        return Err(Errno::INVAL);
    }
    // The kernel refuses these before it reads the socket.
    let is_refused = || {
        len == 0
            || !is_pipe(pipe)
            || !fs::fcntl_getfl(pipe).is_ok_and(|mode| mode.intersects(OFlags::WRONLY | OFlags::RDWR))
    };
    loop {
        let is_checked = socket.may_have_own_events();
        if is_checked && is_refused() {
            return pass_through(original);
        }
        if let Some(result) = await_input(socket, fd, 0, KernelOp::Receive, original) {
            return result;
        }
        if is_checked {
            match copy_to_pipe(socket, fd, pipe, len)? {
                0 if !has_room(pipe) => await_pipe(pipe, POLLOUT, blocks)?,
                // Another thread has taken the bytes.
                0 => {}
                done => return Ok(done),
            }
        }
    }
}

/// Moves what can be moved without blocking. The socket's lock is held throughout, so that no other thread can read
/// between our peek and our taking of the bytes that the pipe has accepted.
fn copy_to_pipe(socket: &Socket, fd: Fd, pipe: Fd, len: usize) -> Result<usize> {
    let (mut locked, mut bytes, mut done) = (socket.lock(), [0; PIPE_BUF], 0);
    let last = loop {
        if done == len || !has_room(pipe) {
            break Ok(0);
        }
        let mut peek = Read::new(Sink::from_slice(&mut bytes[..PIPE_BUF.min(len - done)]), MSG_PEEK);
        peek.call.forbid_spin();
        let peeked = match locked.call(fd, |kind, cx| kind.try_recv(cx, &mut peek)) {
            Step::Failed(error) => Err(error),
            _ => Ok(peek.done()),
        };
        let written = match peeked.and_then(|count| write_now(pipe, &bytes[..count])) {
            Ok(0) | Err(Errno::AGAIN) => break Ok(0),
            Ok(written) => written,
            failure => break failure,
        };
        done += written;
        if let Err(error) = locked.call(fd, |kind, cx| skip_peeked(kind, cx, written)) {
            break Err(error);
        }
    };
    drop(locked);
    conclude(socket, done, last)
}

/// Takes `len` bytes that a peek has shown. The peer may have recalled them into the kernel socket since.
fn skip_peeked(kind: &mut Kind, cx: &mut Context, mut len: usize) -> Result<()> {
    let mut deadline = None;
    while len != 0 {
        let mut read = Read::new(Sink::discarding(len), MSG_TRUNC);
        read.call.forbid_spin();
        if let Step::Failed(error) = kind.try_recv(cx, &mut read) {
            return Err(error);
        }
        if read.done() == 0 {
            let mut call = kind.begin_kernel_call(cx, KernelOp::Receive);
            let taken = kernel::receive_now(cx.fd(), read.sink(), MSG_TRUNC);
            call.moved = Some(taken.unwrap_or(0));
            kind.end_kernel_call(cx, &call);
            let deadline = *deadline.get_or_insert_with(|| Deadline::after(Some(LONGEST_RECALL)));
            let goes_on = match taken {
                Ok(1..) => true,
                Err(Errno::AGAIN) => kernel::await_input(cx.fd(), deadline) && !deadline.has_passed(),
                last => kind.judge_end_of_input(cx, last).is_none() && !deadline.has_passed(),
            };
            if !goes_on {
                // The bytes have not come in time. They are in the pipe already, and must not be read again.
                let _ = rustix::net::connect_unspec(cx.fd());
                return Err(Errno::CONNRESET);
            }
        }
        len -= read.done();
    }
    Ok(())
}

fn is_pipe(fd: Fd) -> bool {
    fs::fstat(fd).is_ok_and(|status| FileType::from_raw_mode(status.st_mode) == FileType::Fifo)
}

fn has_room(pipe: Fd) -> bool {
    kernel::events_now(pipe, POLLOUT as u32) != 0
}

/// A pipe has no `MSG_PEEK`, so its bytes are duplicated into a pipe of our own and read from there.
fn peek_at_pipe(pipe: Fd, len: usize, bytes: &mut Vec<u8>) -> Result<()> {
    let (copy, inlet) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    bytes.resize(tee(pipe, &inlet, len, SpliceFlags::NONBLOCK)?, 0);
    rustix::io::read(&copy, &mut bytes[..]).map(|count| bytes.truncate(count))
}

/// `Ok` means that the caller should try again.
fn await_pipe(pipe: Fd, events: i16, blocks: bool) -> Result<()> {
    if !blocks || fs::fcntl_getfl(pipe)?.contains(OFlags::NONBLOCK) {
        return Err(Errno::AGAIN);
    }
    let interruptions = Interruptions::watch(true, None);
    match runtime::sleep((), |()| kernel::poll(&mut [pollfd { fd: pipe.0, events, revents: 0 }], None, None)) {
        Err(error) if !interruptions.allow_restart() => Err(error),
        _ => Ok(()),
    }
}

/// Does not block even if another writer has filled the pipe since it was seen to have room.
fn write_now(pipe: Fd, bytes: &[u8]) -> Result<usize> {
    match pwritev2(pipe, &[IoSlice::new(bytes)], u64::MAX, ReadWriteFlags::NOWAIT) {
        Err(Errno::OPNOTSUPP) => rustix::io::write(pipe, bytes),
        result => result,
    }
}
