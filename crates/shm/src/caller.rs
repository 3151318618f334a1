//! Takes descriptors from a rendezvous caller without ever waiting for one to close.
//!
//! Whoever drops the last reference to a socket with `SO_LINGER` waits for as long as its maker
//! likes, and closing a Unix socket drops those in its queue. So a message leaves the queue only if
//! it is known to be harmless, and a queue with others is closed under a `detach::Undertaker`.

use super::layout::VERSION;
use rustix::fd::{AsFd, OwnedFd};
use rustix::fs;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, Shutdown, sockopt};
use smallvec::SmallVec;
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use sys::{Errno, Result};

pub const HELLO: [u8; 5] = [b'r', b's', b'r', b's', VERSION];

/// The memory file that the caller offers. `PIPE` if it has hung up, `PROTO` for any other message.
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
        // Only memory files have seals.
        (Some(file), false) if files.is_empty() && fs::fcntl_get_seals(&file).is_ok() => {
            net::recv(&caller, &mut [0], RecvFlags::empty())?;
            if hello == HELLO { Ok(file) } else { Err(Errno::PROTO) }
        }
        (None, true) => Err(Errno::MFILE),
        (None, false) if peeked.bytes == 0 => Err(Errno::PIPE),
        _ => Err(Errno::PROTO),
    }
}

/// Lets no further message in, and tells whether the queue is empty.
pub fn silence(caller: impl AsFd) -> bool {
    // With credentials even a message without bytes differs from the end of the stream.
    let is_silent = net::shutdown(&caller, Shutdown::Read).and(sockopt::set_socket_passcred(&caller, true)).is_ok();
    match net::recvmsg(&caller, &mut [], &mut RecvAncillaryBuffer::default(), RecvFlags::PEEK) {
        Ok(peeked) => is_silent && !peeked.flags.contains(ReturnFlags::CTRUNC),
        Err(_) => false,
    }
}
