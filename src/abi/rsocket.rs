//! The calls of `rsrs.h` that are no libc hook under another name.

use super::{connections, to_int, to_size};
use crate::socket;
use crate::socket::report::{Path, Report};
use crate::sys::buffer::is_plausible;
use crate::sys::settings::Connect;
use crate::sys::{Errno, Fd};
use libc::{c_int, c_void, off_t};
use zerocopy::{Immutable, IntoBytes};

/// `struct rsrs_socket_info`. Fields may be added at the end only.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct SocketInfo {
    path: u32,
    reason: [u8; 28],
    tcp: [u64; 2],
    shm: [u64; 2],
    rdma: [u64; 2],
    sleeps: u64,
    gate_wakeups: u64,
}

impl From<Report> for SocketInfo {
    fn from(Report { path, tcp, shm, rdma, sleeps, gate_wakeups }: Report) -> Self {
        let (path, code) = match path {
            Path::Tcp(reason) => (0, reason.code()),
            Path::Shm => (1, ""),
            Path::Rdma => (2, ""),
        };
        let reason = std::array::from_fn(|index| code.as_bytes().get(index).copied().unwrap_or(0));
        Self { path, reason, tcp, shm, rdma, sleeps, gate_wakeups }
    }
}

export! {
    fn rsocket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
        connections::open(domain, kind, protocol, Connect::RdmaFirst)
    }

    fn riomap(_fd: c_int, _buffer: *mut c_void, _len: usize, _access: c_int, _flags: c_int, _offset: off_t) -> off_t {
        to_size(Err(Errno::NOTSUP)) as off_t
    }

    fn riounmap(_fd: c_int, _buffer: *mut c_void, _len: usize) -> c_int {
        to_int(Err(Errno::NOTSUP))
    }

    fn riowrite(_fd: c_int, _buffer: *const c_void, _len: usize, _offset: off_t, _flags: c_int) -> usize {
        to_size(Err(Errno::NOTSUP)) as usize
    }

    fn rsrs_socket_info(fd: c_int, target: *mut u8, size: usize) -> c_int {
        to_int(match socket::with(Fd(fd), |socket| SocketInfo::from(Report::of(socket, Fd(fd)))) {
            None => Err(Errno::NOTSOCK),
            Some(_) if !is_plausible(target) => Err(Errno::FAULT),
            Some(info) => {
                target.copy_from_nonoverlapping(info.as_bytes().as_ptr(), size.min(size_of::<SocketInfo>()));
                Ok(0)
            }
        })
    }
}
