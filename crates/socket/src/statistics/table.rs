//! The process's records. They never move, and are private memory until a segment takes its place.
#![allow(unsafe_code)]

use super::Entry;
use crate::SOCKETS;
use once_cell::race::OnceBox;
use runtime::lock::{Guard, Lock};
use runtime::log::debug;
use runtime::settings::settings;
use shared::reason::Reason;
use shared::statistics::{self as layout, Block, Detail, Header, MAGIC, SEGMENT_BYTES, Summary, VERSION};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use sys::memory::Mapping;
use sys::{process, sysv};

pub struct Leftover {
    chunks: usize,
    last: &'static [Block],
    /// The number of the first record there that was never used.
    fresh: usize,
    returned: Vec<Entry>,
}

static STOCK: Lock<Leftover> = Lock::new(Leftover { chunks: 0, last: &[], fresh: 0, returned: Vec::new() });
static CHUNKS: [OnceBox<Mapping>; SEGMENT_BYTES.len()] = [const { OnceBox::new() }; _];
/// How many chunks this process has tried to share.
static OFFERED: AtomicUsize = AtomicUsize::new(0);
/// A seccomp filter may forbid our calls.
static IS_RETIRED: AtomicBool = AtomicBool::new(false);

/// Takes the writes of sockets that have no record, which spares every write a test.
// SAFETY: all-zero bytes are valid atomics.
pub static NOWHERE: (Summary, Detail) = unsafe { std::mem::zeroed() };

fn chunks() -> impl Iterator<Item = &'static Mapping> {
    CHUNKS.iter().map_while(OnceBox::get)
}

fn header(chunk: &Mapping) -> &Header {
    // SAFETY: the pages are aligned and large enough, and any bits are valid atomics.
    unsafe { &*chunk.span().as_ptr().cast() }
}

fn blocks(chunk: &Mapping) -> &[Block] {
    let span = chunk.span();
    // SAFETY: as above.
    unsafe { std::slice::from_raw_parts(span.as_ptr().cast(), span.len() / size_of::<Block>()) }
}

impl Leftover {
    #[cold]
    fn grow(&mut self) -> Option<()> {
        let memory = Mapping::private(*SEGMENT_BYTES.get(self.chunks)?).ok()?;
        self.last = blocks(CHUNKS.get(self.chunks)?.get_or_init(|| Box::new(memory)));
        (self.chunks, self.fresh) = (self.chunks + 1, 1);
        Some(())
    }

    fn take_fresh(&mut self) -> Option<Entry> {
        if layout::record(self.last, self.fresh).is_none() {
            self.grow()?;
        }
        let (summary, detail) = layout::record(self.last, self.fresh)?;
        self.fresh += 1;
        Some(Entry { summary, detail })
    }

    #[inline]
    fn share(&self) {
        if OFFERED.load(Relaxed) != self.chunks {
            self.share_slowly();
        }
    }

    #[cold]
    fn share_slowly(&self) {
        if IS_RETIRED.load(Relaxed) || !process::owns_memory() {
            return;
        }
        for chunk in chunks().skip(OFFERED.swap(self.chunks, Relaxed)) {
            match sysv::replace_by_segment(chunk) {
                Ok(()) => {
                    header(chunk).version.store(VERSION, Relaxed);
                    header(chunk).magic.store(MAGIC, Release);
                }
                Err(error) => debug!("cannot publish statistics: {error}"),
            }
        }
    }
}

/// A blank record, if there is to be one.
pub fn take() -> Option<Entry> {
    let mut stock = settings().stats.then(|| STOCK.lock())?;
    let entry = stock.returned.pop().or_else(|| stock.take_fresh());
    stock.share();
    entry
}

/// The record must be blank again.
pub fn give_back(entry: Entry) {
    if !std::ptr::eq(entry.summary, &NOWHERE.0) {
        STOCK.lock().returned.push(entry);
    }
}

/// A forked child publishes from its first use of a socket, so one that only execs pays nothing.
#[inline]
pub fn share_after_fork() {
    if OFFERED.load(Relaxed) == 0 && settings().stats {
        STOCK.lock().share();
    }
}

/// Makes no system call from now on.
pub fn retire(reason: Reason) {
    let _stock = STOCK.lock();
    IS_RETIRED.store(true, Relaxed);
    chunks().for_each(|chunk| header(chunk).general_reason.store(reason.number(), Relaxed));
}

/// Held across a fork.
pub fn freeze() -> Guard<'static, Leftover> {
    STOCK.lock()
}

/// Comes before anything in the child can write to what are the parent's records. It takes no lock.
pub fn reset_in_child() {
    if !(IS_RETIRED.load(Relaxed) && SOCKETS.is_empty()) {
        chunks().take(OFFERED.swap(0, Relaxed)).for_each(sysv::replace_by_private_memory);
    }
}
