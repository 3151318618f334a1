//! Keeps all other threads out of all sockets for the length of a fork, without writing to any socket.
//!
//! After a fork, the first write to a page costs a fault and a copy. Taking and releasing each socket's lock would so cost
//! a hundred times the fork itself. Instead a thread that has taken a socket's lock checks a flag, and steps back while
//! that is set. The forking thread sets the flag, and waits until it has seen each lock free.
#![allow(unsafe_code)]

use crate::common::Common;
use crate::kinds::Kind;
use crate::socket::{SOCKETS, STANDSTILL, STANDSTILL_OWNER, Socket};
use runtime::lock::Guard;
use runtime::table::{Borrowed, Handle};
use runtime::thread;
use std::sync::atomic::Ordering::{Release, SeqCst};

/// Its place in the order of locks is that of a socket's.
pub struct Standstill {
    sockets: Vec<Borrowed<Socket>>,
    _lock: Guard<'static, ()>,
}

/// What can be read of a socket during a standstill.
pub struct View<'a> {
    pub socket: &'a Socket,
    pub kind: &'a Kind,
    pub common: &'a Common,
    pub handles: usize,
}

impl Standstill {
    pub fn begin() -> Self {
        let lock = STANDSTILL.lock();
        STANDSTILL_OWNER.store(thread::identity(), SeqCst);
        // SAFETY: a socket leaves the table before it is dropped, and its drop begins by taking its lock. So none that is
        // in the table now can be dropped by another thread until we end. This thread holds a handle to any that it changes.
        let sockets = unsafe { SOCKETS.borrow_all() };
        sockets.iter().filter(|socket| socket.state().is_locked()).for_each(|socket| drop(socket.state().lock()));
        Self { sockets, _lock: lock }
    }

    /// Handles to the sockets for which `is_wanted` is true, in the order of their ids. It must take no socket's lock.
    pub fn select(&self, mut is_wanted: impl FnMut(View) -> bool) -> Vec<Handle<Socket>> {
        let wanted = self.sockets.iter().filter(|socket| {
            // SAFETY: whoever had the lock before we began has released it. Any other thread that gets it releases it
            // again without touching the state.
            let state = unsafe { &*socket.state().data_ptr() };
            is_wanted(View { socket, kind: &state.kind, common: &state.common, handles: socket.count() })
        });
        wanted.filter_map(Borrowed::to_handle).collect()
    }

    /// In a forked child, frees the locks that the parent's other threads were just about to release.
    pub fn free_locks_in_child(&self) {
        for socket in self.sockets.iter().filter(|socket| socket.state().is_locked()) {
            // SAFETY: the thread that has the lock does not exist in this process, and has not touched the state.
            unsafe { socket.state().raw().forget_holder() };
        }
    }
}

impl Drop for Standstill {
    fn drop(&mut self) {
        STANDSTILL_OWNER.store(0, Release);
    }
}
