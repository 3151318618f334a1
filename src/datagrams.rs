//! Sending and receiving on a datagram rsocket, where addresses and lengths matter.

use super::address;
use libc::{MSG_TRUNC, c_int, msghdr, sockaddr, socklen_t};
use socket::{Destination, Payload, Socket, calls};
use sys::buffer::{Buffers, Sink};
use sys::{Errno, Fd, Result};

/// Where a call wants to be told about the sender.
#[derive(Clone, Copy)]
pub enum SenderSlot {
    Unwanted,
    Address(*mut sockaddr, *mut socklen_t),
    Message(*mut msghdr),
}

pub type Recipient = (*const sockaddr, socklen_t);
pub const CONNECTED_PEER: Recipient = (std::ptr::null(), 0);

/// # Safety
/// The address must be the caller's to read.
#[cold]
pub unsafe fn send((socket, fd): (&Socket, Fd), payload: Payload, (to, len): Recipient, flags: c_int) -> Result<usize> {
    // SAFETY: the caller vouches for the address.
    let destination = match unsafe { address::read_destination(to, len) } {
        _ if to.is_null() => None,
        Destination::Address(address) => Some(address),
        Destination::Nowhere | Destination::Other => return Err(Errno::INVAL),
    };
    match payload {
        Payload::Bytes(source) => calls::send_to(socket, fd, &source, destination, flags),
        Payload::Invalid(error) | Payload::KernelOnly { error, .. } => Err(error),
    }
}

/// # Safety
/// The buffers, and what `sender` points to, must be the caller's to write.
#[cold]
pub unsafe fn receive(
    (socket, fd): (&Socket, Fd),
    buffers: Buffers,
    sender: SenderSlot,
    flags: c_int,
) -> Result<usize> {
    // SAFETY: the caller vouches for all of these pointers.
    unsafe {
        let mut sink = Sink::new(buffers)?;
        let arrival = calls::receive_from(socket, fd, &mut sink, flags)?;
        let (name, len) = match sender {
            SenderSlot::Unwanted => (std::ptr::null_mut(), std::ptr::null_mut()),
            SenderSlot::Address(name, len) => (name, len),
            SenderSlot::Message(message) => {
                (*message).msg_controllen = 0;
                (*message).msg_flags = if sink.done() < arrival.length { MSG_TRUNC } else { 0 };
                ((*message).msg_name.cast(), &raw mut (*message).msg_namelen)
            }
        };
        match arrival.source {
            _ if name.is_null() => {}
            Some(source) => drop(address::write(source, name, len)?),
            None => len.write_unaligned(address::copy_out(&[], name.cast(), len)? as socklen_t),
        }
        Ok(if flags & MSG_TRUNC != 0 { arrival.length } else { sink.done() })
    }
}
