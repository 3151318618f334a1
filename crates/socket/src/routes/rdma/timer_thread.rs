//! The thread that runs the timers of promoted connections, so that none depends on the program's next call.
//! It exists only while some connection has a link, is making one, or lingers after its close.

use runtime::lock::{Guard, Lock};
use runtime::signal;
use rustix::thread::futex::{self, Flags, Timespec};
use std::collections::BTreeMap;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use sys::{Errno, Result, clock};

/// Both calls come with no lock of this module held.
pub trait TimerClient: Send + Sync {
    fn on_timeout(&self);
    /// The process is about to exec or exit, which ends the thread.
    fn on_process_end(&self);
}

pub struct TimerQueue {
    /// By due time, and then by a serial number.
    timers: BTreeMap<(Instant, u64), Weak<dyn TimerClient>>,
    serial: u64,
    /// Keyed by each client's pointer. The thread ends when there are none.
    clients: BTreeMap<usize, Arc<dyn TimerClient>>,
    thread: Option<JoinHandle<()>>,
    is_running: bool,
    is_finished: bool,
}

impl TimerQueue {
    const EMPTY: Self = Self {
        timers: BTreeMap::new(),
        serial: 0,
        clients: BTreeMap::new(),
        thread: None,
        is_running: false,
        is_finished: false,
    };
}

static QUEUE: Lock<TimerQueue> = Lock::new(TimerQueue::EMPTY);
/// The futex that the thread sleeps on. It grows whenever the thread must read the queue again.
static CHANGES: AtomicU32 = AtomicU32::new(0);

fn wake_thread() {
    CHANGES.fetch_add(1, Release);
    let _ = futex::wake(&CHANGES, Flags::PRIVATE, 1);
}

/// Keeps the client alive, and the thread running, until `remove_client`.
pub(super) fn add_client(client: Arc<dyn TimerClient>) -> Result<()> {
    let mut queue = QUEUE.lock();
    if queue.is_finished {
        return Err(Errno::NODEV);
    }
    if !queue.is_running {
        // An earlier thread has released the lock for the last time, so this join is short.
        queue.thread.take().map(JoinHandle::join);
        let thread = signal::with_all_blocked(|| thread::Builder::new().name("rsrs-promote".into()).spawn(run));
        (queue.thread, queue.is_running) = (Some(thread.map_err(|_| Errno::NOMEM)?), true);
    }
    queue.clients.insert(Arc::as_ptr(&client).addr(), client);
    Ok(())
}

/// The caller has a reference of its own, so the client is not dropped under the queue's lock.
pub(super) fn remove_client(client: &dyn TimerClient) {
    let mut queue = QUEUE.lock();
    queue.clients.remove(&std::ptr::from_ref(client).addr());
    if queue.clients.is_empty() {
        wake_thread();
    }
}

pub(super) fn set_timer(client: Weak<dyn TimerClient>, delay: Duration) {
    let mut queue = QUEUE.lock();
    if !queue.is_running {
        return;
    }
    queue.serial += 1;
    let key = (clock::now() + delay, queue.serial);
    queue.timers.insert(key, client);
    if queue.timers.first_key_value().is_some_and(|(first, _)| *first == key) {
        wake_thread();
    }
}

fn run() {
    loop {
        let (seen, mut queue) = (CHANGES.load(Acquire), QUEUE.lock());
        if queue.clients.is_empty() || queue.is_finished {
            queue.timers.clear();
            queue.is_running = false;
            return;
        }
        let pause = queue.timers.first_key_value().map(|((due, _), _)| due.saturating_duration_since(clock::now()));
        let due = if pause == Some(Duration::ZERO) { queue.timers.pop_first() } else { None };
        drop(queue);
        match due {
            Some((_, client)) => client.upgrade().iter().for_each(|client| client.on_timeout()),
            None => {
                let timeout = pause.and_then(|pause| Timespec::try_from(pause).ok());
                let _ = futex::wait(&CHANGES, Flags::PRIVATE, seen, timeout.as_ref());
            }
        }
    }
}

/// Called before an exec, which may fail and so leaves the thread running.
pub fn prepare_exec() {
    let clients = QUEUE.lock().clients.clone();
    clients.values().for_each(|client| client.on_process_end());
}

/// Stops the thread for good.
pub fn finish() {
    let mut queue = QUEUE.lock();
    queue.is_finished = true;
    let thread = queue.thread.take();
    drop(queue);
    if let Some(thread) = thread {
        wake_thread();
        let _ = thread.join();
    }
    prepare_exec();
}

/// Whether the thread has ever had work. It takes no lock.
pub fn has_been_used() -> bool {
    CHANGES.load(Acquire) != 0
}

/// Held across a fork.
pub fn freeze() -> Guard<'static, TimerQueue> {
    QUEUE.lock()
}

/// The thread and its clients stay with the parent.
pub fn reset_in_child() {
    std::mem::forget(std::mem::replace(&mut *QUEUE.lock(), TimerQueue::EMPTY));
}
