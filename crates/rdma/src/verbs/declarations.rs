//! The part of libibverbs' ABI that we use, and the connection manager's numbers, under its C names.
//!
//! A structure that only the library allocates is declared up to the last field that we need.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_uint, c_void};

pub const IBV_TRANSPORT_IWARP: c_int = 1;
pub const IBV_FORK_UNNEEDED: c_uint = 2;
pub const IBV_ACCESS_LOCAL_WRITE: c_int = 1;
pub const IBV_ACCESS_REMOTE_WRITE: c_int = 2;
pub const IBV_ACCESS_REMOTE_READ: c_int = 4;
pub const IBV_QPT_RC: c_uint = 2;
pub const IBV_QPT_UD: c_uint = 4;
pub const IBV_QPS_INIT: c_uint = 1;
pub const IBV_QPS_RTR: c_uint = 2;
pub const IBV_QPS_RTS: c_uint = 3;
pub const IBV_QPS_SQD: c_uint = 4;
pub const IBV_QPS_ERR: c_uint = 6;
pub const IBV_QP_STATE: c_uint = 1;
pub const IBV_QP_SQ_PSN: c_uint = 1 << 16;
pub const IBV_WR_RDMA_WRITE: c_uint = 0;
pub const IBV_WR_RDMA_WRITE_WITH_IMM: c_uint = 1;
pub const IBV_WR_SEND: c_uint = 2;
pub const IBV_WR_RDMA_READ: c_uint = 4;
pub const IBV_SEND_SIGNALED: c_uint = 2;
pub const IBV_SEND_INLINE: c_uint = 8;
pub const IBV_WC_SUCCESS: c_uint = 0;
pub const IBV_WC_WITH_IMM: c_uint = 2;

pub const RDMA_PS_IB: c_uint = 0x013f;
pub const RDMA_PS_TCP: c_uint = 0x0106;
pub const RDMA_PS_UDP: c_uint = 0x0111;
pub const RDMA_UDP_QKEY: u32 = 0x0123_4567;
pub const RDMA_OPTION_ID: c_uint = 0;
pub const RDMA_OPTION_ID_TOS: c_uint = 0;
pub const RDMA_OPTION_ID_REUSEADDR: c_uint = 1;
pub const RDMA_OPTION_ID_AFONLY: c_uint = 2;
pub const RDMA_OPTION_IB: c_uint = 1;
pub const RDMA_OPTION_IB_PATH: c_uint = 1;
pub const RDMA_CM_EVENT_ADDR_RESOLVED: c_uint = 0;
pub const RDMA_CM_EVENT_ADDR_ERROR: c_uint = 1;
pub const RDMA_CM_EVENT_ROUTE_RESOLVED: c_uint = 2;
pub const RDMA_CM_EVENT_ROUTE_ERROR: c_uint = 3;
pub const RDMA_CM_EVENT_CONNECT_REQUEST: c_uint = 4;
pub const RDMA_CM_EVENT_CONNECT_RESPONSE: c_uint = 5;
pub const RDMA_CM_EVENT_CONNECT_ERROR: c_uint = 6;
pub const RDMA_CM_EVENT_UNREACHABLE: c_uint = 7;
pub const RDMA_CM_EVENT_REJECTED: c_uint = 8;
pub const RDMA_CM_EVENT_ESTABLISHED: c_uint = 9;
pub const RDMA_CM_EVENT_DISCONNECTED: c_uint = 10;
pub const RDMA_CM_EVENT_DEVICE_REMOVAL: c_uint = 11;
pub const RDMA_CM_EVENT_ADDR_CHANGE: c_uint = 14;

#[repr(C)]
pub struct ibv_device {
    pub _ops: [usize; 2],
    pub node_type: c_int,
    pub transport_type: c_int,
}

#[repr(C)]
pub struct ibv_context {
    pub device: *mut ibv_device,
    pub ops: ibv_context_ops,
    pub cmd_fd: c_int,
    pub async_fd: c_int,
    pub num_comp_vectors: c_int,
}

/// libibverbs does not export the data path's functions. Its header calls them through this table, and so do we.
#[repr(C)]
pub struct ibv_context_ops {
    _before: [usize; 11],
    pub poll_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
    pub req_notify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
    _between: [usize; 12],
    pub post_send: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int>,
    pub post_recv: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int>,
    _after: [usize; 5],
}

#[repr(C)]
#[derive(Default)]
pub struct ibv_device_attr {
    _identity: [u64; 12],
    _versions: [u32; 4],
    pub max_qp_wr: c_int,
    _between: [c_int; 4],
    pub max_cqe: c_int,
    _after: [u32; 24],
}

#[repr(C)]
pub struct ibv_pd {
    pub context: *mut ibv_context,
}

#[repr(C)]
pub struct ibv_cq {
    pub context: *mut ibv_context,
}

#[repr(C)]
pub struct ibv_qp {
    pub context: *mut ibv_context,
    _objects: [usize; 5],
    pub handle: u32,
    pub qp_num: u32,
}

#[repr(C)]
pub struct ibv_ah {
    pub context: *mut ibv_context,
}

#[repr(C, align(8))]
#[derive(Default)]
pub struct ibv_gid {
    pub raw: [u8; 16],
}

#[repr(C)]
#[derive(Default)]
pub struct ibv_global_route {
    pub dgid: ibv_gid,
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

#[repr(C)]
#[derive(Default)]
pub struct ibv_ah_attr {
    pub grh: ibv_global_route,
    pub dlid: u16,
    pub sl: u8,
    pub src_path_bits: u8,
    pub static_rate: u8,
    pub is_global: u8,
    pub port_num: u8,
}

#[repr(C)]
pub struct ibv_comp_channel {
    pub context: *mut ibv_context,
    pub fd: c_int,
}

#[repr(C)]
pub struct ibv_mr {
    pub context: *mut ibv_context,
    pub pd: *mut ibv_pd,
    pub addr: *mut c_void,
    pub length: usize,
    pub handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct ibv_qp_cap {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

#[repr(C)]
pub struct ibv_qp_init_attr {
    pub qp_context: *mut c_void,
    pub send_cq: *mut ibv_cq,
    pub recv_cq: *mut ibv_cq,
    pub srq: *mut c_void,
    pub cap: ibv_qp_cap,
    pub qp_type: c_uint,
    pub sq_sig_all: c_int,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct ibv_sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

/// Declared with the `rdma` member of its unions. For a datagram, `remote_addr` holds the address handle and `rkey` the
/// remote queue pair, as in the `ud` member.
#[repr(C)]
pub struct ibv_send_wr {
    pub wr_id: u64,
    pub next: *mut ibv_send_wr,
    pub sg_list: *mut ibv_sge,
    pub num_sge: c_int,
    pub opcode: c_uint,
    pub send_flags: c_uint,
    pub imm_data: [u8; 4],
    pub remote_addr: u64,
    pub rkey: u32,
    pub remote_qkey: u32,
    pub _other_arms: [u64; 9],
}

#[repr(C)]
pub struct ibv_recv_wr {
    pub wr_id: u64,
    pub next: *mut ibv_recv_wr,
    pub sg_list: *mut ibv_sge,
    pub num_sge: c_int,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct ibv_wc {
    pub wr_id: u64,
    pub status: c_uint,
    pub opcode: c_uint,
    pub vendor_err: u32,
    pub byte_len: u32,
    pub imm_data: [u8; 4],
    pub qp_num: u32,
    pub src_qp: u32,
    pub wc_flags: c_uint,
    pub _path: [u16; 3],
}

#[repr(C)]
#[derive(Default)]
pub struct ibv_qp_attr {
    pub qp_state: c_uint,
    pub cur_qp_state: c_uint,
    pub path_mtu: c_uint,
    pub path_mig_state: c_uint,
    pub qkey: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub dest_qp_num: u32,
    pub qp_access_flags: c_uint,
    pub cap: ibv_qp_cap,
    pub ah_attr: ibv_ah_attr,
    pub alt_ah_attr: ibv_ah_attr,
    pub pkey_index: u16,
    pub alt_pkey_index: u16,
    pub en_sqd_async_notify: u8,
    pub sq_draining: u8,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    pub alt_port_num: u8,
    pub alt_timeout: u8,
    pub rate_limit: u32,
}

/// Hands the list of functions to a macro, so that loading and checking share one list.
macro_rules! with_functions {
    ($consumer:ident) => {
        $consumer! {
            fn ibv_fork_init() -> c_int;
            fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
            fn ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
            fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
            fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
            fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
            fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
            fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
            fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
            fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
            fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
            fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
            fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
            fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
            fn ibv_ack_cq_events(*mut ibv_cq, c_uint) -> ();
            fn ibv_wc_status_str(c_uint) -> *const c_char;
            fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
            fn ibv_free_device_list(*mut *mut ibv_device) -> ();
            fn ibv_get_device_guid(*mut ibv_device) -> u64;
            fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
            fn ibv_close_device(*mut ibv_context) -> c_int;
            fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
            fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
            fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
        }
    };
}
#[cfg(all(test, feature = "check-declarations"))]
pub(super) use with_functions;

macro_rules! function_table {
    ($(fn $name:ident($($argument:ty),*) -> $result:ty;)*) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Functions {
            /// Fails with the name of a missing function.
            ///
            /// # Safety
            /// `find` must return null or libibverbs' function of the NUL-terminated name.
            #[allow(unsafe_code)]
            pub unsafe fn resolve(find: impl Fn(*const c_char) -> *mut c_void) -> Result<Self, &'static str> {
                Ok(Self {
                    $($name: {
                        type Function = unsafe extern "C" fn($($argument),*) -> $result;
                        let address = find(concat!(stringify!($name), "\0").as_ptr().cast());
                        // SAFETY: null or the function of this name, whose signature a test checks.
                        let function = unsafe { std::mem::transmute::<*mut c_void, Option<Function>>(address) };
                        function.ok_or(stringify!($name))?
                    },)*
                })
            }
        }
    };
}
with_functions!(function_table);
