//! Moves the busy TCP connections of unmodified programs to RDMA or shared memory.
//!
//! Imports point one way: `abi`, `mux`, `socket`, then `wait`, `shm` and `rdma`, then `sys`.
// Unit tests and fuzz targets export no hooks, so much is out of their reach.
#![cfg_attr(any(test, fuzzing), allow(dead_code))]
#![cfg_attr(fuzzing, allow(unused_imports))]

#[cfg(all(feature = "mute-gate", not(any(test, debug_assertions))))]
compile_error!("the feature mute-gate makes programs hang, and is for tests only");

#[cfg(not(fuzzing))]
mod abi;
#[cfg(any(fuzzing, all(test, not(loom))))]
pub mod fuzz;
#[cfg(not(fuzzing))]
mod mux;
mod rdma;
mod shm;
#[cfg(not(fuzzing))]
mod socket;
mod sys;
mod wait;
