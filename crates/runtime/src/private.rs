//! Descriptors of the library itself.
//!
//! Programs expect the lowest free number, and close or `dup2` over descriptors that they never
//! opened. Ours therefore sit at high numbers, close on exec, are spared by the closing hooks, and
//! move when the program wants their number.
#![allow(unsafe_code)]

use crate::lock::{Guard, Lock};
use crate::slots::Slots;
use crate::{critical, sole};
use libc::pollfd;
use rustix::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use rustix::process::{Resource, getrlimit};
use smallvec::SmallVec;
use std::ops::{Range, RangeInclusive};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicI32, AtomicUsize};
use sys::{Errno, Fd, Result, kernel, process};

/// Where our numbers start, by the number up to which the program has come. They stay below `FD_SETSIZE` for as long as
/// they can: a higher one grows the kernel's descriptor table, which a new program inherits. See `bits_for_select`.
const FLOORS: [(RawFd, u64); 3] = [(704, 768), (896, 960), (1024, 1920)];
const HIGH_FLOOR: u64 = 4096;
const HEADROOM: usize = 16;

/// For each of our descriptor numbers, a pointer to the variable in which its owner keeps it. Moving a descriptor
/// updates that variable.
static OWNERS: Slots<AtomicI32> = Slots::new();
static CHANGES: Lock<()> = Lock::new(());

/// Keeps our descriptors from being added, moved or removed. The fork handlers hold it.
pub fn lock() -> Guard<'static, ()> {
    CHANGES.lock()
}

#[inline]
pub fn is_private(fd: RawFd) -> bool {
    OWNERS.is_set(fd)
}

pub fn within(range: RangeInclusive<RawFd>) -> impl Iterator<Item = RawFd> {
    OWNERS.set_within(range)
}

fn limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(RawFd::MAX as u64)
}

/// Whether the process is close to `RLIMIT_NOFILE`. The library then opens no descriptor that it can do without, or
/// the program's own `open` or `accept` could fail. The kernel hands out the lowest free number, so it is enough to
/// probe the highest ones.
pub fn is_crowded() -> bool {
    let highest = (0..limit() as RawFd).rev().take(2 * HEADROOM);
    let mut probes: SmallVec<[_; 2 * HEADROOM]> = highest.map(|fd| pollfd { fd, events: 0, revents: 0 }).collect();
    let _ = kernel::poll_now(&mut probes);
    probes.iter().filter(|probe| probe.revents == libc::POLLNVAL).count() < HEADROOM
}

/// Copies `fd` to a number well above `used`, if the limit leaves room for that.
fn copy_above(fd: Fd, used: RawFd) -> Result<OwnedFd> {
    let limit = limit();
    let wanted =
        FLOORS.iter().find(|(below, _)| used < *below).map_or(HIGH_FLOOR.max(2 * used as u64), |floor| floor.1);
    copy_from(fd, wanted.min(limit - limit / 4) as RawFd)
}

/// The size to which our numbers have grown the kernel's table, and a size that the program's own would have given it.
static TABLE_FOR_US: AtomicUsize = AtomicUsize::new(0);
static TABLE_FOR_PROGRAM: AtomicUsize = AtomicUsize::new(libc::FD_SETSIZE);

fn copy_from(fd: Fd, lowest: RawFd) -> Result<OwnedFd> {
    let copy = rustix::io::fcntl_dupfd_cloexec(fd, lowest)?;
    TABLE_FOR_US.fetch_max((copy.as_raw_fd() as usize + 1).next_power_of_two(), AcqRel);
    Ok(copy)
}

/// The first argument for a `select` of the program's.
///
/// Programs pass `getdtablesize()` with an ordinary `fd_set`, and rely on the kernel to stop at the size of its table. If
/// our numbers have grown that, we must stop the kernel at the size that it would have had.
#[inline]
pub fn bits_for_select(count: RawFd) -> RawFd {
    let size = TABLE_FOR_PROGRAM.load(Acquire);
    if count <= size as RawFd || TABLE_FOR_US.load(Acquire) <= size { count } else { bits_without_ours(count) }
}

#[cold]
fn bits_without_ours(count: RawFd) -> RawFd {
    if critical::is_open() {
        return count;
    }
    let _changes = lock();
    let (known, grown) = (TABLE_FOR_PROGRAM.load(Acquire), TABLE_FOR_US.load(Acquire));
    let highest_among = |numbers: Range<usize>| {
        let numbers = numbers.map(|fd| fd as RawFd).filter(|&fd| !is_private(fd));
        let mut probes: Vec<_> = numbers.map(|fd| pollfd { fd, events: 0, revents: 0 }).collect();
        let _ = kernel::poll_now(&mut probes);
        probes.iter().rfind(|probe| probe.revents != libc::POLLNVAL).map(|probe| probe.fd as usize)
    };
    // Most programs pass one more than their highest number.
    let highest = highest_among(count as usize - 1..count as usize)
        .or_else(|| kernel::is_within_table(grown).then_some(grown))
        .or_else(|| highest_among(known..grown.min(count as usize)));
    let size = highest.map_or(known, |highest| (highest + 1).next_power_of_two());
    TABLE_FOR_PROGRAM.fetch_max(size, AcqRel);
    if size >= grown { count } else { count.min(size as RawFd) }
}

/// Duplicates `fd` for a caller that closes the copy at once. It takes no lock. It prefers a high number, so that
/// another thread's `open` still gets the lowest free one.
pub fn brief_copy(fd: Fd) -> Result<OwnedFd> {
    let highest = OWNERS.set_within(0..=RawFd::MAX).next_back().ok_or(Errno::NOENT);
    let beside_ours = highest.and_then(|highest| copy_from(fd, highest));
    beside_ours.or_else(|_| copy_above(fd, 0)).or_else(|_| rustix::io::fcntl_dupfd_cloexec(fd, 3))
}

/// Moves the descriptor whose number is in `owner` to a high number, and stores that in `owner`. Returns the old
/// descriptor, still open.
fn relocate(owner: &AtomicI32) -> Result<OwnedFd> {
    let old = owner.load(Acquire);
    let new = copy_above(Fd(old), old)?;
    let slot = OWNERS.find_or_add(new.as_raw_fd()).ok_or(Errno::NOMEM)?;
    slot.store(ptr::from_ref(owner).cast_mut(), Release);
    owner.store(new.into_raw_fd(), Release);
    forget(old);
    // SAFETY: the owner of `old` now reads the new number.
    Ok(unsafe { OwnedFd::from_raw_fd(old) })
}

fn forget(fd: RawFd) {
    if let Some(slot) = OWNERS.find(fd) {
        slot.swap(ptr::null_mut(), AcqRel);
    }
}

/// If `fd` is one of ours, moves that descriptor to another number, because the program wants this one. The old
/// descriptor is returned open, for the caller to close or replace: another thread may be in a call on it.
pub fn vacate(fd: RawFd) -> Result<Option<OwnedFd>> {
    let _changes = lock();
    // SAFETY: an owner's variable stays alive while it is recorded, and the lock keeps it recorded.
    match OWNERS.find(fd).and_then(|slot| unsafe { slot.load(Acquire).as_ref() }) {
        Some(owner) => relocate(owner).map(Some),
        None => Ok(None),
    }
}

/// The program has just got `fd`. Its next call should get the numbers that it expects, so ours move out of the way. With
/// several threads the program cannot expect a number, and one of them might be using ours.
#[inline]
pub fn make_way(fd: RawFd) {
    #[cold]
    fn step_aside(numbers: [RawFd; 2]) {
        if !critical::is_open() && process::owns_memory() {
            critical::section(|| numbers.into_iter().filter(|_| sole::is_sole()).for_each(|fd| drop(vacate(fd))));
        }
    }
    let next = [fd.saturating_add(1), fd.saturating_add(2)];
    if next.into_iter().any(is_private) {
        step_aside(next);
    }
}

/// Leaves all our descriptors to the program. It takes no lock.
pub fn abandon() {
    OWNERS.abandon();
}

/// A descriptor that we own.
pub struct PrivateFd(Box<AtomicI32>);

impl PrivateFd {
    pub fn new(fd: OwnedFd) -> Result<Self> {
        let private = Self(Box::new(AtomicI32::new(fd.into_raw_fd())));
        let moved = {
            let _changes = lock();
            relocate(&private.0)
        };
        moved.map(|_| private)
    }

    /// The current number. Do not keep it: it may change.
    pub fn raw(&self) -> RawFd {
        self.0.load(Acquire)
    }
}

impl AsFd for PrivateFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the number is open for as long as `self` lives.
        unsafe { BorrowedFd::borrow_raw(self.raw()) }
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        let changes = lock();
        forget(self.raw());
        // Closing a socket can block on `SO_LINGER`, so it happens without the lock.
        drop(changes);
        // SAFETY: we own the descriptor, and nothing borrows it any more.
        unsafe { rustix::io::close(self.raw()) };
    }
}

/// A descriptor that a C library owns and keeps in a field of one of its structures. Drop this
/// just before the library closes the descriptor.
pub struct PrivateField(&'static AtomicI32);

impl PrivateField {
    /// # Safety
    /// `field` must hold an open descriptor, be the only place where its owner keeps the number,
    /// and outlive the result.
    pub unsafe fn adopt(field: *mut libc::c_int) -> Result<Self> {
        // SAFETY: the caller vouches for the field.
        let owner = unsafe { AtomicI32::from_ptr(field) };
        let _changes = lock();
        relocate(owner).map(|_| Self(owner))
    }

    /// The current number. Do not keep it: it may change.
    pub fn raw(&self) -> RawFd {
        self.0.load(Acquire)
    }

    /// Takes the descriptor away from its owner, and leaves a number that is never open in the field.
    pub fn take(self) -> RawFd {
        let field = self.0;
        drop(self);
        field.swap(RawFd::MAX, AcqRel)
    }
}

impl Drop for PrivateField {
    fn drop(&mut self) {
        let _changes = lock();
        forget(self.raw());
    }
}
