//! What a promoted TCP connection needs from its stream, beyond a direct rsocket's calls.

use super::RdmaConnection;
use crate::protocol::Ending;
use crate::transport::{Batching, Transport};
use sys::buffer::Source;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Health {
    pub is_up: bool,
    /// The peer's application has closed the connection.
    pub is_peer_closed: bool,
    pub is_writable: bool,
    pub unread: usize,
    /// How many marks have arrived; the sender posts one with each `Fast` header. The count includes every mark that
    /// was sent before any of the `unread` bytes.
    pub marks: u64,
    /// Accepted bytes that the peer's device is not known to have.
    pub undelivered: usize,
}

fn is_up(transport: &Transport) -> bool {
    !transport.has_failed() && transport.protocol().peer_ending() == Ending::Open
}

impl RdmaConnection {
    pub fn health(&self) -> Health {
        self.polled(|state| {
            state.transport.as_ref().map_or_else(Health::default, |transport| Health {
                is_up: is_up(transport),
                is_peer_closed: transport.protocol().peer_ending() == Ending::Disconnected,
                is_writable: is_up(transport) && transport.is_writable(),
                unread: transport.protocol().unread(),
                marks: transport.protocol().ignored_messages(),
                undelivered: transport.undelivered(),
            })
        })
    }

    /// Sends as many bytes as the ring has room for, and returns the count. That is zero once the link is down.
    pub fn offer(&self, source: &mut Source) -> usize {
        self.polled(|state| state.transport.as_mut().filter(|it| is_up(it)).map_or(0, |it| it.write(source)))
    }

    pub fn mark(&self) -> bool {
        self.polled(|state| state.transport.as_mut().is_some_and(Transport::mark))
    }

    pub fn copy_undelivered(&self) -> Vec<u8> {
        self.inner.lock().state.transport.as_ref().map(Transport::copy_undelivered).unwrap_or_default()
    }

    /// If the last requests were posted unsignalled, posts a signalled one, whose completion confirms them all.
    pub fn confirm_delivery(&self) {
        self.polled(|state| {
            state.progress(Batching::Flush);
            state.transport.iter_mut().for_each(Transport::confirm_delivery);
        });
    }

    pub fn sever(&self) {
        self.polled(|state| state.transport.iter_mut().for_each(Transport::sever));
    }
}
