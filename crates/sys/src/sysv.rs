//! System V shared memory, for the statistics. Unlike a memfd or a file, a segment needs no descriptor, `rsrs stat`
//! can attach it without the right to trace the process, and it disappears when the process ends.
#![allow(unsafe_code)]

use crate::memory::Mapping;
use crate::seccomp::{self, Extra};
use crate::{Errno, Result, kernel};
use libc::{c_int, c_ulong};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Pid, test_kill_process};
use std::ops::RangeInclusive;

/// The keys under which we create segments. Each segment is removed at once, which frees its key, but
/// `/proc/PID/maps` goes on showing the key, and `rsrs stat` recognises our segments by it.
pub const KEYS: RangeInclusive<c_int> = 0x7273_7200..=0x7273_721f;

const IPC_INFO: c_int = 3;
const SHM_INFO: c_int = 14;
const OWNER_ONLY: c_int = 0o600;

/// # Safety
/// `answer` must have room for what `command` writes.
unsafe fn control<T>(id: usize, command: c_int, answer: *mut T) -> Result<usize> {
    // SAFETY: the same contract as this function's.
    unsafe { kernel::raw(libc::SYS_shmctl, [id, command as usize, answer as usize, 0, 0]) }
}

pub fn status(id: usize) -> Result<libc::shmid_ds> {
    // SAFETY: all-zero bytes are a valid structure, and it is the command's.
    unsafe {
        let mut status: libc::shmid_ds = std::mem::zeroed();
        control(id, libc::IPC_STAT, &raw mut status).map(|_| status)
    }
}

/// `IPC_RMID`: frees the key at once, and the memory when the last process has detached.
fn remove(id: usize) {
    // SAFETY: the command writes nothing.
    let _ = unsafe { control(id, libc::IPC_RMID, std::ptr::null_mut::<u8>()) };
}

fn get(key: c_int, len: usize, flags: c_int) -> Result<usize> {
    // SAFETY: takes no pointers.
    unsafe { kernel::raw(libc::SYS_shmget, [key as usize, len, flags as usize, 0, 0]) }
}

/// Whether more than half of `kernel.shmmni` is unused. We leave that half to other programs, because some, such as
/// PostgreSQL, cannot start without a segment.
fn is_half_free() -> Result<bool> {
    let (mut limits, mut usage) = ([0 as c_ulong; 16], [0 as c_int; 16]);
    // SAFETY: the arrays are larger than `shminfo` and `shm_info`.
    unsafe { control(0, IPC_INFO, &raw mut limits).and(control(0, SHM_INFO, &raw mut usage)) }?;
    let ([_, _, most, ..], [used, ..]) = (limits, usage);
    Ok((used as c_ulong) < most / 2)
}

/// Removes the segment with this key, if its creator was killed between creating and removing it.
fn reap(key: c_int) {
    let is_abandoned = |status: libc::shmid_ds| {
        let is_like_ours =
            i64::from(status.shm_perm.mode) == i64::from(OWNER_ONLY) && status.shm_segsz.is_power_of_two();
        let has_ended = |creator| test_kill_process(creator) == Err(Errno::SRCH);
        is_like_ours && status.shm_nattch == 0 && Pid::from_raw(status.shm_cpid.max(0)).is_some_and(has_ended)
    };
    if let Ok(id) = get(key, 0, 0)
        && status(id).is_ok_and(is_abandoned)
    {
        remove(id);
    }
}

fn create(len: usize) -> Result<usize> {
    for key in KEYS {
        match get(key, len, libc::IPC_CREAT | libc::IPC_EXCL | OWNER_ONLY) {
            Err(Errno::EXIST) => reap(key),
            outcome => return outcome,
        }
    }
    Err(Errno::EXIST)
}

/// Replaces the pages of `memory`, at the same address, by a new zeroed segment that other processes of this user
/// can attach. The length must be a power of two.
pub fn replace_by_segment(memory: &Mapping) -> Result<()> {
    if !seccomp::allows(Extra::SystemVMemory) {
        return Err(Errno::PERM);
    }
    let span = memory.span();
    let id = if is_half_free()? { create(span.len())? } else { return Err(Errno::NOSPC) };
    let arguments = [id, span.as_ptr() as usize, libc::SHM_REMAP as usize, 0, 0];
    // SAFETY: it replaces exactly the mapping, whose bytes may change at any time.
    let attached = unsafe { kernel::raw(libc::SYS_shmat, arguments) };
    remove(id);
    // A failed `shmat` may already have unmapped the old pages, which the caller goes on using.
    attached.map(drop).inspect_err(|_| replace_by_private_memory(memory))
}

pub fn replace_by_private_memory(memory: &Mapping) {
    let (span, access) = (memory.span(), ProtFlags::READ | ProtFlags::WRITE);
    let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
    // SAFETY: it replaces exactly the mapping, whose bytes may change at any time.
    let _ = unsafe { mm::mmap_anonymous(span.as_ptr().cast(), span.len(), access, flags) };
}
