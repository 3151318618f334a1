//! Gets a segment to the processes that were forked before it was made.
//!
//! A mailbox is a socketpair that they have all inherited. Its one message has the segment's memfd. Each process peeks at
//! that, so it stays for the others, also after its sender has died.

use crate::passing::{peek_file, send_file};
use crate::segment::Segment;
use runtime::private::{self, PrivateFd};
use rustix::fd::AsFd;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use sys::{Errno, Result};

/// Each takes two descriptors, and makes a fork a few microseconds slower.
const MOST_MAILBOXES: usize = 16;
static MAILBOXES: AtomicUsize = AtomicUsize::new(0);

pub fn has_mailboxes() -> bool {
    MAILBOXES.load(Relaxed) != 0
}

pub struct Mailbox {
    sending: Option<PrivateFd>,
    receiving: PrivateFd,
}

impl Mailbox {
    pub fn create() -> Result<Self> {
        if MAILBOXES.load(Relaxed) >= MOST_MAILBOXES || private::is_crowded() {
            return Err(Errno::MFILE);
        }
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (sending, receiving) = net::socketpair(AddressFamily::UNIX, SocketType::DGRAM, flags, None)?;
        let (sending, receiving) = (Some(PrivateFd::new(sending)?), PrivateFd::new(receiving)?);
        MAILBOXES.fetch_add(1, Relaxed);
        Ok(Self { sending, receiving })
    }

    /// `file` is the one that `segment` maps.
    pub fn post(&self, segment: &Segment, file: impl AsFd) -> Result<()> {
        send_file(self.sending.as_ref().ok_or(Errno::BADF)?, &[segment.side() as u8], file)
    }

    /// Closes the sending end, so that `fetch` has a number for the memfd even in a process that has no other.
    pub fn make_room(&mut self) {
        self.sending = None;
    }

    pub fn fetch(&self) -> Result<Segment> {
        let ([side], file) = peek_file(&self.receiving)?;
        Segment::open_as(file, side.into())
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        MAILBOXES.fetch_sub(1, Relaxed);
    }
}
