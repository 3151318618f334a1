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
    /// Nobody is inside these.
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
    /// Raises the flag. Threads may still be inside sockets.
    fn announce() -> Self {
        let lock = STANDSTILL.lock();
        STANDSTILL_OWNER.store(thread::identity(), SeqCst);
        Self { sockets: Vec::new(), _lock: lock }
    }

    fn all_sockets(&self) -> Vec<Borrowed<Socket>> {
        // SAFETY: a socket leaves the table before it is dropped, and its drop begins by taking its lock. So none that is
        // in the table now can be dropped by another thread until we end. This thread holds a handle to any that it changes.
        unsafe { SOCKETS.borrow_all() }
    }

    pub fn begin() -> Self {
        let mut standstill = Self::announce();
        standstill.sockets = standstill.all_sockets();
        standstill.sockets.iter().for_each(|socket| await_exit(socket));
        standstill
    }

    /// For a caller that knows that nobody has a handle to any other socket, and that nobody can get one. It keeps its
    /// handles for longer than the standstill.
    pub fn begin_with(sockets: &[Handle<Socket>]) -> Self {
        let mut standstill = Self::announce();
        // SAFETY: the caller's handles keep them alive, and a drop by another thread waits for our end in any case.
        standstill.sockets = sockets.iter().map(|socket| unsafe { socket.borrow() }).collect();
        standstill.sockets.iter().for_each(|socket| await_exit(socket));
        standstill
    }

    /// Handles to the sockets for which `is_wanted` is true, in the order of their ids. It must take no socket's lock.
    /// The standstill lasts for this one walk.
    pub fn select(mut is_wanted: impl FnMut(View) -> bool) -> Vec<Handle<Socket>> {
        let standstill = Self::announce();
        let sockets = standstill.all_sockets();
        let wanted = sockets.iter().filter(|socket| {
            await_exit(socket);
            // SAFETY: the flag is up, and we have seen the lock free since.
            is_wanted(unsafe { View::of(socket) })
        });
        wanted.filter_map(Borrowed::to_handle).collect()
    }

    /// Like `select`, in a forked child. It frees the locks that the parent's other threads were just about to release.
    pub fn select_in_child(self, mut is_wanted: impl FnMut(View) -> bool) -> Vec<Handle<Socket>> {
        let wanted = self.sockets.iter().filter(|socket| {
            if socket.state().is_locked() {
                // SAFETY: the thread that has the lock does not exist in this process, and has not touched the state.
                unsafe { socket.state().raw().forget_holder() };
            }
            // SAFETY: the flag is up, and the parent has seen the lock free since.
            is_wanted(unsafe { View::of(socket) })
        });
        wanted.filter_map(Borrowed::to_handle).collect()
    }
}

/// Waits for a thread that was inside the socket before the flag was raised.
fn await_exit(socket: &Socket) {
    if socket.state().is_locked() {
        drop(socket.state().lock());
    }
}

impl<'a> View<'a> {
    /// # Safety
    /// The flag must be up for as long as the view lives, and the socket's lock must have been free since it was raised.
    /// Any thread that gets the lock then releases it again without touching the state.
    unsafe fn of(socket: &'a Borrowed<Socket>) -> Self {
        // SAFETY: the same contract as this function's.
        let state = unsafe { &*socket.state().data_ptr() };
        Self { socket, kind: &state.kind, common: &state.common, handles: socket.count() }
    }
}

impl Drop for Standstill {
    fn drop(&mut self) {
        STANDSTILL_OWNER.store(0, Release);
    }
}
