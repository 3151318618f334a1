//! What lets code run inside another program's calls: critical sections, signal handling, locks, the heap,
//! descriptor tables, the log, and the ways in which a thread waits (spin, gate and [`sleep`]).

#[cfg(all(feature = "mute-gate", not(any(test, debug_assertions))))]
compile_error!("the feature mute-gate makes programs hang, and is for tests only");

pub mod background;
mod cleanup;
pub mod critical;
pub mod detach;
pub mod footprint;
pub mod fork_locks;
pub mod gate;
pub mod heap;
mod idle_core;
pub mod lock;
pub mod log;
mod pages;
pub mod private;
pub mod process_lock;
pub mod process_mark;
pub mod published;
pub mod reserve;
pub mod semaphore;
pub mod settings;
pub mod signal;
mod sleep;
pub mod slots;
pub mod sole;
pub mod spin;
mod spin_trial;
pub mod sync;
pub mod table;
pub mod thread;
pub mod upstream;

pub use sleep::{epoll_unless, futex_wait_unless, poll_unless, sleep, transfer_unless};
