//! What the waits see of an engaged connection, and the one descriptor that they sleep on.

use super::{Inner, Promoted};
use crate::Socket;
use crate::readiness::{INPUT, Kernel, OUTPUT, Outlook, Spinning};
use crate::state::State;
use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLLET, EPOLLIN, EPOLLOUT, EPOLLRDHUP, epoll_event};
use rdma::promotion::NextInput;
use runtime::log::warn;
use runtime::private::PrivateFd;
use rustix::event::epoll::{self, CreateFlags};
use std::cell::Cell;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Release;
use sys::{Errno, Fd, Result, kernel, process, tcp};

const SOCKET: u64 = 0;
const CHANNEL: u64 = 1;
const TROUBLE: u32 = (libc::POLLERR | libc::POLLHUP) as u32;
const READ_HANGUP: u32 = libc::POLLRDHUP as u32;

#[derive(Clone, Copy, Default, PartialEq)]
struct Arrivals {
    on_link: u64,
    on_tcp: u64,
    conditions: u32,
}

/// An epoll set with the edges of the TCP socket, and the link's completion channel.
#[derive(Default)]
pub struct Waker {
    set: Option<PrivateFd>,
    /// A forked child must not take its parent's edges.
    owner: i32,
    channel: Option<RawFd>,
    edges: [u64; 2],
    /// At the last look.
    arrivals: Arrivals,
    awaits_room: bool,
}

impl Waker {
    pub fn watch(&mut self, fd: Fd, channel: Option<RawFd>) -> Result<()> {
        if self.set.is_none() || self.owner != process::owner() {
            // Made before the old one closes, so that epoll sets see a new number.
            (self.set, self.owner) = (Some(PrivateFd::new(epoll::create(CreateFlags::CLOEXEC)?)?), process::owner());
        }
        let add = |fd, events: i32, data| match kernel::epoll_control(self.fd(), EPOLL_CTL_ADD, fd, events as u32, data)
        {
            Err(Errno::EXIST) => Ok(()),
            result => result,
        };
        channel.map_or(Ok(()), |channel| add(Fd(channel), EPOLLIN, CHANNEL))?;
        add(fd, EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET, SOCKET).map(|()| self.channel = channel)
    }

    pub fn note_unlinked(&mut self) {
        // The link's last arrivals may not have been counted.
        self.edges[0] += 1;
        // Nobody empties its channel, which closes only later.
        self.channel.take().into_iter().for_each(|channel| self.rest(Fd(channel)));
    }

    pub fn close(&mut self) {
        self.set = None;
    }

    fn fd(&self) -> Fd {
        Fd(self.set.as_ref().map_or(-1, PrivateFd::raw))
    }

    fn rest(&mut self, fd: Fd) {
        if self.owner == process::owner() {
            let _ = kernel::epoll_control(self.fd(), EPOLL_CTL_DEL, fd, 0, 0);
        }
    }

    fn make_own(&mut self, fd: Fd) {
        if self.owner != process::owner()
            && let Err(error) = self.watch(fd, None)
        {
            warn!("descriptor {}: cannot make an epoll set to wait with: {error}", fd.0);
        }
    }

    /// Whether the socket has had an event since the last call.
    fn take_edge(&mut self, fd: Fd) -> bool {
        self.make_own(fd);
        let events = [const { Cell::new(epoll_event { events: 0, u64: 0 }) }; 4];
        let count = kernel::epoll_now(self.fd(), &events).unwrap_or(0);
        events[..count].iter().any(|event| { event.get().u64 } == SOCKET)
    }

    pub fn note_short_write(&mut self) {
        self.awaits_room = true;
    }
}

impl Inner {
    /// `own` is the socket's events, and `is_writable` is `None` if nobody asks.
    fn count_edges(&mut self, fd: Fd, own: u32, is_writable: Option<bool>) -> [u64; 2] {
        let waker = &mut self.waker;
        // Totals, so that it does not matter which call has taken a header or a completion.
        let arrivals = Arrivals {
            on_link: self.session.link().map_or(waker.arrivals.on_link, |link| link.stream.readiness().input_edge),
            on_tcp: self.session.inbound.position + if own & INPUT != 0 { tcp::unread(fd) as u64 } else { 0 },
            conditions: own & !INPUT,
        };
        waker.edges[0] += u64::from(std::mem::replace(&mut waker.arrivals, arrivals) != arrivals);
        if let Some(is_writable) = is_writable {
            waker.edges[1] += u64::from(std::mem::replace(&mut waker.awaits_room, !is_writable) && is_writable);
        }
        waker.edges
    }
}

impl Promoted {
    fn outlook(&self, fd: Fd, interest: u32) -> (Outlook, bool) {
        self.with(Some(fd), |inner, stream| {
            let own = kernel::events_now(fd, INPUT | READ_HANGUP | libc::POLLPRI as u32);
            (stream.is_empty, stream.was_empty) = (own == 0, own == 0);
            stream.has_hung_up |= own & libc::POLLHUP as u32 != 0;
            let shut = match (inner.owes_read_shutdown, inner.is_write_shut) {
                (false, _) => 0,
                (true, false) => INPUT | READ_HANGUP,
                (true, true) => INPUT | READ_HANGUP | libc::POLLHUP as u32,
            };
            let is_writable = (interest & OUTPUT != 0).then(|| inner.session.is_writable(stream));
            if is_writable == Some(false) && inner.session.needs_overflow_quota() {
                inner.care.note_blocked();
            }
            // Before the look at the input: an arrival in between counts again next time.
            let edges = inner.count_edges(fd, own | shut, is_writable);
            let input = match inner.session.next(stream) {
                NextInput::Fast(_) => own | INPUT,
                NextInput::Reset => own | INPUT | READ_HANGUP | TROUBLE,
                NextInput::Tcp(_) if own == 0 => 0,
                // The answer may have been about a header.
                NextInput::Tcp(_) => own & !INPUT | kernel::events_now(fd, INPUT),
                NextInput::Wait if inner.is_read_shut => own | INPUT,
                // The end of the TCP stream is not the end while RDMA has yet to deliver.
                NextInput::Wait => 0,
            };
            let outlook = Outlook {
                events: input | shut | if is_writable == Some(true) || stream.has_hung_up { OUTPUT } else { 0 },
                kernel: Kernel::Replaced,
                edges,
                spinning: if inner.session.is_promoted() { Spinning::OnQueue } else { Spinning::Useless },
                on_rdma: true,
            };
            (outlook, inner.session.is_plain())
        })
    }

    pub fn arm(&self) {
        self.with(None, |inner, stream| {
            if inner.waker.take_edge(stream.fd) {
                stream.was_empty = false;
                // Another thread may be asleep on the edge that this one has taken.
                self.announce();
            }
            inner.session.link().iter().for_each(|link| link.stream.arm());
        });
    }

    pub fn wake_fd(&self) -> Option<RawFd> {
        let inner = &mut *self.inner.lock();
        if self.is_engaged() {
            inner.waker.make_own(inner.fd);
        }
        inner.waker.set.as_ref().map(PrivateFd::raw)
    }
}

impl State {
    /// Gives the connection back to the kernel if nothing of ours is left in it.
    pub fn disengage(&mut self, fd: Fd) {
        let Some(promoted) = self.engaged().filter(|promoted| self.promoted_calls == 0 && !promoted.is_on_rdma())
        else {
            return;
        };
        promoted.with(Some(fd), |inner, _| {
            if inner.session.is_plain() {
                inner.session = super::Session::new();
                inner.waker.rest(fd);
                inner.settle_shutdown(fd);
                promoted.is_engaged.store(false, Release);
                promoted.announce();
            }
        });
    }

    #[inline(always)]
    pub fn engaged(&self) -> Option<&Promoted> {
        self.promoted.as_deref().filter(|promoted| promoted.is_engaged())
    }
}

impl Socket {
    #[inline(always)]
    pub(crate) fn engaged(&self) -> Option<&Promoted> {
        self.promoted.get().map(|promoted| &**promoted).filter(|promoted| promoted.is_engaged())
    }

    pub(crate) fn examine_promoted(&self, fd: Fd, interest: u32) -> Option<Outlook> {
        let promoted = self.engaged()?;
        // The lock keeps the descriptor from closing.
        let mut state = self.state.lock();
        let fd = state.live(fd);
        let (mut outlook, is_plain) = promoted.outlook(fd, interest);
        if is_plain {
            state.disengage(fd);
        }
        if state.deferred_error.is_some() {
            outlook.events |= libc::POLLERR as u32;
        }
        promoted.is_engaged().then_some(outlook)
    }
}
