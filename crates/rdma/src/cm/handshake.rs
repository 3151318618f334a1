//! Takes one connection through the connection manager's events.

use std::net::SocketAddr;
use std::sync::Arc;

use super::address::{in_family_of, unmapped};
use super::destinations::{Destinations, KNOWN_HOST_LIMIT};
use super::pool::{Pool, Taken};
use super::private_data::{decode, encode};
use super::request::Request;
use super::resources::new_endpoint;
use crate::accept_queue::{AcceptQueue, Place};
use crate::connection::Connection;
use crate::transport::Transport;
use crate::verbs::{EventKind, Id, SpareChannel};
use runtime::lock::Lock;
use sys::{Errno, Result, clock};

/// What an event means for a connection.
pub enum Outcome {
    Nothing,
    Established {
        connection: Arc<Connection>,
        transport: Box<Transport>,
        addresses: (SocketAddr, SocketAddr),
        listener: Option<(Arc<AcceptQueue>, Place)>,
        /// The peer's disconnect overtook the end of the handshake.
        lost: bool,
    },
    Failed(Arc<Connection>, Errno),
    Lost(Arc<Connection>),
    DeviceRemoved(Option<Arc<Connection>>),
}

/// One connection as the manager knows it, from the start of its handshake until it is released.
pub struct Link {
    pub step: Step,
    pub memory: Option<Taken>,
    pub id: Arc<Id>,
    pub connection: Arc<Connection>,
}

pub enum Step {
    Resolving(Option<SpareChannel>),
    Requested(Request),
    Accepted(Box<Transport>, Arc<AcceptQueue>, Place),
    Done,
}

impl Link {
    pub fn advance(
        &mut self,
        event: EventKind,
        private_data: &[u8],
        pool: &mut Pool,
        destinations: &Lock<Destinations>,
    ) -> Result<Outcome> {
        match (event, &mut self.step) {
            (EventKind::AddressResolved, Step::Resolving(_)) => {
                if self.id.addresses().is_some_and(|(local, remote)| local.ip() == remote.ip()) {
                    self.connection.extend_connect(clock::now() + KNOWN_HOST_LIMIT);
                }
                match self.connection.facts().options.route {
                    Some(path) => self.id.set_route(path)?,
                    None => self.id.resolve_route(KNOWN_HOST_LIMIT)?,
                }
            }
            (EventKind::RouteResolved, Step::Resolving(channel)) => {
                let options = &self.connection.facts().options;
                let (endpoint, memory) = new_endpoint(&self.id, channel.take(), options, pool)?;
                self.memory = Some(memory);
                let hello = encode(&endpoint, options);
                self.step = Step::Requested(Request::send(&self.id, endpoint, hello, &self.connection)?);
            }
            (EventKind::Established, _) => return self.establish(private_data, destinations, false),
            (EventKind::Disconnected, Step::Accepted(..)) => return self.establish(private_data, destinations, true),
            (EventKind::Disconnected | EventKind::Rejected | EventKind::Unreachable(_), Step::Done) => {
                return Ok(Outcome::Lost(self.connection.clone()));
            }
            (EventKind::Disconnected, _) => return Err(Errno::CONNRESET),
            (EventKind::Rejected, _) => return Err(Errno::CONNREFUSED),
            (EventKind::Unreachable(error), _) => return Err(error),
            _ => {}
        }
        Ok(Outcome::Nothing)
    }

    fn establish(&mut self, private_data: &[u8], destinations: &Lock<Destinations>, lost: bool) -> Result<Outcome> {
        let connection = self.connection.clone();
        let addresses = addresses(&self.id, connection.facts().peer)?;
        self.id.route().map(|path| connection.route.set(Box::new(path)));
        let (transport, listener) = match std::mem::replace(&mut self.step, Step::Done) {
            Step::Requested(request) => {
                destinations.lock().record_success(unmapped(addresses.1));
                let hello = decode(private_data, &connection.facts().options, addresses.1)?;
                (Box::new(Transport::new(request.answered()?, hello, self.id.peer_answers_reads)), None)
            }
            Step::Accepted(transport, queue, place) => (transport, Some((queue, place))),
            Step::Resolving(_) => return Err(Errno::PROTO),
            Step::Done => return Ok(Outcome::Nothing),
        };
        Ok(Outcome::Established { connection, transport, addresses, listener, lost })
    }
}

/// The local and the remote address, in the family of `model`.
pub fn addresses(id: &Id, model: SocketAddr) -> Result<(SocketAddr, SocketAddr)> {
    let (local, remote) = id.addresses().ok_or(Errno::AFNOSUPPORT)?;
    Ok((in_family_of(model, local), in_family_of(model, remote)))
}
