//! Calls that meet an error after they have moved bytes.

use super::Socket;
use sys::{Errno, Result};

/// What a call returns that has moved `done` bytes before it met `last`.
pub(super) fn conclude(socket: &Socket, done: usize, last: Result<usize>) -> Result<usize> {
    match last {
        Ok(more) => Ok(done + more),
        Err(error) if done == 0 => Err(error),
        Err(error) => {
            defer(socket, error);
            Ok(done)
        }
    }
}

/// Keeps an error for the next call, since the kernel reports a connection's error only once.
pub fn defer(socket: &Socket, error: Errno) {
    if [Errno::CONNRESET, Errno::TIMEDOUT, Errno::HOSTUNREACH, Errno::NETUNREACH].contains(&error) {
        socket.state.lock().deferred_error = Some(error);
    }
}
