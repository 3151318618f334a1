//! The sealed memory file behind one connection's lane.
#![allow(unsafe_code)]

use super::layout::{
    BELLS, BELLS_OFFSET, Bell, HEADER_BYTES, Introduction, KEPT_BYTES, RING_BYTES, SEGMENT_BYTES, SegmentHeader,
};
use super::ring::Ring;
use once_cell::race::OnceBool;
use rustix::fd::{AsFd, OwnedFd};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::time::Duration;
use sys::memory::{Mapping, Span};
use sys::{Errno, Result, clock, kernel};

/// Each segment is a mapping, of which a process may have 65,530 by default. Further connections stay on TCP.
const MOST_SEGMENTS: usize = 24 * 1024;
/// They also take at most this part of `RLIMIT_AS`, which is the program's to spend.
const SHARE_OF_ADDRESS_SPACE: usize = 32;
static SEGMENTS: AtomicUsize = AtomicUsize::new(0);

pub fn has_segments() -> bool {
    SEGMENTS.load(Relaxed) != 0
}

/// These seals fix the file's size. The peer could otherwise truncate it, and our next access would raise `SIGBUS`.
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

const OFFERED: u32 = 0;
const ATTACHED: u32 = 1;
const WITHDRAWN: u32 = 2;

pub struct Segment {
    mapping: Mapping,
    /// The index of the direction that this end writes: 0 for the segment's creator, 1 for its peer.
    side: usize,
    /// Loom's atomics cannot live in mapped memory.
    #[cfg(loom)]
    header: std::sync::Arc<SegmentHeader>,
    #[cfg(loom)]
    pub(super) futexes: std::sync::Arc<crate::model::Futexes>,
}

/// Whether `vm.overcommit_memory` is 2. The first touch of a page then raises `SIGBUS` if the kernel has no memory
/// to commit, so `create` allocates all pages up front.
fn is_memory_accounted() -> bool {
    static ACCOUNTED: OnceBool = OnceBool::new();
    ACCOUNTED
        .get_or_init(|| kernel::read_file("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode.starts_with(b"2")))
}

impl Segment {
    fn map(file: impl AsFd, side: usize) -> Result<Self> {
        let fitting = getrlimit(Resource::As)
            .current
            .map_or(usize::MAX, |it| it as usize / SHARE_OF_ADDRESS_SPACE / SEGMENT_BYTES);
        if SEGMENTS.load(Relaxed) >= MOST_SEGMENTS.min(fitting) {
            return Err(Errno::NOBUFS);
        }
        let mapping = Mapping::of_file(file, SEGMENT_BYTES)?;
        SEGMENTS.fetch_add(1, Relaxed);
        Ok(Self {
            mapping,
            side,
            #[cfg(loom)]
            header: Default::default(),
            #[cfg(loom)]
            futexes: Default::default(),
        })
    }

    /// Makes a segment, and the file through which the peer attaches.
    pub fn create() -> Result<(Self, OwnedFd)> {
        // Growing a file past this limit raises SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < SEGMENT_BYTES as u64) {
            return Err(Errno::FBIG);
        }
        let file = fs::memfd_create(c"rsrs", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, SEGMENT_BYTES as u64)?;
        if is_memory_accounted() {
            fs::fallocate(&file, FallocateFlags::empty(), 0, SEGMENT_BYTES as u64)?;
        }
        fs::fcntl_add_seals(&file, SEALS)?;
        Ok((Self::map(&file, 0)?, file))
    }

    /// Maps a file from the peer.
    pub fn open(file: impl AsFd) -> Result<Self> {
        Self::open_as(file, 1)
    }

    /// Maps a file for a holder of the end that has this `side`.
    pub(super) fn open_as(file: impl AsFd, side: usize) -> Result<Self> {
        // Read now, since the service thread needs the answer and must open no file.
        is_memory_accounted();
        let is_sound = fs::fcntl_get_seals(&file)?.contains(SEALS)
            && fs::fstat(&file)?.st_size == SEGMENT_BYTES as i64
            // Refuse hugetlbfs: when huge pages run out, an access raises `SIGBUS`.
            && fs::fstatfs(&file)?.f_type == libc::TMPFS_MAGIC;
        if !is_sound {
            return Err(Errno::PROTO);
        }
        Self::map(file, side)
    }

    /// Tells the creator that we have taken its offer. Fails with `ECANCELED` if it has withdrawn that.
    pub fn attach(&self) -> Result<()> {
        let attachment = &self.introduction().attachment;
        attachment.compare_exchange(OFFERED, ATTACHED, AcqRel, Acquire).map(drop).map_err(|_| Errno::CANCELED)
    }

    pub(super) fn introduction(&self) -> &Introduction {
        &self.header().introduction
    }

    pub(super) fn side(&self) -> usize {
        self.side & 1
    }

    /// A bell of a waiter on that `side`.
    #[inline(always)]
    pub(super) fn bell(&self, side: usize, slot: usize) -> &Bell {
        let offset = BELLS_OFFSET + ((side & 1) * BELLS + slot % BELLS) * size_of::<Bell>();
        // SAFETY: the bells lie inside the mapping and are aligned. Any bytes are a valid `Bell`, which has only atomics.
        unsafe { &*self.mapping.span().as_ptr().add(offset).cast() }
    }

    /// Wakes all who wait on a futex of this segment.
    pub(super) fn wake(&self, word: *const u32) {
        #[cfg(loom)]
        self.futexes.wake(word);
        #[cfg(not(loom))]
        // SAFETY: the kernel uses the address only as a key.
        let _ = unsafe { kernel::raw(libc::SYS_futex, [word.addr(), libc::FUTEX_WAKE as _, i32::MAX as _, 0, 0]) };
    }

    /// Frees the outbound ring's pages behind the first few.
    pub(super) fn release_pages(&self) {
        let rest = self.outbound().bytes.split_at(KEPT_BYTES as usize).1;
        if cfg!(loom) {
            rest.zero();
        } else if !is_memory_accounted() {
            let _ = self.mapping.release(rest);
        }
    }

    /// Called at least every few milliseconds while this end sends.
    pub fn note_sending(&self) {
        self.outbound().shared.recall.sent_at.store(clock::monotonic().as_millis() as u64, Relaxed);
    }

    /// How long ago this end has last sent, and the peer.
    pub fn silences(&self) -> [Option<Duration>; 2] {
        [self.outbound(), self.inbound()].map(|ring| {
            let sent_at = Some(ring.shared.recall.sent_at.load(Relaxed)).filter(|&time| time != 0)?;
            clock::monotonic().checked_sub(Duration::from_millis(sent_at))
        })
    }

    pub fn is_attached(&self) -> bool {
        self.introduction().attachment.load(Acquire) == ATTACHED
    }

    pub fn is_withdrawn(&self) -> bool {
        self.introduction().attachment.load(Acquire) == WITHDRAWN
    }

    /// Takes the offer back, and returns true, unless the peer has already attached.
    pub fn withdraw(&self) -> bool {
        self.introduction().attachment.compare_exchange(OFFERED, WITHDRAWN, AcqRel, Acquire) != Err(ATTACHED)
    }

    #[inline(always)]
    fn header(&self) -> &SegmentHeader {
        #[cfg(loom)]
        return &self.header;
        #[cfg(not(loom))]
        // SAFETY: the mapping is aligned and large enough, and any bytes are a valid `SegmentHeader`,
        // all of whose fields allow for concurrent change.
        unsafe {
            &*self.mapping.span().as_ptr().cast()
        }
    }

    #[inline(always)]
    fn ring(&self, direction: usize) -> Ring<'_> {
        let start = self.mapping.span().as_ptr().wrapping_add(HEADER_BYTES + (direction & 1) * RING_BYTES as usize);
        // SAFETY: the two rings follow the header inside the mapping.
        let bytes = unsafe { Span::from_raw(start, RING_BYTES as usize) };
        Ring { shared: &self.header().directions[direction & 1], bytes }
    }

    #[inline(always)]
    pub(super) fn outbound(&self) -> Ring<'_> {
        self.ring(self.side)
    }

    #[inline(always)]
    pub(super) fn inbound(&self) -> Ring<'_> {
        self.ring(self.side ^ 1)
    }

    /// Both ends of one segment.
    #[cfg(any(test, feature = "sim"))]
    pub fn pair() -> Result<(Self, Self)> {
        let (creator, peer) = Self::offered_pair()?;
        peer.attach()?;
        Ok((creator, peer))
    }

    /// The same before the peer has attached.
    #[cfg(any(test, feature = "sim"))]
    pub(super) fn offered_pair() -> Result<(Self, Self)> {
        let (creator, file) = Self::create()?;
        #[cfg_attr(not(loom), expect(unused_mut))]
        let mut peer = Self::open(file)?;
        #[cfg(loom)]
        {
            peer.header.clone_from(&creator.header);
            peer.futexes.clone_from(&creator.futexes);
        }
        Ok((creator, peer))
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        SEGMENTS.fetch_sub(1, Relaxed);
    }
}
