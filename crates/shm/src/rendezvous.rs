//! How the two ends of a connection find each other, without a byte in its stream.
//!
//! Within a network namespace, the first end to get busy listens on an abstract Unix socket that is named after the two TCP
//! sockets' addresses. The second connects to it and sends a segment's memfd. Each checks that the other runs as the user who
//! owns the far TCP socket. Ends in different namespaces meet in a `folder` instead. No step blocks, and no thread is needed:
//! the program's own calls on the connection advance the rendezvous.

use crate::channel::{Channel, UnixListener, credentials, listeners, unix_socket};
use crate::folder::{FolderProgress, FolderRendezvous};
use crate::layout::VERSION;
use crate::meeting::{self, OfferTerms};
use crate::passing::{HELLO, take_offer};
use runtime::private::PrivateFd;
use rustix::fd::AsFd;
use rustix::net::{self, SocketAddrUnix};
use sha2::{Digest, Sha256};
use sys::tcp::Addresses;
use sys::{Errno, Fd, diag, kernel};

pub use crate::folder::{Folder, SequenceNumbers};
pub use crate::meeting::{Failure, LaneOffer, Meeting};

/// The addresses that the two sockets of a connection have, each as its owner sees them. NAT makes them differ.
#[derive(Clone, Copy)]
pub struct Ends {
    pub near: Addresses,
    pub far: Addresses,
    /// NAT may have changed the addresses in a way that this end has not seen.
    pub is_assumed: bool,
}

impl Ends {
    fn name(self) -> Result<SocketAddrUnix, Errno> {
        let [near, far] = [self.near, self.far].map(Addresses::canonical);
        let name = if near == far.reversed() {
            format!("{} {}", near.local.min(near.peer), near.local.max(near.peer))
        } else {
            let (first, second) = if self.own_end() == 1 { (near, far) } else { (far, near) };
            // Four IPv6 addresses would not fit.
            format!("{:x}", Sha256::digest(format!("{first} {second}")))
        };
        SocketAddrUnix::new_abstract_name(format!("rsrs{VERSION} {name}").as_bytes())
    }

    /// See `Introduction::creator_end`.
    fn own_end(self) -> u32 {
        let [near, far] = [self.near, self.far].map(Addresses::canonical).map(|ends| (ends.local, ends.peer));
        1 + u32::from(near > far)
    }
}

pub struct RendezvousListener {
    socket: UnixListener,
    terms: OfferTerms,
    /// A verified peer whose segment has not come yet.
    caller: Option<Channel>,
}

pub enum Rendezvous {
    Listening(RendezvousListener),
    InFolder(Box<FolderRendezvous>),
    Offered(LaneOffer),
}

pub enum Progress {
    Waiting(Rendezvous),
    /// Like `Waiting`, after a message to which the peer should answer soon.
    Advanced(Rendezvous),
    Met(Meeting),
}

pub fn has_listeners() -> bool {
    listeners() != 0
}

fn is_run_by(socket: impl AsFd, owner: u32) -> bool {
    credentials(socket).is_ok_and(|peer| peer.uid == owner)
}

/// Whether `uid` may be the overflow uid, which the kernel reports for every user that our user namespace does not
/// map. Two sockets with that owner need not belong to one user.
fn is_ambiguous(uid: u32) -> bool {
    const OVERFLOW_UID: u32 = 65534;
    let maps_everyone = |map: Vec<u8>| map.trim_ascii_end().ends_with(b" 4294967295");
    uid == OVERFLOW_UID && !kernel::read_file("/proc/self/uid_map").is_ok_and(maps_everyone)
}

impl Rendezvous {
    pub fn begin(fd: Fd, ends: Ends, keeps_file: bool) -> Result<Self, Failure> {
        let user = diag::peer_owner(fd, ends.near, ends.far)?.ok_or(Failure::NotLocal)?;
        if is_ambiguous(user) {
            return Err(Failure::Untrusted);
        }
        // Before we connect, because a listener takes a caller that hangs up for a peer that stays on TCP.
        meeting::check_room_for_offer()?;
        let terms = OfferTerms { user, end: ends.own_end(), is_assumed: ends.is_assumed, keeps_file };
        let (name, socket) = (ends.name()?, unix_socket()?);
        match net::connect(&socket, &name) {
            Ok(()) => {
                let listener = Some(Channel::new(socket)).filter(|listener| is_run_by(listener, user));
                LaneOffer::make(listener.ok_or(Failure::Untrusted)?, &HELLO, terms).map(Self::Offered)
            }
            Err(Errno::AGAIN) => Err(Failure::Untrusted),
            Err(Errno::CONNREFUSED) => RendezvousListener::open(socket, &name, terms).map(Self::Listening),
            Err(error) => Err(error.into()),
        }
    }

    pub fn begin_in_folder(numbers: SequenceNumbers, keeps_file: bool) -> Result<Self, Failure> {
        FolderRendezvous::begin(numbers, keeps_file).map(Box::new).map(Self::InFolder)
    }

    pub fn step(self) -> Result<Progress, Failure> {
        Ok(match self {
            Self::Offered(offer) if offer.segment().is_attached() => Progress::Met(offer.meeting()),
            Self::Offered(offer) if offer.segment().is_withdrawn() => return Err(Failure::Unproven),
            Self::Offered(_) => Progress::Waiting(self),
            Self::Listening(mut listener) => {
                listener.receive()?.map_or_else(|| Progress::Waiting(Self::Listening(listener)), Progress::Met)
            }
            Self::InFolder(rendezvous) => match rendezvous.step()? {
                FolderProgress::Waiting(rendezvous) => Progress::Waiting(Self::InFolder(rendezvous)),
                FolderProgress::Advanced(rendezvous) => Progress::Advanced(Self::InFolder(rendezvous)),
                FolderProgress::Offered(offer) => Progress::Advanced(Self::Offered(offer)),
                FolderProgress::Met(meeting) => Progress::Met(meeting),
            },
        })
    }

    /// Gives up, for good if `is_final`. If the peer has already attached our segment, it is too late for that, and the
    /// segment is returned for use.
    pub fn abandon(self, is_final: bool) -> Option<Meeting> {
        match self {
            Self::Offered(offer) if !offer.segment().withdraw() => return Some(offer.meeting()),
            Self::InFolder(rendezvous) => rendezvous.abandon(is_final),
            Self::Offered(_) | Self::Listening(_) => {}
        }
        None
    }
}

impl RendezvousListener {
    fn open(socket: PrivateFd, name: &SocketAddrUnix, terms: OfferTerms) -> Result<Self, Failure> {
        meeting::check_room_for_listener()?;
        net::bind(&socket, name)
            .map_err(|error| if error == Errno::ADDRINUSE { Failure::Contended } else { error.into() })?;
        Ok(Self { socket: UnixListener::new(socket)?, terms, caller: None })
    }

    fn receive(&mut self) -> Result<Option<Meeting>, Failure> {
        if self.caller.is_none() {
            self.caller = self.socket.accept()?;
            // A stranger who has sent something ends the attempt, so that he cannot have us start a holder at each step.
            let stranger = self.caller.take_if(|caller| !is_run_by(caller, self.terms.user));
            if stranger.is_some_and(|stranger| !stranger.is_harmless_to_close()) {
                return Err(Failure::Untrusted);
            }
        }
        let Some(caller) = &self.caller else { return Ok(None) };
        match take_offer(caller, &HELLO).and_then(|file| meeting::accept_offer(file, &mut self.caller, self.terms)) {
            Err(Errno::AGAIN) => Ok(None),
            met => met.map(Some).map_err(Failure::of_offer),
        }
    }
}

impl Drop for RendezvousListener {
    /// Takes the peer's offers out of the queues, which spares their close a holder.
    fn drop(&mut self) {
        let user = self.terms.user;
        self.caller.iter().for_each(|caller| _ = take_offer(caller, &HELLO));
        self.socket.close(|caller| _ = is_run_by(caller, user).then(|| take_offer(caller, &HELLO)));
    }
}
