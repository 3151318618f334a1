//! Checks our declarations against rdma-sys, which is generated from the installed headers.

use std::any::{type_name, type_name_of_val};
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::offset_of;

use rdma_sys as c;

use super::declarations::{self as ours, *};

/// The size of the field that a projection points to.
fn field_size<S, F>(_: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

macro_rules! same_fields {
    ($name:ident: $($field:ident),*) => {
        assert!(size_of::<ours::$name>() <= size_of::<c::$name>(), stringify!($name));
        $(
            let what = concat!(stringify!($name), ".", stringify!($field));
            assert_eq!(offset_of!(ours::$name, $field), offset_of!(c::$name, $field), "{what}");
            assert_eq!(field_size(|s: &ours::$name| &s.$field), field_size(|s: &c::$name| &s.$field), "{what}");
        )*
    };
}

macro_rules! same_size {
    ($($name:ident),*) => {$(
        assert_eq!(size_of::<ours::$name>(), size_of::<c::$name>(), stringify!($name));
        assert_eq!(align_of::<ours::$name>(), align_of::<c::$name>(), stringify!($name));
    )*};
}

#[test]
fn structures_that_we_allocate_have_their_full_size() {
    same_size!(ibv_context_ops, ibv_device_attr, ibv_qp_cap, ibv_qp_init_attr, ibv_sge);
    same_size!(ibv_send_wr, ibv_recv_wr, ibv_wc, ibv_qp_attr, ibv_gid, ibv_ah_attr);
}

#[test]
fn fields_match() {
    same_fields!(ibv_device: _ops, node_type, transport_type);
    same_fields!(ibv_context: device, ops, cmd_fd, async_fd, num_comp_vectors);
    same_fields!(ibv_context_ops: poll_cq, req_notify_cq, post_send, post_recv);
    same_fields!(ibv_device_attr: max_qp_wr, max_cqe);
    same_fields!(ibv_pd: context);
    same_fields!(ibv_cq: context);
    same_fields!(ibv_qp: context, handle, qp_num);
    same_fields!(ibv_ah: context);
    same_fields!(ibv_global_route: dgid, flow_label, sgid_index, hop_limit, traffic_class);
    same_fields!(ibv_ah_attr: grh, dlid, sl, src_path_bits, static_rate, is_global, port_num);
    same_fields!(ibv_comp_channel: context, fd);
    same_fields!(ibv_mr: context, pd, addr, length, handle, lkey, rkey);
    same_fields!(ibv_qp_cap: max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data);
    same_fields!(ibv_qp_init_attr: qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all);
    same_fields!(ibv_sge: addr, length, lkey);
    same_fields!(ibv_send_wr: wr_id, next, sg_list, num_sge, opcode, send_flags);
    same_fields!(ibv_recv_wr: wr_id, next, sg_list, num_sge);
    same_fields!(ibv_wc: wr_id, status, opcode, vendor_err, byte_len, qp_num, src_qp, wc_flags);
    same_fields!(ibv_qp_attr: qp_state, cur_qp_state, path_mtu, path_mig_state, qkey, rq_psn, sq_psn, dest_qp_num);
    same_fields!(ibv_qp_attr: qp_access_flags, cap, ah_attr, alt_ah_attr, pkey_index, alt_pkey_index, max_rd_atomic);
    same_fields!(ibv_qp_attr: max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt, rnr_retry);
    same_fields!(ibv_qp_attr: alt_port_num, alt_timeout, rate_limit);
}

#[test]
fn fields_inside_unions_match() {
    assert_eq!(offset_of!(ibv_send_wr, imm_data), offset_of!(c::ibv_send_wr, imm_data_invalidated_rkey_union));
    assert_eq!(offset_of!(ibv_send_wr, remote_addr), offset_of!(c::ibv_send_wr, wr.rdma.remote_addr));
    assert_eq!(offset_of!(ibv_send_wr, rkey), offset_of!(c::ibv_send_wr, wr.rdma.rkey));
    assert_eq!(offset_of!(ibv_send_wr, remote_addr), offset_of!(c::ibv_send_wr, wr.ud.ah));
    assert_eq!(offset_of!(ibv_send_wr, rkey), offset_of!(c::ibv_send_wr, wr.ud.remote_qpn));
    assert_eq!(offset_of!(ibv_send_wr, remote_qkey), offset_of!(c::ibv_send_wr, wr.ud.remote_qkey));
    assert_eq!(offset_of!(ibv_wc, imm_data), offset_of!(c::ibv_wc, imm_data_invalidated_rkey_union));
    assert_eq!(size_of::<super::PathRecord>(), size_of::<c::ibv_path_data>());
}

#[test]
fn constants_match() {
    macro_rules! same {
        ($group:ident$(.$inner:tt)?: $($name:ident),*) => { same!(@each $group [$(.$inner)?] $($name),*) };
        (@each $group:ident $inner:tt $($name:ident),*) => { $(same!(@one $group $inner $name);)* };
        (@one $group:ident [$($inner:tt)*] $name:ident) => {
            assert_eq!(i64::from($name), i64::from(c::$group::$name$($inner)*), stringify!($name))
        };
    }
    same!(ibv_transport_type: IBV_TRANSPORT_IWARP);
    same!(ibv_access_flags.0: IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_WRITE, IBV_ACCESS_REMOTE_READ);
    assert_eq!(IBV_FORK_UNNEEDED, c::IBV_FORK_UNNEEDED);
    same!(ibv_qp_type: IBV_QPT_RC, IBV_QPT_UD);
    same!(ibv_qp_state: IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_SQD, IBV_QPS_ERR);
    same!(ibv_qp_attr_mask.0: IBV_QP_STATE, IBV_QP_SQ_PSN);
    same!(ibv_wr_opcode: IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_SEND, IBV_WR_RDMA_READ);
    same!(ibv_send_flags.0: IBV_SEND_SIGNALED, IBV_SEND_INLINE);
    same!(ibv_wc_status: IBV_WC_SUCCESS);
    same!(ibv_wc_flags.0: IBV_WC_WITH_IMM);
    same!(rdma_port_space: RDMA_PS_IB, RDMA_PS_TCP, RDMA_PS_UDP);
    same!(rdma_cm_event_type: RDMA_CM_EVENT_ADDR_RESOLVED, RDMA_CM_EVENT_ADDR_ERROR, RDMA_CM_EVENT_ROUTE_RESOLVED);
    same!(rdma_cm_event_type: RDMA_CM_EVENT_ROUTE_ERROR, RDMA_CM_EVENT_CONNECT_REQUEST, RDMA_CM_EVENT_CONNECT_ERROR);
    same!(rdma_cm_event_type: RDMA_CM_EVENT_UNREACHABLE, RDMA_CM_EVENT_REJECTED, RDMA_CM_EVENT_ESTABLISHED);
    same!(rdma_cm_event_type: RDMA_CM_EVENT_DISCONNECTED, RDMA_CM_EVENT_DEVICE_REMOVAL, RDMA_CM_EVENT_ADDR_CHANGE);
    same!(rdma_cm_event_type: RDMA_CM_EVENT_CONNECT_RESPONSE);
}

/// rdma-sys leaves out anonymous enumerations, so these are read from the header itself.
#[test]
fn option_numbers_match_the_header() {
    let header = std::fs::read_to_string("/usr/include/rdma/rdma_cma.h").unwrap();
    let header: String = header.split_whitespace().collect();
    assert!(header.contains(&format!("RDMA_OPTION_ID={RDMA_OPTION_ID},")));
    assert!(header.contains(&format!("RDMA_OPTION_ID_TOS={RDMA_OPTION_ID_TOS},")));
    assert!(header.contains(&format!("RDMA_OPTION_ID_AFONLY={RDMA_OPTION_ID_AFONLY},")));
    assert!(header.contains(&format!("RDMA_OPTION_ID_REUSEADDR={RDMA_OPTION_ID_REUSEADDR},")));
    assert!(header.contains(&format!("RDMA_UDP_QKEY{RDMA_UDP_QKEY:#010x}")));
    assert!(header.contains(&format!("RDMA_OPTION_IB={RDMA_OPTION_IB}}}")));
    assert!(header.contains(&format!("RDMA_OPTION_IB_PATH={RDMA_OPTION_IB_PATH}/")));
}

/// A type's name without module paths, so that our structures compare equal to their namesakes.
fn unqualified(name: &str) -> String {
    name.split_inclusive([' ', '(', '<']).filter_map(|word| word.rsplit("::").next()).collect()
}

#[test]
fn signatures_match() {
    macro_rules! inferred {
        ($_:ty) => {
            _
        };
    }
    macro_rules! same_signatures {
        ($(fn $name:ident($($argument:ty),*) -> $result:ty;)*) => {$(
            let theirs: unsafe extern "C" fn($(inferred!($argument)),*) -> _ = c::$name;
            let declared = type_name::<unsafe extern "C" fn($($argument),*) -> $result>();
            assert_eq!(unqualified(declared), unqualified(type_name_of_val(&theirs)), stringify!($name));
        )*};
    }
    with_functions!(same_signatures);
}

#[test]
fn data_path_signatures_match() {
    fn field_type<S, F>(_: fn(&S) -> &F) -> String {
        unqualified(type_name::<F>())
    }
    macro_rules! same_types {
        ($($field:ident),*) => {$(
            assert_eq!(field_type(|o: &ibv_context_ops| &o.$field), field_type(|o: &c::ibv_context_ops| &o.$field));
        )*};
    }
    same_types!(poll_cq, req_notify_cq, post_send, post_recv);
}
