//! How the two ends of a connection find each other, without a byte in its stream.
//!
//! The first to get busy listens on an abstract Unix socket named after the connection. The second
//! dials it and sends a segment. Each requires the other to be the user who owns the far TCP
//! socket. No step blocks: the connection's own calls drive them.

use super::layout::VERSION;
use super::segment::Segment;
use crate::sys::private::PrivateFd;
use crate::sys::tcp::Addresses;
use crate::sys::{Errno, Fd, diag, kernel};
use rustix::fd::{AsFd, OwnedFd};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

const HELLO: [u8; 5] = [b'r', b's', b'r', b's', VERSION];
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A listener whose connection goes idle keeps its descriptor, so their number is capped.
const MOST_LISTENERS: usize = 128;
static LISTENERS: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    /// The far socket is not in this network namespace, is behind NAT, or has not been accepted yet.
    NotLocal,
    /// Another user holds the name, or the peer broke the protocol.
    Untrusted,
    /// The peer called, and could not make its offer.
    HungUp,
    /// Both ends moved at once, or there are too many listeners. Worth another try soon.
    Contended,
    System(Errno),
}

impl From<Errno> for Failure {
    fn from(error: Errno) -> Self {
        Self::System(error)
    }
}

pub struct Listener {
    socket: PrivateFd,
    owner: u32,
    /// A verified peer whose segment has not come yet.
    caller: Option<PrivateFd>,
}

pub enum Meeting {
    Listening(Listener),
    Offered(Segment),
}

pub enum Step {
    Waiting(Meeting),
    Met(Segment),
}

pub fn has_listeners() -> bool {
    LISTENERS.load(Relaxed) != 0
}

fn name(addresses: Addresses) -> Result<SocketAddrUnix, Errno> {
    let Addresses { local, peer } = addresses.canonical();
    SocketAddrUnix::new_abstract_name(format!("rsrs{VERSION} {} {}", local.min(peer), local.max(peer)).as_bytes())
}

fn is_run_by(socket: impl AsFd, owner: u32) -> bool {
    sockopt::socket_peercred(socket).is_ok_and(|peer| peer.uid.as_raw() == owner)
}

/// Users that our user namespace does not map all look like this one, and prove nothing.
fn is_ambiguous(uid: u32) -> bool {
    const OVERFLOW_UID: u32 = 65534;
    let maps_everyone = |map: Vec<u8>| map.trim_ascii_end().ends_with(b" 4294967295");
    uid == OVERFLOW_UID && !kernel::read_file("/proc/self/uid_map").is_ok_and(maps_everyone)
}

impl Meeting {
    pub fn begin(fd: Fd, addresses: Addresses) -> Result<Self, Failure> {
        let owner = diag::peer_owner(fd, addresses)?.ok_or(Failure::NotLocal)?;
        if is_ambiguous(owner) {
            return Err(Failure::Untrusted);
        }
        let (name, socket) =
            (name(addresses)?, net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?);
        match net::connect(&socket, &name) {
            Ok(()) if is_run_by(&socket, owner) => offer(&socket).map(Self::Offered),
            Ok(()) | Err(Errno::AGAIN) => Err(Failure::Untrusted),
            Err(Errno::CONNREFUSED) => Listener::open(socket, &name, owner).map(Self::Listening),
            Err(error) => Err(error.into()),
        }
    }

    pub fn step(self) -> Result<Step, Failure> {
        match self {
            Self::Offered(segment) if segment.is_attached() => Ok(Step::Met(segment)),
            Self::Offered(_) => Ok(Step::Waiting(self)),
            Self::Listening(mut listener) => {
                Ok(listener.receive()?.map_or_else(|| Step::Waiting(Self::Listening(listener)), Step::Met))
            }
        }
    }

    /// Gives up. If the peer has attached meanwhile, the meeting has happened after all.
    pub fn abandon(self) -> Option<Segment> {
        match self {
            Self::Offered(segment) if !segment.withdraw() => Some(segment),
            _ => None,
        }
    }
}

fn offer(socket: &OwnedFd) -> Result<Segment, Failure> {
    let (segment, file) = Segment::create()?;
    let (files, mut space) = ([file.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(socket, &[IoSlice::new(&HELLO)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(segment)
}

impl Listener {
    fn open(socket: OwnedFd, name: &SocketAddrUnix, owner: u32) -> Result<Self, Failure> {
        if LISTENERS.load(Relaxed) >= MOST_LISTENERS {
            return Err(Failure::Contended);
        }
        let socket = PrivateFd::new(socket)?;
        net::bind(&socket, name)
            .map_err(|error| if error == Errno::ADDRINUSE { Failure::Contended } else { error.into() })?;
        net::listen(&socket, 4)?;
        LISTENERS.fetch_add(1, Relaxed);
        Ok(Self { socket, owner, caller: None })
    }

    fn receive(&mut self) -> Result<Option<Segment>, Failure> {
        // A failing accept costs several times as much as a poll.
        if self.caller.is_none() && kernel::events_now(Fd(self.socket.raw()), libc::POLLIN as u32) != 0 {
            let caller = net::accept_with(&self.socket, FLAGS)?;
            self.caller = is_run_by(&caller, self.owner).then(|| PrivateFd::new(caller)).transpose()?;
        }
        let Some(caller) = &self.caller else { return Ok(None) };
        let (mut hello, mut space) = ([0; HELLO.len()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received =
            match net::recvmsg(caller, &mut [IoSliceMut::new(&mut hello)], &mut control, RecvFlags::CMSG_CLOEXEC) {
                Err(Errno::AGAIN) => return Ok(None),
                other => other?,
            };
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        if received.bytes == 0 {
            return Err(Failure::HungUp);
        }
        if file.is_none() && received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE.into());
        }
        match file.filter(|_| hello == HELLO).map(Segment::attach) {
            Some(Ok(segment)) => Ok(Some(segment)),
            Some(Err(Errno::CANCELED)) => Err(Failure::Contended),
            Some(Err(Errno::PROTO | Errno::INVAL | Errno::BADF | Errno::PERM | Errno::ACCESS)) | None => {
                Err(Failure::Untrusted)
            }
            Some(Err(error)) => Err(error.into()),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        LISTENERS.fetch_sub(1, Relaxed);
    }
}
