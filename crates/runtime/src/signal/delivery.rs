//! The wrapper: it runs a handler at once, or defers it to the end of the thread's critical section.
#![allow(unsafe_code)]

use super::actions::{HAVE_OUR_FLAG, KernelAction, exchange, wrap_installed};
use super::bus;
use super::interruptions::note_handler_run;
use super::mask::{FAULTS, RESERVED, bit, change_mask, send_again};
use super::stubs::{Handler, STUB_BYTES, STUBS};
use crate::cleanup::Chain;
use crate::thread::local;
use libc::{SIG_DFL, SIG_IGN, SIGBUS, SIGSEGV, c_int, c_void, sighandler_t, siginfo_t};
use rustix::thread::gettid;
use std::arch::global_asm;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use sys::context::Interrupted;
use sys::real::symbols;
use sys::{blocking, copy, errno};

macro_rules! define_stubs {
    ($stub:literal, $common:literal) => {
        global_asm!(
            ".pushsection .text.rsrs_signal_stubs,\"ax\",@progbits",
            ".globl rsrs_signal_stubs",
            ".hidden rsrs_signal_stubs",
            ".type rsrs_signal_stubs,@function",
            ".balign {bytes}",
            "rsrs_signal_stubs:",
            ".cfi_startproc",
            ".set .Lindex, 0",
            ".rept {count}",
            $stub,
            ".balign {bytes}",
            ".set .Lindex, .Lindex + 1",
            ".endr",
            "2:",
            $common,
            ".cfi_endproc",
            ".size rsrs_signal_stubs, . - rsrs_signal_stubs",
            ".popsection",
            bytes = const STUB_BYTES,
            count = const STUBS,
            wrapper = sym wrapper,
        );
    };
}

#[cfg(target_arch = "x86_64")]
define_stubs!("mov ecx, offset .Lindex; jmp 2f", "lea r8, [rsp + 8]; jmp {wrapper}");
#[cfg(target_arch = "aarch64")]
define_stubs!("mov x3, .Lindex; b 2f", "add x4, sp, 128; b {wrapper}");

/// The stub adds the last two arguments: its index, and where the context would be if the kernel had called it.
unsafe extern "C-unwind" fn wrapper(
    signal: c_int,
    info: *mut siginfo_t,
    context: *mut c_void,
    stub: usize,
    kernels_context: *mut c_void,
) {
    let handler = Handler::of_stub(stub);
    if context != kernels_context {
        // SAFETY: another handler chains to this one, and passes what it takes. The records may be anything else.
        return unsafe { call(handler, signal, info, context) };
    }
    // SAFETY: the kernel has passed both records.
    let (details, interrupted) = unsafe { (&*info, Interrupted::new(context.cast())) };
    let is_in_section = local().depth.load(Relaxed) != 0;
    if is_in_section && [SIGBUS, SIGSEGV].contains(&signal) && details.si_code > 0 && copy::abandon(interrupted) {
        return undo_reset(signal, handler);
    }
    if signal == SIGBUS && bus::act_for_kernel(handler, details, interrupted) {
        return;
    }
    if is_in_section && FAULTS & bit(signal) == 0 && !has_unwrapped_handler(signal) {
        if !is_inside_open_fork() {
            return defer(signal, handler, details, interrupted);
        }
        // SAFETY: as above.
        return outside_fork(|| unsafe { run(handler, signal, info, context) });
    }
    blocking::give_up_unless_made(interrupted);
    // SAFETY: as above.
    unsafe { run(handler, signal, info, context) }
}

/// Whether the thread is in libc's part of a fork that admits handlers, and is not the child.
fn is_inside_open_fork() -> bool {
    let local = local();
    local.fork_depth.load(Relaxed) == local.depth.load(Relaxed)
        && local.forking_as.load(Relaxed) == gettid().as_raw_pid()
}

/// Whether the thread that is forking may be in a handler. One that jumps away leaves this set until the next fork.
pub(crate) static MAY_FORK_BE_INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Runs `body` as if the fork's locks were another thread's. Another signal may come between any two steps.
pub(crate) fn outside_fork(body: impl FnOnce()) {
    let local = local();
    let (fork_depth, forking_as) = (local.fork_depth.load(Relaxed), local.forking_as.load(Relaxed));
    let depth = local.depth.swap(0, SeqCst);
    local.fork_depth.store(0, SeqCst);
    local.forking_as.store(0, SeqCst);
    let before = MAY_FORK_BE_INTERRUPTED.swap(true, SeqCst);
    body();
    MAY_FORK_BE_INTERRUPTED.store(before, SeqCst);
    local.forking_as.store(forking_as, SeqCst);
    local.fork_depth.store(fork_depth, SeqCst);
    local.depth.store(depth, SeqCst);
}

/// Such a handler may have ended in a jump to our stub. Sending the signal again would run it twice.
fn has_unwrapped_handler(signal: c_int) -> bool {
    exchange(signal, None).is_ok_and(|action| action.handler > SIG_IGN && Handler::behind(action.handler).is_none())
}

/// # Safety
/// The records must be what the handler expects.
unsafe fn call(handler: Handler, signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    type Function = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);
    match handler.address() {
        SIG_DFL => bus::take_default_action(None),
        SIG_IGN => {}
        // SAFETY: the program installed this address as a handler. One that takes only the signal number ignores the
        // other two registers.
        address => unsafe { std::mem::transmute::<sighandler_t, Function>(address)(signal, info, context) },
    }
}

/// The handler may switch to another stack, and return much later or never. So what must be put back is kept in this frame.
///
/// # Safety
/// As for `call`.
unsafe fn run(handler: Handler, signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let (local, chain) = (local(), Chain::current());
    if handler.has(Handler::ONCE) {
        if !handler.has(Handler::WANTS_INFO) {
            HAVE_OUR_FLAG.fetch_or(bit(signal), Relaxed);
        }
        if signal == SIGBUS {
            wrap_installed(SIGBUS);
        }
    }
    let ((running, frame), own_frame) = (&local.running_handler, (&raw const chain).addr());
    let outer = (running.swap(signal as u32, Relaxed), frame.swap(own_frame, Relaxed));
    // The handler has a mask of its own.
    let (bus, had_suspended) = (local.bus.swap(bus::UNKNOWN, Relaxed), local.has_suspended_handler.load(Relaxed));
    // SAFETY: the same contract as this function's.
    unsafe { call(handler, signal, info, context) };
    local.bus.store(bus, Relaxed);
    running.store(outer.0, Relaxed);
    // Otherwise another handler has begun meanwhile, and has not returned.
    if frame.swap(outer.1, Relaxed) == own_frame {
        local.has_suspended_handler.store(had_suspended, Relaxed);
    }
    // SAFETY: the interrupted frames are about to go on.
    if unsafe { chain.restore() } {
        local.parked_calls.store(parked_calls().saturating_sub(1) as u32, Relaxed);
    }
    note_handler_run(signal, handler.has(Handler::RESTART));
}

/// Called when the program saves its context, with `setjmp` or the like.
///
/// If it does that in a handler which has interrupted a call of ours, it may jump to another stack and come back. The
/// jump must not clean the call up then, so the call is *parked* until the handler returns.
#[inline]
pub fn before_context_is_saved() {
    let local = local();
    if local.depth.load(Relaxed) == 0 && Chain::unlink_ours() {
        local.parked_calls.fetch_add(1, Relaxed);
    }
    if local.running_handler.0.load(Relaxed) != 0 {
        if is_in_handler() {
            local.has_suspended_handler.store(1, Relaxed);
        } else {
            local.running_handler.0.store(0, Relaxed);
        }
    }
}

/// How many calls of this thread wait for a handler that may never return.
pub fn parked_calls() -> usize {
    local().parked_calls.load(Relaxed) as usize
}

/// Whether a signal handler may have interrupted the calling thread in `malloc`, so that it must not allocate.
pub fn is_in_handler() -> bool {
    let (running, frame) = &local().running_handler;
    let signal = running.load(Relaxed) as c_int;
    // After a `siglongjmp` out of the handler, its frame is gone and its signal is unblocked.
    let is_unblocked = || {
        change_mask(libc::SIG_BLOCK, 0) & bit(signal) == 0
            && exchange(signal, None).is_ok_and(|action| action.flags & libc::SA_NODEFER == 0)
    };
    local().has_suspended_handler.load(Relaxed) != 0
        || (signal != 0 && (&raw const signal).addr() < frame.load(Relaxed) && !is_unblocked())
}

/// With `SA_RESETHAND` the kernel has just reset the action, although the program's handler has not run.
fn undo_reset(signal: c_int, handler: Handler) {
    if handler.has(Handler::ONCE)
        && let (Ok(mut action), Some(stub)) = (exchange(signal, None), handler.stub())
    {
        action.handler = stub;
        let _ = exchange(signal, Some(&action));
    }
}

/// Saves the signal for [`deliver_deferred`], and blocks all others until then, so that they stay pending in the
/// kernel.
fn defer(signal: c_int, handler: Handler, info: &siginfo_t, interrupted: Interrupted) {
    let local = local();
    // If a second signal interrupted this function, it would change the mask in its own saved context, which our
    // return would then overwrite. So block signals first.
    change_mask(libc::SIG_BLOCK, !(FAULTS | RESERVED));
    if local.deferred.fetch_or(bit(signal), Relaxed) == 0 {
        // SAFETY: with signals blocked, nothing else touches `deferred_info`.
        unsafe { (*local.deferred_info.get()).write(*info).si_signo = signal };
        local.deferred_for.store(gettid().as_raw_pid(), Relaxed);
    }
    local.held_back.fetch_or(interrupted.block(!(FAULTS | RESERVED)), Relaxed);
    undo_reset(signal, handler);
}

/// Whether a signal has come during this critical section, whose handler is yet to run.
#[inline(always)]
pub fn is_any_deferred() -> bool {
    local().deferred.load(Relaxed) != 0
}

/// Sends the deferred signals to this thread again. The kernel then runs the handlers, with the mask and the
/// alternate stack that the program asked for.
#[cold]
pub fn deliver_deferred() {
    let (local, saved_errno) = (local(), errno::get());
    let deferred = local.deferred.swap(0, Relaxed);
    let held_back = local.held_back.swap(0, Relaxed);
    // SAFETY: `defer` wrote the record before the caller saw a deferred signal.
    let mut info = unsafe { (*local.deferred_info.get()).assume_init() };
    if deferred == bit(info.si_signo) && run_in_place(&mut info, held_back) {
        errno::set(saved_errno);
        return;
    }
    // Normally one signal is deferred, with its details. More arrive only under emulators such as valgrind, which ignore
    // the mask that `defer` sets in the context.
    for signal in (1..=64).filter(|&signal| deferred & bit(signal) != 0) {
        send_again(signal, Some(&info).filter(|info| info.si_signo == signal));
    }
    change_mask(libc::SIG_UNBLOCK, held_back);
}

/// Drops the deferred signals in a forked child, if they were sent to its parent.
pub fn forget_deferred() {
    if is_any_deferred() && local().deferred_for.load(Relaxed) != gettid().as_raw_pid() {
        local().deferred.store(0, Relaxed);
        change_mask(libc::SIG_UNBLOCK, local().held_back.swap(0, Relaxed));
    }
}

/// Calls the handler of a deferred real-time signal directly, and returns whether it did. Sending the signal again
/// would queue it behind later ones of the same number, and so reorder them. A handler with `SA_ONSTACK` or
/// `SA_RESETHAND` needs the kernel, and is not called here.
fn run_in_place(info: &mut siginfo_t, held_back: u64) -> bool {
    let signal = info.si_signo;
    let is_plain = |action: &KernelAction| action.flags & (libc::SA_ONSTACK | libc::SA_RESETHAND) == 0;
    let action = (signal >= libc::SIGRTMIN()).then(|| exchange(signal, None).ok()).flatten().filter(is_plain);
    let Some((handler, mask)) = action.and_then(|action| Some((Handler::behind(action.handler)?, action.mask))) else {
        return false;
    };
    change_mask(libc::SIG_UNBLOCK, held_back & !(mask | bit(signal)));
    let mut context = std::mem::MaybeUninit::<libc::ucontext_t>::zeroed();
    // SAFETY: the context is filled and never resumed, and both records outlive the handler.
    unsafe {
        symbols::getcontext.call([context.as_mut_ptr() as usize, 0, 0, 0, 0, 0, 0]);
        *(&raw mut (*context.as_mut_ptr()).uc_sigmask).cast::<u64>() &= !held_back;
        run(handler, signal, info, context.as_mut_ptr().cast());
    }
    change_mask(libc::SIG_UNBLOCK, held_back);
    true
}
