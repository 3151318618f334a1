//! How a thread that waits in poll or epoll hears of bytes in any of its lanes.
//!
//! A doorbell has one bell for each peer process, and a private epoll set with their timerfds. They must stay out of the
//! program's own set, whose other users would get events that are not theirs.

use crate::bell::BellAddress;
use crate::layout::Bell;
use crate::peer::{PeerProcess, may_open_descriptors};
use crate::segment::Segment;
use libc::{EPOLL_CTL_ADD, EPOLLIN};
use runtime::lock::{Guard, Lock};
use runtime::private::PrivateFd;
use runtime::process_mark::ProcessMark;
use rustix::event::epoll;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use sys::clock::{MILLISECOND, Ticks};
use sys::{Fd, Result, kernel};

/// The data of the events in a private set: those of a bell, and those of the program's set.
const RUNG: u64 = 0;
pub const INNER_SET: u64 = 1;
/// After a failure to make a bell, lanes go without for this long.
const RETRY_AFTER: u64 = 1000 * MILLISECOND;

/// The doorbells that no `poll` is using. A thread borrows one for each sleep, and so leaves nothing behind when it ends.
static IDLE: Lock<Vec<Doorbell>> = Lock::new(Vec::new());

/// Held across a fork.
pub fn freeze() -> Guard<'static, Vec<Doorbell>> {
    IDLE.lock()
}

/// Lets go of the memory of peers that have gone.
fn forget_idle_bells() {
    IDLE.lock().iter_mut().for_each(Doorbell::forget_lost_peers);
}

#[derive(Clone)]
struct PeerBell {
    /// The lanes keep the peer and its descriptors alive.
    peer: Weak<PeerProcess>,
    segment: Arc<Segment>,
    slot: usize,
}

impl PeerBell {
    #[inline(always)]
    fn shared(&self) -> &Bell {
        self.segment.bell(self.segment.side(), self.slot)
    }
}

/// The bells of a doorbell, which a thread can spin on without the lock of the doorbell's owner.
#[derive(Clone, Default)]
pub struct Bells(Option<Arc<[PeerBell]>>);

impl Bells {
    #[inline(always)]
    fn iter(&self) -> std::slice::Iter<'_, PeerBell> {
        self.0.as_deref().unwrap_or_default().iter()
    }

    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.iter().any(|bell| bell.shared().has_news())
    }
}

/// It holds nothing until a lane first needs it.
#[derive(Default)]
pub struct Doorbell {
    /// Zero before the first bell.
    id: u64,
    owner: Option<ProcessMark>,
    bells: Bells,
    /// The peers keep it open.
    set: Weak<PrivateFd>,
    failed_at: Option<Ticks>,
}

impl Doorbell {
    pub fn borrow() -> Self {
        let mut doorbell = IDLE.lock().pop().unwrap_or_default();
        doorbell.take_news(drop);
        doorbell
    }

    pub fn give_back(self) {
        if self.has_bells() {
            self.wake_up();
            IDLE.lock().push(self);
        }
    }

    /// Where `peer` is to post news of the lane that the caller knows by `key`. `inner` is an epoll set whose events must
    /// end a sleep too. It must be the same for all calls.
    #[inline]
    pub fn address_for(&mut self, peer: &Arc<PeerProcess>, key: u32, inner: Option<Fd>) -> Option<BellAddress> {
        let known = (self.id != 0).then(|| peer.slot_of(self.id)).flatten();
        known.or_else(|| self.try_add_bell(peer, inner)).map(|slot| BellAddress::new(slot, key))
    }

    #[cold]
    fn try_add_bell(&mut self, peer: &Arc<PeerProcess>, inner: Option<Fd>) -> Option<usize> {
        if self.failed_at.is_some_and(|when| Ticks::now().since(when) < RETRY_AFTER) {
            return None;
        }
        self.add_bell(peer, inner).inspect_err(|_| self.failed_at = Some(Ticks::now())).ok()
    }

    fn add_bell(&mut self, peer: &Arc<PeerProcess>, inner: Option<Fd>) -> Result<usize> {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        may_open_descriptors()?;
        self.leave_to_parent();
        if self.id == 0 {
            (self.owner, self.id) = (Some(ProcessMark::current()?), LAST_ID.fetch_add(1, Relaxed) + 1);
        }
        let set = self.set.upgrade().map_or_else(|| new_set(inner), Ok)?;
        let slot = peer.add_bell(self.id, &set, RUNG, forget_idle_bells)?;
        let bell = PeerBell { peer: Arc::downgrade(peer), segment: peer.segment().clone(), slot };
        // The slot's last user may have left news. And other threads may be asleep in the set already.
        bell.shared().take_news(drop);
        bell.shared().fall_asleep();
        self.forget_lost_peers();
        (self.set, self.bells) =
            (Arc::downgrade(&set), Bells(Some(self.bells.iter().cloned().chain([bell]).collect())));
        Ok(slot)
    }

    fn forget_lost_peers(&mut self) {
        let is_alive = |bell: &&PeerBell| bell.peer.strong_count() != 0;
        if !self.bells.iter().all(|bell| is_alive(&bell)) {
            let rest: Arc<[_]> = self.bells.iter().filter(is_alive).cloned().collect();
            self.bells = Bells((!rest.is_empty()).then_some(rest));
        }
    }

    /// A forked child must not take the news that its parent waits for.
    #[inline(always)]
    fn leave_to_parent(&mut self) {
        if self.owner.is_some_and(|owner| !owner.is_current()) {
            *self = Self::default();
        }
    }

    #[inline(always)]
    pub fn has_bells(&self) -> bool {
        self.bells.0.is_some()
    }

    #[inline(always)]
    pub fn bells(&self) -> &Bells {
        &self.bells
    }

    /// Passes on the places that have news. See [`crate::PLACES`].
    #[inline(always)]
    pub fn take_news(&mut self, mut take: impl FnMut(u32)) {
        self.leave_to_parent();
        for bell in self.bells.iter().map(PeerBell::shared).filter(|bell| bell.has_news()) {
            bell.take_news(&mut take);
        }
    }

    /// Asks the peers to wake us. Returns false if there is news already.
    pub fn fall_asleep(&mut self) -> bool {
        self.leave_to_parent();
        let is_quiet = self.bells.iter().filter(|bell| !bell.shared().fall_asleep()).count() == 0;
        self.forget_lost_peers();
        is_quiet
    }

    /// Called when no thread sleeps any more.
    pub fn wake_up(&self) {
        if self.owner.is_some_and(ProcessMark::is_current) {
            self.bells.iter().for_each(|bell| bell.shared().wake_up());
        }
    }

    /// The epoll set to sleep in. `None` if no bell can ring.
    pub fn set(&self) -> Option<Arc<PrivateFd>> {
        self.set.upgrade()
    }
}

fn new_set(inner: Option<Fd>) -> Result<Arc<PrivateFd>> {
    let set = PrivateFd::new(epoll::create(epoll::CreateFlags::CLOEXEC)?)?;
    inner
        .map(|inner| kernel::epoll_control(Fd(set.raw()), EPOLL_CTL_ADD, inner, EPOLLIN as u32, INNER_SET))
        .transpose()?;
    Ok(Arc::new(set))
}

impl Drop for Doorbell {
    fn drop(&mut self) {
        for bell in self.bells.iter() {
            bell.peer.upgrade().filter(|peer| peer.is_ours()).inspect(|peer| peer.remove_bell(bell.slot));
        }
    }
}
