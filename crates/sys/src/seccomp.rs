//! Finds out whether an inherited seccomp filter lets the library live.
//!
//! A filter cannot be read, and one that kills does so at the first call. So a short-lived copy of the process makes each
//! kind of call that the library may make, with arguments that have no effect. Only its survival counts: a call that
//! the filter merely refuses fails later like any other.
#![allow(unsafe_code)]

use crate::kernel;
use crate::memory::Mapping;
use libc::*;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32};

/// What the library can do without.
#[derive(Clone, Copy, PartialEq)]
pub enum Extra {
    SystemVMemory,
    Membarrier,
    FutexWaitv,
    /// The calls that only the rendezvous folder needs.
    FolderFiles,
    /// Two ways to reap the probe.
    Wait4,
    Waitid,
}

/// A bit for each `Extra`.
static FORBIDDEN: AtomicU8 = AtomicU8::new(0);

pub fn allows(extra: Extra) -> bool {
    FORBIDDEN.load(Relaxed) & 1 << extra as u8 == 0
}

/// An argument that is no descriptor, id, length or set of flags.
const BAD: usize = usize::MAX;
const ALL_BAD: [usize; 5] = [BAD; 5];

/// Calls that filters judge by their number alone.
#[rustfmt::skip]
const PLAIN_CALLS: &[c_long] = &[
    SYS_accept4, SYS_bind, SYS_clock_getres, SYS_clock_gettime, SYS_clock_nanosleep, SYS_clone3, SYS_close, SYS_close_range,
    SYS_connect, SYS_dup3, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_eventfd2, SYS_fallocate, SYS_fstat,
    SYS_fstatfs, SYS_ftruncate, SYS_getcpu, SYS_getdents64, SYS_getpeername, SYS_getpid, SYS_getppid, SYS_getrandom,
    SYS_getsockname, SYS_gettid, SYS_listen, SYS_lseek, SYS_memfd_create, SYS_mremap, SYS_munmap, SYS_nanosleep,
    SYS_newfstatat, SYS_pipe2, SYS_ppoll, SYS_pread64, SYS_pselect6, SYS_read, SYS_readlinkat, SYS_recvfrom, SYS_recvmsg,
    SYS_rseq, SYS_rt_sigaction, SYS_rt_sigpending, SYS_rt_sigtimedwait, SYS_rt_tgsigqueueinfo, SYS_sched_getaffinity,
    SYS_sched_yield, SYS_sendmsg, SYS_sendto, SYS_set_robust_list, SYS_shutdown, SYS_statx, SYS_sysinfo, SYS_tgkill,
    SYS_timerfd_create, SYS_timerfd_gettime, SYS_write,
    #[cfg(target_arch = "x86_64")] SYS_open,
    #[cfg(target_arch = "x86_64")] SYS_poll,
    #[cfg(target_arch = "x86_64")] SYS_readlink,
    #[cfg(target_arch = "x86_64")] SYS_stat,
    #[cfg(target_arch = "x86_64")] SYS_lstat,
];

const EXTRA_CALLS: [(Extra, &[c_long]); 6] = [
    (Extra::Wait4, &[SYS_wait4]),
    (Extra::Waitid, &[SYS_waitid]),
    (Extra::SystemVMemory, &[SYS_shmget, SYS_shmctl, SYS_shmat]),
    (Extra::Membarrier, &[SYS_membarrier]),
    (Extra::FutexWaitv, &[SYS_futex_waitv]),
    (Extra::FolderFiles, &[SYS_unlinkat, SYS_fchmodat]),
];

/// Only for the probe, and for arguments that are invalid or harmless.
fn make(number: c_long, arguments: [usize; 5]) -> bool {
    // SAFETY: the kernel refuses the call, or it changes nothing that the probe relies on.
    unsafe { kernel::raw(number, arguments) }.is_ok()
}

fn make_needed_calls() {
    PLAIN_CALLS.iter().for_each(|&number| _ = make(number, ALL_BAD));
    let each = |number, values: &[c_int], arguments: fn(usize) -> [usize; 5]| {
        values.iter().for_each(|&value| _ = make(number, arguments(value as usize)));
    };
    let netlink = [NETLINK_SOCK_DIAG, NETLINK_ROUTE, NETLINK_XFRM, NETLINK_RDMA];
    each(SYS_socket, &netlink, |protocol| [AF_NETLINK as _, (SOCK_DGRAM | SOCK_CLOEXEC) as _, protocol, 0, 0]);
    make(SYS_socket, [AF_UNIX as _, (SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK) as _, 0, 0, 0]);
    make(SYS_socketpair, [AF_UNIX as _, SOCK_STREAM as _, 0, 0, 0]);
    let commands =
        [F_DUPFD_CLOEXEC, F_GETFD, F_GETFL, F_SETFL, F_GETLK, F_SETLK, F_OFD_SETLK, F_ADD_SEALS, F_GET_SEALS];
    each(SYS_fcntl, &commands, |command| [BAD, command, 0, 0, 0]);
    let requests = [FIONREAD, TIOCOUTQ, SIOCOUTQNSD as _, kernel::TFD_IOC_SET_TICKS as _].map(|it| it as c_int);
    each(SYS_ioctl, &requests, |request| [BAD, request, 0, 0, 0]);
    let read_options =
        [SO_PROTOCOL, SO_PEEK_OFF, SO_TIMESTAMP, SO_TIMESTAMPNS, SO_TIMESTAMPING, SO_RCVBUF, SO_PEERPIDFD];
    each(SYS_getsockopt, &read_options, |name| [BAD, SOL_SOCKET as _, name, 0, 0]);
    each(SYS_getsockopt, &[TCP_INQ, TCP_ULP, TCP_REPAIR], |name| [BAD, IPPROTO_TCP as _, name, 0, 0]);
    let options = [SO_COOKIE, SO_ERROR, SO_LINGER, SO_PASSCRED, SO_PEERCRED, SO_RCVLOWAT, SO_RCVTIMEO, SO_SNDBUF];
    for number in [SYS_getsockopt, SYS_setsockopt] {
        each(number, &options, |name| [BAD, SOL_SOCKET as _, name, 0, 0]);
        each(number, &[TCP_INFO, TCP_NODELAY, TCP_NOTSENT_LOWAT], |name| [BAD, IPPROTO_TCP as _, name, 0, 0]);
    }
    each(SYS_madvise, &[MADV_WIPEONFORK, MADV_REMOVE, MADV_DONTNEED], |advice| [0, 0, advice, 0, 0]);
    each(SYS_prctl, &[PR_SET_NAME, PR_GET_NO_NEW_PRIVS, PR_GET_TSC], |option| [option, 0, 0, 0, 0]);
    each(SYS_futex, &[FUTEX_WAIT, FUTEX_WAKE, FUTEX_WAKE | FUTEX_PRIVATE_FLAG], |operation| [0, operation, 0, 0, 0]);
    make(SYS_prlimit64, [0, RLIMIT_NOFILE as _, 0, 0, 0]);
    make(SYS_kill, [c_int::MAX as _, 0, 0, 0, 0]);
    // The kernel refuses a thread that does not share its handlers.
    make(SYS_clone, [(CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_THREAD) as _, 0, 0, 0, 0]);
}

/// The first of these calls may itself be the fatal one. glibc has made a `prlimit64` at start-up, but systemd's filters
/// can tell one that sets a limit.
fn forbid_core_file() {
    // Too small for a file, and the one value that also stops a core from being piped to a program.
    let limit = [1u64; 2];
    let by_limit = || make(SYS_prlimit64, [0, RLIMIT_CORE as _, limit.as_ptr() as _, 0, 0]);
    // SAFETY: the name ends with a NUL, and the probe has no other thread.
    if !unsafe { getenv(c"INVOCATION_ID".as_ptr()) }.is_null() || !by_limit() {
        make(SYS_prctl, [PR_SET_DUMPABLE as _, 0, 0, 0, 0]);
    }
}

/// How far a probe has come: the steps before the last are the extras.
const LAST_STEP: u32 = EXTRA_CALLS.len() as u32 + 1;

fn run_probe(first_extra: usize, step: &AtomicU32) -> ! {
    forbid_core_file();
    // No handler of the program's may run here. A signal from the filter then kills the probe.
    let all = u64::MAX;
    make(SYS_rt_sigprocmask, [SIG_BLOCK as _, &raw const all as _, 0, size_of::<u64>(), 0]);
    for (index, (_, calls)) in EXTRA_CALLS.iter().enumerate().skip(first_extra) {
        step.store(index as u32 + 1, Release);
        calls.iter().for_each(|&number| _ = make(number, ALL_BAD));
    }
    step.store(LAST_STEP, Release);
    make_needed_calls();
    step.store(LAST_STEP + 1, Release);
    loop {
        // This is how a thread of ours ends.
        make(SYS_exit, [0; 5]);
        make(SYS_exit_group, [0; 5]);
    }
}

/// The loader has used the same calls under any filter.
fn status_field(name: &[u8]) -> Option<Vec<u8>> {
    let status = kernel::read_file("/proc/thread-self/status").ok()?;
    Some(status.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(name))?.trim_ascii().to_vec())
}

/// Whether the process catches any signal.
pub fn has_handlers() -> bool {
    status_field(b"SigCgt:").is_none_or(|mask| mask.iter().any(|&digit| digit != b'0'))
}

/// Whether the calling thread has a filter.
pub fn is_filtered() -> bool {
    match status_field(b"Seccomp:") {
        Some(mode) => mode != b"0",
        // SAFETY: takes no pointers.
        None => unsafe { kernel::raw(SYS_prctl, [PR_GET_SECCOMP as _, 0, 0, 0, 0]) }.is_ok_and(|mode| mode != 0),
    }
}

/// After `unshare(CLONE_NEWPID)` the next child is the new namespace's first process, and no other can follow once it has ended.
fn has_other_pid_namespace_for_children() -> bool {
    let inode = |path| rustix::fs::statat(rustix::fs::CWD, path, rustix::fs::AtFlags::empty()).ok().map(|it| it.st_ino);
    inode("/proc/thread-self/ns/pid") != inode("/proc/thread-self/ns/pid_for_children")
}

/// Returns whether every call that the library needs is safe to make, and notes which extras are not.
///
/// The probe sends no `SIGCHLD`, and the program's `wait` does not return it.
pub fn probe() -> bool {
    if has_other_pid_namespace_for_children() {
        return false;
    }
    let Ok(page) = Mapping::shared(size_of::<u32>()) else { return false };
    let (step, mut probes, mut first_extra) = (&page.words()[0], Vec::new(), 0);
    let reached = loop {
        step.store(0, Relaxed);
        // SAFETY: the child runs on a copy of this stack, and takes no lock. We go on when it has ended.
        match unsafe { kernel::raw(SYS_clone, [CLONE_VFORK as _, 0, 0, 0, 0]) } {
            Ok(0) => run_probe(first_extra, step),
            Ok(pid) => probes.push(pid),
            Err(_) => break 0,
        }
        first_extra = step.load(Acquire) as usize;
        let Some((extra, _)) = EXTRA_CALLS.get(first_extra.wrapping_sub(1)) else { break first_extra as u32 };
        FORBIDDEN.fetch_or(1 << *extra as u8, Relaxed);
    };
    // A probe that has died before its first step has not shown that we may wait. It stays a zombie.
    for pid in probes.into_iter().filter(|_| reached != 0) {
        let wait = |number, arguments| {
            // SAFETY: the pointers are null.
            let _ = rustix::io::retry_on_intr(|| unsafe { kernel::raw(number, arguments) });
        };
        if allows(Extra::Wait4) {
            wait(SYS_wait4, [pid, 0, __WCLONE as u32 as _, 0, 0]);
        } else if allows(Extra::Waitid) {
            wait(SYS_waitid, [P_PID as _, pid, 0, (WEXITED | __WCLONE) as u32 as _, 0]);
        }
    }
    reached > LAST_STEP
}
