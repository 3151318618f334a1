//! Takes back the hooks of calls that this process's libc lacks.
//!
//! A program that looks for such a call, with `dlsym` or a weak reference, would find our hook and then rely on it.
//!
//! Other libraries' constructors run before ours. One of them may have tested a weak reference, and would later call null.
//! So a hook to which a library refers weakly stays, and does the call's work itself.

use std::ffi::CStr;
use sys::elf::{self, Module, find_in_modules};

/// The hooks of calls that came after glibc 2.17.
const NAMES: [&CStr; 16] = [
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
    c"thrd_exit",
];

/// # Safety
/// Only for the library's constructor.
pub unsafe fn withdraw_the_missing() {
    // The first module is the program. Within this visit, no other thread's `dlopen` can add one that we would overlook.
    find_in_modules(|program| {
        // SAFETY: the same contract as this function's.
        unsafe { withdraw_from(program) };
        Some(())
    });
}

/// # Safety
/// Only for the library's constructor.
unsafe fn withdraw_from(program: Module) {
    let ours = elf::this_library();
    let is_missing = |name: &CStr| {
        let in_another = |module: Module| module.function(name).filter(|&address| !ours.contains(address));
        elf::c_library().function(name).or_else(|| find_in_modules(in_another)).is_none()
    };
    let mut missing = NAMES.map(|name| is_missing(name).then_some(name));
    if missing.iter().all(Option::is_none) {
        return;
    }
    let hooks = missing.map(|name| ours.function(name?));
    find_in_modules(|module| {
        if module.range() != program.range() && module.range() != ours.range() {
            for name in module.weak_names() {
                missing.iter_mut().for_each(|it| _ = it.take_if(|it| *it == name));
            }
        }
        None::<()>
    });
    // SAFETY: the program is relocated, and its constructors run after ours. Where a table cannot be written, the hook stays.
    unsafe {
        if program.unbind_weak_references(|function| hooks.contains(&Some(function))).is_ok() {
            missing.into_iter().flatten().for_each(|name| _ = ours.withdraw(name));
        }
    }
}
