//! Facts about the calling process.
#![allow(unsafe_code)]

use crate::{elf, kernel};
use once_cell::race::OnceBool;
use std::ffi::{CStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};

/// The pid of the process that owns this address space, or zero while the library has no records to guard.
static OWNER: AtomicI32 = AtomicI32::new(0);

fn pid() -> i32 {
    rustix::process::getpid().as_raw_pid()
}

/// Records the calling process as the owner of this address space. Called in a forked child.
pub fn claim_memory() {
    OWNER.store(pid(), Relaxed);
}

/// Called before the first record is made, and before another process may come to share the memory.
pub fn claim_memory_if_unclaimed() {
    if OWNER.load(Relaxed) == 0 {
        claim_memory();
    }
}

/// For the forked child of a process that has no records.
pub fn disclaim_memory() {
    OWNER.store(0, Relaxed);
}

pub fn owner() -> i32 {
    Some(OWNER.load(Relaxed)).filter(|&owner| owner != 0).unwrap_or_else(pid)
}

/// False in a `vfork` child. It has its own descriptor table but shares its parent's memory, so it must not change
/// the library's records.
pub fn owns_memory() -> bool {
    let owner = OWNER.load(Relaxed);
    owner == 0 || owner == pid()
}

/// Whether the program is set-uid or set-gid, or has file capabilities.
pub fn is_privileged() -> bool {
    // SAFETY: has no preconditions.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

std::arch::global_asm!(
    ".pushsection .data.rel.ro.rsrs_single_threaded,\"aw\",@progbits",
    ".balign 8",
    ".weak __libc_single_threaded",
    ".globl rsrs_single_threaded",
    ".hidden rsrs_single_threaded",
    "rsrs_single_threaded: .quad __libc_single_threaded",
    ".popsection",
);

/// True only if the process has never had a second thread. Before glibc 2.32, which tells that, it is never true.
#[inline(always)]
pub fn is_single_threaded() -> bool {
    unsafe extern "C" {
        /// glibc exports the byte for programs to read.
        safe static rsrs_single_threaded: Option<&'static AtomicBool>;
    }
    rsrs_single_threaded.is_some_and(|flag| flag.load(Relaxed))
}

/// An environment variable, as `secure_getenv` gives it: `None` in a set-uid or otherwise privileged program.
pub fn trusted_variable(name: &str) -> Option<OsString> {
    if is_privileged() { None } else { std::env::var_os(name) }
}

fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

/// The names that this program goes by, without folders: the file that was executed, which may be a script, and
/// `argv[0]`.
pub fn own_names() -> Vec<String> {
    unsafe extern "C" {
        static program_invocation_name: *const libc::c_char;
    }
    // SAFETY: glibc exports the variable, and each pointer is null or to a string of the process's start.
    let paths = unsafe {
        [libc::getauxval(libc::AT_EXECFN) as *const libc::c_char, program_invocation_name]
            .map(|path| path.as_ref().map(|_| CStr::from_ptr(path)))
    };
    paths.iter().flatten().map(|path| String::from_utf8_lossy(file_name(path.to_bytes())).into_owned()).collect()
}

/// Whether a list like that of `LD_PRELOAD` has this library.
pub fn names_own_library(list: &[u8]) -> bool {
    let own = Some(file_name(elf::this_library().path())).filter(|name| !name.is_empty());
    list.split(|byte| b" :\t\n".contains(byte)).any(|path| Some(file_name(path)) == own)
}

/// Whether the user preloaded the library, as opposed to the program only linking it.
pub fn is_preloaded() -> bool {
    static PRELOADED: OnceBool = OnceBool::new();
    PRELOADED.get_or_init(|| {
        let names_us = |list: Vec<u8>| names_own_library(&list);
        std::env::var_os("LD_PRELOAD").map(OsString::into_vec).is_some_and(names_us)
            || kernel::read_file("/etc/ld.so.preload").is_ok_and(names_us)
    })
}
