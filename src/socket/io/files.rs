//! `sendfile` and `splice`.

use super::send::{has_fast_path, send};
use super::{Transfer, through_kernel};
use crate::socket::{Original, Socket};
use crate::sys::buffer::{Sink, Source};
use crate::sys::{Errno, Fd, Result, critical, kernel};
use crate::wait;
use libc::{MSG_NOSIGNAL, MSG_PEEK, POLLOUT, pollfd};
use rustix::fs::{self, FileType, OFlags, SeekFrom};
use rustix::io::{ReadWriteFlags, pwritev2};
use std::cell::Cell;
use std::io::IoSlice;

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
        let start = match start.and_then(|start| read(chunk, start, len).map(|()| start)) {
            Ok(start) => start,
            Err(_) if len == 0 && socket.direct(fd).is_some() => return Ok(0),
            Err(Errno::SPIPE | Errno::ISDIR) if offset.is_none() && socket.direct(fd).is_some() => {
                return Err(Errno::INVAL);
            }
            Err(error) if socket.direct(fd).is_some() => return Err(error),
            // The kernel knows best how to fail, and which odd files it can send after all.
            Err(_) => return through_kernel(socket, socket.state.lock(), fd, Transfer::Send, original),
        };
        let mut done = 0;
        while !chunk.is_empty() {
            let flags = if done == 0 { 0 } else { MSG_NOSIGNAL };
            let sent = match send(socket, fd, Ok(Source::from_slice(chunk)), flags, None) {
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

/// A splice into the socket is a kernel write like any other.
pub fn splice_in(socket: &Socket, fd: Fd, original: Original) -> Result<usize> {
    prepare(socket, fd)?;
    send(socket, fd, Err(Errno::INVAL), 0, Some(original))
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
        state.waits_seen |= !state.nonblocking;
        state.tend(fd);
        state.close_lane();
        let is_pipe = || fs::fstat(pipe).is_ok_and(|status| FileType::from_raw_mode(status.st_mode) == FileType::Fifo);
        if !state.has_unread_in_ring() || len == 0 || !is_pipe() {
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
        if !blocks || mode.contains(OFlags::NONBLOCK) {
            return Err(Errno::AGAIN);
        }
        let interruptions = crate::sys::signal::Interruptions::watch(true, None);
        let waited =
            wait::sleep((), |()| kernel::poll(&mut [pollfd { fd: pipe.0, events: POLLOUT, revents: 0 }], None, None));
        if waited.is_err() && !interruptions.allow_restart() {
            return waited;
        }
    }
}

/// Another writer may have filled the pipe since it was seen to have room.
fn write_now(pipe: Fd, bytes: &[u8]) -> Result<usize> {
    match pwritev2(pipe, &[IoSlice::new(bytes)], u64::MAX, ReadWriteFlags::NOWAIT) {
        Err(Errno::OPNOTSUPP) => rustix::io::write(pipe, bytes),
        result => result,
    }
}
