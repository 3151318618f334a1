//! `IORING_OP_EPOLL_CTL`, by which libuv batches its `epoll_ctl` calls.
//!
//! We make the change as the `epoll_ctl` hook would. The kernel then gets a request in its place that changes nothing and
//! completes with the same result.

use super::queue::{Sqe, SqeHeader};
use crate::common::urings::Decoys;
use crate::mux::epoll::{self, Interest};
use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, c_int};
use linux_raw_sys::io_uring::io_uring_op::IORING_OP_NOP;
use runtime::private::PrivateFd;
use rustix::event::epoll::{CreateFlags, create};
use sys::{Errno, Fd, Result, kernel};

/// The descriptor that the request adds to a set, changes or removes.
pub fn target(request: Sqe) -> Fd {
    Fd(request.off() as c_int)
}

/// Returns the header that the kernel must get. `None` if nothing has changed, and the kernel must serve the request.
pub fn serve(request: Sqe, decoys: &mut Decoys) -> Option<SqeHeader> {
    let (header, operation, fd) = (request.header(), request.len() as c_int, target(request));
    let event = if operation == EPOLL_CTL_DEL { None } else { Some(request.event()?) };
    let Interest { events, data } = event.unwrap_or_default();
    let original = &mut || kernel::epoll_control(header.fd, operation, fd, events, data).map(|()| 0);
    // The program's own set need not fail the same way: the socket may be out of it, or a later request may change it.
    let decoy = match epoll::control(header.fd, operation, fd, event, original) {
        Ok(_) => return Some(SqeHeader { opcode: IORING_OP_NOP as u8, ..header }),
        Err(Errno::NOENT) => open(&mut decoys.lacks_target),
        Err(Errno::EXIST) => {
            open(&mut decoys.has_target).and_then(|decoy| match kernel::epoll_control(decoy, EPOLL_CTL_ADD, fd, 0, 0) {
                Ok(()) | Err(Errno::EXIST) => Ok(decoy),
                Err(error) => Err(error),
            })
        }
        Err(error) => Err(error),
    };
    decoy.ok().map(|fd| SqeHeader { fd, ..header })
}

fn open(decoy: &mut Option<PrivateFd>) -> Result<Fd> {
    let decoy = match decoy {
        Some(decoy) => decoy,
        None => decoy.insert(PrivateFd::new(create(CreateFlags::CLOEXEC)?)?),
    };
    Ok(Fd(decoy.raw()))
}
