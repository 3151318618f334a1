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
    /// Call it on the service thread, whose mask keeps signals from a thread that it starts.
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
        // Soft-iWARP makes its TCP connection inside the call, which a silent host draws out for minutes. Destroying
        // the queue pair would wait for the call too, so after a deadline that is left to this thread.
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
