//! The connection manager: an event channel and the ids on it.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::SocketAddrAny;

use super::declarations::*;
use super::descriptor::Adopted;
use super::native::REQUEST_PREFIX;
use super::{Library, NativeAddress, PathRecord, check, created};
use runtime::lock::Lock;
use sys::AF_IB;
use sys::{Fd, errno};

/// The largest retry count. For "receiver not ready" it means retrying for ever, which the rsocket protocol needs.
const RETRIES: u8 = 7;

pub struct EventChannel {
    library: &'static Library,
    raw: NonNull<rdma_event_channel>,
    field: Option<Adopted>,
    /// Serialises librdmacm calls on this channel's ids. `rdma_get_cm_event` changes an id and its queue pair, so it
    /// must not run during another call on that id.
    calls: Lock<()>,
}

// SAFETY: the channel belongs to no thread.
unsafe impl Send for EventChannel {}
// SAFETY: `calls` serialises its use.
unsafe impl Sync for EventChannel {}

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
    Unreachable(Errno),
    Disconnected,
    DeviceRemoved,
    Other,
}

impl EventChannel {
    pub fn new(library: &'static Library) -> Result<Self, Errno> {
        // SAFETY: it has no preconditions.
        let raw = created(unsafe { (library.call.rdma_create_event_channel)() })?;
        let mut channel = Self { library, raw, field: None, calls: Lock::new(()) };
        // SAFETY: the field lives until `drop`, which ends the adoption first.
        channel.field = Some(unsafe { Adopted::new(&raw mut (*raw.as_ptr()).fd) }?);
        ioctl_fionbio(channel.fd(), true)?;
        Ok(channel)
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.field.as_ref().map_or(Fd(-1).as_fd(), Adopted::as_fd)
    }

    /// The event is copied and acknowledged, so destroying an id never waits for it.
    pub fn next_event(self: &Arc<Self>) -> Option<CmEvent> {
        let _exclusive = self.calls.lock();
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is alive and non-blocking.
        check(unsafe { (self.library.call.rdma_get_cm_event)(self.raw.as_ptr(), &mut raw) }).ok()?;
        // SAFETY: the event, its id and its private data are valid until the acknowledgement, which comes last.
        unsafe {
            let event = &*raw;
            let data = NonNull::new(event.param.private_data.cast_mut().cast::<u8>());
            let length = event.param.private_data_len.into();
            let mut copy = CmEvent {
                token: (*event.id).context.addr(),
                kind: self.classify(event),
                private_data: data
                    .map_or(Vec::new(), |data| std::slice::from_raw_parts(data.as_ptr(), length).to_vec()),
            };
            if let EventKind::Request(id) = &mut copy.kind
                && c_int::from((*event.id).src_addr.ss_family) == AF_IB
            {
                id.is_native = true;
                copy.private_data.drain(..REQUEST_PREFIX.min(copy.private_data.len()));
            }
            (self.library.call.rdma_ack_cm_event)(raw);
            Some(copy)
        }
    }

    fn classify(self: &Arc<Self>, event: &rdma_cm_event) -> EventKind {
        match (event.event, NonNull::new(event.id)) {
            (RDMA_CM_EVENT_ADDR_RESOLVED, _) => EventKind::AddressResolved,
            (RDMA_CM_EVENT_ROUTE_RESOLVED, _) => EventKind::RouteResolved,
            (RDMA_CM_EVENT_CONNECT_REQUEST, Some(raw)) => {
                let peer_answers_reads = event.param.initiator_depth > 0;
                EventKind::Request(Id { raw, channel: self.clone(), is_native: false, peer_answers_reads })
            }
            (RDMA_CM_EVENT_ESTABLISHED, _) => EventKind::Established,
            (RDMA_CM_EVENT_REJECTED, _) => EventKind::Rejected,
            (
                RDMA_CM_EVENT_ADDR_ERROR
                | RDMA_CM_EVENT_ROUTE_ERROR
                | RDMA_CM_EVENT_CONNECT_ERROR
                | RDMA_CM_EVENT_UNREACHABLE,
                _,
            ) => EventKind::Unreachable(match event.status {
                status @ ..0 => errno::from_code(status.saturating_abs()),
                _ => Errno::HOSTUNREACH,
            }),
            (RDMA_CM_EVENT_DISCONNECTED, _) => EventKind::Disconnected,
            (RDMA_CM_EVENT_DEVICE_REMOVAL, _) => EventKind::DeviceRemoved,
            _ => EventKind::Other,
        }
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        self.field = None;
        // SAFETY: ids hold the channel, so none is left on it.
        unsafe { (self.library.call.rdma_destroy_event_channel)(self.raw.as_ptr()) };
    }
}

pub struct Id {
    raw: NonNull<rdma_cm_id>,
    channel: Arc<EventChannel>,
    /// The id uses `AF_IB`, and its `SocketAddr`s encode such addresses. See `native.rs`.
    pub is_native: bool,
    /// Whether we may post RDMA Reads. Always true when we connect, since a listener grants the reads that we ask for.
    /// For an incoming request, true only if the request has offered reads.
    pub peer_answers_reads: bool,
}

enum Address {
    Ip(SocketAddrAny),
    Native(NativeAddress),
}

impl Address {
    fn as_mut_ptr(&mut self) -> *mut libc::sockaddr {
        match self {
            Self::Ip(address) => address.as_mut_ptr().cast(),
            Self::Native(address) => ptr::from_mut(address).cast(),
        }
    }
}

// SAFETY: the id belongs to no thread.
unsafe impl Send for Id {}
// SAFETY: the channel's lock serialises its use.
unsafe impl Sync for Id {}

impl Id {
    /// The id's events will carry `token`.
    pub fn new(channel: &Arc<EventChannel>, token: usize) -> Result<Self, Errno> {
        Self::in_space(channel, token, RDMA_PS_TCP)
    }

    pub fn for_datagrams(channel: &Arc<EventChannel>, token: usize) -> Result<Self, Errno> {
        Self::in_space(channel, token, RDMA_PS_UDP)
    }

    fn in_space(channel: &Arc<EventChannel>, token: usize, space: c_uint) -> Result<Self, Errno> {
        let (create, mut raw) = (channel.library.call.rdma_create_id, ptr::null_mut());
        // SAFETY: the channel is alive, and the context is never dereferenced.
        check(unsafe { create(channel.raw.as_ptr(), &mut raw, ptr::without_provenance_mut(token), space) })?;
        Ok(Self { raw: created(raw)?, channel: channel.clone(), is_native: false, peer_answers_reads: true })
    }

    /// Makes another id on the same device, only to receive the device's removal event. It is bound in `RDMA_PS_IB`, so
    /// that it takes no port that an rsocket could want.
    pub fn removal_watch(&self, token: usize) -> Result<Self, Errno> {
        let mut id = Self::in_space(&self.channel, token, RDMA_PS_IB)?;
        id.is_native = self.is_native;
        let (mut local, _) = self.addresses().ok_or(Errno::AFNOSUPPORT)?;
        local.set_port(0);
        id.bind(local)?;
        if id.shares_device(self) { Ok(id) } else { Err(Errno::NODEV) }
    }

    pub fn has_device(&self) -> bool {
        self.context().is_some()
    }

    pub fn shares_device(&self, other: &Self) -> bool {
        self.context() == other.context()
    }

    /// The deepest send queue and receive queue that can share a completion queue.
    pub fn max_queue(&self) -> Result<u32, Errno> {
        let (context, mut limits) = (self.context().ok_or(Errno::NODEV)?, ibv_device_attr::default());
        // SAFETY: the id keeps the context open, and `limits` has the full size.
        check(unsafe { (self.library().call.ibv_query_device)(context.as_ptr(), &mut limits) })?;
        Ok(limits.max_qp_wr.min(limits.max_cqe / 2).max(0) as u32)
    }

    pub(super) fn with<R>(&self, action: impl FnOnce(&Functions, *mut rdma_cm_id) -> R) -> R {
        let _exclusive = self.channel.calls.lock();
        action(&self.library().call, self.raw.as_ptr())
    }

    pub(super) fn library(&self) -> &'static Library {
        self.channel.library
    }

    pub(super) fn context(&self) -> Option<NonNull<ibv_context>> {
        // SAFETY: the id is alive.
        self.with(|_, id| NonNull::new(unsafe { (*id).verbs }))
    }

    pub(super) fn port_number(&self) -> u8 {
        // SAFETY: the id is alive.
        self.with(|_, id| unsafe { (*id).port_num })
    }

    pub fn set_token(&self, token: usize) {
        // SAFETY: the id is alive and the field is the user's.
        self.with(|_, id| unsafe { (*id).context = ptr::without_provenance_mut(token) });
    }

    pub fn is_iwarp(&self) -> bool {
        // SAFETY: the id keeps its context and device alive.
        self.context()
            .is_some_and(|context| unsafe { (*(*context.as_ptr()).device).transport_type } == IBV_TRANSPORT_IWARP)
    }

    /// The local and the remote address, once they are known.
    pub fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        let (local, remote) = self.known_addresses();
        local.zip(remote)
    }

    /// Known once the id is bound.
    pub fn local_address(&self) -> Option<SocketAddr> {
        self.known_addresses().0
    }

    fn known_addresses(&self) -> (Option<SocketAddr>, Option<SocketAddr>) {
        let read = |storage: *const libc::sockaddr_storage| {
            if self.is_native {
                // SAFETY: the storage is aligned and large enough, and any bytes are a valid address.
                return unsafe { storage.cast::<NativeAddress>().read() }.to_socket_address();
            }
            // SAFETY: librdmacm zeroes the storage, and it has room for either family.
            let address = unsafe { SocketAddrAny::read(storage.cast(), size_of::<libc::sockaddr_in6>() as u32) };
            SocketAddr::try_from(address).ok()
        };
        // SAFETY: the id is alive.
        self.with(|_, id| unsafe { (read(&raw const (*id).src_addr), read(&raw const (*id).dst_addr)) })
    }

    /// The primary path, once it is known. iWARP has none.
    pub fn route(&self) -> Option<PathRecord> {
        // SAFETY: the id is alive, and owns as many records as it says.
        self.with(|_, id| unsafe { (*id).path_rec.as_ref().filter(|_| (*id).num_paths > 0).map(PathRecord::from) })
    }

    fn address(&self, address: SocketAddr) -> Address {
        if self.is_native { Address::Native(address.into()) } else { Address::Ip(address.into()) }
    }

    fn set_option<T>(&self, level: c_int, name: c_int, mut value: T) -> Result<(), Errno> {
        let value = ptr::from_mut(&mut value).cast::<c_void>();
        // SAFETY: the id is alive and the value has the size given.
        self.with(|call, id| check(unsafe { (call.rdma_set_option)(id, level, name, value, size_of::<T>()) }))
    }

    pub fn set_traffic_class(&self, class: u8) -> Result<(), Errno> {
        self.set_option(RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, class)
    }

    pub fn set_v6_only(&self, only: bool) -> Result<(), Errno> {
        self.set_option(RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, c_int::from(only))
    }

    pub fn allow_address_reuse(&self) -> Result<(), Errno> {
        self.set_option(RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, c_int::from(true))
    }

    /// Takes the place of `resolve_route`, and causes the same event.
    pub fn set_route(&self, path: PathRecord) -> Result<(), Errno> {
        self.set_option(RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, path)
    }

    pub fn bind(&self, address: SocketAddr) -> Result<(), Errno> {
        let mut address = self.address(address);
        // SAFETY: the id is alive and the address is complete for its family.
        self.with(|call, id| check(unsafe { (call.rdma_bind_addr)(id, address.as_mut_ptr()) }))?;
        self.context().map_or(Ok(()), |context| self.library().adopt_device(context))
    }

    pub fn listen(&self, backlog: u16) -> Result<(), Errno> {
        // SAFETY: the id is alive.
        self.with(|call, id| check(unsafe { (call.rdma_listen)(id, backlog.into()) }))
    }

    pub fn resolve_address(&self, local: Option<SocketAddr>, remote: SocketAddr, limit: Duration) -> Result<(), Errno> {
        let (mut local, mut remote) = (local.map(|local| self.address(local)), self.address(remote));
        let local = local.as_mut().map_or(ptr::null_mut(), Address::as_mut_ptr);
        let (remote, limit) = (remote.as_mut_ptr(), limit.as_millis() as c_int);
        // SAFETY: the id is alive and the addresses are complete for their family.
        self.with(|call, id| check(unsafe { (call.rdma_resolve_addr)(id, local, remote, limit) }))
    }

    /// Resolves the route through the kernel, which asks `ibacm` if that runs.
    ///
    /// librdmacm would ask `ibacm` itself, with a blocking call on a socket that we cannot move to a private number. If
    /// the program reused that number, librdmacm would write its queries into the program's file. No option turns this
    /// off, but librdmacm skips it for iWARP, and reads nothing of the device but its transport type. So for this one
    /// call, the id points to a copy of the device that claims to be iWARP.
    pub fn resolve_route(&self, limit: Duration) -> Result<(), Errno> {
        let context = self.context().ok_or(Errno::NODEV)?;
        // SAFETY: the id is alive and keeps its context and device alive, and both are plain data. The lock keeps
        // other calls from the id until it has its own context back.
        self.with(|call, id| unsafe {
            let mut device = ibv_device { transport_type: IBV_TRANSPORT_IWARP, ..(*context.as_ptr()).device.read() };
            let mut stand_in = ibv_context { device: &mut device, ..std::mem::zeroed() };
            (*id).verbs = &mut stand_in;
            let result = check((call.rdma_resolve_route)(id, limit.as_millis() as c_int));
            (*id).verbs = context.as_ptr();
            result
        })
    }

    pub fn connect(&self, private_data: &[u8]) -> Result<(), Errno> {
        let request = [&[0; REQUEST_PREFIX][..if self.is_native { REQUEST_PREFIX } else { 0 }], private_data].concat();
        let mut parameters = self.parameters(&request)?;
        // `rdma_connect` can block, so we do not hold the channel's lock. librdmacm allows another thread to take the
        // resulting event meanwhile.
        // SAFETY: the id is alive and has a device, and the private data outlives the call.
        check(unsafe { (self.library().call.rdma_connect)(self.raw.as_ptr(), &mut parameters) })
    }

    pub fn accept(&self, private_data: &[u8]) -> Result<(), Errno> {
        let mut parameters = self.parameters(private_data)?;
        // SAFETY: the id is alive and has a device, and the private data outlives the call.
        self.with(|call, id| check(unsafe { (call.rdma_accept)(id, &mut parameters) }))
    }

    pub(super) fn parameters(&self, private_data: &[u8]) -> Result<rdma_conn_param, Errno> {
        self.context().ok_or(Errno::NODEV)?;
        Ok(rdma_conn_param {
            private_data: private_data.as_ptr().cast(),
            private_data_len: private_data.len().try_into().map_err(|_| Errno::INVAL)?,
            // On iWARP, allow one RDMA Read each way: the device may use one to open the connection, and our close ends
            // with one.
            responder_resources: self.is_iwarp().into(),
            initiator_depth: (self.is_iwarp() && self.peer_answers_reads).into(),
            flow_control: 1,
            retry_count: RETRIES,
            rnr_retry_count: RETRIES,
            srq: 0,
            qp_num: 0,
        })
    }

    pub fn reject(&self) {
        // SAFETY: the id is alive.
        self.with(|call, id| unsafe { (call.rdma_reject)(id, ptr::null(), 0) });
    }

    /// Fails the queue pair and tells the peer, or answers it. It does not wait. False means that the
    /// device has gone and taken the queue pair along, so that nothing will be flushed.
    pub(super) fn disconnect(&self) -> bool {
        // SAFETY: the id is alive, and has a device because its queue pair calls this.
        self.with(|call, id| check(unsafe { (call.rdma_disconnect)(id) })) != Err(Errno::IO)
    }

    /// # Safety
    /// The domain, and all that `attributes` points to, must live until `destroy_queue_pair`.
    pub(super) unsafe fn create_queue_pair(
        &self,
        domain: NonNull<ibv_pd>,
        attributes: &mut ibv_qp_init_attr,
    ) -> Result<NonNull<ibv_qp>, Errno> {
        // SAFETY: the id is alive, and the caller vouches for the rest.
        self.with(|call, id| unsafe {
            check((call.rdma_create_qp)(id, domain.as_ptr(), attributes))?;
            created((*id).qp)
        })
    }

    /// # Safety
    /// The id must have a queue pair, and nothing may use that afterwards.
    pub(super) unsafe fn destroy_queue_pair(&self) {
        // SAFETY: the id is alive, and the caller vouches for the rest.
        self.with(|call, id| unsafe { (call.rdma_destroy_qp)(id) });
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: a queue pair holds its id, so there is none, and every event was acknowledged.
        self.with(|call, id| unsafe { (call.rdma_destroy_id)(id) });
    }
}
