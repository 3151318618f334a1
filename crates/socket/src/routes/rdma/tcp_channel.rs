//! The kernel socket, as the promotion protocol uses it during one call.

use libc::{IPPROTO_TCP, MSG_EOR, MSG_MORE, MSG_PEEK, MSG_TRUNC, SO_SNDBUF, SOL_SOCKET, c_int};
use rdma::promotion::{Inbound, NextInput, Peeked, Tcp, TcpInput};
use runtime::log::warn;
use rustix::net::sockopt;
use sys::buffer::{Sink, Source};
use sys::{Errno, Fd, Result, kernel, tcp};

const SO_BUF_LOCK: c_int = 72;
const ENDED: u32 = (libc::POLLRDHUP | libc::POLLHUP | libc::POLLERR) as u32;

pub struct TcpChannel {
    fd: Fd,
    /// The program has shut the reading side down, so an end that the kernel reports is not the peer's.
    is_read_shut: bool,
    has_written: bool,
    /// The last check found no input, and no wait has reported any since.
    was_empty: bool,
    /// The caller has just found the socket empty, so there is no need to ask again.
    is_empty: bool,
    /// The kernel has shown that nothing more can be sent.
    has_hung_up: bool,
}

impl TcpChannel {
    pub fn new(fd: Fd, is_read_shut: bool, was_empty: bool) -> Self {
        Self { fd, is_read_shut, has_written: false, was_empty, is_empty: false, has_hung_up: false }
    }

    pub fn fd(&self) -> Fd {
        self.fd
    }

    pub fn is_read_shut(&self) -> bool {
        self.is_read_shut
    }

    pub fn has_hung_up(&self) -> bool {
        self.has_hung_up
    }

    /// Makes the next read ask the kernel, whatever an earlier check has found.
    pub fn expect_input(&mut self) {
        self.was_empty = false;
    }

    /// The socket's events. If there are none, the rest of this call does not ask the kernel for input again.
    pub fn poll(&mut self, interest: u32) -> u32 {
        let events = kernel::events_now(self.fd, interest);
        (self.is_empty, self.was_empty) = (events == 0, events == 0);
        self.has_hung_up |= events & libc::POLLHUP as u32 != 0;
        events
    }

    /// Sends at once what was written. Replies on RDMA carry no ACK, so Nagle would hold a header back for 40 ms.
    /// Setting `TCP_NODELAY` pushes even a corked socket.
    pub fn push(&mut self) {
        if std::mem::take(&mut self.has_written) {
            let own = sockopt::tcp_nodelay(self.fd);
            let _ = sockopt::set_tcp_nodelay(self.fd, true);
            if own == Ok(false) {
                let _ = sockopt::set_tcp_nodelay(self.fd, false);
            }
        }
    }

    /// At most `len` of the bytes that have arrived. They stay unread.
    pub fn copy_unread(&self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; tcp::unread(self.fd).min(len)];
        if !bytes.is_empty() {
            let count = kernel::receive_now(self.fd, &mut Sink::from_slice(&mut bytes), MSG_PEEK);
            bytes.truncate(count.unwrap_or(0));
        }
        bytes
    }

    /// Whether the program has nothing to read, and a header may yet come.
    pub fn awaits_header(&self, next: NextInput, inbound: &Inbound) -> bool {
        match next {
            NextInput::Wait => true,
            NextInput::Tcp(_) => !inbound.is_plain() && kernel::events_now(self.fd, libc::POLLIN as u32) == 0,
            NextInput::Fast(_) | NextInput::Reset => false,
        }
    }

    fn write_all(&mut self, source: &mut Source) -> Result<()> {
        self.has_written = true;
        while source.remaining() != 0 {
            kernel::send_now(self.fd, source, MSG_MORE)?;
        }
        Ok(())
    }

    /// Lifts the socket's limits on buffered bytes for the length of one write.
    fn write_by_force(&mut self, source: &mut Source) -> Result<()> {
        let fd = self.fd;
        let set = |level, name, value: c_int| {
            let _ = tcp::set_option(fd, level, name, &value.to_ne_bytes());
        };
        let size = tcp::integer_option(fd, SOL_SOCKET, SO_SNDBUF)?;
        let locks = tcp::integer_option(fd, SOL_SOCKET, SO_BUF_LOCK);
        let low_mark = tcp::integer_option(fd, IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT)?;
        set(IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, c_int::MAX);
        let mut outcome = self.write_all(source);
        if outcome == Err(Errno::AGAIN) {
            set(SOL_SOCKET, SO_SNDBUF, c_int::MAX / 2);
            outcome = self.write_all(source);
            // The kernel doubles the size that it is given, and stops tuning it unless the lock is reset.
            set(SOL_SOCKET, SO_SNDBUF, size / 2);
            locks.into_iter().for_each(|locks| set(SOL_SOCKET, SO_BUF_LOCK, locks));
        }
        set(IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, low_mark);
        outcome
    }
}

impl TcpInput for TcpChannel {
    fn peek(&mut self, bytes: &mut [u8]) -> Peeked {
        // The end of the stream is asked for first. Otherwise bytes that arrive after the peek would seem to be missing.
        let events = if self.is_empty { 0 } else { kernel::events_now(self.fd, libc::POLLIN as u32 | ENDED) };
        self.was_empty = events == 0;
        self.has_hung_up |= events & libc::POLLHUP as u32 != 0;
        // A peek at an empty socket would take its error, which the program has yet to see.
        let has_bytes = events != 0 && (events & libc::POLLERR as u32 == 0 || tcp::unread(self.fd) != 0);
        let peeked = has_bytes.then(|| kernel::receive_now(self.fd, &mut Sink::from_slice(bytes), MSG_PEEK));
        Peeked { len: peeked.and_then(Result::ok).unwrap_or(0), has_ended: events & ENDED != 0 && !self.is_read_shut }
    }

    fn read(&mut self, sink: &mut Sink) -> Result<usize> {
        (self.was_empty, self.is_empty) = (false, false);
        let flags = if sink.discards() { MSG_TRUNC } else { 0 };
        let outcome = kernel::receive_now(self.fd, sink, flags);
        self.has_hung_up |= outcome.is_err_and(|error| ![Errno::AGAIN, Errno::FAULT].contains(&error));
        outcome
    }

    fn was_empty(&self) -> bool {
        self.was_empty
    }

    fn has_more(&mut self) -> bool {
        tcp::unread(self.fd) != 0 && !tcp::is_at_mark(self.fd)
    }

    fn abort(&mut self) {
        self.has_hung_up = true;
        let _ = rustix::net::connect_unspec(self.fd);
    }
}

impl Tcp for TcpChannel {
    fn write(&mut self, source: &mut Source) -> Result<usize> {
        self.has_written = true;
        kernel::send_now(self.fd, source, MSG_EOR)
    }

    fn write_whole(&mut self, bytes: &[u8]) {
        // A write to a dead connection would take the error that the program has yet to see.
        if kernel::events_now(self.fd, 0) & libc::POLLHUP as u32 != 0 {
            return;
        }
        let mut source = Source::from_slice(bytes);
        let outcome = match self.write_all(&mut source) {
            Err(Errno::AGAIN) => self.write_by_force(&mut source),
            outcome => outcome,
        };
        if matches!(outcome, Err(Errno::AGAIN | Errno::NOMEM | Errno::NOBUFS)) {
            warn!("descriptor {}: TCP has no room for bytes that RDMA had accepted; resetting", self.fd.0);
            self.abort();
        }
    }

    fn is_writable(&mut self) -> bool {
        kernel::events_now(self.fd, libc::POLLOUT as u32) != 0
    }

    fn unacknowledged(&mut self) -> u64 {
        tcp::unacknowledged(self.fd) as u64
    }
}
