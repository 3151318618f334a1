//! Direct placement on a connection: `riomap`, `riounmap` and `riowrite`.

use super::RdmaConnection;
use crate::transport::{Batching, Transport};
use crate::verbs::UserBuffer;
use sys::buffer::Source;
use sys::{Errno, Result};

impl RdmaConnection {
    pub fn map(&self, user_buffer: UserBuffer, offset: Option<u64>) -> Result<()> {
        self.with_transport(|transport| transport.map(user_buffer, offset))
    }

    pub fn unmap(&self, address: u64, length: u32) -> Result<()> {
        self.with_transport(|transport| transport.unmap(address, length))
    }

    fn with_transport(&self, action: impl FnOnce(&mut Transport) -> Result<()>) -> Result<()> {
        let result = self.call(|state| {
            let result = action(state.transport.as_mut().ok_or(Errno::NOTCONN)?);
            state.progress(Batching::Flush);
            result
        });
        result.unwrap_or(Err(Errno::CONNABORTED))
    }

    pub fn place(&self, source: &mut Source, offset: u64) -> Result<usize> {
        self.call(|state| state.place(source, offset)).unwrap_or(Err(Errno::CONNABORTED))
    }
}
