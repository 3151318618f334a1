//! The memory of the process's records. It starts as private memory, and a System V segment then takes its place at
//! the same address, so records never move.
#![allow(unsafe_code)]

use super::record::Record;
use once_cell::race::OnceBox;
use runtime::lock::{Guard, Lock};
use runtime::log::debug;
use runtime::published;
use runtime::settings::{given_variables, settings};
use shared::reason::Reason;
use shared::statistics::{self as layout, Block, FIRST_RECORD, Header, MAGIC, SEGMENT_BYTES, VERSION};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use sys::memory::Mapping;
use sys::{process, sysv};

pub struct FreeRecords {
    chunks: usize,
    last_chunk: &'static [Block],
    /// The number of the first record in the last chunk that was never used.
    fresh: usize,
    returned: Vec<Record>,
}

static FREE: Lock<FreeRecords> = Lock::new(FreeRecords { chunks: 0, last_chunk: &[], fresh: 0, returned: Vec::new() });
static CHUNKS: [OnceBox<Mapping>; SEGMENT_BYTES.len()] = [const { OnceBox::new() }; _];
/// How many chunks this process has tried to replace by segments.
static OFFERED: AtomicUsize = AtomicUsize::new(0);
/// Set once a seccomp filter may forbid the System V calls.
static IS_RETIRED: AtomicBool = AtomicBool::new(false);

fn chunks() -> impl Iterator<Item = &'static Mapping> {
    CHUNKS.iter().map_while(OnceBox::get)
}

fn header(chunk: &Mapping) -> &Header {
    // SAFETY: the pages are aligned and large enough, and any bits are valid atomics.
    unsafe { &*chunk.span().as_ptr().cast() }
}

fn blocks(chunk: &Mapping) -> &[Block] {
    let span = chunk.span();
    // SAFETY: the pages are aligned, the count is of whole blocks within them, and any bits are valid atomics.
    unsafe { std::slice::from_raw_parts(span.as_ptr().cast(), span.len() / size_of::<Block>()) }
}

/// Shares the chunk, and keeps what its header has gathered so far: the first call's bytes, and a parent's switch.
fn share_with_header(chunk: &Mapping) -> sys::Result<()> {
    // SAFETY: the header's size and alignment are multiples of a word's, and any bits are valid atomics.
    let words: &[AtomicU64] =
        unsafe { std::slice::from_raw_parts(chunk.span().as_ptr().cast(), size_of::<Header>() / 8) };
    let kept: Vec<_> = words.iter().map(|word| (word, word.load(Relaxed))).filter(|(_, value)| *value != 0).collect();
    let outcome = sysv::replace_by_segment(chunk);
    kept.into_iter().for_each(|(word, value)| word.store(value, Relaxed));
    outcome
}

impl FreeRecords {
    #[cold]
    fn grow(&mut self) -> Option<()> {
        let memory = Mapping::private(*SEGMENT_BYTES.get(self.chunks)?).ok()?;
        let chunk = CHUNKS.get(self.chunks)?.get_or_init(|| Box::new(memory));
        if self.chunks == 0 {
            published::set_header(header(chunk));
        }
        (self.last_chunk, self.chunks, self.fresh) = (blocks(chunk), self.chunks + 1, FIRST_RECORD);
        Some(())
    }

    fn take_fresh(&mut self) -> Option<Record> {
        if layout::record(self.last_chunk, self.fresh).is_none() {
            self.grow()?;
        }
        let (summary, detail) = layout::record(self.last_chunk, self.fresh)?;
        self.fresh += 1;
        Some(Record::new(summary, detail))
    }

    #[inline]
    fn share(&self) {
        if OFFERED.load(Relaxed) != self.chunks {
            self.share_new_chunks();
        }
    }

    #[cold]
    fn share_new_chunks(&self) {
        if IS_RETIRED.load(Relaxed) || !process::owns_memory() {
            return;
        }
        for chunk in chunks().skip(OFFERED.swap(self.chunks, Relaxed)) {
            match share_with_header(chunk) {
                Ok(()) => {
                    header(chunk)
                        .settings
                        .iter()
                        .zip(given_variables().bytes())
                        .for_each(|(to, byte)| to.store(byte, Relaxed));
                    header(chunk).version.store(VERSION, Relaxed);
                    header(chunk).magic.store(MAGIC, Release);
                }
                Err(error) => debug!("cannot publish statistics: {error}"),
            }
        }
    }
}

/// A blank record. It is an unpublished one if statistics are off or memory is short.
pub fn take_record() -> Record {
    if !settings().stats {
        return Record::unpublished();
    }
    let mut free = FREE.lock();
    let record = free.returned.pop().or_else(|| free.take_fresh());
    free.share();
    record.unwrap_or_else(Record::unpublished)
}

pub fn give_back(record: Record) {
    if !record.is_unpublished() {
        record.blank();
        FREE.lock().returned.push(record);
    }
}

/// A forked child gets its segments when it first uses a socket or waits for one, so one that only execs pays nothing.
#[inline(always)]
pub fn share_after_fork() {
    #[cold]
    fn share() {
        if settings().stats {
            FREE.lock().share();
        }
    }
    if OFFERED.load(Relaxed) == 0 {
        share();
    }
}

/// Tells the tool why sockets have no record.
pub fn publish_general_reason(reason: Reason) {
    give_back(take_record());
    chunks().for_each(|chunk| header(chunk).general_reason.store(reason.number(), Relaxed));
}

/// Makes no system call from now on, and tells the tool why later sockets have no record.
pub fn retire(reason: Reason) {
    let _free = FREE.lock();
    IS_RETIRED.store(true, Relaxed);
    chunks().for_each(|chunk| header(chunk).general_reason.store(reason.number(), Relaxed));
}

/// Held across a fork.
pub fn freeze() -> Guard<'static, FreeRecords> {
    FREE.lock()
}

/// Gives a forked child private memory, before it can write to its parent's records. It takes no lock. Under a
/// seccomp filter the system call is risked only if the child `has_sockets`.
pub fn reset_in_child(has_sockets: bool) {
    if has_sockets || !IS_RETIRED.load(Relaxed) {
        let is_switched_off = published::is_switched_off();
        chunks().take(OFFERED.swap(0, Relaxed)).for_each(sysv::replace_by_private_memory);
        if is_switched_off {
            published::switch().store(1, Relaxed);
        }
    }
}
