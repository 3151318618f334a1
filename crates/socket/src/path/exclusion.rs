//! Applies `RSRS_ONLY` and `RSRS_EXCEPT` as soon as enough is known of a socket.

use crate::state::State;
use runtime::settings::settings;
use shared::reason::Reason;
use shared::scope::Facts;
use std::net::SocketAddr;
use sys::Fd;
use sys::tcp::Addresses;

/// Whether the program's name settles the matter, and how.
pub fn allows_program() -> Option<bool> {
    settings().scope.allows(Facts::default())
}

impl State {
    fn exclude_unless_allowed(&mut self, fd: Fd, facts: Facts) {
        if settings().scope.allows(facts) == Some(false) {
            // Fork mode must not switch to an rsocket either.
            self.pinned.take_if(|reason| *reason == Reason::UpstreamFork);
            self.pin(fd, Reason::Excluded);
        }
    }

    pub fn judge_destination(&mut self, fd: Fd, destination: SocketAddr) {
        self.exclude_unless_allowed(fd, Facts { server_port: Some(destination.port()), peer: Some(destination.ip()) });
    }

    /// For a connection that `connect` has not made. It costs system calls only if a rule needs them.
    pub fn judge_connection(&mut self, fd: Fd) {
        if allows_program().is_none()
            && let Ok(Addresses { local, peer }) = Addresses::of(fd)
        {
            let server = if self.is_connector { peer } else { local };
            self.exclude_unless_allowed(fd, Facts { server_port: Some(server.port()), peer: Some(peer.ip()) });
        }
    }
}

/// A direct listener takes whoever comes, so it may open only where no peer would be left out.
pub fn allows_every_client(port: u16) -> bool {
    settings().scope.allows(Facts { server_port: Some(port).filter(|&port| port != 0), peer: None }) == Some(true)
}
