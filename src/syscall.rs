//! `syscall()`, for programs that use it in place of a libc function.

use super::waits::{self, Call, Timeout, milliseconds, read_timespec};
use super::{
    connections, descriptors, locked_memory, opening, options, privileges, processes, receiving, sandboxes, sending,
    signals, uring,
};
use libc::{c_int, c_long, timespec};
use runtime::private;
use socket::mux::concerns_us;
use socket::process;
use std::time::Duration;
use sys::buffer::is_plausible;
use sys::{Fd, kernel, real};

/// Calls whose libc function has the system call's own arguments.
///
/// # Safety
/// The arguments must be valid for the system call.
unsafe fn as_hook(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> Option<c_long> {
    let fd = a as c_int;
    // SAFETY: the same contract as this function's.
    unsafe {
        // These go to our hooks even if the first argument is not one of our sockets.
        let result = match number {
            libc::SYS_close => descriptors::close(fd).into(),
            libc::SYS_close_range => descriptors::close_range(a as _, b as _, c as _).into(),
            libc::SYS_dup3 => descriptors::dup3(fd, b as _, c as _).into(),
            libc::SYS_epoll_create1 => waits::epoll_create1(fd).into(),
            libc::SYS_epoll_ctl => waits::epoll_ctl(fd, b as _, c as _, d as _).into(),
            libc::SYS_sendmsg => sending::sendmsg(fd, b as _, c as _) as c_long,
            libc::SYS_recvmsg => receiving::recvmsg(fd, b as _, c as _) as c_long,
            libc::SYS_sendfile => sending::sendfile(fd, b as _, c as _, d) as c_long,
            libc::SYS_splice => sending::splice(fd, b as _, c as _, d as _, e, f as _) as c_long,
            libc::SYS_prctl => sandboxes::prctl(fd, b, c, d, e).into(),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_dup2 => descriptors::dup2(fd, b as _).into(),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_poll => waits::poll(a as _, b as _, c as _).into(),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_select => waits::select(fd, b as _, c as _, d as _, e as _).into(),
            _ if !concerns_us(Fd(fd)) => return None,
            libc::SYS_read => receiving::read(fd, b as _, c) as c_long,
            libc::SYS_readv => receiving::readv(fd, b as _, c as _) as c_long,
            libc::SYS_preadv2 => receiving::preadv2(fd, b as _, c as _, d as _, f as _) as c_long,
            libc::SYS_recvfrom => receiving::recvfrom(fd, b as _, c, d as _, e as _, f as _) as c_long,
            libc::SYS_recvmmsg => receiving::recvmmsg(fd, b as _, c as _, d as _, e as _).into(),
            libc::SYS_write => sending::write(fd, b as _, c) as c_long,
            libc::SYS_writev => sending::writev(fd, b as _, c as _) as c_long,
            libc::SYS_pwritev2 => sending::pwritev2(fd, b as _, c as _, d as _, f as _) as c_long,
            libc::SYS_sendto => sending::sendto(fd, b as _, c, d as _, e as _, f as _) as c_long,
            libc::SYS_sendmmsg => sending::sendmmsg(fd, b as _, c as _, d as _).into(),
            libc::SYS_connect => connections::connect(fd, b as _, c as _).into(),
            libc::SYS_listen => connections::listen(fd, b as _).into(),
            libc::SYS_accept => connections::accept(fd, b as _, c as _).into(),
            libc::SYS_accept4 => connections::accept4(fd, b as _, c as _, d as _).into(),
            libc::SYS_shutdown => connections::shutdown(fd, b as _).into(),
            libc::SYS_setsockopt => options::setsockopt(fd, b as _, c as _, d as _, e as _).into(),
            libc::SYS_getsockopt => options::getsockopt(fd, b as _, c as _, d as _, e as _).into(),
            libc::SYS_fcntl => options::fcntl(fd, b as _, c).into(),
            libc::SYS_ioctl => options::ioctl(fd, b, c).into(),
            libc::SYS_dup => descriptors::dup(fd).into(),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_epoll_wait => waits::epoll_wait(fd, b as _, c as _, d as _).into(),
            _ => return None,
        };
        Some(result)
    }
}

/// The raw waits, which unlike libc's take the size of the signal mask. `ppoll` and `pselect6` also write the remaining
/// timeout back.
///
/// # Safety
/// The arguments must be valid for the system call.
unsafe fn as_wait(number: c_long, [a, b, c, d, e, f]: [usize; 6], original: &dyn Fn() -> c_long) -> Option<c_int> {
    let call = |timeout: Timeout, [mask, size]: [usize; 2], updated: usize| {
        let write_back = move |left: Duration| {
            if updated != 0 {
                // SAFETY: the timeout has just been read from there, and the kernel would write it.
                unsafe { *(updated as *mut timespec) = kernel::to_timespec(left) };
            }
        };
        (mask == 0 || size == size_of::<u64>()).then_some(Call {
            timeout,
            mask: mask as _,
            original: || original() as c_int,
            write_back,
        })
    };
    // SAFETY: the same contract as this function's.
    unsafe {
        Some(match number {
            libc::SYS_ppoll => call(read_timespec(c as _), [d, e], c)?.poll(a as _, b as _),
            libc::SYS_pselect6 => {
                let mask =
                    if f == 0 { [0; 2] } else { is_plausible(f as *const u8).then(|| *(f as *const [usize; 2]))? };
                call(read_timespec(e as _), mask, e)?.select(a as _, [b as _, c as _, d as _])
            }
            libc::SYS_epoll_pwait => call(milliseconds(d as _), [e, f], 0)?.epoll(a as _, b as _, c as _, false),
            libc::SYS_epoll_pwait2 => call(read_timespec(d as _), [e, f], 0)?.epoll(a as _, b as _, c as _, true),
            _ => return None,
        })
    }
}

export! {
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long {
        let a = if number == libc::SYS_pselect6 { private::bits_for_select(a as c_int) as usize } else { a };
        let (original, arguments) = (|| real::syscall(number, a, b, c, d, e, f), [a, b, c, d, e, f]);
        match number {
            libc::SYS_futex => return original(),
            libc::SYS_io_uring_setup => return uring::set_up(b, original),
            libc::SYS_io_uring_enter => return uring::enter([a, b, c, d], original),
            libc::SYS_io_uring_register => uring::before_register(b, c, d),
            libc::SYS_seccomp => {
                let is_strict = a as u32 == libc::SECCOMP_SET_MODE_STRICT && b as u32 == 0 && c == 0;
                sandboxes::before_seccomp(is_strict, a as u32 == libc::SECCOMP_SET_MODE_FILTER, c);
            }
            libc::SYS_rt_sigaction => return signals::rt_sigaction([a, b, c, d]),
            libc::SYS_rt_sigprocmask => signals::before_mask_change(a as c_int, b as _),
            libc::SYS_mlockall => return locked_memory::mlockall(a as c_int).into(),
            libc::SYS_exit_group => process::before_exit(),
            libc::SYS_execve | libc::SYS_execveat => return process::around_exec(|_| original()),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_fork => return processes::around_bare_fork(original),
            // With a stack of its own the child would not return here.
            libc::SYS_clone if processes::before_clone(a as c_int) && b == 0 => {
                return processes::around_bare_fork(original);
            }
            libc::SYS_clone3 if is_plausible(a as *const u8) && b >= size_of::<[u64; 6]>() => {
                let [flags, _, _, _, _, stack] = (a as *const [u64; 6]).read_unaligned();
                if processes::before_clone(flags as c_int) && stack == 0 {
                    return processes::around_bare_fork(original);
                }
            }
            libc::SYS_unshare => privileges::before_unshare(a as c_int),
            libc::SYS_setns => return privileges::setns(a as c_int, b as c_int).into(),
            _ if privileges::changes_thread(number) => process::stop_service_thread(),
            _ => {
                if let Some(result) = as_wait(number, arguments, &original).map(c_long::from).or_else(|| as_hook(number, arguments)) {
                    return result;
                }
            }
        }
        let result = original();
        if opening::returns_descriptor(number) {
            opening::note_new(result as c_int);
        }
        result
    }
}
