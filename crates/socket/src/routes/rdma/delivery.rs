//! Finds out whether a peer has closed, or died, with bytes of ours unread on the link.
//!
//! On TCP its kernel would then send a reset. This one saw nothing unread and has sent a FIN, and answers only our recall
//! with a reset, which Linux then reports as `EPIPE`. So the end of file is held back until TCP has judged the recall.

use super::tcp_channel::TcpChannel;
use rdma::promotion::TcpInput;
use sys::{Errno, tcp};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Delivery {
    #[default]
    Settled,
    /// For this many recalled bytes.
    Awaited(usize),
    /// The program has yet to get its `ECONNRESET`.
    Refused,
}

impl Delivery {
    pub fn check(&mut self, channel: &mut TcpChannel) -> Self {
        if let Self::Awaited(bytes) = *self {
            // The state first: once it is closed, nothing more is acknowledged.
            let is_closed = tcp::is_unused(channel.fd());
            if tcp::unacknowledged(channel.fd()) < bytes {
                *self = Self::Settled;
            } else if is_closed {
                *self = Self::Refused;
            }
        }
        *self
    }

    /// Leaves the matter to the kernel, unless it is known already.
    pub fn stop_waiting(&mut self) {
        if matches!(self, Self::Awaited(_)) {
            *self = Self::Settled;
        }
    }

    /// Returns the error only once, as the kernel does.
    pub fn take_error(&mut self, channel: &mut TcpChannel) -> Option<Errno> {
        (self.check(channel) == Self::Refused).then(|| {
            *self = Self::Settled;
            channel.take_error().filter(|&error| error != Errno::PIPE).unwrap_or(Errno::CONNRESET)
        })
    }

    /// What the program gets in place of an error of the connection's.
    pub fn judge(&mut self, error: Errno) -> Errno {
        if *self == Self::Settled || [Errno::AGAIN, Errno::FAULT].contains(&error) {
            return error;
        }
        *self = Self::Settled;
        if error == Errno::PIPE { Errno::CONNRESET } else { error }
    }
}
