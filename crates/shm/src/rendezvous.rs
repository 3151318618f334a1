//! How the two ends of a connection find each other, without a byte in its stream.
//!
//! The first end to get busy listens on an abstract Unix socket that is named after the connection's addresses. The
//! second connects to it and sends a segment's memfd. Each checks that the other runs as the user who owns the far
//! TCP socket. No step blocks, and no thread is needed: the program's own calls on the connection advance the
//! rendezvous.

use super::layout::VERSION;
use super::passing::{HELLO, send_file, stop_input, take_offer};
use super::peer::PeerProcess;
use super::segment::Segment;
use runtime::detach::DescriptorHolder;
use runtime::private::PrivateFd;
use rustix::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use rustix::net::{self, AddressFamily, Shutdown, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Resource, getrlimit};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use sys::tcp::{self, Addresses};
use sys::{Errno, Fd, diag, kernel};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A rendezvous whose connection goes idle keeps its descriptor. So listeners and offers may each take this share of the
/// limit on descriptors, within these bounds. With one count for both, two processes could each be full of listeners.
const SHARE_OF_DESCRIPTORS: u64 = 16;
const MOST_PENDING: (u64, u64) = (64, 1024);
static LISTENERS: AtomicUsize = AtomicUsize::new(0);
static OFFERS: AtomicUsize = AtomicUsize::new(0);

fn check_room(pending: &AtomicUsize) -> Result<(), Failure> {
    let (count, limit) = (pending.load(Relaxed) as u64, || getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX));
    let has_room = count < MOST_PENDING.0 || count < MOST_PENDING.1.min(limit() / SHARE_OF_DESCRIPTORS);
    if has_room { Ok(()) } else { Err(Failure::Queued) }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    /// The far socket is not in this network namespace, is behind NAT, or has not been accepted yet.
    NotLocal,
    /// Another user holds the name, or the peer broke the protocol.
    Untrusted,
    /// The peer connected, and hung up without sending a segment.
    HungUp,
    /// Both ends tried to listen at once, or the peer withdrew its offer. Another try soon may succeed.
    Contended,
    /// Too many other connections of this process are in a rendezvous.
    Queued,
    System(Errno),
}

impl From<Errno> for Failure {
    fn from(error: Errno) -> Self {
        Self::System(error)
    }
}

pub struct RendezvousListener {
    socket: PrivateFd,
    owner: u32,
    /// See `Introduction::creator_end`.
    end: u32,
    keeps_file: bool,
    /// A verified peer whose segment has not come yet.
    caller: Option<PrivateFd>,
    /// A caller that has sent descriptors which could block our close. See `passing.rs`.
    unsafe_caller: Option<OwnedFd>,
    /// Keeps the sockets above open while we close them. It must be the last field, so that it is dropped after
    /// them.
    holder: Option<DescriptorHolder>,
}

pub enum Rendezvous {
    Listening(RendezvousListener),
    Offered(LaneOffer),
}

/// A segment that the peer has yet to attach, and its memfd if the meeting is to have that.
pub struct LaneOffer(Arc<PeerProcess>, Option<PrivateFd>);

/// What both ends have after a rendezvous.
pub struct Meeting {
    pub segment: Arc<Segment>,
    /// Without it, the lane has no bells.
    pub peer: Option<Arc<PeerProcess>>,
    /// The segment's memfd, if `begin` was told to keep it.
    pub file: Option<PrivateFd>,
}

pub enum Progress {
    Waiting(Rendezvous),
    Met(Meeting),
}

pub fn has_listeners() -> bool {
    LISTENERS.load(Relaxed) != 0
}

fn name(addresses: Addresses) -> Result<SocketAddrUnix, Errno> {
    let Addresses { local, peer } = addresses.canonical();
    SocketAddrUnix::new_abstract_name(format!("rsrs{VERSION} {} {}", local.min(peer), local.max(peer)).as_bytes())
}

/// See `Introduction::creator_end`.
fn own_end(addresses: Addresses) -> u32 {
    let Addresses { local, peer } = addresses.canonical();
    1 + u32::from(local > peer)
}

fn unix_socket() -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
}

fn is_run_by(socket: impl AsFd, owner: u32) -> bool {
    // Not through rustix, whose type cannot hold the pid 0 of a peer in another PID namespace.
    let (fd, mut credentials) = (Fd(socket.as_fd().as_raw_fd()), [0; size_of::<libc::ucred>()]);
    tcp::option(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, &mut credentials) == Ok(credentials.len())
        && credentials[std::mem::offset_of!(libc::ucred, uid)..].starts_with(&owner.to_ne_bytes())
}

/// Whether `uid` may be the overflow uid, which the kernel reports for every user that our user namespace does not
/// map. Two sockets with that owner need not belong to one user.
fn is_ambiguous(uid: u32) -> bool {
    const OVERFLOW_UID: u32 = 65534;
    let maps_everyone = |map: Vec<u8>| map.trim_ascii_end().ends_with(b" 4294967295");
    uid == OVERFLOW_UID && !kernel::read_file("/proc/self/uid_map").is_ok_and(maps_everyone)
}

impl Rendezvous {
    pub fn begin(fd: Fd, addresses: Addresses, keeps_file: bool) -> Result<Self, Failure> {
        let owner = diag::peer_owner(fd, addresses)?.ok_or(Failure::NotLocal)?;
        if is_ambiguous(owner) {
            return Err(Failure::Untrusted);
        }
        // Before we connect, because a listener takes a caller that hangs up for a peer that stays on TCP.
        check_room(&OFFERS)?;
        let (name, end, socket) = (name(addresses)?, own_end(addresses), PrivateFd::new(unix_socket()?)?);
        match net::connect(&socket, &name) {
            Ok(()) if is_run_by(&socket, owner) => LaneOffer::make(socket, owner, end, keeps_file).map(Self::Offered),
            Ok(()) => {
                hang_up(socket);
                Err(Failure::Untrusted)
            }
            Err(Errno::AGAIN) => Err(Failure::Untrusted),
            Err(Errno::CONNREFUSED) => {
                RendezvousListener::open(socket, &name, owner, end, keeps_file).map(Self::Listening)
            }
            Err(error) => Err(error.into()),
        }
    }

    pub fn step(self) -> Result<Progress, Failure> {
        match self {
            Self::Offered(offer) if offer.0.segment().is_attached() => Ok(Progress::Met(offer.meeting())),
            Self::Offered(_) => Ok(Progress::Waiting(self)),
            Self::Listening(mut listener) => {
                Ok(listener.receive()?.map_or_else(|| Progress::Waiting(Self::Listening(listener)), Progress::Met))
            }
        }
    }

    /// Gives up. If the peer has already attached our segment, it is too late for that, and the segment is returned
    /// for use.
    pub fn abandon(self) -> Option<Meeting> {
        match self {
            Self::Offered(offer) if !offer.0.segment().withdraw() => Some(offer.meeting()),
            _ => None,
        }
    }
}

/// Any process may have been listening, and may have sent us descriptors whose close could block.
fn hang_up(socket: PrivateFd) {
    let holder = (!stop_input(&socket)).then(DescriptorHolder::start);
    drop((socket, holder));
}

impl LaneOffer {
    fn make(socket: PrivateFd, owner: u32, end: u32, keeps_file: bool) -> Result<Self, Failure> {
        let (segment, file) = match Segment::create() {
            Ok(created) => created,
            Err(error) => {
                hang_up(socket);
                return Err(error.into());
            }
        };
        segment.introduction().creator_end.store(end, Relaxed);
        let mut offer = Self::of(PeerProcess::propose(&Arc::new(segment), socket, owner)?);
        if keeps_file {
            let file = offer.1.insert(PrivateFd::new(file)?);
            send_file(offer.0.channel(), &HELLO, file)?;
        } else {
            send_file(offer.0.channel(), &HELLO, file)?;
        }
        Ok(offer)
    }

    pub fn of(proposal: Arc<PeerProcess>) -> Self {
        OFFERS.fetch_add(1, Relaxed);
        Self(proposal, None)
    }

    fn meeting(mut self) -> Meeting {
        Meeting { segment: self.0.segment().clone(), peer: self.0.chosen(), file: self.1.take() }
    }
}

impl Drop for LaneOffer {
    fn drop(&mut self) {
        OFFERS.fetch_sub(1, Relaxed);
    }
}

impl RendezvousListener {
    fn open(socket: PrivateFd, name: &SocketAddrUnix, owner: u32, end: u32, keeps_file: bool) -> Result<Self, Failure> {
        check_room(&LISTENERS)?;
        net::bind(&socket, name)
            .map_err(|error| if error == Errno::ADDRINUSE { Failure::Contended } else { error.into() })?;
        net::listen(&socket, 4)?;
        LISTENERS.fetch_add(1, Relaxed);
        Ok(Self { socket, owner, end, keeps_file, caller: None, unsafe_caller: None, holder: None })
    }

    /// Asks with `poll`, which costs a fraction of an `accept` that finds nobody.
    fn has_pending_caller(&self) -> bool {
        kernel::events_now(Fd(self.socket.raw()), libc::POLLIN as u32) != 0
    }

    fn receive(&mut self) -> Result<Option<Meeting>, Failure> {
        if self.caller.is_none() && self.has_pending_caller() {
            let caller = net::accept_with(&self.socket, FLAGS)?;
            if is_run_by(&caller, self.owner) {
                self.caller = Some(PrivateFd::new(caller)?);
            } else if !stop_input(&caller) {
                self.unsafe_caller = Some(caller);
                return Err(Failure::Untrusted);
            }
        }
        let Some(caller) = &self.caller else { return Ok(None) };
        match take_offer(caller).and_then(|file| self.attach(file)) {
            Ok(meeting) => Ok(Some(meeting)),
            Err(Errno::AGAIN) => Ok(None),
            Err(Errno::PIPE) => Err(Failure::HungUp),
            Err(Errno::CANCELED) => Err(Failure::Contended),
            Err(Errno::PROTO | Errno::PERM | Errno::ACCESS) => Err(Failure::Untrusted),
            Err(error) => Err(error.into()),
        }
    }

    fn attach(&mut self, file: OwnedFd) -> sys::Result<Meeting> {
        let segment = Arc::new(Segment::open(&file)?);
        // The caller is another holder of our own socket, which knows nothing of us.
        if segment.introduction().creator_end.load(Relaxed) == self.end {
            return Err(Errno::CANCELED);
        }
        let file = self.keeps_file.then(|| PrivateFd::new(file)).transpose()?;
        let peer = PeerProcess::choose(&segment, &mut self.caller, self.owner)?;
        segment.attach().map(|()| Meeting { segment, peer: Some(peer), file })
    }

    /// Stops accepting, and closes each pending caller. Returns false if one may have sent a descriptor whose close
    /// could block.
    fn reject_callers(&mut self) -> bool {
        let is_harmless = |caller: BorrowedFd| {
            if is_run_by(caller, self.owner) {
                let _ = take_offer(caller);
            }
            stop_input(caller)
        };
        if self.unsafe_caller.is_some() || !self.caller.iter().all(|caller| is_harmless(caller.as_fd())) {
            return false;
        }
        let had_pending_caller = self.has_pending_caller();
        let _ = net::shutdown(&self.socket, Shutdown::Read);
        loop {
            match net::accept_with(&self.socket, FLAGS) {
                Ok(caller) if is_harmless(caller.as_fd()) => {}
                Ok(caller) => {
                    self.unsafe_caller = Some(caller);
                    return false;
                }
                Err(Errno::AGAIN | Errno::INVAL) => return true,
                Err(_) => return !had_pending_caller,
            }
        }
    }
}

impl Drop for RendezvousListener {
    fn drop(&mut self) {
        LISTENERS.fetch_sub(1, Relaxed);
        if !self.reject_callers() {
            self.holder = DescriptorHolder::start().ok();
        }
    }
}
