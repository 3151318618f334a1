//! `riomap`, `riounmap` and `riowrite`, which only a direct rsocket has.

use super::Direct;
use crate::Socket;
use crate::blocking::wait_for;
use crate::statistics::Flow;
use libc::c_int;
use rdma::verbs::Loan;
use sys::buffer::Source;
use sys::{Errno, Fd, Result};

/// Room to place bytes, which unlike `POLLOUT` does not depend on the peer's window.
const ROOM_TO_PLACE: u32 = libc::POLLWRBAND as u32;

impl Socket {
    fn placing(&self, fd: Fd, flags: c_int) -> Result<&Direct> {
        self.connected_direct(fd, flags)?.ok_or(Errno::NOTSUP)
    }

    /// With an `offset`, the peer may write the buffer there.
    pub fn map(&self, fd: Fd, loan: Loan, offset: Option<u64>) -> Result<()> {
        self.placing(fd, 0)?.try_call(|stream| stream.map(loan, offset))
    }

    pub fn unmap(&self, fd: Fd, address: u64, length: usize) -> Result<()> {
        self.placing(fd, 0)?.try_call(|stream| stream.unmap(address, length.try_into().map_err(|_| Errno::INVAL)?))
    }

    /// The count is short where the peer's mappings end.
    pub fn place(&self, fd: Fd, source: &mut Source, offset: u64, flags: c_int) -> Result<usize> {
        let direct = self.placing(fd, flags)?;
        let mut attempt = |has_moved: &mut bool| loop {
            let next = offset.saturating_add(source.done() as u64);
            *has_moved |= source.done() != 0;
            let count = direct.try_call(|stream| stream.place(source, next))?;
            direct.count(Flow::Sent, count);
            if count == 0 || source.remaining() == 0 {
                return Ok(source.done());
            }
        };
        let result = match attempt(&mut false) {
            Err(Errno::AGAIN) if self.state.lock().blocks(flags) => wait_for(self, fd, ROOM_TO_PLACE, attempt),
            result => result,
        };
        result.or_else(|error| if source.done() != 0 { Ok(source.done()) } else { Err(error) })
    }
}
