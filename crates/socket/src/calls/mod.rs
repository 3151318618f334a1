//! The program's calls on a socket. Each runs inside a critical section.
//!
//! They do not know a socket's kind or route. They ask for attempts that never block, and `driver` does the waiting.

mod accept;
mod connect;
mod driver;
mod files;
mod fork_mode;
mod kernel_call;
mod kernel_turn;
mod options;
pub mod origin;
pub mod quick;
mod receive;
mod rsocket;
mod send;
mod tcp_info;
pub mod tcp_only;
mod transfer;
mod wait;

pub use crate::interface::SplitCall;
pub use accept::{accept, listen};
pub use connect::{addresses, bind, connect, is_native, shutdown};
pub use driver::defer_error;
pub use files::{send_file, splice_in, splice_out};
pub use kernel_call::Original;
pub use options::{get_option, has_bytes_first, report, set_option, set_status, unread, unread_hint, unsent};
pub use receive::{await_next_message, receive};
pub use rsocket::{
    RDMA_ROUTE, SOL_RDMA, map, place, rdma_route, rdma_size, receive_from, send_to, set_rdma_route, set_rdma_size,
    unmap,
};
pub use send::send;
pub use tcp_info::complete_tcp_info;
