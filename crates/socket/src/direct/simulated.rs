//! Real sockets on simulated verbs, for tests.

use crate::Socket;
use crate::lifetime::{self, Heritage};
use rdma::sim;
use runtime::critical;
use sys::Fd;

impl Socket {
    /// Follows the new TCP socket `placeholder` as a direct connection, and returns the far end.
    pub fn connect_simulated(placeholder: Fd, options: &rdma::Options) -> rdma::Stream {
        let (near, far) = sim::pair(options);
        let destination = near.peer_address();
        critical::section(|| lifetime::track(placeholder, Heritage::new(0, Some(options.clone()), None)));
        assert_eq!(crate::with(placeholder, |socket| socket.adopt_stream(placeholder, near, destination)), Some(true));
        far
    }
}
