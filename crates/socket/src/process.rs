//! Fork, exec and exit, for the whole library.

use crate::common::statistics;
use crate::lifetime::{self, process as sockets};
use crate::mux::epoll::{self, SETS};
use crate::routes::timer_thread;
use crate::socket::SOCKETS;
use crate::{exit, mux};
use rdma::verbs;
use runtime::{critical, gate, heap, private, signal};
use shared::reason::Reason;
use std::any::Any;
use std::cell::Cell;
use std::mem::ManuallyDrop;
use sys::process;

pub use sockets::release_parent;

/// Every lock of the library, so that the child gets no half-made change. They are released in the order of the fields.
struct Frozen {
    _heap: heap::Held,
    _others: LockStack,
}

/// Releases its locks in the reverse of the order in which they were taken.
struct LockStack(Vec<Box<dyn Any>>);

impl Drop for LockStack {
    fn drop(&mut self) {
        while self.0.pop().is_some() {}
    }
}

thread_local! {
    // It has no destructor, because registering one would call the program's allocator.
    static FROZEN: ManuallyDrop<Cell<Option<Frozen>>> = const { ManuallyDrop::new(Cell::new(None)) };
}

pub fn before_fork() {
    // The handler of a fault cannot be deferred, so one that forks may have interrupted us with a lock held.
    if critical::is_open() {
        return;
    }
    let mut held = LockStack(vec![Box::new((SOCKETS.freeze(), SETS.freeze()))]);
    let (all_sockets, sets) = (SOCKETS.objects(), SETS.objects());
    sockets::prepare_fork(&all_sockets);
    epoll::prepare_fork(&sets);
    held.0.extend(sets.iter().map(epoll::hold_entries));
    held.0.extend(sockets::hold_sockets(&all_sockets));
    held.0.push(Box::new(rdma::freeze()));
    held.0.push(Box::new(timer_thread::freeze()));
    held.0.extend(sockets::hold_notifiers(&all_sockets));
    held.0.extend(sets.iter().map(epoll::hold_ready_queue));
    #[cfg(not(loom))]
    held.0.push(Box::new(gate::freeze()));
    held.0.push(Box::new(statistics::freeze()));
    held.0.push(Box::new(verbs::freeze()));
    held.0.push(Box::new(private::lock()));
    drop((all_sockets, sets));
    FROZEN.with(|frozen| frozen.set(Some(Frozen { _others: held, _heap: heap::lock() })));
}

pub fn after_fork_in_parent() {
    FROZEN.with(|frozen| frozen.take());
}

pub fn after_fork_in_child() {
    let Some(frozen) = FROZEN.with(|frozen| frozen.take()) else { return };
    critical::section(|| {
        signal::forget_deferred();
        process::claim_memory();
        exit::reset_in_child();
        statistics::reset_in_child(!SOCKETS.is_empty());
        drop(frozen);
        critical::shielded(rdma::forget_after_fork);
        gate::reset_after_fork();
        sockets::reset_in_child();
        epoll::reset_in_child();
    });
}

/// Wraps a call that replaces the program, and undoes the preparations if it returns.
pub fn around_exec<R>(exec: impl FnOnce() -> R) -> R {
    if critical::is_open() || !(mux::may_concern_us() || lifetime::may_have_rdma_left()) {
        return exec();
    }
    // A vfork child must leave nothing behind in its parent's memory, not even a clean-up handler.
    if !process::owns_memory() {
        before_spawn();
        return exec();
    }
    critical::section(|| {
        epoll::sync(&SETS.objects());
        critical::guarded(sockets::before_exec(), |_| critical::interruptible(exec))
    })
}

pub fn before_spawn() {
    if !SOCKETS.is_empty() {
        critical::section(sockets::before_spawn);
    }
}

pub fn before_exit() {
    let has_work = !SOCKETS.is_empty() || lifetime::may_have_rdma_left();
    if has_work && !critical::is_open() && process::owns_memory() {
        critical::section(|| {
            if lifetime::may_have_rdma_left() {
                exit::begin();
            }
            sockets::before_exit();
            critical::shielded(rdma::finish);
            exit::finish();
        });
    }
}

/// The program is about to do I/O, or to forbid system calls, where we cannot follow.
pub fn give_up(reason: Reason) {
    critical::section(|| {
        if process::owns_memory() {
            epoll::remove_relayed_originals(&SETS.objects());
        }
        lifetime::give_up(reason);
        if process::owns_memory() {
            epoll::sync(&SETS.objects());
            if reason == Reason::Seccomp {
                epoll::release_unused();
            }
        }
    });
}
