//! Direct rsockets: connections and listeners that exist on RDMA alone.
//!
//! The program's descriptor is an unconnected kernel socket, which keeps its flags and options.
//! The RDMA layer is never called with a socket's lock held, since it calls [`Notifier`] back.

mod blocking;
mod fork_mode;
mod listening;
mod native;
mod options;
mod placement;
#[cfg(test)]
mod simulated;
mod stream;

pub use blocking::wait_for;
pub use fork_mode::{Role, Switch};
pub use listening::{Accepted, Listening};
pub use stream::Direct;

use super::Socket;
use super::readiness::{Outlook, Registration};
use super::state::State;
use crate::rdma::Observer;
use crate::sys::Fd;
use crate::sys::lock::Lock;
use crate::sys::log::warn;
use crate::wait::gate::{self, Audience};
use std::sync::Arc;

/// Passes changes of a socket on to whoever sleeps on it.
pub struct Notifier {
    pub audience: Audience,
    pub registrations: Lock<Vec<Registration>>,
}

impl Notifier {
    pub fn follow(&self, registrations: &[Registration]) {
        registrations.clone_into(&mut self.registrations.lock());
    }
}

impl Observer for Notifier {
    fn changed(&self) {
        self.registrations.lock().iter().for_each(|registration| registration.watcher.stir(registration.entry));
        gate::announce(&self.audience);
    }
}

impl Socket {
    /// Readies the socket and the process for RDMA.
    pub(super) fn notifier(&self) -> Option<&Arc<Notifier>> {
        self.notifier_for(&self.state.lock())
    }

    /// Under the lock, so that no fork falls between making the gate and using it.
    pub(super) fn notifier_for(&self, state: &State) -> Option<&Arc<Notifier>> {
        gate::prepare().inspect_err(|error| warn!("staying on TCP: cannot make the wake-up gate: {error}")).ok()?;
        let registrations = Lock::new(state.registrations.to_vec());
        Some(self.notifier.get_or_init(|| Box::new(Arc::new(Notifier { audience: Audience::new(), registrations }))))
    }

    /// `None` for a socket that has turned out to be the kernel's alone.
    pub(super) fn examine_rdma(&self, fd: Fd, interest: u32) -> Option<Outlook> {
        if let Some(datagram) = self.datagram() {
            return Some(datagram.outlook(self, fd));
        }
        self.direct(fd)
            .map(Direct::outlook)
            .or_else(|| self.examine_promoted(fd, interest))
            .or_else(|| self.examine_listener(fd))
    }
}
