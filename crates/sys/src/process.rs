//! Facts about the calling process.
#![allow(unsafe_code)]

use crate::kernel;
use once_cell::race::OnceBool;
use std::ffi::{CStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};

/// The pid of the process that owns this address space, or zero before start-up.
static OWNER: AtomicI32 = AtomicI32::new(0);

fn pid() -> i32 {
    rustix::process::getpid().as_raw_pid()
}

/// Records the calling process as the owner of this address space. Called at start-up and in a forked child.
pub fn claim_memory() {
    OWNER.store(pid(), Relaxed);
}

pub fn owner() -> i32 {
    OWNER.load(Relaxed)
}

/// False in a `vfork` child. It has its own descriptor table but shares its parent's memory, so it must not change
/// the library's records.
pub fn owns_memory() -> bool {
    [0, pid()].contains(&owner())
}

/// True only if the process has never had a second thread.
#[inline(always)]
pub fn is_single_threaded() -> bool {
    unsafe extern "C" {
        static __libc_single_threaded: AtomicBool;
    }
    // SAFETY: glibc exports this byte for programs to read.
    unsafe { __libc_single_threaded.load(Relaxed) }
}

/// An environment variable, as `secure_getenv` gives it: `None` in a set-uid or otherwise privileged program.
pub fn trusted_variable(name: &str) -> Option<OsString> {
    // SAFETY: has no preconditions.
    let privileged = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    if privileged { None } else { std::env::var_os(name) }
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

fn own_path() -> Option<&'static [u8]> {
    // SAFETY: all-zero bytes are a valid `Dl_info`, and the name lives as long as this library.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(own_path as *const libc::c_void, &raw mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| CStr::from_ptr(info.dli_fname).to_bytes())
    }
}

/// Whether the user preloaded the library, as opposed to the program only linking it.
pub fn is_preloaded() -> bool {
    static PRELOADED: OnceBool = OnceBool::new();
    PRELOADED.get_or_init(|| {
        let own = own_path().map(file_name);
        let names_us =
            |list: Vec<u8>| list.split(|byte| b" :\t\n".contains(byte)).any(|path| Some(file_name(path)) == own);
        std::env::var_os("LD_PRELOAD").map(OsString::into_vec).is_some_and(names_us)
            || kernel::read_file("/etc/ld.so.preload").is_ok_and(names_us)
    })
}
