//! The headers of datagram rsockets: one for the UDP socket, and one for the queue pair.

use std::net::{IpAddr, SocketAddr};

/// Upstream's buffers hold this much, header included.
pub const PACKET_SIZE: usize = 2048;

const TAG: [u8; 4] = [0x55; 4];
const DATA: u8 = 0;
const REPLY: u8 = 7;
const NUMBER_MASK: u32 = 0xff_ffff;
/// InfiniBand reserves queue pairs 0 and 1 for management, so a lower number means "no queue pair".
const FIRST_NUMBER: u32 = 2;

/// What precedes the payload on the UDP socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UdpHeader {
    /// A reply carries no payload and is not answered.
    pub is_reply: bool,
    /// The sender's queue pair. Upstream always names one; rsrs sends `None` when it has no device.
    pub queue_pair: Option<u32>,
}

/// The largest payload that fits into one packet, over UDP and over RDMA.
pub fn max_payload(peer: IpAddr) -> usize {
    PACKET_SIZE - usize::from(udp_form(peer).1)
}

/// The IP version and the header's length.
fn udp_form(address: IpAddr) -> (u8, u8) {
    if address.is_ipv4() { (4, 16) } else { (6, 28) }
}

fn push_address(packet: &mut Vec<u8>, address: IpAddr) {
    match address {
        IpAddr::V4(ip) => packet.extend(ip.octets()),
        IpAddr::V6(ip) => packet.extend(ip.octets()),
    }
}

impl UdpHeader {
    pub fn encode(self, source: IpAddr, packet: &mut Vec<u8>) {
        let (version, length) = udp_form(source);
        packet.extend(TAG);
        packet.extend([version, if self.is_reply { REPLY } else { DATA }, length, 0]);
        packet.extend(self.queue_pair.unwrap_or(0).to_be_bytes());
        push_address(packet, source);
    }

    /// The header and the payload. An IPv4-mapped `source` may use either version.
    pub fn decode(packet: &[u8], source: IpAddr) -> Option<(Self, &[u8])> {
        let (&TAG, rest) = packet.split_first_chunk()? else { return None };
        let (&[version, operation, length, _], rest) = rest.split_first_chunk()?;
        let number = u32::from_be_bytes(*rest.first_chunk()?) & NUMBER_MASK;
        let is_valid = [udp_form(source), udp_form(source.to_canonical())].contains(&(version, length))
            && [DATA, REPLY].contains(&operation)
            && packet.len() <= PACKET_SIZE;
        let header = Self { is_reply: operation == REPLY, queue_pair: (number >= FIRST_NUMBER).then_some(number) };
        packet.get(length.into()..).filter(|_| is_valid).map(|payload| (header, payload))
    }
}

/// What precedes the payload on the queue pair.
pub fn encode_source(source: SocketAddr, packet: &mut Vec<u8>) {
    let [high, low] = source.port().to_be_bytes();
    match source {
        SocketAddr::V4(_) => packet.extend([4, 8, high, low]),
        SocketAddr::V6(_) => packet.extend([6, 24, high, low, 0, 0, 0, 0]),
    }
    push_address(packet, source.ip());
}

/// The source that a packet from the queue pair claims, and its payload.
pub fn decode_source(packet: &[u8]) -> Option<(SocketAddr, &[u8])> {
    let (&[version, length, high, low], rest) = packet.split_first_chunk()?;
    let (address, payload) = match (version, length) {
        (4, 8) => rest.split_first_chunk::<4>().map(|(&octets, payload)| (IpAddr::from(octets), payload))?,
        (6, 24) => rest.get(4..)?.split_first_chunk::<16>().map(|(&octets, payload)| (octets.into(), payload))?,
        _ => return None,
    };
    Some((SocketAddr::new(address, u16::from_be_bytes([high, low])), payload))
}
