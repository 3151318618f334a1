//! One registration of a socket of ours.

use crate::Socket;
use crate::readiness::{INPUT, Kernel, OUTPUT, Outlook, Spinning};
use runtime::private::PrivateFd;
use runtime::settings::given_spin;
use runtime::table::Handle;
use std::ops::{Deref, DerefMut};
use sys::Fd;
use sys::clock::{MILLISECOND, Ticks};

const IDLE_AFTER: u64 = 8 * MILLISECOND;
/// With many busy connections one turn through them all takes longer than that, but few looks.
const IDLE_LOOKS: u8 = 32;

/// Packed, like the kernel's, since every socket in a set has two.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C, packed(4))]
pub struct Interest {
    pub events: u32,
    pub data: u64,
}

impl Interest {
    #[inline]
    pub fn has(self, flags: libc::c_int) -> bool {
        self.events & flags as u32 != 0
    }
}

/// The state of a one-shot registration. Others are always armed.
#[derive(Clone, Copy, PartialEq)]
pub enum Trigger {
    Armed,
    SpentInKernel,
    /// The kernel does not know, and must not report it again.
    SpentByUs,
}

pub struct Entry {
    pub socket: Handle<Socket>,
    pub fd: Fd,
    /// What the program has asked for. `None` after a removal that the kernel has yet to hear of.
    pub wanted: Option<Interest>,
    pub in_kernel: Option<Interest>,
    pub trigger: Trigger,
    /// The kernel's registration needs re-arming even if its flags are right.
    pub must_modify: bool,
    /// The kernel socket must not be registered: it is a placeholder, or about to be exchanged.
    pub is_replaced: bool,
    /// It was replaced at a fork, so the other process may have registered it again.
    pub is_doubtful: bool,
    pub is_suspended: bool,
    /// What the socket has been told. A postponed change never withdraws it.
    pub has_asked_for_input: bool,
    /// The last change was postponed, and left it level-triggered.
    pub changes_plainly: bool,
    pub is_dirty: bool,
    pub is_active: bool,
    /// The current survey must take a full look.
    pub is_stale: bool,
    /// Reached through `Deref`, and made by the first write, so that a cold socket goes without.
    watch: Option<Box<Watch>>,
}

/// What an entry has once the overlay has looked at it.
pub struct Watch {
    pub outlook: Outlook,
    last_busy: Ticks,
    pub has_had_traffic: bool,
    empty_looks: u8,
    /// The number of the last batch of events that included the entry.
    pub batch: u32,
    /// For edge triggering: the socket's counters at the last report.
    reported_edges: Option<[u64; 2]>,
    /// The keys under which the entry is in the index: the program's data, and our token.
    pub keys: [Option<u64>; 2],
    /// The file that a relay has taken the place of, while it stays registered for another process.
    pub original: Option<PrivateFd>,
}

impl Watch {
    const NEW: Self = Self {
        outlook: Outlook::KERNEL_ONLY,
        last_busy: Ticks::ZERO,
        has_had_traffic: false,
        empty_looks: 0,
        batch: 0,
        reported_edges: None,
        keys: [None; 2],
        original: None,
    };

    #[cold]
    fn boxed() -> Box<Self> {
        Box::new(Self::NEW)
    }
}

impl Deref for Entry {
    type Target = Watch;

    #[inline(always)]
    fn deref(&self) -> &Watch {
        self.watch.as_deref().unwrap_or(&Watch::NEW)
    }
}

impl DerefMut for Entry {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Watch {
        self.watch.get_or_insert_with(Watch::boxed)
    }
}

impl Entry {
    pub fn new(socket: Handle<Socket>, fd: Fd) -> Self {
        Self {
            socket,
            fd,
            wanted: None,
            in_kernel: None,
            trigger: Trigger::Armed,
            must_modify: false,
            is_replaced: false,
            is_doubtful: false,
            is_suspended: false,
            has_asked_for_input: false,
            changes_plainly: false,
            is_dirty: false,
            is_active: false,
            is_stale: false,
            watch: None,
        }
    }

    /// Like the kernel's, a change re-arms the trigger and forgets the edges.
    pub fn want(&mut self, wanted: Option<Interest>) {
        (self.wanted, self.trigger) = (wanted, Trigger::Armed);
        self.watch.iter_mut().for_each(|watch| watch.reported_edges = None);
    }

    pub fn interest(&self) -> u32 {
        self.wanted.map_or(0, |wanted| wanted.events)
    }

    /// Whether nothing has arrived for so long that the kernel should watch the socket alone.
    #[inline]
    pub fn is_idle(&mut self, now: Ticks) -> bool {
        let watch = &mut **self;
        if std::mem::take(&mut watch.has_had_traffic) {
            (watch.last_busy, watch.empty_looks) = (now, 0);
        }
        watch.empty_looks = watch.empty_looks.saturating_add(1);
        // A spin that the user has set must find the lane still open at its end. Ticks may run fast.
        let spin = || given_spin().map_or(0, |spin| 3 * spin.as_nanos() as u64);
        let silence = now.since(watch.last_busy);
        silence >= IDLE_AFTER && watch.empty_looks >= IDLE_LOOKS && silence >= IDLE_AFTER + spin()
    }

    /// Whether the last outlook still stands, as far as can be told without the socket's lock.
    /// Whatever else could change it activates the entry, or reaches the kernel.
    #[inline(always)]
    pub fn is_unchanged(&self) -> bool {
        self.outlook.kernel == Kernel::Quiet
            && matches!(self.outlook.spinning, Spinning::OnLane { expectation, .. } if !self.socket.has_changed(expectation))
    }

    /// Makes the next survey take a full look.
    #[inline(always)]
    pub fn note_stirred(&mut self) {
        let watch = &mut **self;
        (watch.has_had_traffic, watch.outlook.spinning) = (true, Spinning::Useless);
    }

    /// Records that the batch now has the entry's events.
    #[inline]
    pub fn note_reported(&mut self, batch: u32) {
        let watch = &mut **self;
        (watch.batch, watch.has_had_traffic, watch.reported_edges) = (batch, true, Some(watch.outlook.edges));
    }

    /// Whether the last outlook has something to report.
    #[inline]
    pub fn fires(&self) -> bool {
        let events = self.outlook.events;
        let Some(wanted) = self.wanted.filter(|_| events != 0 && self.trigger == Trigger::Armed) else { return false };
        let moved = |edge: usize| self.reported_edges.is_none_or(|reported| reported[edge] != self.outlook.edges[edge]);
        // Beside a lane, output edges are the kernel's business.
        !wanted.has(libc::EPOLLET)
            || (events & !OUTPUT != 0 && moved(0))
            || (events & OUTPUT != 0 && self.is_replaced && moved(1))
    }

    /// Whether the entry must stay active even though its next event would reach the kernel.
    pub fn holds_events(&self) -> bool {
        self.fires() || (self.outlook.events & INPUT != 0 && !self.is_replaced)
    }

    /// Whether the kernel would judge a change as the program expects.
    pub fn is_in_step(&self) -> bool {
        self.wanted == self.in_kernel && !self.is_dirty && !self.is_replaced
    }
}
