//! A connect request that awaits its answer.

use std::sync::Arc;
use std::thread;

use crate::connection::RdmaConnection;
use crate::transport::Endpoint;
use crate::verbs::Id;
use runtime::lock::Lock;
use sys::{Errno, Result};

const STACK: usize = 128 * 1024;

pub struct ConnectRequest(Arc<Lock<Option<Endpoint>>>);

impl ConnectRequest {
    /// Sends the request. Call it on the service thread: on iWARP this starts another thread, which must inherit a mask
    /// that blocks all signals.
    pub fn send(
        id: &Arc<Id>,
        endpoint: Endpoint,
        private_data: Vec<u8>,
        connection: &Arc<RdmaConnection>,
    ) -> Result<Self> {
        let endpoint = Arc::new(Lock::new(Some(endpoint)));
        if !id.is_iwarp() {
            return id.connect(&private_data).map(|()| Self(endpoint));
        }
        // Soft-iWARP makes its TCP connection inside `rdma_connect`, which blocks for minutes if the host is silent, so
        // the call gets a thread. Destroying the queue pair would block as long. The thread therefore keeps a reference
        // to the endpoint, and is the one to destroy it if the connect has timed out meanwhile.
        let (id, kept, connection) = (id.clone(), endpoint.clone(), Arc::downgrade(connection));
        let connect = move || {
            if let (Err(error), Some(connection)) = (id.connect(&private_data), connection.upgrade()) {
                connection.fail_to_connect(error);
            }
            drop(kept);
        };
        thread::Builder::new()
            .name("rsrs-connect".into())
            .stack_size(STACK)
            .spawn(connect)
            .map_err(|_| Errno::NOMEM)?;
        Ok(Self(endpoint))
    }

    pub fn answered(self) -> Result<Endpoint> {
        self.0.lock().take().ok_or(Errno::PROTO)
    }
}
