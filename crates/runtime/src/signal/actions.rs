//! Puts stubs in place of handlers on their way to the kernel, and handlers in place of stubs on their way back.
#![allow(unsafe_code)]

use super::mask::{RESERVED, bit};
use super::stubs::Handler;
use libc::{SA_SIGINFO, SIG_DFL, SIG_ERR, SIG_IGN, c_int, sighandler_t};
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use sys::{Result, kernel};

static IS_WRAPPING: AtomicBool = AtomicBool::new(false);
/// Whether `SIGBUS` gets a stub even if the program has no handler for it. See `bus.rs`.
pub(super) static CATCHES_BUS: AtomicBool = AtomicBool::new(false);
/// Signals that `SA_RESETHAND` has reset to their default, with an `SA_SIGINFO` of ours left in the flags.
pub(super) static HAVE_OUR_FLAG: AtomicU64 = AtomicU64::new(0);

/// False while the process has made no TCP socket.
#[inline(always)]
pub fn is_wrapping() -> bool {
    IS_WRAPPING.load(SeqCst)
}

/// libc's form of a signal's action, or the kernel's.
pub trait Action: Copy {
    fn restorer(&mut self) -> &mut usize;
    fn handler_and_flags(&mut self) -> (&mut sighandler_t, &mut c_int);
}

impl Action for libc::sigaction {
    fn restorer(&mut self) -> &mut usize {
        // SAFETY: the field is a nullable pointer, which nobody calls through this copy.
        unsafe { &mut *(&raw mut self.sa_restorer).cast() }
    }

    fn handler_and_flags(&mut self) -> (&mut sighandler_t, &mut c_int) {
        (&mut self.sa_sigaction, &mut self.sa_flags)
    }
}

/// The argument of `rt_sigaction`.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C)]
pub struct KernelAction {
    pub(super) handler: sighandler_t,
    pub(super) flags: c_int,
    high_flags: c_int,
    restorer: usize,
    pub(super) mask: u64,
}

impl Action for KernelAction {
    fn restorer(&mut self) -> &mut usize {
        &mut self.restorer
    }

    fn handler_and_flags(&mut self) -> (&mut sighandler_t, &mut c_int) {
        (&mut self.handler, &mut self.flags)
    }
}

/// Goes straight to the kernel, because another library may keep a table of its own behind `sigaction`.
pub(super) fn exchange(signal: c_int, new: Option<&KernelAction>) -> Result<KernelAction> {
    let (new, mut old) = (new.map_or(ptr::null(), ptr::from_ref), KernelAction::default());
    // SAFETY: both pointers are null or to a live action.
    unsafe { kernel::raw(libc::SYS_rt_sigaction, [signal as usize, new as usize, &raw mut old as usize, 8, 0]) }?;
    Ok(old)
}

const SA_RESTORER: c_int = 0x0400_0000;

/// Where a stub returns to if libc has never set its action, which then has no such address. Debuggers and unwinders know
/// these instructions.
#[unsafe(naked)]
unsafe extern "C" fn return_from_signal() {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!("mov rax, {}", "syscall", const libc::SYS_rt_sigreturn);
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!("mov x8, {}", "svc 0", const libc::SYS_rt_sigreturn);
}

pub(super) fn unwrapped<A: Action>(mut action: A) -> A {
    if *action.restorer() == return_from_signal as *const () as usize {
        *action.restorer() = 0;
        *action.handler_and_flags().1 &= !SA_RESTORER;
    }
    let (address, flags) = action.handler_and_flags();
    if let Some(handler) = Handler::behind(*address) {
        *address = handler.address();
        if !handler.has(Handler::WANTS_INFO) {
            *flags &= !SA_SIGINFO;
        }
    }
    action
}

fn wrapped<A: Action>(signal: c_int, action: A) -> A {
    let mut action = unwrapped(action);
    let (address, flags) = action.handler_and_flags();
    let needs_stub = match *address {
        SIG_DFL | SIG_IGN => signal == libc::SIGBUS && CATCHES_BUS.load(SeqCst),
        address => address != SIG_ERR,
    };
    if let Some(stub) = needs_stub.then(|| Handler::new(*address, *flags).stub()).flatten() {
        let lacks_restorer = *address <= SIG_IGN && *flags & SA_RESTORER == 0;
        (*address, *flags) = (stub, *flags | SA_SIGINFO);
        if lacks_restorer {
            *flags |= SA_RESTORER;
            *action.restorer() = return_from_signal as *const () as usize;
        }
    }
    action
}

/// Wraps the handler that the kernel has. Returns its action if that was needed.
pub(super) fn wrap_installed(signal: c_int) -> Option<KernelAction> {
    let mut expected = exchange(signal, None).ok()?;
    let mut wanted = Some(wrapped(signal, expected)).filter(|&wanted| wanted != expected)?;
    loop {
        let replaced = exchange(signal, Some(&wanted)).ok()?;
        if replaced == expected {
            return Some(wanted);
        }
        // Another thread has installed this one meanwhile, and it must stand.
        (expected, wanted) = (wanted, wrapped(signal, replaced));
    }
}

/// Wraps every handler, and yields those that had not been.
pub(super) fn wrap_all() -> impl Iterator<Item = (c_int, KernelAction)> {
    (1..=64).filter(|&signal| RESERVED & bit(signal) == 0).filter_map(|signal| Some((signal, wrap_installed(signal)?)))
}

/// Called before the process's first socket is followed.
pub fn begin_wrapping() {
    IS_WRAPPING.store(true, SeqCst);
    wrap_all().for_each(drop);
}

/// Makes a `sigaction` call of the program's. `change` gets the action to install, and returns whether it has worked.
///
/// # Safety
/// The pointers must be null or valid.
pub unsafe fn around_change<A: Action>(
    signal: c_int,
    new: *const A,
    old: *mut A,
    change: impl FnOnce(*const A) -> bool,
) {
    // SAFETY: the same contract as this function's.
    let replacement = (is_wrapping() && !new.is_null()).then(|| wrapped(signal, unsafe { new.read_unaligned() }));
    if !change(replacement.as_ref().map_or(new, ptr::from_ref)) || !is_wrapping() {
        return;
    }
    if !old.is_null() {
        // SAFETY: the same contract as this function's.
        let mut action = unwrapped(unsafe { old.read_unaligned() });
        let (address, flags) = action.handler_and_flags();
        if *address == SIG_DFL && HAVE_OUR_FLAG.load(Relaxed) & bit(signal) != 0 {
            *flags &= !SA_SIGINFO;
        }
        // SAFETY: as above.
        unsafe { old.write_unaligned(action) };
    }
    if !new.is_null() {
        HAVE_OUR_FLAG.fetch_and(!bit(signal), Relaxed);
        // Another thread has begun to wrap, and may have passed this signal already.
        if replacement.is_none() {
            wrap_installed(signal);
        }
    }
}

/// Wraps the handler that a libc function such as `signal` has just installed without passing through our
/// `sigaction` hook. `returned` is the previous handler as that function returned it. The result is what the
/// program should get instead.
pub fn rewrap(signal: c_int, returned: sighandler_t) -> sighandler_t {
    if !is_wrapping() {
        return returned;
    }
    wrap_installed(signal);
    Handler::behind(returned).map_or(returned, Handler::address)
}
