//! Wraps the program's signal handlers, from its first TCP socket on.
//!
//! A handler may call a hook or `siglongjmp`, so it must not run while its thread holds one of our locks. A call
//! that spins in user space must also learn that a handler has run, to return `EINTR`. Blocking signals would cost
//! two system calls for each message, whereas the wrapper costs nothing until a signal arrives.

mod actions;
pub mod bus;
mod delivery;
mod interruptions;
mod mask;
mod stubs;

pub use actions::{Action, KernelAction, around_change, begin_wrapping, is_wrapping, rewrap};
pub(crate) use delivery::{MAY_FORK_BE_INTERRUPTED, deliver_deferred, outside_fork};
pub use delivery::{before_context_is_saved, forget_deferred, is_any_deferred, is_in_handler, parked_calls};
pub use interruptions::{Interruptions, all_restart, handlers_run, note_unseen_handler};
pub use mask::{block_for_fork, raise_broken_pipe, unblock_after_fork, with_all_blocked, without_write_signals};
pub use stubs::have_stubs_run_out;
