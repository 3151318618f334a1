//! Shows a TCP socket one of its own outgoing frames, without privilege.
//!
//! A send with `SOF_TIMESTAMPING_TX_SCHED` puts a copy of its frame on the socket's error queue at each device that it passes.
//! The first copy is made after this namespace's NAT, so it has the addresses that the peer sees, and the sequence numbers.
#![allow(unsafe_code)]

use crate::buffer::Source;
use crate::tcp::Addresses;
use crate::{Fd, Result, kernel};
use rustix::net::{self, RecvFlags};
use std::net::{IpAddr, SocketAddr};

const ETHERNET_BYTES: usize = 14;
const IPV4: [u8; 2] = [0x08, 0x00];
const IPV6: [u8; 2] = [0x86, 0xdd];
const TCP: u8 = libc::IPPROTO_TCP as u8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Frame {
    /// `local` is the source.
    pub addresses: Addresses,
    pub sequence: u32,
    pub acknowledged: u32,
    pub payload_bytes: usize,
}

fn field<const LEN: usize>(bytes: &[u8], offset: usize) -> Option<[u8; LEN]> {
    bytes.get(offset..)?.first_chunk().copied()
}

impl Frame {
    /// `None` for anything but plain TCP, such as ESP. A device without a link layer starts with the IP header.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let is_ethernet = [IPV4, IPV6].contains(&field(bytes, ETHERNET_BYTES - 2)?);
        bytes.get(ETHERNET_BYTES..).filter(|_| is_ethernet).and_then(Self::parse_ip).or_else(|| Self::parse_ip(bytes))
    }

    fn parse_ip(packet: &[u8]) -> Option<Self> {
        let length = |offset| field(packet, offset).map(u16::from_be_bytes).map(usize::from);
        let (source, destination, header_bytes, total): (IpAddr, IpAddr, _, _) = match *packet.first()? {
            first @ 0x45..=0x4f if packet.get(9) == Some(&TCP) => (
                field::<4>(packet, 12)?.into(),
                field::<4>(packet, 16)?.into(),
                usize::from(first & 15) * 4,
                length(2)?,
            ),
            0x60..=0x6f if packet.get(6) == Some(&TCP) => {
                (field::<16>(packet, 8)?.into(), field::<16>(packet, 24)?.into(), 40, 40 + length(4)?)
            }
            _ => return None,
        };
        let segment = packet.get(header_bytes..)?;
        let address = |ip, offset| field(segment, offset).map(|port| SocketAddr::new(ip, u16::from_be_bytes(port)));
        Some(Self {
            addresses: Addresses { local: address(source, 0)?, peer: address(destination, 2)? },
            sequence: u32::from_be_bytes(field(segment, 4)?),
            acknowledged: u32::from_be_bytes(field(segment, 8)?),
            payload_bytes: total.checked_sub(header_bytes + usize::from(segment.get(12)? >> 4) * 4)?,
        })
    }
}

/// Like `kernel::send_now`, and asks for the frame. The socket has `POLLERR` until `drain` has taken that.
pub fn send_and_copy(fd: Fd, source: &mut Source) -> Result<usize> {
    #[repr(C)]
    struct Control(libc::cmsghdr, u32);
    // SAFETY: all-zero bytes are a valid header.
    let mut control = Control(unsafe { std::mem::zeroed() }, libc::SOF_TIMESTAMPING_TX_SCHED);
    (control.0.cmsg_level, control.0.cmsg_type) = (libc::SOL_SOCKET, libc::SO_TIMESTAMPING);
    control.0.cmsg_len = (size_of::<libc::cmsghdr>() + size_of::<u32>()) as _;
    let parts = source.remainder();
    let mut message = kernel::message(&parts);
    (message.msg_control, message.msg_controllen) = ((&raw mut control).cast(), size_of::<Control>() as _);
    let flags = (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) as usize;
    // SAFETY: the message describes the source's readable buffers and the live control message.
    let count = unsafe { kernel::raw(libc::SYS_sendmsg, [fd.0 as usize, &raw const message as usize, flags, 0, 0]) }?;
    source.skip(count);
    Ok(count)
}

/// Empties the error queue. Returns `None` if it was empty, and otherwise what its first entry shows.
pub fn drain(fd: Fd) -> Option<Option<Frame>> {
    let mut bytes = [0; 128];
    let mut take = || {
        let (len, _) = net::recv(fd, &mut bytes, RecvFlags::ERRQUEUE | RecvFlags::DONTWAIT).ok()?;
        Some(Frame::parse(&bytes[..len]))
    };
    let first = take()?;
    while take().is_some() {}
    Some(first)
}
