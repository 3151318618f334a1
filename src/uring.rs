//! io_uring, through `syscall()` and through the shared liburing, which makes its system calls inline.

use super::opening::note_new;
use libc::{c_int, c_long, c_uint, c_void};
use linux_raw_sys::io_uring::io_uring_register_op::*;
use linux_raw_sys::io_uring::{
    IORING_ENTER_REGISTERED_RING, IORING_SETUP_REGISTERED_FD_ONLY, io_uring_params, io_uring_register_op,
    io_uring_rsrc_register, io_uring_rsrc_update,
};
use socket::descriptors::closing;
use socket::uring::{self, LiburingRing};
use std::ffi::CStr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};
use sys::Fd;
use sys::buffer::is_plausible;

static IS_LIBURING_OPENED_BY_NAME: AtomicBool = AtomicBool::new(false);

/// Whoever asks liburing's handle for its functions submits past our hooks.
pub fn note_liburing_opened() {
    IS_LIBURING_OPENED_BY_NAME.store(true, Relaxed);
}

/// Wraps `io_uring_setup`.
///
/// # Safety
/// If `call` succeeds, it must have filled `parameters` in.
pub unsafe fn set_up(parameters: usize, call: impl FnOnce() -> c_long) -> c_long {
    let result = call();
    if result >= 0 {
        // SAFETY: the same contract as this function's.
        let parameters = unsafe { (parameters as *const io_uring_params).read_unaligned() };
        if parameters.flags & IORING_SETUP_REGISTERED_FD_ONLY == 0 {
            note_new(result as c_int);
        }
        uring::note_set_up(Fd(result as c_int), &parameters);
    }
    result
}

/// Wraps `io_uring_enter`.
pub fn enter<R>([fd, count, _, flags]: [usize; 4], call: impl FnOnce() -> R) -> R {
    let is_descriptor = flags as u32 & IORING_ENTER_REGISTERED_RING == 0;
    uring::enter(is_descriptor.then_some(Fd(fd as c_int)), count as u32, call)
}

/// Comes before `io_uring_register`.
///
/// # Safety
/// The arguments must be valid for that call.
pub unsafe fn before_register(operation: usize, argument: usize, count: usize) {
    let is = |it: io_uring_register_op| operation as u32 & !(IORING_REGISTER_USE_REGISTERED_RING as u32) == it as u32;
    if !is_plausible(argument as *const u8) {
        return;
    }
    // SAFETY: the same contract as this function's. `io_uring_rsrc_update2` begins like the older structure, and has
    // its count in the seventh word.
    unsafe {
        let update = || (argument as *const io_uring_rsrc_update).read_unaligned().data as usize;
        if is(IORING_REGISTER_FILES) {
            before_registering_files(argument, count as c_uint);
        } else if is(IORING_REGISTER_FILES_UPDATE) {
            before_registering_files(update(), count as c_uint);
        } else if is(IORING_REGISTER_FILES2) {
            let files = (argument as *const io_uring_rsrc_register).read_unaligned();
            before_registering_files(files.data as usize, files.nr);
        } else if is(IORING_REGISTER_FILES_UPDATE2) {
            before_registering_files(update(), (argument as *const c_uint).add(6).read_unaligned());
        } else if is(IORING_REGISTER_RESIZE_RINGS) {
            uring::give_up();
        }
    }
}

/// # Safety
/// A plausible `files` must point to `count` descriptors.
unsafe fn before_registering_files(files: usize, count: c_uint) {
    /// The kernel refuses a larger count before it reads any.
    const MOST_FILES: c_uint = 1 << 20;
    let files = files as *const c_int;
    if is_plausible(files) && count <= MOST_FILES {
        // SAFETY: the same contract as this function's.
        uring::registering((0..count as usize).map(|index| Fd(unsafe { files.add(index).read_unaligned() })));
    }
}

/// A function of liburing's. The library may have come with a plug-in, outside the global scope and under any name.
struct LiburingFunction {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl LiburingFunction {
    const fn new(name: &'static CStr) -> Self {
        Self { name, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    fn address(&self) -> *mut c_void {
        if self.address.load(Relaxed).is_null() {
            self.address.store(runtime::critical::shielded(|| self.look_up()), Relaxed);
        }
        self.address.load(Relaxed)
    }

    #[cold]
    fn look_up(&self) -> *mut c_void {
        unsafe extern "C" fn add_name(module: *mut libc::dl_phdr_info, _: usize, names: *mut c_void) -> c_int {
            // SAFETY: the loader passes a record with a name, and the list that it was given below.
            unsafe {
                (*names.cast::<Vec<Vec<u8>>>()).push(CStr::from_ptr((*module).dlpi_name).to_bytes_with_nul().into())
            };
            0
        }
        // SAFETY: all names end with a NUL. The module that has the function stays open, so that its address stays valid.
        unsafe {
            let (mut names, own) = (Vec::<Vec<u8>>::new(), libc::dlsym(libc::RTLD_DEFAULT, self.name.as_ptr()));
            let mut found = libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr());
            libc::dl_iterate_phdr(Some(add_name), (&raw mut names).cast());
            for name in &names {
                let flags = (libc::RTLD_LAZY | libc::RTLD_NOLOAD) as usize;
                let open = || sys::real::symbols::dlopen.call([name.as_ptr() as usize, flags, 0, 0, 0, 0, 0]);
                let Some(module) = found.is_null().then(open).filter(|&module| module != 0) else { continue };
                found = libc::dlsym(module as *mut c_void, self.name.as_ptr());
                if found.is_null() || found == own {
                    found = std::ptr::null_mut();
                    libc::dlclose(module as *mut c_void);
                }
            }
            // A failed look-up has left a message, which is not for the program.
            libc::dlerror();
            found
        }
    }

    /// # Safety
    /// As for the C function, which takes at most seven integers or pointers.
    unsafe fn call(&self, [a, b, c, d, e, f, g]: [usize; 7]) -> c_int {
        type Function = unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize, usize, usize) -> c_int;
        // SAFETY: the same contract as this function's. The callee ignores extra arguments.
        unsafe {
            std::mem::transmute::<*mut c_void, Option<Function>>(self.address())
                .map_or(-libc::ENOSYS, |function| function(a, b, c, d, e, f, g))
        }
    }
}

/// Releases before 2.2 have another `struct io_uring`. But they make their calls through `syscall()`, where we see them.
fn has_inline_system_calls() -> bool {
    static SINCE_2_2: LiburingFunction = LiburingFunction::new(c"io_uring_submit_and_wait_timeout");
    static IS_OLDER: AtomicBool = AtomicBool::new(false);
    if !IS_OLDER.load(Relaxed) && SINCE_2_2.address().is_null() {
        IS_OLDER.store(true, Relaxed);
    }
    !IS_OLDER.load(Relaxed)
}

/// # Safety
/// If `call` succeeds, it must have set `ring` up.
unsafe fn set_up_queue(ring: usize, call: impl FnOnce() -> c_int) -> c_int {
    let result = call();
    if result >= 0 && has_inline_system_calls() {
        // SAFETY: the same contract as this function's.
        let ring = unsafe { &*(ring as *const LiburingRing) };
        note_new(ring.fd().0);
        if IS_LIBURING_OPENED_BY_NAME.load(Relaxed) { uring::give_up() } else { uring::note_set_up_by_liburing(ring) }
    }
    result
}

/// # Safety
/// `ring` must be set up.
unsafe fn submit(ring: usize, call: impl FnOnce() -> c_int) -> c_int {
    if !has_inline_system_calls() {
        return call();
    }
    // SAFETY: the same contract as this function's.
    unsafe {
        let ring = &*(ring as *const LiburingRing);
        uring::submit(ring.fd(), ring.queue(), call)
    }
}

/// Exports functions of liburing's. In each body, `$call` calls the real one.
macro_rules! liburing {
    ($call:ident; $($($name:ident)|+($($argument:pat),*) => $body:expr;)*) => {
        $(liburing!(@each $call [$($name)+] ($($argument),*) $body);)*
    };
    (@each $call:ident [$($name:ident)+] $arguments:tt $body:expr) => {
        $(liburing!(@one $call $name $arguments $body);)+
    };
    (@one $call:ident $name:ident ($($argument:pat),*) $body:expr) => {
        export! {
            fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize, g: usize) -> c_int {
                const NAME: &str = concat!(stringify!($name), "\0");
                static REAL: LiburingFunction = LiburingFunction::new(match CStr::from_bytes_with_nul(NAME.as_bytes()) {
                    Ok(name) => name,
                    Err(_) => c"",
                });
                let ([$($argument,)* ..], $call) = ([a, b, c, d, e, f, g], || REAL.call([a, b, c, d, e, f, g]));
                $body
            }
        }
    };
}

liburing! {
    call;
    io_uring_setup(_, parameters) => set_up(parameters, || call().into()) as c_int;
    io_uring_queue_init | io_uring_queue_init_params | io_uring_queue_init_mem(_, ring) => set_up_queue(ring, call);
    io_uring_enter | io_uring_enter2(fd, count, least, flags) => enter([fd, count, least, flags], call);
    io_uring_submit | io_uring_submit_and_get_events | io_uring_submit_and_wait | io_uring_submit_and_wait_timeout
        | io_uring_submit_and_wait_min_timeout | io_uring_submit_and_wait_reg(ring) => submit(ring, call);
    io_uring_register(_, operation, argument, count) => {
        before_register(operation, argument, count);
        call()
    };
    io_uring_register_files(_, files, count) => {
        before_registering_files(files, count as c_uint);
        call()
    };
    io_uring_register_files_tags(_, files, _, count) => {
        before_registering_files(files, count as c_uint);
        call()
    };
    io_uring_register_files_update(_, _, files, count) => {
        before_registering_files(files, count as c_uint);
        call()
    };
    io_uring_register_files_update_tag(_, _, files, _, count) => {
        before_registering_files(files, count as c_uint);
        call()
    };
    io_uring_queue_exit(ring) => {
        if has_inline_system_calls() {
            closing((*(ring as *const LiburingRing)).fd());
        }
        call()
    };
}
