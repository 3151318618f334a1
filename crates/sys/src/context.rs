//! The registers and the signal mask of the code that a signal has interrupted.
#![allow(unsafe_code)]

use libc::ucontext_t;

/// What the thread goes on with when the handler returns.
#[derive(Clone, Copy)]
pub struct Interrupted(*mut ucontext_t);

impl Interrupted {
    /// # Safety
    /// The kernel must have passed `context` to a handler that runs on this thread for as long as the result is used.
    pub unsafe fn new(context: *mut ucontext_t) -> Self {
        Self(context)
    }

    fn counter(self) -> *mut usize {
        // SAFETY: the context is alive.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            return (&raw mut (*self.0).uc_mcontext.gregs[libc::REG_RIP as usize]).cast();
            #[cfg(target_arch = "aarch64")]
            return (&raw mut (*self.0).uc_mcontext.pc).cast();
        }
    }

    /// The address of the next instruction.
    pub(super) fn position(self) -> usize {
        // SAFETY: the context is alive.
        unsafe { *self.counter() }
    }

    /// # Safety
    /// The code at `address` must be able to go on with the interrupted code's registers.
    pub(super) unsafe fn continue_at(self, address: usize) {
        // SAFETY: the context is alive.
        unsafe { *self.counter() = address }
    }

    /// If the interrupted code is a function without a frame that was called from `caller`, makes it return zero.
    ///
    /// # Safety
    /// Its stack must be readable, and such a function must have changed no register that its caller keeps.
    pub(super) unsafe fn return_zero_to(self, caller: usize) -> bool {
        // SAFETY: the context is alive, and the caller vouches for the rest.
        unsafe {
            let machine = &mut (*self.0).uc_mcontext;
            #[cfg(target_arch = "x86_64")]
            {
                if *(machine.gregs[libc::REG_RSP as usize] as *const usize) != caller {
                    return false;
                }
                machine.gregs[libc::REG_RSP as usize] += size_of::<usize>() as i64;
                machine.gregs[libc::REG_RAX as usize] = 0;
            }
            #[cfg(target_arch = "aarch64")]
            {
                if machine.regs[30] as usize != caller {
                    return false;
                }
                machine.regs[0] = 0;
            }
            self.continue_at(caller);
        }
        true
    }

    /// Adds `signals` to the mask, and returns those that were not in it.
    pub fn block(self, signals: u64) -> u64 {
        // SAFETY: the context is alive, and the first word of its mask holds all 64 signals.
        let mask = unsafe { &mut *(&raw mut (*self.0).uc_sigmask).cast::<u64>() };
        let added = signals & !*mask;
        *mask |= added;
        added
    }
}
