//! Direct placement on a connection.

use super::{Connection, State};
use crate::protocol::Ending;
use crate::transport::{Pace, Transport};
use crate::verbs::Loan;
use sys::buffer::Source;
use sys::{Errno, Result};

impl Connection {
    pub fn map(&self, loan: Loan, offset: Option<u64>) -> Result<()> {
        let map = || self.with_transport(|transport| transport.map(loan, offset));
        map().or_else(|error| if error == Errno::NOMEM && self.service.free_idle_memory() { map() } else { Err(error) })
    }

    pub fn unmap(&self, address: u64, length: u32) -> Result<()> {
        self.with_transport(|transport| transport.unmap(address, length))
    }

    fn with_transport(&self, action: impl FnOnce(&mut Transport) -> Result<()>) -> Result<()> {
        let result = self.call(|state| {
            let result = action(state.transport.as_mut().ok_or(Errno::NOTCONN)?);
            state.pump(Pace::Flush);
            result
        });
        result.unwrap_or(Err(Errno::CONNABORTED))
    }

    pub fn place(&self, source: &mut Source, offset: u64) -> Result<usize> {
        self.call(|state| state.place(source, offset)).unwrap_or_else(|| Err(self.error_at_exit()))
    }
}

impl State {
    fn place(&mut self, source: &mut Source, offset: u64) -> Result<usize> {
        self.places = true;
        self.pump(Pace::Flush);
        if self.is_placing_over() {
            return Err(self.error.take().unwrap_or(Errno::PIPE));
        }
        let result = self.transport.as_mut().ok_or(Errno::NOTCONN)?.place(source, offset);
        self.awaits_room |= source.remaining() > 0;
        self.settle();
        result
    }

    fn is_placing_over(&self) -> bool {
        let is_gone = self.transport.as_ref().is_some_and(Transport::has_failed);
        is_gone || self.output_ended() || self.peer_ending() == Ending::Disconnected
    }

    pub(super) fn is_ready_to_place(&self) -> bool {
        self.places && (self.is_placing_over() || self.transport.as_ref().is_some_and(Transport::can_place))
    }
}
