//! `poll`, which also serves `select` and `rpoll`. It asks our sockets for their own events, asks the kernel for the
//! rest, and merges the two.

use super::epoll;
use super::pace::Pace;
use super::scan::{Scan, WaitState};
use super::terms::{Answer, Terms};
use crate::calls::Original;
use crate::exit;
use crate::interface::{ALWAYS, Hearing, KernelRole, OUTPUT, Purpose, Readiness, SpinTarget};
use crate::routes::note_kernel_events;
use crate::socket::{SOCKETS, Socket};
use crate::waits::Asleep;
use libc::{epoll_event, pollfd};
use runtime::critical;
use runtime::gate::Ticket;
use runtime::private::PrivateFd;
use runtime::spin::SpinPolicy;
use runtime::table::Handle;
use rustix::process::{Resource, getrlimit};
use shm::doorbell::Doorbell;
use smallvec::SmallVec;
use std::cell::Cell;
use std::sync::Arc;
use sys::clock::{MICROSECOND, Ticks};
use sys::{Errno, Fd, Result, kernel};

/// How long a spin on shared memory alone goes without a new scan, which would notice what other threads have done.
const SCAN_PAUSE: u64 = 200 * MICROSECOND;

/// What a thread remembers from one poll to the next.
#[derive(Clone, Copy)]
struct PollHistory {
    /// A hash of the other descriptors in the array. `pace` holds only for as long as they stay the same.
    signature: u64,
    pace: Pace,
    policy: SpinPolicy,
}

thread_local! {
    static HISTORY: Cell<PollHistory> = const { Cell::new(PollHistory { signature: 0, pace: Pace::NEW, policy: SpinPolicy::NEW }) };
}

/// An entry of the program's array that is a socket of ours.
struct Member {
    socket: Handle<Socket>,
    index: usize,
    fd: Fd,
    interest: u32,
    readiness: Readiness,
    asleep: Option<Asleep>,
}

#[derive(Default)]
struct Poll {
    members: SmallVec<[Member; 8]>,
    /// The array as the kernel gets it, and then its answer. Empty if the kernel has not been asked.
    kernel_fds: SmallVec<[pollfd; 16]>,
    /// The array has descriptors about which only the kernel can tell.
    has_others: bool,
    signature: u64,
    ticket: Option<Ticket>,
    /// Borrowed for one sleep, with its private set.
    doorbell: Option<(Doorbell, Option<Arc<PrivateFd>>)>,
}

/// Waits like `poll`, inside a critical section. If no socket has events of its own, `original` serves the whole wait.
pub fn wait(fds: &[Cell<pollfd>], terms: &mut Terms, original: Option<Original>) -> Result<Answer> {
    critical::guarded(Poll::default(), |poll| {
        critical::interruption_point();
        poll.find_members(fds)?;
        if !poll.members.is_empty() {
            crate::common::statistics::share_after_fork();
        }
        let was_probed = |member: &Member| member.socket.attachments().error_queue().is_ours();
        let is_kernels_alone =
            |poll: &Poll| poll.members.iter().all(|member| !member.socket.may_have_own_events() && !was_probed(member));
        if let Some(original) = original.filter(|_| is_kernels_alone(poll)) {
            poll.begin_sleep();
            // Another thread may have promoted a socket just before `begin_sleep` told it of this one.
            if is_kernels_alone(poll) {
                terms.start_clock();
                let count = runtime::sleep((), |()| original())?;
                // Another thread's probe may have ended the wait.
                if count == 0 || !poll.members.iter().any(was_probed) {
                    return Ok(Answer::Original(count));
                }
            }
            poll.end_sleep(false);
        }
        poll.kernel_fds.try_reserve(fds.len() + 2).map_err(|_| Errno::NOMEM)?;
        let mut history = HISTORY.get();
        if history.signature != poll.signature {
            (history.signature, history.pace) = (poll.signature, Pace::NEW);
        }
        let result = loop {
            let result = poll.run(fds, terms, &mut history);
            if result.is_err() || !poll.members.iter().any(Member::has_lost_number) {
                break result;
            }
            // Like the kernel, a poll that wakes looks its numbers up again.
            poll.members.clear();
            poll.find_members(fds)?;
            history.pace.ask_next_time();
        };
        history.policy.count_events(result.unwrap_or(0));
        HISTORY.set(history);
        exit::stop_if_exiting();
        result.map(Answer::Ours)
    })
}

impl Poll {
    #[inline(always)]
    fn find_members(&mut self, fds: &[Cell<pollfd>]) -> Result<()> {
        for (index, entry) in fds.iter().map(Cell::get).enumerate().filter(|(_, entry)| entry.fd >= 0) {
            let (fd, interest) = (Fd(entry.fd), u32::from(entry.events as u16));
            if let Some(socket) = SOCKETS.get(fd.0) {
                let may_have_own_events = socket.may_have_own_events();
                // An array can list a socket any number of times, so the heap's reserve may not cover this.
                self.members.try_reserve(1).map_err(|_| Errno::NOMEM)?;
                self.members.push(Member {
                    socket,
                    index,
                    fd,
                    interest,
                    readiness: Readiness::KERNEL_ONLY,
                    asleep: None,
                });
                if may_have_own_events {
                    continue;
                }
            } else {
                epoll::note_polled(fd);
            }
            self.has_others = true;
            self.signature = self.signature.wrapping_mul(0x0100_0000_01b3) ^ (u64::from(interest) << 32 | fd.0 as u64);
        }
        Ok(())
    }

    fn run(&mut self, fds: &[Cell<pollfd>], terms: &mut Terms, history: &mut PollHistory) -> Result<usize> {
        let (mut state, mut may_nap) = (WaitState::new(terms), fds.len() == 1 && terms.mask().is_none());
        loop {
            let now = Ticks::now();
            let scan = self.scan(state.purpose(Purpose::Poll(now)));
            self.kernel_fds.clear();
            let is_kept_awake = state.is_kept_awake();
            if !is_kept_awake && state.must_sleep(&scan, terms, &mut history.policy) {
                terms.start_clock();
                self.check_numbers(fds, terms)?;
                if may_nap && let Some(is_woken) = self.nap(terms, &mut state)? {
                    history.policy.slept(now);
                    may_nap = is_woken;
                    continue;
                }
                if !self.sleep(fds, terms, &mut state)? {
                    state.note_refused_sleep()?;
                    continue;
                }
                history.policy.slept(now);
                if self.kernel_fds[..fds.len()].iter().all(|answer| answer.revents == 0) {
                    history.pace.found_nothing();
                } else {
                    history.pace.ask_next_time();
                }
                self.follow_kernel_events();
                // The kernel's answer says nothing about these sockets.
                if self.needs_gate() || self.kernel_fds.len() > fds.len() {
                    self.scan(Purpose::Check);
                }
                match self.report(fds) {
                    (0, _) if !terms.has_expired() => continue,
                    (count, _) => return Ok(count),
                }
            }
            let has_expired = scan.ready() == 0 && terms.has_expired();
            let asks_kernel =
                scan.must_ask_kernel() || has_expired || is_kept_awake || (self.has_others && history.pace.is_due(now));
            if asks_kernel {
                self.fill_kernel_fds(fds, false);
                if kernel::poll_now(&mut self.kernel_fds)? != 0 {
                    self.follow_kernel_events();
                }
            }
            let (count, had_news) = self.report(fds);
            if asks_kernel {
                history.pace.asked(now, had_news);
            }
            if count != 0 || has_expired {
                state.note_success(&scan, &mut history.policy);
                return Ok(count);
            }
            if asks_kernel {
                terms.note_numbers_open();
            }
            let pause = if self.has_others { history.pace.idle_pause() } else { SCAN_PAUSE };
            let has_paused = state.spin(&scan, terms, pause, || self.members.iter().any(Member::has_changed));
            if has_paused.inspect_err(|_| state.note_other_end(&mut history.policy))? {
                history.pace.ask_next_time();
                self.check_numbers(fds, terms)?;
            }
        }
    }

    #[inline]
    fn scan(&mut self, purpose: Purpose) -> Scan {
        let mut scan = Scan::default();
        for member in &mut self.members {
            member.readiness = member.socket.poll_ready(member.fd, member.interest, purpose);
            scan.add(&member.readiness, member.readiness.events != 0);
            self.has_others |= member.readiness.kernel == KernelRole::Unknown;
        }
        scan
    }

    /// A lane may have more to say about an event of the kernel's: the FIN of a killed peer can stand for a reset.
    fn follow_kernel_events(&mut self) {
        for member in &mut self.members {
            let revents = &mut self.kernel_fds[member.index].revents;
            if *revents & libc::POLLERR != 0 && member.socket.is_error_from_probe(member.fd) {
                *revents &= !libc::POLLERR;
            }
            let events = u32::from(*revents as u16);
            if events != 0 && member.readiness.kernel != KernelRole::Replaced {
                let readiness = member.socket.poll_after_kernel_event(member.fd, member.interest, events);
                member.readiness.events |= readiness.events & ALWAYS;
            }
        }
    }

    /// Fails for a closed descriptor if the terms still demand that. Called before a wait can last long.
    fn check_numbers(&mut self, fds: &[Cell<pollfd>], terms: &mut Terms) -> Result<()> {
        if !terms.must_check_numbers() {
            return Ok(());
        }
        terms.note_numbers_open();
        self.kernel_fds.clear();
        self.fill_kernel_fds(fds, false);
        kernel::poll_now(&mut self.kernel_fds)?;
        let is_any_closed = self.kernel_fds.iter().any(|answer| answer.revents & libc::POLLNVAL != 0);
        self.kernel_fds.clear();
        if is_any_closed { Err(Errno::BADF) } else { Ok(()) }
    }

    fn needs_gate(&self) -> bool {
        self.members.iter().any(|member| member.readiness.needs_gate)
    }

    /// Builds the kernel's array. A socket that is replaced is left out, or for a sleep gives way to its `wake_fd`.
    fn fill_kernel_fds(&mut self, fds: &[Cell<pollfd>], is_for_sleep: bool) {
        self.kernel_fds.extend(fds.iter().map(Cell::get));
        for member in self.members.iter().filter(|member| member.readiness.kernel == KernelRole::Replaced) {
            let fd = is_for_sleep.then(|| member.socket.wake_fd()).flatten().map_or(-1, |waker| waker.number);
            self.kernel_fds[member.index] = pollfd { fd, events: libc::POLLIN, revents: 0 };
        }
    }

    /// Sleeps on the futex of the array's only socket, if it offers that. Returns whether the peer has ended the nap.
    fn nap(&self, terms: &Terms, state: &mut WaitState) -> Result<Option<bool>> {
        let is_fit = |member: &&Member| {
            member.interest & OUTPUT == 0 && matches!(member.readiness.spin_target, SpinTarget::Memory { .. })
        };
        let Some((nap, limit)) = self.members.first().filter(is_fit).and_then(|it| it.socket.prepare_nap(it.fd)) else {
            return Ok(None);
        };
        let (is_interrupted, limit) = (state.begin_sleep(), terms.remaining().map_or(limit, |left| left.min(limit)));
        match runtime::sleep((), |()| runtime::futex_wait_unless(is_interrupted, nap.word, nap.expected, limit)) {
            Err(Errno::INTR) => Err(Errno::INTR),
            outcome => Ok(Some(matches!(outcome, Ok(()) | Err(Errno::AGAIN)))),
        }
    }

    /// Returns false if a socket has turned out to be ready instead.
    fn sleep(&mut self, fds: &[Cell<pollfd>], terms: &Terms, state: &mut WaitState) -> Result<bool> {
        if self.needs_gate() {
            self.ticket = Some(Ticket::take()?);
        }
        self.begin_sleep();
        // A thread for each connection would need descriptors for each, so one socket alone naps or closes its ring.
        let has_lanes = fds.len() > 1
            && has_room_for_entry(fds.len())
            && self.members.iter().any(|member| member.socket.attachments().has_segment());
        let (mut may_sleep, mut doorbell) = (true, has_lanes.then(Doorbell::borrow));
        for member in &mut self.members {
            if let Some(asleep) = member.asleep {
                let hearing = doorbell.as_mut().map_or(Hearing::KernelOnly, Hearing::Poll);
                member.readiness = member.socket.prepare_sleep_as(asleep, member.fd, member.interest, hearing);
                // A socket may have moved to RDMA since the scan, and then we must start over with a ticket.
                may_sleep &= member.readiness.events == 0 && (self.ticket.is_some() || !member.readiness.needs_gate);
            }
        }
        // If a socket is listed twice, preparing its second entry may have taken a completion that its first one wants.
        if may_sleep && self.members.iter().filter(|member| member.readiness.needs_gate).count() > 1 {
            may_sleep = self.scan(Purpose::Check).ready() == 0;
        }
        may_sleep = may_sleep && doorbell.as_mut().is_none_or(Doorbell::fall_asleep);
        let set = doorbell.as_ref().and_then(Doorbell::set);
        let bells = set.as_ref().map(|set| pollfd { fd: set.raw(), events: libc::POLLIN, revents: 0 });
        self.doorbell = doorbell.map(|doorbell| (doorbell, set));
        if !may_sleep {
            self.end_sleep(false);
            return Ok(false);
        }
        self.fill_kernel_fds(fds, true);
        self.kernel_fds.extend(bells.into_iter().chain(self.ticket.as_ref().map(Ticket::poll_entry)));
        let is_interrupted = state.begin_sleep();
        let result = runtime::sleep((), |()| {
            let poll = |fds: &mut [pollfd]| runtime::poll_unless(is_interrupted, fds, terms.remaining(), terms.mask());
            match poll(&mut self.kernel_fds) {
                Err(Errno::INVAL) => with_extras_in_gaps(&mut self.kernel_fds, fds.len(), poll),
                result => result,
            }
        });
        let is_readable =
            |extra: usize| self.kernel_fds.get(fds.len() + extra).is_some_and(|it| it.revents & libc::POLLIN != 0);
        if let Some(bells) = bells.filter(|_| is_readable(0)) {
            // The set stays readable until its edges are taken.
            let _ = kernel::epoll_now(Fd(bells.fd), &[const { Cell::new(epoll_event { events: 0, u64: 0 }) }; 32]);
        }
        self.end_sleep(is_readable(bells.iter().count()));
        // The events of a `wake_fd` are not the socket's.
        for member in self.members.iter().filter(|member| member.readiness.kernel == KernelRole::Replaced) {
            self.kernel_fds[member.index].revents = 0;
        }
        result.map(|_| true)
    }

    fn begin_sleep(&mut self) {
        for member in &mut self.members {
            member.asleep = Some(member.socket.begin_sleep(member.interest));
        }
    }

    fn end_sleep(&mut self, was_woken_by_gate: bool) {
        for member in &mut self.members {
            if let Some(asleep) = member.asleep.take() {
                member.socket.end_sleep(asleep, was_woken_by_gate);
            }
        }
        self.ticket = None;
        self.doorbell.take().into_iter().for_each(|(doorbell, _)| doorbell.give_back());
    }

    /// Merges the kernel's answer, if it was asked, with ours. Returns the number of ready entries, and whether the
    /// kernel knew more than we did.
    #[inline]
    fn report(&self, fds: &[Cell<pollfd>]) -> (usize, bool) {
        let mut members = self.members.iter().peekable();
        let (mut count, mut had_news) = (0, false);
        for (index, entry) in fds.iter().enumerate() {
            let ours =
                members.next_if(|member| member.index == index).map_or(0, |member| member.readiness.events as i16);
            let kernels = self.kernel_fds.get(index).map_or(0, |answer| answer.revents);
            entry.update(|entry| pollfd { revents: ours | kernels, ..entry });
            count += usize::from(ours | kernels != 0);
            had_news |= kernels & !ours != 0;
        }
        if had_news {
            note_kernel_events();
        }
        (count, had_news)
    }
}

impl Drop for Poll {
    fn drop(&mut self) {
        self.end_sleep(false);
    }
}

impl Member {
    #[inline(always)]
    fn has_changed(&self) -> bool {
        matches!(self.readiness.spin_target, SpinTarget::Memory { snapshot, .. } if self.socket.has_input_changed(snapshot))
    }

    /// Whether the socket is ready, but its number is closed or belongs to another file by now.
    #[inline]
    fn has_lost_number(&self) -> bool {
        self.readiness.events != 0 && !SOCKETS.holds(self.fd.0, &self.socket)
    }
}

/// Runs `poll` on the first `len` entries, with the later ones in places that the program has left unused. See `has_room_for_entry`.
#[cold]
fn with_extras_in_gaps(
    fds: &mut [pollfd],
    len: usize,
    poll: impl FnOnce(&mut [pollfd]) -> Result<usize>,
) -> Result<usize> {
    let gaps: SmallVec<[usize; 2]> = (0..len).filter(|&index| fds[index].fd < 0).take(fds.len() - len).collect();
    if len + gaps.len() < fds.len() {
        return Err(Errno::INVAL);
    }
    gaps.iter().for_each(|&gap| fds[gap].revents = 0);
    let swap = |fds: &mut [pollfd]| gaps.iter().zip(len..).for_each(|(&gap, extra)| fds.swap(gap, extra));
    swap(fds);
    let result = poll(&mut fds[..len]);
    swap(fds);
    result
}

/// The kernel refuses an array that is longer than the limit on descriptors, and some programs pass one of just that length.
fn has_room_for_entry(len: usize) -> bool {
    const LOWEST_USUAL_LIMIT: usize = 64;
    len < LOWEST_USUAL_LIMIT || getrlimit(Resource::Nofile).current.is_none_or(|limit| (len as u64) < limit)
}
