//! The library's calls on simulated connections, made as the hooks make them.

use crate::interface::{Path, Payload, Report};
use crate::kinds::Inherited;
use crate::mux::epoll::{self, Interest};
use crate::mux::{Terms, poll};
use crate::{calls, descriptors, lifetime};
use libc::{c_int, epoll_event, pollfd};
use rdma::{Options, Stream, sim};
use runtime::critical;
use rustix::event::epoll::{CreateFlags, create};
use rustix::fd::{AsRawFd, OwnedFd};
use rustix::net::{AddressFamily, SocketType};
use std::cell::Cell;
use sys::buffer::{Sink, Source};
use sys::{Errno, Fd, Result, kernel};

pub const SEND_BUFFER: usize = 4096;
/// Emptying this much always makes room for a whole send buffer.
pub const WINDOW: usize = 4 * SEND_BUFFER;

/// A descriptor of the program's.
pub struct Open(OwnedFd);

impl Open {
    pub fn fd(&self) -> Fd {
        Fd(self.0.as_raw_fd())
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        descriptors::closing(self.fd());
    }
}

/// The far end is a bare `Stream`. Like a remote peer it never raises our gate, so it cannot hide a lost wake-up.
pub fn connect() -> (Open, Stream) {
    let near = Open(rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap());
    let options =
        Options { send_buffer: Some(SEND_BUFFER as u32), receive_buffer: Some(WINDOW as u32), ..Options::default() };
    let (stream, far) = sim::pair(&options);
    critical::section(|| {
        let socket = lifetime::track(near.fd(), 0, Inherited { rdma: Some(options), ..Inherited::default() }).unwrap();
        let peer = stream.peer_address();
        assert!(socket.call(near.fd(), |kind, cx| kind.become_direct(cx, stream, peer)));
    });
    (near, far)
}

pub fn receive(fd: Fd, bytes: &mut [u8], flags: c_int) -> Result<usize> {
    let sink = Ok(Sink::from_slice(bytes));
    crate::with(fd, |socket| calls::receive(socket, fd, sink, flags, &mut || Err(Errno::NOTCONN))).unwrap()
}

pub fn send(fd: Fd, bytes: &[u8], flags: c_int) -> Result<usize> {
    let payload = Payload::Bytes(Source::from_slice(bytes));
    crate::with(fd, |socket| calls::send(socket, fd, payload, flags | libc::MSG_NOSIGNAL, None, None)).unwrap()
}

/// Also asserts that the connection is on RDMA, and that nothing went through the kernel.
pub fn report(fd: Fd) -> Report {
    let report = crate::with(fd, |socket| calls::report(socket, fd)).unwrap();
    assert!(matches!(report.path, Path::Rdma) && report.tcp == [0; 2]);
    report
}

/// The same interests, for `poll` and as an epoll set.
pub struct Watch {
    fds: Vec<Cell<pollfd>>,
    set: Open,
}

impl Watch {
    pub fn new(interests: &[(Fd, i16)]) -> Self {
        let set = Open(create(CreateFlags::CLOEXEC).unwrap());
        critical::section(|| epoll::track(set.fd()));
        for &(fd, events) in interests {
            let (add, interest) = (libc::EPOLL_CTL_ADD, Interest { events: events as u32, data: fd.0 as u64 });
            let mut original = || kernel::epoll_control(set.fd(), add, fd, interest.events, interest.data).map(|()| 0);
            critical::section(|| epoll::control(set.fd(), add, fd, Some(interest), &mut original)).unwrap();
        }
        let fds = interests.iter().map(|&(fd, events)| Cell::new(pollfd { fd: fd.0, events, revents: 0 })).collect();
        Self { fds, set }
    }

    /// For lists that epoll would refuse.
    pub fn poll_only(interests: &[(Fd, i16)]) -> Self {
        let entry = |&(fd, events): &(Fd, i16)| Cell::new(pollfd { fd: fd.0, events, revents: 0 });
        Self { fds: interests.iter().map(entry).collect(), ..Self::new(&[]) }
    }

    pub fn poll(&self) {
        let answer = critical::section(|| poll::wait(&self.fds, &mut Terms::new(None, None), None));
        assert_ne!(answer.unwrap().count(), 0);
    }

    pub fn epoll(&self) {
        let (fd, events) = (self.set.fd(), [const { Cell::new(epoll_event { events: 0, u64: 0 }) }; 2]);
        let mut original = || runtime::epoll_unless(|| false, fd, &events, None, None, false);
        let count = epoll::with(fd, |set| epoll::wait(set, &events, &mut Terms::new(None, None), false, &mut original));
        assert_ne!(count.unwrap().unwrap(), 0);
    }
}
