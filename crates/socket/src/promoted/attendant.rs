//! The thread that visits connections at the times they ask for, so that nothing depends on the
//! application's next call. It runs only while some connection has a link or looks for one.

use super::Promoted;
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

pub struct Agenda {
    /// By time, and then by a serial number.
    visits: BTreeMap<(Instant, u64), Weak<Promoted>>,
    serial: u64,
    /// By address. The thread runs while there are any.
    clients: BTreeMap<usize, Arc<Promoted>>,
    thread: Option<JoinHandle<()>>,
    is_running: bool,
    is_finished: bool,
}

impl Agenda {
    const EMPTY: Self = Self {
        visits: BTreeMap::new(),
        serial: 0,
        clients: BTreeMap::new(),
        thread: None,
        is_running: false,
        is_finished: false,
    };
}

static AGENDA: Lock<Agenda> = Lock::new(Agenda::EMPTY);
/// Moves when the thread must look at the agenda again.
static BELL: AtomicU32 = AtomicU32::new(0);

fn ring() {
    BELL.fetch_add(1, Release);
    let _ = futex::wake(&BELL, Flags::PRIVATE, 1);
}

/// Keeps the connection alive, and the thread running, until `dismiss`.
pub fn enrol(promoted: Arc<Promoted>) -> Result<()> {
    let mut agenda = AGENDA.lock();
    if agenda.is_finished {
        return Err(Errno::NODEV);
    }
    if !agenda.is_running {
        // The last thread has nothing left but to return.
        agenda.thread.take().map(JoinHandle::join);
        let thread = signal::with_all_blocked(|| thread::Builder::new().name("rsrs-promote".into()).spawn(run));
        (agenda.thread, agenda.is_running) = (Some(thread.map_err(|_| Errno::NOMEM)?), true);
    }
    agenda.clients.insert(Arc::as_ptr(&promoted).addr(), promoted);
    Ok(())
}

/// The caller holds a reference of its own.
pub fn dismiss(promoted: &Promoted) {
    let mut agenda = AGENDA.lock();
    agenda.clients.remove(&std::ptr::from_ref(promoted).addr());
    if agenda.clients.is_empty() {
        ring();
    }
}

pub fn request(promoted: Weak<Promoted>, delay: Duration) {
    let mut agenda = AGENDA.lock();
    if !agenda.is_running {
        return;
    }
    agenda.serial += 1;
    let place = (clock::now() + delay, agenda.serial);
    agenda.visits.insert(place, promoted);
    if agenda.visits.first_key_value().is_some_and(|(first, _)| *first == place) {
        ring();
    }
}

fn run() {
    loop {
        let (seen, mut agenda) = (BELL.load(Acquire), AGENDA.lock());
        if agenda.clients.is_empty() || agenda.is_finished {
            agenda.visits.clear();
            agenda.is_running = false;
            return;
        }
        let pause = agenda.visits.first_key_value().map(|((due, _), _)| due.saturating_duration_since(clock::now()));
        let due = if pause == Some(Duration::ZERO) { agenda.visits.pop_first() } else { None };
        drop(agenda);
        match due {
            Some((_, promoted)) => promoted.upgrade().iter().for_each(|promoted| promoted.visit()),
            None => {
                let timeout = pause.and_then(|pause| Timespec::try_from(pause).ok());
                let _ = futex::wait(&BELL, Flags::PRIVATE, seen, timeout.as_ref());
            }
        }
    }
}

/// Before an exec, or with `is_exit` before the process ends. The latter stops the thread.
pub fn finish(is_exit: bool) {
    let mut agenda = AGENDA.lock();
    agenda.is_finished |= is_exit;
    let (clients, thread) = (agenda.clients.clone(), agenda.thread.take_if(|_| is_exit));
    drop(agenda);
    if let Some(thread) = thread {
        ring();
        let _ = thread.join();
    }
    clients.values().for_each(|promoted| promoted.linger_elsewhere());
}

/// Takes no lock.
pub fn is_attending() -> bool {
    BELL.load(Acquire) != 0
}

/// Held across a fork.
pub fn freeze() -> Guard<'static, Agenda> {
    AGENDA.lock()
}

/// The thread and its clients stay with the parent.
pub fn reset_in_child() {
    std::mem::forget(std::mem::replace(&mut *AGENDA.lock(), Agenda::EMPTY));
}
