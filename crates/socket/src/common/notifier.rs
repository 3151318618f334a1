//! Wakes the threads and epoll sets that wait for a socket, after a change that the kernel has not seen.

use super::watchers::Registration;
use rdma::Observer;
use runtime::gate::{self, Audience};
use runtime::lock::{self, Lock};
use shared::settings::GateMode;
use std::any::Any;
use std::sync::Arc;

pub struct Notifier {
    audience: Audience,
    mode: GateMode,
    /// A copy of the socket's own list. Background threads call `changed`, and must not take the socket's lock.
    registrations: Lock<Vec<Registration>>,
}

impl Notifier {
    pub(super) fn new(registrations: &[Registration], mode: GateMode) -> Self {
        Self { audience: Audience::new(), mode, registrations: Lock::new(registrations.to_vec()) }
    }

    /// The threads that are asleep on the socket.
    pub fn audience(&self) -> &Audience {
        &self.audience
    }

    pub(super) fn set_registrations(&self, registrations: &[Registration]) {
        registrations.clone_into(&mut self.registrations.lock());
    }

    /// Takes the lock for the length of a fork.
    pub fn hold(self: Arc<Self>) -> Box<dyn Any> {
        lock::hold(self, |notifier| &notifier.registrations)
    }
}

impl Observer for Notifier {
    fn changed(&self) {
        self.registrations.lock().iter().for_each(Registration::notify);
        gate::announce(&self.audience, self.mode);
    }
}
