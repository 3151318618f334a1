//! Takes one connection through the connection manager's events.

use std::net::SocketAddr;
use std::sync::Arc;

use super::address::{in_family_of, unmapped};
use super::destinations::{Destinations, KNOWN_HOST_LIMIT};
use super::pool::{BlockInUse, Pool};
use super::private_data::{decode, encode};
use super::request::ConnectRequest;
use super::resources::new_endpoint;
use crate::accept_queue::{AcceptQueue, BacklogSlot};
use crate::connection::RdmaConnection;
use crate::transport::Transport;
use crate::verbs::{CompletionChannel, EventKind, Id};
use runtime::lock::Lock;
use sys::{Errno, Result, clock};

/// Each stale rejection ends one old connection at the peer.
const MOST_REDIALS: u8 = 8;

/// What an event means for a connection.
pub enum Outcome {
    Nothing,
    Established {
        connection: Arc<RdmaConnection>,
        transport: Box<Transport>,
        addresses: (SocketAddr, SocketAddr),
        listener: Option<(Arc<AcceptQueue>, BacklogSlot)>,
        /// The peer's disconnect event arrived before the "established" event, so the connection has already ended.
        lost: bool,
    },
    Failed(Arc<RdmaConnection>, Errno),
    Lost(Arc<RdmaConnection>),
}

/// One connection as the manager knows it, from the start of its handshake until it is released.
pub struct ManagedConnection {
    pub step: HandshakeStep,
    pub memory: Option<BlockInUse>,
    pub id: Arc<Id>,
    pub connection: Arc<RdmaConnection>,
    /// How often the peer has rejected this connect as stale.
    pub redials: u8,
}

pub enum HandshakeStep {
    Resolving(Option<CompletionChannel>),
    Requested(ConnectRequest),
    Accepted(Box<Transport>, Arc<AcceptQueue>, BacklogSlot),
    Done,
}

impl ManagedConnection {
    /// A promotion dials again by itself, from a thread of the program's.
    pub fn may_redial(&self) -> bool {
        matches!(self.step, HandshakeStep::Requested(_)) && !self.connection.is_link() && self.redials < MOST_REDIALS
    }

    pub fn advance(
        &mut self,
        event: EventKind,
        private_data: &[u8],
        pool: &mut Pool,
        destinations: &Lock<Destinations>,
    ) -> Result<Outcome> {
        match (event, &mut self.step) {
            (EventKind::AddressResolved, HandshakeStep::Resolving(_)) => {
                if self.id.addresses().is_some_and(|(local, remote)| local.ip() == remote.ip()) {
                    self.connection.extend_connect(clock::now() + KNOWN_HOST_LIMIT);
                }
                match self.connection.info().options.route {
                    Some(path) => self.id.set_route(path)?,
                    None => self.id.resolve_route(KNOWN_HOST_LIMIT)?,
                }
            }
            (EventKind::RouteResolved, HandshakeStep::Resolving(channel)) => {
                let options = &self.connection.info().options;
                let (endpoint, memory) = new_endpoint(&self.id, channel.take(), options, pool)?;
                self.memory = Some(memory);
                let hello = encode(&endpoint, options);
                self.step =
                    HandshakeStep::Requested(ConnectRequest::send(&self.id, endpoint, hello, &self.connection)?);
            }
            (EventKind::Established, _) => return self.establish(private_data, destinations, false),
            (EventKind::Disconnected, HandshakeStep::Accepted(..)) => {
                return self.establish(private_data, destinations, true);
            }
            (
                EventKind::Disconnected | EventKind::Rejected | EventKind::Stale | EventKind::Unreachable(_),
                HandshakeStep::Done,
            ) => {
                return Ok(Outcome::Lost(self.connection.clone()));
            }
            // A new link takes the new port. A direct rsocket has nothing better to do than to go on, which works where the
            // device spans the whole bond.
            (EventKind::AddressMoved, step) if self.connection.is_link() => {
                let is_done = matches!(step, HandshakeStep::Done);
                return if is_done { Ok(Outcome::Lost(self.connection.clone())) } else { Err(Errno::CONNABORTED) };
            }
            (EventKind::Disconnected, _) => return Err(Errno::CONNRESET),
            (EventKind::Rejected | EventKind::Stale, _) => return Err(Errno::CONNREFUSED),
            (EventKind::Unreachable(error), _) => return Err(error),
            _ => {}
        }
        Ok(Outcome::Nothing)
    }

    fn establish(&mut self, private_data: &[u8], destinations: &Lock<Destinations>, lost: bool) -> Result<Outcome> {
        let connection = self.connection.clone();
        let addresses = addresses(&self.id, connection.info().peer)?;
        self.id.route().map(|path| connection.route.set(Box::new(path)));
        let (transport, listener) = match std::mem::replace(&mut self.step, HandshakeStep::Done) {
            HandshakeStep::Requested(request) => {
                destinations.lock().record_success(unmapped(addresses.1));
                let hello = decode(private_data, &connection.info().options, addresses.1)?;
                (Box::new(Transport::new(request.answered()?, hello, self.id.peer_answers_reads())), None)
            }
            HandshakeStep::Accepted(transport, queue, slot) => (transport, Some((queue, slot))),
            HandshakeStep::Resolving(_) => return Err(Errno::PROTO),
            HandshakeStep::Done => return Ok(Outcome::Nothing),
        };
        Ok(Outcome::Established { connection, transport, addresses, listener, lost })
    }
}

/// The local and the remote address, in the family of `model`.
pub fn addresses(id: &Id, model: SocketAddr) -> Result<(SocketAddr, SocketAddr)> {
    let (local, remote) = id.addresses().ok_or(Errno::AFNOSUPPORT)?;
    Ok((in_family_of(model, local), in_family_of(model, remote)))
}
