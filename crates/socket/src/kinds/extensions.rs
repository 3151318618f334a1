//! The calls that only one kind has: direct data placement, and datagrams.

use super::datagram::Datagram;
use super::direct::Direct;
use super::kind::Kind;
use crate::common::Context;
use crate::interface::{Step, Write};
use rdma::Arrival;
use rdma::verbs::UserBuffer;
use std::net::SocketAddr;
use sys::buffer::{Sink, Source};
use sys::{Errno, Result};

impl Kind {
    /// `EAGAIN` while the connect is under way.
    fn connected_direct(&mut self, cx: &mut Context) -> Result<&mut Direct> {
        self.follow_connect(cx);
        match self {
            Self::Direct(direct) if direct.is_connecting() => Err(Errno::AGAIN),
            Self::Direct(direct) => Ok(direct),
            Self::Tcp(_) | Self::Listener(_) | Self::Datagram(_) => Err(Errno::NOTSUP),
        }
    }

    pub fn try_map(&mut self, cx: &mut Context, buffer: UserBuffer, offset: Option<u64>) -> Result<()> {
        self.connected_direct(cx)?.map(buffer, offset)
    }

    pub fn try_unmap(&mut self, cx: &mut Context, address: u64, length: usize) -> Result<()> {
        self.connected_direct(cx)?.unmap(address, length.try_into().map_err(|_| Errno::INVAL)?)
    }

    pub fn try_place(&mut self, cx: &mut Context, write: &mut Write, offset: u64) -> Step {
        self.connected_direct(cx).map_or_else(Step::from, |direct| direct.try_place(cx, write, offset))
    }

    fn as_datagram(&mut self) -> Result<&mut Datagram> {
        if let Self::Datagram(datagram) = self { Ok(datagram) } else { Err(Errno::NOTSUP) }
    }

    pub fn try_send_to(&mut self, cx: &mut Context, payload: &Source, to: Option<SocketAddr>) -> Result<usize> {
        self.as_datagram()?.try_send_to(cx, payload, to)
    }

    pub fn try_recv_from(&mut self, cx: &mut Context, sink: &mut Sink, peeks: bool) -> Result<Arrival> {
        self.as_datagram()?.try_recv_from(cx, sink, peeks)
    }
}
