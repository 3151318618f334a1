//! The sending direction. It buffers nothing: an accepted byte is in the link's send ring or in the TCP socket.

use super::inbound::at_most;
use super::wire::{FrameHeader, Key, ProofToken};
use super::{Link, Tcp};
use sys::buffer::Source;
use sys::{Errno, Result};

const LONGEST_RUN: usize = 64 * 1024;
/// How many bytes a writer may send over TCP after it has waited a while for room on the link. Without a limit, a bulk
/// flow would keep TCP's backlog too large ever to return to the link.
const OVERFLOW_QUOTA: u64 = 128 * 1024;
/// The sender returns to the link only when TCP has at most this many unacknowledged bytes. If the link then ends, the
/// socket must have room for a copy of the whole send ring on top of them.
const LARGEST_BACKLOG: u64 = 128 * 1024;

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq)]
enum SendPath {
    #[default]
    Plain,
    /// On TCP, with this many bytes of the application's still to write before the next header.
    Framed(u64),
    Fast,
}

#[derive(Clone, Debug, Default, Hash)]
pub struct Outbound {
    mode: SendPath,
    key: Key,
    /// Bytes written to TCP, including headers.
    pub position: u64,
    fast_sent: u64,
    /// `fast_sent` at the last `Fast`.
    fast_start: u64,
    overflow_quota: u64,
    /// The link has stopped delivering, without having failed.
    pub is_stalled: bool,
    /// `Session::send` has already written to TCP since the peer's `End`, to find out whether the peer has closed.
    pub has_probed_for_close: bool,
}

impl Outbound {
    pub fn is_fast(&self) -> bool {
        self.mode == SendPath::Fast
    }

    fn write_whole(&mut self, tcp: &mut impl Tcp, bytes: &[u8]) {
        tcp.write_whole(bytes);
        self.position += bytes.len() as u64;
    }

    fn write_header(&mut self, tcp: &mut impl Tcp, header: FrameHeader) {
        self.write_whole(tcp, &header.encode(&self.key));
    }

    /// Writes the first header, at the agreed offset: `Proof`, or without a token `End`, which tells the peer to expect
    /// no more headers.
    pub fn begin(&mut self, tcp: &mut impl Tcp, key: Key, token: Option<ProofToken>) {
        let mode = if token.is_some() { SendPath::Framed(0) } else { SendPath::Plain };
        *self = Self { mode, key, position: self.position, ..Self::default() };
        self.write_header(tcp, token.map_or(FrameHeader::End, FrameHeader::Proof));
    }

    pub fn write_plain(&mut self, tcp: &mut impl Tcp, source: &mut Source, most: u64) -> Result<usize> {
        source.at_most(at_most(most), |source| tcp.write(source)).inspect(|&count| self.position += count as u64)
    }

    fn can_go_fast(&mut self, tcp: &mut impl Tcp, link: &mut impl Link) -> bool {
        let health = link.health();
        self.is_stalled &= health.undelivered != 0;
        health.is_writable && !self.is_stalled && tcp.unacknowledged() <= LARGEST_BACKLOG
    }

    fn may_overflow(&self) -> bool {
        self.overflow_quota != 0 || self.is_stalled
    }

    /// `link` is `None` until it is proven.
    pub fn is_writable(&mut self, tcp: &mut impl Tcp, link: Option<&mut impl Link>) -> bool {
        let Some(link) = link else { return tcp.is_writable() };
        let mode = self.mode;
        match mode {
            SendPath::Fast if link.health().is_writable => true,
            SendPath::Framed(0) if self.can_go_fast(tcp, link) => tcp.is_writable(),
            SendPath::Fast | SendPath::Framed(0) => self.may_overflow() && tcp.is_writable(),
            SendPath::Plain | SendPath::Framed(_) => tcp.is_writable(),
        }
    }

    /// Whether a writer that finds the link full needs `grant_overflow_quota` before it may use TCP.
    pub fn needs_overflow_quota(&self) -> bool {
        matches!(self.mode, SendPath::Fast | SendPath::Framed(0)) && !self.may_overflow()
    }

    pub fn grant_overflow_quota(&mut self) {
        self.overflow_quota = OVERFLOW_QUOTA;
    }

    /// Sends at least one byte, or fails. Returns true if the bytes went over RDMA.
    pub fn send(&mut self, tcp: &mut impl Tcp, mut link: Option<&mut impl Link>, source: &mut Source) -> Result<bool> {
        loop {
            match (self.mode, link.as_deref_mut()) {
                (SendPath::Fast, Some(link)) => match link.send(source) {
                    0 if self.may_overflow() => self.return_to_tcp(tcp, link),
                    0 => return Err(Errno::AGAIN),
                    count => {
                        (self.fast_sent, self.overflow_quota) = (self.fast_sent + count as u64, 0);
                        return Ok(true);
                    }
                },
                (SendPath::Framed(0), _) if !tcp.is_writable() => return Err(Errno::AGAIN),
                (SendPath::Framed(0), proven) => {
                    let needs_quota = proven.is_some();
                    if proven.is_some_and(|link| self.can_go_fast(tcp, link) && link.mark()) {
                        self.write_header(tcp, FrameHeader::Fast);
                        (self.mode, self.fast_start, self.overflow_quota) = (SendPath::Fast, self.fast_sent, 0);
                    } else if needs_quota && !self.may_overflow() {
                        return Err(Errno::AGAIN);
                    } else {
                        let len = source.remaining().min(LONGEST_RUN);
                        self.write_header(tcp, FrameHeader::Slow(len as u32));
                        (self.mode, self.overflow_quota) =
                            (SendPath::Framed(len as u64), self.overflow_quota.saturating_sub(len as u64));
                    }
                }
                (SendPath::Framed(run), _) => {
                    self.mode = SendPath::Framed(run - self.write_plain(tcp, source, run)? as u64);
                    return Ok(false);
                }
                _ => return self.write_plain(tcp, source, u64::MAX).map(|_| false),
            }
        }
    }

    /// Returns to TCP, and repeats there what RDMA may not have delivered.
    pub fn return_to_tcp(&mut self, tcp: &mut impl Tcp, link: &mut impl Link) {
        if self.mode != SendPath::Fast {
            return;
        }
        let undelivered = link.copy_undelivered();
        let repeated = undelivered.len().min(at_most(self.fast_sent - self.fast_start));
        let header = FrameHeader::Back { delivered: self.fast_sent - repeated as u64, repeated: repeated as u32 };
        self.write_whole(tcp, &[&header.encode(&self.key), &undelivered[undelivered.len() - repeated..]].concat());
        self.mode = SendPath::Framed(0);
    }

    /// Returns to TCP and stops writing headers, so that any program may write to the socket afterwards. The header
    /// `last` is optional in the protocol, and is left out if the socket is full.
    pub fn finish(&mut self, tcp: &mut impl Tcp, link: &mut impl Link, last: FrameHeader) {
        self.return_to_tcp(tcp, link);
        if self.mode == SendPath::Framed(0) && tcp.is_writable() {
            self.write_header(tcp, last);
        }
        self.forget();
    }

    /// Stops writing headers, without a last one. The kernel of a peer that has closed would answer it with a reset.
    pub fn forget(&mut self) {
        self.mode = SendPath::Plain;
    }
}
