//! Shows a TCP socket one of its own outgoing frames, or the SYN that has made it, without privilege.
//!
//! A send with `SOF_TIMESTAMPING_TX_SCHED` puts a copy of its frame on the socket's error queue at each device that it passes.
//! The first copy is made after this namespace's NAT, so it has the addresses that the peer sees, and the sequence numbers.
#![allow(unsafe_code)]

use crate::buffer::Source;
use crate::tcp::{self, Addresses};
use crate::{Fd, Result, kernel};
use rustix::net::{self, RecvFlags};
use std::net::{IpAddr, SocketAddr};

/// Where a link layer has its type field, and how long its header is: Ethernet, and IPoIB behind its 20 bytes of address.
const LINK_LAYERS: [(usize, usize); 2] = [(12, 14), (20, 24)];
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
        let has_ip_at = |offset| field(bytes, offset).is_some_and(|kind| [IPV4, IPV6].contains(&kind));
        let starts = LINK_LAYERS.into_iter().filter(|&(kind, _)| has_ip_at(kind)).map(|(_, start)| start);
        starts.chain([0]).find_map(|start| Self::parse_ip(bytes.get(start..)?))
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

/// Has the kernel keep the SYN of each connection that this listener accepts. Returns false if it does so already, or cannot.
pub fn save_syns(listener: Fd) -> bool {
    tcp::integer_option(listener, libc::IPPROTO_TCP, libc::TCP_SAVE_SYN) == Ok(0)
        && tcp::set_option(listener, libc::IPPROTO_TCP, libc::TCP_SAVE_SYN, &1i32.to_ne_bytes()).is_ok()
}

/// The kernel gives it only once. It has none for a connection that a SYN cookie has made.
pub fn take_saved_syn(fd: Fd) -> Option<Frame> {
    let mut bytes = [0; 512];
    let len = tcp::option(fd, libc::IPPROTO_TCP, libc::TCP_SAVED_SYN, &mut bytes).ok()?;
    Frame::parse_ip(bytes.get(..len)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_is_found_behind_each_link_layer() {
        let ip = [0x45, 0, 0, 43, 0, 0, 0x40, 0, 64, TCP, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2];
        let segment = [0, 80, 0, 81, 0, 0, 1, 0, 0, 0, 2, 0, 0x50, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3];
        for header in [vec![], [&[9; 12][..], &IPV4].concat(), [&[9; 20][..], &IPV4, &[0, 0]].concat()] {
            let frame = Frame::parse(&[&header[..], &ip, &segment].concat()).unwrap();
            assert_eq!((frame.sequence, frame.acknowledged, frame.payload_bytes), (256, 512, 3));
            assert_eq!(frame.addresses.to_string(), "192.0.2.1:80 -> 192.0.2.2:81");
        }
    }
}
