//! The kernel's interface to the RDMA connection manager, as `rdma/rdma_user_cm.h` defines it.
//!
//! librdmacm is a thin layer over the same commands, but it opens each device once for the whole process and never closes
//! it. We would share those descriptors with a program that uses RDMA itself, and hold up the removal of a device.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;

use rustix::fs::{Mode, OFlags, open};
use rustix::io::retry_on_intr;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::declarations::{ibv_ah_attr, ibv_gid, ibv_global_route, ibv_qp_attr};
use super::{PathRecord, Uninherited};
use sys::{Errno, Result};

const CREATE_ID: u32 = 0;
const DESTROY_ID: u32 = 1;
const RESOLVE_ROUTE: u32 = 4;
const CONNECT: u32 = 6;
const LISTEN: u32 = 7;
const ACCEPT: u32 = 8;
const REJECT: u32 = 9;
const DISCONNECT: u32 = 10;
const INIT_QP_ATTR: u32 = 11;
const GET_EVENT: u32 = 12;
const SET_OPTION: u32 = 14;
const QUERY: u32 = 19;
const BIND: u32 = 20;
const RESOLVE_ADDR: u32 = 21;

const QUERY_ADDR: u32 = 0;
const QUERY_PATH: u32 = 1;
const MOST_PRIVATE_DATA: usize = 256;
/// The attributes that user space may pass to `ibv_modify_qp`.
const USER_ATTRIBUTES: u32 = (1 << 21) - 1;

/// The kernel's name for an id.
pub type IdHandle = u32;
/// A `sockaddr_storage`.
pub type AddressBytes = [u8; 128];

/// `struct rdma_ucm_conn_param`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ConnectParameters {
    pub qp_num: u32,
    qkey: u32,
    private_data: [u8; MOST_PRIVATE_DATA],
    private_data_len: u8,
    srq: u8,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    valid: u8,
}

impl ConnectParameters {
    pub fn new(private_data: &[u8]) -> Result<Self> {
        let private_data_len = private_data.len().try_into().map_err(|_| Errno::INVAL)?;
        let mut parameters = Self { private_data_len, valid: 1, ..Self::new_zeroed() };
        parameters.private_data[..private_data.len()].copy_from_slice(private_data);
        Ok(parameters)
    }

    pub fn private_data(&self) -> &[u8] {
        &self.private_data[..self.private_data_len.into()]
    }
}

/// `struct rdma_ucm_event_resp`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct RawEvent {
    /// What `create_id` or `accept` was given. For a connect request it is the listener's.
    pub key: u64,
    pub handle: IdHandle,
    pub kind: u32,
    pub status: i32,
    pub parameters: ConnectParameters,
    _rest: [u32; 11],
}

/// `struct rdma_ucm_query_addr_resp`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Binding {
    /// Zero without a device.
    pub device_guid: u64,
    pub port_number: u8,
    _between: [u8; 7],
    pub local: AddressBytes,
    pub remote: AddressBytes,
    /// Zero before Linux 5.8.
    pub device_index: u32,
    _reserved: u32,
}

/// `struct ib_uverbs_ah_attr`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct KernelAddressVector {
    dgid: [u8; 16],
    flow_label: u32,
    route: [u8; 4],
    dlid: u16,
    link: [u8; 6],
}

/// `struct ib_uverbs_qp_attr`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct KernelAttributes {
    mask: u32,
    words: [u32; 9],
    vectors: [KernelAddressVector; 2],
    _capacities: [u32; 5],
    pkey_indices: [u16; 2],
    bytes: [u8; 16],
}

impl From<KernelAddressVector> for ibv_ah_attr {
    fn from(KernelAddressVector { dgid, flow_label, route, dlid, link }: KernelAddressVector) -> Self {
        let ([sgid_index, hop_limit, traffic_class, _], [sl, src_path_bits, static_rate, is_global, port_num, _]) =
            (route, link);
        let grh = ibv_global_route { dgid: ibv_gid { raw: dgid }, flow_label, sgid_index, hop_limit, traffic_class };
        Self { grh, dlid, sl, src_path_bits, static_rate, is_global, port_num }
    }
}

impl From<KernelAttributes> for ibv_qp_attr {
    fn from(KernelAttributes { words, vectors, pkey_indices, bytes, .. }: KernelAttributes) -> Self {
        let [qp_state, cur_qp_state, path_mtu, path_mig_state, qkey, rq_psn, sq_psn, dest_qp_num, qp_access_flags] =
            words;
        let ([ah_attr, alt_ah_attr], [pkey_index, alt_pkey_index]) = (vectors.map(Into::into), pkey_indices);
        let [_, _, max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt, rnr_retry, ..] =
            bytes;
        Self {
            qp_state,
            cur_qp_state,
            path_mtu,
            path_mig_state,
            qkey,
            rq_psn,
            sq_psn,
            dest_qp_num,
            qp_access_flags,
            ah_attr,
            alt_ah_attr,
            pkey_index,
            alt_pkey_index,
            max_rd_atomic,
            max_dest_rd_atomic,
            min_rnr_timer,
            port_num,
            timeout,
            retry_cnt,
            rnr_retry,
            alt_port_num: bytes[9],
            alt_timeout: bytes[10],
            ..Self::default()
        }
    }
}

/// An open `/dev/infiniband/rdma_cm`. It is readable while an event waits.
pub struct CommandFile(Uninherited);

fn padded(address: &[u8]) -> AddressBytes {
    std::array::from_fn(|index| address.get(index).copied().unwrap_or(0))
}

impl CommandFile {
    pub fn open() -> Result<Self> {
        let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK;
        Uninherited::new(open("/dev/infiniband/rdma_cm", flags, Mode::empty())?).map(Self)
    }

    /// # Safety
    /// Each address that the command has among its `fields` must be valid for the kernel's use.
    unsafe fn write(&self, command: u32, fields: &[&[u8]], response_size: usize) -> Result<()> {
        let body = fields.concat();
        let message = [command.as_bytes(), [body.len() as u16, response_size as u16].as_bytes(), &body].concat();
        retry_on_intr(|| rustix::io::write(&self.0, &message)).map(drop)
    }

    /// For the commands that name no address in memory.
    fn tell(&self, command: u32, fields: &[&[u8]]) -> Result<()> {
        // SAFETY: all callers are in this file, and pass such a command.
        unsafe { self.write(command, fields, 0) }
    }

    /// For the commands that have the address of their response between the fields `before` and `after`.
    fn ask<R: FromBytes + IntoBytes>(&self, command: u32, before: &[u8], after: &[u8]) -> Result<R> {
        let mut response = R::new_zeroed();
        let address = ptr::from_mut(&mut response).expose_provenance() as u64;
        // SAFETY: the kernel writes at most the size that it is given, and any bytes are a valid response.
        unsafe { self.write(command, &[before, address.as_bytes(), after], size_of::<R>()) }?;
        Ok(response)
    }

    /// The id's events will carry `key`, which must not be zero.
    pub fn create_id(&self, key: u64, port_space: u16, queue_pair_type: u8) -> Result<IdHandle> {
        self.ask(CREATE_ID, key.as_bytes(), &[port_space.as_bytes(), &[queue_pair_type, 0, 0, 0, 0, 0]].concat())
    }

    /// This also drops the id's unread events, and rejects a listener's unread requests.
    pub fn destroy_id(&self, id: IdHandle) {
        let _ = self.ask::<u32>(DESTROY_ID, &[], [id, 0].as_bytes());
    }

    pub fn next_event(&self) -> Result<RawEvent> {
        self.ask(GET_EVENT, &[], &[])
    }

    pub fn binding(&self, id: IdHandle) -> Result<Binding> {
        self.ask(QUERY, &[], [id, QUERY_ADDR].as_bytes())
    }

    /// The primary path, if the route has one.
    pub fn path(&self, id: IdHandle) -> Option<PathRecord> {
        #[derive(FromBytes, IntoBytes)]
        #[repr(C)]
        struct Paths([u32; 2], [PathRecord; 2]);
        // The kernel fills in a record only if there is room beyond it.
        let Paths([count, _], [first, _]) = self.ask(QUERY, &[], [id, QUERY_PATH].as_bytes()).ok()?;
        (count != 0).then_some(first)
    }

    /// What `ibv_modify_qp` needs in order to bring the id's queue pair into `state`: attributes, and their mask.
    pub fn attributes(&self, id: IdHandle, state: u32) -> Result<(ibv_qp_attr, u32)> {
        let attributes: KernelAttributes = self.ask(INIT_QP_ATTR, &[], [id, state].as_bytes())?;
        let mask = attributes.mask & USER_ATTRIBUTES;
        Ok((attributes.into(), mask))
    }

    pub fn set_option(&self, id: IdHandle, level: u32, name: u32, value: &[u8]) -> Result<()> {
        let (address, rest) = (value.as_ptr().expose_provenance() as u64, [id, level, name, value.len() as u32]);
        // SAFETY: the kernel only reads the value, whose length it is given.
        unsafe { self.write(SET_OPTION, &[address.as_bytes(), rest.as_bytes()], 0) }
    }

    pub fn bind(&self, id: IdHandle, address: &[u8]) -> Result<()> {
        self.tell(BIND, &[id.as_bytes(), [address.len() as u16, 0].as_bytes(), &padded(address)])
    }

    pub fn listen(&self, id: IdHandle, backlog: u32) -> Result<()> {
        self.tell(LISTEN, &[[id, backlog].as_bytes()])
    }

    /// `local` may be empty.
    pub fn resolve_address(&self, id: IdHandle, local: &[u8], remote: &[u8], milliseconds: u32) -> Result<()> {
        let sizes = [local.len() as u16, remote.len() as u16, 0, 0];
        self.tell(RESOLVE_ADDR, &[[id, milliseconds].as_bytes(), sizes.as_bytes(), &padded(local), &padded(remote)])
    }

    pub fn resolve_route(&self, id: IdHandle, milliseconds: u32) -> Result<()> {
        self.tell(RESOLVE_ROUTE, &[[id, milliseconds].as_bytes()])
    }

    pub fn connect(&self, id: IdHandle, parameters: &ConnectParameters) -> Result<()> {
        self.tell(CONNECT, &[parameters.as_bytes(), [id, 0].as_bytes()])
    }

    /// Without `parameters`, it is the connecting end's confirmation of a reply.
    pub fn accept(&self, id: IdHandle, key: u64, parameters: Option<ConnectParameters>) -> Result<()> {
        let parameters = parameters.unwrap_or_else(ConnectParameters::new_zeroed);
        self.tell(ACCEPT, &[key.as_bytes(), parameters.as_bytes(), [id, 0].as_bytes()])
    }

    pub fn reject(&self, id: IdHandle) -> Result<()> {
        self.tell(REJECT, &[id.as_bytes(), &[0; 4 + MOST_PRIVATE_DATA]])
    }

    pub fn disconnect(&self, id: IdHandle) -> Result<()> {
        self.tell(DISCONNECT, &[id.as_bytes()])
    }
}

impl AsFd for CommandFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

const _: () =
    assert!(size_of::<RawEvent>() == 336 && size_of::<Binding>() == 280 && size_of::<KernelAttributes>() == 144);
