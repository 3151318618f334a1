//! Passes descriptors over a Unix socket, without letting the other process block us.
//!
//! It could send us a socket with a long `SO_LINGER`. Whoever drops the last reference to that socket blocks
//! for that time, and receiving the message or closing our Unix socket would drop it. So we peek first, and take a
//! message from the queue only if it holds a single file of the kind that we expect. A queue with anything else is closed while a
//! `DescriptorHolder` keeps it open.

use super::layout::VERSION;
use rustix::fd::{AsFd, OwnedFd};
use rustix::fs;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, Shutdown, sockopt,
};
use smallvec::SmallVec;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use sys::{Errno, Result};

pub const HELLO: [u8; 5] = [b'r', b's', b'r', b's', VERSION];

pub fn send_file(socket: impl AsFd, text: &[u8], file: impl AsFd) -> Result<()> {
    let (files, mut space) = ([file.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(socket, &[IoSlice::new(text)], &mut control, SendFlags::NOSIGNAL).map(drop)
}

/// Receives the memfd that a caller offers.
pub fn take_offer(caller: impl AsFd) -> Result<OwnedFd> {
    // Only memory files have seals, so this is no socket, and closing it cannot block.
    let (hello, file) = take_file(caller, |file| fs::fcntl_get_seals(file).is_ok())?;
    if hello == HELLO { Ok(file) } else { Err(Errno::PROTO) }
}

/// Receives the timerfd of one of the peer's bells, and that bell's slot.
pub fn take_bell(channel: impl AsFd) -> Result<(usize, OwnedFd)> {
    take_file(channel, |file| rustix::time::timerfd_gettime(file).is_ok()).map(|([slot], file)| (slot.into(), file))
}

/// Fails with `EPIPE` if the peer has hung up, and with `EPROTO` unless the message has one file that `is_harmless`.
fn take_file<const LEN: usize>(
    socket: impl AsFd,
    is_harmless: impl Fn(&OwnedFd) -> bool,
) -> Result<([u8; LEN], OwnedFd)> {
    let (text, file) = peek_file(&socket)?;
    if !is_harmless(&file) {
        return Err(Errno::PROTO);
    }
    net::recv(&socket, &mut [0], RecvFlags::empty()).map(|_| (text, file))
}

/// Like `take_file`, for any file. The message stays in the queue.
pub fn peek_file<const LEN: usize>(socket: impl AsFd) -> Result<([u8; LEN], OwnedFd)> {
    let (mut text, mut space) = ([0; LEN], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let (mut control, flags) = (RecvAncillaryBuffer::new(&mut space), RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC);
    let peeked = net::recvmsg(&socket, &mut [IoSliceMut::new(&mut text)], &mut control, flags)?;
    let mut files = SmallVec::<[OwnedFd; 2]>::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            files.extend(rights);
        }
    }
    match (files.pop(), peeked.flags.contains(ReturnFlags::CTRUNC)) {
        (Some(file), false) if files.is_empty() => Ok((text, file)),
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
    // A peer that closes with a message of ours unread leaves an error, which comes once and before the queue.
    let _ = sockopt::socket_error(&caller);
    match net::recvmsg(&caller, &mut [], &mut RecvAncillaryBuffer::default(), RecvFlags::PEEK) {
        Ok(peeked) => is_stopped && !peeked.flags.contains(ReturnFlags::CTRUNC),
        Err(_) => false,
    }
}
