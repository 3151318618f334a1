//! Every route against every event.
//!
//! Each case joins two ends in this process by loopback TCP, gives them a segment or simulated verbs, and leaves bytes
//! unread on the near end's route. After the event it checks the route that the near end is on, and that both streams
//! are still whole. The `match`es have no wildcard for a route or an event, so a new one must be given its row.

use super::change::Change;
use super::connection::Connection;
use super::route::Route;
use crate::common::{Attachments, Common, Context, Preferences, Share};
use crate::interface::{Event, INPUT, KernelOp, KernelRole, Path, Payload, Purpose, Read, Step, Write};
use crate::kinds::Kind;
use libc::MSG_DONTWAIT;
use rdma::promotion::QueueLink;
use shared::reason::Reason;
use shm::peer::PeerProcess;
use shm::rendezvous::{Ends, LaneOffer, Meeting, Rendezvous};
use shm::{Lane, Segment};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use sys::buffer::{Sink, Source};
use sys::tcp::Addresses;
use sys::{Errno, Fd, Result, kernel};

const HANG_LIMIT: Duration = Duration::from_secs(30);
const UNREAD: &[u8] = b"left unread before the event";
/// The reason that the events carry, and that of the routes which are on TCP for good before the event.
const NEW_REASON: Reason = Reason::HandedOver;
const OLD_REASON: Reason = Reason::Stdio;

#[derive(Clone, Copy, Debug, PartialEq)]
enum On {
    Plain,
    Rendezvous,
    Shm,
    Paused,
    DrainingRing(Reason),
    Dialling,
    Rdma,
    DrainingLink(Reason),
    Pinned(Reason),
}

const ROUTES: [On; 9] = [
    On::Plain,
    On::Rendezvous,
    On::Shm,
    On::Paused,
    On::DrainingRing(OLD_REASON),
    On::Dialling,
    On::Rdma,
    On::DrainingLink(OLD_REASON),
    On::Pinned(OLD_REASON),
];

const EVENTS: [Event; 20] = [
    Event::Shutdown(Shutdown::Read),
    Event::Shutdown(Shutdown::Write),
    Event::Shutdown(Shutdown::Both),
    Event::Disconnect,
    Event::OptionSet { level: libc::SOL_SOCKET, name: libc::SO_RCVTIMEO, value: 0 },
    Event::Demote(NEW_REASON),
    Event::PrepareHandOver(NEW_REASON),
    Event::HandOver(NEW_REASON),
    Event::UnseenWait,
    Event::SetExposed,
    Event::PrepareFork,
    Event::PrepareExit,
    Event::Fork,
    Event::Forked,
    Event::Renumber,
    Event::CloseDuringCall,
    Event::Close { is_last: true },
    Event::Close { is_last: false },
    Event::Exec { is_last: true },
    Event::Exec { is_last: false },
];

/// The route that a connection with unread bytes is on after the event.
fn expected(route: On, event: Event) -> On {
    let demoted = |reason| match route {
        On::Plain | On::Rendezvous | On::Dialling => On::Pinned(reason),
        On::Shm | On::Paused => On::DrainingRing(reason),
        On::Rdma => On::DrainingLink(reason),
        On::DrainingRing(_) | On::DrainingLink(_) | On::Pinned(_) => route,
    };
    let without_rendezvous = if route == On::Rendezvous { On::Plain } else { route };
    match event {
        // A fast path that is in use goes on for the other direction. A lane goes on even for neither.
        Event::Shutdown(_) if matches!(route, On::Shm | On::Paused) => route,
        Event::Shutdown(Shutdown::Read | Shutdown::Write) if route == On::Rdma => route,
        Event::Shutdown(_) => demoted(Reason::Closing),
        Event::Disconnect => match demoted(Reason::Closing) {
            On::DrainingRing(reason) | On::DrainingLink(reason) => On::Pinned(reason),
            pinned => pinned,
        },
        Event::Demote(reason) | Event::HandOver(reason) => demoted(reason),
        Event::SetExposed if route == On::Rdma => demoted(Reason::UnseenWait),
        Event::PrepareHandOver(reason) if matches!(route, On::Shm | On::Paused) => demoted(reason),
        Event::Exec { .. } if route == On::Shm => On::Paused,
        Event::Fork | Event::Exec { .. } | Event::CloseDuringCall | Event::Close { .. } => without_rendezvous,
        Event::OptionSet { .. }
        | Event::PrepareHandOver(_)
        | Event::PrepareFork
        | Event::PrepareExit
        | Event::UnseenWait
        | Event::SetExposed
        | Event::Forked
        | Event::Renumber => route,
    }
}

/// Whether a fast path may go on carrying the peer's bytes, of which no wait in the kernel would learn.
fn may_input_stay_fast(route: On, event: Event) -> bool {
    match event {
        Event::Shutdown(Shutdown::Write) | Event::OptionSet { .. } | Event::Forked | Event::Renumber => true,
        // These end a link. A lane can stay open: the peer can recall it later, and an exposed set closes it itself.
        Event::PrepareFork | Event::PrepareExit | Event::Fork | Event::CloseDuringCall | Event::SetExposed => {
            route == On::Shm
        }
        Event::Shutdown(Shutdown::Read | Shutdown::Both)
        | Event::Disconnect
        | Event::Demote(_)
        | Event::HandOver(_)
        | Event::UnseenWait
        | Event::PrepareHandOver(_)
        | Event::Close { .. }
        | Event::Exec { .. } => false,
    }
}

/// A socket without the hooks, the table or the driver.
struct End {
    kind: Kind,
    common: Common,
    attachments: Attachments,
    stream: TcpStream,
}

impl End {
    fn new(stream: TcpStream, is_connector: bool) -> Self {
        let mut common = Common::new(Fd(stream.as_raw_fd()), Preferences::new(0, None));
        common.kernel.set_connector(is_connector);
        common.watchers.note_wait(true);
        let mut end = Self { kind: Kind::tcp(None), common, attachments: Attachments::default(), stream };
        end.call(|_, cx| cx.addresses());
        end
    }

    fn fd(&self) -> Fd {
        Fd(self.stream.as_raw_fd())
    }

    fn call<R>(&mut self, call: impl FnOnce(&mut Kind, &mut Context) -> R) -> R {
        let fd = self.fd();
        call(&mut self.kind, &mut Context::new(fd, &mut self.common, &self.attachments))
    }

    fn with_connection<R>(&mut self, call: impl FnOnce(&mut Connection, &mut Context) -> R) -> R {
        self.call(|kind, cx| {
            let Kind::Tcp(connection) = kind else { panic!("the socket has changed its kind") };
            call(connection, cx)
        })
    }

    fn change(&mut self, change: Change) {
        self.with_connection(|connection, cx| connection.change_route(cx, change));
    }

    fn route(&mut self) -> On {
        self.with_connection(|connection, _| match connection.route() {
            Route::Plain(_) => On::Plain,
            Route::Rendezvous(_) => On::Rendezvous,
            Route::Shm(_) => On::Shm,
            Route::Paused(_) => On::Paused,
            Route::DrainingRing(_, reason) => On::DrainingRing(*reason),
            Route::Dialling(_) => On::Dialling,
            Route::Rdma(_) => On::Rdma,
            Route::DrainingLink(_, reason) => On::DrainingLink(*reason),
            Route::Pinned(pinned) => On::Pinned(pinned.reason()),
        })
    }

    fn segment(&self) -> Arc<Segment> {
        self.attachments.segment().unwrap().clone()
    }

    fn path(&self) -> Path {
        self.kind.report(&self.common).path
    }

    fn sent_fast(&self) -> u64 {
        let report = self.kind.report(&self.common);
        report.shm[0] + report.rdma[0]
    }

    fn advance(&mut self) {
        self.call(|kind, cx| kind.advance(cx, INPUT, Purpose::Spin));
    }

    /// Whether a `poll` would report input.
    fn is_readable(&mut self) -> bool {
        self.advance();
        let readiness = self.kind.readiness(&self.common, INPUT);
        let is_kernel_readable = readiness.kernel != KernelRole::Replaced && kernel::events_now(self.fd(), INPUT) != 0;
        readiness.events & INPUT != 0 || is_kernel_readable
    }

    fn in_kernel(&mut self, op: KernelOp, transfer: impl FnOnce(Fd) -> Result<usize>) -> Result<usize> {
        let mut call = self.call(|kind, cx| kind.begin_kernel_call(cx, op));
        let result = transfer(self.fd());
        call.moved = Some(result.unwrap_or(0));
        self.call(|kind, cx| kind.end_kernel_call(cx, &call));
        result
    }

    fn try_send(&mut self, bytes: &[u8]) -> Result<usize> {
        let mut write = Write::new(Payload::Bytes(Source::from_slice(bytes)), MSG_DONTWAIT, None);
        write.call.forbid_spin();
        match self.call(|kind, cx| kind.try_send(cx, &mut write)) {
            Step::Moved => Ok(write.done()),
            Step::UseKernel => {
                self.in_kernel(KernelOp::Send, |fd| kernel::send_now(fd, &mut Source::from_slice(bytes), 0))
            }
            Step::WouldBlock | Step::KernelFull => Err(Errno::AGAIN),
            Step::Failed(error) => Err(error),
            Step::Ended | Step::Spin(_) | Step::Nap(..) => panic!("no answer to a send that may not spin"),
        }
    }

    fn try_receive(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        let mut read = Read::new(Sink::from_slice(&mut bytes), MSG_DONTWAIT);
        let count = match self.call(|kind, cx| kind.try_recv(cx, &mut read)) {
            Step::Moved | Step::Ended => read.done(),
            Step::UseKernel => self.in_kernel(KernelOp::Receive, |fd| kernel::receive_now(fd, read.sink(), 0))?,
            Step::WouldBlock => return Err(Errno::AGAIN),
            Step::Failed(error) => return Err(error),
            Step::Spin(_) | Step::Nap(..) | Step::KernelFull => panic!("no answer to a read that does not block"),
        };
        bytes.truncate(count);
        Ok(bytes)
    }

    /// Tells the socket of the event as the program's call would, and makes the kernel's part of that call.
    fn apply(&mut self, event: Event) {
        let (stream, new_share) = (self.stream.try_clone().unwrap(), || Share::create(1).ok()?.next());
        self.call(|kind, cx| match event {
            Event::Shutdown(how) => {
                kind.shut_down(cx, how).unwrap().into_iter().for_each(|how| stream.shutdown(how).unwrap())
            }
            Event::Disconnect => {
                kind.on(cx, event);
                rustix::net::connect_unspec(&stream).unwrap();
            }
            Event::Fork => kind.prepare_fork(cx, new_share),
            Event::Close { is_last } | Event::Exec { is_last } => {
                if !is_last {
                    kind.prepare_fork(cx, new_share);
                }
                cx.holders.depart();
                kind.on(cx, event);
            }
            _ => kind.on(cx, event),
        });
    }
}

/// Repeats `step` until it gives a value. Loopback TCP and the simulated verbs deliver in the background.
fn eventually<T>(mut step: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = step() {
            return value;
        }
        assert!(start.elapsed() < HANG_LIMIT, "nothing happens");
        std::thread::yield_now();
    }
}

fn send(from: &mut End, to: &mut End, bytes: &[u8]) {
    let sent = eventually(|| {
        to.advance();
        Some(from.try_send(bytes)).filter(|sent| *sent != Err(Errno::AGAIN))
    });
    assert_eq!(sent, Ok(bytes.len()));
}

/// The next result that is not `EAGAIN`. A wait must have announced it.
fn next_input(end: &mut End, peer: &mut End, len: usize) -> Result<Vec<u8>> {
    eventually(|| {
        peer.advance();
        end.is_readable().then(|| end.try_receive(len)).filter(|input| *input != Err(Errno::AGAIN))
    })
}

fn expect(end: &mut End, peer: &mut End, bytes: &[u8]) {
    let mut received = Vec::new();
    while received.len() < bytes.len() {
        let more = next_input(end, peer, bytes.len() - received.len()).unwrap();
        assert!(!more.is_empty(), "the stream ends early");
        received.extend(more);
    }
    assert_eq!(received, bytes);
}

fn transfer(from: &mut End, to: &mut End, bytes: &[u8]) {
    send(from, to, bytes);
    expect(to, from, bytes);
}

fn give_lane(near: &mut End, far: &mut End) {
    let segments = <[Segment; 2]>::from(Segment::pair().unwrap()).map(Arc::new);
    let peers = PeerProcess::pair(&segments).unwrap();
    for (end, (segment, peer)) in [&mut *near, &mut *far].into_iter().zip(segments.into_iter().zip(peers)) {
        end.change(Change::Search(Rendezvous::Offered(LaneOffer::of(peer.clone()))));
        end.change(Change::Met(Meeting { segment, peer: Some(peer), file: None }));
    }
}

fn give_link(near: &mut End, far: &mut End) {
    for (end, link) in [&mut *near, &mut *far].into_iter().zip(QueueLink::simulated_pair()) {
        end.change(Change::Dial(Addresses::of(end.fd()).unwrap()));
        let engage = end.with_connection(|connection, cx| {
            let Route::Dialling(path) = connection.route() else { panic!("not dialling") };
            path.engage_simulated(cx, link).unwrap()
        });
        end.change(engage);
    }
}

/// Keeps the far end from answering a request for a recall, as if it were stopped. Its unread bytes would otherwise move to
/// the kernel at a moment that no test can foresee.
fn silence_service_thread(end: &mut End) {
    end.with_connection(|connection, _| match connection.route() {
        Route::Shm(path) => path.leave_unwatched(),
        Route::Rdma(path) => path.leave_unwatched(),
        _ => {}
    });
}

/// The near end is on `route`, and has `UNREAD` waiting there. The far end is its peer.
fn connect(route: On) -> (End, End) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut near = End::new(TcpStream::connect(listener.local_addr().unwrap()).unwrap(), true);
    let mut far = End::new(listener.accept().unwrap().0, false);
    let addresses = Addresses::of(near.fd()).unwrap();
    let fast_path = match route {
        On::Plain | On::Pinned(_) => None,
        On::Rendezvous => {
            near.change(Change::Search(
                Rendezvous::begin(
                    near.fd(),
                    Ends { near: addresses, far: addresses.reversed(), is_assumed: false },
                    false,
                )
                .unwrap(),
            ));
            None
        }
        On::Dialling => {
            near.change(Change::Dial(addresses));
            None
        }
        On::Shm | On::Paused | On::DrainingRing(_) => {
            give_lane(&mut near, &mut far);
            Some(Path::Shm)
        }
        On::Rdma | On::DrainingLink(_) => {
            give_link(&mut near, &mut far);
            Some(Path::Rdma)
        }
    };
    if let Some(path) = fast_path {
        eventually(|| {
            near.advance();
            far.advance();
            (near.path() == path && far.path() == path).then_some(())
        });
    }
    // Some sends rightly take the kernel: the first on a link, and one that comes long after the last.
    let sent_fast = eventually(|| {
        let before = far.sent_fast();
        send(&mut far, &mut near, UNREAD);
        let sent_fast = far.sent_fast() - before;
        if fast_path.is_some() && sent_fast == 0 {
            expect(&mut near, &mut far, UNREAD);
            return None;
        }
        Some(sent_fast)
    });
    assert_eq!(sent_fast, if fast_path.is_some() { UNREAD.len() as u64 } else { 0 });
    silence_service_thread(&mut far);
    eventually(|| near.is_readable().then_some(()));
    match route {
        On::Paused => {
            // As a child of the far end would, without the recall that comes next.
            Lane::new(far.segment()).pause();
            near.advance();
        }
        On::DrainingRing(reason) | On::DrainingLink(reason) | On::Pinned(reason) => near.apply(Event::Demote(reason)),
        On::Plain | On::Rendezvous | On::Shm | On::Dialling | On::Rdma => {}
    }
    assert_eq!(near.route(), route);
    (near, far)
}

fn check(route: On, event: Event) {
    let (mut near, mut far) = connect(route);
    near.apply(event);
    assert_eq!(near.route(), expected(route, event));
    if let On::DrainingRing(reason) | On::DrainingLink(reason) | On::Pinned(reason) = near.route() {
        assert_eq!(near.path(), Path::Tcp(reason));
    }
    match event {
        Event::Disconnect => {
            assert!(near.try_receive(1).is_err(), "the old peer's bytes are still there");
            assert_eq!(next_input(&mut far, &mut near, 1), Err(Errno::CONNRESET));
        }
        // TCP resets a connection that is closed with bytes unread, wherever we have kept them.
        Event::Close { is_last: true } => {
            drop(near);
            let input = eventually(|| Some(far.try_receive(1)).filter(|input| *input != Err(Errno::AGAIN)));
            assert_eq!(input, Err(Errno::CONNRESET));
        }
        Event::Shutdown(how) => {
            expect(&mut near, &mut far, UNREAD);
            if how == Shutdown::Write {
                transfer(&mut far, &mut near, b"after the shutdown");
            } else {
                assert_eq!(next_input(&mut near, &mut far, 1), Ok(vec![]));
            }
            if how == Shutdown::Read {
                transfer(&mut near, &mut far, b"after the shutdown");
            } else {
                assert_eq!(next_input(&mut far, &mut near, 1), Ok(vec![]));
            }
        }
        _ => {
            transfer(&mut near, &mut far, b"to the peer");
            let sent_fast = far.sent_fast();
            send(&mut far, &mut near, b"from the peer");
            assert!(
                far.sent_fast() == sent_fast || may_input_stay_fast(route, event),
                "input still bypasses the kernel"
            );
            expect(&mut near, &mut far, &[UNREAD, b"from the peer"].concat());
            assert_eq!(near.try_receive(1), Err(Errno::AGAIN));
        }
    }
}

#[test]
fn every_route_answers_every_event() {
    // Side by side, because an end that leaves a link waits a while for its silent peer.
    let failed: Vec<_> = std::thread::scope(|scope| {
        let check_routes = |event| {
            let fails = move |&(route, event): &(On, Event)| std::panic::catch_unwind(|| check(route, event)).is_err();
            scope.spawn(move || ROUTES.into_iter().map(|route| (route, event)).filter(fails).collect::<Vec<_>>())
        };
        EVENTS.map(check_routes).into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(failed, []);
}

#[test]
fn a_draining_route_ends_once_its_bytes_are_read() {
    for route in [On::DrainingRing(OLD_REASON), On::DrainingLink(OLD_REASON)] {
        let (mut near, mut far) = connect(route);
        let received_fast = |end: &End| {
            let report = end.kind.report(&end.common);
            report.shm[1] + report.rdma[1]
        };
        let before = received_fast(&near);
        assert_eq!(near.try_receive(UNREAD.len()).unwrap(), UNREAD);
        eventually(|| {
            far.advance();
            near.advance();
            (near.route() == On::Pinned(OLD_REASON)).then_some(())
        });
        assert_eq!(received_fast(&near) - before, UNREAD.len() as u64);
        transfer(&mut far, &mut near, b"on TCP");
    }
}

#[test]
fn a_query_of_readiness_changes_nothing() {
    for route in ROUTES {
        let (mut near, mut far) = connect(route);
        near.advance();
        let query = |end: &End| {
            let readiness = end.kind.readiness(&end.common, INPUT);
            (readiness.events, readiness.kernel, readiness.edges)
        };
        let before = query(&near);
        // Only `advance` may notice what the peer does.
        far.apply(Event::Demote(NEW_REASON));
        assert_eq!(far.try_send(b"more"), Ok(4));
        assert_eq!((query(&near), query(&near), near.route()), (before, before, route));
    }
}
