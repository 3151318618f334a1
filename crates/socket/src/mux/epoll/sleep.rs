//! One sleep of an `epoll_wait`: on the program's set, its doorbell, its links and the gate.

use super::entries::Entries;
use super::entry::Entry;
use super::ready_queue::{ReadyQueue, SleepKind};
use super::set::{Set, SetState, WaitHistory};
use crate::calls::Original;
use crate::interface::{Readiness, SpinTarget};
use crate::mux::scan::WaitState;
use crate::mux::terms::Terms;
use libc::{epoll_event, pollfd};
use runtime::gate::Ticket;
use runtime::lock::Guard;
use runtime::private::PrivateFd;
use shm::doorbell::INNER_SET;
use std::cell::Cell;
use std::sync::Arc;
use sys::clock::Ticks;
use sys::{Fd, Result, kernel};

/// Withdraws a sleeper from its set and from the gate, however the sleep ends.
struct SetSleeper<'a> {
    queue: &'a ReadyQueue,
    kind: SleepKind,
    ticket: Option<Ticket>,
    /// The doorbell's set, which has the program's in it.
    outer_set: Option<Arc<PrivateFd>>,
    wake_set: Option<Arc<PrivateFd>>,
    is_deaf: bool,
}

impl Drop for SetSleeper<'_> {
    fn drop(&mut self) {
        self.queue.end_sleep(self.kind, self.is_deaf);
    }
}

/// Calls `Set::leave` however a sleep ends. It takes the set's lock for that.
struct Leaving<'a>(&'a Set);

impl Drop for Leaving<'_> {
    fn drop(&mut self) {
        self.0.leave(&mut self.0.state().lock());
    }
}

/// How a sleep has ended.
pub(super) enum Wake {
    /// An entry was ready instead.
    NotSlept,
    /// The kernel has put this many events into the program's array.
    Events(usize),
    /// The links' private set has events, and the program's set may have some.
    LinksAreReadable { is_set_readable: bool },
    /// The program's set has events, which are yet to be fetched.
    SetIsReadable,
    /// The program's set has none.
    SetIsQuiet,
}

/// Sleeps on all that can bring the set an event, unless an entry is ready by then. The lock is free meanwhile.
pub(super) fn sleep<'a>(
    set: &'a Set,
    mut locked: Guard<'a, SetState>,
    events: &[Cell<epoll_event>],
    terms: &Terms,
    state: &mut WaitState,
    is_precise: bool,
    original: Original,
) -> (Guard<'a, SetState>, Result<Wake>) {
    let (entries, queue) = (&mut locked.entries, set.queue());
    let ticket = match entries.needs_gate().then(Ticket::take).transpose() {
        Ok(ticket) => ticket,
        Err(error) => return (locked, Err(error)),
    };
    let kind = if ticket.is_some() { SleepKind::Gated } else { SleepKind::Plain };
    queue.begin_sleep(kind);
    let mut sleeper = SetSleeper { queue, kind, ticket, outer_set: None, wake_set: None, is_deaf: false };
    let now = Ticks::now();
    entries.take_notified(queue);
    // A busy lane without a bell stays active, so that the next spin opens its ring again. Any other entry tells the set
    // of its news.
    let stays_active = |entry: &mut Entry| {
        entry.socket().count_sleep();
        let Readiness { needs_gate, spin_target, .. } = *entry.readiness();
        !needs_gate && !matches!(spin_target, SpinTarget::Memory { .. }) && !entry.is_idle(now, false)
    };
    // Preparing one entry may have taken a completion that is meant for another, on a duplicate of its descriptor.
    if entries.prepare_sleep(queue.is_doorbell_heard(), stays_active)
        || queue.has_entries()
        || entries.needs_gate() != (kind == SleepKind::Gated)
        || !entries.doorbell().fall_asleep()
    {
        return (locked, Ok(Wake::NotSlept));
    }
    entries.sync(queue);
    sleeper.outer_set = entries.doorbell().set();
    if sleeper.outer_set.is_none() {
        sleeper.is_deaf = true;
        queue.note_deaf_sleeper();
    }
    let (fd, outer) = (entries.fd(), sleeper.outer_set.as_ref().map(|set| Fd(set.raw())));
    sleeper.wake_set = entries.needs_gate().then(|| entries.wake_set()).flatten();
    let is_fetcher = sleeper.is_deaf;
    locked.history.fetchers += u32::from(is_fetcher);
    drop(locked);
    let (gate, links) =
        (sleeper.ticket.as_ref().map(Ticket::poll_entry), sleeper.wake_set.as_ref().map(|set| set.raw()));
    let leaving = gate.map(|_| Leaving(set));
    let (has_waited, is_interrupted) = (state.has_waited(), state.begin_sleep());
    let outer_events = [const { Cell::new(epoll_event { events: 0, u64: 0 }) }; 32];
    let judge_outer = |count: usize| {
        let is_inner = |event: &Cell<epoll_event>| ({ event.get().u64 }) == INNER_SET;
        let may_have_events = count == outer_events.len() || outer_events[..count].iter().any(is_inner);
        if may_have_events { Wake::SetIsReadable } else { Wake::SetIsQuiet }
    };
    let wait_in =
        |set, events| runtime::epoll_unless(is_interrupted, set, events, terms.remaining(), terms.mask(), is_precise);
    let wake = runtime::sleep((sleeper, leaving), |_| match (gate, outer) {
        (Some(gate), _) => {
            let input = |fd| pollfd { fd, events: libc::POLLIN, revents: 0 };
            let mut fds = [input(outer.unwrap_or(fd).0), gate, input(links.unwrap_or(-1))];
            runtime::poll_unless(is_interrupted, &mut fds, terms.remaining(), terms.mask())?;
            let is_readable = fds[0].revents != 0;
            let outer_wake =
                outer.filter(|_| is_readable).map(|outer| kernel::epoll_now(outer, &outer_events).map(judge_outer));
            match outer_wake.transpose()? {
                _ if fds[2].revents != 0 => Ok(Wake::LinksAreReadable { is_set_readable: is_readable }),
                Some(wake) => Ok(wake),
                None if is_readable => kernel::epoll_now(fd, events).map(Wake::Events),
                None => Ok(Wake::Events(0)),
            }
        }
        (_, Some(outer)) => wait_in(outer, &outer_events).map(judge_outer),
        // The program's own call would start its timeout afresh.
        _ if has_waited => wait_in(fd, events).map(Wake::Events),
        _ => original().map(Wake::Events),
    });
    let mut locked = set.state().lock();
    if is_fetcher {
        locked.history.end_fetch();
    }
    (locked, wake)
}

/// Returns how many events of the kernel's are in `events`.
pub(super) fn fetch_after_sleep(
    entries: &mut Entries,
    history: &mut WaitHistory,
    queue: &ReadyQueue,
    wake: Wake,
    events: &[Cell<epoll_event>],
) -> Result<usize> {
    if !queue.has_sleepers() {
        entries.doorbell().wake_up();
    }
    let fetch = |entries: &mut Entries| {
        // Other threads may have postponed changes since this one woke, and the kernel would report what they have ended.
        entries.sync(queue);
        kernel::epoll_now(entries.fd(), events)
    };
    match wake {
        Wake::NotSlept | Wake::SetIsQuiet => {
            history.pace.found_nothing();
            Ok(0)
        }
        Wake::Events(count) => {
            entries.ask_kernel_next_time();
            Ok(count)
        }
        Wake::LinksAreReadable { is_set_readable } => {
            entries.ask_kernel_next_time();
            let count = if is_set_readable { fetch(entries) } else { Ok(0) };
            entries.take_link_events();
            count
        }
        Wake::SetIsReadable => {
            entries.ask_kernel_next_time();
            fetch(entries)
        }
    }
}
