//! The library's per-thread state, which signal handlers can reach too.
//!
//! `thread_local!` goes through `__tls_get_addr` in a shared library, which may allocate. This
//! block uses the initial-exec model instead: it exists, zeroed, before the thread runs.
#![allow(unsafe_code)]

use std::arch::{asm, global_asm};
use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, AtomicUsize};

/// Fields are atomics because a signal handler may run between any two instructions.
#[repr(C)]
pub struct ThreadState {
    /// How many critical sections are open. Signal handlers wait until it is zero.
    pub(super) depth: AtomicU32,
    /// While the thread arms and re-checks before a sleep: one more than the index of its gate generation.
    /// Otherwise zero.
    pub gate_ticket: AtomicU32,
    /// The address of the `gate::Audience` whose socket the thread is arming or re-checking, or zero.
    pub own_audience: AtomicUsize,
    /// Signals that arrived inside a critical section.
    pub(super) deferred: AtomicU64,
    /// Signals that `signal::defer` has blocked, and that must be unblocked when the critical section ends.
    pub(super) held_back: AtomicU64,
    /// Signals whose handler has run, and those among them without `SA_RESTART`.
    pub(super) handled: AtomicU64,
    pub(super) unrestartable: AtomicU64,
    pub(super) handlers_run: AtomicU32,
    /// The signal whose handler is running, or zero, and an address in the frame that has called it. A handler that
    /// jumps away leaves them set.
    pub(super) running_handler: (AtomicU32, AtomicUsize),
    /// Not zero if a handler that has not returned has saved its context, and so may have switched to another stack.
    pub(super) has_suspended_handler: AtomicU32,
    /// See `signal::before_context_is_saved`.
    pub(super) parked_calls: AtomicU32,
    /// What we know of `SIGBUS` in the thread's mask. See `signal::bus`.
    pub(super) bus: AtomicU32,
    /// The signals that `signal::block_for_fork` has blocked.
    pub(super) blocked_for_fork: AtomicU64,
    /// The id under which the thread has deposited the locks of its fork, or zero.
    pub(super) forking_as: AtomicI32,
    /// The `depth` at which handlers may run during that fork, or zero.
    pub(super) fork_depth: AtomicU32,
    /// The id of the thread that `deferred` was sent to. A forked child has another.
    pub(super) deferred_for: AtomicI32,
    kernel_calls: AtomicU32,
    /// When the thread last ended a wait that had lasted, in ticks.
    pub(super) woke_at: AtomicU64,
    /// Not zero if it has since taken its time, and then woken a peer. See `spin::note_peer_woken`.
    pub(super) is_unhurried: AtomicU32,
    /// When a yield last found that nobody else wanted the core, in ticks.
    pub(super) core_idle_at: AtomicU64,
    /// How many yields in a row have found that.
    pub(super) lone_yields: AtomicU32,
    /// Not zero if the last yield has let another thread run.
    pub(super) has_lost_core: AtomicU32,
    /// The details of the first deferred signal.
    pub(super) deferred_info: UnsafeCell<MaybeUninit<libc::siginfo_t>>,
}

global_asm!(
    ".pushsection .tbss,\"awT\",@nobits",
    ".balign 16",
    ".globl rsrs_thread_local",
    ".hidden rsrs_thread_local",
    ".type rsrs_thread_local,@tls_object",
    "rsrs_thread_local:",
    ".zero {size}",
    ".popsection",
    size = const size_of::<ThreadState>(),
);

/// The calling thread's state. `ThreadState` is not `Sync`, so the reference cannot leave the thread.
#[inline(always)]
pub fn local() -> &'static ThreadState {
    let address: *const ThreadState;
    // SAFETY: this is the platform's initial-exec sequence for the symbol above, which has the size
    // and alignment of `ThreadState`; all-zero bytes are a valid `ThreadState`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "mov {0}, qword ptr fs:[0]",
            "add {0}, qword ptr [rip + rsrs_thread_local@gottpoff]",
            out(reg) address,
            options(pure, nomem, nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "mrs {0}, tpidr_el0",
            "adrp {1}, :gottprel:rsrs_thread_local",
            "ldr {1}, [{1}, :gottprel_lo12:rsrs_thread_local]",
            "add {0}, {0}, {1}",
            out(reg) address,
            out(reg) _,
            options(pure, nomem, nostack),
        );
        &*address
    }
}

/// Records that the thread has made a system call, such as a write to a pipe, that may have made a kernel
/// descriptor ready. Its next `poll` or `epoll_wait` then asks the kernel, even if a fast socket is ready.
#[inline(always)]
pub fn note_kernel_call() {
    local().kernel_calls.store(kernel_calls().wrapping_add(1), Relaxed);
}

#[inline(always)]
pub fn kernel_calls() -> u32 {
    local().kernel_calls.load(Relaxed)
}

/// A number that tells the running threads apart, and is never zero. A `vfork` child has that of the thread which
/// called `vfork`.
#[inline(always)]
pub fn identity() -> usize {
    std::ptr::from_ref(local()).addr()
}

/// The processor that runs the calling thread.
pub fn current_cpu() -> u32 {
    // SAFETY: takes no arguments and has no preconditions.
    unsafe { libc::sched_getcpu() as u32 }
}
