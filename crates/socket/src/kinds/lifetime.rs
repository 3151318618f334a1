//! What a fork, a hand-over and the close do to each kind.

use super::kind::Kind;
use crate::common::{Common, Context, Share};
use crate::interface::{Event, Report};
use runtime::log::{self, Level, info};
use shared::reason::Reason;
use std::any::Any;
use sys::{Result, clock};

impl Kind {
    /// Whether `prepare_fork` would do no more than count the child.
    pub fn is_ready_for_fork(&self, common: &Common) -> bool {
        match self {
            Self::Tcp(connection) => connection.route().is_ready_for_fork(common),
            Self::Listener(_) | Self::Direct(_) | Self::Datagram(_) => false,
        }
    }

    /// Counts the child as a holder, and takes the socket off RDMA. `new_share` fails if memory is short.
    pub fn prepare_fork(&mut self, cx: &mut Context, new_share: impl FnOnce() -> Option<Share>) {
        let needs_share = match self {
            Self::Tcp(connection) => {
                connection.refresh_unless_passive(cx);
                !connection.route().is_kernels_alone()
            }
            Self::Direct(_) => true,
            Self::Listener(_) | Self::Datagram(_) => false,
        };
        let is_first = needs_share && !cx.holders.is_shared();
        if is_first {
            match new_share() {
                Some(share) => cx.holders.set_share(share),
                None => self.on(cx, Event::Demote(Reason::NoResources)),
            }
        }
        cx.holders.add_child();
        self.on(cx, Event::Fork);
        if let Self::Tcp(connection) = self {
            connection.route_as_it_is().prepare_for_child(cx, is_first);
        }
    }

    /// Gives a way to take the lock that the socket shares with a background thread, for the length of a fork.
    pub fn background_lock(&self) -> Option<impl FnOnce() -> Box<dyn Any> + use<>> {
        match self {
            Self::Tcp(connection) => connection.route().background_lock(),
            // The `rdma` crate does not use their state in a child, so it may be copied half changed.
            Self::Listener(_) | Self::Direct(_) | Self::Datagram(_) => None,
        }
    }

    /// This process lets go of the socket, whose descriptor closes next.
    pub fn depart(&mut self, cx: &mut Context) {
        if cx.holders.is_departing() {
            return;
        }
        let is_last = cx.holders.depart();
        if let Some(addresses) = log::enabled(Level::Info).then(|| cx.addresses()).flatten() {
            let Report { path, tcp, shm, rdma, .. } = cx.complete_report(self.report(cx));
            let counts = [("tcp", tcp), ("shm", shm), ("rdma", rdma)]
                .map(|(name, [sent, received])| format!("{name}_sent={sent} {name}_received={received}"));
            let role = if cx.kernel.is_connector() { "client" } else { "server" };
            let (calls, began) = (
                cx.kernel.sent().transfers() + cx.kernel.received().transfers(),
                cx.kernel.known_since().unwrap_or_default(),
            );
            let [began, lasted] = [began, clock::monotonic().saturating_sub(began)].map(|time| time.as_micros());
            let (path, counts) = (path.or_switched_off(), counts.join(" "));
            info!(
                "closed {addresses} {path} {counts} role={role} tcp_calls={calls} began_us={began} lasted_us={lasted}"
            );
        }
        self.on(cx, Event::Close { is_last });
        if is_last {
            self.release_to_successor(cx);
        }
    }

    /// Whether the socket exists only on RDMA, in whole or in part, so that it can never be left to the kernel.
    pub fn needs_rdma(&self) -> bool {
        match self {
            Self::Tcp(_) => false,
            Self::Listener(listener) => listener.has_rdma_side(),
            Self::Direct(_) | Self::Datagram(_) => true,
        }
    }

    /// Whether the library could forget the socket without changing what the program sees.
    pub fn is_kernels_alone(&mut self, cx: &mut Context) -> bool {
        match self {
            Self::Tcp(connection) => connection.call(cx, |route, _| route.is_kernels_alone()),
            Self::Listener(_) | Self::Direct(_) | Self::Datagram(_) => !self.needs_rdma(),
        }
    }

    /// See `Route::is_at_descriptor`.
    pub fn is_at_descriptor(&self, cx: &Context) -> bool {
        match self {
            Self::Tcp(connection) => connection.route().is_at_descriptor(cx),
            Self::Listener(_) | Self::Direct(_) | Self::Datagram(_) => true,
        }
    }

    /// Follows `Event::HandOver`. Whether a reader of the kernel socket would miss bytes, or get foreign ones.
    pub fn has_stranded_bytes(&mut self, cx: &mut Context) -> bool {
        match self {
            Self::Tcp(connection) => connection.call(cx, |route, cx| route.has_stranded_bytes(cx)),
            Self::Listener(_) | Self::Direct(_) | Self::Datagram(_) => false,
        }
    }

    /// Whether the peer has died, and has left bytes that only our hooks can read.
    pub fn has_bytes_of_dead_peer(&mut self, cx: &mut Context) -> bool {
        let Self::Tcp(connection) = self else { return false };
        connection.route_as_it_is().has_bytes_of_dead_peer(cx)
    }

    /// See `Route::replace_socket`.
    pub fn replace_socket(&mut self, cx: &mut Context) -> Result<()> {
        let Self::Tcp(connection) = self else { return Ok(()) };
        let outcome = connection.call(cx, |route, cx| route.replace_socket(cx));
        // Nothing is left to drain now.
        connection.refresh(cx);
        outcome
    }

    /// See [`crate::routes::Connection::shed_descriptors`].
    pub fn shed_descriptors(&mut self, cx: &mut Context, may_demote: bool) -> bool {
        match self {
            Self::Tcp(connection) => connection.shed_descriptors(cx, may_demote),
            // They cannot work without theirs.
            Self::Listener(_) | Self::Direct(_) | Self::Datagram(_) => false,
        }
    }
}
