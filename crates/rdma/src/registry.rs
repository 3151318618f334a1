//! What keeps a service thread running: its connections, and the `ServiceHandle`s that other threads hold.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::connection::RdmaConnection;
use crate::scheduler::{Scheduler, Token};
use runtime::lock::Lock;
use sys::{Errno, Result};

pub struct Registry {
    pub scheduler: Arc<Scheduler>,
    contents: Lock<Contents>,
}

#[derive(Default)]
struct Contents {
    connections: BTreeMap<Token, Arc<RdmaConnection>>,
    handles: usize,
    is_exiting: bool,
    /// Pooled memory no longer keeps the thread.
    is_dismissed: bool,
    has_stopped: bool,
}

impl Contents {
    fn takes_work(&self) -> bool {
        !self.has_stopped && !self.is_exiting && !self.is_dismissed
    }
}

impl Registry {
    /// The count of handles starts at one, for the handle that `service::start` returns.
    pub fn new(scheduler: Scheduler) -> Self {
        Self { scheduler: Arc::new(scheduler), contents: Lock::new(Contents { handles: 1, ..Contents::default() }) }
    }

    /// False if the thread has stopped or is about to.
    pub fn takes_work(&self) -> bool {
        self.contents.lock().takes_work()
    }

    /// Counts one more handle. Returns false, and counts nothing, if the thread has stopped or is about to.
    pub fn add_handle(&self) -> bool {
        let mut contents = self.contents.lock();
        contents.handles += usize::from(contents.takes_work());
        contents.takes_work()
    }

    pub fn remove_handle(&self) {
        let mut contents = self.contents.lock();
        contents.handles -= 1;
        if contents.handles == 0 && contents.connections.is_empty() {
            drop(contents);
            self.scheduler.wake();
        }
    }

    /// Hands the connection to the service thread, which keeps it until it has ended.
    pub fn adopt(&self, connection: &Arc<RdmaConnection>) -> Result<()> {
        let mut contents = self.contents.lock();
        if !contents.takes_work() {
            return Err(Errno::NODEV);
        }
        contents.connections.insert(connection.token, connection.clone());
        drop(contents);
        self.scheduler.request_service(connection.token);
        Ok(())
    }

    /// The connection, and whether the process is exiting.
    pub fn get(&self, token: Token) -> Option<(Arc<RdmaConnection>, bool)> {
        let contents = self.contents.lock();
        Some((contents.connections.get(&token)?.clone(), contents.is_exiting))
    }

    pub fn remove(&self, token: Token) {
        let _dropped_unlocked = self.contents.lock().connections.remove(&token);
    }

    /// Returns whether the thread must stop. From then on the registry takes no work.
    pub fn stop_if_idle(&self, has_pooled_memory: bool) -> bool {
        let mut contents = self.contents.lock();
        let is_wanted =
            (contents.handles != 0 || (has_pooled_memory && !contents.is_dismissed)) && !contents.is_exiting;
        contents.has_stopped = contents.connections.is_empty() && !is_wanted;
        contents.has_stopped
    }

    pub fn connections(&self) -> Vec<Arc<RdmaConnection>> {
        self.contents.lock().connections.values().cloned().collect()
    }

    /// Makes the thread stop if nothing needs it any more, and returns whether it will. The caller must keep others from
    /// adding a handle.
    pub fn dismiss(&self) -> bool {
        // First, so that the thread adopts no connection that we then miss.
        let mut contents = self.contents.lock();
        if contents.handles != 0 {
            return false;
        }
        contents.is_dismissed = true;
        drop(contents);
        let is_unused = self.connections().iter().all(|connection| connection.ends_at_once());
        self.contents.lock().is_dismissed = is_unused;
        self.scheduler.wake();
        is_unused
    }

    /// Closes every connection, for `exit`. The thread stops when they are finished, even if handles remain.
    pub fn begin_exit(&self) {
        self.contents.lock().is_exiting = true;
        for connection in self.connections() {
            connection.close(false);
            // Also for a connection that was already closed: the service thread must shorten its linger time.
            self.scheduler.request_service(connection.token);
        }
        self.scheduler.wake();
    }
}
