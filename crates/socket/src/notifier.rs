//! Passes the changes of a socket on RDMA on to whoever sleeps on it.

use super::Socket;
use super::readiness::Registration;
use super::state::State;
use rdma::Observer;
use runtime::gate::{self, Audience};
use runtime::lock::Lock;
use runtime::log::warn;
use std::sync::Arc;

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
}
