//! The process's one event channel, and the handshakes that run on it.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use super::address::{in_family_of, unmapped};
use super::destinations::KNOWN_HOST_LIMIT;
use super::pool::{Pool, Taken};
use super::request::Request;
use crate::Options;
use crate::connection::{Connection, Facts};
use crate::listener::{AcceptQueue, Place};
use crate::protocol::{HELLO_SIZE, Hello, Mode};
use crate::service::{Service, Token};
use crate::transport::{Endpoint, Transport};
use crate::verbs::{Event, EventChannel, EventKind, Id, Library, QueuePair, SpareChannel};
use runtime::log::{debug, info};
use sys::{Errno, Result, clock, kernel};

/// Requests that the kernel holds until we look. The listener's own backlog is applied after that.
const KERNEL_BACKLOG: u16 = 1024;
/// The kernel draws ports at random, and every second one suits.
const MOST_PORT_DRAWS: usize = 32;

/// It has the parity of the ports that `connect` gets on this host.
fn first_ephemeral_port() -> Option<u16> {
    let range = kernel::read_file("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    str::from_utf8(&range).ok()?.split_whitespace().next()?.parse().ok()
}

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

struct Listening {
    _id: Id,
    address: SocketAddr,
    queue: Arc<AcceptQueue>,
    /// Waits for its channel. The kernel rejects it if it is dropped.
    caller: Option<Caller>,
}

/// A connect request that has been checked and has its place in the backlog.
struct Caller {
    id: Arc<Id>,
    token: Token,
    facts: Facts,
    hello: Hello,
    queue: Arc<AcceptQueue>,
    place: Place,
    channel: Option<SpareChannel>,
}

struct Link {
    step: Step,
    memory: Option<Taken>,
    id: Arc<Id>,
    connection: Arc<Connection>,
}

enum Step {
    Resolving(Option<SpareChannel>),
    Requested(Request),
    Accepted(Box<Transport>, Arc<AcceptQueue>, Place),
    Done,
}

pub struct Manager {
    library: &'static Library,
    channel: Arc<EventChannel>,
    pub pool: Pool,
    listeners: BTreeMap<Token, Listening>,
    /// Callers that have got their channel.
    equipped: VecDeque<Caller>,
    links: BTreeMap<Token, Link>,
}

impl Manager {
    pub fn new(library: &'static Library) -> Result<Self> {
        // Opening the devices here keeps the service thread from taking low descriptor numbers for them.
        if library.refresh_devices().unwrap_or(0) == 0 {
            // No event tells of a removal that began while there was no manager.
            library.let_go_of_vanished_devices();
            info!("rdma: not available: no device can be opened");
            return Err(Errno::NODEV);
        }
        let channel = EventChannel::new(library).map_err(|error| {
            info!("rdma: not available: cannot open the connection manager: {error}");
            Errno::NODEV
        })?;
        let (listeners, equipped, links) = Default::default();
        Ok(Self { library, channel: Arc::new(channel), pool: Pool::default(), listeners, equipped, links })
    }

    pub fn channel(&self) -> BorrowedFd<'_> {
        self.channel.fd()
    }

    fn new_id(&self, token: Token, options: &Options) -> Result<Id> {
        let mut id = Id::new(&self.channel, token)?;
        id.is_native = options.native.is_some();
        if options.reuse_address {
            id.allow_address_reuse()?;
        }
        options.traffic_class.map_or(Ok(()), |class| id.set_traffic_class(class))?;
        Ok(id)
    }

    /// The end that made a TCP connection listens for its link on the same port number, which a dialler on that
    /// host must not hold. Linux gives `connect` ports of one parity, so diallers take the other.
    fn new_dialler(&self, token: Token, options: &Options, source: SocketAddr, remote: SocketAddr) -> Result<Id> {
        let spared = first_ephemeral_port().unwrap_or(remote.port()) % 2;
        let draw = || self.new_id(token, options).and_then(|id| id.bind(source).map(|()| id));
        for _ in 1..MOST_PORT_DRAWS {
            let id = draw()?;
            if id.local_address().is_some_and(|local| local.port() % 2 != spared) {
                return Ok(id);
            }
        }
        draw()
    }

    pub fn listen(&mut self, token: Token, address: SocketAddr, queue: Arc<AcceptQueue>) -> Result<()> {
        let options = queue.options();
        let id = self.new_id(token, &options)?;
        if unmapped(address).is_ipv6() {
            id.set_v6_only(options.v6_only)?;
        }
        id.bind(unmapped(address))?;
        id.listen(KERNEL_BACKLOG)?;
        self.listeners.insert(token, Listening { _id: id, address, queue, caller: None });
        Ok(())
    }

    pub fn dial(
        &mut self,
        connection: &Arc<Connection>,
        source: Option<SocketAddr>,
        remote: SocketAddr,
        limit: Duration,
    ) -> Result<()> {
        let options = connection.facts().options.clone();
        let id = Arc::new(match source.filter(|_| options.tie.is_some()) {
            Some(source) => self.new_dialler(connection.token, &options, source, remote)?,
            None => self.new_id(connection.token, &options)?,
        });
        // Only a dialler is on its device by now.
        let channel = id.has_device().then(|| new_channel(&id)).transpose()?;
        id.resolve_address(source, remote, limit)?;
        connection.service.adopt(connection)?;
        let link = Link { step: Step::Resolving(channel), memory: None, id, connection: connection.clone() };
        self.links.insert(connection.token, link);
        Ok(())
    }

    /// The destination, if `token` is a connect of ours that is still under way.
    pub fn dialled(&self, token: Token) -> Option<SocketAddr> {
        let link = self.links.get(&token)?;
        matches!(link.step, Step::Resolving(_) | Step::Requested(_)).then(|| unmapped(link.connection.facts().peer))
    }

    pub fn forget(&mut self, token: Token) {
        self.listeners.remove(&token);
        if let Some(memory) = self.links.remove(&token).and_then(|link| link.memory) {
            self.pool.put(memory, clock::now());
        }
    }

    /// Call it when an id on a removed device has been forgotten.
    pub fn release_removed_devices(&self) {
        if self.library.refresh_devices() == Err(Errno::NODEV) && self.pool.holds_no_device() {
            self.library.let_go_of_all_devices();
        }
    }

    /// `None` if no event is waiting.
    pub fn handle_event(&mut self, service: &Arc<Service>) -> Option<Outcome> {
        if let Some(caller) = self.equipped.pop_front() {
            let id = caller.id.clone();
            self.answer(service, caller).unwrap_or_else(|error| reject(&id, error));
            return Some(Outcome::Nothing);
        }
        let Event { token, kind, private_data } = self.channel.next_event()?;
        Some(match (kind, self.links.get_mut(&token)) {
            (EventKind::Request(id), _) => {
                let id = Arc::new(id);
                self.admit(service, token, &id, &private_data).unwrap_or_else(|error| reject(&id, error));
                Outcome::Nothing
            }
            (EventKind::DeviceRemoved, link) => {
                self.listeners.remove(&token);
                self.pool.remove_device(token);
                Outcome::DeviceRemoved(link.map(|link| link.connection.clone()))
            }
            (kind, Some(link)) => link.advance(kind, &private_data, &mut self.pool).unwrap_or_else(|error| {
                debug!("rdma: the handshake with {} failed: {error}", link.connection.facts().peer);
                Outcome::Failed(link.connection.clone(), error)
            }),
            (_, None) => Outcome::Nothing,
        })
    }

    fn admit(&mut self, service: &Arc<Service>, listener: Token, id: &Arc<Id>, private_data: &[u8]) -> Result<()> {
        let token = service.new_token();
        id.set_token(token);
        let Listening { address, queue, caller: waiting, .. } =
            self.listeners.get_mut(&listener).ok_or(Errno::CONNREFUSED)?;
        let (local, peer) = addresses(id, *address)?;
        let options = queue.options();
        let hello = decode(private_data, &options, peer)?;
        // The kernel does not tell when a caller that we have not answered gives up.
        *waiting = None;
        let place = queue.reserve().ok_or(Errno::NOBUFS)?;
        let facts = Facts { local, peer, options };
        let caller = Caller { id: id.clone(), token, facts, hello, queue: queue.clone(), place, channel: None };
        // A direct listener completes connections whatever its program does. A promotion needs calls anyway.
        if caller.facts.options.tie.is_none() {
            return self.answer(service, caller);
        }
        *waiting = Some(caller);
        queue.ask_for_channel();
        Ok(())
    }

    /// Makes the channel that the listener's caller waits for. The service thread must then look for events.
    pub fn equip_caller(&mut self, listener: Token) -> Result<()> {
        if let Some(caller) = self.listeners.get_mut(&listener).and_then(|listening| listening.caller.take()) {
            self.equipped.push_back(Caller { channel: Some(new_channel(&caller.id)?), ..caller });
        }
        Ok(())
    }

    fn answer(&mut self, service: &Arc<Service>, caller: Caller) -> Result<()> {
        let Caller { id, token, facts, hello, queue, place, channel } = caller;
        let (endpoint, memory) = new_endpoint(&id, channel, &facts.options, service, &mut self.pool)?;
        let reply = encode(&endpoint, &facts.options);
        let connection = Connection::new(service, token, facts, clock::now() + KNOWN_HOST_LIMIT);
        let transport = Transport::new(endpoint.accepting(), hello, id.peer_answers_reads);
        let step = Step::Accepted(Box::new(transport), queue, place);
        self.links.insert(token, Link { step, memory: Some(memory), id: id.clone(), connection: connection.clone() });
        service.adopt(&connection).inspect_err(|_| self.forget(token))?;
        id.accept(&reply).inspect_err(|_| connection.close(true))
    }
}

fn reject(id: &Id, error: Errno) {
    debug!("rdma: rejected a connect request: {error}");
    id.reject();
}

fn new_channel(id: &Arc<Id>) -> Result<SpareChannel> {
    SpareChannel::new(id).inspect_err(|error| info!("rdma: cannot make a completion channel: {error}"))
}

/// Whatever the device's error, it means a lack of resources here and says nothing about the peer.
fn new_endpoint(
    id: &Arc<Id>,
    channel: Option<SpareChannel>,
    options: &Options,
    service: &Service,
    pool: &mut Pool,
) -> Result<(Endpoint, Taken)> {
    let (mode, mut taken) = (if id.is_iwarp() { Mode::Send } else { Mode::Immediate }, None);
    let endpoint = pool.max_queue(id, service).and_then(|max_queue| {
        Endpoint::new(options.sizes(max_queue), mode, |extent, capacity| {
            let block = &taken.insert(pool.take(id, extent)?).block;
            Ok((block.memory.clone(), QueuePair::new(id, block, capacity, channel)?))
        })
    });
    match endpoint {
        Ok(endpoint) => Ok((endpoint, taken.ok_or(Errno::NOMEM)?)),
        Err(error) => {
            info!("rdma: cannot set up a queue pair (is `ulimit -l` too low?): {error}");
            taken.into_iter().for_each(|memory| pool.put(memory, clock::now()));
            Err(Errno::NOMEM)
        }
    }
}

impl Link {
    fn advance(&mut self, event: EventKind, private_data: &[u8], pool: &mut Pool) -> Result<Outcome> {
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
                let (endpoint, memory) =
                    new_endpoint(&self.id, channel.take(), options, &self.connection.service, pool)?;
                self.memory = Some(memory);
                let hello = encode(&endpoint, options);
                self.step = Step::Requested(Request::send(&self.id, endpoint, hello, &self.connection)?);
            }
            (EventKind::Established, _) => return self.establish(private_data, false),
            (EventKind::Disconnected, Step::Accepted(..)) => return self.establish(private_data, true),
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

    fn establish(&mut self, private_data: &[u8], lost: bool) -> Result<Outcome> {
        let connection = self.connection.clone();
        let addresses = addresses(&self.id, connection.facts().peer)?;
        self.id.route().map(|path| connection.route.set(Box::new(path)));
        let (transport, listener) = match std::mem::replace(&mut self.step, Step::Done) {
            Step::Requested(request) => {
                connection.service.host.destinations.lock().record_success(unmapped(addresses.1));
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

fn encode(endpoint: &Endpoint, options: &Options) -> Vec<u8> {
    let hello = endpoint.hello().encode();
    options.tie.map_or_else(|| hello.to_vec(), |tie| tie.wrap(&hello))
}

fn decode(private_data: &[u8], options: &Options, sender: SocketAddr) -> Result<Hello> {
    let opened = options.tie.map(|tie| tie.open(private_data, HELLO_SIZE, sender.ip()).ok_or(Errno::CONNREFUSED));
    Hello::decode(opened.transpose()?.as_deref().unwrap_or(private_data)).map_err(|violation| {
        debug!("rdma: the peer is no rsocket: {violation:?}");
        Errno::NOTSUP
    })
}

/// The local and the remote address, in the family of `model`.
fn addresses(id: &Id, model: SocketAddr) -> Result<(SocketAddr, SocketAddr)> {
    let (local, remote) = id.addresses().ok_or(Errno::AFNOSUPPORT)?;
    Ok((in_family_of(model, local), in_family_of(model, remote)))
}
