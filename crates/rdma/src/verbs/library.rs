//! Loads libibverbs.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_uint, c_void};

use super::declarations::{Functions, IBV_FORK_UNNEEDED, ibv_device};
use runtime::lock::{Guard, Lock};

static INNER_LOCKS: Lock<()> = Lock::new(());

/// The fork handlers hold this, and so does each call in which libibverbs takes a process-wide lock. Otherwise a child
/// could inherit that lock held, and it cannot load a fresh copy of libibverbs.
pub fn freeze() -> Guard<'static, ()> {
    INNER_LOCKS.lock()
}

type DeviceIndex = unsafe extern "C" fn(*mut ibv_device) -> c_int;

pub struct Library {
    pub(super) call: Functions,
    /// `ibv_get_device_index`, which old versions lack.
    pub(super) device_index: Option<DeviceIndex>,
    /// The kernel gives a forked child its own copy of pinned pages, as Linux does from 5.12.
    pub(super) copies_on_fork: bool,
}

impl Library {
    /// The error is a reason to log.
    pub fn load() -> Result<&'static Self, String> {
        // SAFETY: the name is NUL-terminated, and the library's constructors may run at any time.
        let handle = unsafe { libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        if handle.is_null() {
            // SAFETY: after a failed `dlopen`, `dlerror` returns this thread's message.
            return Err(unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into_owned());
        }
        // SAFETY: the handle is open, and every caller passes a NUL-terminated name.
        let find = |name| unsafe { libc::dlsym(handle, name) };
        // SAFETY: `find` looks only in libibverbs, which is never closed.
        let call = unsafe { Functions::resolve(find) }.map_err(|name| format!("libibverbs lacks {name}"))?;
        // SAFETY: each is null in old versions, or else the function of its name.
        let (fork_status, device_index) = unsafe {
            use std::mem::transmute;
            (
                transmute::<*mut c_void, Option<extern "C" fn() -> c_uint>>(find(c"ibv_is_fork_initialized".as_ptr())),
                transmute::<*mut c_void, Option<DeviceIndex>>(find(c"ibv_get_device_index".as_ptr())),
            )
        };
        let copies_on_fork = fork_status.is_some_and(|status| status() == IBV_FORK_UNNEEDED);
        // Without `ibv_fork_init`, a fork would make the providers' queues copy-on-write. We call it only where the
        // kernel needs it, because it hides the program's own registered pages from children, and fails on huge pages.
        if !copies_on_fork {
            // SAFETY: it has no preconditions. It fails only if the program has registered memory already.
            unsafe { (call.ibv_fork_init)() };
        }
        Ok(Box::leak(Box::new(Self { call, device_index, copies_on_fork })))
    }
}
