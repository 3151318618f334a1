//! Keeps a closed socket open until the peer has its bytes.
//!
//! The kernel answers data for a closed socket with a reset, and drops what it has yet to deliver. The peer's last
//! header is such data. So a socket with unacknowledged bytes must stay open until that header has come.

use super::tcp_channel::TcpChannel;
use super::unframer::Unframer;
use rdma::promotion::{Inbound, NextInput};
use runtime::detach;
use rustix::event::Timespec;
use std::time::Duration;
use sys::{Fd, Result, clock, tcp};

/// How long a closed socket is kept for a peer that does not take its bytes.
pub const LINGER_LIMIT: Duration = Duration::from_secs(300);
const LINGER_PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

pub fn must_linger(next: NextInput, inbound: &Inbound, channel: &TcpChannel) -> bool {
    // Our FIN counts as one byte, and losing that alone does no harm.
    channel.awaits_header(next, inbound) && tcp::unacknowledged(channel.fd()) > 1
}

/// Leaves the socket with a process of our own, which holds it for as long as it must linger.
pub fn linger_in_own_process(fd: Fd, mut unframer: Unframer) -> Result<()> {
    let start = clock::now();
    detach::spawn(c"rsrs-linger", [fd.0, fd.0], || {
        while start.elapsed() < LINGER_LIMIT
            && unframer.with(fd, |inbound, tcp, leftover| must_linger(inbound.advance(tcp, leftover), inbound, tcp))
        {
            let _ = rustix::thread::nanosleep(&LINGER_PAUSE);
        }
    })
}
