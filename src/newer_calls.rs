//! Takes back the hooks of calls that this process's libc lacks.
//!
//! A program that looks for such a call, with `dlsym` or a weak reference, would find our hook and then rely on it.

use std::ffi::CStr;
use sys::elf::{self, Module, find_in_modules};

/// The hooks of calls that came after glibc 2.17.
const NAMES: [&CStr; 15] = [
    c"_Fork",
    c"close_range",
    c"closefrom",
    c"epoll_pwait2",
    c"execveat",
    c"fcntl64",
    c"memfd_create",
    c"pidfd_getfd",
    c"pidfd_open",
    c"pidfd_spawn",
    c"pidfd_spawnp",
    c"preadv2",
    c"preadv64v2",
    c"pwritev2",
    c"pwritev64v2",
];

/// # Safety
/// Only for the library's constructor.
pub unsafe fn withdraw_the_missing() {
    let ours = elf::this_library();
    let is_missing = |name: &CStr| {
        let in_another = |module: Module| module.function(name).filter(|&address| !ours.contains(address));
        elf::c_library().function(name).or_else(|| find_in_modules(in_another)).is_none()
    };
    let (mut hooks, mut count) = ([0; NAMES.len()], 0);
    for name in NAMES.into_iter().filter(|name| is_missing(name)) {
        // SAFETY: no other constructor runs. If the table cannot be written, the hook stays and fails with `ENOSYS`.
        if let Some(hook) = ours.function(name).filter(|_| unsafe { ours.withdraw(name) }.is_ok()) {
            (hooks[count], count) = (hook, count + 1);
        }
    }
    if count > 0 {
        find_in_modules(|module| {
            // SAFETY: constructors run after all relocations.
            let _ = unsafe { module.unbind_weak_references(&hooks[..count]) };
            None::<()>
        });
    }
}
