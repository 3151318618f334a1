//! stdio, which reads and writes behind our hooks.

use libc::{FILE, c_char, c_int, c_void};
use shared::reason::Reason;
use socket::descriptors::{closing, handing_over};
use socket::lifetime;
use socket::mux::may_concern_us;
use sys::{Fd, errno, real};

pub fn before_printing(fd: c_int) {
    socket::with(Fd(fd), |socket| lifetime::demote(socket, Fd(fd), Reason::Stdio));
}

export! {
    fn fdopen(fd: c_int, mode: *const c_char) -> *mut FILE {
        let is_write_only = matches!(std::ffi::CStr::from_ptr(mode).to_bytes(), [b'w' | b'a', rest @ ..] if !rest.contains(&b'+'));
        if is_write_only { before_printing(fd) } else { handing_over(Fd(fd), Reason::Stdio) }
        real::fdopen(fd, mode)
    }

    fn fclose(stream: *mut FILE) -> c_int {
        if !stream.is_null() && may_concern_us() {
            let saved_errno = errno::get();
            closing(Fd(libc::fileno(stream)));
            errno::set(saved_errno);
        }
        real::fclose(stream)
    }

    fn vdprintf(fd: c_int, format: *const c_char, arguments: *mut c_void) -> c_int {
        before_printing(fd);
        real::vdprintf(fd, format, arguments)
    }

    fn __vdprintf_chk(fd: c_int, flag: c_int, format: *const c_char, arguments: *mut c_void) -> c_int {
        before_printing(fd);
        real::__vdprintf_chk(fd, flag, format, arguments)
    }
}
