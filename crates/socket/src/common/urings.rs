//! The io_urings of this process, and whether any has had submissions that no hook has seen.

use runtime::lock::{Guard, Lock};
use runtime::private::PrivateFd;
use runtime::table::{Handle, Table};
use std::any::Any;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32};
use sys::Fd;
use sys::memory::Mapping;

/// By descriptor.
static URINGS: Table<Uring> = Table::new();
/// Those that have a mapping, at consecutive places, because each send visits them all.
static WATCHED: Table<Uring> = Table::new();
/// Held for each insertion.
static CHANGES: Lock<()> = Lock::new(());

static STATE: AtomicU8 = AtomicU8::new(NONE_WATCHED);
const NONE_WATCHED: u8 = 0;
const WATCHING: u8 = 1;
const BYPASSED: u8 = 2;

/// Our own view of a ring's submission queue.
pub struct QueueMapping {
    /// The queue's head, tail and array of indexes.
    pub queue: Mapping,
    /// Offsets into `queue`, in words.
    pub head: usize,
    pub tail: usize,
    pub array: Option<usize>,
    /// `None` for a ring of liburing's, whose hooks get the program's view.
    pub requests: Option<Mapping>,
    /// One word for `Uring::seen`. It is shared after a fork, as the ring is.
    pub seen: Mapping,
}

/// Two private epoll sets, on which a request of the program's can be made to fail. Each is made on first need.
#[derive(Default)]
pub struct Decoys {
    pub has_target: Option<PrivateFd>,
    pub lacks_target: Option<PrivateFd>,
}

pub struct Uring {
    /// `IORING_SETUP_*`.
    pub flags: u32,
    pub entries: u32,
    /// `None` if the ring lies in the program's own memory.
    pub mapping: Option<QueueMapping>,
    seen_without_mapping: AtomicU32,
    /// Held while a hook reads requests. It comes before all other locks.
    decoys: Lock<Decoys>,
}

impl Uring {
    pub fn new(flags: u32, entries: u32, mapping: Option<QueueMapping>) -> Self {
        Self { flags, entries, mapping, seen_without_mapping: 0.into(), decoys: Lock::default() }
    }

    /// The position in the submission queue up to which a hook has read the requests.
    fn seen(&self) -> &AtomicU32 {
        self.mapping.as_ref().map_or(&self.seen_without_mapping, |mapping| &mapping.seen.words()[0])
    }

    pub fn lock(&self) -> Guard<'_, Decoys> {
        self.decoys.lock()
    }

    /// Takes up to `count` of the requests between `head` and `tail` that no hook has read yet, and returns their
    /// positions. The caller holds the lock.
    pub fn claim(&self, head: u32, tail: u32, count: u32) -> impl Iterator<Item = u32> + Clone + use<> {
        if self.is_bypassed() {
            STATE.store(BYPASSED, Relaxed);
        }
        let pending = tail.wrapping_sub(head).min(self.entries);
        let skipped = Some(self.seen().load(Relaxed).wrapping_sub(head)).filter(|&it| it <= pending).unwrap_or(0);
        let (first, count) = (head.wrapping_add(skipped), count.min(pending - skipped));
        self.seen().store(first.wrapping_add(count), Release);
        (0..count).map(move |index| first.wrapping_add(index))
    }

    /// Whether the kernel has taken requests that no hook has read.
    fn is_bypassed(&self) -> bool {
        let head = self.mapping.as_ref().and_then(|mapping| mapping.queue.words().get(mapping.head));
        // The head is read first, because a hook moves `seen` on before the kernel moves the head.
        head.is_some_and(|head| head.load(Acquire).wrapping_sub(self.seen().load(Acquire)) as i32 > 0)
    }
}

/// Returns false if there is no memory for the tables' entries.
pub fn insert(fd: Fd, uring: Uring) -> bool {
    forget(fd);
    let (_changes, uring) = (CHANGES.lock(), URINGS.create(uring));
    if uring.mapping.is_some() {
        let _ = STATE.compare_exchange(NONE_WATCHED, WATCHING, Relaxed, Relaxed);
        if !(0..RawFd::MAX).find(|&place| !WATCHED.contains(place)).is_some_and(|it| WATCHED.insert(it, uring.clone()))
        {
            return false;
        }
    }
    URINGS.insert(fd.0, uring)
}

pub fn get(fd: Fd) -> Option<Handle<Uring>> {
    URINGS.get(fd.0)
}

#[inline(always)]
pub fn contains(fd: Fd) -> bool {
    URINGS.contains(fd.0)
}

pub fn numbers(range: std::ops::RangeInclusive<RawFd>) -> impl Iterator<Item = RawFd> {
    URINGS.numbers(range)
}

/// Called when the ring's descriptor closes. Our mapping would keep the ring and its pending requests alive.
pub fn forget(fd: Fd) {
    let Some(uring) = URINGS.remove(fd.0) else { return };
    if uring.is_bypassed() {
        STATE.store(BYPASSED, Relaxed);
    }
    WATCHED.numbers(0..=RawFd::MAX).find(|&place| WATCHED.holds(place, &uring)).and_then(|it| WATCHED.remove(it));
}

pub fn forget_all() {
    numbers(0..=RawFd::MAX).for_each(|fd| forget(Fd(fd)));
}

/// See [`Table::abandon`].
pub fn abandon() {
    URINGS.abandon();
    WATCHED.abandon();
}

/// Whether the program has entered a ring past our hooks, as by an inline system call. Any socket may then have been
/// written, or may be written next, without our knowledge. Call it inside a critical section.
#[inline(always)]
pub fn has_unseen_submissions() -> bool {
    STATE.load(Relaxed) != NONE_WATCHED && check_heads()
}

#[inline(never)]
fn check_heads() -> bool {
    if WATCHED.numbers(0..=RawFd::MAX).filter_map(|place| WATCHED.get(place)).any(|uring| uring.is_bypassed()) {
        STATE.store(BYPASSED, Relaxed);
    }
    STATE.load(Relaxed) == BYPASSED
}

/// Takes all locks of this module for the length of a fork.
pub fn freeze() -> Box<dyn Any> {
    let changes = CHANGES.lock();
    let held: Vec<_> = URINGS.objects().iter().map(|uring| uring.hold(|uring| Some(&uring.decoys))).collect();
    Box::new((held, changes))
}
