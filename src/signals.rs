//! Calls that install signal handlers.

use super::to_int;
use libc::{c_int, sighandler_t};
use runtime::signal::{install, rewrap};
use socket::lifetime::is_retired;
use sys::real;

export! {
    fn sigaction(number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
        to_int(install(number, new.as_ref().copied(), !is_retired()).map(|previous| {
            if !old.is_null() {
                old.write(previous);
            }
            0
        }))
    }

    fn signal | bsd_signal | ssignal(number: c_int, handler: sighandler_t) -> sighandler_t {
        rewrap(number, real::signal(number, handler), !is_retired())
    }

    fn sysv_signal | __sysv_signal(number: c_int, handler: sighandler_t) -> sighandler_t {
        rewrap(number, real::sysv_signal(number, handler), !is_retired())
    }

    fn sigset(number: c_int, handler: sighandler_t) -> sighandler_t {
        rewrap(number, real::sigset(number, handler), !is_retired())
    }

    fn siginterrupt(number: c_int, interrupt: c_int) -> c_int {
        let result = real::siginterrupt(number, interrupt);
        rewrap(number, libc::SIG_DFL, !is_retired());
        result
    }
}
