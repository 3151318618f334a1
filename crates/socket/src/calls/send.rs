//! `send` and its relatives.

use super::driver::drive;
use super::fork_mode;
use super::kernel_call::Original;
use crate::interface::{OUTPUT, Payload, SplitCall, Write};
use crate::kinds::Kind;
use crate::socket::Socket;
use libc::c_int;
use shared::reason::Reason;
use sys::{Fd, Result};

/// Serves any sending call on a stream.
#[inline(always)]
pub fn send(
    socket: &Socket,
    fd: Fd,
    payload: Payload,
    flags: c_int,
    parts: Option<SplitCall>,
    original: Option<Original>,
) -> Result<usize> {
    fork_mode::switch_if_due(socket, fd)?;
    // Control data can ask for timestamps.
    if matches!(payload, Payload::KernelOnly { reason: Reason::ControlData, .. }) {
        socket.call(fd, |_, cx| cx.attachments().error_queue().leave_to_program(cx.fd()));
    }
    drive((socket, fd), &mut Write::new(payload, flags, parts), OUTPUT, original, Kind::try_send)
}
