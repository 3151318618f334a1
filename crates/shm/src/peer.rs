//! What this process shares with another, however many lanes the two have: a Unix socket, and bells.
//!
//! The socket is the one on which the two first met, and the bells lie in that first lane's segment. Each bell has a
//! timerfd, which its waiter makes, sends over the socket, watches edge-triggered and never reads. No timer runs: the writer
//! sets the count of expirations, which wakes the waiter and never blocks. A hostile peer could make a write to an eventfd
//! block for ever.

use crate::bell::BellAddress;
use crate::channel::Channel;
use crate::layout::BELLS;
use crate::passing::{send_file, take_bell};
use crate::segment::Segment;
use once_cell::sync::OnceCell;
use runtime::lock::{Guard, Lock};
use runtime::private::{self, PrivateFd};
use runtime::process_mark::ProcessMark;
use rustix::net::{self, Shutdown};
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::time::{TimerfdClockId, TimerfdFlags, timerfd_create};
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use sys::{Errno, Fd, Result, kernel, process};

/// How a rendezvous finds a peer again. The numbers are random, and known only to processes that have met.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PeerKey {
    /// We have made the first offer, with bells of this name.
    OfferedBells(u64),
    /// The process of this name has.
    Creator(u64),
}

/// Its lock comes after a socket's, and covers each peer's `own` too.
pub struct Peers {
    /// By the peer's user, who cannot then pose as another's process.
    known: BTreeMap<(u32, PeerKey), Weak<PeerProcess>>,
    own_name: Option<(ProcessMark, u64)>,
}

static PEERS: Lock<Peers> = Lock::new(Peers { known: BTreeMap::new(), own_name: None });
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// Held across a fork.
pub fn freeze() -> Guard<'static, Peers> {
    PEERS.lock()
}

/// Whether any descriptor is open for the sake of a peer. It takes no lock.
pub fn has_peers() -> bool {
    COUNT.load(Relaxed) != 0
}

fn random_name() -> Result<u64> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::NONBLOCK).map(|_| u64::from_ne_bytes(bytes))
}

/// One of our bells. The timerfd stays with the slot when its waiter goes, since the peer has a copy.
struct OwnBell {
    timerfd: PrivateFd,
    /// The private epoll set that has the timerfd.
    set: Option<Arc<PrivateFd>>,
    on_loss: fn(),
}

impl OwnBell {
    fn leave_set(&mut self) {
        if let Some(set) = self.set.take() {
            let _ = kernel::epoll_control(Fd(set.raw()), libc::EPOLL_CTL_DEL, Fd(self.timerfd.raw()), 0, 0);
        }
    }
}

pub struct PeerProcess {
    key: (u32, PeerKey),
    bells_name: u64,
    segment: Arc<Segment>,
    /// A forked child must leave the bells and the socket to its parent.
    owner: ProcessMark,
    /// For each of our bells, the id of the doorbell that uses it, or zero.
    users: [AtomicU64; BELLS],
    own: Lock<Vec<OwnBell>>,
    theirs: [OnceCell<PrivateFd>; BELLS],
    channel: Channel,
    /// The peer has sent something else than a bell. Each look at that message may cost a helper process.
    has_sent_junk: AtomicBool,
}

/// The rendezvous.
impl PeerProcess {
    fn register(key: (u32, PeerKey), bells_name: u64, segment: &Arc<Segment>, channel: Channel) -> Result<Arc<Self>> {
        let peer = Arc::new(Self {
            key,
            bells_name,
            segment: segment.clone(),
            owner: ProcessMark::current()?,
            users: Default::default(),
            own: Lock::new(Vec::new()),
            theirs: Default::default(),
            channel,
            has_sent_junk: false.into(),
        });
        COUNT.fetch_add(1, Relaxed);
        PEERS.lock().known.insert(key, Arc::downgrade(&peer));
        Ok(peer)
    }

    fn find(key: (u32, PeerKey)) -> Option<Arc<Self>> {
        let found = PEERS.lock().known.get(&key)?.upgrade();
        found.filter(|peer| peer.is_ours())
    }

    /// For a segment that we are about to offer on `channel`, to a process of `user`.
    pub(crate) fn propose(segment: &Arc<Segment>, channel: Channel, user: u32) -> Result<Arc<Self>> {
        let (bells_name, introduction) = (random_name()?, segment.introduction());
        let mut peers = PEERS.lock();
        let own_name = match peers.own_name.filter(|(mark, _)| mark.is_current()) {
            Some((_, name)) => name,
            None => peers.own_name.insert((ProcessMark::current()?, random_name()?)).1,
        };
        drop(peers);
        introduction.creator.store(own_name, Relaxed);
        introduction.offered_bells.store(bells_name, Release);
        Self::register((user, PeerKey::OfferedBells(bells_name)), bells_name, segment, channel)
    }

    /// For a segment that has been offered to us. It takes the socket out of `channel` if the two have not met before.
    pub(crate) fn choose(segment: &Arc<Segment>, channel: &mut Option<Channel>, user: u32) -> Result<Arc<Self>> {
        let introduction = segment.introduction();
        let key = (user, PeerKey::Creator(introduction.creator.load(Acquire)));
        let peer = match Self::find(key).filter(|peer| !peer.has_left()) {
            Some(peer) => peer,
            None => {
                let channel = channel.take().ok_or(Errno::PIPE)?;
                Self::register(key, introduction.offered_bells.load(Acquire), segment, channel)?
            }
        };
        introduction.chosen_bells.store(peer.bells_name, Release);
        Ok(peer)
    }

    /// What the peer has chosen in answer to this proposal. `None` if we have just closed our last lane with it.
    pub(crate) fn chosen(&self) -> Option<Arc<Self>> {
        Self::find((self.key.0, PeerKey::OfferedBells(self.segment.introduction().chosen_bells.load(Acquire))))
    }

    fn has_left(&self) -> bool {
        self.segment.introduction().has_left[self.segment.side() ^ 1].load(Acquire) != 0
    }

    pub(crate) fn segment(&self) -> &Arc<Segment> {
        &self.segment
    }

    pub(crate) fn channel(&self) -> &Channel {
        &self.channel
    }

    /// False in a forked child.
    #[inline]
    pub fn is_ours(&self) -> bool {
        self.owner.is_current()
    }

    /// Both ends' records of each other.
    #[cfg(any(test, feature = "sim"))]
    pub fn pair(segments: &[Arc<Segment>; 2]) -> Result<[Arc<Self>; 2]> {
        use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
        let (near, far) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::NONBLOCK, None)?;
        // Each pair has a user of its own. It would otherwise find the records of another test, which may just be ending.
        static USERS: AtomicUsize = AtomicUsize::new(0);
        let user = USERS.fetch_add(1, Relaxed) as u32;
        let proposal = Self::propose(&segments[0], Channel::new(PrivateFd::new(near)?), user)?;
        let choice = Self::choose(&segments[1], &mut Some(Channel::new(PrivateFd::new(far)?)), user)?;
        Ok([proposal.chosen().ok_or(Errno::NOENT)?, choice])
    }
}

/// The writer's side.
impl PeerProcess {
    /// Tells the peer's waiter of news without waking it.
    pub fn post(&self, address: BellAddress) {
        self.segment.bell(self.segment.side() ^ 1, address.slot).post(address.place);
    }

    /// Tells the peer's waiter of news, and returns whether it had to be woken. If this fails, the caller must wake it
    /// through TCP.
    pub fn ring(&self, address: BellAddress) -> Result<bool> {
        // First, or a failure would leave the other lanes' writers believing that the waiter is awake.
        let timerfd = self.theirs[address.slot].get().map_or_else(|| self.fetch_bell(address.slot), Ok)?;
        let bell = self.segment.bell(self.segment.side() ^ 1, address.slot);
        let must_wake = bell.post(address.place) && bell.claim_wake_up();
        if must_wake {
            kernel::expire_timerfd(Fd(timerfd.raw()))?;
        }
        Ok(must_wake)
    }

    fn take_bell(&self) -> Result<(usize, rustix::fd::OwnedFd)> {
        if self.has_sent_junk.load(Relaxed) {
            return Err(Errno::PROTO);
        }
        take_bell(&self.channel).inspect_err(|&error| self.has_sent_junk.store(error == Errno::PROTO, Relaxed))
    }

    #[cold]
    fn fetch_bell(&self, wanted: usize) -> Result<&PrivateFd> {
        let _peers = PEERS.lock();
        may_open_descriptors()?;
        for _ in 0..=BELLS {
            if let Some(timerfd) = self.theirs[wanted].get() {
                return Ok(timerfd);
            }
            let (slot, timerfd) = self.take_bell()?;
            self.theirs.get(slot).ok_or(Errno::PROTO)?.set(PrivateFd::new(timerfd)?).map_err(|_| Errno::PROTO)?;
        }
        Err(Errno::PROTO)
    }
}

/// The descriptors that a vfork child made would not exist in its parent, whose memory this is.
pub(crate) fn may_open_descriptors() -> Result<()> {
    if process::owns_memory() && !private::is_crowded() { Ok(()) } else { Err(Errno::MFILE) }
}

/// The waiter's side.
impl PeerProcess {
    /// The slot of the bell that the doorbell `user` has for this peer.
    #[inline]
    pub(crate) fn slot_of(&self, user: u64) -> Option<usize> {
        self.users.iter().position(|known| known.load(Relaxed) == user)
    }

    /// Gives the doorbell `user` a bell, whose timerfd it hears in `set`. `on_loss` runs when the peer has gone.
    pub(crate) fn add_bell(&self, user: u64, set: &Arc<PrivateFd>, data: u64, on_loss: fn()) -> Result<usize> {
        let (_peers, mut own) = (PEERS.lock(), self.own.lock());
        let slot = self.slot_of(0).ok_or(Errno::NOBUFS)?;
        if slot == own.len() {
            let timerfd = PrivateFd::new(timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?)?;
            send_file(&self.channel, &[slot as u8], &timerfd)?;
            own.push(OwnBell { timerfd, set: None, on_loss });
        }
        let (bell, events) = (own.get_mut(slot).ok_or(Errno::NOBUFS)?, (libc::EPOLLIN | libc::EPOLLET) as u32);
        kernel::epoll_control(Fd(set.raw()), libc::EPOLL_CTL_ADD, Fd(bell.timerfd.raw()), events, data)?;
        bell.set = Some(set.clone());
        self.users[slot].store(user, Relaxed);
        Ok(slot)
    }

    pub(crate) fn remove_bell(&self, slot: usize) {
        let (_peers, mut own) = (PEERS.lock(), self.own.lock());
        self.segment.bell(self.segment.side(), slot).wake_up();
        own.get_mut(slot).into_iter().for_each(OwnBell::leave_set);
        self.users[slot].store(0, Relaxed);
    }
}

impl Drop for PeerProcess {
    fn drop(&mut self) {
        let mut peers = PEERS.lock();
        // A newer record may have taken the key.
        if peers.known.get(&self.key).is_some_and(|known| known.strong_count() == 0) {
            peers.known.remove(&self.key);
        }
        drop(peers);
        COUNT.fetch_sub(1, Relaxed);
        self.own.get_mut().first().inspect(|bell| (bell.on_loss)());
        if !self.is_ours() {
            return self.channel.leave_to_parent();
        }
        self.segment.introduction().has_left[self.segment.side()].store(1, Release);
        // The peer's copy would keep each timerfd in its set.
        self.own.get_mut().iter_mut().for_each(OwnBell::leave_set);
        // Bells that are left in the queue would make the close start a holder.
        let _ = net::shutdown(&self.channel, Shutdown::Read);
        let _ = net::sockopt::socket_error(&self.channel);
        (0..BELLS).map_while(|_| self.take_bell().ok()).for_each(drop);
    }
}
