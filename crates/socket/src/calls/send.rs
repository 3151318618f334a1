//! `send` and its relatives.

use super::driver::drive;
use super::fork_mode;
use super::kernel_call::Original;
use crate::interface::{OUTPUT, Payload, Write};
use crate::kinds::Kind;
use crate::socket::Socket;
use libc::c_int;
use shared::reason::Reason;
use sys::clock::Ticks;
use sys::{Fd, Result};

/// Serves any sending call on a stream. `began` is the start of the program's call if this is only a part of it.
#[inline(always)]
pub fn send(
    socket: &Socket,
    fd: Fd,
    payload: Payload,
    flags: c_int,
    began: Option<Ticks>,
    original: Option<Original>,
) -> Result<usize> {
    fork_mode::switch_if_due(socket, fd)?;
    // Control data can ask for timestamps.
    if matches!(payload, Payload::KernelOnly { reason: Reason::ControlData, .. }) {
        socket.call(fd, |_, cx| cx.attachments().error_queue().leave_to_program(cx.fd()));
    }
    drive((socket, fd), &mut Write::new(payload, flags, began), OUTPUT, original, Kind::try_send)
}
