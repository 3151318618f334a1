//! Starts a thread of the library's own.
//!
//! `std::thread` calls the program's allocator from the new thread, and glibc then reserves 64 MiB for it.
#![allow(unsafe_code)]

use crate::{critical, signal};
use libc::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use sys::{Result, errno};

/// If the program's own threads have all ended, its exit handlers run on this stack.
const STACK_BYTES: usize = 1 << 20;

/// An address at the top of the last thread's stack, which glibc keeps for the next.
static LAST_STACK_TOP: AtomicUsize = AtomicUsize::new(0);

/// Nearly all of that stack, and nothing else.
pub(super) fn last_stack() -> Range<usize> {
    let top = LAST_STACK_TOP.load(Relaxed);
    top.saturating_sub(STACK_BYTES - STACK_BYTES / 64)..top
}

/// Runs `body` in a detached thread with all signals blocked. It allocates, so a signal handler must not call it.
pub fn spawn(body: fn()) -> Result<()> {
    extern "C" fn start(body: *mut c_void) -> *mut c_void {
        // SAFETY: `spawn` has passed this function pointer.
        (unsafe { std::mem::transmute::<*mut c_void, fn()>(body) })();
        std::ptr::null_mut()
    }
    // SAFETY: the attributes are initialised before their use, and destroyed after it.
    let create = |stack_bytes: Option<usize>| unsafe {
        let (mut attributes, mut thread) = (MaybeUninit::uninit(), 0);
        libc::pthread_attr_init(attributes.as_mut_ptr());
        libc::pthread_attr_setdetachstate(attributes.as_mut_ptr(), libc::PTHREAD_CREATE_DETACHED);
        stack_bytes.map(|bytes| libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), bytes));
        let code = libc::pthread_create(&raw mut thread, attributes.as_ptr(), start, body as *mut c_void);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
        // glibc puts a thread's descriptor at the top of its stack.
        if code == 0 {
            LAST_STACK_TOP.store(thread as usize, Relaxed);
        }
        code
    };
    let code = critical::shielded(|| {
        signal::with_all_blocked(|| match create(Some(STACK_BYTES)) {
            // The program's thread-local variables do not fit into our stack.
            libc::EINVAL => create(None),
            code => code,
        })
    });
    if code == 0 { Ok(()) } else { Err(errno::from_code(code)) }
}

pub fn current() -> libc::pthread_t {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() }
}

/// Has `action` called when the calling thread returns, exits or is cancelled. Returns whether that has worked.
pub fn at_thread_end(action: fn()) -> bool {
    extern "C" fn run(action: *mut c_void) {
        // SAFETY: `at_thread_end` has stored this function pointer.
        (unsafe { std::mem::transmute::<*mut c_void, fn()>(action) })();
    }
    let mut key = 0;
    // SAFETY: the key is used only after it has been made.
    unsafe {
        libc::pthread_key_create(&raw mut key, Some(run)) == 0
            && libc::pthread_setspecific(key, action as *mut c_void) == 0
    }
}
