//! The headers of datagram rsockets, byte for byte.

use std::net::{IpAddr, SocketAddr};

use crate::protocol::datagram::*;

const UDP: [u8; 17] = [0x55, 0x55, 0x55, 0x55, 4, 0, 16, 0, 0, 1, 2, 3, 192, 0, 2, 1, b'x'];

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

#[test]
fn the_udp_header_has_upstreams_layout() {
    let (header, mut packet) = (UdpHeader { is_reply: false, queue_pair: Some(0x01_0203) }, Vec::new());
    header.encode(ip("192.0.2.1"), &mut packet);
    assert_eq!(packet, UDP[..16]);
    for source in ["192.0.2.1", "::ffff:192.0.2.1"] {
        assert_eq!(UdpHeader::decode(&UDP, ip(source)), Some((header, &b"x"[..])));
    }
    assert_eq!([ip("192.0.2.1"), ip("::1")].map(max_payload), [2032, 2020]);
}

#[test]
fn a_udp_packet_that_is_malformed_is_dropped() {
    for (index, value) in [(0, 0x54), (4, 6), (5, 1), (6, 28)] {
        let mut packet = UDP;
        packet[index] = value;
        assert_eq!(UdpHeader::decode(&packet, ip("192.0.2.1")), None);
    }
    assert!((0..16).all(|length| UdpHeader::decode(&UDP[..length], ip("192.0.2.1")).is_none()));
    assert_eq!(UdpHeader::decode(&UDP, ip("::1")), None);
    assert_eq!(UdpHeader::decode(&[&UDP[..], &[0; PACKET_SIZE]].concat(), ip("192.0.2.1")), None);
}

#[test]
fn the_queue_pair_header_names_the_source() {
    assert_eq!(decode_source(&[4, 8, 1, 2, 192, 0, 2, 1, 9]), Some((SocketAddr::new(ip("192.0.2.1"), 258), &[9][..])));
    for (source, length) in [("192.0.2.1:7", 8), ("[2001:db8::1]:7", 24)] {
        let (source, mut packet) = (source.parse().unwrap(), Vec::new());
        encode_source(source, &mut packet);
        assert_eq!((packet.len(), decode_source(&packet)), (length, Some((source, &[][..]))));
        assert!((0..length).all(|length| decode_source(&packet[..length]).is_none()));
    }
}
