//! How the layer above learns that a stream, a listener or a datagram socket has changed.

pub trait Observer: Send + Sync {
    /// Completions or connection events were handled, or a shutdown changed the state. It is called by
    /// the thread that did the work, after the state was recorded and with no lock of this module held.
    fn changed(&self);

    /// The connection manager has ended the connection. It is called like `changed`.
    fn lost(&self) {}

    /// Whether a listener's connect requests will be accepted by anybody.
    fn is_welcoming(&self) -> bool {
        true
    }
}
