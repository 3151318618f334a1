//! The memory that the two ends share. Any change here needs a new `VERSION`.
//!
//! It holds no pointers, all-zero bytes are its initial state, and the peer may write anything to any of it at any
//! time. A *position* counts the bytes that have entered a ring, modulo 2^32. A word that has a position keeps it in
//! its high half, and flags in its low half.

use crossbeam_utils::CachePadded;
use runtime::sync::{AtomicU32, AtomicU64};

pub const VERSION: u8 = 5;

/// The size of each direction's ring. It must divide 2^32.
pub const RING_BYTES: u32 = if cfg!(loom) { 4 } else { 512 * 1024 };
/// An idle ring keeps this much of its memory.
pub const KEPT_BYTES: u32 = if cfg!(loom) { 2 } else { 16 * 1024 };

/// The flags of `WriterLine::tail`. The writer adds bytes by a compare-and-swap that expects exactly `WRITABLE`, so
/// whoever changes a flag stops it at once. That swap also tells it of the requests in `WAKE`, and clears them.
pub mod tail {
    /// The reader is sure to check the ring, and to ask for a wake-up, before it sleeps.
    pub const OPEN: u64 = 1;
    /// The writer reports each of its kernel writes in `status`. Without this, bytes may appear in the kernel socket
    /// unannounced.
    pub const WRITER_ATTACHED: u64 = 2;
    /// The reader reports its kernel reads in `kernel_bytes`.
    pub const READER_ATTACHED: u64 = 4;
    /// The writer's service thread will recall bytes that stay unread.
    pub const WATCHED: u64 = 8;
    /// A recall has begun, whose bytes the count in `status` does not include yet.
    pub const RECALLING: u64 = 16;
    /// The writer's end has returned to TCP, and will never use the lane again.
    pub const DETACHED: u64 = 32;
    /// The reader's socket is shut down, and would answer recalled bytes with a reset. So they stay in the ring.
    pub const KEPT: u64 = 64;

    /// The ring's pages are being freed.
    pub const RELEASING: u64 = 128;
    /// A reader waits on these flags as a futex.
    pub const NAPPING: u64 = 256;
    /// Comes with `DETACHED`: another program may go on with the writer's socket, and offer a new lane.
    pub const SUCCEEDED: u64 = 512;
    /// Unless they are zero, these bits are the `BellAddress` of a reader that waits in poll or epoll.
    pub const BELL: u64 = 0xf_ffff << BELL_SHIFT;
    pub const BELL_SHIFT: u32 = 12;

    pub const WAKE: u64 = NAPPING | BELL;
    pub const ATTACHED: u64 = WRITER_ATTACHED | READER_ATTACHED;
    pub const WRITABLE: u64 = OPEN | ATTACHED | WATCHED;
}

/// In `ReaderLine::head`: the bytes from the head to the tail belong to a recall, and come through the kernel.
pub const RECALLED: u64 = 1;
/// In `RecallLine::sent`: no `send` of the recall is under way, so the position is exact.
pub const EXACT: u64 = 1;
/// Beside `EXACT`: the writer knows of no other write that has got in ahead of the recalled bytes.
pub const IN_ORDER: u64 = 2;

#[inline(always)]
pub fn position_of(word: u64) -> u32 {
    (word >> 32) as u32
}

#[inline(always)]
pub fn word_at(position: u32) -> u64 {
    u64::from(position) << 32
}

/// What a waiting reader watches.
#[repr(C)]
#[cfg_attr(loom, derive(Default))]
pub struct WriterLine {
    /// The position after the last byte, and the flags of [`tail`].
    pub tail: AtomicU64,
    /// How many bytes the writer has sent through the kernel socket, shifted left past the flags that `lane.rs`
    /// defines.
    pub status: AtomicU64,
    /// A position that lies at the start of the ring's memory. It changes only while the ring is empty.
    pub origin: AtomicU32,
    /// The processor on which the writer last ran.
    pub cpu: AtomicU32,
    /// Not zero if the writer shares bells with the reader.
    pub can_ring: AtomicU32,
}

/// How far the reader has got. The writer reads it only when it needs to, as when it runs out of room.
#[repr(C)]
#[cfg_attr(loom, derive(Default))]
pub struct ReaderLine {
    /// The position of the first unread byte, and `RECALLED`.
    pub head: AtomicU64,
    /// How many bytes the reader has read from the kernel socket.
    pub kernel_bytes: AtomicU64,
    /// A futex. While the writer waits on it, one more than the count of unread bytes at which it wants to be woken.
    pub room_wanted: AtomicU32,
}

/// What any holder of the writer's socket needs to make or to finish a recall.
#[repr(C)]
#[cfg_attr(loom, derive(Default))]
pub struct RecallLine {
    /// How many bytes of the kernel's stream come before the ring's unread ones.
    pub kernel_offset: AtomicU64,
    /// The position up to which recalled bytes are in the kernel, `EXACT` and `IN_ORDER`.
    pub sent: AtomicU64,
    /// Not zero if the reader asks for a recall. The writer's service thread waits on it as a futex.
    pub request: std::sync::atomic::AtomicU32,
    /// Not zero while the writer's socket has a `TCP_NODELAY` that its program has not asked for.
    pub is_nodelay_forced: AtomicU32,
    /// Not zero if the ring may have pages beyond its first `KEPT_BYTES`.
    pub is_spread: std::sync::atomic::AtomicU32,
    /// Roughly when the writer last sent, in milliseconds of `CLOCK_MONOTONIC`. Zero before that.
    pub sent_at: std::sync::atomic::AtomicU64,
    /// Not zero once the reader has put bytes of the kernel's back into the ring. It has the position at which its room
    /// for them ends.
    pub put_back_limit: std::sync::atomic::AtomicU64,
}

/// One direction of a connection.
#[repr(C)]
#[cfg_attr(loom, derive(Default))]
pub struct RingHeader {
    pub writer: CachePadded<WriterLine>,
    pub reader: CachePadded<ReaderLine>,
    pub recall: CachePadded<RecallLine>,
}

/// What the two ends tell each other during the rendezvous.
#[repr(C)]
#[derive(Default)]
pub struct Introduction {
    /// Whether the segment is offered, attached by the peer, or withdrawn by its creator. Both change it by
    /// compare-and-swap, so only one of the last two happens.
    pub attachment: AtomicU32,
    /// For each side: not zero once it has closed the descriptors that belong to this segment's bells.
    pub has_left: [AtomicU32; 2],
    /// Which end of the connection the creator holds: 1 for that with the lower address, and 2 for the other, or 0 in a
    /// folder. 4 is added if it only assumes which socket is its peer.
    pub creator_end: AtomicU32,
    /// A random number that stands for the creator's process.
    pub creator: AtomicU64,
    /// A random number that stands for this segment's bells.
    pub offered_bells: AtomicU64,
    /// The bells that the peer has chosen for the lane: these, or those of an earlier segment of the same two processes.
    pub chosen_bells: AtomicU64,
}

#[repr(C)]
#[cfg_attr(loom, derive(Default))]
pub struct SegmentHeader {
    pub introduction: CachePadded<Introduction>,
    /// The direction from the segment's creator, and the one towards it.
    pub directions: [RingHeader; 2],
}

/// How many waiters of one process another can wake.
pub const BELLS: usize = 32;
pub const GROUPS: usize = if cfg!(loom) { 1 } else { 63 };
pub const WORDS_PER_GROUP: usize = if cfg!(loom) { 1 } else { 4 };
/// In `Bell::summary`: the waiter needs a system call to wake it.
pub const ASLEEP: u64 = 1 << 63;

/// How one process tells a waiter in another which lanes have news.
#[repr(C, align(128))]
#[cfg_attr(loom, derive(Default))]
pub struct Bell {
    /// A bit for each group of `news` that may have any set, and `ASLEEP`.
    pub summary: AtomicU64,
    pub news: [[AtomicU64; WORDS_PER_GROUP]; GROUPS],
}

pub const HEADER_BYTES: usize = 4096;
/// The bells of both sides follow the rings. Only one segment of each pair of processes touches those pages.
pub const BELLS_OFFSET: usize = HEADER_BYTES + 2 * RING_BYTES as usize;
pub const SEGMENT_BYTES: usize = BELLS_OFFSET + 2 * BELLS * size_of::<Bell>();

#[cfg(not(loom))]
const _: () = assert!(size_of::<SegmentHeader>() == 7 * 128 && size_of::<Bell>() == 2048);
