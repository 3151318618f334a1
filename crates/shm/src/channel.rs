//! Unix sockets to processes that we do not trust, which can be closed without blocking.
//!
//! The other process can send us a socket with a long `SO_LINGER`. Whoever drops the last reference to that blocks for the
//! time, and receiving the message or closing our Unix socket would drop it. So a message with descriptors is never taken
//! unseen, and a queue that has one is closed while a `DescriptorHolder` keeps it open.

use runtime::detach::DescriptorHolder;
use runtime::private::PrivateFd;
use rustix::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvFlags, ReturnFlags, SendFlags, Shutdown, SocketFlags, SocketType,
    sockopt,
};
use std::io::IoSliceMut;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use sys::{Errno, Fd, Result, kernel, tcp};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 4;
/// An honest peer leaves no more messages without a file unread.
const MOST_LEFTOVERS: usize = 2;

static LISTENERS: AtomicUsize = AtomicUsize::new(0);

pub fn listeners() -> usize {
    LISTENERS.load(Relaxed)
}

pub fn unix_socket() -> Result<PrivateFd> {
    PrivateFd::new(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?)
}

/// `SO_PEERCRED`. Not through rustix, whose type cannot hold the pid 0 of a peer in another PID namespace.
pub fn credentials(socket: impl AsFd) -> Result<libc::ucred> {
    let mut words = [[0; 4]; 3];
    tcp::option(Fd(socket.as_fd().as_raw_fd()), libc::SOL_SOCKET, libc::SO_PEERCRED, words.as_flattened_mut())?;
    let [pid, uid, gid] = words.map(u32::from_ne_bytes);
    Ok(libc::ucred { pid: pid as i32, uid, gid })
}

/// Copies the next message's text, and returns its length and whether it has control data. It installs no descriptor.
fn peek(socket: impl AsFd, text: &mut [u8]) -> Result<(usize, bool)> {
    let peek = |text: &mut [u8]| {
        net::recvmsg(&socket, &mut [IoSliceMut::new(text)], &mut RecvAncillaryBuffer::default(), RecvFlags::PEEK)
    };
    // A peer that closes with a message of ours unread leaves an error, which comes once and before the queue.
    let peeked = peek(text).or_else(|error| if error == Errno::CONNRESET { peek(text) } else { Err(error) })?;
    Ok((peeked.bytes, peeked.flags.contains(ReturnFlags::CTRUNC)))
}

/// Takes the next message out of the queue if it has text and no descriptors, and returns whether it has.
fn skip_message(socket: impl AsFd) -> bool {
    peek(&socket, &mut [0]) == Ok((1, false)) && net::recv(&socket, &mut [0], RecvFlags::empty()).is_ok()
}

/// Shuts the socket down for reading, and returns whether its queue is empty, so that it is safe to close.
fn stop_input(socket: impl AsFd) -> bool {
    let is_stopped = net::shutdown(&socket, Shutdown::Read).is_ok();
    (0..MOST_LEFTOVERS).take_while(|_| skip_message(&socket)).for_each(drop);
    // An empty message and the end of the stream both read as zero bytes. With `SO_PASSCRED` every message has
    // control data.
    is_stopped && sockopt::set_socket_passcred(&socket, true).is_ok() && peek(&socket, &mut []) == Ok((0, false))
}

/// Closes sockets whose queues may have anything in them. Without a holder they stay open: the kernel does not linger at an exit.
fn close_aside<T>(sockets: T) {
    match DescriptorHolder::start() {
        Ok(holder) => drop((sockets, holder)),
        Err(_) => std::mem::forget(sockets),
    }
}

/// A connected socket. It is `None` only while it is dropped.
pub struct Channel(Option<PrivateFd>);

impl Channel {
    pub fn new(socket: PrivateFd) -> Self {
        Self(Some(socket))
    }

    pub fn send(&self, text: &[u8]) -> Result<()> {
        net::send(self, text, SendFlags::NOSIGNAL).map(drop)
    }

    /// The next message's text, which stays in the queue. Fails with `EPIPE` if the peer has hung up.
    pub fn peek<'a>(&self, buffer: &'a mut [u8]) -> Result<&'a [u8]> {
        let (len, _) = peek(self, buffer)?;
        buffer.get(..len).filter(|text| !text.is_empty()).ok_or(Errno::PIPE)
    }

    /// Shuts it down for reading, and returns whether its close then needs no holder.
    pub fn is_harmless_to_close(&self) -> bool {
        stop_input(self)
    }

    /// Tells the peer's process from all others, where the kernel can: from Linux 6.9 on.
    pub fn process_number(&self) -> Option<u64> {
        const PID_FS_MAGIC: u64 = 0x5049_4446;
        let pidfd = kernel::peer_pidfd(Fd(self.as_fd().as_raw_fd())).ok()?;
        let is_unique = rustix::fs::fstatfs(&pidfd).ok()?.f_type as u64 == PID_FS_MAGIC;
        rustix::fs::fstat(&pidfd).ok().map(|status| status.st_ino).filter(|_| is_unique)
    }

    /// A message that has descriptors stays, and so stops the exchange.
    pub fn skip_message(&self) {
        skip_message(self);
    }

    /// Closes only this process's copy, and leaves the socket working for the one that it was forked from.
    pub fn leave_to_parent(&mut self) {
        self.0 = None;
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().map_or_else(|| Fd(-1).as_fd(), PrivateFd::as_fd)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if let Some(socket) = self.0.take().filter(|socket| !stop_input(socket)) {
            close_aside(socket);
        }
    }
}

/// It is `None` only while it is dropped.
pub struct UnixListener(Option<PrivateFd>);

impl UnixListener {
    pub fn new(bound: PrivateFd) -> Result<Self> {
        net::listen(&bound, BACKLOG)?;
        LISTENERS.fetch_add(1, Relaxed);
        Ok(Self(Some(bound)))
    }

    pub fn accept(&self) -> Result<Option<Channel>> {
        // `poll` costs a fraction of an `accept` that finds nobody.
        let Some(socket) = self.0.as_ref().filter(|socket| has_pending_caller(socket)) else { return Ok(None) };
        let caller = net::accept_with(socket, FLAGS)?;
        // Moving it to a high number closes it if that fails.
        let kept = caller.try_clone().map_err(|_| Errno::MFILE).and_then(PrivateFd::new);
        if kept.is_err() && !stop_input(&caller) {
            close_aside(caller);
        }
        kept.map(|caller| Some(Channel::new(caller)))
    }

    /// Stops accepting, and closes each pending caller after `prepare` has seen it.
    pub fn close(&mut self, prepare: impl Fn(&OwnedFd)) {
        let Some(socket) = self.0.take() else { return };
        LISTENERS.fetch_sub(1, Relaxed);
        let had_pending_caller = has_pending_caller(&socket);
        let _ = net::shutdown(&socket, Shutdown::Read);
        loop {
            match net::accept_with(&socket, FLAGS).inspect(&prepare) {
                Ok(caller) if stop_input(&caller) => {}
                Ok(caller) => return close_aside((caller, socket)),
                Err(error) if [Errno::AGAIN, Errno::INVAL].contains(&error) || !had_pending_caller => return,
                Err(_) => return close_aside(socket),
            }
        }
    }
}

fn has_pending_caller(socket: &PrivateFd) -> bool {
    kernel::events_now(Fd(socket.raw()), libc::POLLIN as u32) != 0
}

impl Drop for UnixListener {
    fn drop(&mut self) {
        self.close(|_| {});
    }
}
