//! The gate's socketpair.

use super::protocol::Waker;
use crate::private::PrivateFd;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use sys::Result;

pub struct SocketPair {
    pub watched: PrivateFd,
    written: PrivateFd,
}

impl Waker for SocketPair {
    fn create() -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (watched, written) = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        Ok(Self { watched: PrivateFd::new(watched)?, written: PrivateFd::new(written)? })
    }

    fn wake(&self) {
        // At most one byte is ever in the pair, so there is room.
        let _ = net::send(&self.written, &[0], SendFlags::NOSIGNAL);
    }

    fn clear(&self) {
        let _ = net::recv(&self.watched, &mut [0], RecvFlags::empty());
    }
}
