//! The connection manager: an event channel and the ids on it.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::SocketAddrAny;
use zerocopy::{FromBytes, IntoBytes};

use super::declarations::*;
use super::device::{self, OpenDevice};
use super::native::REQUEST_PREFIX;
use super::transitions::{AckTimeout, ManagedQueuePair, RETRIES, Tuning};
use super::ucma::{AddressBytes, CommandFile, ConnectParameters, IdHandle, RawEvent};
use super::{Library, NativeAddress, PathRecord};
use runtime::lock::Lock;
use sys::{AF_IB, Errno, Result, errno};

/// The low bits of a traffic class. The device sets them itself, if it uses congestion notification.
const ECN_BITS: u8 = 3;
/// A reason for a rejection, as InfiniBand's and RoCE's connection manager numbers it.
const STALE_CONNECTION: i32 = 10;

pub struct EventChannel {
    library: &'static Library,
    file: CommandFile,
    ids: Lock<IdTable>,
}

#[derive(Default)]
struct IdTable {
    /// By the key that the id's events carry.
    states: BTreeMap<u64, IdState>,
    last_key: u64,
}

/// The part of an id that events change or need.
#[derive(Default)]
struct IdState {
    token: usize,
    /// The local and the remote one.
    addresses: [Option<SocketAddr>; 2],
    is_native: bool,
    port_number: u8,
    peer_answers_reads: bool,
    tuning: Tuning,
    queue_pair: Option<ManagedQueuePair>,
    device: Option<Arc<OpenDevice>>,
}

pub struct CmEvent {
    /// The token of the id; for a request, that of the listener.
    pub token: usize,
    pub kind: EventKind,
    pub private_data: Vec<u8>,
}

pub enum EventKind {
    AddressResolved,
    RouteResolved,
    Request(Id),
    Established,
    Rejected,
    /// Rejected, because the peer still had a connection with our queue pair's number. It drops that one now.
    Stale,
    Unreachable(Errno),
    Disconnected,
    DeviceRemoved,
    /// The id's address has moved to another port, as when a bond fails over. The id stays on the old one.
    AddressMoved,
    Other,
}

fn is_native(bytes: &AddressBytes) -> bool {
    c_int::from(u16::from_ne_bytes([bytes[0], bytes[1]])) == AF_IB
}

fn decode_address(bytes: &AddressBytes) -> Option<SocketAddr> {
    if is_native(bytes) {
        return NativeAddress::read_from_prefix(bytes).ok()?.0.to_socket_address();
    }
    // SAFETY: the bytes are initialised, and have room for either family.
    unsafe { SocketAddrAny::read(bytes.as_ptr().cast(), size_of::<libc::sockaddr_in6>() as u32) }.try_into().ok()
}

impl IdTable {
    fn insert(&mut self, state: IdState) -> u64 {
        self.last_key += 1;
        self.states.insert(self.last_key, state);
        self.last_key
    }
}

impl EventChannel {
    /// Fails with `ENODEV` unless libibverbs has a driver for some device. It opens none.
    pub fn new(library: &'static Library) -> Result<Self> {
        device::find_any(library)?;
        Ok(Self { library, file: CommandFile::open()?, ids: Lock::default() })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// The kernel then refuses every command.
    pub fn was_opened_by_another_user(&self) -> bool {
        !device::takes_commands(&self.file)
    }

    /// Asks the kernel for the id's addresses, and opens its device if it has one.
    fn learn_binding(&self, handle: IdHandle, state: &mut IdState) -> Result<()> {
        let binding = self.file.binding(handle)?;
        (state.addresses, state.port_number) =
            ([&binding.local, &binding.remote].map(decode_address), binding.port_number);
        state.is_native = is_native(&binding.local);
        if state.device.is_none() && binding.device_guid != 0 {
            state.device = Some(OpenDevice::get(self.library, (binding.device_guid, binding.device_index))?);
        }
        Ok(())
    }

    pub fn next_event(self: &Arc<Self>) -> Option<CmEvent> {
        let mut ids = self.ids.lock();
        let event = self.file.next_event().ok()?;
        let mut private_data = event.parameters.private_data();
        let token = ids.states.get(&event.key).map_or(0, |state| state.token);
        let kind = match ids.states.get_mut(&event.key) {
            _ if event.kind == RDMA_CM_EVENT_CONNECT_REQUEST => self.take_request(&event, &mut ids),
            Some(state) => self.follow(&event, state).unwrap_or_else(EventKind::Unreachable),
            None => EventKind::Other,
        };
        if matches!(&kind, EventKind::Request(id) if id.is_native) {
            private_data = private_data.get(REQUEST_PREFIX..).unwrap_or_default();
        }
        Some(CmEvent { token, kind, private_data: private_data.to_vec() })
    }

    fn take_request(self: &Arc<Self>, event: &RawEvent, ids: &mut IdTable) -> EventKind {
        // The kernel reports the depths as this end must use them.
        let mut state = IdState { peer_answers_reads: event.parameters.initiator_depth > 0, ..IdState::default() };
        if self.learn_binding(event.handle, &mut state).is_err() {
            self.file.destroy_id(event.handle);
            return EventKind::Other;
        }
        let is_native = state.is_native;
        EventKind::Request(Id { handle: event.handle, key: ids.insert(state), channel: self.clone(), is_native })
    }

    fn follow(&self, event: &RawEvent, state: &mut IdState) -> Result<EventKind> {
        Ok(match event.kind {
            RDMA_CM_EVENT_ADDR_RESOLVED => {
                self.learn_binding(event.handle, state).map(|()| EventKind::AddressResolved)?
            }
            RDMA_CM_EVENT_ROUTE_RESOLVED => EventKind::RouteResolved,
            // InfiniBand and RoCE leave the last step of a connect to us.
            RDMA_CM_EVENT_CONNECT_RESPONSE => {
                let queue_pair = state.queue_pair.as_ref().ok_or(Errno::CONNABORTED)?;
                queue_pair.connect((&self.file, event.handle), state.tuning, None)?;
                self.file.accept(event.handle, event.key, None).map(|()| EventKind::Established)?
            }
            // On iWARP the peer may have granted fewer reads than we have asked for.
            RDMA_CM_EVENT_ESTABLISHED => {
                state.peer_answers_reads &=
                    event.parameters.initiator_depth.min(event.parameters.responder_resources) > 0;
                EventKind::Established
            }
            RDMA_CM_EVENT_REJECTED if event.status == STALE_CONNECTION => EventKind::Stale,
            RDMA_CM_EVENT_REJECTED => EventKind::Rejected,
            RDMA_CM_EVENT_ADDR_ERROR
            | RDMA_CM_EVENT_ROUTE_ERROR
            | RDMA_CM_EVENT_CONNECT_ERROR
            | RDMA_CM_EVENT_UNREACHABLE => EventKind::Unreachable(match event.status {
                status @ ..0 => errno::from_code(status.saturating_abs()),
                _ => Errno::HOSTUNREACH,
            }),
            RDMA_CM_EVENT_DISCONNECTED => EventKind::Disconnected,
            RDMA_CM_EVENT_DEVICE_REMOVAL => EventKind::DeviceRemoved,
            RDMA_CM_EVENT_ADDR_CHANGE => EventKind::AddressMoved,
            _ => EventKind::Other,
        })
    }
}

pub struct Id {
    handle: IdHandle,
    key: u64,
    channel: Arc<EventChannel>,
    /// The id uses `AF_IB`, and its `SocketAddr`s encode such addresses. See `native.rs`.
    pub is_native: bool,
}

impl Id {
    /// The id's events will carry `token`.
    pub fn new(channel: &Arc<EventChannel>, token: usize) -> Result<Self> {
        Self::in_space(channel, token, RDMA_PS_TCP, IBV_QPT_RC)
    }

    pub fn for_datagrams(channel: &Arc<EventChannel>, token: usize) -> Result<Self> {
        Self::in_space(channel, token, RDMA_PS_UDP, IBV_QPT_UD)
    }

    fn in_space(channel: &Arc<EventChannel>, token: usize, space: c_uint, kind: c_uint) -> Result<Self> {
        let mut ids = channel.ids.lock();
        let handle = channel.file.create_id(ids.last_key + 1, space as u16, kind as u8)?;
        let key = ids.insert(IdState { token, peer_answers_reads: true, ..IdState::default() });
        Ok(Self { handle, key, channel: channel.clone(), is_native: false })
    }

    /// Makes another id on the same device, only to receive the device's removal event. It is bound in `RDMA_PS_IB`, so
    /// that it takes no port that an rsocket could want.
    pub fn removal_watch(&self, token: usize) -> Result<Self> {
        let mut id = Self::in_space(&self.channel, token, RDMA_PS_IB, IBV_QPT_RC)?;
        id.is_native = self.is_native;
        let (mut local, _) = self.addresses().ok_or(Errno::AFNOSUPPORT)?;
        local.set_port(0);
        id.bind(local)?;
        if id.shares_device(self) { Ok(id) } else { Err(Errno::NODEV) }
    }

    fn with<R>(&self, action: impl FnOnce(&mut IdState) -> R) -> R {
        action(self.channel.ids.lock().states.entry(self.key).or_default())
    }

    pub(super) fn device(&self) -> Result<Arc<OpenDevice>> {
        self.with(|state| state.device.clone()).ok_or(Errno::NODEV)
    }

    pub fn has_device(&self) -> bool {
        self.device().is_ok()
    }

    pub fn shares_device(&self, other: &Self) -> bool {
        self.device().map(|device| device.context) == other.device().map(|device| device.context)
    }

    /// The deepest send queue and receive queue that can share a completion queue.
    pub fn max_queue(&self) -> Result<u32> {
        self.device()?.max_queue()
    }

    pub fn is_iwarp(&self) -> bool {
        self.device().is_ok_and(|device| device.is_iwarp())
    }

    pub(super) fn port_number(&self) -> u8 {
        self.with(|state| state.port_number)
    }

    pub fn set_token(&self, token: usize) {
        self.with(|state| state.token = token);
    }

    /// Whether the peer lets us post RDMA Reads, as far as is known.
    pub fn peer_answers_reads(&self) -> bool {
        self.with(|state| state.peer_answers_reads)
    }

    /// The local and the remote address, once they are known.
    pub fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        self.with(|state| state.addresses[0].zip(state.addresses[1]))
    }

    /// Known once the id is bound.
    pub fn local_address(&self) -> Option<SocketAddr> {
        self.with(|state| state.addresses[0])
    }

    /// The primary path, once it is known. iWARP has none.
    pub fn route(&self) -> Option<PathRecord> {
        self.channel.file.path(self.handle)
    }

    fn encode(&self, address: SocketAddr) -> Vec<u8> {
        if self.is_native {
            return NativeAddress::from(address).as_bytes().to_vec();
        }
        let address = SocketAddrAny::from(address);
        // SAFETY: this many bytes of the address are initialised.
        unsafe { std::slice::from_raw_parts(address.as_ptr().cast(), address.addr_len() as usize) }.to_vec()
    }

    fn set_option(&self, level: c_uint, name: c_uint, value: &[u8]) -> Result<()> {
        self.channel.file.set_option(self.handle, level, name, value)
    }

    pub fn set_traffic_class(&self, class: u8) -> Result<()> {
        self.with(|state| state.tuning.traffic_class = Some(class & !ECN_BITS));
        self.set_option(RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &[class & !ECN_BITS])
    }

    pub fn set_ack_timeout(&self, timeout: AckTimeout) {
        self.with(|state| state.tuning.ack_timeout = timeout);
    }

    pub fn set_v6_only(&self, only: bool) -> Result<()> {
        self.set_option(RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, c_int::from(only).as_bytes())
    }

    pub fn allow_address_reuse(&self) -> Result<()> {
        self.set_option(RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, c_int::from(true).as_bytes())
    }

    /// Takes the place of `resolve_route`, and causes the same event.
    pub fn set_route(&self, path: PathRecord) -> Result<()> {
        self.set_option(RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, path.as_bytes())
    }

    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        self.channel.file.bind(self.handle, &self.encode(address))?;
        self.with(|state| self.channel.learn_binding(self.handle, state))
    }

    pub fn listen(&self, backlog: u16) -> Result<()> {
        self.channel.file.listen(self.handle, backlog.into())
    }

    pub fn resolve_address(&self, local: Option<SocketAddr>, remote: SocketAddr, limit: Duration) -> Result<()> {
        let local = local.map(|local| self.encode(local)).unwrap_or_default();
        self.channel.file.resolve_address(self.handle, &local, &self.encode(remote), limit.as_millis() as u32)
    }

    /// The kernel asks `ibacm`, if that runs.
    pub fn resolve_route(&self, limit: Duration) -> Result<()> {
        self.channel.file.resolve_route(self.handle, limit.as_millis() as u32)
    }

    /// On iWARP it allows one RDMA Read each way: the device may use one to open the connection, and our close ends with one.
    pub(super) fn parameters(&self, private_data: &[u8]) -> Result<ConnectParameters> {
        let mut parameters = ConnectParameters::new(private_data)?;
        parameters.qp_num =
            self.with(|state| state.queue_pair.as_ref().map(ManagedQueuePair::number)).ok_or(Errno::NODEV)?;
        parameters.responder_resources = self.is_iwarp().into();
        parameters.initiator_depth = (self.is_iwarp() && self.peer_answers_reads()).into();
        (parameters.flow_control, parameters.retry_count, parameters.rnr_retry_count) = (1, RETRIES, RETRIES);
        Ok(parameters)
    }

    pub fn connect(&self, private_data: &[u8]) -> Result<()> {
        let request = [&[0; REQUEST_PREFIX][..if self.is_native { REQUEST_PREFIX } else { 0 }], private_data].concat();
        self.connect_with(&self.parameters(&request)?)
    }

    /// On Soft-iWARP this blocks, so it holds no lock.
    pub(super) fn connect_with(&self, parameters: &ConnectParameters) -> Result<()> {
        self.channel.file.connect(self.handle, parameters)
    }

    pub fn accept(&self, private_data: &[u8]) -> Result<()> {
        self.accept_with(&self.parameters(private_data)?)
    }

    pub(super) fn accept_with(&self, reply: &ConnectParameters) -> Result<()> {
        let file = &self.channel.file;
        self.with(|state| {
            state.queue_pair.as_ref().ok_or(Errno::NODEV)?.connect((file, self.handle), state.tuning, Some(reply))?;
            file.accept(self.handle, self.key, Some(*reply))
        })
    }

    pub fn reject(&self) {
        let _ = self.channel.file.reject(self.handle);
    }

    /// Fails the queue pair and tells the peer, or answers it. It does not wait. False means that the
    /// device has gone and taken the queue pair along, so that nothing will be flushed.
    pub(super) fn disconnect(&self) -> bool {
        // On iWARP this state closes the device's TCP connection in order.
        let next = if self.is_iwarp() { IBV_QPS_SQD } else { IBV_QPS_ERR };
        let stopped = self.with(|state| state.queue_pair.as_ref().map(|queue_pair| queue_pair.enter(next, 0)));
        let _ = self.channel.file.disconnect(self.handle);
        stopped != Some(Err(Errno::IO))
    }

    /// # Safety
    /// The id must have no queue pair. The domain, and all that `attributes` points to, must live until `destroy_queue_pair`.
    pub(super) unsafe fn create_queue_pair(
        &self,
        domain: NonNull<ibv_pd>,
        attributes: &mut ibv_qp_init_attr,
    ) -> Result<NonNull<ibv_qp>> {
        let EventChannel { library, file, .. } = &*self.channel;
        // SAFETY: the caller vouches for the domain and the attributes.
        let queue_pair = unsafe { ManagedQueuePair::new(library, (file, self.handle), domain, attributes) }?;
        Ok(self.with(|state| state.queue_pair.insert(queue_pair).raw))
    }

    /// # Safety
    /// Nothing may use the id's queue pair afterwards.
    pub(super) unsafe fn destroy_queue_pair(&self) {
        drop(self.with(|state| state.queue_pair.take()));
    }
}

impl Drop for Id {
    /// A queue pair holds its id, so there is none.
    fn drop(&mut self) {
        let mut ids = self.channel.ids.lock();
        self.channel.file.destroy_id(self.handle);
        let state = ids.states.remove(&self.key);
        drop(ids);
        drop(state);
    }
}
