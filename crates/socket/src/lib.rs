//! POSIX socket behaviour, once for both APIs and for every way that bytes can travel.
//!
//! The program's descriptor is always a real kernel socket, and a [`Socket`] is what we know beside it. Each module
//! imports only from those above it in this list:
//!
//! | Module | Job |
//! |---|---|
//! | `interface` | The types in which the rest talk to each other: events, steps, readiness, reports |
//! | `common` | The state that every socket has |
//! | `routes` | Where a TCP connection's bytes travel, and the moves from one route to another |
//! | `kinds` | What a socket is: a TCP connection, a listener, a direct rsocket or a datagram rsocket |
//! | `exit`, `socket`, `waits` | The socket with its lock, and what the waits ask of it |
//! | `lifetime` | Descriptors that appear and close; fork, exec, exit and hand-over |
//! | `calls` | The program's calls, and the one driver that makes them block |
//! | `mux` | poll, select and epoll |
//! | `descriptors`, `process` | Events that concern sockets and epoll sets alike |
//! | `uring` | The requests that the program gives to an io_uring |

pub mod calls;
mod common;
pub mod descriptors;
mod exit;
mod interface;
mod kinds;
pub mod lifetime;
pub mod mux;
pub mod process;
mod routes;
mod socket;
mod standstill;
pub mod uring;
mod waits;

pub use interface::{Path, Payload, Report};
pub use kinds::Destination;
pub use socket::{SOCKETS, Socket, with};
