//! Calls after which some of the program's I/O bypasses our hooks.

use super::{namesakes, signals};
use libc::{aiocb, c_char, c_int, c_void};
use shared::reason::Reason;
use socket::descriptors::handing_over;
use std::ffi::CStr;
use sys::Fd;
use sys::buffer::is_plausible;
use sys::real::{Symbol, symbols};

/// A module that is loaded with `RTLD_DEEPBIND` binds to libc's own functions, and so does whoever asks libc's handle for
/// them, as `ctypes` does.
///
/// # Safety
/// `path` must be null or a C string.
pub unsafe extern "C" fn prepare_dlopen(path: *const c_char, flags: c_int) -> *mut c_void {
    // SAFETY: the same contract as this function's.
    let path = if path.is_null() { &[] } else { unsafe { CStr::from_ptr(path) }.to_bytes() };
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
    if flags & libc::RTLD_DEEPBIND != 0 || name.starts_with(b"libc.so") || name.starts_with(b"libpthread.so") {
        socket::process::check_every_call();
        signals::reach_libcs_callers();
    }
    namesakes::unsettle();
    if name.starts_with(b"liburing") {
        super::uring::note_liburing_opened();
    }
    symbols::dlopen.address()
}

/// The module gets a libc of its own.
pub extern "C" fn prepare_dlmopen() -> *mut c_void {
    socket::process::check_every_call();
    symbols::dlmopen.address()
}

/// glibc serves POSIX AIO in threads that make their system calls past us.
///
/// # Safety
/// A plausible `request` must be readable.
unsafe fn before_request(request: *const aiocb) {
    if is_plausible(request) {
        // SAFETY: the same contract as this function's.
        handing_over(Fd(unsafe { (*request).aio_fildes }), Reason::UnseenIo);
    }
}

/// # Safety
/// As for `lio_listio`, which `function` is.
pub unsafe fn start_list(function: &Symbol, arguments: [usize; 7]) -> c_int {
    let (requests, count) = (arguments[1] as *const *const aiocb, arguments[2] as c_int);
    // SAFETY: the same contract as this function's.
    unsafe {
        (0..count as isize).for_each(|index| before_request(*requests.offset(index)));
        function.call(arguments) as c_int
    }
}

export! {
    fn aio_read | aio_read64(request: *const aiocb) -> c_int {
        before_request(request);
        symbols::aio_read.call([request as usize, 0, 0, 0, 0, 0, 0]) as c_int
    }

    fn aio_write | aio_write64(request: *const aiocb) -> c_int {
        before_request(request);
        symbols::aio_write.call([request as usize, 0, 0, 0, 0, 0, 0]) as c_int
    }
}
