//! The threads of this process, and the limits on their number and their processor time.
#![allow(unsafe_code)]

use crate::{Errno, kernel};
use rustix::process::{Pid, Resource, getpid, getrlimit};
use std::io::Write;
use std::path::Path;

/// A thread of ours must leave the program at least this many tasks.
const SPARE_TASKS: u64 = 32;
/// `RLIMIT_NPROC` counts the user's tasks, of which we know only that they are among the machine's. A limit of this
/// size is ample whatever other users run.
const AMPLE_LIMIT: u64 = 4096;

/// `None` without `/proc`.
pub fn thread_count() -> Option<u64> {
    // A folder has two links more than it has subfolders.
    rustix::fs::stat("/proc/self/task").ok().map(|status| u64::saturating_sub(status.st_nlink as _, 2))
}

pub fn has_main_thread_ended() -> bool {
    rustix::fs::readlinkat_raw(rustix::fs::CWD, "/proc/self/exe", &mut [0; 1]) == Err(Errno::NOENT)
}

pub fn is_main_thread() -> bool {
    rustix::thread::gettid() == getpid()
}

/// # Safety
/// The thread must not have been joined, or have ended detached.
pub unsafe fn is_main(thread: libc::pthread_t) -> bool {
    let mut clock = 0;
    // SAFETY: the caller vouches for the thread. The kernel's number for its clock has the complement of its id from bit 3 on.
    unsafe { libc::pthread_getcpuclockid(thread, &raw mut clock) == 0 && !(clock >> 3) == getpid().as_raw_pid() }
}

/// Whether the kernel has let go of a thread of this process, so that calls such as `unshare` no longer count it.
pub fn is_gone(thread: Pid) -> bool {
    let (ids, mut pending) = ([getpid(), thread].map(|id| id.as_raw_pid() as usize), 0u64);
    // SAFETY: the first call takes no pointers, and the second writes the 8 bytes that it is told of.
    unsafe {
        let is_gone = kernel::raw(libc::SYS_tgkill, [ids[0], ids[1], 0, 0, 0]) == Err(Errno::SRCH);
        // The kernel drops the thread's id and then its place among our threads, both under a lock that this call takes.
        let _ = kernel::raw(libc::SYS_rt_sigpending, [&raw mut pending as usize, 8, 0, 0, 0]);
        is_gone
    }
}

/// Whether a thread of this process waits for something other than the kernel's own work. It allocates nothing. `None`
/// without `/proc`.
pub fn is_asleep(thread: i32) -> Option<bool> {
    let (mut path, mut text) = (std::io::Cursor::new([0; 48]), [0; 64]);
    write!(path, "/proc/self/task/{thread}/stat").ok()?;
    let file = kernel::open_to_read(str::from_utf8(&path.get_ref()[..path.position() as usize]).ok()?).ok()?;
    rustix::io::read(&file, &mut text).ok()?;
    // The state follows the name, which is in brackets and may have any character.
    Some(text.rsplit(|&byte| byte == b')').next()?.starts_with(b" S"))
}

/// Whether `RLIMIT_NPROC` leaves ample room for one more thread.
pub fn is_below_user_limit() -> bool {
    let limit = getrlimit(Resource::Nproc).current.unwrap_or(u64::MAX);
    limit >= AMPLE_LIMIT || limit >= u64::from(rustix::system::sysinfo().procs) + SPARE_TASKS
}

/// Whether `RLIMIT_NPROC` is so low that this process alone exhausts it.
pub fn are_new_tasks_forbidden() -> bool {
    getrlimit(Resource::Nproc).current.is_some_and(|limit| limit <= 1)
}

/// Whether `pids.max` leaves ample room for one more thread.
pub fn is_below_cgroup_limit() -> bool {
    let is_crowded = |folder: &Path| Some(number(folder, "pids.max")? < number(folder, "pids.current")? + SPARE_TASKS);
    !is_any_cgroup("pids", |folder| is_crowded(folder) == Some(true))
}

/// Whether a cgroup limits our processor time.
pub fn has_cpu_quota() -> bool {
    // Without a quota, these files begin with `max` and `-1`.
    is_any_cgroup("cpu", |folder| number(folder, "cpu.max").or_else(|| number(folder, "cpu.cfs_quota_us")).is_some())
}

fn read_text(path: &Path) -> Option<String> {
    Some(String::from_utf8_lossy(&kernel::read_file(path.to_str()?).ok()?).into_owned())
}

/// The number that a file begins with.
fn number(folder: &Path, name: &str) -> Option<u64> {
    read_text(&folder.join(name))?.split_whitespace().next()?.parse().ok()
}

/// Whether `test` holds for the folder of our cgroup, or of one above it that we can see.
fn is_any_cgroup(controller: &str, test: impl Fn(&Path) -> bool) -> bool {
    read_text(Path::new("/proc/self/cgroup")).unwrap_or_default().lines().any(|line| {
        let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { return false };
        // Version 2 names no controllers, and is mounted at the top.
        let is_relevant = controllers.is_empty() || controllers.split(',').any(|name| name == controller);
        let mount = Path::new("/sys/fs/cgroup").join(controllers);
        is_relevant && Path::new(group.trim_start_matches('/')).ancestors().any(|group| test(&mount.join(group)))
    })
}
