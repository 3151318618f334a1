//! The connection manager knows no IPv4-mapped addresses, while an IPv6 socket knows no plain IPv4 ones.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

pub fn unmapped(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V6(v6) => v6.ip().to_ipv4_mapped().map_or(address, |ip| (ip, v6.port()).into()),
        SocketAddr::V4(_) => address,
    }
}

/// Maps an IPv4 `address` to IPv6 if `model` is an IPv6 address, as `getpeername` on such a socket would.
pub fn in_family_of(model: SocketAddr, address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V4(v4) if model.is_ipv6() => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
        _ => address,
    }
}

pub fn wildcard_in_family_of(model: SocketAddr, port: u16) -> SocketAddr {
    if model.is_ipv4() { (Ipv4Addr::UNSPECIFIED, port).into() } else { (Ipv6Addr::UNSPECIFIED, port).into() }
}

/// The local address to bind before connecting to `remote`, which must not be IPv4-mapped. `None` if the socket has
/// asked for neither an address nor a port.
pub fn source_for(remote: SocketAddr, local: Option<SocketAddr>) -> Option<SocketAddr> {
    match unmapped(local?) {
        local if !local.ip().is_unspecified() => Some(local),
        local => (local.port() != 0).then(|| wildcard_in_family_of(remote, local.port())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mapped_addresses_reach_the_manager_as_ipv4_and_come_back_mapped() {
        let [mapped, plain, any6, any4] =
            ["[::ffff:192.0.2.1]:7", "192.0.2.1:7", "[::]:9", "0.0.0.0:9"].map(|text| text.parse().unwrap());
        assert_eq!(unmapped(mapped), plain);
        assert_eq!((in_family_of(any6, plain), in_family_of(any4, plain)), (mapped, plain));
        assert_eq!(source_for(plain, Some(any6)), Some(any4));
        assert_eq!(source_for(plain, Some(wildcard_in_family_of(any4, 0))), None);
    }
}
