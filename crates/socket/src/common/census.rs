//! Finds out from `/proc` which sockets the programs that we have started, and their descendants, still hold.
//!
//! Such a process need not have the library, may have been killed, and may have left a daemon behind. But it cannot be
//! older than the moment at which we started the program. So a census reads the descriptors of all younger processes.

use runtime::lock::Lock;
use runtime::private;
use rustix::fd::{AsFd, OwnedFd};
use rustix::fs::{self, Mode, OFlags, RawDir};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CStr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use sys::{Errno, Fd, Result, clock, kernel};

/// A census gives up after this many processes and descriptors, which take it some tens of milliseconds.
const MOST_READS: u32 = 10_000;
/// How often it lists the processes before it gives up on a listing that has no new ones.
const MOST_LISTINGS: usize = 5;
/// The pause after a census, in multiples of its duration. It grows with the time for which a program has held on.
const PAUSE: (u32, u32) = (20, 2000);
/// The unit of a start time in `/proc/PID/stat`, on every architecture that we support.
const TICKS_PER_SECOND: u64 = 100;
const KERNEL_THREAD: u64 = 0x0020_0000;

/// It is taken only under a socket's lock, so no fork finds it held.
static LAST: Lock<Option<Census>> = Lock::new(None);
static SPAWNS_UNDER_WAY: AtomicU32 = AtomicU32::new(0);

/// Whole seconds since the machine has started.
pub type Uptime = u32;

/// Keeps a census from missing a child that is yet to be made.
pub struct SpawnUnderWay(());

impl SpawnUnderWay {
    pub fn begin() -> Self {
        SPAWNS_UNDER_WAY.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for SpawnUnderWay {
    fn drop(&mut self) {
        // If a signal handler has forked meanwhile, the child's count is zero already.
        let _ = SPAWNS_UNDER_WAY.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    }
}

pub fn reset_in_child() {
    if SPAWNS_UNDER_WAY.load(SeqCst) != 0 {
        SPAWNS_UNDER_WAY.store(0, SeqCst);
    }
}

/// No process that is made from now on is older than this.
pub fn uptime() -> Uptime {
    // The kernel rounds it up.
    (rustix::system::sysinfo().uptime as Uptime).saturating_sub(1)
}

/// When the calling process was made. Without `/proc` any process may be as old.
pub fn own_start() -> Uptime {
    read_status(&fs::CWD, "/proc/self/stat").map_or(0, |status| status.start)
}

struct Census {
    /// The process that has taken it, and has left itself out.
    taker: i32,
    since: Uptime,
    began: Instant,
    duration: Duration,
    /// The inodes of the sockets that younger processes hold. `None` if they may hold any.
    held: Option<BTreeSet<u64>>,
}

/// Whether we are sure that no other process which was made at or after `since` holds the socket. Only a census that has
/// begun after `passed_at` can tell.
pub fn is_free(fd: Fd, since: Uptime, passed_at: Instant) -> bool {
    let (Some(mut last), Ok((_, inode))) = (LAST.try_lock(), kernel::identity(fd)) else { return false };
    let (now, taker) = (clock::now(), sys::process::owner());
    let clears = |census: &Census| {
        let is_valid = census.taker == taker && census.since <= since && census.began > passed_at;
        is_valid && census.held.as_ref().is_some_and(|held| !held.contains(&inode))
    };
    let is_resting = |Census { began, duration, .. }: &Census| {
        let pause = (now.saturating_duration_since(passed_at) / 4).clamp(*duration * PAUSE.0, *duration * PAUSE.1);
        now < *began + pause
    };
    if last.as_ref().is_none_or(|census| !clears(census) && !is_resting(census)) && SPAWNS_UNDER_WAY.load(SeqCst) == 0 {
        let held = (!private::is_crowded()).then(|| sockets_of_processes_since(since).ok()).flatten();
        *last = Some(Census { taker, since, began: now, duration: clock::now().saturating_duration_since(now), held });
    }
    last.as_ref().is_some_and(clears)
}

#[derive(Clone, Copy)]
struct ProcessStatus {
    parent: i32,
    start: Uptime,
    /// It is a kernel thread, or has ended.
    holds_nothing: bool,
    /// Its first thread has ended, so that `/proc/PID/fd` shows none of the descriptors of the others.
    is_headless: bool,
}

fn read_status(folder: &impl AsFd, path: &str) -> Result<ProcessStatus> {
    let (file, mut text) = (fs::openat(folder, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?, [0; 512]);
    let len = rustix::io::read(&file, &mut text)?;
    // The name, in brackets, may hold any character.
    let after_name = text[..len].rsplit(|&byte| byte == b')').next().unwrap_or_default();
    let field = |index: usize| after_name.split(|&byte| byte == b' ').nth(index - 2).ok_or(Errno::PROTO);
    let number = |index| parse::<u64>(field(index)?).ok_or(Errno::PROTO);
    let (is_zombie, has_threads) = (matches!(field(3)?, b"Z" | b"X"), number(20)? > 1);
    Ok(ProcessStatus {
        parent: number(4)? as i32,
        start: (number(22)? / TICKS_PER_SECOND) as Uptime,
        holds_nothing: number(9)? & KERNEL_THREAD != 0 || (is_zombie && !has_threads),
        is_headless: is_zombie && has_threads,
    })
}

fn parse<T: std::str::FromStr>(digits: &[u8]) -> Option<T> {
    std::str::from_utf8(digits).ok()?.parse().ok()
}

fn open_folder(parent: &impl AsFd, path: &str) -> Result<OwnedFd> {
    fs::openat(parent, path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
}

/// Visits the entries whose names are numbers.
fn for_each_number(folder: &OwnedFd, mut visit: impl FnMut(i32, &CStr) -> Result<()>) -> Result<()> {
    let mut buffer = Vec::with_capacity(4096);
    let mut entries = RawDir::new(folder, buffer.spare_capacity_mut());
    while let Some(entry) = entries.next().transpose()? {
        parse(entry.file_name().to_bytes()).map_or(Ok(()), |number| visit(number, entry.file_name()))?;
    }
    Ok(())
}

fn sockets_of_processes_since(since: Uptime) -> Result<BTreeSet<u64>> {
    let (own, mut link) = (sys::process::owner(), [0; 32]);
    // The folder may be that of another PID namespace.
    let len = fs::readlinkat_raw(fs::CWD, "/proc/self", &mut link)?;
    if parse(&link[..len]) != Some(own) {
        return Err(Errno::SRCH);
    }
    let (mut held, mut unreadable, mut statuses) = (BTreeSet::new(), Vec::new(), BTreeMap::new());
    let mut reads_left = MOST_READS;
    let mut count_read = || reads_left.checked_sub(1).map(|left| reads_left = left).ok_or(Errno::NFILE);
    // A holder can fork and end between a listing and our visit. Its child is then in the next listing.
    for _ in 0..MOST_LISTINGS {
        let (processes, mut has_news) = (open_folder(&fs::CWD, "/proc")?, false);
        for_each_number(&processes, |pid, _| {
            if statuses.contains_key(&pid) {
                return Ok(());
            }
            has_news = true;
            count_read()?;
            let status = match read_status(&processes, &format!("{pid}/stat")) {
                Err(Errno::NOENT | Errno::SRCH) => return Ok(()),
                status => status?,
            };
            statuses.insert(pid, status);
            if status.start < since || status.holds_nothing || pid == own {
                return Ok(());
            }
            let outcome = open_folder(&processes, &format!("{pid}/fd")).and_then(|folder| {
                for_each_number(&folder, |_, name| {
                    count_read()?;
                    match fs::readlinkat_raw(&folder, name, &mut link) {
                        Ok(len) => held.extend(inode_of_socket(&link[..len])),
                        Err(Errno::NOENT) => {}
                        Err(error) => return Err(error),
                    }
                    Ok(())
                })
            });
            match outcome {
                Ok(()) if !status.is_headless => {}
                Err(Errno::NOENT | Errno::SRCH) => {}
                Ok(()) | Err(Errno::ACCESS | Errno::PERM) => unreadable.push(pid),
                Err(error) => return Err(error),
            }
            Ok(())
        })?;
        if !has_news {
            // With `hidepid` the listing lacks the processes of other users, such as the first one.
            let is_whole = statuses.contains_key(&1);
            let is_sure = is_whole && !unreadable.into_iter().any(|pid| may_descend(pid, own, since, &statuses));
            return is_sure.then_some(held).ok_or(Errno::ACCESS);
        }
    }
    Err(Errno::AGAIN)
}

fn inode_of_socket(link: &[u8]) -> Option<u64> {
    parse(link.strip_prefix(b"socket:[")?.strip_suffix(b"]")?)
}

/// Whether `pid` may descend from a program that `own` has started. An orphan is adopted by one of its ancestors, so the
/// first older process above a descendant is `own` or one of those above it.
fn may_descend(pid: i32, own: i32, since: Uptime, statuses: &BTreeMap<i32, ProcessStatus>) -> bool {
    // Ids can be reused during a census, which could close a circle.
    let lineage = |pid| std::iter::successors(Some(pid), |pid| Some(statuses.get(pid)?.parent)).take(statuses.len());
    let is_old = |pid: &i32| *pid == own || statuses.get(pid).is_some_and(|status| status.start < since);
    lineage(pid).find(is_old).is_none_or(|older| lineage(own).any(|ancestor| ancestor == older))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_process_below_us_or_adopted_by_an_ancestor_may_be_a_descendant() {
        let (own, since) = (20, 100);
        let table = [(1, 0, 0), (10, 1, 5), (own, 10, 9), (30, 1, 7), (41, own, 100), (42, 41, 101), (43, 1, 101)];
        let others = [(44, 30, 101), (45, 44, 102), (46, 99, 101)];
        let status =
            |(pid, parent, start)| (pid, ProcessStatus { parent, start, holds_nothing: false, is_headless: false });
        let statuses = table.into_iter().chain(others).map(status).collect();
        let suspects: Vec<_> = (41..=46).filter(|&pid| may_descend(pid, own, since, &statuses)).collect();
        // The parent of 46 has ended since it was read.
        assert_eq!(suspects, [41, 42, 43, 46]);
    }
}
