//! Socket options, `fcntl` and `ioctl`.

use super::{address, descriptors, opening, to_int};
use libc::{c_int, c_void, socklen_t};
use socket::SOCKETS;
use socket::calls::origin::FIRST_MARK;
use socket::calls::{self, RDMA_ROUTE, SOL_RDMA};
use sys::buffer::is_plausible;
use sys::errno::check;
use sys::{Errno, Fd, Result, real};
use zerocopy::IntoBytes;

const SIOCATMARK: u32 = 0x8905;
const SIOCOUTQNSD: u32 = 0x894b;
const FIONREAD: u32 = libc::FIONREAD as u32;
const FIONBIO: u32 = libc::FIONBIO as u32;
const FIOASYNC: u32 = libc::FIOASYNC as u32;
const SIOCOUTQ: u32 = libc::TIOCOUTQ as u32;

/// # Safety
/// A plausible `value` must be readable for `len` bytes.
unsafe fn read_integer(value: *const c_int, len: usize) -> Result<c_int> {
    if len < size_of::<c_int>() {
        return Err(Errno::INVAL);
    }
    // SAFETY: the caller vouches for the bytes.
    is_plausible(value).then(|| unsafe { value.read_unaligned() }).ok_or(Errno::FAULT)
}

export! {
    fn setsockopt | rsetsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, len: socklen_t) -> c_int {
        let original = || real::setsockopt(fd, level, name, value, len);
        socket::with(Fd(fd), |socket| {
            let integer = read_integer(value.cast(), len as usize);
            match (level, name) {
                (SOL_RDMA, RDMA_ROUTE) => calls::set_rdma_route(socket, Fd(fd), address::bytes(value, len)?),
                (SOL_RDMA, _) => calls::set_rdma_size(socket, Fd(fd), name, integer),
                _ => calls::set_option(socket, Fd(fd), level, name, integer, &mut || check(original())),
            }
        })
        .map_or_else(original, to_int)
    }

    fn getsockopt | rgetsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, len: *mut socklen_t) -> c_int {
        let original = || real::getsockopt(fd, level, name, value, len);
        socket::with(Fd(fd), |socket| {
            if (level, name) == (SOL_RDMA, RDMA_ROUTE) {
                let route = calls::rdma_route(socket, Fd(fd))?;
                let bytes = route.as_ref().map_or(&[][..], IntoBytes::as_bytes);
                if address::copy_out(bytes, value.cast(), len)? < bytes.len() {
                    return Err(Errno::INVAL);
                }
                len.write_unaligned(bytes.len() as socklen_t);
                return Ok(0);
            }
            let ours = if level == SOL_RDMA {
                Some(calls::rdma_size(socket, Fd(fd), name)?)
            } else {
                calls::get_option(socket, Fd(fd), level, name, &mut || check(original()))?
            };
            if let Some(ours) = ours {
                len.write_unaligned(address::copy_out(&ours.to_ne_bytes(), value.cast(), len)? as socklen_t);
            } else if (level, name) == (libc::IPPROTO_TCP, libc::TCP_INFO) && !value.is_null() {
                calls::complete_tcp_info(socket, Fd(fd), std::slice::from_raw_parts_mut(value.cast(), len.read_unaligned() as usize));
            }
            Ok(0)
        })
        .map_or_else(original, to_int)
    }

    // `fcntl` and `ioctl` are variadic, but their one optional argument is passed like a fixed one.
    fn fcntl | fcntl64 | rfcntl(fd: c_int, command: c_int, argument: usize) -> c_int {
        let original = || real::fcntl(fd, command, argument);
        match command {
            libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => descriptors::note_duplicate(fd, opening::with_room(original)),
            libc::F_SETFL => {
                let has = |flag| argument as c_int & flag != 0;
                let (nonblocking, signals) = (Some(has(libc::O_NONBLOCK)), has(libc::O_ASYNC));
                socket::with(Fd(fd), |socket| calls::set_status(socket, Fd(fd), nonblocking, signals, &mut || check(original())))
                    .map_or_else(original, to_int)
            }
            // A lock up to the end of the file would wait for the marks that we leave on a socket, so it stops short of them.
            libc::F_GETLK | libc::F_SETLK | libc::F_SETLKW | libc::F_OFD_GETLK | libc::F_OFD_SETLK | libc::F_OFD_SETLKW
                if SOCKETS.contains(fd) && is_plausible(argument as *const libc::flock) =>
            {
                let (record, is_query) = (argument as *mut libc::flock, [libc::F_GETLK, libc::F_OFD_GETLK].contains(&command));
                let mut lock = record.read_unaligned();
                if lock.l_len != 0 || !(0..FIRST_MARK).contains(&lock.l_start) {
                    return original();
                }
                lock.l_len = FIRST_MARK - lock.l_start;
                let result = real::fcntl(fd, command, &raw mut lock as usize);
                if is_query && result == 0 {
                    lock.l_len = if lock.l_start.checked_add(lock.l_len) == Some(FIRST_MARK) { 0 } else { lock.l_len };
                    record.write_unaligned(lock);
                }
                result
            }
            _ => original(),
        }
    }

    fn lockf | lockf64(fd: c_int, command: c_int, length: i64) -> c_int {
        let length = if length == 0 && SOCKETS.contains(fd) { FIRST_MARK } else { length };
        sys::real::symbols::lockf.call([fd as usize, command as usize, length as usize, 0, 0, 0, 0]) as c_int
    }

    fn ioctl(fd: c_int, request: usize, argument: usize) -> c_int {
        let (original, value) = (|| real::ioctl(fd, request, argument), argument as *mut c_int);
        if !SOCKETS.contains(fd) || !is_plausible(value) {
            return original();
        }
        let amend = |change: &dyn Fn(c_int) -> c_int| value.write_unaligned(change(value.read_unaligned()));
        let (fd, mut checked) = (Fd(fd), || check(original()));
        let ours = match request as u32 {
            FIONREAD => socket::with(fd, |socket| {
                checked()?;
                value.write_unaligned(calls::unread(socket, fd, value.read_unaligned() as usize)? as c_int);
                Ok(0)
            }),
            SIOCATMARK => socket::with(fd, |socket| checked().inspect(|_| amend(&|at| c_int::from(at != 0 && !calls::has_bytes_first(socket, fd))))),
            SIOCOUTQ | SIOCOUTQNSD => {
                socket::with(fd, |socket| checked().inspect(|_| amend(&|count| count.saturating_add(calls::unsent(socket) as c_int))))
            }
            FIONBIO => socket::with(fd, |socket| calls::set_status(socket, fd, Some(value.read_unaligned() != 0), false, &mut checked)),
            FIOASYNC => socket::with(fd, |socket| calls::set_status(socket, fd, None, value.read_unaligned() != 0, &mut checked)),
            _ => None,
        };
        ours.map_or_else(original, to_int)
    }

    fn sockatmark(fd: c_int) -> c_int {
        let at_mark = real::sockatmark(fd);
        if at_mark == 1 && socket::with(Fd(fd), |socket| calls::has_bytes_first(socket, Fd(fd))) == Some(true) { 0 } else { at_mark }
    }
}
