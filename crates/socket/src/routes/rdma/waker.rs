//! The one descriptor that waits sleep on for an engaged connection, and its counters for edge-triggered epoll.

use crate::interface::{INPUT, WakeFd};
use libc::{
    EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLET, EPOLLIN, EPOLLONESHOT, EPOLLOUT, EPOLLRDHUP, epoll_event,
};
use runtime::gate;
use runtime::log::warn;
use runtime::private::PrivateFd;
use rustix::event::epoll::{self, CreateFlags};
use std::cell::Cell;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use sys::{Errno, Fd, Result, kernel, process};

// The data of the set's entries. `ring` adds a third, which counts as an event of the socket.
const SOCKET: u64 = 0;
const CHANNEL: u64 = 1;

/// Totals of all that has arrived. Comparing totals finds an edge whichever call has taken the completion.
#[derive(Clone, Copy, Default, PartialEq)]
struct Arrivals {
    on_link: u64,
    on_tcp: u64,
    /// The socket's events other than input.
    conditions: u32,
}

/// An epoll set that holds the TCP socket, edge-triggered, and the link's completion channel.
#[derive(Default)]
pub struct LinkWaker {
    set: Option<PrivateFd>,
    /// See `WakeFd::serial`.
    serial: u32,
    /// The process that made the set. A forked child needs its own, or it would take its parent's edges.
    owner: i32,
    channel: Option<RawFd>,
    edges: [u64; 2],
    last_arrivals: Arrivals,
    awaits_room: bool,
    awaits_input: bool,
}

impl LinkWaker {
    pub fn new() -> Self {
        static NEXT_SERIAL: AtomicU32 = AtomicU32::new(1);
        Self { serial: NEXT_SERIAL.fetch_add(1, Relaxed), ..Self::default() }
    }

    pub fn watch(&mut self, fd: Fd, channel: Option<RawFd>) -> Result<()> {
        if self.set.is_none() || self.owner != process::owner() {
            // The new set is made before the old one closes, so that the program's epoll sets see a new number.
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

    pub fn unwatch(&mut self, fd: Fd) {
        if self.owner == process::owner() {
            let _ = kernel::epoll_control(self.fd(), EPOLL_CTL_DEL, fd, 0, 0);
        }
    }

    pub fn note_unlinked(&mut self) {
        // The link's last arrivals may not have been counted.
        self.edges[0] += 1;
        // The channel closes only later, and until then nobody empties it, so it would wake every sleeper at once.
        self.channel.take().into_iter().for_each(|channel| self.unwatch(Fd(channel)));
    }

    /// Makes the set readable until the next `take_edge`, which wakes those who sleep on this connection alone. Returns
    /// whether that has worked.
    pub fn ring(&self) -> bool {
        let control = |fd, operation| {
            kernel::epoll_control(self.fd(), operation, fd, (EPOLLOUT | EPOLLONESHOT) as u32, SOCKET).is_ok()
        };
        gate::writable_fd().is_some_and(|fd| control(fd, EPOLL_CTL_MOD) || control(fd, EPOLL_CTL_ADD))
    }

    pub fn is_open(&self) -> bool {
        self.set.is_some()
    }

    fn fd(&self) -> Fd {
        Fd(self.set.as_ref().map_or(-1, PrivateFd::raw))
    }

    /// The set's descriptor. A forked child gets a set of its own first, which watches `socket`.
    pub fn own_fd(&mut self, socket: Fd) -> Option<WakeFd> {
        if self.owner != process::owner()
            && let Err(error) = self.watch(socket, None)
        {
            warn!("descriptor {}: cannot make an epoll set to wait with: {error}", socket.0);
        }
        self.set.as_ref().map(|set| WakeFd { number: set.raw(), serial: self.serial })
    }

    /// Whether the TCP socket has had an event since the last call.
    pub fn take_edge(&mut self, socket: Fd) -> bool {
        self.own_fd(socket);
        let events = [const { Cell::new(epoll_event { events: 0, u64: 0 }) }; 4];
        let count = kernel::epoll_now(self.fd(), &events).unwrap_or(0);
        events[..count].iter().any(|event| { event.get().u64 } == SOCKET)
    }

    pub fn note_short_write(&mut self) {
        self.awaits_room = true;
    }

    pub fn note_no_input(&mut self) {
        self.awaits_input = true;
    }

    /// Counts an input edge if any of these totals has changed, or if bytes that had to wait for a note can now be read.
    /// `on_link` is `None` without a link.
    pub fn count_input_edge(&mut self, on_link: Option<u64>, on_tcp: u64, events: u32) {
        let (conditions, has_input) = (events & !INPUT, events & INPUT != 0);
        let arrivals = Arrivals { on_link: on_link.unwrap_or(self.last_arrivals.on_link), on_tcp, conditions };
        let is_released = std::mem::replace(&mut self.awaits_input, !has_input) && has_input;
        self.edges[0] += u64::from(std::mem::replace(&mut self.last_arrivals, arrivals) != arrivals || is_released);
    }

    /// Counts an output edge if the connection has room again after it had none.
    pub fn count_output_edge(&mut self, is_writable: bool) {
        self.edges[1] += u64::from(std::mem::replace(&mut self.awaits_room, !is_writable) && is_writable);
    }

    pub fn edges(&self) -> [u64; 2] {
        self.edges
    }
}
