//! `epoll_wait`.

use super::Set;
use super::entries::Entries;
use super::entry::{Entry, Trigger};
use super::inbox::{self, Sleep};
use crate::mux::Terms;
use crate::mux::survey::{Survey, Vigil};
use crate::readiness::{Kernel, Purpose, Snapshot, Spinning, note_kernel_events};
use crate::{Original, Socket, exit};
use libc::{EPOLLET, EPOLLONESHOT, epoll_event, pollfd};
use runtime::critical;
use runtime::gate::Ticket;
use runtime::lock::Guard;
use smallvec::SmallVec;
use std::cell::Cell;
use sys::clock::Ticks;
use sys::{Errno, Result, kernel};

/// With more active entries than this, a spin takes full looks and watches none by itself.
const MOST_WATCHED: usize = 8;
/// With so many active entries a survey fetches the lanes of all. More would crowd each other out.
const PREFETCHED: std::ops::RangeInclusive<usize> = 2..=128;

/// The program's array, as it fills.
struct Batch<'a> {
    events: &'a [Cell<epoll_event>],
    len: usize,
}

impl Batch<'_> {
    fn push(&mut self, events: u32, data: u64) {
        self.events[self.len].set(epoll_event { events, u64: data });
        self.len += 1;
    }
}

struct Sleeper<'a> {
    set: &'a Set,
    kind: Sleep,
    ticket: Option<Ticket>,
}

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        self.set.inbox.end_sleep(self.kind);
    }
}

/// Waits like `epoll_wait`. `precise` keeps a timeout's nanoseconds.
pub fn wait(
    set: &Set,
    events: &[Cell<epoll_event>],
    terms: &mut Terms,
    precise: bool,
    original: Original,
) -> Result<usize> {
    critical::interruption_point();
    set.refresh_nested();
    let (mut batch, mut vigil) = (Batch { events, len: 0 }, Vigil::new(terms));
    let mut is_last_look = false;
    loop {
        let (mut entries, now) = (set.entries.lock(), Ticks::now());
        entries.batch = entries.batch.wrapping_add(1);
        entries.note_use();
        entries.collect_mail(set);
        // A failed try to open a lane leaves mail, which would keep an expired wait going round.
        let purpose = if is_last_look { Purpose::Glance } else { vigil.purpose(entries.habit, Purpose::Watch) };
        let survey = entries.survey(purpose, now);
        // With nothing to add, even a wait without a timeout is the program's own call.
        let is_kernels_alone = entries.active.is_empty() && !entries.has_rdma && !vigil.has_waited();
        let mut has_kernel_said_all = false;
        if is_kernels_alone || vigil.must_sleep(&survey, terms, &mut entries.habit) {
            terms.start_clock();
            let Some(count) = sleep(set, entries, batch.events, terms, &mut vigil, precise, original)? else {
                continue;
            };
            entries = set.entries.lock();
            entries.habit.slept(now);
            entries.pace.hurry();
            entries.batch = entries.batch.wrapping_add(1);
            entries.digest(&mut batch, count);
            if batch.len == 0 && (count != 0 || entries.has_rdma || !terms.has_expired()) {
                continue;
            }
        } else {
            let has_expired = survey.ready == 0 && terms.has_expired();
            is_last_look = has_expired;
            if survey.must_ask_kernel || has_expired || entries.pace.is_due(now) {
                has_kernel_said_all = entries.ask_kernel(set, &mut batch, survey.ready)?;
            }
            entries.report(&mut batch, has_kernel_said_all);
            if batch.len == 0 && !(has_expired && has_kernel_said_all && !set.inbox.has_mail()) {
                if !has_expired && survey.ready == 0 {
                    spin(set, entries, &survey, terms, &mut vigil)?;
                }
                continue;
            }
            vigil.note_success(&survey, &mut entries.habit);
        }
        entries.pass_on(set);
        drop(entries);
        exit::stop_if_exiting();
        return Ok(batch.len);
    }
}

fn spin(set: &Set, entries: Guard<Entries>, survey: &Survey, terms: &mut Terms, vigil: &mut Vigil) -> Result<()> {
    let (pause, watches_all) = (entries.pace.idle_pause(), entries.active.len() <= MOST_WATCHED);
    let active = entries.active.iter().take(MOST_WATCHED).filter_map(|&id| entries.slots[id as usize].as_ref());
    let watched: SmallVec<[(_, Snapshot); MOST_WATCHED]> = active
        .filter_map(|entry| match entry.outlook.spinning {
            Spinning::OnLane { expectation, .. } if watches_all => Some((entry.socket.clone(), expectation)),
            _ => None,
        })
        .collect();
    drop(entries);
    let has_paused = critical::guarded(watched, |watched| {
        let changed =
            || !watches_all || set.inbox.has_mail() || watched.iter().any(|(socket, seen)| socket.has_changed(*seen));
        vigil.spin(survey, terms, pause, changed)
    })?;
    if has_paused {
        set.entries.lock().pace.hurry();
    }
    Ok(())
}

/// Returns how many events the kernel put into `events`, or `None` if an entry was ready instead.
fn sleep(
    set: &Set,
    mut entries: Guard<Entries>,
    events: &[Cell<epoll_event>],
    terms: &Terms,
    vigil: &mut Vigil,
    precise: bool,
    original: Original,
) -> Result<Option<usize>> {
    let ticket = entries.has_rdma.then(Ticket::take).transpose()?;
    let kind = if ticket.is_some() { Sleep::Gated } else { Sleep::Plain };
    set.inbox.begin_sleep(kind);
    let (sleeper, now) = (Sleeper { set, kind, ticket }, Ticks::now());
    entries.collect_mail(set);
    // Busy lanes stay listed, to open again with the next spin.
    let stays_listed = |entry: &mut Entry| {
        entry.socket.count_sleep();
        !entry.outlook.on_rdma && !entry.is_idle(now)
    };
    // Arming one entry may have taken a completion for another, on a duplicate of its descriptor.
    if entries.park(stays_listed) || set.inbox.has_mail() {
        return Ok(None);
    }
    entries.sync(set);
    let fd = entries.fd();
    drop(entries);
    let bell = sleeper.ticket.as_ref().map(Ticket::poll_entry);
    let (has_waited, interruptions) = (vigil.has_waited(), vigil.interruptions);
    vigil.note_sleep();
    let is_interrupted = || has_waited && interruptions.occurred();
    runtime::sleep(sleeper, |_| match bell {
        Some(bell) => {
            let mut fds = [pollfd { fd: fd.0, events: libc::POLLIN, revents: 0 }, bell];
            runtime::poll_unless(is_interrupted, &mut fds, terms.remaining(), terms.mask)?;
            if fds[0].revents == 0 { Ok(0) } else { kernel::epoll_now(fd, events) }
        }
        None if is_interrupted() => Err(Errno::INTR),
        None if has_waited => kernel::epoll(fd, events, terms.remaining(), terms.mask, precise),
        None => original(),
    })
    .map(Some)
}

impl Entries {
    /// Marks the entries that need a full look, and overlaps the cache misses of those looks.
    #[inline]
    fn find_stale(&mut self) {
        let is_few = PREFETCHED.contains(&self.active.len());
        if is_few {
            let active = self.active.iter().filter_map(|&id| self.slots.get(id as usize)?.as_ref());
            active.for_each(|entry| entry.socket.prefetch(&entry.outlook));
        }
        for &id in &self.active {
            let Some(Some(entry)) = self.slots.get_mut(id as usize) else { continue };
            entry.is_stale = !entry.is_unchanged();
            if entry.is_stale && !is_few {
                entry.socket.prefetch(&entry.outlook);
            }
        }
    }

    #[inline]
    fn survey(&mut self, purpose: Purpose, now: Ticks) -> Survey {
        let (mut survey, mut position) = (Survey::default(), 0);
        self.find_stale();
        while let Some(&id) = self.active.get(position) {
            position += 1;
            if self.get(id).is_some_and(|entry| entry.is_stale) {
                self.observe(id, |socket, fd, interest| socket.examine(fd, interest, purpose));
            }
            let Some(entry) = self.get(id) else { continue };
            let fires = entry.fires();
            let is_futile =
                entry.outlook.kernel != Kernel::Quiet && matches!(entry.outlook.spinning, Spinning::Useless);
            let is_idle = is_futile || entry.is_idle(now);
            if fires || !is_idle || entry.holds_events() {
                survey.add(&entry.outlook, fires);
            } else if let Some(entry) = self.observe(id, Socket::park_and_examine) {
                entry.is_active = entry.holds_events();
                if entry.is_active {
                    survey.add(&entry.outlook, entry.fires());
                } else {
                    position -= 1;
                    self.active.swap_remove(position);
                    self.pace.hurry();
                }
            }
        }
        survey
    }

    /// Returns whether the kernel had room for all its events.
    fn ask_kernel(&mut self, set: &Set, batch: &mut Batch, ready: usize) -> Result<bool> {
        // Both sides get half of a small array, and take turns for the odd place.
        let room = batch.events.len() - ready.min((batch.events.len() + (self.batch as usize & 1)) / 2);
        if room == 0 {
            return Ok(false);
        }
        let start = Ticks::now();
        self.sync(set);
        let count = kernel::epoll_now(self.fd(), &batch.events[..room])?;
        let had_news = self.digest(batch, count);
        self.pace.asked(start, had_news || count == room);
        Ok(count < room)
    }

    /// Takes our tokens out of the kernel's events and adds what we know to the others. Returns
    /// whether the kernel knew more than we did.
    fn digest(&mut self, batch: &mut Batch, count: usize) -> bool {
        let mut had_news = false;
        for index in 0..count {
            let epoll_event { events, u64: data } = batch.events[index].get();
            let candidates: SmallVec<[u32; 4]> = self.behind(data).collect();
            if inbox::is_token(data) {
                for id in candidates {
                    self.activate(id);
                    self.observe(id, |socket, fd, interest| socket.examine(fd, interest, Purpose::Glance));
                }
            } else if let Some(ours) = self.claim(&candidates) {
                had_news |= events & !ours != 0;
                batch.push(events | ours, data);
            }
        }
        // Even an event that we knew of may be the only edge of a dead peer's FIN.
        if batch.len != 0 && self.has_been_active {
            note_kernel_events();
        }
        had_news
    }

    /// Matches a kernel event with the entry behind it, and returns that entry's own events.
    /// `None` drops the event.
    fn claim(&mut self, candidates: &[u32]) -> Option<u32> {
        let batch = self.batch;
        let fits = |entry: &Entry| {
            let is_possible = entry.batch != batch && !entry.is_replaced && entry.trigger != Trigger::SpentInKernel;
            // Only the kernel can tell registrations with equal data apart.
            is_possible && (candidates.len() == 1 || entry.socket.kernel_events(entry.fd, entry.interest()) != 0)
        };
        let Some(&id) = candidates.iter().find(|&&id| self.slots[id as usize].as_ref().is_some_and(fits)) else {
            return Some(0);
        };
        let entry = self.observe(id, |socket, fd, interest| socket.examine(fd, interest, Purpose::Glance))?;
        if entry.wanted.is_some_and(|wanted| wanted.has(EPOLLONESHOT)) {
            // Another thread has reported it while this event was on its way.
            if entry.trigger == Trigger::SpentByUs {
                return None;
            }
            entry.trigger = Trigger::SpentInKernel;
        }
        entry.note_reported(batch);
        Some(entry.outlook.events)
    }

    /// Adds the active entries that fire, starting where the last full batch ended.
    #[inline]
    fn report(&mut self, batch: &mut Batch, has_kernel_said_all: bool) {
        let (number, count) = (self.batch, self.active.len());
        let first = self.turn.min(count);
        for position in (first..count).chain(0..first) {
            if batch.len == batch.events.len() {
                self.turn = position;
                break;
            }
            let id = self.active[position];
            let Some(entry) = self.get(id).filter(|entry| entry.batch != number && entry.fires()) else { continue };
            let (mut events, wanted) = (entry.outlook.events, entry.wanted.unwrap_or_default());
            // An edge-triggered event carries the whole state, also what the kernel has reported.
            if entry.outlook.kernel == Kernel::Ask && (!has_kernel_said_all || wanted.has(EPOLLET)) {
                events |= entry.socket.kernel_events(entry.fd, wanted.events);
            }
            batch.push(events, wanted.data);
            entry.note_reported(number);
            if wanted.has(EPOLLONESHOT) {
                entry.trigger = Trigger::SpentByUs;
                self.mark_dirty(id);
            }
        }
    }

    /// Like the kernel, a thread that leaves events behind wakes the next sleeper.
    #[inline]
    fn pass_on(&mut self, set: &Set) {
        if set.inbox.is_exposed() {
            self.mirror(set);
        } else if !self.active.is_empty() && set.inbox.has_sleepers() {
            let fires = self.park(|entry| !entry.outlook.on_rdma);
            self.sync(set);
            if fires {
                self.wake(set);
            }
        }
    }
}
