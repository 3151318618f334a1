//! `select`, in terms of `poll`.

use super::followed::concerns_us;
use super::poll;
use super::terms::{Answer, Terms};
use crate::calls::Original;
use libc::{POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, POLLRDBAND, POLLWRBAND, pollfd};
use runtime::critical;
use smallvec::SmallVec;
use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use sys::{Errno, Fd, Result, kernel};

pub const WORD_BITS: usize = u64::BITS as usize;

/// Indexed by set: read, write, exception. `ASKS` has the `poll` events to ask for, and `TAKES` the `revents` that mark
/// a descriptor as ready. Linux counts one that is closed during the wait as ready for everything.
const ASKS: [i16; 3] = [POLLIN | POLLRDBAND, POLLOUT | POLLWRBAND, POLLPRI];
const TAKES: [i16; 3] = [ASKS[0] | POLLHUP | POLLERR | POLLNVAL, ASKS[1] | POLLERR | POLLNVAL, ASKS[2] | POLLNVAL];

/// The read, write and exception sets, which a program may point at the same memory.
pub struct FdSets<'a> {
    pub count: usize,
    /// Empty for a set that was not given.
    pub words: [&'a [Cell<u64>]; 3],
}

/// How many bits the kernel would look at. Programs pass `getdtablesize()` with an ordinary
/// `fd_set`, and rely on it to stop at the size of its descriptor table.
pub fn bits_in_use(count: usize) -> usize {
    static TABLE_SIZE: AtomicUsize = AtomicUsize::new(libc::FD_SETSIZE);
    // The kernel doubles its table when it grows, so only powers of two need to be tried.
    let mut size = TABLE_SIZE.load(Relaxed);
    while size < count && kernel::is_within_table(size) {
        size *= 2;
        TABLE_SIZE.fetch_max(size, Relaxed);
    }
    count.min(size)
}

impl FdSets<'_> {
    fn word(&self, set: usize, index: usize) -> u64 {
        self.words[set].get(index).map_or(0, Cell::get)
    }

    fn entries(&self) -> impl Iterator<Item = pollfd> {
        let each_word = (0..self.count.div_ceil(WORD_BITS)).flat_map(|index| {
            let words = [0, 1, 2].map(|set| self.word(set, index));
            let mut left = words[0] | words[1] | words[2];
            std::iter::from_fn(move || {
                let bit = (left != 0).then(|| left.trailing_zeros())?;
                left &= left - 1;
                let events = (0..3).filter(|&set| words[set] >> bit & 1 != 0).fold(0, |events, set| events | ASKS[set]);
                Some(pollfd { fd: (index * WORD_BITS) as i32 + bit as i32, events, revents: 0 })
            })
        });
        each_word.take_while(|entry| (entry.fd as usize) < self.count)
    }

    pub fn numbers(&self) -> impl Iterator<Item = Fd> {
        self.entries().map(|entry| Fd(entry.fd))
    }

    pub fn concern_us(&self) -> bool {
        self.numbers().any(concerns_us)
    }

    fn store(&self, fds: &[pollfd]) -> usize {
        let mut count = 0;
        for (set, words) in self.words.iter().enumerate() {
            words.iter().for_each(|word| word.set(0));
            for fd in fds.iter().filter(|entry| satisfies(entry, set)).map(|entry| entry.fd as usize) {
                words[fd / WORD_BITS].update(|word| word | 1 << (fd % WORD_BITS));
                count += 1;
            }
        }
        count
    }
}

fn satisfies(entry: &pollfd, set: usize) -> bool {
    entry.events & ASKS[set] != 0 && entry.revents & TAKES[set] != 0
}

/// Waits like `select`. Runs inside a critical section.
pub fn wait(sets: &FdSets, terms: &mut Terms, original: Original) -> Result<Answer> {
    critical::guarded(sets.entries().collect::<SmallVec<[pollfd; 32]>>(), |fds| {
        let mut original = Some(original);
        terms.demand_open_numbers();
        loop {
            let ready = match poll::wait(Cell::from_mut(&mut fds[..]).as_slice_of_cells(), terms, original.take())? {
                Answer::Ours(ready) => ready,
                answer => return Ok(answer),
            };
            if terms.must_check_numbers() && fds.iter().any(|entry| entry.revents & POLLNVAL != 0) {
                return Err(Errno::BADF);
            }
            if ready == 0 || fds.iter().any(|entry| (0..3).any(|set| satisfies(entry, set))) {
                return Ok(Answer::Ours(sets.store(fds)));
            }
            // `poll` has reported a hang-up that no set asks for. `select` keeps waiting, so that descriptor is left out.
            fds.iter_mut().filter(|entry| entry.revents != 0).for_each(|entry| entry.fd = -1);
        }
    })
}
