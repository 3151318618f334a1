//! Direct placement: exposes the application's buffers, and writes into the peer's.

use super::{Batching, COPY_PIECE, Mappings, Transport};
use crate::protocol::{Buffer, IomapEntry};
use crate::verbs::UserBuffer;
use sys::buffer::Source;
use sys::{Errno, Result};

impl Transport {
    /// Registers the buffer and lets the peer write it at `offset`. Without an offset it is only recorded, so that
    /// `unmap` finds it.
    pub fn map(&mut self, user_buffer: UserBuffer, offset: Option<u64>) -> Result<()> {
        let (address, length) = (user_buffer.address(), user_buffer.length());
        let Some(offset) = offset else {
            self.mappings.unexposed.push((address, length));
            return Ok(());
        };
        let is_free = |index: &u32| !self.mappings.exposed.contains_key(index);
        let index = (0..self.protocol.iomap.capacity()).find(is_free).ok_or(Errno::NOMEM)?;
        let key = self.end.queue_pair.as_mut().ok_or(Errno::NOTCONN)?.expose(user_buffer)?;
        let buffer = Buffer { address, key, length };
        self.mappings.exposed.insert(index, buffer);
        self.protocol.iomap.offer(index, IomapEntry { offset, buffer });
        self.transmit(Batching::Flush);
        Ok(())
    }

    pub fn unmap(&mut self, address: u64, length: u32) -> Result<()> {
        let Mappings { exposed, unexposed } = &mut self.mappings;
        let named = exposed.extract_if(.., |_, buffer| (buffer.address, buffer.length) == (address, length)).next();
        let Some((index, buffer)) = named else {
            unexposed.swap_remove(unexposed.iter().position(|&known| known == (address, length)).ok_or(Errno::INVAL)?);
            return Ok(());
        };
        self.end.queue_pair.iter_mut().for_each(|queue_pair| queue_pair.withdraw(buffer.key));
        // Clear the entry in the peer's table. A write with the withdrawn key would fail the connection.
        self.protocol.iomap.offer(index, IomapEntry::default());
        self.transmit(Batching::Flush);
        Ok(())
    }

    /// Deregisters all mapped buffers. The application may reuse them as soon as `close` returns, even if the
    /// connection lingers.
    pub(super) fn withdraw_mappings(&mut self) {
        for buffer in std::mem::take(&mut self.mappings).exposed.into_values() {
            self.end.queue_pair.iter_mut().for_each(|queue_pair| queue_pair.withdraw(buffer.key));
        }
    }

    /// Whether `place` can post now. Its bytes go through the stream's send ring, so all earlier bytes must have been
    /// posted.
    pub fn can_place(&self) -> bool {
        let has_room = self.end.can_transmit() && self.end.sends.free_bytes() >= self.small_write();
        has_room && self.unsent() == 0 && !self.protocol.iomap.owes_entry() && !self.has_failed()
    }

    /// Writes to the peer's mappings from `offset` on, and stops where there is none.
    pub fn place(&mut self, source: &mut Source, offset: u64) -> Result<usize> {
        let mut placed = 0;
        while source.remaining() > 0
            && let Some(target) = self.protocol.iomap.find(offset.saturating_add(placed as u64))
        {
            if !self.can_place() {
                return if placed == 0 { Err(Errno::AGAIN) } else { Ok(placed) };
            }
            let piece = self.end.sends.next_free(source.remaining().min(target.length as usize).min(COPY_PIECE));
            let bytes = self.end.memory.send_ring + piece.start..self.end.memory.send_ring + piece.end;
            if !source.copy_all_to(self.end.memory.span(&bytes)) {
                return if placed == 0 { Err(Errno::FAULT) } else { Ok(placed) };
            }
            placed += self.end.sends.append(piece.len()).len();
            if let Err(error) = self.end.place(bytes, target) {
                self.fail(error);
            }
        }
        Ok(placed)
    }
}
