//! The process's one event channel: starts connects, admits connect requests, and hands each event to its connection.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use super::address::{source_for, unmapped};
use super::destinations::{Destinations, KNOWN_HOST_LIMIT};
use super::handshake::{HandshakeStep, ManagedConnection, Outcome, addresses};
use super::ids::{new_dialler, new_id, tune};
use super::pool::Pool;
use super::private_data::{decode, encode};
use super::resources::{new_channel, new_endpoint};
use crate::accept_queue::{AcceptQueue, BacklogSlot};
use crate::connection::{ConnectionInfo, RdmaConnection};
use crate::protocol::Hello;
use crate::registry::Registry;
use crate::scheduler::Token;
use crate::transport::Transport;
use crate::verbs::{CmEvent, CompletionChannel, EventChannel, EventKind, Id, Library};
use runtime::lock::Lock;
use runtime::log::{debug, info};
use sys::{Errno, Result, clock};

/// How many connect requests the kernel queues until the service thread reads them. `AcceptQueue` then applies the
/// application's backlog.
const KERNEL_BACKLOG: u16 = 1024;
struct ManagedListener {
    _id: Id,
    address: SocketAddr,
    queue: Arc<AcceptQueue>,
    /// A promotion's request that waits for `create_request_channel`. Dropping it makes the kernel reject it.
    request: Option<PendingRequest>,
}

/// A connect request that has been checked and holds a backlog slot, but has not been answered yet.
struct PendingRequest {
    id: Arc<Id>,
    token: Token,
    info: ConnectionInfo,
    hello: Hello,
    queue: Arc<AcceptQueue>,
    slot: BacklogSlot,
    channel: Option<CompletionChannel>,
}

pub struct Manager {
    registry: Arc<Registry>,
    destinations: &'static Lock<Destinations>,
    channel: Arc<EventChannel>,
    pub pool: Pool,
    listeners: BTreeMap<Token, ManagedListener>,
    /// Requests that now have their completion channel. `handle_event` answers them.
    ready_requests: VecDeque<PendingRequest>,
    connections: BTreeMap<Token, ManagedConnection>,
}

impl Manager {
    pub fn new(
        library: &'static Library,
        registry: &Arc<Registry>,
        destinations: &'static Lock<Destinations>,
    ) -> Result<Self> {
        let channel = EventChannel::new(library).map_err(|error| {
            info!("rdma: not available: cannot open the connection manager: {error}");
            Errno::NODEV
        })?;
        let (listeners, ready_requests, connections) = Default::default();
        let (channel, pool) = (Arc::new(channel), Pool::new(registry.scheduler.clone()));
        Ok(Self { registry: registry.clone(), destinations, channel, pool, listeners, ready_requests, connections })
    }

    pub fn channel(&self) -> BorrowedFd<'_> {
        self.channel.fd()
    }

    pub fn was_opened_by_another_user(&self) -> bool {
        self.channel.was_opened_by_another_user()
    }

    pub fn listen(&mut self, token: Token, address: SocketAddr, queue: Arc<AcceptQueue>) -> Result<()> {
        let options = queue.options();
        let id = new_id(&self.channel, token, &options)?;
        if unmapped(address).is_ipv6() {
            id.set_v6_only(options.v6_only)?;
        }
        id.bind(unmapped(address))?;
        id.listen(KERNEL_BACKLOG)?;
        self.listeners.insert(token, ManagedListener { _id: id, address, queue, request: None });
        Ok(())
    }

    pub fn dial(
        &mut self,
        connection: &Arc<RdmaConnection>,
        source: Option<SocketAddr>,
        remote: SocketAddr,
        limit: Duration,
    ) -> Result<()> {
        let options = connection.info().options.clone();
        let id = Arc::new(match source.filter(|_| options.promotion_tag.is_some()) {
            Some(source) => new_dialler(&self.channel, connection.token, &options, source, remote)?,
            None => new_id(&self.channel, connection.token, &options)?,
        });
        // Only the id of a promotion's dialler is bound to a device by now. Its completion channel can therefore be
        // made here, on the program's thread. See `CompletionChannel` for why that matters.
        let channel = id.has_device().then(|| new_channel(&id)).transpose()?;
        id.resolve_address(source, remote, limit)?;
        self.registry.adopt(connection)?;
        let managed = ManagedConnection {
            step: HandshakeStep::Resolving(channel),
            memory: None,
            id,
            connection: connection.clone(),
            redials: 0,
        };
        self.connections.insert(connection.token, managed);
        Ok(())
    }

    /// After a device's reset its queue pairs have their old numbers again, which the peer may still know. A new queue
    /// pair has another.
    fn redial(&mut self, connection: &Arc<RdmaConnection>, redials: u8) -> Result<()> {
        let remote = unmapped(connection.info().peer);
        debug!("rdma: {remote} knows our queue pair from an earlier connection, so we dial again");
        self.forget(connection.token);
        self.dial(connection, source_for(remote, Some(connection.info().local)), remote, KNOWN_HOST_LIMIT)?;
        self.connections.entry(connection.token).and_modify(|managed| managed.redials = redials);
        Ok(())
    }

    /// The destination, if `token` is a connect of ours that is still under way.
    pub fn dialled(&self, token: Token) -> Option<SocketAddr> {
        let managed = self.connections.get(&token)?;
        matches!(managed.step, HandshakeStep::Resolving(_) | HandshakeStep::Requested(_))
            .then(|| unmapped(managed.connection.info().peer))
    }

    pub fn forget(&mut self, token: Token) {
        self.listeners.remove(&token);
        if let Some(memory) = self.connections.remove(&token).and_then(|managed| managed.memory) {
            self.pool.put(memory, clock::now());
        }
    }

    /// `None` if no event is waiting.
    pub fn handle_event(&mut self) -> Option<Outcome> {
        if let Some(request) = self.ready_requests.pop_front() {
            let id = request.id.clone();
            self.answer(request).unwrap_or_else(|error| reject(&id, error));
            return Some(Outcome::Nothing);
        }
        let CmEvent { token, kind, private_data } = self.channel.next_event()?;
        Some(match (kind, self.connections.get_mut(&token)) {
            (EventKind::Request(id), _) => {
                let id = Arc::new(id);
                self.admit(token, &id, &private_data).unwrap_or_else(|error| reject(&id, error));
                Outcome::Nothing
            }
            (EventKind::DeviceRemoved, managed) => {
                self.listeners.remove(&token);
                self.pool.remove_device(token);
                managed.map_or(Outcome::Nothing, |managed| Outcome::Failed(managed.connection.clone(), Errno::NODEV))
            }
            // The listener would stay on the port that no longer has its address. Its old id must free that first.
            (EventKind::AddressMoved, None) => {
                if let Some((address, queue)) = self.listeners.remove(&token).map(|old| (old.address, old.queue)) {
                    let outcome = self.listen(token, address, queue);
                    outcome.unwrap_or_else(|error| info!("rdma: cannot listen at {address} again: {error}"));
                }
                Outcome::Nothing
            }
            (EventKind::Stale, Some(managed)) if managed.may_redial() => {
                let (connection, redials) = (managed.connection.clone(), managed.redials + 1);
                let outcome = self.redial(&connection, redials);
                outcome.map_or_else(|error| Outcome::Failed(connection, error), |()| Outcome::Nothing)
            }
            (kind, Some(managed)) => {
                managed.advance(kind, &private_data, &mut self.pool, self.destinations).unwrap_or_else(|error| {
                    debug!("rdma: the handshake with {} failed: {error}", managed.connection.info().peer);
                    Outcome::Failed(managed.connection.clone(), error)
                })
            }
            (_, None) => Outcome::Nothing,
        })
    }

    fn admit(&mut self, listener: Token, id: &Arc<Id>, private_data: &[u8]) -> Result<()> {
        let token = self.registry.scheduler.new_token();
        id.set_token(token);
        let ManagedListener { address, queue, request: waiting, .. } =
            self.listeners.get_mut(&listener).ok_or(Errno::CONNREFUSED)?;
        let (local, peer) = addresses(id, *address)?;
        let options = queue.options();
        let hello = decode(private_data, &options, peer)?;
        // A new request replaces the unanswered one. Its sender may have given up, which the kernel does not report.
        *waiting = None;
        let slot = queue.reserve().ok_or(Errno::NOBUFS)?;
        let info = ConnectionInfo { local, peer, options };
        let request = PendingRequest { id: id.clone(), token, info, hello, queue: queue.clone(), slot, channel: None };
        // A direct listener must complete connections even while its program makes no calls, so it answers at once. A
        // promotion waits for a thread of the program's to make the completion channel: made here, the channel could
        // take a descriptor number that the program expects.
        if request.info.options.promotion_tag.is_none() {
            return self.answer(request);
        }
        *waiting = Some(request);
        queue.ask_for_channel();
        Ok(())
    }

    /// Makes the completion channel for the listener's pending request, on the calling thread. The caller must then
    /// wake the service thread, whose `handle_event` answers the request.
    pub fn create_request_channel(&mut self, listener: Token) -> Result<()> {
        if let Some(request) = self.listeners.get_mut(&listener).and_then(|listening| listening.request.take()) {
            self.ready_requests.push_back(PendingRequest { channel: Some(new_channel(&request.id)?), ..request });
        }
        Ok(())
    }

    fn answer(&mut self, request: PendingRequest) -> Result<()> {
        let PendingRequest { id, token, info, hello, queue, slot, channel } = request;
        tune(&id, &info.options)?;
        let (endpoint, memory) = new_endpoint(&id, channel, &info.options, &mut self.pool)?;
        let reply = encode(&endpoint, &info.options);
        let connection = RdmaConnection::new(&self.registry.scheduler, token, info, clock::now() + KNOWN_HOST_LIMIT);
        let transport = Transport::new(endpoint.accepting(), hello, id.peer_answers_reads());
        let step = HandshakeStep::Accepted(Box::new(transport), queue, slot);
        self.connections.insert(
            token,
            ManagedConnection {
                step,
                memory: Some(memory),
                id: id.clone(),
                connection: connection.clone(),
                redials: 0,
            },
        );
        self.registry.adopt(&connection).inspect_err(|_| self.forget(token))?;
        id.accept(&reply).inspect_err(|_| connection.close(true))
    }
}

fn reject(id: &Id, error: Errno) {
    debug!("rdma: rejected a connect request: {error}");
    id.reject();
}
