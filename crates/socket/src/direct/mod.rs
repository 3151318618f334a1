//! Direct rsockets: connections and listeners that exist on RDMA alone.
//!
//! The program's descriptor is an unconnected kernel socket, which keeps its flags and options.
//! The RDMA layer is never called with a socket's lock held, since it calls the notifier back.

mod fork_mode;
mod listening;
mod native;
mod options;
mod placement;
#[cfg(test)]
mod simulated;
mod stream;

pub use fork_mode::{Role, Switch};
pub use listening::{Accepted, Listening};
pub use stream::Direct;
