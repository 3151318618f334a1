//! The last step of a rendezvous, once the two ends trust each other: one offers a segment, and the other attaches it.

use crate::channel::{Channel, listeners};
use crate::passing::send_file;
use crate::peer::PeerProcess;
use crate::segment::Segment;
use runtime::private::PrivateFd;
use rustix::fd::OwnedFd;
use rustix::process::{Resource, getrlimit};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use sys::Errno;

/// A rendezvous whose connection goes idle keeps its descriptor. So listeners and offers may each take this share of the
/// limit on descriptors, within these bounds. With one count for both, two processes could each be full of listeners.
const SHARE_OF_DESCRIPTORS: u64 = 16;
const MOST_PENDING: (u64, u64) = (64, 1024);
static OFFERS: AtomicUsize = AtomicUsize::new(0);

fn check_room(pending: usize) -> Result<(), Failure> {
    let (count, limit) = (pending as u64, || getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX));
    let has_room = count < MOST_PENDING.0 || count < MOST_PENDING.1.min(limit() / SHARE_OF_DESCRIPTORS);
    if has_room { Ok(()) } else { Err(Failure::Queued) }
}

pub fn check_room_for_offer() -> Result<(), Failure> {
    check_room(OFFERS.load(Relaxed))
}

pub fn check_room_for_listener() -> Result<(), Failure> {
    check_room(listeners())
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    /// The far socket is not in this network namespace, or has not been accepted yet.
    NotLocal,
    /// A stranger holds the name or has called it, or the peer broke the protocol.
    Untrusted,
    /// A caller in the folder has failed its proof. It may belong to another connection that has the same name.
    WrongCaller,
    /// The peer connected, and hung up without sending a segment.
    HungUp,
    /// Both ends tried to listen at once, or the peer withdrew its offer. Another try soon may succeed.
    Contended,
    /// Too many other connections of this process are in a rendezvous.
    Queued,
    /// NAT may have changed the addresses, and neither end has seen a frame.
    Unproven,
    UnusableFolder,
    TooManyGuesses,
    System(Errno),
}

impl From<Errno> for Failure {
    fn from(error: Errno) -> Self {
        Self::System(error)
    }
}

impl Failure {
    /// For an error of taking an offer, or of `accept_offer`.
    pub(crate) fn of_offer(error: Errno) -> Self {
        match error {
            Errno::PIPE => Self::HungUp,
            Errno::CANCELED => Self::Contended,
            Errno::NOKEY => Self::Unproven,
            Errno::PROTO | Errno::PERM | Errno::ACCESS => Self::Untrusted,
            error => error.into(),
        }
    }
}

/// In `Introduction::creator_end`.
const IS_ASSUMED: u32 = 4;

/// What an end knows when it makes or takes an offer.
#[derive(Clone, Copy)]
pub struct OfferTerms {
    /// The peer's user.
    pub user: u32,
    /// See `Introduction::creator_end`.
    pub end: u32,
    /// This end only assumes which socket is its peer. The other must then know.
    pub is_assumed: bool,
    /// The meeting is to have the memfd.
    pub keeps_file: bool,
}

impl OfferTerms {
    /// For a peer that has proven to be the other end.
    /// `user` only keeps the bells of different peers apart.
    pub fn proven(user: u32, keeps_file: bool) -> Self {
        Self { user, end: 0, is_assumed: false, keeps_file }
    }
}

/// What both ends have after a rendezvous.
pub struct Meeting {
    pub segment: Arc<Segment>,
    /// Without it, the lane has no bells.
    pub peer: Option<Arc<PeerProcess>>,
    /// The segment's memfd, if the rendezvous was told to keep it.
    pub file: Option<PrivateFd>,
}

/// A segment that the peer has yet to attach, and its memfd if the meeting is to have that.
pub struct LaneOffer(Arc<PeerProcess>, Option<PrivateFd>);

impl LaneOffer {
    pub(crate) fn make(channel: Channel, text: &[u8], terms: OfferTerms) -> Result<Self, Failure> {
        let (segment, file) = Segment::create()?;
        segment.introduction().creator_end.store(terms.end | if terms.is_assumed { IS_ASSUMED } else { 0 }, Relaxed);
        let mut offer = Self::of(PeerProcess::propose(&Arc::new(segment), channel, terms.user)?);
        if terms.keeps_file {
            let file = offer.1.insert(PrivateFd::new(file)?);
            send_file(offer.0.channel(), text, file)?;
        } else {
            send_file(offer.0.channel(), text, file)?;
        }
        Ok(offer)
    }

    pub fn of(proposal: Arc<PeerProcess>) -> Self {
        OFFERS.fetch_add(1, Relaxed);
        Self(proposal, None)
    }

    pub(crate) fn segment(&self) -> &Segment {
        self.0.segment()
    }

    pub(crate) fn meeting(mut self) -> Meeting {
        Meeting { segment: self.0.segment().clone(), peer: self.0.chosen(), file: self.1.take() }
    }
}

impl Drop for LaneOffer {
    fn drop(&mut self) {
        OFFERS.fetch_sub(1, Relaxed);
    }
}

/// It takes the socket out of `channel` if the two processes have not met before.
pub fn accept_offer(file: OwnedFd, channel: &mut Option<Channel>, terms: OfferTerms) -> sys::Result<Meeting> {
    let segment = Arc::new(Segment::open(&file)?);
    let creator_end = segment.introduction().creator_end.load(Relaxed);
    // The caller is another holder of our own socket, which knows nothing of us.
    if terms.end != 0 && creator_end & !IS_ASSUMED == terms.end {
        return Err(Errno::CANCELED);
    }
    if terms.is_assumed && creator_end & IS_ASSUMED != 0 {
        segment.withdraw();
        return Err(Errno::NOKEY);
    }
    let file = terms.keeps_file.then(|| PrivateFd::new(file)).transpose()?;
    let peer = PeerProcess::choose(&segment, channel, terms.user)?;
    segment.attach().map(|()| Meeting { segment, peer: Some(peer), file })
}
