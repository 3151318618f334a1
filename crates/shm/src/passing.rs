//! Passes descriptors over a Unix socket, without letting the other process block us.
//!
//! We peek first, and take a message from the queue only if it holds a single file of the kind that we expect. `channel.rs`
//! says why.

use super::layout::VERSION;
use runtime::detach;
use rustix::fd::{AsFd, OwnedFd};
use rustix::fs;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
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

/// Receives the memfd that a caller offers, with this text.
pub fn take_offer<const LEN: usize>(caller: impl AsFd, expected: &[u8; LEN]) -> Result<OwnedFd> {
    // Only memory files have seals, so this is no socket, and closing it cannot block.
    let (text, file) = take_file(caller, |file| fs::fcntl_get_seals(file).is_ok())?;
    if text == *expected { Ok(file) } else { Err(Errno::PROTO) }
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
        discard(file);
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
    let is_truncated = peeked.flags.contains(ReturnFlags::CTRUNC);
    let error = match (files.len(), is_truncated) {
        (1, false) => return files.pop().map(|file| (text, file)).ok_or(Errno::PROTO),
        (0, true) => Errno::MFILE,
        (0, false) if peeked.bytes == 0 => Errno::PIPE,
        _ => Errno::PROTO,
    };
    files.into_iter().for_each(discard);
    Err(error)
}

/// Closes our copy of a file that is still in the queue. Each close of a FUSE file waits for its server, who may be the sender.
fn discard(file: OwnedFd) {
    // None of these questions reaches a file system.
    let is_known = fs::fcntl_get_seals(&file).is_ok() || net::sockopt::socket_type(&file).is_ok();
    if !is_known && rustix::time::timerfd_gettime(&file).is_err() {
        detach::close_without_waiting(file);
    }
}
