//! `sendfile` and `splice`.

use super::send::{has_fast_path, send};
use super::{Transfer, through_kernel};
use crate::{Original, Socket, promoted};
use libc::{MSG_DONTWAIT, MSG_NOSIGNAL, MSG_PEEK, MSG_TRUNC, MSG_WAITALL, POLLIN, POLLOUT, pollfd};
use runtime::critical;
use rustix::fs::{self, FileType, OFlags, SeekFrom};
use rustix::io::{ReadWriteFlags, pwritev2};
use rustix::pipe::{PipeFlags, SpliceFlags, pipe_with, tee};
use std::cell::Cell;
use std::io::IoSlice;
use sys::buffer::{Sink, Source};
use sys::{Errno, Fd, Result, kernel};

const FILE_CHUNK: usize = 64 * 1024;
/// A writable pipe takes this much without blocking.
const PIPE_BUF: usize = 4096;

/// The kernel would move a datagram without its header.
fn prepare(socket: &Socket, fd: Fd) -> Result<()> {
    if socket.datagram().is_some() { Err(Errno::INVAL) } else { socket.switch_if_due(fd) }
}

/// Reads the file into the fast path. `offset` is the program's, or `None` for the file's own.
pub fn send_file(
    socket: &Socket,
    fd: Fd,
    file: Fd,
    offset: Option<&Cell<i64>>,
    len: usize,
    original: Original,
) -> Result<usize> {
    prepare(socket, fd)?;
    let start = match offset {
        _ if len == 0 || !has_fast_path(socket, fd) => Err(Errno::AGAIN),
        Some(offset) => u64::try_from(offset.get()).map_err(|_| Errno::INVAL),
        None => fs::tell(file),
    };
    critical::guarded(Vec::new(), |chunk| {
        let read = |chunk: &mut Vec<u8>, position: u64, len: usize| {
            chunk.resize(len.min(FILE_CHUNK), 0);
            rustix::io::pread(file, &mut chunk[..], position).map(|count| chunk.truncate(count))
        };
        let is_refused =
            |error| [Errno::BADF, Errno::ISDIR, Errno::SPIPE].contains(&error) || start == Err(Errno::INVAL);
        let start = match start.and_then(|start| read(chunk, start, len).map(|()| start)) {
            Ok(start) => start,
            Err(_) if len == 0 && socket.direct(fd).is_some() => return Ok(0),
            Err(Errno::SPIPE | Errno::ISDIR) if offset.is_none() && socket.direct(fd).is_some() => {
                return Err(Errno::INVAL);
            }
            Err(error) if socket.direct(fd).is_some() => return Err(error),
            // These write nothing, so they need not end a promotion.
            Err(error) if socket.engaged().is_some() && (len == 0 || is_refused(error)) => {
                return runtime::sleep((), |()| original());
            }
            // The kernel knows best how to fail, and which odd files it can send after all.
            Err(_) => return through_kernel(socket, socket.state.lock(), fd, Transfer::Send, original),
        };
        let (mut done, began) = (0, Some(sys::clock::Ticks::now()));
        while !chunk.is_empty() {
            let flags = if done == 0 { 0 } else { MSG_NOSIGNAL };
            let sent = match send(socket, fd, Ok(Source::from_slice(chunk)), flags, began, None) {
                Err(error) if done == 0 => return Err(error),
                last => super::conclude(socket, done, last)? - done,
            };
            done += sent;
            let most = len.min(i32::MAX as usize - FILE_CHUNK);
            if sent < chunk.len() || done >= most || read(chunk, start + done as u64, len - done).is_err() {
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

/// Beside a lane, a splice into the socket is a kernel write like any other.
pub fn splice_in(socket: &Socket, fd: Fd, pipe: Fd, len: usize, blocks: bool, original: Original) -> Result<usize> {
    prepare(socket, fd)?;
    if socket.direct(fd).is_some() || socket.datagram().is_some() {
        return send(socket, fd, Err(Errno::INVAL), 0, None, Some(original));
    }
    let mut state = socket.state.lock();
    if let Some(error) = state.deferred_error.take() {
        return Err(error);
    }
    if state.engaged().is_none() {
        return through_kernel(socket, state, fd, Transfer::Send, original);
    }
    drop(state);
    if len == 0 || !is_pipe(pipe) {
        return runtime::sleep((), |()| original());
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
        let sent = send(socket, fd, Ok(Source::from_slice(bytes)), 0, None, None)?;
        rustix::io::read(pipe, &mut bytes[..sent]).map(|_| sent)
    })
}

fn is_pipe(fd: Fd) -> bool {
    fs::fstat(fd).is_ok_and(|status| FileType::from_raw_mode(status.st_mode) == FileType::Fifo)
}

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
    let interruptions = runtime::signal::Interruptions::watch(true, None);
    match runtime::sleep((), |()| kernel::poll(&mut [pollfd { fd: pipe.0, events, revents: 0 }], None, None)) {
        Err(error) if !interruptions.allow_restart() => Err(error),
        _ => Ok(()),
    }
}

/// Copies from an engaged connection while the pipe has room. `None` if the kernel must go on.
fn splice_promoted(socket: &Socket, fd: Fd, pipe: Fd, len: usize, blocks: bool) -> Result<Option<usize>> {
    if !fs::fcntl_getfl(pipe)?.intersects(OFlags::WRONLY | OFlags::RDWR) {
        return Err(Errno::BADF);
    }
    let has_room = || kernel::events_now(pipe, POLLOUT as u32) != 0;
    while !has_room() {
        await_pipe(pipe, POLLOUT, blocks)?;
    }
    let (mut bytes, mut done) = ([0; PIPE_BUF], 0);
    while done == 0 || (done < len && has_room()) {
        let state = socket.state.lock();
        if state.engaged().is_none() {
            return Ok((done != 0).then_some(done));
        }
        let (sink, flags) =
            (Sink::from_slice(&mut bytes[..PIPE_BUF.min(len - done)]), if done == 0 { 0 } else { MSG_DONTWAIT });
        let peeked = promoted::receive(socket, state, fd, Ok(sink), flags | MSG_PEEK);
        let written = match peeked.and_then(|count| write_now(pipe, &bytes[..count])) {
            Ok(written @ 1..) => written,
            last => return super::conclude(socket, done, last).map(Some),
        };
        let mut discard = || kernel::receive_now(fd, &mut Sink::discarding(written), MSG_TRUNC);
        done += super::receive(socket, fd, Ok(Sink::discarding(written)), MSG_TRUNC | MSG_WAITALL, &mut discard)?;
    }
    Ok(Some(done))
}

/// Empties the ring into the pipe before the kernel gets its turn. `blocks` is false for
/// `SPLICE_F_NONBLOCK`.
pub fn splice_out(socket: &Socket, fd: Fd, pipe: Fd, len: usize, blocks: bool, original: Original) -> Result<usize> {
    prepare(socket, fd)?;
    if socket.direct(fd).is_some() {
        return Err(Errno::INVAL);
    }
    loop {
        let mut state = socket.state.lock();
        if state.engaged().is_some() {
            drop(state);
            if len == 0 || !is_pipe(pipe) {
                return runtime::sleep((), |()| original());
            }
            match splice_promoted(socket, fd, pipe, len, blocks)? {
                Some(done) => return Ok(done),
                None => continue,
            }
        }
        state.waits_seen |= !state.nonblocking;
        state.tend(fd);
        state.close_lane();
        if !state.has_unread_in_ring() || len == 0 || !is_pipe(pipe) {
            return through_kernel(socket, state, fd, Transfer::Receive, original);
        }
        let (mut bytes, mut done) = ([0; PIPE_BUF], 0);
        let mode = fs::fcntl_getfl(pipe)?;
        if !mode.intersects(OFlags::WRONLY | OFlags::RDWR) {
            return Err(Errno::BADF);
        }
        while done < len && state.has_unread_in_ring() && kernel::events_now(pipe, POLLOUT as u32) != 0 {
            let mut sink = Sink::from_slice(&mut bytes[..PIPE_BUF.min(len - done)]);
            state.take_from_ring(fd, &mut sink, MSG_PEEK)?;
            let count = sink.done();
            let written = match write_now(pipe, &bytes[..count]) {
                Ok(written) => written,
                Err(Errno::AGAIN) => break,
                Err(error) if done == 0 => return Err(error),
                Err(_) => break,
            };
            state.take_from_ring(fd, &mut Sink::discarding(written), 0)?;
            done += written;
        }
        state.open_lane(fd);
        drop(state);
        if done != 0 {
            return Ok(done);
        }
        await_pipe(pipe, POLLOUT, blocks)?;
    }
}

/// Another writer may have filled the pipe since it was seen to have room.
fn write_now(pipe: Fd, bytes: &[u8]) -> Result<usize> {
    match pwritev2(pipe, &[IoSlice::new(bytes)], u64::MAX, ReadWriteFlags::NOWAIT) {
        Err(Errno::OPNOTSUPP) => rustix::io::write(pipe, bytes),
        result => result,
    }
}
