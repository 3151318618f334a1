//! What can happen to a socket, apart from transfers and waits.

use libc::c_int;
use shared::reason::Reason;
use std::net::Shutdown;

/// Every kind and every route answers each of these by a `match` without a wildcard, so a new event does
/// not compile until all have said what it means for them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    /// The program has called `shutdown`. The kernel is told afterwards.
    Shutdown(Shutdown),
    /// The kernel drops the connection and its unread bytes, as at `connect(AF_UNSPEC)`.
    Disconnect,
    /// The kernel has accepted a `setsockopt`. `value` is the option's first integer.
    OptionSet { level: c_int, name: c_int, value: c_int },
    /// The connection must stay on TCP from now on. The program still uses it through our hooks.
    Demote(Reason),
    /// A `HandOver` of many sockets follows. A route that must then wait for its peer asks the peer now, so
    /// that the waits overlap.
    PrepareHandOver(Reason),
    /// Like `Demote`, for a socket that code outside our hooks is about to use.
    HandOver(Reason),
    /// Something that we cannot wake waits for input, such as `O_ASYNC`. Input must pass through the kernel.
    UnseenWait,
    /// An epoll set that holds the socket is itself polled. The set's descriptor must not turn readable for
    /// traffic of our own.
    SetExposed,
    /// Like `PrepareHandOver`, before a `Fork`.
    PrepareFork,
    /// Like `PrepareHandOver`, before the `Close` of an exit.
    PrepareExit,
    /// The process is about to fork, and the child has been counted as a holder.
    Fork,
    /// Told in the child of a fork, where no other thread is inside a call any more.
    Forked,
    /// One of the socket's descriptors is closing. The event's descriptor is one that stays open.
    Renumber,
    /// The last descriptor is closing while another thread is inside a call. `Close` follows when that call ends.
    CloseDuringCall,
    /// The process is letting go of the socket. `is_last` if no other process holds it.
    Close { is_last: bool },
    /// Like `Close`, but by an `exec`. That can fail, so the connection must stay usable.
    Exec { is_last: bool },
}
