//! A ring's submission queue, and the requests in it.
#![allow(unsafe_code)]

use crate::common::urings::Uring;
use crate::mux::epoll::Interest;
use libc::epoll_event;
use linux_raw_sys::io_uring::IORING_SETUP_SQE128;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use sys::Fd;
use sys::buffer::is_plausible;

/// `struct io_uring` of liburing 2. Its layout is fixed, because the header's inline functions use it. Other threads may
/// be changing any of it.
#[repr(C)]
pub struct LiburingRing {
    head: AtomicUsize,
    _tail_to_array: [AtomicUsize; 6],
    requests: AtomicUsize,
    _flushed: AtomicU32,
    /// The position after the last request that the program has filled in.
    filled: AtomicU32,
    _size: AtomicUsize,
    start: AtomicUsize,
    _mask: AtomicU32,
    entries: AtomicU32,
    _padding_and_completions: [AtomicUsize; 12],
    flags: AtomicU32,
    fd: AtomicU32,
    features: AtomicU32,
}

const _: () = assert!(std::mem::offset_of!(LiburingRing, flags) == 192);

impl LiburingRing {
    pub fn fd(&self) -> Fd {
        Fd(self.fd.load(Relaxed) as i32)
    }

    pub(super) fn flags(&self) -> u32 {
        self.flags.load(Relaxed)
    }

    pub(super) fn features(&self) -> u32 {
        self.features.load(Relaxed)
    }

    pub(super) fn entries(&self) -> u32 {
        self.entries.load(Relaxed)
    }

    pub(super) fn offset_of_head(&self) -> usize {
        self.head.load(Relaxed).wrapping_sub(self.start.load(Relaxed))
    }

    /// # Safety
    /// The ring must be set up, and stay so while the result is in use.
    pub unsafe fn queue(&self) -> SubmissionQueue<'_> {
        SubmissionQueue {
            // SAFETY: the same contract as this function's.
            head: unsafe { &*(self.head.load(Relaxed) as *const AtomicU32) },
            tail: &self.filled,
            // liburing puts each request at the place of its position.
            array: None,
            requests: self.requests.load(Relaxed) as *const u8,
            entries: self.entries(),
            request_size: request_size(self.flags()),
        }
    }
}

pub(super) fn request_size(flags: u32) -> usize {
    if flags & IORING_SETUP_SQE128 != 0 { 128 } else { 64 }
}

#[derive(Clone, Copy)]
pub struct SubmissionQueue<'a> {
    head: &'a AtomicU32,
    tail: &'a AtomicU32,
    array: Option<&'a [AtomicU32]>,
    requests: *const u8,
    entries: u32,
    request_size: usize,
}

impl<'a> SubmissionQueue<'a> {
    /// `None` unless we have mapped the ring's requests.
    pub(super) fn of(uring: &'a Uring) -> Option<Self> {
        let mapping = uring.mapping.as_ref()?;
        let words = mapping.queue.words();
        Some(Self {
            head: words.get(mapping.head)?,
            tail: words.get(mapping.tail)?,
            array: mapping.array.and_then(|start| words.get(start..)),
            requests: mapping.requests.as_ref()?.span().as_ptr(),
            entries: uring.entries,
            request_size: request_size(uring.flags),
        })
    }

    /// The position of the first request that the kernel has not taken.
    pub(super) fn head(self) -> u32 {
        self.head.load(Acquire)
    }

    pub(super) fn tail(self) -> u32 {
        self.tail.load(Acquire)
    }

    /// `None` if the array has an index that the kernel would drop.
    pub(super) fn request_at(self, position: u32) -> Option<Sqe<'a>> {
        let place = position & self.entries.wrapping_sub(1);
        let index = self.array.map_or(Some(place), |array| Some(array.get(place as usize)?.load(Relaxed)))?;
        let start = self.requests.wrapping_add(index as usize * self.request_size);
        (index < self.entries).then_some(Sqe(start.cast(), PhantomData))
    }
}

/// The first word of a request.
#[derive(Clone, Copy)]
pub struct SqeHeader {
    pub opcode: u8,
    /// `IOSQE_*`.
    pub flags: u8,
    pub priority: u16,
    pub fd: Fd,
}

impl SqeHeader {
    fn to_word(self) -> u64 {
        const { assert!(cfg!(target_endian = "little")) };
        u64::from(self.opcode)
            | u64::from(self.flags) << 8
            | u64::from(self.priority) << 16
            | u64::from(self.fd.0 as u32) << 32
    }
}

/// A `struct io_uring_sqe` in the queue. The accessors have the names of its fields.
#[derive(Clone, Copy)]
pub struct Sqe<'a>(*const [AtomicU64; 8], PhantomData<&'a ()>);

impl Sqe<'_> {
    fn word(&self, index: usize) -> &AtomicU64 {
        // SAFETY: `request_at` has made the pointer, to an aligned request inside a queue that outlives us.
        unsafe { &(*self.0)[index] }
    }

    pub fn header(self) -> SqeHeader {
        let word = self.word(0).load(Relaxed);
        SqeHeader {
            opcode: word as u8,
            flags: (word >> 8) as u8,
            priority: (word >> 16) as u16,
            fd: Fd((word >> 32) as i32),
        }
    }

    /// Does nothing if the program has put another request here meanwhile.
    pub fn replace_header(self, old: SqeHeader, new: SqeHeader) {
        let _ = self.word(0).compare_exchange(old.to_word(), new.to_word(), Relaxed, Relaxed);
    }

    pub fn off(self) -> u64 {
        self.word(1).load(Relaxed)
    }

    pub fn len(self) -> u32 {
        self.word(3).load(Relaxed) as u32
    }

    pub fn splice_flags(self) -> u32 {
        (self.word(3).load(Relaxed) >> 32) as u32
    }

    pub fn splice_fd_in(self) -> Fd {
        Fd((self.word(5).load(Relaxed) >> 32) as i32)
    }

    /// Whether the operation's own flags, `buf_index`, `personality` and `splice_fd_in` are all zero.
    pub fn has_no_extras(self) -> bool {
        self.word(3).load(Relaxed) >> 32 == 0 && self.word(5).load(Relaxed) == 0
    }

    /// The event of an `IORING_OP_EPOLL_CTL`.
    pub fn event(self) -> Option<Interest> {
        let event = self.word(2).load(Relaxed) as *const epoll_event;
        // SAFETY: the program asks the kernel to read it.
        let epoll_event { events, u64: data } = is_plausible(event).then(|| unsafe { event.read_unaligned() })?;
        Some(Interest { events, data })
    }

    /// The descriptors that an `IORING_OP_SENDMSG` passes on.
    pub fn passed(self) -> Vec<Fd> {
        let mut fds = Vec::new();
        // SAFETY: the program asks the kernel to read the message.
        unsafe { sys::rights::for_each_descriptor(self.word(2).load(Relaxed) as *const _, |fd| fds.push(fd)) };
        fds
    }

    /// The descriptors of an `IORING_OP_FILES_UPDATE`.
    pub fn files(self) -> impl Iterator<Item = Fd> {
        let files = self.word(2).load(Relaxed) as *const i32;
        let count = if is_plausible(files) { self.len() as usize } else { 0 };
        // SAFETY: the program asks the kernel to read them.
        (0..count).map(move |index| Fd(unsafe { files.add(index).read_unaligned() }))
    }
}
