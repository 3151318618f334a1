//! How the layer above learns that a stream, a listener or a datagram socket has changed.

pub trait Observer: Send + Sync {
    /// Completions or connection events were handled, or a shutdown changed the state. It is called by
    /// the thread that did the work, after the state was recorded and with no lock of this module held.
    fn changed(&self);

    /// The peer has disconnected, or the connection was released. It is called under the same rules as `changed`.
    fn lost(&self) {}

    /// Asked for each connect request to a listener. If it returns false, the request is rejected.
    fn accepts_requests(&self) -> bool {
        true
    }
}
