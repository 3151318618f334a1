//! Adds the fast paths to the times and byte counts of `TCP_INFO`, by which programs tell an idle connection.

use crate::interface::{Path, RouteReport};
use crate::socket::Socket;
use linux_raw_sys::net::tcp_info;
use std::mem::offset_of;
use sys::{Fd, tcp};

/// Changes a field, if the program's buffer is long enough to have it.
fn amend<const LEN: usize>(info: &mut [u8], offset: usize, change: impl FnOnce([u8; LEN]) -> [u8; LEN]) {
    if let Some(field) = info.get_mut(offset..).and_then(<[u8]>::first_chunk_mut) {
        *field = change(*field);
    }
}

/// `info` is what the kernel has just answered.
pub fn complete_tcp_info(socket: &Socket, fd: Fd, info: &mut [u8]) {
    if !socket.may_have_own_events() {
        return;
    }
    let (sent, received) = socket.call(fd, |kind, cx| {
        kind.refresh(cx);
        let RouteReport { path, shm, rdma, .. } = kind.report(cx);
        let in_kernel = tcp::unread(cx.fd());
        let unread = if matches!(path, Path::Tcp(_)) { in_kernel } else { kind.unread(cx, in_kernel).unwrap_or(0) };
        // The kernel has counted the bytes of a recall.
        let sent = (shm[0] + rdma[0]).saturating_sub(cx.kernel.recalled());
        (sent, shm[1] + rdma[1] + unread.saturating_sub(in_kernel) as u64)
    });
    for (offset, bytes) in [
        (offset_of!(tcp_info, tcpi_bytes_sent), sent),
        (offset_of!(tcp_info, tcpi_bytes_acked), sent),
        (offset_of!(tcp_info, tcpi_bytes_received), received),
    ] {
        amend(info, offset, |count| u64::from_ne_bytes(count).wrapping_add(bytes).to_ne_bytes());
    }
}
