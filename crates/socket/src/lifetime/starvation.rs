//! Gives descriptors back to a program that has run out of them.

use crate::SOCKETS;

/// Closes the descriptors that only a rendezvous needs.
pub fn end_meetings() {
    SOCKETS.objects().iter().for_each(|socket| socket.state.lock().give_way());
}

/// Returns a few promoted connections to TCP for good. Tells whether that has closed a descriptor.
pub fn give_up_links() -> bool {
    /// No call needs more than two descriptors, and each of these gives at least one.
    const AT_ONCE: usize = 2;
    SOCKETS.objects().iter().filter(|socket| socket.state.lock().give_up_link()).take(AT_ONCE).count() != 0
}
