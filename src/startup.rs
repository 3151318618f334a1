//! What happens when the library is loaded.

use super::namesakes;
use super::neighbours::{self, Neighbour};
use libc::{c_int, c_void, dl_phdr_info};
use once_cell::race::OnceBox;
use runtime::log::{self, Level};
use runtime::settings::settings;
use socket::process::{after_fork_in_child, after_fork_in_parent, before_exit, before_fork};
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use sys::real::{self, ForkHandler, symbols};
use sys::{clock, elf, process};

unsafe extern "C" {
    fn __cxa_atexit(handler: extern "C" fn(*mut c_void), argument: *mut c_void, library: *mut c_void) -> c_int;
}

static STARTED: AtomicBool = AtomicBool::new(false);
static HAS_FORK_HANDLERS: AtomicBool = AtomicBool::new(false);

#[cfg(not(test))]
#[ctor::ctor(unsafe)]
fn at_load() {
    // First, because until then the library may be hidden from the list of modules.
    ensure();
    // SAFETY: the loader runs constructors one at a time, and after all relocations.
    unsafe { super::newer_calls::withdraw_the_missing() };
}

/// Another library's constructor may open a socket before ours has run.
#[inline]
pub fn ensure() {
    if !STARTED.load(Relaxed) && !STARTED.swap(true, Relaxed) {
        start();
    }
}

/// Looked for at start-up.
pub fn neighbour() -> Option<Neighbour> {
    static FOUND: OnceBox<Option<Neighbour>> = OnceBox::new();
    *FOUND.get_or_init(|| Box::new(neighbours::find()))
}

/// It makes only system calls that the loader has made, so that no seccomp filter can object.
#[cold]
fn start() {
    real::resolve_all();
    clock::find_libcs_clock();
    namesakes::count_first_modules();
    log::note_stderr();
    if let Some(Neighbour { reason, excludes_rsockets: true }) = neighbour() {
        socket::process::keep_out(reason);
    }
    // A panic cannot be caught at the boundary, because that would catch `pthread_cancel` too.
    std::panic::set_hook(Box::new(|panic| {
        log::write(Level::Warn, format_args!("internal error: {panic}"));
        std::process::abort();
    }));
    settings();
    // Decided now, before the program can change its environment.
    process::is_preloaded();
    register_fork_handlers();
}

type VisitModule = unsafe extern "C-unwind" fn(*mut dl_phdr_info, usize, *mut c_void) -> c_int;

/// For `dl_iterate_phdr`. AddressSanitizer ends the program if it is not the first library in the list, lest another
/// replace `malloc`. We do not, so we leave the list while it starts, which is before any constructor.
pub extern "C" fn prepare_listing() -> *mut c_void {
    unsafe extern "C-unwind" fn visit_others(
        info: *mut dl_phdr_info,
        size: usize,
        inner: &(VisitModule, *mut c_void),
    ) -> c_int {
        unsafe extern "C" {
            static __ehdr_start: u8;
        }
        // SAFETY: the loader passes a live record, and the program has passed the function with its argument.
        unsafe {
            if (*info).dlpi_addr as usize == (&raw const __ehdr_start).addr() {
                0
            } else {
                inner.0(info, size, inner.1)
            }
        }
    }
    unsafe extern "C-unwind" fn list_others(visit: VisitModule, argument: *mut c_void) -> c_int {
        let inner = (visit, argument);
        let arguments = [visit_others as *const () as usize, &raw const inner as usize, 0, 0, 0, 0, 0];
        // SAFETY: `inner` outlives the call.
        unsafe { symbols::dl_iterate_phdr.call(arguments) as c_int }
    }
    match !STARTED.load(Relaxed) && neighbours::has_address_sanitizer() {
        true => list_others as *mut c_void,
        false => symbols::dl_iterate_phdr.address(),
    }
}

#[cfg(not(test))]
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_UNLOAD: extern "C" fn() = register_exit_handler;

/// Runs among the destructors of all libraries. A handler that is registered now runs after the last of
/// them, even if the library came by `dlopen`, so they can still use their sockets and join their threads.
extern "C" fn register_exit_handler() {
    extern "C" fn at_exit(_: *mut c_void) {
        before_exit();
    }
    // SAFETY: the library is never unloaded, and the handler takes no argument.
    unsafe { __cxa_atexit(at_exit, null_mut(), null_mut()) };
}

/// Registers our fork handlers before any others except the allocator's. Handlers that were registered earlier run
/// while we hold our locks, so they cannot use sockets. The allocator must lock after us, because a thread that we wait
/// for may be allocating in a verbs call.
pub fn before_registering(prepare: ForkHandler) {
    if !HAS_FORK_HANDLERS.load(Relaxed) && prepare.is_none_or(|handler| file_of(handler as _) != allocator()) {
        register_fork_handlers();
    }
}

/// Where the file that holds `code` is loaded.
fn file_of(code: *const c_void) -> *mut c_void {
    // SAFETY: all-zero is a valid `Dl_info`, and `dladdr` only compares the address.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(code, &raw mut info);
        info.dli_fbase
    }
}

/// Where the allocator's library is loaded. It asks for `malloc_usable_size`, because `malloc` may resolve to a stub in
/// the executable.
fn allocator() -> *mut c_void {
    file_of(libc::malloc_usable_size as _)
}

fn register_fork_handlers() {
    extern "C" fn prepare() {
        before_fork();
    }
    extern "C" fn parent() {
        after_fork_in_parent();
    }
    extern "C" fn child() {
        after_fork_in_child();
    }
    if HAS_FORK_HANDLERS.swap(true, Relaxed) {
        return;
    }
    // SAFETY: the block is freed once, and the handlers live as long as the process.
    unsafe {
        // An allocator other than glibc's registers its handlers when it is first used.
        if !elf::c_library().contains(libc::malloc_usable_size as *const () as usize) {
            libc::free(std::hint::black_box(libc::malloc(1)));
        }
        real::__register_atfork(Some(prepare), Some(parent), Some(child), null_mut());
    }
}
