//! `poll`, which also serves `select` and `rpoll`.

use super::pace::Pace;
use super::survey::{Survey, Vigil};
use super::{Answer, Terms, epoll};
use crate::readiness::{Asleep, Kernel, Outlook, Purpose, Spinning, note_kernel_events};
use crate::{Original, SOCKETS, Socket, exit};
use libc::pollfd;
use runtime::critical;
use runtime::gate::Ticket;
use runtime::spin::SpinPolicy;
use runtime::table::Handle;
use smallvec::SmallVec;
use std::cell::Cell;
use sys::clock::{MICROSECOND, Ticks};
use sys::{Errno, Fd, Result, kernel};

/// How long a spin on lanes alone goes without a full look.
const LOOK_PAUSE: u64 = 200 * MICROSECOND;

/// What a thread remembers from one poll to the next.
#[derive(Clone, Copy)]
struct Memory {
    /// A hash of the descriptors that `pace` speaks of.
    signature: u64,
    pace: Pace,
    habit: SpinPolicy,
}

thread_local! {
    static MEMORY: Cell<Memory> = const { Cell::new(Memory { signature: 0, pace: Pace::NEW, habit: SpinPolicy::NEW }) };
}

/// An entry of the program's array that is a socket of ours.
struct Member {
    socket: Handle<Socket>,
    index: usize,
    fd: Fd,
    interest: u32,
    outlook: Outlook,
    asleep: Option<Asleep>,
}

#[derive(Default)]
struct Poll {
    members: SmallVec<[Member; 8]>,
    /// The array as the kernel gets it, and its answer.
    kernel_fds: SmallVec<[pollfd; 16]>,
    has_others: bool,
    signature: u64,
    ticket: Option<Ticket>,
}

/// Whether a wait on `fd` needs more than the kernel, or must be known to us.
#[inline]
pub fn concerns_us(fd: Fd) -> bool {
    SOCKETS.contains(fd.0) || epoll::is_set(fd)
}

pub fn may_concern_us() -> bool {
    !(SOCKETS.is_empty() && epoll::SETS.is_empty())
}

/// Waits like `poll`. Runs inside a critical section. `original` may stand for the whole wait.
pub fn wait(fds: &[Cell<pollfd>], terms: &mut Terms, original: Option<Original>) -> Result<Answer> {
    critical::guarded(Poll::default(), |poll| {
        critical::interruption_point();
        poll.enlist(fds)?;
        let is_cold = |poll: &Poll| poll.members.iter().all(|member| !member.socket.is_attended());
        if let Some(original) = original.filter(|_| is_cold(poll)) {
            poll.begin_sleep();
            // Another thread may have promoted a socket before it knew of this one.
            if is_cold(poll) {
                return runtime::sleep((), |()| original()).map(Answer::Original);
            }
            poll.end_sleep(false);
        }
        poll.kernel_fds.try_reserve(fds.len() + 1).map_err(|_| Errno::NOMEM)?;
        let mut memory = MEMORY.get();
        if memory.signature != poll.signature {
            (memory.signature, memory.pace) = (poll.signature, Pace::NEW);
        }
        let result = loop {
            let result = poll.run(fds, terms, &mut memory);
            if result.is_err() || !poll.members.iter().any(Member::has_lost_number) {
                break result;
            }
            // Like the kernel, a poll that wakes looks its numbers up again.
            poll.members.clear();
            poll.enlist(fds)?;
            memory.pace.hurry();
        };
        MEMORY.set(memory);
        exit::stop_if_exiting();
        result.map(Answer::Ours)
    })
}

impl Poll {
    fn enlist(&mut self, fds: &[Cell<pollfd>]) -> Result<()> {
        for (index, entry) in fds.iter().map(Cell::get).enumerate().filter(|(_, entry)| entry.fd >= 0) {
            let (fd, interest) = (Fd(entry.fd), u32::from(entry.events as u16));
            if let Some(socket) = SOCKETS.get(fd.0) {
                let is_attended = socket.is_attended();
                // An array can list a socket any number of times, so no reserve covers it.
                self.members.try_reserve(1).map_err(|_| Errno::NOMEM)?;
                self.members.push(Member { socket, index, fd, interest, outlook: Outlook::KERNEL_ONLY, asleep: None });
                if is_attended {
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

    fn run(&mut self, fds: &[Cell<pollfd>], terms: &mut Terms, memory: &mut Memory) -> Result<usize> {
        let mut vigil = Vigil::new(terms);
        loop {
            let now = Ticks::now();
            let survey = self.survey(vigil.purpose(memory.habit, Purpose::Poll(now)));
            self.kernel_fds.clear();
            if vigil.must_sleep(&survey, terms, &mut memory.habit) {
                terms.start_clock();
                if !self.sleep(fds, terms, &mut vigil)? {
                    continue;
                }
                memory.habit.slept(now);
                memory.pace.hurry();
                if self.members.iter().any(|member| member.outlook.on_rdma) {
                    self.survey(Purpose::Glance);
                }
                match self.report(fds) {
                    (0, _) if !terms.has_expired() => continue,
                    (count, _) => return Ok(count),
                }
            }
            let has_expired = survey.ready == 0 && terms.has_expired();
            let asks = survey.must_ask_kernel || has_expired || (self.has_others && memory.pace.is_due(now));
            if asks {
                self.translate(fds, false);
                kernel::poll_now(&mut self.kernel_fds)?;
            }
            let (count, had_news) = self.report(fds);
            if asks {
                memory.pace.asked(now, had_news);
            }
            if count != 0 || has_expired {
                vigil.note_success(&survey, &mut memory.habit);
                return Ok(count);
            }
            let pause = if self.has_others { memory.pace.idle_pause() } else { LOOK_PAUSE };
            let has_paused = vigil.spin(&survey, terms, pause, || self.members.iter().any(Member::has_changed));
            if has_paused.inspect_err(|_| vigil.note_other_end(&mut memory.habit))? {
                memory.pace.hurry();
            }
        }
    }

    #[inline]
    fn survey(&mut self, purpose: Purpose) -> Survey {
        let mut survey = Survey::default();
        for member in &mut self.members {
            member.outlook = member.socket.examine(member.fd, member.interest, purpose);
            survey.add(&member.outlook, member.outlook.events != 0);
            self.has_others |= member.outlook.kernel == Kernel::Unknown;
        }
        survey
    }

    /// Builds the kernel's array. A placeholder gives way to its wake-up descriptor, for a sleep.
    fn translate(&mut self, fds: &[Cell<pollfd>], for_sleep: bool) {
        self.kernel_fds.extend(fds.iter().map(Cell::get));
        for member in self.members.iter().filter(|member| member.outlook.kernel == Kernel::Replaced) {
            let fd = member.socket.wake_fd().filter(|_| for_sleep).unwrap_or(-1);
            self.kernel_fds[member.index] = pollfd { fd, events: libc::POLLIN, revents: 0 };
        }
    }

    /// Returns false if a socket turned out to be ready instead.
    fn sleep(&mut self, fds: &[Cell<pollfd>], terms: &Terms, vigil: &mut Vigil) -> Result<bool> {
        if self.members.iter().any(|member| member.outlook.on_rdma) {
            self.ticket = Some(Ticket::take()?);
        }
        self.begin_sleep();
        let mut may_sleep = true;
        for member in &mut self.members {
            if let Some(asleep) = member.asleep {
                member.outlook = member.socket.arm_and_examine(member.fd, member.interest, asleep);
                may_sleep &= member.outlook.events == 0 && (self.ticket.is_some() || !member.outlook.on_rdma);
            }
        }
        // Arming a socket that is listed twice may have taken a completion that its other entry wants.
        if may_sleep && self.members.iter().filter(|member| member.outlook.on_rdma).count() > 1 {
            may_sleep = self.survey(Purpose::Glance).ready == 0;
        }
        if !may_sleep {
            self.end_sleep(false);
            return Ok(false);
        }
        self.translate(fds, true);
        self.kernel_fds.extend(self.ticket.as_ref().map(Ticket::poll_entry));
        let (has_waited, interruptions) = (vigil.has_waited(), vigil.interruptions);
        vigil.note_sleep();
        let is_interrupted = || has_waited && interruptions.occurred();
        let result = runtime::sleep((), |()| match self.ticket {
            Some(_) => runtime::poll_unless(is_interrupted, &mut self.kernel_fds, terms.remaining(), terms.mask),
            None if is_interrupted() => Err(Errno::INTR),
            None => kernel::poll(&mut self.kernel_fds, terms.remaining(), terms.mask),
        });
        self.end_sleep(self.kernel_fds.get(fds.len()).is_some_and(|bell| bell.revents & libc::POLLIN != 0));
        self.members.iter().for_each(|member| member.hide_if_replaced(&mut self.kernel_fds));
        result.map(|_| true)
    }

    fn begin_sleep(&mut self) {
        for member in &mut self.members {
            member.asleep = Some(member.socket.begin_sleep(member.interest));
        }
    }

    fn end_sleep(&mut self, woken_by_gate: bool) {
        for member in &mut self.members {
            if let Some(asleep) = member.asleep.take() {
                member.socket.end_sleep(asleep, woken_by_gate);
            }
        }
        self.ticket = None;
    }

    /// Merges the kernel's answer, if it was asked, with ours. Returns the number of ready entries
    /// and whether the kernel knew more than we did.
    #[inline]
    fn report(&self, fds: &[Cell<pollfd>]) -> (usize, bool) {
        let mut members = self.members.iter().peekable();
        let (mut count, mut had_news) = (0, false);
        for (index, entry) in fds.iter().enumerate() {
            let ours = members.next_if(|member| member.index == index).map_or(0, |it| it.outlook.events as i16);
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
        matches!(self.outlook.spinning, Spinning::OnLane { expectation, .. } if self.socket.has_changed(expectation))
    }

    /// Whether the socket is ready, but its number is closed or belongs to another file by now.
    #[inline]
    fn has_lost_number(&self) -> bool {
        self.outlook.events != 0 && !SOCKETS.holds(self.fd.0, &self.socket)
    }

    /// A wake-up descriptor's events are not the socket's.
    fn hide_if_replaced(&self, kernel_fds: &mut [pollfd]) {
        if self.outlook.kernel == Kernel::Replaced {
            kernel_fds[self.index].revents = 0;
        }
    }
}
