//! `epoll_wait`.

use super::entries::Entries;
use super::entry::Entry;
use super::ready_queue::{ReadyQueue, is_token};
use super::set::{Set, SetState, WaitHistory};
use super::sets::SETS;
use super::sleep::{Wake, fetch_after_sleep, sleep};
use crate::calls::Original;
use crate::common::has_any_probed;
use crate::exit;
use crate::interface::{ALWAYS, KernelRole, Purpose, SpinTarget};
use crate::mux::scan::{Scan, WaitState};
use crate::mux::terms::Terms;
use crate::routes::note_kernel_events;
use libc::{EPOLLERR, EPOLLET, EPOLLONESHOT, epoll_event};
use runtime::lock::Guard;
use runtime::{critical, signal};
use shm::Snapshot;
use smallvec::SmallVec;
use std::cell::Cell;
use std::ops::Range;
use sys::clock::Ticks;
use sys::{Fd, Result, kernel, process};

/// A spin watches the shared memory of up to this many entries. With more, it scans again and again instead.
const MOST_WATCHED: usize = 8;
/// A scan checks this many entries at a time, and ends once it has found enough to fill the program's array.
const CHUNK: usize = 128;
/// A doorbell costs the kernel's events a second system call. So a set drops it when its lanes have been silent for this many
/// waits, and for one more for each entry that it must then visit.
const PATIENCE_WITH_DOORBELL: usize = 1024;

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

/// The program's own call, if the short way has made it and cannot pass its result on as it is.
pub(super) struct EarlierSleep {
    pub state: WaitState,
    pub result: Result<usize>,
}

/// The way of any wait that `tcp_only::wait` does not finish.
#[inline(never)]
pub(super) fn wait_generally(
    set: &Set,
    events: &[Cell<epoll_event>],
    terms: &mut Terms,
    is_precise: bool,
    original: Original,
    earlier: Option<EarlierSleep>,
) -> Result<usize> {
    let (mut batch, queue) = (Batch { events, len: 0, number: 0 }, set.queue());
    let mut state = match earlier {
        None => {
            critical::interruption_point();
            WaitState::new(terms)
        }
        Some(EarlierSleep { state, result }) => {
            if let Some(result) = finish_earlier_sleep(set, &mut batch, result) {
                return result;
            }
            state
        }
    };
    crate::common::statistics::share_after_fork();
    set.update_inner_sets();
    let mut is_last_scan = false;
    loop {
        let (mut locked, now) = (set.state().lock(), Ticks::now());
        let SetState { entries, history, .. } = &mut *locked;
        batch.renumber(history);
        entries.note_use();
        entries.attend(queue);
        entries.take_notified(queue);
        // Asking to spin can queue an entry again, which would keep a wait whose time is up from ever returning.
        let purpose = if is_last_scan { Purpose::Check } else { state.purpose(Purpose::Spin) };
        // A set that other waits watch must show the kernel all that is ready.
        let wanted = if queue.is_exposed() { usize::MAX } else { batch.events.len() };
        let (scan, unscanned_from) = scan(entries, history, queue, purpose, now, wanted);
        // If we have nothing to add, even a wait without a timeout is the program's own call.
        let has_overlay = !entries.active().is_empty() || entries.needs_gate() || entries.doorbell().has_bells();
        let is_kept_awake = state.is_kept_awake();
        if !is_kept_awake
            && (!(has_overlay || state.has_waited()) || state.must_sleep(&scan, terms, &mut history.policy))
        {
            terms.start_clock();
            let wake;
            (locked, wake) = sleep(set, locked, batch.events, terms, &mut state, is_precise, original);
            if matches!(wake, Ok(Wake::NotSlept)) {
                set.leave(&mut locked);
                drop(locked);
                state.note_refused_sleep()?;
                continue;
            }
            let wake = wake.inspect_err(|_| locked.entries.finish_wait(queue))?;
            let SetState { entries, history, .. } = &mut *locked;
            history.policy.slept(now);
            batch.renumber(history);
            entries.attend(queue);
            let count = fetch_after_sleep(entries, history, queue, wake, batch.events)?;
            merge_kernel_events(entries, &mut batch, count);
            if batch.len == 0 && (count != 0 || has_overlay || entries.needs_gate() || !terms.has_expired()) {
                continue;
            }
        } else {
            let has_expired = scan.ready() == 0 && terms.has_expired();
            is_last_scan = has_expired;
            let asks_kernel = scan.must_ask_kernel()
                || has_expired
                || is_kept_awake
                || entries.must_ask_kernel()
                || history.pace.is_due(now);
            let registered = entries.len();
            let has_kernel_said_all = asks_kernel && ask_kernel(entries, history, queue, &mut batch, scan.ready())?;
            // Asking the kernel carries out postponed removals, which moves the other entries up.
            let unscanned_from = unscanned_from.map(|position| position.saturating_sub(registered - entries.len()));
            report(entries, history, &mut batch, unscanned_from, has_kernel_said_all);
            if batch.len == 0 && !(has_expired && has_kernel_said_all && !queue.has_entries()) {
                if !has_expired && scan.ready() == 0 {
                    spin(set, locked, &scan, terms, &mut state)?;
                }
                continue;
            }
            state.note_success(&scan, &mut history.policy);
        }
        let SetState { entries, history, .. } = &mut *locked;
        history.policy.count_events(batch.len);
        history.waits_without_lanes = if scan.ready() == 0 { history.waits_without_lanes + 1 } else { 0 };
        if history.waits_without_lanes > PATIENCE_WITH_DOORBELL + entries.len() && !queue.has_sleepers() {
            history.waits_without_lanes = 0;
            entries.drop_doorbell();
        }
        wake_next_sleeper(entries, queue);
        entries.finish_wait(queue);
        set.leave(&mut locked);
        drop(locked);
        exit::stop_if_exiting();
        return Ok(batch.len);
    }
}

/// `None` means that the wait goes on.
#[cold]
fn finish_earlier_sleep(set: &Set, batch: &mut Batch, result: Result<usize>) -> Option<Result<usize>> {
    let (mut locked, queue) = (set.state().lock(), set.queue());
    let SetState { entries, history, .. } = &mut *locked;
    history.end_fetch();
    batch.renumber(history);
    entries.ask_kernel_next_time();
    merge_kernel_events(entries, batch, result.unwrap_or(0));
    if result.is_ok() && batch.len == 0 {
        return None;
    }
    wake_next_sleeper(entries, queue);
    entries.finish_wait(queue);
    set.leave(&mut locked);
    drop(locked);
    exit::stop_if_exiting();
    Some(result.map(|_| batch.len))
}

/// Serves a wait that begins before the process's first socket. Signal handlers are not wrapped yet, so it takes no lock.
/// `None` means that `tcp_only::wait` must serve it after all.
#[inline(never)]
pub fn wait_early(fd: Fd, events: &[Cell<epoll_event>], original: Original) -> Option<Result<usize>> {
    // A handler that jumps away leaks this handle, and leaves the set exposed.
    let Some(set) = (!process::is_single_threaded()).then(|| SETS.get(fd.0)).flatten() else { return Some(original()) };
    set.queue().begin_early_sleep();
    let result = (!signal::is_wrapping()).then(original);
    set.queue().end_early_sleep();
    let (Some(Ok(count @ 1..)), true) = (result, signal::is_wrapping()) else { return result };
    critical::section(move || {
        let (SetState { entries, history, .. }, mut batch) =
            (&mut *set.state().lock(), Batch { events, len: 0, number: 0 });
        batch.renumber(history);
        merge_kernel_events(entries, &mut batch, count);
        (batch.len != 0).then_some(Ok(batch.len))
    })
}

fn spin(set: &Set, mut locked: Guard<SetState>, scan: &Scan, terms: &mut Terms, state: &mut WaitState) -> Result<()> {
    // A signal can end the spin.
    set.leave(&mut locked);
    let bells = locked.entries.doorbell().bells().clone();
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
    let has_paused = critical::guarded((watched, bells), |(watched, bells)| {
        let has_input =
            || bells.has_news() || watched.iter().any(|(socket, snapshot)| socket.has_input_changed(*snapshot));
        state.spin(scan, terms, pause, || !watches_all || set.queue().has_entries() || has_input())
    })?;
    if has_paused {
        set.state().lock().entries.ask_kernel_next_time();
    }
    Ok(())
}

/// Marks the entries whose sockets must be asked, and lets the cache misses of those questions overlap.
#[inline]
fn find_stale(entries: &mut Entries, chunk: Range<usize>) {
    if chunk.len() > 1 {
        entries.for_each_active(chunk.clone(), |entry| entry.socket().prefetch());
    }
    entries.for_each_active(chunk, Entry::check_stale);
}

/// Checks the active entries until `wanted` of them fire, and leaves those to the doorbell or the kernel that have gone
/// idle. If it ends early, it also returns the position of the first that it has left out.
#[inline]
fn scan(
    entries: &mut Entries,
    history: &mut WaitHistory,
    queue: &ReadyQueue,
    purpose: Purpose,
    now: Ticks,
    wanted: usize,
) -> (Scan, Option<usize>) {
    let (mut scan, mut position, are_many) = (Scan::default(), 0, entries.active().len() > MOST_WATCHED);
    let mut left_in_chunk = 0;
    while let Some(&id) = entries.active().get(position) {
        if left_in_chunk == 0 {
            if scan.ready() >= wanted {
                break;
            }
            left_in_chunk = CHUNK.min(entries.active().len() - position);
            find_stale(entries, position..position + left_in_chunk);
        }
        left_in_chunk -= 1;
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
        let is_idle = is_kernels || entry.is_idle(now, are_many);
        if fires || !is_idle || entry.holds_events() {
            scan.add(entry.readiness(), fires);
        } else if let Some(entry) = entries.stop_checking(id, queue.is_doorbell_heard()) {
            if entry.holds_events() {
                scan.add(entry.readiness(), entry.fires());
            } else {
                if entry.readiness().kernel != KernelRole::Quiet {
                    entries.ask_kernel_next_time();
                }
                position -= 1;
                entries.deactivate(position);
            }
        }
    }
    history.has_peer_elsewhere = scan.has_peer_elsewhere().unwrap_or(history.has_peer_elsewhere);
    if entries.doorbell().has_bells() {
        scan.add_doorbell(history.has_peer_elsewhere);
    }
    // A spin can end by a signal, and would then leave the sleepers with lanes that cannot wake them.
    if queue.has_sleepers() {
        scan.forbid_spin_on_memory();
    }
    (scan, (position < entries.active().len()).then_some(position))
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
    if entries.has_links() {
        entries.take_link_events();
    }
    history.pace.asked(start, had_news || count == room);
    Ok(count < room)
}

/// Takes our own tokens out of the kernel's `count` events, and adds what we know to the others. Returns whether the
/// kernel knew more than we did.
fn merge_kernel_events(entries: &mut Entries, batch: &mut Batch, count: usize) -> bool {
    let mut had_news = false;
    for index in 0..count {
        let epoll_event { mut events, u64: data } = batch.events[index].get();
        // A true error comes with a hang-up, unless the program uses the error queue itself.
        if events & ALWAYS == EPOLLERR as u32 && has_any_probed() {
            events = entries.without_probe_error(events, data);
            if events == 0 {
                continue;
            }
        }
        // A set whose sockets are all on TCP has nothing to add.
        if !entries.has_index() && !is_token(data) {
            had_news = true;
            batch.push(events, data);
            continue;
        }
        if is_token(data) {
            entries.take_token(data);
        } else if let Some(ours) = own_events_behind(entries, data, events, batch.number) {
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
fn own_events_behind(entries: &mut Entries, data: u64, events: u32, batch: u32) -> Option<u32> {
    let candidates: SmallVec<[u32; 4]> = entries.behind(data).collect();
    // Several registrations can have equal data, and then only the kernel can tell which of them is ready.
    let fits = |entry: &Entry| {
        entry.can_have_kernel_event(batch)
            && (candidates.len() == 1 || entry.socket().kernel_events(entry.fd(), entry.interest()) != 0)
    };
    let Some(&id) = candidates.iter().find(|&&id| entries.get(id).is_some_and(fits)) else { return Some(0) };
    let has_been_forked = entries.has_been_forked();
    let entry = entries.observe(id, |socket, fd, interest| socket.poll_after_kernel_event(fd, interest, events))?;
    // The other process's record still says that the entry is armed, so it would report the event once more.
    if has_been_forked && entry.wanted().is_some_and(|wanted| wanted.has(EPOLLONESHOT)) {
        entry.socket().note_epoll_edit();
    }
    let events = entry.note_reported_by_kernel(batch).then(|| entry.readiness().events);
    // The peer may have lost its bell. The next sleep then closes the ring, so that it can be opened anew.
    if matches!(entry.readiness().spin_target, SpinTarget::Memory { has_bell: false, .. }) {
        entries.activate(id);
    }
    events
}

/// Adds the active entries that fire. After a full batch, the next one starts where this has ended.
#[inline]
fn report(
    entries: &mut Entries,
    history: &WaitHistory,
    batch: &mut Batch,
    unscanned_from: Option<usize>,
    has_kernel_said_all: bool,
) {
    let (mut position, end) = (0, unscanned_from.unwrap_or(entries.active().len()));
    while position < end && batch.len < batch.events.len() {
        let id = entries.active()[position];
        position += 1;
        let Some(entry) = entries.get_mut(id).filter(|entry| !entry.is_in_batch(batch.number) && entry.fires()) else {
            continue;
        };
        let (mut events, wanted) = (entry.readiness().events, entry.wanted().unwrap_or_default());
        if wanted.has(EPOLLONESHOT) && entry.leave_to_kernel_if_contested(history.fetchers != 0) {
            entries.ask_kernel_next_time();
            continue;
        }
        // An edge-triggered event carries the socket's whole state, including what the kernel has reported before.
        if entry.readiness().kernel == KernelRole::Ask && (!has_kernel_said_all || wanted.has(EPOLLET)) {
            events |= entry.socket().kernel_events(entry.fd(), wanted.events);
        }
        batch.push(events, wanted.data);
        if entry.note_reported_by_us(batch.number) {
            entries.note_spent(id);
        }
    }
    if position < entries.active().len() {
        entries.rotate(position);
    }
}

/// Like the kernel, a thread that leaves events behind wakes the next sleeper.
#[inline]
fn wake_next_sleeper(entries: &mut Entries, queue: &ReadyQueue) {
    // This thread may have fetched the token that was to wake a sleeper for the queued entries.
    if queue.has_sleepers() {
        entries.take_notified(queue);
    }
    if queue.is_exposed() {
        entries.mirror_in_kernel(queue);
    } else if queue.has_sleepers() && (!entries.active().is_empty() || entries.doorbell().has_bells()) {
        let is_closed_lane = |entry: &mut Entry| {
            !entry.readiness().needs_gate && !matches!(entry.readiness().spin_target, SpinTarget::Memory { .. })
        };
        let fires = entries.prepare_sleep(queue.is_doorbell_heard(), is_closed_lane);
        entries.sync(queue);
        // A peer that has woken this thread takes the set for awake.
        if !entries.doorbell().fall_asleep() || fires {
            entries.wake(queue);
        }
    }
}
