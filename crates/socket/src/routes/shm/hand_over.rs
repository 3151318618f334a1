//! A hand-over whose unread bytes the peer cannot recall, because it has died or has written past its hooks.

use super::ShmPath;
use crate::common::Context;
use crate::routes::stand_in::{self, Remainder};
use sys::buffer::Sink;
use sys::{Errno, Result, diag, kernel, tcp};

impl ShmPath {
    /// Whether the inbound ring has bytes that will never come through the kernel. Those of a peer that is merely
    /// stopped will.
    pub fn has_stranded_bytes(&mut self, cx: &Context) -> bool {
        let fd = cx.fd();
        if !(self.has_unread() || self.lane.is_peer_recalling()) || !self.recaller.is_at(fd) {
            return false;
        }
        // The kernel is asked first: a recall that puts bytes there has claimed the ring's before.
        let (has_ended, has_later_bytes) = (!tcp::is_receiving(fd), tcp::unread(fd) != 0);
        if self.has_unread() { has_ended || has_later_bytes } else { has_ended && self.lane.is_peer_recalling() }
    }

    /// Whether it has such bytes, and no process holds the peer's socket any more.
    pub fn has_bytes_of_dead_peer(&mut self, cx: &mut Context) -> bool {
        self.has_stranded_bytes(cx)
            && !tcp::is_receiving(cx.fd())
            && !cx.addresses().is_some_and(|addresses| matches!(diag::far_owner(addresses), Ok(Some(_))))
    }

    /// Puts another socket in the real one's place, which gives a reader the stranded bytes in their order.
    pub fn replace_socket(&mut self, cx: &mut Context) -> Result<()> {
        stand_in::fill(cx, |cx| self.take_rest_of_stream(cx))
    }

    /// For a stream that has ended.
    fn take_rest_of_stream(&mut self, cx: &mut Context) -> Result<Remainder> {
        let mut bytes = Remainder::zeroed(shm::RING_BYTES as usize + tcp::unread(cx.fd()))?;
        let mut sink = Sink::from_slice(&mut bytes);
        self.lane.read(&mut sink).map_err(|_| Errno::PROTO)?;
        while tcp::unread(cx.fd()) != 0 && kernel::receive_now(cx.fd(), &mut sink, 0)? != 0 {}
        self.reclaim_rest(cx)?;
        self.lane.read(&mut sink).map_err(|_| Errno::PROTO)?;
        let len = sink.done();
        bytes.truncate(len);
        Ok(Remainder { bytes, is_cut: false })
    }
}
