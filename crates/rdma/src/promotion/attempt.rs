//! Makes a link to the far end of a TCP connection, through the connection manager.

use super::budget::{Permit, RECEIVE_RING, SEND_RING};
use super::wire::Note;
use super::{Health, Link, Role};
use crate::host::Host;
use crate::protocol::PromotionTag;
use crate::transport::Window;
use crate::{Listener, Observer, Options, Status, Stream};
use runtime::lock::Lock;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use sys::buffer::{Sink, Source};
use sys::tcp::Addresses;
use sys::{Errno, Result, clock};

/// Observes the listener, and takes the `Permit` only when a connect request arrives. A listener that nobody dials then
/// uses none of the memlock budget.
#[derive(Default)]
struct PermitOnRequest(Lock<Option<Permit>>);

impl Observer for PermitOnRequest {
    fn changed(&self) {}

    fn accepts_requests(&self) -> bool {
        let mut permit = self.0.lock();
        *permit = permit.take().or_else(Permit::take);
        permit.is_some()
    }
}

enum Stage {
    Listening(Listener, Arc<PermitOnRequest>),
    Dialling(QueueLink),
}

/// Why no attempt at a link may begin now.
pub enum Denial {
    Memlock,
    Quota,
    /// A listener on the peer's host has failed a challenge.
    Barred,
}

/// What the TCP connection asks of its link.
pub struct LinkWish {
    pub traffic_class: Option<u8>,
    /// The socket's. A small one bounds the bytes in flight on the link too.
    pub receive_buffer: u32,
    pub has_had_link: bool,
}

/// A peer that has had a link is silent only while its device is away, and the kernel repeats a request only after seconds.
/// Dialling anew finds the device sooner once it is back.
const REDIAL_LIMIT: Duration = Duration::from_secs(2);

pub struct LinkAttempt(Stage);

impl LinkAttempt {
    /// Checks the memlock budget and the dial quota, and must come before `begin`. It loads no library and starts no
    /// thread, so a refusal is cheap.
    pub fn permit(role: Role, addresses: Addresses) -> std::result::Result<Permit, Denial> {
        let (permit, host) = (Permit::take().ok_or(Denial::Memlock)?, addresses.peer.ip().to_canonical());
        let (mut quotas, now) = (Host::current().quotas.lock(), clock::now());
        match role == Role::Listener || quotas.take(host, now) {
            true => Ok(permit),
            false if quotas.is_barred(host, now) => Err(Denial::Barred),
            false => Err(Denial::Quota),
        }
    }

    /// Stops this process's dials to the peer's host for a while.
    pub fn bar_peer(addresses: Addresses) {
        Host::current().quotas.lock().bar(addresses.peer.ip().to_canonical(), clock::now());
    }

    pub fn begin(role: Role, Addresses { local, peer }: Addresses, wish: LinkWish, permit: Permit) -> Result<Self> {
        let LinkWish { traffic_class, receive_buffer, has_had_link } = wish;
        let server_port = if role == Role::Dialler { local.port() } else { peer.port() };
        let promotion_tag = Some(PromotionTag { peer: peer.ip().to_canonical(), server_port });
        let options = Options {
            send_buffer: Some(SEND_RING),
            receive_buffer: Some(receive_buffer.clamp(*RECEIVE_RING.start(), *RECEIVE_RING.end())),
            traffic_class,
            promotion_tag,
            connect_limit: has_had_link.then_some(REDIAL_LIMIT),
            ..Options::default()
        };
        if role == Role::Listener {
            let observer = Arc::new(PermitOnRequest::default());
            return Listener::bind(local, 0, &options, observer.clone())
                .map(|listener| Self(Stage::Listening(listener, observer)));
        }
        let mut source: SocketAddr = local;
        source.set_port(0);
        let stream = Stream::connect(Some(source), peer, &options)?;
        Ok(Self(Stage::Dialling(QueueLink { stream, _permit: permit })))
    }

    /// Advances the attempt, and must run on one of the program's threads. Returns whether `link` will now succeed.
    /// After an error the attempt is over.
    pub fn advance(&self) -> Result<bool> {
        match &self.0 {
            Stage::Listening(listener, _) if listener.has_stopped_listening() => Err(Errno::NODEV),
            Stage::Listening(listener, _) => listener.create_request_channel().map(|()| listener.pending() != 0),
            Stage::Dialling(link) => match link.stream.status() {
                Status::Failed(error) => Err(error),
                status => Ok(status == Status::Connected),
            },
        }
    }

    /// Whether a dialler's request has been admitted, so that the peer is waiting for us to call `advance` and `link`.
    pub fn is_awaited(&self) -> bool {
        matches!(&self.0, Stage::Listening(listener, _) if listener.expects_connection())
    }

    /// The link, and the dialler's port on it.
    pub fn link(self) -> Option<(QueueLink, u16)> {
        match self.0 {
            Stage::Listening(listener, observer) => {
                let permit = observer.0.lock().take()?;
                let link = QueueLink { stream: listener.accept()?, _permit: permit };
                let port = link.stream.peer_address().port();
                Some((link, port))
            }
            Stage::Dialling(link) => {
                Host::current().quotas.lock().lift(link.stream.peer_address().ip().to_canonical());
                let port = link.stream.local_address().port();
                Some((link, port))
            }
        }
    }
}

/// A link on a real queue pair.
pub struct QueueLink {
    pub stream: Stream,
    _permit: Permit,
}

impl QueueLink {
    /// Both ends of a link on simulated verbs.
    #[cfg(feature = "sim")]
    pub fn simulated_pair() -> [Self; 2] {
        let promotion_tag = Some(PromotionTag { peer: std::net::Ipv4Addr::LOCALHOST.into(), server_port: 1 });
        let (send_buffer, receive_buffer) = (Some(SEND_RING), Some(*RECEIVE_RING.end()));
        let options = Options { send_buffer, receive_buffer, promotion_tag, ..Options::default() };
        let streams: [Stream; 2] = crate::sim::pair(&options).into();
        streams.map(|stream| Self { stream, _permit: Permit::simulated() })
    }

    /// See `Transport::adjust_window`.
    pub fn adjust_window(&self, wanted: u8) -> Window {
        self.stream.adjust_window(wanted, &|bytes| Permit::for_ring(bytes).map(|permit| Box::new(permit) as _))
    }

    /// Frees the queue pair and its descriptor now, and not in the background.
    pub fn release(self) {
        self.stream.release();
    }
}

impl Drop for QueueLink {
    fn drop(&mut self) {
        self.stream.sever();
    }
}

impl Link for QueueLink {
    fn health(&mut self) -> Health {
        self.stream.health()
    }

    fn send(&mut self, source: &mut Source) -> usize {
        self.stream.offer(source)
    }

    fn receive(&mut self, sink: &mut Sink, peek: bool) -> usize {
        self.stream.receive(sink, peek).unwrap_or(0)
    }

    fn send_note(&mut self, note: Note) {
        // After `Keep` the link has the only copy, so the note's delivery must show that of the bytes.
        self.stream.send_note(note.encode(), matches!(note, Note::Keep(1..)));
    }

    fn take_note(&mut self) -> Option<u64> {
        self.stream.take_note()
    }

    fn copy_last_sent(&mut self, length: usize) -> Vec<u8> {
        self.stream.copy_last_sent(length)
    }

    fn sever(&mut self) {
        self.stream.sever();
    }
}
