//! `epoll_wait`.

use super::entries::{Entries, check};
use super::entry::Entry;
use super::ready_queue::{ReadyQueue, SleepKind, is_token};
use super::set::{Set, SetState, WaitHistory};
use crate::calls::Original;
use crate::exit;
use crate::interface::{KernelRole, Purpose, SpinTarget};
use crate::mux::scan::{Scan, WaitState};
use crate::mux::terms::Terms;
use crate::routes::note_kernel_events;
use crate::socket::Socket;
use libc::{EPOLLET, epoll_event, pollfd};
use runtime::critical;
use runtime::gate::Ticket;
use runtime::lock::Guard;
use shm::Snapshot;
use smallvec::SmallVec;
use std::cell::Cell;
use sys::clock::Ticks;
use sys::{Errno, Result, kernel};

/// A spin watches the shared memory of up to so many entries. With more, it scans again and again instead.
const MOST_WATCHED: usize = 8;
/// With so many active entries a scan prefetches the shared memory of all. More would push each other out of the cache.
const PREFETCHED: std::ops::RangeInclusive<usize> = 2..=128;

/// The program's array, as it fills.
struct Batch<'a> {
    events: &'a [Cell<epoll_event>],
    len: usize,
    /// See `WaitHistory::batch`.
    number: u32,
}

impl Batch<'_> {
    fn push(&mut self, events: u32, data: u64) {
        self.events[self.len].set(epoll_event { events, u64: data });
        self.len += 1;
    }

    /// Called whenever the set's lock has been taken, since another thread may have had a batch meanwhile.
    #[inline(always)]
    fn renumber(&mut self, history: &mut WaitHistory) {
        history.batch = history.batch.wrapping_add(1);
        self.number = history.batch;
    }
}

/// Withdraws a sleeper from its set and from the gate, however the sleep ends.
struct SetSleeper<'a> {
    queue: &'a ReadyQueue,
    kind: SleepKind,
    ticket: Option<Ticket>,
}

impl Drop for SetSleeper<'_> {
    fn drop(&mut self) {
        self.queue.end_sleep(self.kind);
    }
}

/// Waits like `epoll_wait`. `is_precise` keeps the nanoseconds of a timeout, as `epoll_pwait2` does.
#[inline(never)]
pub fn wait(
    set: &Set,
    events: &[Cell<epoll_event>],
    terms: &mut Terms,
    is_precise: bool,
    original: Original,
) -> Result<usize> {
    critical::interruption_point();
    set.update_inner_sets();
    let (mut batch, mut state, queue) = (Batch { events, len: 0, number: 0 }, WaitState::new(terms), set.queue());
    let mut is_last_scan = false;
    loop {
        let (mut locked, now) = (set.state().lock(), Ticks::now());
        let SetState { entries, history, .. } = &mut *locked;
        batch.renumber(history);
        entries.note_use();
        entries.take_notified(queue);
        // Asking to spin can queue an entry again, which would keep a wait whose time is up from ever returning.
        let purpose = if is_last_scan { Purpose::Check } else { state.purpose(history.policy, Purpose::Spin) };
        let scan = scan(entries, purpose, now);
        // If we have nothing to add, even a wait without a timeout is the program's own call.
        let is_kernels_alone = entries.active().is_empty() && !entries.needs_gate() && !state.has_waited();
        if is_kernels_alone || state.must_sleep(&scan, terms, &mut history.policy) {
            terms.start_clock();
            let Some(count) = sleep(queue, locked, batch.events, terms, &mut state, is_precise, original)? else {
                continue;
            };
            locked = set.state().lock();
            let SetState { entries, history, .. } = &mut *locked;
            history.policy.slept(now);
            entries.ask_kernel_next_time();
            batch.renumber(history);
            merge_kernel_events(entries, &mut batch, count);
            if batch.len == 0 && (count != 0 || entries.needs_gate() || !terms.has_expired()) {
                continue;
            }
        } else {
            let has_expired = scan.ready() == 0 && terms.has_expired();
            is_last_scan = has_expired;
            let asks_kernel =
                scan.must_ask_kernel() || has_expired || entries.must_ask_kernel() || history.pace.is_due(now);
            let has_kernel_said_all = asks_kernel && ask_kernel(entries, history, queue, &mut batch, scan.ready())?;
            report(entries, history, &mut batch, has_kernel_said_all);
            if batch.len == 0 && !(has_expired && has_kernel_said_all && !queue.has_entries()) {
                if !has_expired && scan.ready() == 0 {
                    spin(set, locked, &scan, terms, &mut state)?;
                }
                continue;
            }
            state.note_success(&scan, &mut history.policy);
        }
        wake_next_sleeper(&mut locked.entries, queue);
        drop(locked);
        exit::stop_if_exiting();
        return Ok(batch.len);
    }
}

fn spin(set: &Set, locked: Guard<SetState>, scan: &Scan, terms: &mut Terms, state: &mut WaitState) -> Result<()> {
    let entries = &locked.entries;
    let (pause, watches_all) = (locked.history.pace.idle_pause(), entries.active().len() <= MOST_WATCHED);
    let active = entries.active().iter().take(MOST_WATCHED).filter_map(|&id| entries.get(id));
    let watched: SmallVec<[(_, Snapshot); MOST_WATCHED]> = active
        .filter_map(|entry| match entry.readiness().spin_target {
            SpinTarget::Memory { snapshot, .. } if watches_all => Some((entry.socket().clone(), snapshot)),
            _ => None,
        })
        .collect();
    drop(locked);
    let has_paused = critical::guarded(watched, |watched| {
        let has_input = || watched.iter().any(|(socket, snapshot)| socket.has_input_changed(*snapshot));
        state.spin(scan, terms, pause, || !watches_all || set.queue().has_entries() || has_input())
    })?;
    if has_paused {
        set.state().lock().entries.ask_kernel_next_time();
    }
    Ok(())
}

/// Returns how many events the kernel has put into `events`, or `None` if an entry was ready instead.
fn sleep(
    queue: &ReadyQueue,
    mut locked: Guard<SetState>,
    events: &[Cell<epoll_event>],
    terms: &Terms,
    state: &mut WaitState,
    is_precise: bool,
    original: Original,
) -> Result<Option<usize>> {
    let entries = &mut locked.entries;
    let ticket = entries.needs_gate().then(Ticket::take).transpose()?;
    let kind = if ticket.is_some() { SleepKind::Gated } else { SleepKind::Plain };
    queue.begin_sleep(kind);
    let (sleeper, now) = (SetSleeper { queue, kind, ticket }, Ticks::now());
    entries.take_notified(queue);
    // A busy entry stays active, so that the next spin lets its peer use shared memory again. An entry that needs the
    // gate notifies the set by itself.
    let stays_active = |entry: &mut Entry| {
        entry.socket().count_sleep();
        !entry.readiness().needs_gate && !entry.is_idle(now)
    };
    // Preparing one entry may have taken a completion that is meant for another, on a duplicate of its descriptor.
    if entries.prepare_sleep(stays_active) || queue.has_entries() {
        return Ok(None);
    }
    entries.sync(queue);
    let fd = entries.fd();
    drop(locked);
    let gate = sleeper.ticket.as_ref().map(Ticket::poll_entry);
    let (has_waited, is_interrupted) = (state.has_waited(), state.begin_sleep());
    runtime::sleep(sleeper, |_| match gate {
        Some(gate) => {
            let mut fds = [pollfd { fd: fd.0, events: libc::POLLIN, revents: 0 }, gate];
            runtime::poll_unless(is_interrupted, &mut fds, terms.remaining(), terms.mask())?;
            if fds[0].revents == 0 { Ok(0) } else { kernel::epoll_now(fd, events) }
        }
        None if is_interrupted() => Err(Errno::INTR),
        // The program's own call would start its timeout afresh.
        None if has_waited => kernel::epoll(fd, events, terms.remaining(), terms.mask(), is_precise),
        None => original(),
    })
    .map(Some)
}

/// Marks the entries whose sockets must be asked, and lets the cache misses of those questions overlap.
#[inline]
fn find_stale(entries: &mut Entries) {
    let prefetches_all = PREFETCHED.contains(&entries.active().len());
    if prefetches_all {
        entries.for_each_active(|entry| entry.socket().prefetch());
    }
    entries.for_each_active(|entry| {
        if entry.check_stale() && !prefetches_all {
            entry.socket().prefetch();
        }
    });
}

/// Checks the active entries, and leaves those to the kernel that have gone idle.
#[inline]
fn scan(entries: &mut Entries, purpose: Purpose, now: Ticks) -> Scan {
    let (mut scan, mut position) = (Scan::default(), 0);
    find_stale(entries);
    while let Some(&id) = entries.active().get(position) {
        position += 1;
        if entries.get(id).is_some_and(Entry::is_stale) {
            entries.observe(
                id,
                #[inline(always)]
                |socket, fd, interest| socket.poll_ready(fd, interest, purpose),
            );
        }
        let Some(entry) = entries.get_mut(id) else { continue };
        let (fires, readiness) = (entry.fires(), entry.readiness());
        // Its next event comes through the kernel anyway, and no spin could see it sooner.
        let is_kernels = readiness.kernel != KernelRole::Quiet && matches!(readiness.spin_target, SpinTarget::Nothing);
        let is_idle = is_kernels || entry.is_idle(now);
        if fires || !is_idle || entry.holds_events() {
            scan.add(entry.readiness(), fires);
        } else if let Some(entry) = entries.observe(id, Socket::prepare_sleep) {
            if entry.holds_events() {
                scan.add(entry.readiness(), entry.fires());
            } else {
                position -= 1;
                entries.deactivate(position);
                entries.ask_kernel_next_time();
            }
        }
    }
    scan
}

/// Returns whether the kernel had room for all its events. `ready` entries of ours want room too.
fn ask_kernel(
    entries: &mut Entries,
    history: &mut WaitHistory,
    queue: &ReadyQueue,
    batch: &mut Batch,
    ready: usize,
) -> Result<bool> {
    // If the array is too small, each side gets half of it, and they take turns for an odd place.
    let room = batch.events.len() - ready.min((batch.events.len() + (batch.number as usize & 1)) / 2);
    if room == 0 {
        return Ok(false);
    }
    let start = Ticks::now();
    entries.sync_to_ask(queue);
    let count = kernel::epoll_now(entries.fd(), &batch.events[..room])?;
    let had_news = merge_kernel_events(entries, batch, count);
    history.pace.asked(start, had_news || count == room);
    Ok(count < room)
}

/// Takes our own tokens out of the kernel's `count` events, and adds what we know to the others. Returns whether the
/// kernel knew more than we did.
fn merge_kernel_events(entries: &mut Entries, batch: &mut Batch, count: usize) -> bool {
    let mut had_news = false;
    for index in 0..count {
        let epoll_event { events, u64: data } = batch.events[index].get();
        let candidates: SmallVec<[u32; 4]> = entries.behind(data).collect();
        if is_token(data) {
            for id in candidates {
                entries.activate(id);
                entries.observe(id, check);
            }
        } else if let Some(ours) = own_events_behind(entries, &candidates, events, batch.number) {
            had_news |= events & !ours != 0;
            batch.push(events | ours, data);
        }
    }
    // Even an event that we knew of may be the only edge that a killed peer's FIN will ever cause.
    if batch.len != 0 && entries.has_been_active() {
        note_kernel_events();
    }
    had_news
}

/// Finds the entry that a kernel event is about, and returns that entry's own events. `None` drops the event.
fn own_events_behind(entries: &mut Entries, candidates: &[u32], events: u32, batch: u32) -> Option<u32> {
    // Several registrations can have equal data, and then only the kernel can tell which of them is ready.
    let fits = |entry: &Entry| {
        entry.can_have_kernel_event(batch)
            && (candidates.len() == 1 || entry.socket().kernel_events(entry.fd(), entry.interest()) != 0)
    };
    let Some(&id) = candidates.iter().find(|&&id| entries.get(id).is_some_and(fits)) else { return Some(0) };
    let entry = entries.observe(id, |socket, fd, interest| socket.poll_after_kernel_event(fd, interest, events))?;
    entry.note_reported_by_kernel(batch).then(|| entry.readiness().events)
}

/// Adds the active entries that fire, starting where the last full batch has ended.
#[inline]
fn report(entries: &mut Entries, history: &mut WaitHistory, batch: &mut Batch, has_kernel_said_all: bool) {
    let count = entries.active().len();
    let first = history.next_position.min(count);
    for position in (first..count).chain(0..first) {
        if batch.len == batch.events.len() {
            history.next_position = position;
            break;
        }
        let id = entries.active()[position];
        let Some(entry) = entries.get_mut(id).filter(|entry| !entry.is_in_batch(batch.number) && entry.fires()) else {
            continue;
        };
        let (mut events, wanted) = (entry.readiness().events, entry.wanted().unwrap_or_default());
        // An edge-triggered event carries the socket's whole state, including what the kernel has reported before.
        if entry.readiness().kernel == KernelRole::Ask && (!has_kernel_said_all || wanted.has(EPOLLET)) {
            events |= entry.socket().kernel_events(entry.fd(), wanted.events);
        }
        batch.push(events, wanted.data);
        if entry.note_reported_by_us(batch.number) {
            entries.mark_dirty(id);
        }
    }
}

/// Like the kernel, a thread that leaves events behind wakes the next sleeper.
#[inline]
fn wake_next_sleeper(entries: &mut Entries, queue: &ReadyQueue) {
    if queue.is_exposed() {
        entries.mirror_in_kernel(queue);
    } else if !entries.active().is_empty() && queue.has_sleepers() {
        let fires = entries.prepare_sleep(|entry| !entry.readiness().needs_gate);
        entries.sync(queue);
        if fires {
            entries.wake(queue);
        }
    }
}
