//! `AF_IB` addresses. The rest of the library carries one as an IPv6 address, with the GID as its host, the
//! low bits of the service id as its port, and the partition key as its scope.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use sys::AF_IB;

use zerocopy::byteorder::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::declarations::RDMA_PS_TCP;

/// The private data of an `AF_IB` connect request starts with this many unused bytes, in place of the header that the
/// kernel adds for IP addresses.
pub(super) const REQUEST_PREFIX: usize = 36;

const PORT_BITS: u64 = 0xffff;
const PORT_SPACE: u64 = (RDMA_PS_TCP as u64) << 16;
const DEFAULT_PARTITION: u16 = 0xffff;

/// `struct sockaddr_ib`.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, PartialEq)]
#[repr(C)]
pub struct NativeAddress {
    family: u16,
    partition: U16,
    flow: U32,
    gid: [u8; 16],
    service: U64,
    service_mask: U64,
    scope: u64,
}

impl NativeAddress {
    /// The IPv6 socket address that encodes this one. `None` for another family, or a service id outside the port space
    /// of rsockets.
    pub fn to_socket_address(&self) -> Option<SocketAddr> {
        let service = self.service.get() & self.service_mask.get();
        let is_ours = c_int::from(self.family) == AF_IB && [0, PORT_SPACE].contains(&(service & !PORT_BITS));
        let (port, partition) = ((service & PORT_BITS) as u16, self.partition.get().into());
        is_ours.then(|| SocketAddrV6::new(self.gid.into(), port, self.flow.get(), partition).into())
    }
}

impl From<SocketAddr> for NativeAddress {
    fn from(address: SocketAddr) -> Self {
        let (flow, partition) = match address {
            SocketAddr::V6(v6) if v6.scope_id() != 0 => (v6.flowinfo(), v6.scope_id() as u16),
            _ => (0, DEFAULT_PARTITION),
        };
        let gid = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self {
            family: AF_IB as u16,
            partition: partition.into(),
            flow: flow.into(),
            gid: gid.octets(),
            service: (PORT_SPACE | u64::from(address.port())).into(),
            service_mask: if address.port() == 0 { !PORT_BITS } else { u64::MAX }.into(),
            scope: 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_survives_being_carried() {
        let mut bytes = [0u8; 48];
        bytes[..2].copy_from_slice(&27u16.to_ne_bytes());
        bytes[2..10].copy_from_slice(&[0x80, 0x01, 0, 0, 0, 5, 0xfe, 0x80]);
        bytes[23..32].copy_from_slice(&[9, 0, 0, 0, 0, 0x01, 0x06, 0x1d, 0x2f]);
        bytes[32..40].fill(0xff);
        let native: NativeAddress = zerocopy::transmute!(bytes);
        let carried = native.to_socket_address().unwrap();
        assert_eq!((carried.ip(), carried.port()), ("fe80::9".parse().unwrap(), 7471));
        assert_eq!(NativeAddress::from(carried), native);
        assert_eq!(NativeAddress { service: 0x0111_0001.into(), ..native }.to_socket_address(), None);
    }
}
