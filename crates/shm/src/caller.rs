//! Receives the memfd from a process that has connected to our rendezvous socket, without letting it block us.
//!
//! A caller could send us a socket with a long `SO_LINGER`. Whoever drops the last reference to that socket blocks
//! for that time, and receiving the message or closing our Unix socket would drop it. So we peek first, and take a
//! message from the queue only if it holds a single memfd. A queue with anything else is closed while a
//! `DescriptorHolder` keeps it open.

use super::layout::VERSION;
use rustix::fd::{AsFd, OwnedFd};
use rustix::fs;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, Shutdown, sockopt};
use smallvec::SmallVec;
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use sys::{Errno, Result};

pub const HELLO: [u8; 5] = [b'r', b's', b'r', b's', VERSION];

/// Receives the memfd that the caller offers. Fails with `EPIPE` if it has hung up, and with `EPROTO` for any other
/// message.
pub fn take_offer(caller: impl AsFd) -> Result<OwnedFd> {
    let (mut hello, mut space) = ([0; HELLO.len()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let (mut control, flags) = (RecvAncillaryBuffer::new(&mut space), RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC);
    let peeked = net::recvmsg(&caller, &mut [IoSliceMut::new(&mut hello)], &mut control, flags)?;
    let mut files = SmallVec::<[OwnedFd; 2]>::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            files.extend(rights);
        }
    }
    match (files.pop(), peeked.flags.contains(ReturnFlags::CTRUNC)) {
        // Only memory files have seals, so this is no socket, and closing it cannot block.
        (Some(file), false) if files.is_empty() && fs::fcntl_get_seals(&file).is_ok() => {
            net::recv(&caller, &mut [0], RecvFlags::empty())?;
            if hello == HELLO { Ok(file) } else { Err(Errno::PROTO) }
        }
        (None, true) => Err(Errno::MFILE),
        (None, false) if peeked.bytes == 0 => Err(Errno::PIPE),
        _ => Err(Errno::PROTO),
    }
}

/// Shuts the socket down for reading, and returns whether its queue is empty, so that it is safe to close.
pub fn stop_input(caller: impl AsFd) -> bool {
    // An empty message and the end of the stream both read as zero bytes. With `SO_PASSCRED` every message has
    // control data, so a message shows as `MSG_CTRUNC`.
    let is_stopped = net::shutdown(&caller, Shutdown::Read).and(sockopt::set_socket_passcred(&caller, true)).is_ok();
    match net::recvmsg(&caller, &mut [], &mut RecvAncillaryBuffer::default(), RecvFlags::PEEK) {
        Ok(peeked) => is_stopped && !peeked.flags.contains(ReturnFlags::CTRUNC),
        Err(_) => false,
    }
}
