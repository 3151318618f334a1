//! What only the rsocket API has: the options of `SOL_RDMA`, direct data placement, and datagrams.

use super::driver::{drive, retry};
use super::fork_mode;
use crate::common::Context;
use crate::interface::{Direction, Event, Payload, Write};
use crate::kinds::Kind;
use crate::socket::Socket;
use libc::{MSG_NOSIGNAL, MSG_OOB, MSG_PEEK, c_int};
use rdma::verbs::{PathRecord, UserBuffer};
use rdma::{Arrival, Options};
use std::net::SocketAddr;
use sys::buffer::{Sink, Source};
use sys::{Errno, Fd, Result};

pub const SOL_RDMA: c_int = 0x10000;
pub const RDMA_ROUTE: c_int = 4;

/// Room to place bytes, which unlike `POLLOUT` does not depend on the peer's window.
const ROOM_TO_PLACE: u32 = libc::POLLWRBAND as u32;

fn size(options: &mut Options, name: c_int) -> Result<&mut Option<u32>> {
    match name {
        0 => Ok(&mut options.send_queue),
        1 => Ok(&mut options.receive_queue),
        2 => Ok(&mut options.inline),
        3 => Ok(&mut options.iomap_entries),
        _ => Err(Errno::NOTSUP),
    }
}

fn rdma_options(socket: &Socket, fd: Fd) -> Result<Options> {
    socket.call(fd, |kind, cx| {
        kind.follow_connect(cx);
        kind.rdma_options(cx)
    })
}

fn change_options(
    socket: &Socket,
    fd: Fd,
    name: c_int,
    change: impl FnOnce(&mut Options) -> Result<()>,
) -> Result<usize> {
    socket.call(fd, |kind, cx| {
        kind.follow_connect(cx);
        kind.change_rdma_options(cx, change)?;
        kind.on(cx, Event::OptionSet { level: SOL_RDMA, name, value: 0 });
        Ok(0)
    })
}

pub fn set_rdma_size(socket: &Socket, fd: Fd, name: c_int, value: Result<c_int>) -> Result<usize> {
    change_options(socket, fd, name, |options| {
        let field = size(options, name)?;
        value.map(|value| *field = Some(value as u32))
    })
}

pub fn rdma_size(socket: &Socket, fd: Fd, name: c_int) -> Result<c_int> {
    Ok(size(&mut rdma_options(socket, fd)?, name)?.unwrap_or(0) as c_int)
}

/// After an empty array, the connection manager resolves the route again.
pub fn set_rdma_route(socket: &Socket, fd: Fd, array: &[u8]) -> Result<usize> {
    let route = if array.is_empty() { None } else { Some(PathRecord::choose(array).ok_or(Errno::INVAL)?) };
    change_options(socket, fd, RDMA_ROUTE, |options| {
        options.route = route;
        Ok(())
    })
}

pub fn rdma_route(socket: &Socket, fd: Fd) -> Result<Option<PathRecord>> {
    rdma_options(socket, fd).map(|options| options.route)
}

/// Repeats `attempt` for as long as it would block and a call with these flags does.
fn persist<R>(
    (socket, fd): (&Socket, Fd),
    direction: Direction,
    flags: c_int,
    mut attempt: impl FnMut(&mut Kind, &mut Context) -> Result<R>,
) -> Result<R> {
    let blocks = socket.call(fd, |kind, cx| kind.blocks(cx, flags));
    retry((socket, fd), direction, blocks, || socket.call(fd, &mut attempt))
}

/// Waits for the end of a connect, as a transfer would.
fn await_connect(socket: &Socket, fd: Fd) -> Result<()> {
    fork_mode::switch_if_due(socket, fd)?;
    persist((socket, fd), Direction::Send, 0, Kind::poll_direct_connect).map(drop)
}

/// `riomap`. With an `offset`, the peer may write the buffer there.
pub fn map(socket: &Socket, fd: Fd, buffer: UserBuffer, offset: Option<u64>) -> Result<()> {
    await_connect(socket, fd)?;
    socket.call(fd, |kind, cx| kind.try_map(cx, buffer, offset))
}

/// `riounmap`.
pub fn unmap(socket: &Socket, fd: Fd, address: u64, length: usize) -> Result<()> {
    await_connect(socket, fd)?;
    socket.call(fd, |kind, cx| kind.try_unmap(cx, address, length))
}

/// `riowrite`. The count is short where the peer's mappings end.
pub fn place(socket: &Socket, fd: Fd, source: Source, offset: u64, flags: c_int) -> Result<usize> {
    fork_mode::switch_if_due(socket, fd)?;
    let mut write = Write::new(Payload::Bytes(source), flags | MSG_NOSIGNAL, None);
    drive((socket, fd), &mut write, ROOM_TO_PLACE, None, |kind, cx, write| kind.try_place(cx, write, offset))
}

/// Sends a datagram. Without an address it goes to the connected peer.
pub fn send_to(socket: &Socket, fd: Fd, payload: &Source, to: Option<SocketAddr>, flags: c_int) -> Result<usize> {
    if flags & MSG_OOB != 0 {
        return Err(Errno::OPNOTSUPP);
    }
    persist((socket, fd), Direction::Send, flags, |kind, cx| kind.try_send_to(cx, payload, to))
}

pub fn receive_from(socket: &Socket, fd: Fd, sink: &mut Sink, flags: c_int) -> Result<Arrival> {
    persist((socket, fd), Direction::Receive, flags, |kind, cx| kind.try_recv_from(cx, sink, flags & MSG_PEEK != 0))
}
