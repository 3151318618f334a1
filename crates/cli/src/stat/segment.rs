//! A view of another process's statistics, which that process may change at any moment.
#![allow(unsafe_code)]

use super::process::{self, Process};
use crate::output::Context;
use rustix::mm::{Advice, madvise};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use shared::statistics::{Block, Header, MAGIC, SEGMENT_BYTES, VERSION};
use std::ffi::c_void;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use sys::sysv;

pub struct Segment {
    start: *mut c_void,
    len: usize,
    /// A child that was made behind the library's back still maps its parent's.
    pub is_own: bool,
}

// SAFETY: the bytes are reached only as atomics.
unsafe impl Send for Segment {}

impl Segment {
    /// `None` if it is not, or not yet, a segment of statistics. Unlike a file, it cannot shrink under us.
    fn attach(id: usize, pid: i32) -> Result<Option<Self>, String> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { libc::shmat(id as i32, std::ptr::null(), libc::SHM_RDONLY) };
        if start as isize == -1 {
            let error = std::io::Error::last_os_error();
            let has_ended = matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EIDRM));
            return if has_ended { Ok(None) } else { Err(error.to_string()) };
        }
        let mut segment = Self { start, len: 0, is_own: false };
        // While we have it attached, the id cannot come to mean another.
        let status = sysv::status(id).map_err(|error| error.to_string())?;
        (segment.len, segment.is_own) = (status.shm_segsz, status.shm_cpid == pid);
        // Huge pages can be missing, which a read would pay for with SIGBUS. Only they refuse this advice.
        // SAFETY: the advice changes no byte.
        let has_small_pages = unsafe { madvise(start, 1, Advice::Random) }.is_ok();
        if !has_small_pages || !SEGMENT_BYTES.contains(&segment.len) || segment.header().magic.load(Relaxed) != MAGIC {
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
    let ids = || process.segments.iter().take(SEGMENT_BYTES.len());
    let attach = || ids().filter_map(|&id| Segment::attach(id, process.pid).transpose()).collect();
    if process.segments.is_empty() || process.namespace("ipc") == process::namespace("/proc/self".as_ref(), "ipc") {
        return attach();
    }
    // A container's segments are in its own namespace, which a thread of ours visits.
    let visit = || {
        let namespace = std::fs::File::open(process.folder.join("ns/ipc")).context("cannot open its IPC namespace")?;
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::InterProcessCommunication))
            .context("cannot enter its IPC namespace")?;
        attach()
    };
    std::thread::scope(|scope| {
        let visitor = std::thread::Builder::new().spawn_scoped(scope, visit).context("cannot start a thread")?;
        visitor.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
