//! The calls of `rsrs.h` that are no libc hook under another name.

use super::{admission, connections, to_int, to_size};
use libc::{c_int, c_void, off_t};
use rdma::verbs::UserBuffer;
use socket::calls::origin::Api;
use socket::{Path, Report, Socket, calls};
use sys::buffer::{Buffers, Source, is_plausible};
use sys::{Errno, Fd, Result, tcp};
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

fn with_socket(fd: c_int, body: impl FnOnce(&Socket) -> Result<usize>) -> Result<usize> {
    socket::with(Fd(fd), |socket| body(socket))
        .unwrap_or_else(|| rustix::io::fcntl_getfd(Fd(fd)).and(Err(Errno::NOTSUP)))
}

/// For a TCP socket in a process for which the library stands aside.
fn report_of_refused(fd: Fd) -> Option<Report> {
    let is_tcp = |_: &_| tcp::integer_option(fd, libc::SOL_SOCKET, libc::SO_PROTOCOL) == Ok(libc::IPPROTO_TCP);
    let path = Path::Tcp(admission::announced_reason().filter(is_tcp)?);
    Some(Report { path, tcp: [0; 2], shm: [0; 2], rdma: [0; 2], sleeps: 0, gate_wakeups: 0 })
}

export! {
    fn rsocket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
        connections::open(domain, kind, protocol, Api::Rsocket)
    }

    fn riomap(fd: c_int, buffer: *mut c_void, len: usize, access: c_int, _flags: c_int, offset: off_t) -> off_t {
        let offset = if offset == -1 { buffer.addr() as off_t } else { offset };
        to_size(with_socket(fd, |socket| {
            let length = u32::try_from(len).ok().filter(|&length| length != 0);
            let is_valid = access & !libc::PROT_WRITE == 0 && offset >= 0;
            let user_buffer = UserBuffer::new(buffer, length.filter(|_| is_valid).ok_or(Errno::INVAL)?);
            calls::map(socket, Fd(fd), user_buffer, (access != libc::PROT_NONE).then_some(offset as u64)).map(|()| offset as usize)
        })) as off_t
    }

    fn riounmap(fd: c_int, buffer: *mut c_void, len: usize) -> c_int {
        to_int(with_socket(fd, |socket| calls::unmap(socket, Fd(fd), buffer.addr() as u64, len).map(|()| 0)))
    }

    fn riowrite(fd: c_int, buffer: *const c_void, len: usize, offset: off_t, flags: c_int) -> usize {
        to_size(with_socket(fd, |socket| {
            calls::place(socket, Fd(fd), Source::new(Buffers::clamped(buffer, len))?, offset as u64, flags)
        })) as usize
    }

    fn rsrs_socket_info(fd: c_int, target: *mut u8, size: usize) -> c_int {
        let report = socket::with(Fd(fd), |socket| calls::report(socket, Fd(fd))).or_else(|| report_of_refused(Fd(fd)));
        to_int(match report.map(SocketInfo::from) {
            None => Err(Errno::NOTSOCK),
            Some(_) if !is_plausible(target) => Err(Errno::FAULT),
            Some(info) => {
                target.copy_from_nonoverlapping(info.as_bytes().as_ptr(), size.min(size_of::<SocketInfo>()));
                Ok(0)
            }
        })
    }
}
