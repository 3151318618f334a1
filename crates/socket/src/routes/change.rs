//! What can move a connection from one route to another. `Connection::change_route` has the table.

use shared::reason::Reason;
use shm::Segment;
use shm::rendezvous::{Meeting, Rendezvous};
use std::sync::Arc;
use sys::tcp::Addresses;

pub enum Change {
    /// The peer is on this host, and a rendezvous with it has begun.
    Search(Rendezvous),
    /// The rendezvous has ended without the peer, or the search for a link must pause.
    BackOff,
    /// Both ends have mapped this segment.
    Met(Meeting),
    /// Another holder of the socket has met the peer, with this segment.
    Join(Arc<Segment>),
    /// One end has passed to another program, and the old lane is empty.
    Renew,
    /// Both ends follow the lane's protocol.
    Resume,
    /// One end has stopped following it, as after a fork.
    Pause,
    /// The peer is not on this host, but RDMA may reach it.
    Dial(Addresses),
    /// A link exists, so the kernel alone no longer serves the connection.
    Engage,
    /// Nothing is left to read outside the kernel, and no header can come.
    Drained,
    /// The route belongs to the parent of this process.
    Abandon,
    Demote(Reason),
}
