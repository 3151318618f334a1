//! A view of another process's statistics, which that process may change at any moment.
#![allow(unsafe_code)]

use super::process::{self, Process};
use crate::output::Context;
use rustix::mm::{Advice, madvise};
use rustix::thread::{LinkNameSpaceType, futex, move_into_link_name_space};
use shared::statistics::{Block, Header, MAGIC, SEGMENT_BYTES, VERSION};
use std::ffi::c_void;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use sys::sysv;

pub struct Segment {
    start: *mut c_void,
    len: usize,
    /// Whether this process created the segment. A child of a raw `clone`, which the library did not see, still
    /// maps its parent's.
    pub is_own: bool,
}

// SAFETY: the bytes are reached only as atomics.
unsafe impl Send for Segment {}

impl Segment {
    /// Attaches segment `id` with these flags of `shmat`. `None` if it has gone or holds no statistics yet. Unlike a file, a
    /// segment cannot shrink while we read it.
    fn attach(id: usize, pid: i32, flags: libc::c_int) -> Result<Option<Self>, String> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { libc::shmat(id as i32, std::ptr::null(), flags) };
        if start as isize == -1 {
            let error = std::io::Error::last_os_error();
            let has_ended = matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EIDRM));
            return if has_ended { Ok(None) } else { Err(error.to_string()) };
        }
        let mut segment = Self { start, len: 0, is_own: false };
        // The kernel cannot reuse the id while we have the segment attached, so this status is that of the same
        // segment.
        let status = sysv::status(id).map_err(|error| error.to_string())?;
        (segment.len, segment.is_own) = (status.shm_segsz, status.shm_cpid == pid);
        // Refuse a segment of huge pages: reading one raises SIGBUS if the kernel has none left. `madvise` fails
        // for one byte of a huge page, and not of a normal one.
        // SAFETY: the advice changes no byte.
        let has_small_pages = unsafe { madvise(start, 1, Advice::Random) }.is_ok();
        if !has_small_pages || !SEGMENT_BYTES.contains(&segment.len) || segment.header().magic.load(Acquire) != MAGIC {
            return Ok(None);
        }
        match segment.header().version.load(Relaxed) {
            VERSION => Ok(Some(segment)),
            other => Err(format!("they have version {other}, and this tool reads version {VERSION}")),
        }
    }

    pub fn header(&self) -> &Header {
        // SAFETY: a segment has at least a page, any bits are valid atomics, and relaxed loads do not write.
        unsafe { &*self.start.cast() }
    }

    /// Whether its header has the process's totals, settings and switch.
    pub fn is_first(&self) -> bool {
        self.is_own && self.len == SEGMENT_BYTES[0]
    }

    /// See `Header::settings`. `None` if they did not fit.
    pub fn settings(&self) -> Option<String> {
        let bytes: Vec<_> = self.header().settings.iter().map(|byte| byte.load(Relaxed)).collect();
        bytes.ends_with(&[0, 0]).then(|| String::from_utf8_lossy(&bytes).into_owned())
    }

    pub fn blocks(&self) -> &[Block] {
        // SAFETY: as above, and the kernel has given the length.
        unsafe { std::slice::from_raw_parts(self.start.cast(), self.len / size_of::<Block>()) }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the pages any more.
        unsafe { libc::shmdt(self.start) };
    }
}

pub fn attach_all(process: &Process) -> Result<Vec<Segment>, String> {
    attach_with(process, libc::SHM_RDONLY)
}

/// Returns whether the switch has moved, or `None` if the process has none. The kernel lets only the segment's owner and
/// root attach it.
pub fn set_switch(process: &Process, is_off: bool) -> Result<Option<bool>, String> {
    Ok(attach_with(process, 0)?.iter().find(|segment| segment.is_first()).map(|first| {
        let switch = &first.header().switch;
        let was_off = switch.swap(is_off.into(), SeqCst) != 0;
        let _ = futex::wake(switch, futex::Flags::empty(), i32::MAX as u32);
        was_off != is_off
    }))
}

fn attach_with(process: &Process, flags: libc::c_int) -> Result<Vec<Segment>, String> {
    let ids = || process.segments.iter().take(SEGMENT_BYTES.len());
    let attach = || ids().filter_map(|&id| Segment::attach(id, process.pid, flags).transpose()).collect();
    match process.namespace("ipc") {
        _ if process.segments.is_empty() => return Ok(Vec::new()),
        same if same == process::namespace("/proc/self".as_ref(), "ipc") => return attach(),
        // It has ended.
        None => return Ok(Vec::new()),
        Some(_) => {}
    }
    // A container's segments exist only in its own IPC namespace. A separate thread enters it, so that this one
    // stays in ours.
    let attach_inside = || {
        let namespace = std::fs::File::open(process.folder.join("ns/ipc")).context("cannot open its IPC namespace")?;
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::InterProcessCommunication))
            .context("cannot enter its IPC namespace")?;
        attach()
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, attach_inside).context("cannot start a thread")?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
