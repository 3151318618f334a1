//! Calls that install signal handlers or change the signal mask.

use libc::{c_int, c_long, sighandler_t, sigset_t};
use runtime::critical;
use runtime::signal::{self, Action, KernelAction, bus, rewrap};
use shared::reason::Reason;
use std::ffi::CStr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use sys::buffer::is_plausible;
use sys::real::symbols;
use sys::{elf, real};

/// # Safety
/// As for `sigaction`.
unsafe fn change_action<A: Action>(
    number: c_int,
    new: *const A,
    old: *mut A,
    next: impl FnOnce(*const A) -> c_int,
) -> c_int {
    let mut result = -1;
    // SAFETY: the same contract as this function's.
    unsafe {
        signal::around_change(number, new, old, |new| {
            result = next(new);
            result == 0
        });
    }
    if signal::have_stubs_run_out() && result == 0 {
        critical::shielded(|| socket::process::give_up(Reason::NoResources));
    }
    result
}

/// # Safety
/// As for the system call.
pub unsafe fn rt_sigaction([number, new, old, size]: [usize; 4]) -> c_long {
    // SAFETY: the same contract as this function's.
    unsafe {
        let call = |new: *const KernelAction| real::syscall(libc::SYS_rt_sigaction, number, new as _, old, size, 0, 0);
        match new == 0 || is_plausible(new as *const u8) {
            true => change_action(number as c_int, new as _, old as _, |new| call(new) as c_int).into(),
            false => call(new as _),
        }
    }
}

/// # Safety
/// A plausible `signals` must be readable.
pub unsafe fn before_mask_change(how: c_int, signals: *const sigset_t) {
    // SAFETY: the same contract as this function's. The first word holds all 64 signals.
    bus::before_mask_change(how, || is_plausible(signals).then(|| unsafe { signals.cast::<u64>().read_unaligned() }));
}

/// The functions of libc's that install a handler, each of which takes at most three integers or pointers. Other names for
/// the same function follow it.
const INSTALLERS: [&[&CStr]; 4] = [
    &[c"sigaction", c"__sigaction"],
    &[c"signal", c"bsd_signal", c"ssignal"],
    &[c"sysv_signal", c"__sysv_signal"],
    &[c"sigset"],
];
static LIBCS_OWN: [AtomicUsize; INSTALLERS.len()] = [const { AtomicUsize::new(0) }; _];

unsafe extern "C" fn install_through_libc<const INDEX: usize>(number: c_int, new: usize, old: usize) -> usize {
    type Function = unsafe extern "C" fn(c_int, usize, usize) -> usize;
    // SAFETY: the address is that of the function which the caller has asked for.
    unsafe {
        let function = std::mem::transmute::<usize, Function>(LIBCS_OWN[INDEX].load(Acquire));
        let install = |new: *const libc::sigaction| function(number, new as usize, old) as c_int;
        match INDEX {
            0 => change_action(number, new as _, old as _, install) as usize,
            _ => rewrap(number, function(number, new, old)),
        }
    }
}

/// Comes before the program loads code that binds to libc past our hooks. That code would read our stubs in place of the
/// program's handlers, and its own handlers would run inside our critical sections. So libc's symbol table must lead
/// it to us. If that cannot be written, the stubs still let handlers be chained.
pub fn reach_libcs_callers() {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if critical::is_open() || socket::lifetime::is_retired() || IS_DONE.swap(true, Relaxed) {
        return;
    }
    let hooks =
        [install_through_libc::<0>, install_through_libc::<1>, install_through_libc::<2>, install_through_libc::<3>];
    for ((names, own), hook) in INSTALLERS.iter().zip(&LIBCS_OWN).zip(hooks) {
        let Some(address) = elf::c_library().function(names[0]) else { continue };
        own.store(address, Release);
        for part in [elf::c_library(), elf::thread_library()] {
            // SAFETY: the hook calls the function, this library is never unloaded, and only one thread gets here.
            names.iter().for_each(|name| _ = unsafe { part.redirect(name, hook as usize) });
        }
    }
}

export! {
    fn sigaction | __sigaction(number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
        change_action(number, new, old, |new| real::sigaction(number, new, old))
    }

    fn signal | bsd_signal | ssignal(number: c_int, handler: sighandler_t) -> sighandler_t {
        rewrap(number, real::signal(number, handler))
    }

    fn sysv_signal | __sysv_signal(number: c_int, handler: sighandler_t) -> sighandler_t {
        rewrap(number, real::sysv_signal(number, handler))
    }

    fn sigset(number: c_int, handler: sighandler_t) -> sighandler_t {
        rewrap(number, real::sigset(number, handler))
    }

    fn siginterrupt(number: c_int, interrupt: c_int) -> c_int {
        let result = real::siginterrupt(number, interrupt);
        rewrap(number, libc::SIG_DFL);
        result
    }

    fn sigprocmask(how: c_int, new: *const sigset_t, old: usize) -> c_int {
        before_mask_change(how, new);
        symbols::sigprocmask.call([how as usize, new as usize, old, 0, 0, 0, 0]) as c_int
    }

    fn pthread_sigmask(how: c_int, new: *const sigset_t, old: usize) -> c_int {
        before_mask_change(how, new);
        symbols::pthread_sigmask.call([how as usize, new as usize, old, 0, 0, 0, 0]) as c_int
    }
}
