//! Starts to follow a new ring.

use super::queue::{self, LiburingRing};
use crate::common::urings::{self, QueueMapping, Uring};
use crate::{lifetime, process};
use linux_raw_sys::io_uring::*;
use runtime::{critical, reserve};
use shared::reason::Reason;
use sys::memory::Mapping;
use sys::{Errno, Fd, Result};

/// The flags with which the kernel takes requests only in `io_uring_enter`, and from a queue whose form we know.
const READABLE_FLAGS: u32 =
    (2 * IORING_SETUP_HYBRID_IOPOLL - 1) & !(IORING_SETUP_SQPOLL | IORING_SETUP_REGISTERED_FD_ONLY);

/// Follows a successful `io_uring_setup`, which has filled `parameters` in.
pub fn note_set_up(fd: Fd, parameters: &io_uring_params) {
    let &io_uring_params { flags, sq_entries: entries, sq_off: offsets, .. } = parameters;
    follow(fd, flags, entries, || {
        // We could not find the queue in the program's own memory.
        if flags & IORING_SETUP_NO_MMAP != 0 {
            return Err(Errno::INVAL);
        }
        let [head, tail, array] = [offsets.head, offsets.tail, offsets.array].map(|it| it as usize / size_of::<u32>());
        let array = (flags & IORING_SETUP_NO_SQARRAY == 0).then_some(array);
        let words = array.map_or(head.max(tail) + 1, |array| array + entries as usize);
        let queue = Mapping::of_file(fd, words * size_of::<u32>())?;
        let requests = Mapping::of_file_at(fd, IORING_OFF_SQES.into(), entries as usize * queue::request_size(flags))?;
        Ok(Some(QueueMapping {
            queue,
            head,
            tail,
            array,
            requests: Some(requests),
            seen: Mapping::shared(size_of::<u32>())?,
        }))
    });
}

/// The same for a ring that liburing has set up.
pub fn note_set_up_by_liburing(ring: &LiburingRing) {
    // Before Linux 5.11, liburing's waits submit requests too, and those are not hooked.
    if ring.features() & IORING_FEAT_EXT_ARG == 0 {
        return give_up();
    }
    follow(ring.fd(), ring.flags(), ring.entries(), || {
        if ring.flags() & IORING_SETUP_NO_MMAP != 0 {
            return Ok(None);
        }
        let head = ring.offset_of_head() / size_of::<u32>();
        let queue = Mapping::of_file(ring.fd(), (head + 1) * size_of::<u32>())?;
        Ok(Some(QueueMapping {
            queue,
            head,
            tail: head,
            array: None,
            requests: None,
            seen: Mapping::shared(size_of::<u32>())?,
        }))
    });
}

fn follow(fd: Fd, flags: u32, entries: u32, map: impl FnOnce() -> Result<Option<QueueMapping>>) {
    let insert = || {
        reserve::refill()
            .and_then(|()| map())
            .is_ok_and(|mapping| urings::insert(fd, Uring::new(flags, entries, mapping)))
    };
    let is_readable = flags & !READABLE_FLAGS == 0;
    if !(lifetime::has_given_up() || (is_readable && sys::process::owns_memory() && critical::section(insert))) {
        give_up();
    }
}

/// For a ring whose requests we cannot read.
pub fn give_up() {
    if !lifetime::has_given_up() {
        process::give_up(Reason::IoUring);
    }
}
