//! Wraps the program's signal handlers.
//!
//! A handler may call a hook or `siglongjmp`, so it must not run while its thread holds one of our locks. A call
//! that spins in user space must also learn that a handler has run, to return `EINTR`. Blocking signals would cost
//! two system calls for each message, whereas the wrapper costs nothing until a signal arrives.
#![allow(unsafe_code)]

use crate::thread::local;
use libc::{c_int, c_void, sigaction, sighandler_t, siginfo_t};
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use sys::context::Interrupted;
use sys::{Errno, Result, blocking, errno, kernel, process, real};

const fn bit(signal: c_int) -> u64 {
    1 << ((signal - 1) & 63)
}

/// Signals that the faulting instruction itself raises. The thread cannot continue until they are handled, so we
/// neither defer nor block them.
const FAULTS: u64 = bit(libc::SIGSEGV)
    | bit(libc::SIGBUS)
    | bit(libc::SIGILL)
    | bit(libc::SIGFPE)
    | bit(libc::SIGTRAP)
    | bit(libc::SIGSYS)
    | bit(libc::SIGABRT);
/// glibc's own signals for cancellation and `setuid`.
const RESERVED: u64 = bit(32) | bit(33);

/// A handler's address with its flags in the top bits, so that one load reads both.
#[derive(Clone, Copy)]
struct Handler(u64);

impl Handler {
    const RESTART: u64 = 1 << 63;
    const ONCE: u64 = 1 << 62;
    const WANTS_INFO: u64 = 1 << 61;

    fn new(address: sighandler_t, flags: c_int) -> Self {
        let carry = |flag, bit| if flags & flag != 0 { bit } else { 0 };
        Self(
            address as u64
                | carry(libc::SA_RESTART, Self::RESTART)
                | carry(libc::SA_RESETHAND, Self::ONCE)
                | carry(libc::SA_SIGINFO, Self::WANTS_INFO),
        )
    }

    fn address(self) -> sighandler_t {
        (self.0 & (Self::WANTS_INFO - 1)) as sighandler_t
    }

    fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }

    /// Rewrites an action that the kernel has reported, so that the program sees its own handler and flags instead
    /// of our wrapper's.
    fn unwrap_into(self, action: &mut sigaction) {
        if action.sa_sigaction == wrapper_address() {
            action.sa_sigaction = self.address();
        } else if !(action.sa_sigaction == libc::SIG_DFL && self.has(Self::ONCE)) {
            return;
        }
        if !self.has(Self::WANTS_INFO) {
            action.sa_flags &= !libc::SA_SIGINFO;
        }
    }
}

static HANDLERS: [AtomicU64; 65] = [const { AtomicU64::new(0) }; 65];

fn slot(signal: c_int) -> Option<&'static AtomicU64> {
    HANDLERS.get(usize::try_from(signal).ok()?)
}

fn wrapper_address() -> sighandler_t {
    wrapper as *const () as sighandler_t
}

unsafe extern "C-unwind" fn wrapper(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let Some(slot) = slot(signal) else { return };
    let (handler, local) = (Handler(slot.load(Acquire)), local());
    // SAFETY: the wrapper is installed with `SA_SIGINFO`, so the kernel passed both records.
    let (details, interrupted) = unsafe { (&*info, Interrupted::new(context.cast())) };
    if local.depth.load(Relaxed) != 0 && FAULTS & bit(signal) == 0 {
        return defer(signal, handler, details, interrupted);
    }
    blocking::give_up_unless_made(interrupted);
    let (running, frame) = &local.running_handler;
    let outer = (running.swap(signal as u32, Relaxed), frame.swap((&raw const handler).addr(), Relaxed));
    // SAFETY: the program installed this address as a handler. One that takes only the signal
    // number ignores the other two registers.
    unsafe {
        type Function = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);
        std::mem::transmute::<sighandler_t, Function>(handler.address())(signal, info, context);
    }
    running.store(outer.0, Relaxed);
    frame.store(outer.1, Relaxed);
    local.handlers_run.fetch_add(1, Relaxed);
    local.handled.fetch_or(bit(signal), Relaxed);
    if !handler.has(Handler::RESTART) {
        local.unrestartable.fetch_or(bit(signal), Relaxed);
    }
}

/// Saves the signal for [`deliver_deferred`], and blocks all others until then, so that they stay pending in the
/// kernel.
fn defer(signal: c_int, handler: Handler, info: &siginfo_t, interrupted: Interrupted) {
    let (local, saved_errno) = (local(), errno::get());
    // If a second signal interrupted this function, it would change the mask in its own saved context, which our
    // return would then overwrite. So block signals first.
    change_mask(libc::SIG_BLOCK, !(FAULTS | RESERVED));
    if local.deferred.fetch_or(bit(signal), Relaxed) == 0 {
        // SAFETY: with signals blocked, nothing else touches `deferred_info`.
        unsafe { (*local.deferred_info.get()).write(*info) };
    }
    local.held_back.fetch_or(interrupted.block(!(FAULTS | RESERVED)), Relaxed);
    // With `SA_RESETHAND` the kernel has just reset the action, although the program's handler has not run yet.
    // Install it again for the real delivery.
    if let (true, Ok(mut action)) = (handler.has(Handler::ONCE), exchange(signal, None)) {
        action.sa_sigaction = wrapper_address();
        let _ = exchange(signal, Some(&action));
    }
    errno::set(saved_errno);
}

/// Sends the deferred signals to this thread again. The kernel then runs the handlers, with the mask and the
/// alternate stack that the program asked for.
#[cold]
pub(super) fn deliver_deferred() {
    let (local, saved_errno) = (local(), errno::get());
    let deferred = local.deferred.swap(0, Relaxed);
    let held_back = local.held_back.swap(0, Relaxed);
    // SAFETY: `defer` wrote the record before the caller saw a deferred signal.
    let mut info = unsafe { (*local.deferred_info.get()).assume_init() };
    if deferred == bit(info.si_signo) && run_in_place(&mut info, held_back) {
        errno::set(saved_errno);
        return;
    }
    let pid = rustix::process::getpid().as_raw_pid() as usize;
    let tid = rustix::thread::gettid().as_raw_pid() as usize;
    for signal in (1..=64).filter(|&signal| deferred & bit(signal) != 0) {
        // Normally one signal is deferred, with its details. More arrive only under emulators such as valgrind,
        // which ignore the mask that `defer` sets in the context.
        let first = signal == info.si_signo;
        let call = if first { libc::SYS_rt_tgsigqueueinfo } else { libc::SYS_tgkill };
        // SAFETY: both calls read at most the record, which is alive.
        unsafe { real::syscall(call, pid, tid, signal as usize, &raw const info as usize, 0, 0) };
    }
    errno::set(saved_errno);
    change_mask(libc::SIG_UNBLOCK, held_back);
}

/// Drops the deferred signals in a forked child: they were sent to its parent.
pub fn forget_deferred() {
    if local().deferred.swap(0, Relaxed) != 0 {
        change_mask(libc::SIG_UNBLOCK, local().held_back.swap(0, Relaxed));
    }
}

/// Calls the handler of a deferred real-time signal directly, and returns whether it did. Sending the signal again
/// would queue it behind later ones of the same number, and so reorder them. A handler with `SA_ONSTACK` or
/// `SA_RESETHAND` needs the kernel, and is not called here.
fn run_in_place(info: &mut siginfo_t, held_back: u64) -> bool {
    let signal = info.si_signo;
    let is_plain = |action: &sigaction| {
        action.sa_sigaction == wrapper_address() && action.sa_flags & (libc::SA_ONSTACK | libc::SA_RESETHAND) == 0
    };
    let Some(action) = (signal >= libc::SIGRTMIN()).then(|| exchange(signal, None).ok()).flatten().filter(is_plain)
    else {
        return false;
    };
    let blocked = first_word(&action.sa_mask) | bit(signal);
    change_mask(libc::SIG_UNBLOCK, held_back & !blocked);
    let mut context = std::mem::MaybeUninit::<libc::ucontext_t>::zeroed();
    // SAFETY: the context is filled and never resumed, and both records outlive the handler.
    unsafe {
        libc::getcontext(context.as_mut_ptr());
        *(&raw mut (*context.as_mut_ptr()).uc_sigmask).cast::<u64>() &= !held_back;
        wrapper(signal, info, context.as_mut_ptr().cast());
    }
    change_mask(libc::SIG_UNBLOCK, held_back);
    true
}

fn first_word(signals: &libc::sigset_t) -> u64 {
    // SAFETY: a `sigset_t` starts with the word that holds all 64 signals.
    unsafe { *ptr::from_ref(signals).cast::<u64>() }
}

fn change_mask(how: c_int, signals: u64) -> u64 {
    let mut old = 0u64;
    let (new, out) = (&raw const signals as usize, &raw mut old as usize);
    // SAFETY: both pointers are to the 8 bytes that the call is told of.
    unsafe { real::syscall(libc::SYS_rt_sigprocmask, how as usize, new, out, 8, 0, 0) };
    old
}

/// Runs `body` with every signal blocked, which a thread or process started there inherits.
pub fn with_all_blocked<R>(body: impl FnOnce() -> R) -> R {
    let old = change_mask(libc::SIG_BLOCK, !RESERVED);
    let result = body();
    change_mask(libc::SIG_SETMASK, old);
    result
}

/// Runs a write of the library's own, such as a log line, and discards the `SIGPIPE` or `SIGXFSZ` that it raises.
/// Either would kill the program.
pub fn without_write_signals(write: impl FnOnce() -> Result<usize>) -> Result<usize> {
    let (old, mut pending) = (change_mask(libc::SIG_BLOCK, bit(libc::SIGPIPE) | bit(libc::SIGXFSZ)), 0u64);
    // SAFETY: the pointer is to the 8 bytes that the call is told of.
    let _ = unsafe { kernel::raw(libc::SYS_rt_sigpending, [&raw mut pending as usize, 8, 0, 0, 0]) };
    let result = write();
    let raised = match result {
        Err(Errno::PIPE) => bit(libc::SIGPIPE) & !pending,
        Err(Errno::FBIG) => bit(libc::SIGXFSZ) & !pending,
        _ => 0,
    };
    if raised != 0 {
        let zero = kernel::to_timespec(std::time::Duration::ZERO);
        // SAFETY: the pointers are to a set of 8 bytes and to a live timeout.
        let _ = unsafe {
            kernel::raw(libc::SYS_rt_sigtimedwait, [&raw const raised as usize, 0, &raw const zero as usize, 8, 0])
        };
    }
    change_mask(libc::SIG_SETMASK, old);
    result
}

/// Sends `SIGPIPE` to the calling thread, as a write to a broken connection does.
pub fn raise_broken_pipe() {
    // SAFETY: has no preconditions.
    unsafe { libc::raise(libc::SIGPIPE) };
}

fn exchange(signal: c_int, new: Option<&sigaction>) -> Result<sigaction> {
    // SAFETY: all-zero bytes are a valid `sigaction`, and both pointers are valid or null.
    unsafe {
        let mut old: sigaction = std::mem::zeroed();
        errno::check(real::sigaction(signal, new.map_or(ptr::null(), ptr::from_ref), &raw mut old))?;
        Ok(old)
    }
}

fn is_function(handler: sighandler_t) -> bool {
    ![libc::SIG_DFL, libc::SIG_IGN, libc::SIG_ERR, wrapper_address()].contains(&handler)
}

/// `sigaction` as the program sees it: installs a wrapped handler and returns the unwrapped one.
pub fn install(signal: c_int, new: Option<sigaction>, wraps: bool) -> Result<sigaction> {
    let Some(slot) = slot(signal) else { return exchange(signal, new.as_ref()) };
    let mut previous = Handler(slot.load(Acquire));
    let new = new.map(|mut action| {
        // A `vfork` child shares `HANDLERS` with its parent and must not change it, so its handler is not wrapped.
        if wraps && is_function(action.sa_sigaction) && process::owns_memory() {
            previous = Handler(slot.swap(Handler::new(action.sa_sigaction, action.sa_flags).0, AcqRel));
            action.sa_sigaction = wrapper_address();
            action.sa_flags |= libc::SA_SIGINFO;
        }
        action
    });
    let mut old = exchange(signal, new.as_ref())?;
    previous.unwrap_into(&mut old);
    Ok(old)
}

/// Wraps the handler that a libc function such as `signal` has just installed without passing through our
/// `sigaction` hook. `returned` is the previous handler as that function returned it. The result is what the
/// program should get instead.
pub fn rewrap(signal: c_int, returned: sighandler_t, wraps: bool) -> sighandler_t {
    let Some(slot) = slot(signal) else { return returned };
    let (previous, saved_errno) = (Handler(slot.load(Acquire)), errno::get());
    match exchange(signal, None) {
        Ok(action) if is_function(action.sa_sigaction) => drop(install(signal, Some(action), wraps)),
        Ok(mut action) if action.sa_sigaction == wrapper_address() => {
            previous.unwrap_into(&mut action);
            slot.store(Handler::new(action.sa_sigaction, action.sa_flags).0, Release);
        }
        _ => {}
    }
    errno::set(saved_errno);
    if returned == wrapper_address() { previous.address() } else { returned }
}

/// Whether the calling thread is inside a signal handler, where it must not call anything that allocates.
pub fn is_in_handler() -> bool {
    let (running, frame) = &local().running_handler;
    let signal = running.load(Relaxed) as c_int;
    // After a `siglongjmp` out of the handler, its frame is gone and its signal is unblocked.
    let is_unblocked = || {
        change_mask(libc::SIG_BLOCK, 0) & bit(signal) == 0
            && exchange(signal, None).is_ok_and(|action| action.sa_flags & libc::SA_NODEFER == 0)
    };
    signal != 0 && (&raw const signal).addr() < frame.load(Relaxed) && !is_unblocked()
}

/// Whether a signal has come during this critical section, whose handler is yet to run.
#[inline(always)]
pub fn is_any_deferred() -> bool {
    local().deferred.load(Relaxed) != 0
}

/// How many signal handlers have run on this thread, modulo 2^32.
pub fn handlers_run() -> u32 {
    local().handlers_run.load(Relaxed)
}

/// Tells a waiting call whether a handler has run on its thread since the call began to wait.
#[derive(Clone, Copy)]
pub struct Interruptions {
    restartable: bool,
    ignored: u64,
}

/// Whether every handler that ran during the thread's last wait has `SA_RESTART`.
pub fn all_restart() -> bool {
    local().unrestartable.load(Relaxed) == 0
}

impl Interruptions {
    /// Starts to record the handlers that run on this thread. If `restartable`, handlers with `SA_RESTART` do not
    /// end the call. Nor do signals in `mask`, which the program has blocked for the call.
    pub fn watch(restartable: bool, mask: Option<&libc::sigset_t>) -> Self {
        local().handled.store(0, Relaxed);
        local().unrestartable.store(0, Relaxed);
        Self { restartable, ignored: mask.map_or(0, first_word) }
    }

    /// Makes any handler end the call. The kernel does not restart a call that has already transferred bytes.
    pub fn forbid_restart(&mut self) {
        self.restartable = false;
    }

    /// Whether a handler has run that ends the call.
    pub fn occurred(self) -> bool {
        let signals = if self.restartable { &local().unrestartable } else { &local().handled };
        signals.load(Relaxed) & !self.ignored != 0
    }

    pub fn has_any_run(self) -> bool {
        local().handled.load(Relaxed) != 0
    }

    /// Whether to repeat a system call that has returned `EINTR`, because every handler that ran has `SA_RESTART`.
    pub fn allow_restart(self) -> bool {
        self.restartable && !self.occurred()
    }
}
