//! Fork, exec and exit, for the whole library.

use crate::common::census::{self, SpawnUnderWay};
use crate::common::{statistics, urings};
use crate::interface::Event;
use crate::lifetime::{self, process as sockets, programs};
use crate::mux::epoll::{self, SETS};
use crate::routes::service_thread;
use crate::socket::SOCKETS;
use crate::standstill::Standstill;
use crate::{exit, mux};
use rdma::verbs;
use runtime::log::warn;
use runtime::{critical, fork_locks, gate, heap, private, signal, sole};
use shared::reason::Reason;
use std::any::Any;
use sys::{Fd, errno, process};

pub use crate::common::note_new_process;
pub use crate::common::statistics::publish_general_reason;
pub use crate::routes::check_every_call;
pub use crate::routes::service_thread::note_main_thread_ended;
pub use sockets::release_parent;

/// Every lock of the library, so that the child gets no half-made change. They are released in the order of the fields.
struct Frozen {
    heap: heap::Held,
    inner: LockStack,
    sockets: Standstill,
    outer: LockStack,
}

/// Releases its locks in the reverse of the order in which they were taken.
struct LockStack(Vec<Box<dyn Any>>);

impl Drop for LockStack {
    fn drop(&mut self) {
        while self.0.pop().is_some() {}
    }
}

/// Whether a fork can go without our locks, and leaves its child nothing to put in order.
fn has_no_records() -> bool {
    !signal::is_wrapping() && process::is_single_threaded() && SETS.is_empty()
}

/// For libc's `fork`, which goes on to wait for locks that other threads may have.
pub fn before_fork() {
    freeze(|| {
        !process::is_single_threaded() && (!signal::is_wrapping() || lifetime::is_retired() || !is_only_thread())
    });
}

fn freeze(may_wait_for_threads: fn() -> bool) {
    note_new_process();
    // The handler of a fault cannot be deferred, so one that forks may have interrupted us with a lock held.
    if critical::is_open() || has_no_records() {
        return;
    }
    if !signal::is_wrapping() && !lifetime::is_retired() {
        signal::block_for_fork();
    }
    critical::section(|| {
        // Another thread's handler would otherwise wait for the end of the fork, which may wait for that handler.
        if sole::exists() && !is_only_thread() {
            sole::end();
        }
        sockets::announce(Event::PrepareFork);
        sockets::replace_sockets_of_dead_peers();
        // Some programs warn of a fork beside other threads, or refuse it.
        let is_alone = || service_thread::is_caller_alone(rdma::thread_count()) == Some(true);
        if service_thread::may_exist() && process::owns_memory() && is_alone() {
            service_thread::stop();
        }
    });
    let admits_handlers = may_wait_for_threads();
    let mut outer = LockStack(vec![urings::freeze(), Box::new((SOCKETS.freeze(), SETS.freeze()))]);
    let (plan, sets) = (sockets::prepare_fork(), SETS.objects());
    epoll::prepare_fork(&sets, &plan.busy);
    outer.0.extend(sets.iter().map(epoll::hold_entries));
    // After `prepare_fork` no socket starts a fast path, so no other has a background lock or a notifier.
    let standstill = plan.begin_standstill();
    let mut held = LockStack(sockets::hold_background_locks(&plan.busy).collect());
    held.0.push(Box::new((shm::doorbell::freeze(), shm::peer::freeze())));
    held.0.push(Box::new(rdma::freeze()));
    held.0.push(Box::new(service_thread::freeze()));
    held.0.extend(sockets::hold_notifiers(&plan.busy));
    held.0.extend(sets.iter().map(epoll::hold_ready_queue));
    #[cfg(not(loom))]
    held.0.push(Box::new(gate::freeze()));
    held.0.push(Box::new(statistics::freeze()));
    held.0.push(Box::new(verbs::freeze()));
    held.0.push(Box::new(private::lock()));
    outer.0.insert(0, Box::new(plan.busy));
    drop(sets);
    let mut frozen = Box::new(None);
    *frozen = Some(Frozen { heap: heap::lock(), inner: held, sockets: standstill, outer });
    fork_locks::deposit(frozen);
    if admits_handlers {
        fork_locks::admit_handlers();
    }
}

pub fn after_fork_in_parent() {
    if let Some(Err(broken)) = fork_locks::withdraw() {
        broken.leave_after_break();
    }
    signal::unblock_after_fork();
}

/// For a process in which no hook may touch the library's records again. It takes no lock.
pub fn keep_out(reason: Reason) {
    critical::open_for_good();
    lifetime::set_general_reason(reason);
    SOCKETS.abandon();
    SETS.abandon();
    urings::abandon();
    private::abandon();
}

pub fn after_fork_in_child() {
    match fork_locks::withdraw().map(|guards| guards.map(<Box<dyn Any>>::downcast::<Option<Frozen>>)) {
        Some(Ok(Ok(mut frozen))) => frozen.take().into_iter().for_each(reset_in_child),
        Some(Err(broken)) => {
            signal::forget_deferred();
            keep_out(Reason::SharedAfterFork);
            broken.leave_after_break();
        }
        _ if has_no_records() => process::disclaim_memory(),
        _ => {}
    }
    signal::unblock_after_fork();
}

fn reset_in_child(frozen: Frozen) {
    critical::section(|| {
        signal::forget_deferred();
        process::claim_memory();
        exit::reset_in_child();
        census::reset_in_child();
        statistics::reset_in_child(!SOCKETS.is_empty());
        drop((frozen.heap, frozen.inner));
        let used_sockets = sockets::select_in_child(frozen.sockets);
        drop(frozen.outer);
        critical::shielded(rdma::forget_after_fork);
        gate::reset_after_fork();
        sockets::reset_in_child(used_sockets);
        epoll::reset_in_child();
    });
}

/// Wraps a way to fork that runs no `pthread_atfork` handlers. `fork` is given what its child must call first.
pub fn around_bare_fork<R>(fork: impl FnOnce(&dyn Fn()) -> R, is_child: impl FnOnce(&R) -> bool) -> R {
    let is_alone = critical::is_open() || is_only_thread();
    freeze(|| false);
    let result = fork(&|| {
        after_fork_in_child();
        // Another thread may have held a lock of the allocator's, which `pthread_create` needs.
        if !is_alone && !critical::is_open() {
            service_thread::finish();
        }
    });
    if !is_child(&result) {
        let saved_errno = errno::get();
        after_fork_in_parent();
        errno::set(saved_errno);
    }
    result
}

/// Comes before a `vfork`, whose child must not change its parent's sockets, and before a thread leaves its network
/// namespace, outside which no socket could stand in for a dead peer's.
pub fn replace_sockets_of_dead_peers() {
    if !SOCKETS.is_empty() && !critical::is_open() {
        critical::section(sockets::replace_sockets_of_dead_peers);
    }
}

/// Comes before a call that fails beside another thread, or that changes the calling thread alone: its namespaces, its
/// privileges or its sandbox. Our next thread then inherits the change.
pub fn stop_service_thread() {
    if !critical::is_open() && service_thread::may_exist() && process::owns_memory() {
        critical::section(service_thread::stop);
    }
}

/// Each thread of a program makes this call for itself. Only the first need stop ours, which may not get to start again.
pub fn before_no_new_privileges() {
    if !critical::is_open() && !service_thread::has_no_new_privileges() {
        stop_service_thread();
    }
}

/// Wraps a call that changes `RLIMIT_NPROC`, and keeps its `errno`.
pub fn around_task_limit<R>(change: impl FnOnce() -> R) -> R {
    if SOCKETS.is_empty() || critical::is_open() || signal::is_in_handler() || !process::owns_memory() {
        return change();
    }
    let (result, error) = critical::section(|| service_thread::keep_across(|| (change(), errno::get())));
    errno::set(error);
    result
}

/// Whether the program has no thread but the caller. Under a seccomp filter we must not ask, and no longer need to know.
fn is_only_thread() -> bool {
    lifetime::is_retired() || service_thread::is_caller_alone(0) == Some(true)
}

/// Comes before the calling thread gets a descriptor table of its own. Returns whether our table of sockets goes on
/// describing the caller's. If not, all connections are on TCP by now.
pub fn before_unsharing_descriptors() -> bool {
    stop_service_thread();
    // A vfork child has a table of its own already.
    let is_still_shared = critical::is_open() || !process::owns_memory() || is_only_thread();
    if !is_still_shared {
        give_up(Reason::OwnDescriptors);
    }
    is_still_shared
}

/// Wraps a call that replaces the program, and undoes the preparations if it returns. `exec` is given the highest number at
/// which the new program may find a socket to adopt.
pub fn around_exec<R>(exec: impl FnOnce(Option<Fd>) -> R) -> R {
    let exec = |highest| signal::bus::around_exec(|| exec(highest));
    if critical::is_open() || !(mux::may_concern_us() || lifetime::may_have_rdma_left()) {
        return exec(None);
    }
    // A vfork child must leave nothing behind in its parent's memory, not even a clean-up handler.
    if !process::owns_memory() {
        return exec(lend_sockets(true));
    }
    critical::section(|| {
        epoll::sync(&SETS.objects());
        if lifetime::may_have_rdma_left() && !critical::shielded(rdma::deliver) {
            warn!("exec: a direct rsocket's peer takes no more bytes, and will get a reset in place of the rest");
        }
        // Another thread must not take a lent socket for free again before the new program has it.
        let under_way = SpawnUnderWay::begin();
        let (departures, highest) = programs::before_exec();
        critical::guarded((departures, under_way), |_| critical::interruptible(|| exec(highest)))
    })
}

/// The caller keeps the result until the new process exists.
#[must_use]
pub fn before_spawn() -> SpawnUnderWay {
    let under_way = SpawnUnderWay::begin();
    note_new_process();
    lend_sockets(false);
    under_way
}

fn lend_sockets(is_vfork_child: bool) -> Option<Fd> {
    signal::bus::give_back();
    (!SOCKETS.is_empty()).then(|| critical::section(|| programs::before_spawn(is_vfork_child)))?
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
    if critical::is_open() {
        return;
    }
    critical::section(|| {
        if process::owns_memory() {
            epoll::remove_replaced_originals(&SETS.objects());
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
