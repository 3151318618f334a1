//! POSIX socket behaviour, once for both APIs and every path.
//!
//! The program's descriptor is always a real kernel socket. [`Socket`] is what we know beside it.
//! `path` decides where bytes travel, `io` moves them, `direct` serves connections that exist only
//! on RDMA and `promoted` those that move there, `readiness` answers the waits, and `lifetime`
//! follows descriptors and processes.

mod blocking;
pub mod connection;
pub mod datagram;
mod direct;
pub mod exit;
pub mod io;
pub mod lifetime;
pub mod mux;
mod notifier;
pub mod options;
pub mod origin;
pub mod partial;
mod path;
pub mod promoted;
pub mod readiness;
pub mod report;
mod state;
pub mod statistics;

use datagram::Datagram;
use direct::{Direct, Switch};
use notifier::Notifier;
use once_cell::race::OnceBox;
use once_cell::sync::OnceCell;
use promoted::Promoted;
use runtime::critical;
use runtime::lock::Lock;
use runtime::table::{Handle, Table};
use shm::Segment;
use state::State;
use std::sync::Arc;
use sys::{Fd, Result};

pub static SOCKETS: Table<Socket> = Table::new();

/// The call that the program made, ready to go to libc unchanged.
pub type Original<'a> = &'a mut dyn FnMut() -> Result<usize>;

/// One TCP socket of this process, however many descriptors it has.
pub struct Socket {
    state: Lock<State>,
    // Each cell is set at most once, under the state's lock, and then read without it.
    segment: OnceCell<Arc<Segment>>,
    direct: OnceBox<Direct>,
    notifier: OnceBox<Arc<Notifier>>,
    datagram: OnceBox<Datagram>,
    switch: Switch,
    promoted: OnceBox<Arc<Promoted>>,
}

impl Socket {
    fn new(state: State) -> Self {
        state.publish();
        Self {
            state: Lock::new(state),
            segment: OnceCell::new(),
            direct: OnceBox::new(),
            notifier: OnceBox::new(),
            datagram: OnceBox::new(),
            switch: Switch::default(),
            promoted: OnceBox::new(),
        }
    }

    /// Whether the socket has had to do with direct rsockets, which cannot be handed over.
    fn is_direct(&self) -> bool {
        self.notifier.get().is_some() && self.promoted.get().is_none()
    }

    /// Whether the socket has ever had more to it than the kernel knows.
    #[inline]
    pub fn is_attended(&self) -> bool {
        self.segment.get().is_some() || self.notifier.get().is_some()
    }
}

/// Runs `body` as a critical section if `fd` is a socket of ours.
#[inline(always)]
pub fn with<R>(fd: Fd, body: impl FnOnce(&Handle<Socket>) -> R) -> Option<R> {
    if !SOCKETS.contains(fd.0) {
        return None;
    }
    critical::section(|| {
        let result = SOCKETS.get(fd.0).map(|socket| critical::guarded(socket, |socket| body(socket)));
        exit::stop_if_exiting();
        result
    })
}
