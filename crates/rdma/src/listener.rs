//! The application's handle on a listening rsocket.

use std::net::SocketAddr;
use std::sync::Arc;

use super::accept_queue::AcceptQueue;
use super::host::Host;
use super::scheduler::Token;
use super::service::ServiceHandle;
use super::{Observer, Options, Stream};
use sys::Result;

pub struct Listener {
    queue: Arc<AcceptQueue>,
    token: Token,
    service_handle: Arc<ServiceHandle>,
    host: &'static Host,
}

impl Listener {
    pub fn bind(address: SocketAddr, backlog: u32, options: &Options, observer: Arc<dyn Observer>) -> Result<Self> {
        let host = Host::usable();
        let library = host.library()?;
        let service_handle = Arc::new(host.service_handle()?);
        let (token, queue) =
            (service_handle.service.scheduler().new_token(), Arc::new(AcceptQueue::new(backlog, options, observer)));
        service_handle.service.with_manager(library, |manager| manager.listen(token, address, queue.clone()))?;
        host.destinations.lock().forget_refusals();
        Ok(Self { queue, token, service_handle, host })
    }

    /// Changes the sizes for connections that are still to come. Programs such as rstream set them after `listen`.
    pub fn set_options(&self, options: &Options) {
        if let Some(queue) = self.own() {
            queue.set_options(options);
        }
    }

    /// Makes the completion channel for a waiting connect request. A promotion's listener answers only after this. Call
    /// it on one of the program's threads; `CompletionChannel` explains why.
    pub fn create_request_channel(&self) -> Result<()> {
        match self.own().is_some_and(AcceptQueue::take_channel_request) {
            true => self.service_handle.service.create_request_channel(self.token),
            false => Ok(()),
        }
    }

    pub fn accept(&self) -> Option<Stream> {
        Some(Stream::new(self.own()?.pop()?, self.host, &self.service_handle))
    }

    pub fn pending(&self) -> usize {
        self.own().map_or(0, AcceptQueue::len)
    }

    /// Whether a request has been admitted and its connection not accepted yet.
    pub fn expects_connection(&self) -> bool {
        self.queue.expects_connection()
    }

    /// Whether the connection manager has dropped this listener, as it does when the device is removed.
    pub fn has_stopped_listening(&self) -> bool {
        Arc::strong_count(&self.queue) == 1
    }

    /// How many connections have ever become ready to accept.
    pub fn arrivals(&self) -> u64 {
        self.queue.arrivals()
    }

    pub fn inherited(&self) -> bool {
        self.host.is_inherited()
    }

    fn own(&self) -> Option<&AcceptQueue> {
        (!self.inherited()).then_some(&self.queue)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.inherited() {
            return std::mem::forget((self.queue.clone(), self.service_handle.clone()));
        }
        // Destroy the id now and not on the service thread, so that the program can bind the port again at once.
        self.service_handle.service.forget_id(self.token);
        self.queue.close();
    }
}
