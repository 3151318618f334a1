//! Moves the busy TCP connections of unmodified programs to RDMA or shared memory.
//!
//! Imports point one way: `abi`, `mux`, `socket`, then `wait`, `shm` and `rdma`, then `sys`.
// Unit tests export no hooks, so much is out of their reach.
#![cfg_attr(test, allow(dead_code))]

mod abi;
mod mux;
mod rdma;
mod shm;
mod socket;
mod sys;
mod wait;
