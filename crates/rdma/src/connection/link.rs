//! What a promoted TCP connection needs from its stream, beyond a direct rsocket's calls.

use super::RdmaConnection;
use crate::protocol::Ending;
use crate::transport::{Reserve, Transport, Window};
use sys::buffer::Source;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Health {
    pub is_up: bool,
    pub is_writable: bool,
    pub unread: usize,
    pub has_notes: bool,
    /// The peer's device has acknowledged every note of ours.
    pub are_notes_delivered: bool,
    /// It has not acknowledged a `Keep`, so bytes that only the link has carried may not have arrived.
    pub is_keep_in_doubt: bool,
    /// A ring is larger than at first, or about to change.
    pub is_resized: bool,
    /// The link is down because a request has failed, and not because an end has closed it.
    pub is_faulty: bool,
}

fn is_up(transport: &Transport) -> bool {
    !transport.has_failed() && transport.protocol().peer_ending() == Ending::Open
}

impl RdmaConnection {
    pub fn health(&self) -> Health {
        self.polled(|state| {
            state.transport.as_ref().map_or_else(Health::default, |transport| Health {
                is_up: is_up(transport),
                is_writable: is_up(transport) && transport.is_writable(),
                unread: transport.protocol().unread(),
                has_notes: transport.protocol().notes.has_unread(),
                are_notes_delivered: transport.are_notes_delivered(),
                is_keep_in_doubt: transport.is_keep_in_doubt(),
                is_resized: transport.is_resized(),
                is_faulty: transport.has_failed_request(),
            })
        })
    }

    /// Sends as many bytes as the ring has room for, and returns the count. That is zero once the link is down.
    pub fn offer(&self, source: &mut Source) -> usize {
        self.polled(|state| state.transport.as_mut().filter(|it| is_up(it)).map_or(0, |it| it.write(source)))
    }

    pub fn adjust_window(&self, wanted: u8, reserve: Reserve) -> Window {
        self.polled(|state| state.transport.as_mut().map(|it| it.adjust_window(wanted, reserve)).unwrap_or_default())
    }

    pub fn send_note(&self, note: u64, is_keep: bool) {
        self.call(|state| state.transport.iter_mut().for_each(|transport| transport.send_note(note, is_keep)));
    }

    pub fn take_note(&self) -> Option<u64> {
        self.inner.lock().state.transport.as_mut()?.take_note()
    }

    pub fn copy_last_sent(&self, length: usize) -> Vec<u8> {
        self.inner.lock().state.transport.as_ref().map(|transport| transport.copy_last_sent(length)).unwrap_or_default()
    }

    pub fn sever(&self) {
        self.polled(|state| state.transport.iter_mut().for_each(Transport::sever));
    }
}
