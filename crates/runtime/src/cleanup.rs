//! glibc's chain of clean-up routines, which cancellation runs, and `longjmp` too for the frames that it passes.
#![allow(unsafe_code)]

use libc::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

pub type Routine = unsafe extern "C-unwind" fn(*mut c_void);

/// glibc's `struct _pthread_cleanup_buffer`.
#[repr(C)]
pub struct CleanupBuffer {
    routine: Routine,
    argument: *mut c_void,
    cancel_type: MaybeUninit<c_int>,
    previous: *mut CleanupBuffer,
}

unsafe extern "C-unwind" {
    pub fn _pthread_cleanup_push(buffer: *mut CleanupBuffer, routine: Routine, argument: *mut c_void);
    /// Makes the buffer's predecessor the head of the chain, whatever the head was.
    pub fn _pthread_cleanup_pop(buffer: *mut CleanupBuffer, execute: c_int);
    /// The linker puts these two at the start of this library, and at the end of its code.
    static __ehdr_start: u8;
    static _etext: u8;
}

extern "C-unwind" fn nothing(_: *mut c_void) {}

/// The head of a thread's chain at some moment.
#[derive(Clone, Copy, PartialEq)]
pub struct Chain(*mut CleanupBuffer);

impl Chain {
    #[inline]
    pub fn current() -> Self {
        let mut buffer = MaybeUninit::<CleanupBuffer>::uninit();
        // SAFETY: the buffer outlives its registration, which fills it.
        unsafe {
            _pthread_cleanup_push(buffer.as_mut_ptr(), nothing, ptr::null_mut());
            _pthread_cleanup_pop(buffer.as_mut_ptr(), 0);
            Self((*buffer.as_ptr()).previous)
        }
    }

    /// # Safety
    /// Every buffer of the chain must be alive.
    unsafe fn install(self) {
        let (argument, cancel_type) = (ptr::null_mut(), MaybeUninit::uninit());
        // SAFETY: the same contract as this function's.
        unsafe {
            _pthread_cleanup_pop(&mut CleanupBuffer { routine: nothing, argument, cancel_type, previous: self.0 }, 0)
        }
    }

    /// The rest of the chain, if its head is a routine of ours.
    ///
    /// # Safety
    /// As for `install`.
    unsafe fn behind_ours(self) -> Option<Self> {
        let code = (&raw const __ehdr_start).addr()..(&raw const _etext).addr();
        // SAFETY: the same contract as this function's.
        unsafe { self.0.as_ref() }
            .filter(|head| code.contains(&(head.routine as usize)))
            .map(|head| Self(head.previous))
    }

    /// Takes our routines off the top of the calling thread's chain, and returns whether there were any.
    #[inline]
    pub fn unlink_ours() -> bool {
        // SAFETY: the buffers in the thread's chain are alive.
        unsafe {
            let rests = std::iter::successors(Self::current().behind_ours(), |rest| rest.behind_ours());
            rests.last().map(|rest| rest.install()).is_some()
        }
    }

    /// Makes this the calling thread's chain again if it began with a routine of ours. Returns whether it had changed.
    ///
    /// # Safety
    /// As for `install`.
    pub unsafe fn restore(self) -> bool {
        // SAFETY: the same contract as this function's.
        unsafe {
            let has_changed = self.behind_ours().is_some() && Self::current() != self;
            if has_changed {
                self.install();
            }
            has_changed
        }
    }
}
