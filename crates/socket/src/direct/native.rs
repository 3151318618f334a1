//! `AF_IB` rsockets. Their kernel socket is an IPv4 one that stays unused, so they have no TCP to fall back on.

use crate::Socket;
use std::net::{Ipv4Addr, SocketAddr};
use sys::{Errno, Fd, Result, tcp};

impl Socket {
    /// The local address, if this is an `AF_IB` socket.
    pub fn native_address(&self) -> Option<SocketAddr> {
        self.state.lock().rdma_first.as_ref()?.native
    }

    /// The address that the RDMA side is to bind.
    pub(super) fn rdma_address(&self, fd: Fd) -> Result<SocketAddr> {
        self.native_address().map_or_else(|| tcp::local_address(fd), Ok)
    }

    pub fn bind_native(&self, fd: Fd, mut address: SocketAddr) -> Result<usize> {
        if self.native_address().is_some_and(|bound| bound.port() != 0) {
            return Err(Errno::INVAL);
        }
        if address.port() == 0 {
            rustix::net::bind(fd, &SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)))?;
            address.set_port(tcp::local_address(fd)?.port());
        }
        self.state.lock().rdma_first.iter_mut().for_each(|options| options.native = Some(address));
        Ok(0)
    }

    pub(crate) fn listen_native(&self, fd: Fd, backlog: u32) -> Result<usize> {
        if let Some(unbound) = self.native_address().filter(|address| address.port() == 0) {
            self.bind_native(fd, unbound)?;
        }
        let listens = self.state.lock().listening.is_some() || self.listen_direct(fd, backlog, true);
        if listens { Ok(0) } else { Err(Errno::ADDRNOTAVAIL) }
    }

    pub fn connect_native(&self, fd: Fd, destination: SocketAddr) -> Result<usize> {
        if self.direct.get().is_none() {
            let options = self.state.lock().rdma_first.clone().ok_or(Errno::AFNOSUPPORT)?;
            if !self.begin_direct(fd, destination, &options) {
                return Err(Errno::NETUNREACH);
            }
            if self.state.lock().nonblocking {
                return Err(Errno::INPROGRESS);
            }
        }
        match self.connected_direct(fd, 0) {
            Ok(Some(direct)) => direct.report_connected(),
            Ok(None) => Err(self.state.lock().deferred_error.take().unwrap_or(Errno::CONNABORTED)),
            Err(Errno::AGAIN) => Err(Errno::ALREADY),
            Err(error) => Err(error),
        }
    }
}
