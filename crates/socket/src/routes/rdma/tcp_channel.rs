//! The kernel socket, as the promotion protocol uses it during one call.

use libc::{MSG_PEEK, MSG_TRUNC, SO_SNDBUF, SOL_SOCKET, c_int};
use rdma::promotion::{Peeked, Tcp, TcpInput, send_ring_size};
use runtime::log::warn;
use rustix::net::sockopt;
use sys::buffer::{Sink, Source};
use sys::{Errno, Fd, Result, kernel, tcp};

const SO_BUF_LOCK: c_int = 72;
pub const ENDED: u32 = (libc::POLLRDHUP | libc::POLLHUP | libc::POLLERR) as u32;

/// What lasts from one call to the next.
#[derive(Clone, Copy)]
pub struct TcpSocket {
    /// A descriptor for the service thread.
    pub fd: Fd,
    /// `SO_COOKIE`, which tells the socket from whatever takes its number after a close that we have not seen.
    cookie: Option<u64>,
    is_connector: bool,
    /// `net.core.wmem_max`. It is read on a thread of the program's, since that takes a descriptor.
    largest_send_buffer: usize,
    /// The program has shut the reading side down, so an end that the kernel reports is not the peer's.
    pub is_read_shut: bool,
}

impl TcpSocket {
    pub fn new(fd: Fd, is_connector: bool) -> Self {
        Self { fd, cookie: sockopt::socket_cookie(fd).ok(), is_connector, largest_send_buffer: 0, is_read_shut: false }
    }

    pub fn read_limits(&mut self) {
        let text = kernel::read_file("/proc/sys/net/core/wmem_max").unwrap_or_default();
        self.largest_send_buffer = String::from_utf8_lossy(&text).trim().parse().unwrap_or(0);
    }

    pub fn is_at(self, fd: Fd) -> bool {
        self.cookie.is_some() && sockopt::socket_cookie(fd).ok() == self.cookie
    }

    /// `fd` is that of the program's call. Without one, the service thread's serves, and is checked before its first use.
    pub fn channel(self, fd: Option<Fd>) -> TcpChannel {
        let socket = Self { fd: fd.unwrap_or(self.fd), ..self };
        TcpChannel { socket, must_check: fd.is_none(), has_written: false, has_lock: false, has_taken_reset: false }
    }
}

pub struct TcpChannel {
    socket: TcpSocket,
    must_check: bool,
    has_written: bool,
    has_lock: bool,
    /// A write of ours has got the error that the program has yet to see.
    pub has_taken_reset: bool,
}

impl TcpChannel {
    /// -1 if the socket has been found to be closed past our hooks.
    pub fn fd(&mut self) -> Fd {
        if std::mem::take(&mut self.must_check) && !self.socket.is_at(self.socket.fd) {
            self.socket.fd = Fd(-1);
        }
        self.socket.fd
    }

    pub fn is_out_of_reach(&self) -> bool {
        self.socket.fd == Fd(-1)
    }

    pub fn flags_for(sink: &Sink) -> c_int {
        if sink.discards() { MSG_TRUNC } else { 0 }
    }

    pub fn events(&mut self, interest: u32) -> u32 {
        kernel::events_now(self.fd(), interest)
    }

    /// Whether nothing more will arrive.
    pub fn has_ended(&mut self) -> bool {
        self.peek(&mut []).has_ended
    }

    /// Ends the call, and sends at once what was written. Replies on RDMA carry no ACK, so Nagle would hold a write back for 40 ms.
    /// Setting `TCP_NODELAY` pushes even a corked socket.
    #[inline]
    pub fn finish(self) {
        if self.has_lock {
            let _ = kernel::set_process_lock(self.socket.fd, false);
        }
        if self.has_written {
            let (fd, own) = (self.socket.fd, sockopt::tcp_nodelay(self.socket.fd));
            let _ = sockopt::set_tcp_nodelay(fd, true);
            if own == Ok(false) {
                let _ = sockopt::set_tcp_nodelay(fd, false);
            }
        }
    }

    /// At most `len` of the bytes that have arrived. They stay unread.
    pub fn copy_unread(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; tcp::unread(self.fd()).min(len)];
        if !bytes.is_empty() {
            let count = kernel::receive_now(self.fd(), &mut Sink::from_slice(&mut bytes), MSG_PEEK);
            bytes.truncate(count.unwrap_or(0));
        }
        bytes
    }

    /// Lifts the socket's limits on buffered bytes for the length of one write.
    fn write_by_force(&mut self, source: &mut Source) -> Result<()> {
        let fd = self.fd();
        let set = |name, value: c_int| _ = tcp::set_option(fd, SOL_SOCKET, name, &value.to_ne_bytes());
        let size = tcp::integer_option(fd, SOL_SOCKET, SO_SNDBUF)?;
        let locks = tcp::integer_option(fd, SOL_SOCKET, SO_BUF_LOCK);
        tcp::without_unsent_limit(fd, || {
            let mut outcome = write_all(fd, source);
            if outcome == Err(Errno::AGAIN) {
                tcp::enlarge_send_buffer(fd);
                outcome = write_all(fd, source);
                // The kernel doubles the size that it is given, and stops tuning it unless the lock is reset.
                set(SO_SNDBUF, size / 2);
                locks.into_iter().for_each(|locks| set(SO_BUF_LOCK, locks));
            }
            outcome
        })
    }
}

fn write_all(fd: Fd, source: &mut Source) -> Result<()> {
    while source.remaining() != 0 {
        kernel::send_now(fd, source, 0)?;
    }
    Ok(())
}

impl TcpInput for TcpChannel {
    fn peek(&mut self, bytes: &mut [u8]) -> Peeked {
        // The end of the stream is asked for first. Otherwise bytes that arrive after the peek would seem to be missing.
        let events = self.events(libc::POLLIN as u32 | ENDED);
        // A peek at an empty socket would take its error, which the program has yet to see.
        let has_bytes = events != 0 && !bytes.is_empty() && (events & libc::POLLERR as u32 == 0 || self.unread() != 0);
        let peeked = has_bytes.then(|| kernel::receive_now(self.fd(), &mut Sink::from_slice(bytes), MSG_PEEK));
        let has_ended = events & ENDED != 0 && !(self.socket.is_read_shut && tcp::is_receiving(self.fd()));
        Peeked { len: peeked.and_then(Result::ok).unwrap_or(0), has_ended }
    }

    fn read(&mut self, sink: &mut Sink) -> Result<usize> {
        kernel::receive_now(self.fd(), sink, Self::flags_for(sink))
    }

    fn unread(&mut self) -> u64 {
        tcp::unread(self.fd()) as u64
    }

    fn position(&mut self, counted: u64) -> u64 {
        tcp::read_position(self.fd(), counted).unwrap_or(counted)
    }

    fn has_more(&mut self) -> bool {
        self.unread() != 0 && !tcp::is_at_mark(self.fd())
    }

    fn take_error(&mut self) -> Option<Errno> {
        sockopt::socket_error(self.fd()).ok()?.err()
    }

    fn abort(&mut self) {
        let _ = rustix::net::connect_unspec(self.fd());
    }
}

impl Tcp for TcpChannel {
    fn write(&mut self, source: &mut Source) -> Result<usize> {
        self.has_written = true;
        kernel::send_now(self.fd(), source, 0)
    }

    fn write_whole(&mut self, bytes: &[u8]) {
        self.has_written = true;
        let mut source = Source::from_slice(bytes);
        let outcome = match write_all(self.fd(), &mut source) {
            Err(Errno::AGAIN) => self.write_by_force(&mut source),
            outcome => outcome,
        };
        match outcome {
            Err(Errno::AGAIN | Errno::NOMEM | Errno::NOBUFS) => {
                warn!("descriptor {}: TCP has no room for bytes that RDMA had accepted; resetting", self.fd().0);
                self.abort();
            }
            outcome => self.has_taken_reset |= outcome == Err(Errno::CONNRESET),
        }
    }

    fn room_for(&mut self, wanted: usize) -> usize {
        let sure = self.socket.largest_send_buffer.max(send_ring_size(0));
        // The kernel may have tuned the buffer beyond what we could set. It takes at least half of what it reports.
        let tuned = tcp::integer_option(self.fd(), SOL_SOCKET, SO_SNDBUF).unwrap_or(0) as usize / 2;
        wanted.min(sure.max(tuned))
    }

    fn is_writable(&mut self) -> bool {
        self.events(libc::POLLOUT as u32) != 0
    }

    fn lock_out_others(&mut self) -> bool {
        self.must_check = true;
        let outcome = kernel::set_process_lock(self.fd(), true);
        self.has_lock |= outcome.is_ok();
        outcome != Err(Errno::AGAIN)
    }

    fn written(&mut self, counted: u64) -> Option<u64> {
        self.must_check = true;
        let fd = self.fd();
        // That count takes one system call, but is too high once this host has dropped a segment.
        if tcp::sending_state(fd).ok()?.offered == counted {
            return Some(counted);
        }
        // This one is unsure only while an acknowledgement arrives, and just so many of those are outstanding.
        std::iter::repeat_with(|| tcp::bytes_written(fd, self.socket.is_connector))
            .find(|count| *count != Err(Errno::AGAIN))?
            .ok()
    }
}
